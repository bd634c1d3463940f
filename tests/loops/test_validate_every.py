"""Validating every so many updates."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import DataLoader

import lit_loss
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, ZERO_3, on, standalone
from tests.harness.resuming import Numbers, plain, text
from tests.harness.runs import Unsized, run


class Plain(L.LightningModule):
    """It has no mixin. Its validation loss is the number of updates, so it only gets worse."""

    def __init__(self):
        super().__init__()
        self.layer, self.validated = torch.nn.Linear(1, 1), []

    def training_step(self, batch, index):
        return self.layer(batch).sum()

    def validation_step(self, batch, index):
        self.log("val_loss", float(self.global_step))

    def on_validation_end(self):
        self.validated.append(self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_plain(layout=ONE_DEVICE, *, first=(), last=(), validates=True, **arguments):
    """7 microbatches on each rank make 3 updates an epoch, of which the last is short."""

    def script(trainer, rank):
        module, rows = layout.own(Plain)(), torch.ones(7 * layout.ranks, 1)
        trainer.fit(module, DataLoader(rows), DataLoader(rows[:2]) if validates else None)
        assert trainer.check_val_every_n_epoch == 1
        return module.validated

    if layout.is_standalone:
        from lit_loss.pytorch_lightning import ValidateEvery
    else:
        ValidateEvery = lit_loss.ValidateEvery
    arguments = {"max_epochs": 3, "accumulate_grad_batches": 3} | arguments
    return run(layout, script, callbacks=[*first, ValidateEvery(2), *last], **arguments)[0]


@on(ONE_DEVICE, DDP, *standalone(ONE_DEVICE))
def test_it_counts_updates_across_epochs_and_short_windows_for_any_module(layout):
    assert fit_plain(layout).result == [2, 4, 6, 8]


@pytest.mark.parametrize("place", ["first", "last"])
@on(ONE_DEVICE, DDP)
def test_checkpoints_and_early_stopping_follow(layout, place, tmp_path):
    callbacks = [EarlyStopping("val_loss", patience=2), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)]
    outcome = fit_plain(layout, enable_checkpointing=True, **{place: callbacks})
    assert (outcome.result, outcome.global_step) == ([2, 4, 6], 6)
    assert sorted(path.stem for path in tmp_path.glob("*.ckpt")) == ["step=2", "step=4", "step=6"]


def test_a_checkpoint_that_is_saved_by_steps_is_scored_by_its_own_validation(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}-{val_loss:.0f}", "val_loss", save_top_k=-1, every_n_train_steps=4)
    fit_plain(last=[saver], enable_checkpointing=True)
    assert sorted(path.stem for path in tmp_path.glob("*.ckpt")) == ["step=4-val_loss=4", "step=8-val_loss=8"]


def test_without_validation_it_says_so_and_checkpoints_are_still_saved(tmp_path):
    outcome = fit_plain(validates=False, last=[ModelCheckpoint(tmp_path, "{step}")], enable_checkpointing=True)
    assert outcome.warned("has no validation")
    assert Path(tmp_path, "step=9.ckpt").exists()


@pytest.mark.parametrize(
    "other", [{"val_check_interval": 1}, {"check_val_every_n_epoch": 2}, {"val_check_interval": "00:00:01:00"}]
)
def test_a_second_interval_is_refused(other):
    with pytest.raises(ValueError, match=f"{next(iter(other))} both say"):
        fit_plain(**other)


def validations(source, layout=ONE_DEVICE, *, every=3, load=None, uses=1, callbacks=(), **arguments):
    """The validation loss by step."""

    def script(trainer, rank):
        L.seed_everything(0, verbose=False)
        module, found, data = Numbers(uses), {}, source()
        module.on_validation_end = lambda: found.update(
            {trainer.global_step: trainer.callback_metrics["val_loss"].item()}
        )
        trainer.fit(
            module, *[data, plain(4, rows=4)()][: 1 if isinstance(data, L.LightningDataModule) else 2], ckpt_path=load
        )
        return found

    callbacks = [lit_loss.ValidateEvery(every), *callbacks]
    return run(layout, script, callbacks=callbacks, **{"max_epochs": 2} | arguments)[0].result


@on(DDP, ZERO_3, FSDP)
def test_under_a_global_batch_every_split_validates_the_same_weights(layout):
    expected = validations(text(rows=40, batch_size=16, global_batch_size=16), every=2)
    assert list(expected) == [2, 4, 6]
    assert validations(text(rows=40, batch_size=2, global_batch_size=16), layout, every=2) == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.parametrize(
    ("source", "arguments", "updates"),
    [
        (plain(30), {"callbacks": [GradientAccumulationScheduler({1: 3})]}, 10),
        (lambda: Unsized(plain(30)()), {"accumulate_grad_batches": 2}, 8),
        (plain(30), {"accumulate_grad_batches": 2, "uses": 2}, 16),
        (plain(30), {"limit_train_batches": 2, "max_epochs": 5}, 10),
    ],
    ids=["scheduled", "stream", "reused", "limited"],
)
def test_it_holds_however_the_windows_come(source, arguments, updates):
    assert list(validations(source, **arguments)) == list(range(3, updates + 1, 3))


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 1}, {}], ids=["before_validating", "after"])
def test_a_resumed_run_makes_the_validations_that_were_left(saving, tmp_path):
    arguments = {"source": plain(20, rows=100), "accumulate_grad_batches": 2}
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    unbroken = validations(callbacks=[saver], enable_checkpointing=True, every=2, **arguments)
    for path in tmp_path.glob("*.ckpt"):
        first = int(path.stem.removeprefix("step=")) + (not saving)
        assert validations(load=path, every=2, **arguments) == {s: loss for s, loss in unbroken.items() if s >= first}
    assert list(unbroken) == [2, 4, 6]
