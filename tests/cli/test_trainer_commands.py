"""The ``lit-loss`` command."""

import csv
import os
import shlex
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml

from lit_loss.cli.trainer_commands import TrainerCLI
from lit_loss.data.files import python_manual
from lit_loss.models import CausalLM
from tests.harness.command import CONFIGS, ON_CPU, in_table, lit_loss, printed
from tests.harness.launch import launch
from tests.harness.pool import on_ranks

SECTIONS = {path: set(yaml.safe_load(path.read_text())) for path in sorted(CONFIGS.glob("*.yaml"))}
# The overlays that change only the layout, and so not the result.
OVERLAYS = [path for path, sections in SECTIONS.items() if not sections & {"model", "optimizer"}]
SMALL = ["--model.width=16", "--model.layers=1", "--model.warmup_steps=1", "--data.max_length=32", *ON_CPU]


def small_in(folder):
    path = folder / "my text.txt"
    path.write_text("\n".join(python_manual()[:41]), encoding="utf-8")
    return [f"--data.path={path}", f"--trainer.default_root_dir={folder}", *SMALL]


@pytest.fixture
def small(tmp_path):
    return small_in(tmp_path)


@pytest.fixture(scope="module")
def one_devices_perplexity(tmp_path_factory):
    with patch.dict(os.environ):  # or its seed would reach every later test
        output = lit_loss("fit", "--config", CONFIGS / "causal_lm.yaml", *small_in(tmp_path_factory.mktemp("one")))
    return float(printed(output, "Validation perplexity"))


def test_with_no_data_given_it_learns_english_and_says_where_the_checkpoint_is():
    (output,) = launch(["-m", "lit_loss", "fit", "--trainer.max_steps=30", "--trainer.log_every_n_steps=1"])
    with open("lightning_logs/version_0/metrics.csv") as file:
        losses = [float(row["train_loss"]) for row in csv.DictReader(file) if row["train_loss"]]
    assert len(losses) == 30
    assert losses[-1] < losses[0] - 2
    assert float(printed(output, "Validation perplexity")) < 30
    assert output.splitlines()[-1].startswith("Checkpoint: ")
    assert Path(printed(output, "Checkpoint")).is_file()


def test_the_shipped_config_is_the_run_with_no_arguments(monkeypatch):
    configs = []
    monkeypatch.setattr(TrainerCLI, "fit", lambda cli, **_: configs.append(yaml.safe_load(cli.parser.dump(cli.config))))
    lit_loss("fit")
    lit_loss("fit", "--config", CONFIGS / "causal_lm.yaml")
    assert configs[0] == configs[1]


def test_there_is_an_overlay_for_each_layout():
    parallel = [f"{data}{kind}_parallel" for data in ("", "fsdp_") for kind in ("tensor", "sequence")]
    assert {path.stem for path in OVERLAYS} == {"ddp", "fsdp", "zero0", "zero1", "zero2", "zero3", *parallel}


@pytest.mark.parametrize("overlay", OVERLAYS, ids=lambda path: path.stem)
def test_an_overlay_ends_where_one_device_does_and_its_checkpoint_validates(overlay, small, one_devices_perplexity):
    expected = one_devices_perplexity
    arguments = ["--config", CONFIGS / "causal_lm.yaml", "--config", overlay, *small]
    ranks = yaml.safe_load(overlay.read_text())["trainer"]["devices"]
    first, second, *_ = on_ranks(ranks, lambda _: lit_loss("fit", *arguments))
    assert float(printed(first, "Validation perplexity")) == pytest.approx(expected, rel=1e-5)
    assert "Checkpoint" not in second
    arguments += ["--ckpt_path", printed(first, "Checkpoint")]
    validated, *_ = on_ranks(ranks, lambda _: lit_loss("validate", *arguments))
    assert in_table(validated, "val_perplexity") == pytest.approx(expected, rel=1e-5)


def test_half_a_row_trains_a_denoiser_whose_shards_every_command_reads_on_one_device(small):
    base = ["--config", CONFIGS / "block_diffusion.yaml", *small, "--data.global_batch_size=4", "--trainer.max_steps=2"]
    expected = lit_loss("fit", *base, "--trainer.val_check_interval=1")
    arguments = [*base, "--config", CONFIGS / "sequence_parallel.yaml", "--data.batch_size=0.5"]
    found, _ = on_ranks(2, lambda _: lit_loss("fit", *arguments))
    folder, file = (["--ckpt_path", printed(output, "Checkpoint")] for output in (found, expected))
    assert lit_loss("generate", *folder) == lit_loss("generate", *file)
    (tested,) = on_ranks(1, lambda _: lit_loss("test", *folder, *ON_CPU, "--data.batch_size=4"))
    assert in_table(tested, "test_loss") == pytest.approx(in_table(lit_loss("test", *file, *ON_CPU), "test_loss"), 1e-5)


def test_several_devices_get_an_exact_strategy_unasked(small, one_devices_perplexity):
    (output,) = launch(["-m", "lit_loss", "fit", *small, "--trainer.devices=2", "--data.batch_size=8"])
    assert float(printed(output, "Validation perplexity")) == pytest.approx(one_devices_perplexity, rel=1e-5)


def test_a_checkpoint_remembers_its_model_and_data(small):
    output = lit_loss("fit", *small, "--model.label_smoothing=0.1")
    checkpoint = printed(output, "Checkpoint")
    validated = lit_loss("validate", "--ckpt_path", checkpoint, *ON_CPU)
    for name in ("loss", "perplexity"):
        assert in_table(validated, f"val_{name}") == pytest.approx(
            float(printed(output, f"Validation {name}")), abs=1e-4
        )
    Path("other.txt").write_text("\u4e16\u754c", encoding="utf-8")
    held_out, other = (
        in_table(lit_loss("test", "--ckpt_path", checkpoint, *ON_CPU, *data), "test_perplexity")
        for data in ([], ["--data.test_path=other.txt"])
    )
    assert held_out < 257 < other

    module = CausalLM.load_from_checkpoint(checkpoint, map_location="cpu")
    assert module.label_smoothing == 0.1
    assert torch.equal(module.net.head.weight, torch.load(checkpoint)["state_dict"]["net.head.weight"])


def test_fit_resumes_from_a_checkpoint(small):
    checkpoint = printed(lit_loss("fit", *small), "Checkpoint")
    resumed = printed(lit_loss("fit", *small, "--ckpt_path", checkpoint, "--trainer.max_epochs=4"), "Checkpoint")
    before, after = (torch.load(path)["loops"]["fit_loop"]["lit_loss"] for path in (checkpoint, resumed))
    assert after["tokens_seen"] == 2 * before["tokens_seen"] > 0


def test_the_saved_config_repeats_the_run(small):
    first = lit_loss("fit", *small)
    again = lit_loss("fit", "--config", "lightning_logs/version_0/config.yaml")
    assert printed(again, "Validation perplexity") == printed(first, "Validation perplexity")


OWN_FILE = """
import torch
from tests.scripts.own_cli import MyData, MyLM

class Model(MyLM):
    def __init__(self, learning_rate: float = 0.1, width: int = 3, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters(ignore="width")
        print(f"Model: {learning_rate} {width}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.learning_rate)

class Data(MyData):
    def __init__(self, path: str = "corpus.txt", batch_size: int = 2):
        super().__init__()
        print(f"Data: {path} {batch_size}")

class ModelWithData(Model):
    train_dataloader = val_dataloader = MyData.train_dataloader
"""


@pytest.fixture
def own_file(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("mine.py").write_text(OWN_FILE)
    Path("mine.yaml").write_text("model: {class_path: mine.Model}\ndata: {class_path: mine.Data}")


@pytest.mark.usefixtures("own_file")
@pytest.mark.parametrize("classes", [["--model=mine.Model", "--data=mine.Data"], ["--config=mine.yaml"]], ids=str)
def test_a_users_own_classes_keep_their_own_defaults(classes):
    output = lit_loss("fit", *classes, "--model.reduction=sequence_mean", "--trainer.max_epochs=1", *ON_CPU)
    assert (printed(output, "Model"), printed(output, "Data")) == ("0.1 3", "corpus.txt 2")
    assert printed(output, "Checkpoint").endswith("step=11.ckpt")  # 21 rows in pairs, and no accumulation


@pytest.mark.usefixtures("own_file")
def test_a_checkpoint_that_does_not_know_its_data_is_not_scored_on_the_default_text():
    output = lit_loss("fit", "--config=mine.yaml", "--model.learning_rate=0.2", "--trainer.max_epochs=1", *ON_CPU)
    arguments = ["--ckpt_path", printed(output, "Checkpoint"), *ON_CPU]
    with pytest.raises(SystemExit, match="does not say what data"):
        lit_loss("validate", "--model=mine.Model", *arguments)
    for classes in (["--model=mine.Model", "--data=mine.Data"], ["--config=lightning_logs/version_0/config.yaml"]):
        validated = lit_loss("validate", *classes, *arguments)
        assert printed(validated, "Model") == "0.2 3"
        assert f"{in_table(validated, 'val_perplexity'):.4f}" == printed(output, "Validation perplexity")


@pytest.mark.usefixtures("own_file")
def test_a_module_with_its_own_loaders_needs_no_data():
    first = lit_loss("fit", "--model=mine.ModelWithData", "--trainer.max_epochs=1", *ON_CPU)
    again = lit_loss("fit", "--config=lightning_logs/version_0/config.yaml")
    assert printed(again, "Validation perplexity") == printed(first, "Validation perplexity")
    validated = lit_loss("validate", "--ckpt_path", printed(first, "Checkpoint"), "--model=mine.ModelWithData", *ON_CPU)
    assert f"{in_table(validated, 'val_perplexity'):.4f}" == printed(first, "Validation perplexity")


def test_a_checkpoint_that_is_not_there_is_named():
    with pytest.raises(SystemExit, match=r"^error: .*absent\.ckpt does not exist\.$"):
        lit_loss("validate", "--ckpt_path=absent.ckpt", *ON_CPU)


def test_evaluating_the_untrained_default_model_is_warned_of(small):
    with pytest.warns(UserWarning, match="untrained"):
        lit_loss("validate", *small)


@pytest.mark.parametrize(
    ("argument", "text"),
    [("--model.reduction=mean", "token_mean"), ("--model.widht=8", "widht"), ("--config=absent.yaml", "absent.yaml")],
)
def test_a_bad_argument_is_named(argument, text, capsys):
    with pytest.raises(SystemExit):
        lit_loss("fit", argument)
    assert text in capsys.readouterr().err


def test_sigterm_to_one_of_two_ranks_saves_says_so_and_exits_with_the_signals_code(small):
    Path("signals.py").write_text(
        "import signal\nfrom lightning import Callback\n\n"
        "class Signals(Callback):\n"
        "    def on_train_batch_start(self, trainer, module, batch, index):\n"
        "        if (trainer.global_rank, index) == (1, 2):\n"
        "            signal.raise_signal(signal.SIGTERM)\n"
    )
    arguments = ["fit", "--config", CONFIGS / "ddp.yaml", *small, "--data.batch_size=2", "--trainer.max_steps=4"]
    arguments += ["--trainer.accumulate_grad_batches=2"]
    (output,) = launch(["-m", "lit_loss", *arguments, "--trainer.callbacks+=signals.Signals"], exit_codes=(143,))
    assert "Received SIGTERM, so the run stops after 2 updates." in output
    resume = ["--ckpt_path", printed(output, "Checkpoint")]
    assert f"To resume, run the same command with {shlex.join(resume)}" in output
    resumed, unbroken = on_ranks(2, lambda _: (lit_loss(*arguments, *resume), lit_loss(*arguments)))[0]
    assert printed(resumed, "Validation loss") == printed(unbroken, "Validation loss")


def test_a_run_that_never_reaches_the_validation_at_which_it_would_save_saves_at_its_end(small):
    output = lit_loss("fit", *small, "--trainer.max_steps=2", "--trainer.check_val_every_n_epoch=9")
    assert torch.load(printed(output, "Checkpoint"))["global_step"] == 2


def test_a_run_that_ends_between_two_saves_names_a_checkpoint_of_its_last_update(small):
    arguments = ["--data.batch_size=1", "--trainer.accumulate_grad_batches=1", "--trainer.val_check_interval=2"]
    output = lit_loss("fit", *small, *arguments, "--trainer.max_steps=3")
    assert torch.load(printed(output, "Checkpoint"))["global_step"] == 3


def test_an_evaluation_that_sigterm_ends_exits_with_the_signals_code(small):
    Path("terminates.py").write_text(
        "import signal\nfrom lightning import Callback\n\n"
        "class Terminates(Callback):\n"
        "    def on_validation_start(self, trainer, module):\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
    )
    with pytest.raises(SystemExit) as stop:
        lit_loss("validate", *small, "--trainer.callbacks+=terminates.Terminates")
    assert stop.value.code == 143
