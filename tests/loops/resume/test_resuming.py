"""A run that is stopped anywhere and resumed ends with the weights of an unbroken one."""

import os
import signal
import sys

import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)

from tests.harness.layouts import DDP, DDP_3, ENGINES, ONE_DEVICE, ZERO_2, on
from tests.harness.unbroken import (
    ROWS,
    SOURCES,
    Scheduled,
    assert_resumes_from_anywhere,
    assert_same_end,
    stops_at,
    text,
    train,
)


@on(*ENGINES)
@pytest.mark.parametrize("source", ["text", "stream"])
def test_every_engine_resumes_from_inside_a_window_or_an_epoch_or_from_its_end(layout, source, tmp_path):
    assert_resumes_from_anywhere(layout, SOURCES[source], tmp_path)


@on(ONE_DEVICE, DDP)
@pytest.mark.parametrize("source", [name for name in SOURCES if name not in ("text", "stream")])
def test_every_kind_of_loader_resumes_from_anywhere(layout, source, tmp_path):
    assert_resumes_from_anywhere(layout, SOURCES[source], tmp_path)


@pytest.mark.parametrize("source", ["text", "stateful", "stream"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"limit_train_batches": 3},
        {"val_check_interval": 3, "num_sanity_val_steps": 1},
        {"accumulate_grad_batches": 1, "callbacks": [GradientAccumulationScheduler({1: 3})]},
        {"max_steps": 11, "max_epochs": -1, "reload_dataloaders_every_n_epochs": 1},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_trainer_options_resume_from_anywhere(source, arguments, tmp_path):
    assert_resumes_from_anywhere(ONE_DEVICE, SOURCES[source], tmp_path, **arguments)


@on(ONE_DEVICE, ZERO_2)
@pytest.mark.parametrize("source", ["text", "stateful"])
def test_a_run_that_is_stopped_after_every_update_ends_the_same(layout, source, tmp_path):
    unbroken, checkpoint = train(layout, SOURCES[source]), None
    for step in range(1, unbroken[0].global_step + 1):
        saved = tmp_path / f"{step}.ckpt"
        resumed, checkpoint = (
            train(layout, SOURCES[source], load=checkpoint, save=saved, callbacks=[stops_at(step)]),
            saved,
        )
    assert_same_end(resumed, unbroken)


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 2}], ids=["at_epoch_ends", "every_2_updates"])
def test_a_killed_run_restarts_from_its_last_checkpoint(saving):
    def kill(trainer, *_):
        if trainer.global_step == 7:
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [ModelCheckpoint(".", save_last=True, **saving), LambdaCallback(on_after_backward=kill)]
    if not (child := os.fork()):
        try:
            train(ONE_DEVICE, SOURCES["text"], callbacks=callbacks, enable_checkpointing=True)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert_same_end(train(ONE_DEVICE, SOURCES["text"], load="last.ckpt"), train(ONE_DEVICE, SOURCES["text"]))


@on(ONE_DEVICE, DDP)
def test_max_steps_does_not_drop_the_rest_of_an_epoch(layout, tmp_path):
    train(layout, SOURCES["text"], save=tmp_path / "saved.ckpt", max_steps=2)
    resumed = train(layout, SOURCES["text"], load=tmp_path / "saved.ckpt", max_steps=8)
    assert_same_end(resumed, train(layout, SOURCES["text"], max_steps=8))


@on(ONE_DEVICE, DDP)
@pytest.mark.parametrize("cause", ["sigterm", "error"])
def test_a_checkpoint_that_an_exception_saves_loses_no_row(layout, cause, tmp_path):
    def interrupt(trainer, module, batch, index):
        if index == 3 and cause == "error":
            raise SystemExit
        if index == 1:
            os.kill(os.getpid(), signal.SIGTERM if cause == "sigterm" else 0)

    callbacks = [LambdaCallback(on_train_batch_start=interrupt), OnExceptionCheckpoint(tmp_path, "saved")]
    stopped = train(layout, SOURCES["stateful"], dropout=0, callbacks=callbacks, enable_checkpointing=True)
    assert 0 < stopped[0].global_step < 3
    resumed = train(layout, SOURCES["stateful"], dropout=0, load=tmp_path / "saved.ckpt")
    assert_same_end(resumed, train(layout, SOURCES["stateful"], dropout=0))


@pytest.mark.parametrize(("before", "after"), [(ONE_DEVICE, DDP_3), (DDP, ONE_DEVICE)], ids=["1_to_3", "2_to_1"])
@pytest.mark.parametrize(
    "options", [{"global_batch_size": 4, "batch_size": 1}, {"packing": True, "global_batch_tokens": 32}], ids=str
)
def test_with_a_global_batch_a_run_resumes_on_other_devices(before, after, options, tmp_path):
    arguments = {"source": lambda _: text(**options), "dropout": 0, "accumulate_grad_batches": 1}
    train(before, save=tmp_path / "saved.ckpt", callbacks=[stops_at(2)], **arguments)
    assert_same_end(train(after, load=tmp_path / "saved.ckpt", **arguments), train(before, **arguments), tolerance=1e-5)


@pytest.mark.parametrize(
    ("source", "seed", "warning"),
    [
        (lambda _: text(ROWS[:12], batch_size=2), 0, "starts over"),
        (SOURCES["text"], 1, "same seed"),
        (lambda _: text(ROWS[::-1], batch_size=2), 0, "not what the checkpoint"),
    ],
    ids=["rows", "seed", "data"],
)
def test_a_run_that_cannot_carry_on_exactly_says_so(source, seed, warning):
    train(ONE_DEVICE, SOURCES["text"], seed=0, save="saved.ckpt", callbacks=[stops_at(2)])
    assert train(ONE_DEVICE, source, seed=seed, load="saved.ckpt")[0].warned(warning)


@pytest.mark.parametrize("at_epoch_end", [True, False], ids=["epoch_end", "validation_end"])
def test_a_plateau_scheduler_takes_the_step_that_came_after_the_checkpoint(at_epoch_end):
    class Plateau(Scheduled):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    saves = ModelCheckpoint(".", "{epoch}", save_top_k=-1, save_on_train_epoch_end=at_epoch_end)
    arguments = {"layout": ONE_DEVICE, "source": SOURCES["text"], "module_class": Plateau}
    unbroken = train(**arguments, callbacks=[saves], enable_checkpointing=True)
    train(**arguments, max_epochs=2, save="after_fit.ckpt")
    for checkpoint in ("epoch=0.ckpt", "epoch=1.ckpt", "after_fit.ckpt"):
        assert_same_end(train(**arguments, load=checkpoint), unbroken)


def test_a_deepspeed_checkpoint_survives_a_save_that_breaks_off(tmp_path):
    def break_off(trainer, module):
        trainer.strategy.model._save_zero_checkpoint = lambda *args, **kwargs: sys.exit()  # the weights are written

    last = tmp_path / "last.ckpt"
    for step in (1, 2):
        train(ZERO_2, SOURCES["text"], save=last, callbacks=[stops_at(step)])
    saves = LambdaCallback(on_train_start=break_off, on_train_epoch_end=lambda t, _: t.save_checkpoint(last))
    train(ZERO_2, SOURCES["text"], callbacks=[saves])
    assert_same_end(train(ZERO_2, SOURCES["text"], load=last), train(ZERO_2, SOURCES["text"]))


def test_an_epoch_that_a_hook_ended_is_not_taken_up_again():
    class Skips(Scheduled):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 2 else None

    arguments = {"layout": ONE_DEVICE, "source": SOURCES["shuffled"], "module_class": Skips}
    train(**arguments, max_epochs=3, save="saved.ckpt")
    assert_same_end(train(**arguments, max_epochs=6, load="saved.ckpt"), train(**arguments, max_epochs=6))
