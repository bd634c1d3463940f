"""The command on users' data: ``preview``, mixes, a template of their own, and bad records."""

import json
from pathlib import Path

import lightning as L
import pytest
import yaml
from transformers import AutoTokenizer

from lit_loss.data import TextDataModule
from lit_loss.models import PretrainedCausalLM
from tests.harness.chats import TEMPLATES, assistant, save_tokenizer, user
from tests.harness.command import CONFIGS, ON_CPU, in_summary, lit_loss, printed
from tests.harness.pool import on_ranks
from tests.harness.pretrained import CHAT_TEMPLATE, save_decoder
from tests.harness.runs import QUIET

CHATS = [{"messages": [user(f"Q{n}"), assistant("A", weight=0.5), user("Q"), assistant("B")]} for n in range(9)]
TINY = ["--model.width=8", "--model.layers=1", "--trainer.max_steps=2", *ON_CPU]


@pytest.fixture
def sft(tmp_path):
    """The shipped config, with a folder that holds a tokenizer and no weights."""
    Path("chats.json").write_text(json.dumps(CHATS))
    folder = save_tokenizer(tmp_path / "tokenizer", TEMPLATES["plain"])
    names = [f"--model.model_name={folder}", f"--data.tokenizer_name={folder}"]
    return ["--config", CONFIGS / "sft.yaml", *names, "--data.path=chats.json", "--data.val_fraction=0"]


def test_it_shows_the_summary_and_the_scored_tokens_without_weights_or_logs(sft):
    output = lit_loss("preview", *sft, "--rows=1", "--trainer.devices=[0,1]", "--trainer.accelerator=gpu")
    assert "(ranks: 2, accumulation: 1)" in in_summary(output, "Tokens per step")[0]
    assert in_summary(output, "Steps") == ["1 an epoch, 4 in all"]
    assert output.endswith(
        "\n--- Row 1: 47 tokens, 4 scored ---\n"
        "<|turn|>user:Q0<|end|>;<|turn|>assistant:\u27e6A<|end|>\u27e7(weight 0.5);"
        "<|turn|>user:Q<|end|>;<|turn|>assistant:\u27e6B<|end|>\u27e7;\n"
    )
    assert not Path("lightning_logs").exists()


def test_it_shows_a_stream(sft):
    output = lit_loss("preview", *sft, "--data.streaming=true")
    assert "2 packs of up to 256 tokens" in output
    assert output.count("\u27e6B<|end|>\u27e7") == 3


@pytest.mark.parametrize("overlay", ["zero3", "sequence_parallel"])
def test_it_counts_the_ranks_of_an_overlay(overlay):
    output = lit_loss("preview", "--config", CONFIGS / "causal_lm.yaml", "--config", CONFIGS / f"{overlay}.yaml")
    assert f"(ranks: {2 if overlay == 'zero3' else 1}," in output


def test_it_needs_our_data(capsys):
    with pytest.raises(SystemExit):
        lit_loss("preview", "--data=tests.scripts.own_cli.MyData")
    assert "TextDataModule" in capsys.readouterr().err


def test_a_mix_from_yaml_reports_each_source_and_its_checkpoint_remembers_it_and_the_template():
    Path("chats.json").write_text(json.dumps(CHATS))
    Path("notes.txt").write_text("\n".join("abcdefg"))
    Path("own.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    mix = [{"path": "chats.json", "weight": 2}, {"path": "notes.txt", "weight": 1}]
    Path("run.yaml").write_text(yaml.safe_dump({"data": {"init_args": {"mix": mix, "chat_template": "own.jinja"}}}))
    output = lit_loss("fit", "--config=run.yaml", *TINY)
    Path("own.jinja").unlink()
    checkpoint = ["--ckpt_path", printed(output, "Checkpoint")]
    validated = lit_loss("validate", *checkpoint, *ON_CPU)
    for label in ("Validation loss", "Validation loss of chats", "Validation loss of notes"):
        assert printed(output, label)[:-1] in validated
    prompted = ["--max_new_tokens=4", "--temperature=0"]
    assert lit_loss("generate", *checkpoint, "--chat", "--prompt=Q", *prompted)


def test_an_export_has_the_template_that_was_trained_with(tmp_path):
    Path("chats.json").write_text(json.dumps(CHATS))
    folder, template = save_decoder(tmp_path / "model"), f"z {CHAT_TEMPLATE}"
    module, trainer = PretrainedCausalLM(folder), L.Trainer(accelerator="cpu", max_steps=1, logger=False, **QUIET)
    trainer.fit(module, TextDataModule("chats.json", tokenizer_name=folder, chat_template=template, max_length=32))
    trainer.save_checkpoint("run.ckpt")
    module.save_pretrained("saved")
    lit_loss("export", "--ckpt_path=run.ckpt", "--model=lit_loss.models.PretrainedCausalLM", "--output=exported")
    assert [AutoTokenizer.from_pretrained(name).chat_template for name in ("saved", "exported")] == [template] * 2


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_bad_data_ends_in_one_line_on_every_rank(streaming, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"text": "a"}\n{"text": 1}\n')
    data = [f"--data.path={tmp_path / 'data.jsonl'}", f"--data.streaming={streaming}", "--trainer.devices=2"]

    def message(_):
        with pytest.raises(SystemExit) as stop:
            lit_loss("fit", *data, "--data.val_fraction=0", "--data.test_fraction=0", *TINY)
        return stop.value.code

    for text in on_ranks(2, message):
        assert text.startswith("error: ")
        assert text.endswith("data.jsonl, line 2: `text` must be a string, but is int.")
        assert "\n" not in text
