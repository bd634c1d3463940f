"""``lit-loss evaluate``."""

import json
import sys
from pathlib import Path

import lightning as L
import pytest

from lit_loss.cli import main
from lit_loss.data import TextDataModule
from lit_loss.evaluation import Evaluator
from lit_loss.models import DiffusionLM, PretrainedCausalLM, PretrainedDiffusionLM
from tests.harness.command import lit_loss, rows_of_table
from tests.harness.evaluation import keep_harness_local, save_llama, save_task
from tests.harness.runs import QUIET

TEXTS = ["the cat sat", "on the mat"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), adds_start=True)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A module, and the flags that name its checkpoint."""
    folder, module = tmp_path_factory.mktemp("run"), DiffusionLM(width=8, layers=1, heads=2)
    trainer = L.Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, default_root_dir=folder, **QUIET)
    (folder / "train.txt").write_text("\n".join(TEXTS))
    trainer.fit(module, TextDataModule(folder / "train.txt", val_fraction=0, test_fraction=0, max_length=16))
    trainer.save_checkpoint(folder / "run.ckpt")
    return module, ["--ckpt_path", folder / "run.ckpt", "--model=lit_loss.models.DiffusionLM"]


@pytest.fixture(autouse=True)
def _text_file():
    Path("text.txt").write_text("\n".join(TEXTS))


def evaluate(*arguments):
    output = lit_loss("evaluate", "--device=cpu", "--output=out/results.json", *arguments)
    return output, json.loads(Path("out/results.json").read_text("utf-8"), parse_constant=pytest.fail)


def test_a_checkpoint_is_evaluated_on_tasks_a_text_and_its_samples(trained, llama, tmp_path, monkeypatch):
    keep_harness_local(monkeypatch)
    module, flags = trained
    tasks = [save_task(tmp_path), save_task(tmp_path, "writing", "generate_until", generation_kwargs={"until": ["."]})]
    flags = [*flags, "--tasks", ",".join(tasks), "--text=text.txt", f"--judge={llama}", "--samples=3", "--log_samples"]
    with pytest.warns(UserWarning, match="of the 24 prompts of sums do not fit into max_length=16"):
        output, saved = evaluate(*flags, "--draws=4", "--max_new_tokens=4", "--steps=2")

    evaluator = Evaluator(module, draws=4, generation={"max_new_tokens": 4, "steps": 2})  # with its Trainer's data
    text, samples = evaluator.perplexity(TEXTS), evaluator.generative_perplexity(llama, samples=3)
    assert (saved["text"]["perplexity"], saved["text"]["perplexity_stderr"]) == (
        text.perplexity,
        text.perplexity_stderr,
    )
    assert (saved["samples"]["texts"], saved["samples"]["entropy"]) == (samples.samples, samples.entropy)
    assert saved["settings"].items() >= {"draws": 4, "max_length": 16, "tokenizer": "bytes", "seed": 0}.items()

    of_tasks, notes, of_text, _, of_samples, *_ = output.split("\n\n")
    accuracy, metrics = rows_of_table(of_tasks)[0], saved["tasks"]["results"]["sums"]
    assert accuracy["Value"] == f"{metrics['acc,none']:.4f}"
    assert accuracy["Stderr of masks"] == f"{metrics['acc_sampling_stderr,none']:.4f}"
    assert "sums: 1 of 24 prompts did not fit" in notes
    assert (
        "writing: generated with max_new_tokens=4, until=['.'], steps=2, temperature=0.0, sampler=confidence" in notes
    )
    assert rows_of_table(of_text)[0]["Value"] == f"{text.perplexity:.4f}"
    assert [row["Value"] for row in rows_of_table(of_samples)] == [
        f"{samples.perplexity:.4f}",
        f"{samples.entropy:.4f}",
    ]


def test_a_pretrained_checkpoint_is_prompted_with_the_template_of_its_run(llama, tmp_path, monkeypatch):
    keep_harness_local(monkeypatch)
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}{% endif %}"
    data = TextDataModule("text.txt", tokenizer_name=llama, chat_template=template, val_fraction=0, test_fraction=0)
    module = PretrainedDiffusionLM(llama, block_size=2, lora={"r": 2}, learning_rate=0.1, warmup_steps=0)
    trainer = L.Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, **QUIET)
    trainer.fit(module, data)
    trainer.save_checkpoint("run.ckpt")
    flags = ["--ckpt_path=run.ckpt", "--model=lit_loss.models.PretrainedDiffusionLM", "--text=text.txt"]
    _, saved = evaluate(*flags, "--tasks", save_task(tmp_path), "--chat", "--limit=1", "--log_samples")
    assert saved["tasks"]["samples"]["sums"][0]["arguments"][0] == ["1+2=<|end|>", "3"]
    assert saved["text"]["nats"] == pytest.approx(Evaluator(module).perplexity(TEXTS).nats)


@pytest.mark.filterwarnings("error:.*was trained with")
def test_a_name_its_conversion_and_that_ones_export_need_no_harness(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    PretrainedDiffusionLM(llama, block_size=1, shift_logits=True).save_pretrained("export")
    converted = ["--model=lit_loss.models.PretrainedDiffusionLM", "--model_args=block_size=1,shift_logits=true"]
    runs = [[f"--model_name={llama}"], [f"--model_name={llama}", *converted], ["--model_name=export"]]
    saved = [evaluate(*flags, "--text=text.txt")[1] for flags in runs]
    expected = Evaluator(PretrainedCausalLM(llama)).perplexity(TEXTS).nats
    assert [run["text"]["nats"] for run in saved] == pytest.approx([expected] * 3, abs=1e-3)
    assert [run["settings"]["likelihood"] for run in saved] == ["exact", "bound", "bound"]
    with pytest.raises(SystemExit, match=r"Install lit_loss with its \[evaluation\] extra"):
        evaluate(*runs[0], "--tasks=sums")


def test_a_later_failure_does_not_cost_the_results_so_far(trained, tmp_path, monkeypatch, capsys):
    keep_harness_local(monkeypatch)
    flags = [*trained[1], "--tasks", save_task(tmp_path), "--limit=1", "--draws=2", "--output=results.json"]
    with pytest.raises(SystemExit):
        main(["evaluate", *map(str, flags), f"--judge={tmp_path}"])
    assert "| acc_norm |" in capsys.readouterr().out
    assert json.loads(Path("results.json").read_text()).keys() == {"settings", "tasks"}


def test_a_column_is_named_as_text(trained):
    Path("texts.jsonl").write_text('{"no": "abc"}\n')
    assert evaluate(*trained[1], "--text=texts.jsonl", "--columns=text=no", "--draws=2")[1]["text"]["tokens"] == 3


def test_the_flag_for_each_kind_of_model_is_named(trained, llama, capsys):
    for flags, advice in [
        (["--model_name", trained[1][1]], "use --ckpt_path"),
        (["--ckpt_path", llama], "Give it as --model_name"),
        (["--model_name", llama, "--model_args=pretrained=a"], "Name the model by --model_name"),
    ]:
        with pytest.raises(SystemExit):
            evaluate(*flags, "--text=text.txt")
        assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "There is nothing to evaluate"),
        (["--text=text.txt", "--num_fewshot=0"], "--num_fewshot has no effect without --tasks"),
        (["--text=text.txt", "--steps=2"], "--steps has no effect without --tasks or --judge"),
        (["--text=text.txt", "--output=."], "--output must be a file"),
        (["--text=chats.jsonl"], "chats.jsonl, line 1: --text takes plain texts"),
        (["--text=text.txt", "--draws=many"], "draws must be an integer of at least 2, but is 'many'"),
        (["--text=text.txt", "--model_args=widht=8"], "--model_args has `widht`, which the module does not take"),
        (["--tasks=unnamed.yaml"], "it must be a mapping with a name as `task`"),
        (["--tasks=missing.yaml"], "The task file missing.yaml does not exist"),
        (["--tasks=broken.yaml"], "broken.yaml cannot be loaded: "),
    ],
)
def test_bad_input_ends_in_one_line(trained, capsys, flags, message):
    Path("chats.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    Path("unnamed.yaml").write_text("dataset_path: json")
    Path("broken.yaml").write_text("task: [")
    with pytest.raises(SystemExit):
        evaluate(*trained[1], *flags)
    assert message in capsys.readouterr().err.splitlines()[-1]
