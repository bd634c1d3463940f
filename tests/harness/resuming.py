"""Runs that stop, and resume in another layout, on rows that tell their own number."""

import itertools
import random
from dataclasses import dataclass, field, replace

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader

from lit_loss import TokenLossMixin
from lit_loss.data import PackedBatchSampler, TextDataModule, collate_packed, collate_padded
from lit_loss.data.samplers import PackedWindowSampler, WindowSampler
from lit_loss.models.optimizer import OptimizedModule
from tests.harness.layouts import ONE_DEVICE
from tests.harness.runs import run

_rng = random.Random(0)
ROWS = [[number] * _rng.randint(2, 16) for number in range(200)]
RATE = 3e-3


class Numbers(TokenLossMixin, OptimizedModule):
    def __init__(self, uses=1, learning_rate=RATE, weight_decay=0.0, warmup_steps=2, **options):
        super().__init__(shift=True, vocab_size=len(ROWS), **options)
        self.learning_rate, self.weight_decay, self.warmup_steps = learning_rate, weight_decay, warmup_steps
        self.net = torch.nn.Sequential(torch.nn.Embedding(len(ROWS), 2), torch.nn.Linear(2, len(ROWS)))
        if uses > 1:  # as GRPO has it
            self._window_uses, self.prepare_window = uses, lambda batches, window: batches

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return self.net(input_ids)


@dataclass
class Seen(L.Callback):
    updates: dict = field(default_factory=dict)  # the rows, by epoch and step
    rates: dict = field(default_factory=dict)  # by step, with the one after the last
    totals: dict = field(default_factory=dict)  # what a progress bar is told, by epoch
    batches: dict = field(default_factory=dict)  # the count at each epoch's end
    validations: list = field(default_factory=list)  # the epoch and the count of batches
    warnings: list = field(default_factory=list)
    __hash__ = object.__hash__

    def on_train_epoch_start(self, trainer, module):
        self.totals[trainer.current_epoch] = trainer.num_training_batches

    def on_train_batch_start(self, trainer, module, batch, index):
        rows = [] if module.is_filler else batch["input_ids"][batch["labels"] != -100].unique().tolist()
        self.updates.setdefault((trainer.current_epoch, trainer.global_step), []).extend(rows)
        self.batches[trainer.current_epoch] = index + 1
        self.on_train_end(trainer, module)

    def on_train_end(self, trainer, module):
        self.rates[trainer.global_step] = trainer.optimizers[0].param_groups[0]["lr"]

    def on_validation_start(self, trainer, module):
        self.validations.append((trainer.current_epoch, self.batches[trainer.current_epoch]))

    def windows(self, epoch):
        return [sorted(rows) for (number, _), rows in self.updates.items() if number == epoch]

    def warned(self, *texts):
        return any(all(text in warning for text in texts) for warning in self.warnings)


def train(
    source, layout=ONE_DEVICE, *, load=None, save=None, stop=None, uses=1, seed=0, callbacks=(), model=None, **arguments
):
    """What all ranks saw together. ``source()`` gives a DataModule or a loader, and ``stop`` is a step."""

    def stop_in_time(trainer, *_):
        trainer.should_stop = trainer.global_step == stop

    def script(trainer, rank):
        torch.manual_seed(0 if load is None else 1) if seed is None else L.seed_everything(seed, verbose=False)
        trainer.callbacks.append(seen := Seen())
        trainer.fit(Numbers(uses, **model or {}), source(), ckpt_path=load)
        if save is not None:
            trainer.save_checkpoint(save)
        return replace(seen)  # without the module's `log`, which Lightning has given it

    callbacks = [*callbacks, L.pytorch.callbacks.LambdaCallback(on_train_batch_end=stop_in_time)]
    first, *others = run(layout, script, callbacks=callbacks, **{"max_epochs": 2, "logger": False} | arguments)
    for outcome in others:
        for key, rows in outcome.result.updates.items():
            first.result.updates[key] += rows
    first.result.warnings = first.warnings
    return first.result


def rows_of(*runs, epoch=0):
    return sorted(itertools.chain(*(window for seen in runs for window in seen.windows(epoch))))


def assert_each_once(*runs, rows=200):
    assert rows_of(*runs) == list(range(rows))
    assert not any(seen.warned(text) for seen in runs for text in ("repeats", "its length says"))


def text(rows=200, **options):
    return lambda: TextDataModule(dataset=ROWS[:rows], val_dataset=[[0, 1]], test_fraction=0, max_length=16, **options)


def plain(batch_size, kind=DataLoader, rows=200, **options):
    return lambda: kind(ROWS[:rows], batch_size, **{"collate_fn": collate_padded} | options)


def packed(max_tokens, kind=DataLoader, collate=collate_packed, rows=200):
    lengths = list(map(len, ROWS[:rows]))
    return lambda: kind(ROWS[:rows], batch_sampler=PackedBatchSampler(lengths, max_tokens), collate_fn=collate)


def sampler_of(rows, *, max_tokens=None, per_microbatch=1, **options):
    lengths = np.array(list(map(len, ROWS[:rows])))
    if max_tokens is None:
        return WindowSampler(rows, per_microbatch=per_microbatch, lengths=lengths, **options)
    return PackedWindowSampler(lengths, max_tokens, **{"per_update": None} | options)


def dealt(rows=200, withheld=(), **options):
    kept = [row for row in ROWS[:rows] if row[0] not in withheld]
    options["withheld"] = np.array(withheld, int)
    return lambda: DataLoader(kept, batch_sampler=sampler_of(rows, **options), collate_fn=collate_padded)


def as_format_1(path):
    """Take out what later formats have added. tests/released has checkpoints that a release wrote itself."""
    checkpoint = torch.load(path)
    entry = checkpoint["loops"]["fit_loop"]["lit_loss"]
    entry["format_version"] = 1
    del entry["owed"]
    for name in ("batching", "legs", "first_batch"):
        del entry["position"][name]
    for rank in entry["position"]["ranks"]:
        del rank["has_dropped"]
    for name in ("surplus", "fitted_at", "per_epoch"):
        del checkpoint["lr_schedulers"][0][name]
    torch.save(checkpoint, path)
