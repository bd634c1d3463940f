"""The diffusion configs, and ``lit-loss generate``."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch

from lit_loss.data import TextDataModule
from lit_loss.models import DiffusionLM
from tests.harness.command import CONFIGS, ON_CPU, in_table, lit_loss, printed
from tests.harness.pool import on_ranks
from tests.harness.pretrained import save_encoder
from tests.harness.runs import QUIET

SENTENCE = "the cat sat"
SMALL = ["--model.width=32", "--model.learning_rate=0.01", "--model.warmup_steps=1"]


def options_for(config, folder):
    (folder / "text.txt").write_text(f"{SENTENCE}\n" * 71)
    (folder / "val.txt").write_text("the cat\nthe sat\ncat sat\n")  # a copy of a training document cannot be held out
    options = ["--config", CONFIGS / f"{config}.yaml", f"--data.path={folder / 'text.txt'}", *ON_CPU]
    options += [f"--data.val_path={folder / 'val.txt'}", "--data.test_fraction=0"]
    options += [f"--trainer.default_root_dir={folder}", "--trainer.check_val_every_n_epoch=99"]
    if config != "distilbert_diffusion":
        return options + SMALL
    encoder = save_encoder(folder / "encoder")
    return [*options, f"--model.model_name={encoder}", f"--data.tokenizer_name={encoder}", "--model.learning_rate=0.03"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each config's checkpoint, after it has learnt one sentence by heart."""
    checkpoints = {}
    for config in ("causal_lm", "masked_diffusion", "block_diffusion", "distilbert_diffusion"):
        options = options_for(config, tmp_path_factory.mktemp(config))
        options += ["--trainer.max_steps=-1", "--trainer.max_epochs=50", "--trainer.check_val_every_n_epoch=50"]
        with patch.dict(os.environ):  # or its seed would reach every later test
            output = lit_loss("fit", *options)
        checkpoints[config] = printed(output, "Checkpoint")
    return checkpoints


def generate(checkpoint, *arguments):
    return lit_loss("generate", "--ckpt_path", checkpoint, "--device=cpu", *arguments).removesuffix("\n")


@pytest.mark.parametrize("config", ["masked_diffusion", "block_diffusion", "distilbert_diffusion"])
def test_a_config_lowers_the_bound_and_its_checkpoint_fills_in_blanks(config, trained):
    Path("learnt.txt").write_text(f"{SENTENCE}\n" * 4)
    validated = lit_loss("validate", "--ckpt_path", trained[config], "--data.val_path=learnt.txt", *ON_CPU)
    assert in_table(validated, "val_perplexity") < 1.5
    assert in_table(validated, "val_perplexity_stderr") > 0
    assert generate(trained[config], "--prompt=the [MASK*3] sa[MASK]", "--temperature=0") == SENTENCE


def test_a_flag_wins_over_the_checkpoint_so_that_more_draws_can_be_asked_for(trained):
    arguments = ["validate", "--model.eval_draws", "30", "--ckpt_path", trained["block_diffusion"], *ON_CPU]
    assert in_table(lit_loss(*arguments), "val_perplexity_stderr") == 0  # blocks of 4 are then enumerated


def test_a_causal_model_continues_the_prompt_to_the_documents_end(trained):
    assert generate(trained["causal_lm"], "--temperature=0", "--samples=2") == f"{SENTENCE}\n\n{SENTENCE}"
    assert generate(trained["causal_lm"], "--prompt=the c", "--max_new_tokens=2", "--top_p=0.5") == "the cat"


@pytest.mark.parametrize("sampler", [[], ["--sampler=confidence", "--steps=2"], ["--sampler=threshold"]], ids=str)
def test_a_block_model_writes_the_sentence_with_each_sampler(sampler, trained):
    assert generate(trained["block_diffusion"], "--temperature=0", *sampler) == SENTENCE


@pytest.mark.parametrize("config", ["causal_lm", "block_diffusion"])
def test_top_k_the_cache_and_stop_texts_serve_both_kinds_of_model(config, trained):
    assert generate(trained[config], "--top_k=1", "--cache=false") == SENTENCE
    assert generate(trained[config], "--top_k=1", "--prompt=the c", "--stop=he", "--stop= sa", "--cache") == "the cat"


def test_a_sampler_is_imported_and_passes_are_counted_to_the_texts_end(trained, monkeypatch, capsys):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("own_samplers.py").write_text("def at_once(step):\n    return step.tokens.where(step.masked, step.ids)\n")
    assert generate(trained["block_diffusion"], "--temperature=0", "--sampler=own_samplers.at_once") == SENTENCE
    assert "12 in 4.00 a sample" in capsys.readouterr().err
    generate(trained["block_diffusion"], "--temperature=0", "--sampler=own_samplers.at_once", "--steps=3")
    assert "12 in 12.00 a sample" in capsys.readouterr().err
    assert "can't import" in refusal(capsys, trained["block_diffusion"], "--sampler=own_samplers.missing")
    assert "no effect on blanks" in refusal(capsys, trained["block_diffusion"], "--prompt=[MASK]", "--stop=.")


def test_the_seed_decides_the_text(trained):
    first, again, other = (generate(trained["masked_diffusion"], "--temperature=3", f"--seed={s}") for s in (1, 1, 2))
    assert first == again != other


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    """What a short run of the block model prints, and the text that its checkpoint writes."""
    options = options_for("block_diffusion", tmp_path_factory.mktemp("one"))
    with patch.dict(os.environ):
        output = lit_loss("fit", *options, "--trainer.check_val_every_n_epoch=1")
        return output, generate(printed(output, "Checkpoint"))


@pytest.mark.parametrize("overlay", ["ddp", "zero0", "zero2", "zero3"])
def test_an_overlay_ends_where_one_device_does_and_writes_the_same_text(overlay, on_one_device, tmp_path):
    options = [*options_for("block_diffusion", tmp_path), "--trainer.check_val_every_n_epoch=1"]
    expected, text = on_one_device
    found, _ = on_ranks(2, lambda _: lit_loss("fit", *options, "--config", CONFIGS / f"{overlay}.yaml"))
    values = [[float(n) for n in printed(output, "Validation perplexity").split(" ± ")] for output in (found, expected)]
    assert len(values[0]) == 2
    assert values[0] == pytest.approx(values[1], rel=1e-4, abs=1e-4)
    assert generate(printed(found, "Checkpoint")) == text


def test_a_users_schedule_and_a_biased_range_go_through_yaml_and_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("rates.py").write_text("def cubic(t):\n    return t**3\n")
    options = ["--model.estimator=time", "--model.schedule=rates.cubic", "--model.biased_rate_range=[0.3, 0.8]"]
    output = lit_loss(
        "fit",
        *options_for("masked_diffusion", tmp_path),
        *options,
        "--trainer.max_epochs=1",
        "--trainer.check_val_every_n_epoch=1",
    )
    module = DiffusionLM.load_from_checkpoint(printed(output, "Checkpoint"))
    assert (module.schedule(2), module.biased_rate_range) == (8, (0.3, 0.8))
    config = "--config=lightning_logs/version_0/config.yaml"
    assert generate(printed(output, "Checkpoint"), config, "--prompt=the", "--steps=2").startswith("the")


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        generate(*arguments)
    return capsys.readouterr().err


def test_a_checkpoint_from_a_python_program_needs_its_class_named(capsys):
    trainer = L.Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, logger=False, **QUIET)
    module = DiffusionLM(width=8, block_size=2)
    trainer.fit(module, TextDataModule())
    trainer.save_checkpoint("run.ckpt")
    expected = module.generate(torch.tensor([[256]]), max_new_tokens=4)[0, 1:].tolist()
    assert "--model" in refusal(capsys, "run.ckpt")
    with pytest.raises(SystemExit):
        lit_loss("validate", "--ckpt_path=run.ckpt", "--data.max_length=32", *ON_CPU)
    assert "is not accepted" in capsys.readouterr().err  # by the default model
    named = ["--model=lit_loss.models.DiffusionLM", "--max_new_tokens=4"]
    assert generate("run.ckpt", *named) == bytes(expected).decode(errors="replace")

    torch.save({"state_dict": module.state_dict()}, "bare.ckpt")
    Path("run.yaml").write_text(
        "model: {class_path: lit_loss.models.DiffusionLM, init_args: {width: 8, block_size: 2}}"
    )
    assert "does not fit" in refusal(capsys, "bare.ckpt", *named)
    assert "--tokenizer_name" in refusal(capsys, "bare.ckpt", "--config=run.yaml")
    found = generate("bare.ckpt", "--config=run.yaml", "--tokenizer_name=bytes", "--max_new_tokens=4")
    assert found == generate("run.ckpt", *named)


@pytest.mark.parametrize(
    ("config", "argument", "text"),
    [
        ("causal_lm", "--sampler=confidence", "--sampler is for diffusion models"),
        ("causal_lm", "--prompt=a [MASK]", "[MASK] is for diffusion models"),
        ("causal_lm", "--samples=0", "at least 1"),
        ("causal_lm", "--device=abacus", "abacus"),
        ("masked_diffusion", "--top_p=2", "top_p must be"),
        ("distilbert_diffusion", "--tokenizer_name=bytes", "but the tokenizer 257"),
        ("causal_lm", "--ckpt_path=absent.ckpt", "absent.ckpt"),
        ("causal_lm", "--ckpt_path=.", "not a DeepSpeed checkpoint"),
        ("causal_lm", "--ckpt_path=text.txt", "is damaged"),
        ("causal_lm", "--config=text.txt", "not a run's config"),
    ],
)
def test_what_cannot_be_generated_is_refused_by_name(config, argument, text, trained, capsys):
    Path("text.txt").write_text("words")
    assert text in refusal(capsys, trained[config], argument)
