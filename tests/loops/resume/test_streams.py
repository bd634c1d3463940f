"""A loader that takes the states of all ranks resumes in any layout, with nothing read twice."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint

from tests.harness.layouts import DDP, DDP_3, ONE_DEVICE
from tests.harness.tasks import pad
from tests.harness.unbroken import ROWS, assert_same_end, stops_at, train


class Lanes:
    """Rank r reads every W-th of the rows that are left. Its state is the rows that it knows to be read."""

    _trainer_ranks = None

    def __init__(self, _rank, rows=ROWS):
        self.rows, self.sampler, self.epoch, self.read = rows, self, 0, set()

    def set_epoch(self, epoch):
        self.epoch, self.read = epoch, set()

    def __iter__(self):
        rank, ranks = self._trainer_ranks
        for row in [row for row in range(len(self.rows)) if row not in self.read][rank::ranks]:
            self.read.add(row)
            yield pad([self.rows[(row + self.epoch) % len(self.rows)]])

    def state_dict(self):
        return {"epoch": self.epoch, "read": sorted(self.read)}

    def load_state_dict(self, state):
        raise AssertionError("It needs the states of all ranks.")

    def _load_states(self, states):
        self.read = {row for state in states if state["epoch"] == self.epoch for row in state["read"]}


def train_lanes(layout, source=Lanes, **arguments):
    return train(layout, source, dropout=0, accumulate_grad_batches=6 // layout.ranks, max_epochs=2, **arguments)


class SavesBeforeAnUpdate(L.Callback):
    def __init__(self, path):
        self.path, self.indices = path, []

    def on_train_batch_start(self, trainer, module, batch, index):
        if not self.indices:
            trainer.save_checkpoint(self.path)
            assert index == trainer.global_step % 3 * trainer.accumulate_grad_batches
        self.indices.append(index)


def test_a_run_moves_to_other_ranks_after_every_update(tmp_path):
    unbroken, checkpoint = train_lanes(ONE_DEVICE), None
    for step, layout in enumerate([DDP, DDP_3, ONE_DEVICE, DDP_3, DDP], start=1):
        early, saved = tmp_path / f"early_{step}.ckpt", tmp_path / f"{step}.ckpt"
        outcomes = train_lanes(
            layout, load=checkpoint, save=saved, callbacks=[stops_at(step), SavesBeforeAnUpdate(early)]
        )
        assert not outcomes[0].warned("starts over")
        assert_same_end(train_lanes(ONE_DEVICE, load=early), unbroken, tolerance=1e-5)
        checkpoint = saved
    assert_same_end(train_lanes(DDP, load=checkpoint), unbroken, tolerance=1e-5)


def interrupt(trainer, module, batch, index):
    if index == 4:
        raise SystemExit


def test_a_checkpoint_that_an_exception_saves_has_the_states(tmp_path):
    callbacks = [LambdaCallback(on_train_batch_start=interrupt), OnExceptionCheckpoint(tmp_path, "saved")]
    train_lanes(DDP, callbacks=callbacks, enable_checkpointing=True)
    assert_same_end(train_lanes(ONE_DEVICE, load=tmp_path / "saved.ckpt"), train_lanes(DDP), tolerance=1e-5)


@pytest.mark.parametrize("layout", [DDP, ONE_DEVICE], ids=["same_layout", "another"])
def test_without_the_states_it_reads_again_and_warns(layout, tmp_path):
    train_lanes(DDP, callbacks=[LambdaCallback(on_train_batch_start=interrupt)], save=tmp_path / "saved.ckpt")
    resumed = train_lanes(layout, load=tmp_path / "saved.ckpt")
    if layout is DDP:
        assert resumed[0].warned("unless the whole epoch has had this run's global batch")
        torch.testing.assert_close(resumed[0].result, train_lanes(DDP)[0].result, rtol=0, atol=0)
    else:
        assert resumed[0].warned("starts over")
