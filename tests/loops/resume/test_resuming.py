"""A run that is stopped anywhere and resumed ends with the weights of an unbroken one."""

import os
import random
import signal
import sys
from contextlib import suppress

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_loss.data import PackedBatchSampler, TextDataModule, collate_packed
from tests.harness.layouts import DDP, DDP_3, ENGINES, ONE_DEVICE, ZERO_2, on
from tests.harness.runs import flat_weights, run
from tests.harness.tasks import Attending, AttendingLM, pad, ragged_row

_rng = random.Random(0)
ROWS = [ragged_row(_rng) for _ in range(17)]
HELD_OUT = [ragged_row(_rng) for _ in range(2)]


class Scheduled(AttendingLM):
    """Everything that a resumed run could get wrong leaves a mark: momentum, two schedules and dropout."""

    dropout = 0.2

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return torch.dropout(super().forward(input_ids, attention_mask, position_ids), self.dropout, self.training)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        interval = "epoch" if self.trainer.estimated_stepping_batches % 3 == 0 else "step"
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": interval}
        ]


class Stream(IterableDataset):
    """Ranks get uneven shares, and the state outlasts an epoch."""

    def __init__(self, rank):
        self.rows, self.position, self.passes = ROWS[11:] if rank else ROWS[:11], 0, 0

    def __iter__(self):
        worker = get_worker_info()
        rows = self.rows if worker is None else self.rows[worker.id :: worker.num_workers]
        while self.position < len(rows):
            self.position += 1
            yield rows[(self.position + self.passes) % len(rows)]
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


def packed_loader(kind):
    sampler = PackedBatchSampler([len(row["labels"]) for row in ROWS], 16)
    return kind(ROWS, batch_sampler=sampler, collate_fn=collate_packed)


def with_random_scales(rows):
    return pad(rows) | {"token_scales": torch.rand(len(rows))}


def text(rows=ROWS, **options):
    return TextDataModule(dataset=rows, val_dataset=HELD_OUT, test_fraction=0, max_length=16, **options)


WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
SOURCES = {
    "text": lambda _: text(batch_size=2),
    "stateful": lambda _: StatefulDataLoader(ROWS, 2, shuffle=True, collate_fn=pad),
    "stream": lambda rank: StatefulDataLoader(Stream(rank), 2, collate_fn=pad),
    "packed_text": lambda _: text(packing=True),
    "stateful_workers": lambda _: StatefulDataLoader(ROWS, 2, True, collate_fn=pad, **WORKERS),
    "stateful_packed": lambda _: packed_loader(StatefulDataLoader),
    "packed": lambda _: packed_loader(DataLoader),
    "shuffled": lambda _: DataLoader(ROWS, 2, shuffle=True, collate_fn=pad),
    "persistent": lambda _: DataLoader(ROWS, 2, shuffle=True, collate_fn=pad, persistent_workers=True, **WORKERS),
    "random_collator": lambda _: DataLoader(ROWS, 2, collate_fn=with_random_scales),
    "stateful_random_collator": lambda _: StatefulDataLoader(ROWS, 2, collate_fn=with_random_scales),
    "own_generator": lambda _: DataLoader(ROWS, 2, True, collate_fn=pad, generator=torch.Generator().manual_seed(1)),
    "own_generator_and_persistent": lambda _: DataLoader(
        ROWS, 2, True, collate_fn=pad, generator=torch.Generator().manual_seed(1), persistent_workers=True, **WORKERS
    ),
}


def train(layout, source, *, load=None, save=None, dropout=0.2, seed=None, module_class=Scheduled, **arguments):
    def script(trainer, rank):
        torch.manual_seed(0) if seed is None else L.seed_everything(seed, verbose=False)
        module, data = Attending(module_class).module(), source(rank)
        module.dropout = dropout
        if load is not None:
            torch.rand(rank + 1)  # a restarted program has not drawn what the first had
        with suppress(SystemExit):
            trainer.fit(module, data, ckpt_path=load)
        if save is not None:
            trainer.save_checkpoint(save)
        return flat_weights(module), trainer.global_step, module.tokens_seen

    return run(layout, script, **{"accumulate_grad_batches": 2, "max_epochs": 3} | arguments)


def assert_same_end(resumed, unbroken, tolerance=0.0):
    for outcome in resumed:
        torch.testing.assert_close(outcome.result, unbroken[0].result, rtol=0, atol=tolerance)
        assert not outcome.warned("resum")
        assert not outcome.warned("repeats")


class SavesEverywhere(L.Callback):
    """In the second epoch, so that each kind of place has an epoch before it and one after."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, name):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(self.folder / f"{name}.ckpt")

    def on_train_epoch_start(self, trainer, module):
        self.save(trainer, "start")

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.save(trainer, f"batch_{index}")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "end")


def assert_resumes_from_anywhere(layout, source, folder, **arguments):
    unbroken = train(layout, source, **arguments)
    callbacks = [*arguments.get("callbacks", []), SavesEverywhere(folder)]
    assert_same_end(train(layout, source, **arguments | {"callbacks": callbacks}), unbroken)
    checkpoints = sorted(folder.glob("*.ckpt"))
    assert len(checkpoints) >= 5
    for checkpoint in checkpoints:
        print("Resuming from", checkpoint.name)
        assert_same_end(train(layout, source, load=checkpoint, **arguments), unbroken)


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


def stops_at(step):
    return LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step == step))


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

    def script(trainer, _):
        trainer.fit(Attending(Skips).module(), SOURCES["shuffled"](0))
        return trainer.fit_loop.state_dict()["lit_loss"]["position"]

    position = run(ONE_DEVICE, script, accumulate_grad_batches=2)[0].result
    assert (position["epoch"], position["batches"]) == (1, 0)
