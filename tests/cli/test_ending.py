"""``lit-loss fit`` saves its last update, and gives each figure beside its own checkpoint."""

import csv
import json
from pathlib import Path

import pytest
import torch

from tests.cli.test_trainer_commands import small_in
from tests.harness.command import ON_CPU, in_table, lit_loss, printed

EVERY_2 = '--trainer.callbacks+={"class_path": "lit_loss.ValidateEvery", "init_args": {"updates": 2}}'
WORST = {"monitor": "val_loss", "mode": "max"}  # so that the best is an early one


def fit(*flags, **saving):
    saver = json.dumps({"class_path": "ModelCheckpoint", "init_args": {"dirpath": "saved"} | saving})
    limits = ["--data.batch_size=1", "--trainer.accumulate_grad_batches=4", "--trainer.max_steps=7"]
    return lit_loss("fit", *small_in(Path.cwd()), *limits, f"--trainer.callbacks+={saver}", *flags)


def step_of(path):
    return torch.load(path)["global_step"]


def assert_belongs(output, figure, checkpoint, step):
    path = printed(output, checkpoint)
    assert step_of(path) == step
    validated = in_table(lit_loss("validate", "--ckpt_path", path, *ON_CPU), "val_perplexity")
    assert float(printed(output, figure)) == pytest.approx(validated, abs=2e-4)


@pytest.mark.parametrize("saving", [{}, WORST], ids=str)
def test_a_run_that_ends_between_validations_names_each_checkpoint_with_its_own_figures(saving):
    output = fit("--trainer.val_check_interval=16", **saving)
    assert output.splitlines()[-1].startswith("Checkpoint: ")
    assert_belongs(output, "Validation perplexity", "Checkpoint", 7)
    if saving:
        assert_belongs(output, "Best validation perplexity", "Best checkpoint", 4)


@pytest.mark.parametrize(
    "saving", [{"every_n_train_steps": 3}, WORST | {"save_last": True}, WORST | {"save_last": "link"}], ids=str
)
def test_the_last_update_is_saved_whatever_else_is(saving):
    output = fit(EVERY_2, **saving)
    assert step_of(printed(output, "Checkpoint")) == 7
    if "save_last" in saving:
        assert (step_of("saved/last.ckpt"), step_of(printed(output, "Best checkpoint"))) == (7, 2)


def test_a_last_update_that_beats_the_kept_one_is_the_best():
    output = fit(EVERY_2, monitor="val_loss")
    assert printed(output, "Best checkpoint") == printed(output, "Checkpoint")


def test_a_resumed_run_knows_the_figures_of_an_earlier_best_and_names_its_checkpoint_if_nothing_is_left():
    first = fit(EVERY_2, "--trainer.max_steps=3", **WORST)
    resumed = fit(EVERY_2, "--ckpt_path", printed(first, "Checkpoint"), **WORST)
    assert printed(resumed, "Best validation loss") == printed(first, "Best validation loss")
    again = fit(EVERY_2, "--ckpt_path", printed(resumed, "Checkpoint"), **WORST)
    assert again.splitlines()[-8:] == resumed.splitlines()[-8:]


def test_under_a_global_batch_it_validates_every_two_updates_and_saves_the_last_once():
    flags = ["--data.batch_size=1", "--data.global_batch_size=4", "--trainer.max_steps=6", EVERY_2]
    output = lit_loss("fit", *small_in(Path.cwd()), *flags)
    with open("lightning_logs/version_0/metrics.csv") as file:
        assert [row["step"] for row in csv.DictReader(file) if row["val_loss"]] == ["1", "3", "5"]
    assert [str(path) for path in Path.cwd().rglob("*.ckpt")] == [printed(output, "Checkpoint")]


def test_a_run_without_validation_data_ends_with_its_checkpoint():
    assert step_of(printed(fit("--data.val_fraction=0"), "Checkpoint")) == 7
