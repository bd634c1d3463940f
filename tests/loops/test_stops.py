"""Wherever and however a run is interrupted, it resumes to the end of an unbroken one."""

import multiprocessing
import os
import random
import signal
import subprocess
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    ModelPruning,
    OnExceptionCheckpoint,
    Timer,
    WeightAveraging,
)
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader

from tests.harness.exactness import assert_updates
from tests.harness.launch import launch
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, SEQUENCE, TENSOR, ZERO_2, ZERO_3, on
from tests.harness.parallel import ShippedTokens
from tests.harness.reference import windows_of
from tests.harness.runs import fit, flat_weights, loader_of, run
from tests.harness.stopping import ACTIONS, INSIDE_UPDATE, ROWS, SAVED, SCHEDULERS, Failure, Interruption, Slurm, train
from tests.harness.tasks import LM, Tokens, pad, ragged_shards
from tests.scripts import raises_on_one_rank, terminated_in_a_notebook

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


@on(TENSOR, SEQUENCE)
@pytest.mark.parametrize("action", ["should_stop", "sigterm"])
@pytest.mark.parametrize("replica", [0, 1])
def test_a_request_to_one_replica_of_a_rank_reaches_all(layout, action, replica):
    def request(trainer, module, batch, index):
        if (trainer.global_rank, index) == (replica, 2):
            ACTIONS[action](trainer)

    def script(trainer, rank):
        with pytest.raises(SIGTERMException) if action == "sigterm" else nullcontext():
            trainer.fit(ShippedTokens().module(), loader_of([pad(ROWS[:2])] * 8))

    outcomes = run(layout, script, callbacks=[LambdaCallback(on_train_batch_start=request)], accumulate_grad_batches=2)
    assert [outcome.global_step for outcome in outcomes] == [2, 2]


class AveragesEpochs(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


@pytest.mark.parametrize(
    ("callback", "updates"),
    [
        (lambda: EarlyStopping("val_loss", min_delta=100, patience=2, check_on_train_epoch_end=True), 12),
        (lambda: EarlyStopping("val_loss", min_delta=100, patience=2, check_on_train_epoch_end=False), 12),
        (AveragesEpochs, 16),
    ],
    ids=["patience_in_epochs", "patience_in_validations", "average_of_epochs"],
)
def test_a_callback_does_not_count_the_hooks_that_only_a_stop_causes(callback, updates, tmp_path):
    unbroken = train(ONE_DEVICE, tmp_path, callbacks=[callback()], max_epochs=4)[0].result
    assert unbroken.state["updates"] == updates
    callbacks = [callback(), saver := ModelCheckpoint(tmp_path)]
    train(ONE_DEVICE, tmp_path, Interruption("should_stop", "on_train_batch_start", 9), callbacks=callbacks)
    assert saver.best_model_path.endswith("step=6.ckpt")
    (resumed,) = train(ONE_DEVICE, tmp_path, load=saver.best_model_path, callbacks=[callback()], max_epochs=4)
    assert resumed.result.state == unbroken.state


@pytest.mark.parametrize("at_epoch_end", [True, False])
@pytest.mark.parametrize(("batch", "epochs"), [(9, [0]), (13, [0, 1])])
def test_a_stop_prunes_only_where_an_unbroken_run_would(at_epoch_end, batch, epochs, tmp_path):
    pruned = []
    pruning = ModelPruning("l1_unstructured", apply_pruning=pruned.append, prune_on_train_epoch_end=at_epoch_end)
    train(ONE_DEVICE, tmp_path, Interruption("should_stop", "on_train_batch_start", batch), callbacks=[pruning])
    assert pruned == epochs


@on(ONE_DEVICE, DDP, ZERO_3)
@pytest.mark.parametrize(("stage", "hook"), [("validate", "validation"), ("test", "test")])
@pytest.mark.parametrize(("signalled", "on_several"), [(1, 16), (19, 20)])
def test_sigterm_to_one_rank_stops_an_evaluation_on_all(layout, stage, hook, signalled, on_several):
    def script(trainer, rank):
        started = []

        def start(trainer, module, batch, index):
            started.append(index)
            if (rank, index) == (layout.ranks - 1, signalled):
                signal.raise_signal(signal.SIGTERM)

        trainer.callbacks.append(LambdaCallback(**{f"on_{hook}_batch_start": start}))
        with pytest.raises(SIGTERMException):
            getattr(trainer, stage)(Tokens().module(), loader_of([pad(ROWS[:2])] * 20), verbose=False)
        return len(started)

    batches = signalled + 1 if layout is ONE_DEVICE else on_several
    assert {outcome.result for outcome in run(layout, script, use_distributed_sampler=False)} == {batches}


def test_the_requeue_signal_to_one_rank_of_an_evaluation_saves_on_all(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/requeued"\n')
    scontrol.chmod(0o755)

    def script(trainer, rank):
        def start(trainer, module, batch, index):
            if (rank, index) == (1, 1):
                signal.raise_signal(signal.SIGUSR1)

        loader = DataLoader(ROWS, 2, collate_fn=pad)
        unbroken = trainer.validate(module := Tokens().module(), loader, verbose=False)
        trainer.callbacks.append(LambdaCallback(on_validation_batch_start=start))
        with patch.dict(os.environ, SLURM_JOB_ID="7", PATH=f"{tmp_path}:{os.environ['PATH']}"):
            assert trainer.validate(module, loader, verbose=False) == unbroken

    run(DDP, script, plugins=[Slurm()], default_root_dir=tmp_path)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert (tmp_path / "hpc_ckpt_1.ckpt").is_file()


def test_sigterm_saves_although_the_ranks_are_in_different_process_groups(tmp_path):
    own_group = LambdaCallback(on_train_start=lambda *_: torch.distributed.new_group([0]))
    callbacks = [own_group, OnExceptionCheckpoint(tmp_path, Path(SAVED).stem)]
    train(DDP, tmp_path, Interruption("sigterm", "forward", 2), callbacks=callbacks)
    assert torch.load(tmp_path / SAVED)["global_step"] == 2


@pytest.mark.parametrize(("hook", "updates"), [("on_train_batch_start", 1), ("on_validation_batch_start", 7)])
def test_sigterm_that_also_ends_the_loaders_workers_is_obeyed_like_any_other(hook, updates, tmp_path):
    others = set(multiprocessing.active_children())

    def terminate_job(*_):
        """As a job scheduler does. A worker would take its own parent's signal for the end of the data."""
        if workers := set(multiprocessing.active_children()) - others:
            signal.raise_signal(signal.SIGTERM)
            subprocess.run(["sh", "-c", f"kill {' '.join(str(worker.pid) for worker in workers)}"], check=True)
            for worker in workers:
                worker.join()

    def script(trainer, rank, load=None, workers=0):
        loaders = [DataLoader(rows, 1, collate_fn=pad, num_workers=workers) for rows in (ROWS, ROWS * 3)]
        trainer.fit(module := Tokens().module(), *loaders, ckpt_path=load)
        return flat_weights(module).tolist()

    arguments = {"accumulate_grad_batches": 2, "max_epochs": 2}
    callbacks = [LambdaCallback(**{hook: terminate_job}), OnExceptionCheckpoint(tmp_path, Path(SAVED).stem)]
    with pytest.raises(SIGTERMException):
        run(ONE_DEVICE, partial(script, workers=1), callbacks=callbacks, enable_checkpointing=True, **arguments)
    assert torch.load(tmp_path / SAVED)["global_step"] == updates
    (resumed,) = run(ONE_DEVICE, partial(script, load=tmp_path / SAVED), **arguments)
    assert resumed.result == run(ONE_DEVICE, script, **arguments)[0].result


def test_sigterm_to_a_forked_rank_saves_and_does_not_leave_the_notebook_waiting():
    (output,) = launch([terminated_in_a_notebook.__file__], exit_codes=(1,))
    assert "process 0 terminated with exit code 143" in output
    assert torch.load("saved.ckpt")["global_step"] == 2


def test_a_plateau_on_a_value_of_each_ranks_own_keeps_their_weights_together():
    def log(trainer, module):
        module.log("own", 1.0 if trainer.global_rank == 0 else 0.5**trainer.current_epoch)

    def script(trainer, rank):
        module = Tokens().module()
        optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        module.configure_optimizers = lambda: {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "own"}
        trainer.fit(module, DataLoader(ROWS, 4, collate_fn=pad))
        return optimizer.param_groups[0]["lr"]

    first, second = run(DDP, script, callbacks=[LambdaCallback(on_train_epoch_end=log)], max_epochs=3)
    assert first.result == second.result == 0.25
    assert torch.equal(first.weights[-1], second.weights[-1])
    assert first.warned("ReduceLROnPlateau monitors 'own', which differs")


def test_an_average_is_not_taken_for_the_trained_weights_unannounced(tmp_path):
    saving = OnExceptionCheckpoint(tmp_path, Path(SAVED).stem)
    in_validation = Interruption("error", "validation_forward", 2)
    assert train(ONE_DEVICE, tmp_path, in_validation, callbacks=[WeightAveraging(), saving])[0].warned("swapped")
    assert not (tmp_path / SAVED).exists()
    for action, is_after_fit in (("save", False), ("should_stop", True)):
        train(ONE_DEVICE, tmp_path, Interruption(action, "on_train_batch_end", 5), callbacks=[WeightAveraging()])
        (resumed,) = train(ONE_DEVICE, tmp_path, load=tmp_path / SAVED, callbacks=[WeightAveraging()])
        assert resumed.warned("goes on from their average") == is_after_fit


def test_a_resume_without_the_pruning_masks_gives_a_warning(tmp_path):
    def pruning():
        return [ModelPruning("l1_unstructured", amount=0.2)]

    train(ONE_DEVICE, tmp_path, Interruption("save", "on_train_epoch_start", 1), callbacks=pruning())
    assert train(ONE_DEVICE, tmp_path, load=tmp_path / SAVED, callbacks=pruning())[0].warned("saves no masks")
