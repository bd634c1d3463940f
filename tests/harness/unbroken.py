"""Runs on every kind of loader that stop and resume, to compare with an unbroken run's weights."""

import random
from contextlib import suppress

import lightning as L
import torch
from lightning.pytorch.callbacks import (
    LambdaCallback,
)
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lit_loss.data import PackedBatchSampler, TextDataModule, collate_packed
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


def stateful_loader(*args, **kwargs):
    from torchdata.stateful_dataloader import StatefulDataLoader  # here, since a GPU machine may lack it

    return StatefulDataLoader(*args, **kwargs)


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
    "stateful": lambda _: stateful_loader(ROWS, 2, shuffle=True, collate_fn=pad),
    "stream": lambda rank: stateful_loader(Stream(rank), 2, collate_fn=pad),
    "packed_text": lambda _: text(packing=True),
    "stateful_workers": lambda _: stateful_loader(ROWS, 2, True, collate_fn=pad, **WORKERS),
    "stateful_packed": lambda _: packed_loader(stateful_loader),
    "packed": lambda _: packed_loader(DataLoader),
    "shuffled": lambda _: DataLoader(ROWS, 2, shuffle=True, collate_fn=pad),
    "persistent": lambda _: DataLoader(ROWS, 2, shuffle=True, collate_fn=pad, persistent_workers=True, **WORKERS),
    "random_collator": lambda _: DataLoader(ROWS, 2, collate_fn=with_random_scales),
    "stateful_random_collator": lambda _: stateful_loader(ROWS, 2, collate_fn=with_random_scales),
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


def stops_at(step):
    return LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step == step))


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
