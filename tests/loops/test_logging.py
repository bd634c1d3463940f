"""The logged names, and Lightning's callbacks that read them."""

import time

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar

from tests.harness.layouts import DDP, ENGINES, ONE_DEVICE, ZERO_2, on
from tests.harness.runs import fit, loader_of, run
from tests.harness.tasks import LM, Tokens, pad, ragged_shards, shards_with

TRAIN = {"train_loss", "train_tokens", "train_grad_norm", "train_tokens_seen", "train_tokens_per_second"}
VALIDATION = {"val_loss", "val_tokens", "val_perplexity"}


def steps_of(outcome, name):
    return [step for step, _ in outcome.logged[name]]


@on(*ENGINES)
def test_each_name_reaches_the_logger_once_per_update(layout):
    shards = shards_with([3, 5, 2, 2, 7], [1, 1, 4])[: layout.ranks]
    outcome, *_ = fit(layout, Tokens(), shards, validation=shards, accumulate_grad_batches=2)
    assert set(outcome.logged) == TRAIN | VALIDATION | {"epoch"}
    assert all(steps_of(outcome, name) == [0, 1, 2] for name in TRAIN)
    assert all(len(outcome.logged[name]) == 1 for name in VALIDATION)
    expected = [8, 12, 19] if layout.ranks == 1 else [10, 18, 25]
    assert [value for _, value in outcome.logged["train_tokens_seen"]] == expected


@on(ONE_DEVICE, DDP, ZERO_2)
def test_log_every_n_steps_counts_updates(layout):
    outcome, *_ = fit(layout, Tokens(), ragged_shards(layout.ranks, 13), accumulate_grad_batches=2, log_every_n_steps=3)
    assert steps_of(outcome, "train_loss") == [2, 5]


@on(ONE_DEVICE, DDP)
def test_tokens_per_second_is_all_ranks_tokens_over_the_windows_time(layout):
    class TakesTwoSeconds(LM):
        def training_step(self, batch):
            clock.append(clock[-1] + 2)
            return super().training_step(batch)

        def validation_step(self, batch):
            clock.append(clock[-1] + 100)

    def script(trainer, rank):
        loader = loader_of(map(pad, shards_with([3, 5], [4, 8])[rank]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: clock[-1])
            trainer.fit(Tokens(TakesTwoSeconds).module(), loader, loader)

    clock = [0.0]
    for outcome in run(layout, script, accumulate_grad_batches=2, val_check_interval=1, use_distributed_sampler=False):
        assert outcome.updates[0]["train_tokens_per_second"] == (2 if layout.ranks == 1 else 5)


def test_log_name_renames_and_silences():
    class Renames(LM):
        def log_name(self, stage, metric):
            return f"{stage}/{metric}" if metric in ("loss", "perplexity") else None

    (outcome,) = fit(ONE_DEVICE, Tokens(Renames), ragged_shards(1, 2), validation=ragged_shards(1, 2))
    assert set(outcome.logged) == {"train/loss", "val/loss", "val/perplexity", "epoch"}


def test_a_name_that_the_user_logs_too_is_warned_of():
    class LogsToo(LM):
        def training_step(self, batch):
            loss = super().training_step(batch)
            self.log("train_loss", loss)
            return loss

    (outcome,) = fit(ONE_DEVICE, Tokens(LogsToo), ragged_shards(1, 2))
    assert outcome.warned("Both your `self.log` call and lit_loss log 'train_loss'")


@on(ONE_DEVICE, DDP, ZERO_2)
@pytest.mark.parametrize(
    ("monitor", "when"), [("val_perplexity", {}), ("train_loss", {"every_n_train_steps": 1})], ids=["val", "train"]
)
def test_model_checkpoint_keeps_the_best(layout, monitor, when, tmp_path):
    shards = ragged_shards(layout.ranks, 3)

    def script(trainer, rank):
        loader = loader_of(map(pad, shards[rank]))
        trainer.fit(Tokens(learning_rate=6.0).module(), loader, loader)
        return trainer.checkpoint_callback.best_model_score.item(), trainer.checkpoint_callback.best_model_path

    arguments = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(tmp_path, monitor=monitor, **when)]}
    for outcome in run(
        layout, script, max_epochs=3, accumulate_grad_batches=2, use_distributed_sampler=False, **arguments
    ):
        best = min(metrics[monitor] for metrics in (outcome.updates if when else outcome.validations))
        assert outcome.result == (best, *map(str, tmp_path.glob("*.ckpt")))


def test_the_progress_bar_shows_the_loss_and_the_perplexity(capsys):
    shards = ragged_shards(1, 3)
    (outcome,) = fit(
        ONE_DEVICE, Tokens(), shards, validation=shards, enable_progress_bar=True, callbacks=[TQDMProgressBar()]
    )
    last_line = capsys.readouterr().out.split("\r")[-1]
    assert "3/3" in last_line
    for name in ("train_loss", "val_loss", "val_perplexity"):
        shown = float(last_line.split(f"{name}=")[1].split(",")[0].rstrip("]\n"))
        assert shown == pytest.approx(outcome.validations[-1][name], rel=1e-2)


def test_barebones_trains_and_logs_nothing():
    module, loader = Tokens().module(), loader_of(map(pad, ragged_shards(1, 3)[0]))
    trainer = L.Trainer(accelerator="cpu", barebones=True, max_epochs=1, accumulate_grad_batches=2)
    trainer.fit(module, loader, loader)
    assert trainer.global_step == 2
    assert not trainer.callback_metrics
