"""Wherever and however a run is interrupted, it resumes to the end of an unbroken one."""

import random
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.harness.exactness import assert_updates
from tests.harness.launch import launch
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.reference import windows_of
from tests.harness.runs import fit, loader_of, run
from tests.harness.stopping import ACTIONS, INSIDE_UPDATE, SAVED, SCHEDULERS, Failure, Interruption, train
from tests.harness.tasks import LM, Tokens, pad, ragged_shards
from tests.scripts import raises_on_one_rank

REQUESTS = ("should_stop", "sigterm", "requeue")


def assert_resumes(layout, folder, interruption, unbroken, **arguments):
    print(interruption)
    action, is_torn = interruption.action, interruption.moment in INSIDE_UPDATE
    if action == "save" and is_torn:
        for outcome in train(layout, folder, interruption, may_fail=True, **arguments):
            assert "`on_train_batch_end` or `on_before_optimizer_step`" in str(outcome.error)
        assert not (folder / SAVED).exists()
        return
    outcomes = train(layout, folder, interruption, **arguments)
    ends = [outcome.result for outcome in outcomes]
    assert len({end.state["updates"] for end in ends}) == 1
    if action == "error" and is_torn:
        assert all(outcome.warned("in the middle of an update") for outcome in outcomes)
        assert not (folder / SAVED).exists()
        return
    assert {end.raised for end in ends} == {{"sigterm": SIGTERMException, "error": Failure}.get(action)}
    if action in ("should_stop", "sigterm"):
        assert ends[0].state["updates"] - ends[0].updates_at_interruption in (0, 1)
    if action in ("requeue", "save"):
        assert ends[0].state == unbroken.state
    if action == "requeue":
        assert (folder / "requeued").read_text() == "requeue 7\n"
    for outcome in train(layout, folder, load="hpc" if action == "requeue" else folder / SAVED, **arguments):
        assert outcome.result.state == unbroken.state


def interruptions(layout, unbroken, actions, seed):
    """One at each kind of moment. A request comes to one rank, while an error or a save takes all."""
    rng = random.Random(seed)
    for moment, count in unbroken.moments.items():
        action = rng.choice(actions)
        if layout is FSDP and action == "save" and moment.endswith("forward"):
            action = "requeue"  # FSDP2 cannot save while a forward pass holds its weights, but this waits
        if moment != "on_train_end" or action not in REQUESTS:  # there is nothing left to stop
            ranks = (rng.randrange(layout.ranks),) if action in REQUESTS else (0, 1)
            yield Interruption(action, moment, rng.randrange(count), ranks)


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("validation", [{}, {"val_check_interval": 3}], ids=["at_epoch_ends", "every_3_batches"])
def test_one_device_resumes_from_every_hook(action, validation, tmp_path):
    unbroken = train(ONE_DEVICE, tmp_path, **validation)[0].result
    assert len(unbroken.moments) >= 22
    assert all(state["last_epoch"] for state in unbroken.state["schedulers"])
    for interruption in interruptions(ONE_DEVICE, unbroken, [action], seed=f"{action}{validation}"):
        assert_resumes(ONE_DEVICE, tmp_path / interruption.moment, interruption, unbroken, **validation)


@pytest.mark.parametrize("moment", ["on_train_epoch_start", "on_train_batch_end", "on_validation_end"])
@pytest.mark.parametrize("action", ["should_stop", "save"])
def test_one_device_resumes_from_each_place_in_an_epoch(action, moment, tmp_path):
    arguments = {"val_check_interval": 2, "max_epochs": 2, "num_sanity_val_steps": 0}
    unbroken = train(ONE_DEVICE, tmp_path, **arguments)[0].result
    for occurrence in range(unbroken.moments[moment] // 2, unbroken.moments[moment]):
        interruption = Interruption(action, moment, occurrence)
        assert_resumes(ONE_DEVICE, tmp_path / str(occurrence), interruption, unbroken, **arguments)


@on(DDP, ZERO_2, ZERO_3, FSDP)
def test_several_ranks_resume_from_every_hook(layout, tmp_path):
    # DeepSpeed takes one scheduler.
    schedulers = {"zero2": ["plateau"], "zero3": ["each_update"]}.get(layout.name, list(SCHEDULERS))
    arguments = {"schedulers": schedulers, "max_epochs": 2}
    unbroken = train(layout, tmp_path, **arguments)[0].result
    for interruption in interruptions(layout, unbroken, list(ACTIONS), seed=layout.name):
        assert_resumes(layout, tmp_path / interruption.moment, interruption, unbroken, **arguments)


@on(ONE_DEVICE, DDP)
def test_a_stop_on_one_rank_validates_once_on_all_and_waits_for_min_steps(layout, tmp_path):
    interruption = Interruption("should_stop", "on_train_batch_start", 0, ranks=(layout.ranks - 1,))
    arguments = {"schedulers": [], "accumulate_grad_batches": 1, "min_epochs": 0}
    for min_steps, updates in ((None, 1), (3, 3)):
        for outcome in train(layout, tmp_path, interruption, min_steps=min_steps, **arguments):
            assert outcome.result.state["updates"] == updates
            assert len(outcome.validations) == 1
            assert [step for step, _ in outcome.logged["val_loss"]] in ([], [updates - 1])  # only the first rank logs


@on(ONE_DEVICE, DDP)
def test_a_time_limit_and_early_stopping_end_between_two_updates(layout, tmp_path):
    class Late(Timer):
        def time_elapsed(self, stage="train"):
            return 60.0 if self.batches >= 3 else 0.0

        def on_train_batch_start(self, trainer, *_):
            self.batches += 1

    (late := Late("00:00:00:01")).batches = 0
    early = EarlyStopping("val_loss", stopping_threshold=100.0)
    unbroken = train(layout, tmp_path, val_check_interval=3)[0].result
    for callback in (late, early):
        never = Interruption("should_stop", "never", 0)
        for outcome in train(layout, tmp_path, never, callbacks=[callback], val_check_interval=3):
            assert outcome.result.state["updates"] == 2
        assert train(layout, tmp_path, load=tmp_path / SAVED, val_check_interval=3)[0].result.state == unbroken.state


def test_a_save_that_broke_off_does_not_keep_a_requeued_job_from_resuming(tmp_path):
    unbroken = train(ONE_DEVICE, tmp_path, Interruption("requeue", "forward", 3))[0].result
    for name in ("hpc_ckpt_2.ckpt.partial", "hpc_ckpt_2.ckpt.partial0"):
        (tmp_path / name).mkdir()
        (outcome,) = train(ONE_DEVICE, tmp_path, load="hpc")
        assert outcome.result.state == unbroken.state
        assert outcome.result.moments["forward"] == unbroken.moments["forward"] - 4
        assert outcome.warned("hpc_ckpt_1.ckpt")


@on(DDP)
def test_a_model_checkpoint_saves_on_an_exception_only_between_two_updates(layout, tmp_path):
    unbroken = train(layout, tmp_path)[0].result
    saving = ModelCheckpoint(tmp_path, "{step}", save_on_exception=True, save_last=True, every_n_epochs=0)
    for moment in ("forward", "after_optimizer_step"):
        train(layout, tmp_path, Interruption("error", moment, 3), callbacks=[saving])
        assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == ["last.ckpt", "step=1.ckpt"]
    assert train(layout, tmp_path, load=tmp_path / "last.ckpt")[0].result.state == unbroken.state


def test_weights_alone_may_be_saved_at_any_moment(tmp_path, monkeypatch):
    monkeypatch.setitem(ACTIONS, "save", lambda trainer: trainer.save_checkpoint(tmp_path / SAVED, weights_only=True))
    train(ONE_DEVICE, tmp_path, Interruption("save", "after_optimizer_step", 0))
    assert (tmp_path / SAVED).exists()


def test_a_plateau_on_an_average_that_the_checkpoint_lacks_gives_a_warning(tmp_path, monkeypatch):
    plateau = SCHEDULERS["plateau"]
    monkeypatch.setitem(SCHEDULERS, "own", lambda optimizer: plateau(optimizer) | {"monitor": "rows"})
    logs = LambdaCallback(
        on_train_batch_end=lambda _, module, *args: module.log("rows", 1.0, on_epoch=True, on_step=False, batch_size=1)
    )
    arguments = {"schedulers": ["own"], "callbacks": [logs]}
    for moment, is_inside_epoch in (("on_train_batch_end", True), ("on_train_epoch_end", False)):
        train(ONE_DEVICE, tmp_path, Interruption("save", moment, 1), **arguments)
        assert train(ONE_DEVICE, tmp_path, load=tmp_path / SAVED, **arguments)[0].warned("'rows'") == is_inside_epoch


@pytest.mark.parametrize(("rank", "saver"), [(0, "OnExceptionCheckpoint"), (1, "ModelCheckpoint")])
def test_an_error_on_one_rank_ends_the_run_and_leaves_the_previous_checkpoint(rank, saver):
    (output,) = launch([raises_on_one_rank.__file__, rank, saver], exit_codes=(1, -9))  # Lightning's launcher kills
    assert "ValueError: a bad row" in output
    assert "did not stop all ranks at the same point" in output
    assert {path.name: torch.load(path)["global_step"] for path in Path().glob("*.ckpt")} == {"last.ckpt": 1}


@on(ONE_DEVICE, DDP, ZERO_2)
def test_should_stop_finishes_the_window(layout):
    class Stops(LM):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop = batch_idx >= 2

    shards = ragged_shards(layout.ranks, 6)
    outcomes = fit(layout, Tokens(Stops), shards, accumulate_grad_batches=2)
    assert_updates(outcomes, Tokens(), windows_of(shards, 2)[:2])


@on(DDP, ZERO_3)
@pytest.mark.parametrize(
    ("hook", "signalled", "batches"),
    [("training_step", [0], 3), ("training_step", [1], 3), ("validation_step", [0, 1], 6)],
)
def test_sigterm_on_any_rank_stops_all_after_the_same_batch(layout, hook, signalled, batches):
    def script(trainer, rank):
        module, loader = Tokens().module(), loader_of(map(pad, ragged_shards(2, 20)[rank]))
        step = getattr(module, hook)

        def signalling_step(batch, batch_idx):
            if rank in signalled and batch_idx == rank:
                signal.raise_signal(signal.SIGTERM)
            return step(batch)

        setattr(module, hook, signalling_step)
        with pytest.raises(SIGTERMException):
            trainer.fit(module, loader, loader)

    outcomes = run(layout, script, accumulate_grad_batches=3, val_check_interval=6, use_distributed_sampler=False)
    assert [outcome.hooks["on_train_batch_end"] for outcome in outcomes] == [batches] * 2
    assert_updates(outcomes, Tokens(), windows_of(ragged_shards(2, 20), 3)[: batches // 3])


@on(ONE_DEVICE, DDP, ZERO_2)
@pytest.mark.parametrize("monitor", ["val_loss", "train_loss"])
def test_early_stopping_stops_every_rank(layout, monitor):
    shards, stopping = ragged_shards(layout.ranks, [3, 2]), EarlyStopping(monitor, min_delta=100, patience=2)
    outcomes = fit(layout, Tokens(), shards, validation=shards, max_epochs=9, callbacks=[stopping])
    assert [len(outcome.validations) for outcome in outcomes] == [3] * layout.ranks
