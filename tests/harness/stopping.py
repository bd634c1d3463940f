"""A run that passes a named moment in every hook, and can be interrupted at any of them."""

import os
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import lightning as L
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests.harness.runs import flat_weights, run
from tests.harness.tasks import Attending, AttendingLM, pad, ragged_shards

(ROWS,) = ([row for rows in shard for row in rows][:13] for shard in ragged_shards(1, 13))
SAVED = "saved.ckpt"


def _plateau(optimizer, factor):
    """It lowers the rate at some of its steps, and remembers the best value, so a wrong one shows."""
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=factor, patience=1, threshold=0.01)


SCHEDULERS = {
    "each_update": lambda o: {"scheduler": lr_scheduler.ExponentialLR(o, 0.98), "interval": "step"},
    "each_epoch": lambda o: {"scheduler": lr_scheduler.ExponentialLR(o, 0.9), "interval": "epoch"},
    "every_other_epoch": lambda o: {"scheduler": lr_scheduler.ExponentialLR(o, 0.8), "frequency": 2},
    "plateau": lambda o: {"scheduler": _plateau(o, 0.7), "monitor": "val_loss"},
    "plateau_every_other_epoch": lambda o: {"scheduler": _plateau(o, 0.6), "monitor": "val_loss", "frequency": 2},
    "plateau_each_update": lambda o: {"scheduler": _plateau(o, 0.95), "monitor": "train_loss", "interval": "step"},
    "plateau_each_update_on_validation": lambda o: {
        "scheduler": _plateau(o, 0.97),
        "monitor": "val_loss",
        "interval": "step",
        "strict": False,
    },
}


class Failure(Exception):
    pass


def _fail(trainer):
    raise Failure


ACTIONS = {
    "should_stop": lambda trainer: setattr(trainer, "should_stop", True),
    "sigterm": lambda _: signal.raise_signal(signal.SIGTERM),
    "requeue": lambda _: signal.raise_signal(signal.SIGUSR1),
    "error": _fail,
    "save": lambda trainer: trainer.save_checkpoint(Path(trainer.default_root_dir) / SAVED),
}


@dataclass(frozen=True)
class Interruption:
    action: str
    moment: str
    occurrence: int  # from 0
    ranks: tuple = (0, 1)


class Moments(L.Callback):
    def __init__(self, interruption):
        self.interruption, self.passed, self.updates_then = interruption, Counter(), None

    def reach(self, trainer, moment):
        at, self.passed[moment] = self.interruption, self.passed[moment] + 1
        if at is not None and (moment, self.passed[moment] - 1) == (at.moment, at.occurrence):
            self.updates_then = trainer.global_step
            if trainer.global_rank in at.ranks:
                ACTIONS[at.action](trainer)


for _name in dir(L.Callback):
    if _name.startswith(("on_train", "on_validation", "on_sanity", "on_before", "on_after")):
        setattr(Moments, _name, lambda self, trainer, *_, name=_name, **__: self.reach(trainer, name))


class Interruptible(AttendingLM):
    """Momentum, dropout and the schedulers each leave a mark if a resumed run gets them wrong."""

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        self.reach("forward" if self.training else "validation_forward")
        return torch.dropout(super().forward(input_ids, attention_mask, position_ids), 0.2, self.training)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [SCHEDULERS[name](optimizer) for name in self.scheduler_names]

    def optimizer_step(self, *args, **kwargs):
        self.reach("before_optimizer_step")
        super().optimizer_step(*args, **kwargs)
        self.reach("after_optimizer_step")

    def lr_scheduler_step(self, scheduler, metric):
        self.reach("before_scheduler_step")
        super().lr_scheduler_step(scheduler, metric)
        self.reach("after_scheduler_step")


INSIDE_UPDATE = ("after_optimizer_step", "before_scheduler_step", "after_scheduler_step")


class Slurm(LightningEnvironment, SLURMEnvironment):
    """Has SLURM's signal, and finds its ranks as the harness starts them."""


@dataclass
class End:
    state: dict  # all that must equal an unbroken run's
    moments: Counter
    updates_at_interruption: int | None
    raised: type | None


def train(layout, folder, interruption=None, *, load=None, schedulers=tuple(SCHEDULERS), callbacks=None, **arguments):
    """An exception saves to ``SAVED`` in the folder, and so does the end of a run that is told to stop."""
    folder.mkdir(exist_ok=True)
    (scontrol := folder / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{folder}/requeued"\n')
    scontrol.chmod(0o755)

    def script(trainer, rank):
        torch.manual_seed(0)
        module = Attending(Interruptible).module()
        trainer.callbacks.insert(0, moments := Moments(interruption))
        module.scheduler_names, module.reach = schedulers, lambda moment: moments.reach(trainer, moment)
        loaders = DataLoader(ROWS, 2, shuffle=True, collate_fn=pad), DataLoader(ROWS[:4], 1, collate_fn=pad)
        with patch.dict(os.environ, SLURM_JOB_ID="7", PATH=f"{folder}:{os.environ['PATH']}"):
            try:
                trainer.fit(module, *loaders, ckpt_path=load)
            except (SIGTERMException, Failure) as error:
                return End({"updates": trainer.global_step}, moments.passed, moments.updates_then, type(error))
        if interruption is not None and interruption.action == "should_stop":
            trainer.save_checkpoint(folder / SAVED)
        state = {"weights": flat_weights(module).tolist(), "updates": trainer.global_step}
        state |= {"epochs": trainer.current_epoch, "tokens": module.tokens_seen}
        state |= {"rate": trainer.optimizers[0].param_groups[0]["lr"]}
        state |= {"schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]}
        return End(state, moments.passed, moments.updates_then, None)

    if callbacks is None:
        can_raise = interruption is not None and interruption.action in ("sigterm", "error")
        callbacks = [OnExceptionCheckpoint(folder, Path(SAVED).stem)] if can_raise else []
    arguments = {"accumulate_grad_batches": 2, "max_epochs": 3, "num_sanity_val_steps": 1} | arguments
    arguments |= {"callbacks": callbacks, "enable_checkpointing": bool(callbacks), "plugins": [Slurm()]}
    return run(layout, script, default_root_dir=folder, **arguments)
