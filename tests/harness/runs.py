"""Running a Trainer in a layout, and recording what each rank saw."""

import os
import traceback
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


@dataclass
class Outcome:
    """What one rank saw."""

    weights: list = field(default_factory=list)  # flat: at the start, and after each update
    updates: list = field(default_factory=list)  # the callback metrics after each update
    validations: list = field(default_factory=list)
    logged: dict = field(default_factory=lambda: defaultdict(list))  # what reached the logger: (step, value) by name
    hooks: Counter = field(default_factory=Counter)
    warnings: list = field(default_factory=list)
    global_step: int = 0
    engine_steps: int | None = None
    result: Any = None
    error: Exception | None = None
    traceback: str = ""

    def warned(self, text):
        return any(text in warning for warning in self.warnings)


def flat_weights(module):
    """All of a module's weights as one float64 vector, gathered first if they are sharded."""
    parameters = list(module.parameters())
    gathered = nullcontext()
    if any(hasattr(parameter, "ds_id") for parameter in parameters):
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(parameters)
    with gathered:
        return flatten(parameters)


def flatten(tensors):
    whole = [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    return torch.cat([tensor.detach().flatten().double().cpu() for tensor in whole])


class Recorder(L.Callback):
    def __init__(self, outcome):
        self.outcome = outcome

    def on_train_start(self, trainer, module):
        self.outcome.weights.append(flat_weights(module))
        self.outcome.global_step = trainer.global_step

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.outcome.hooks["on_before_optimizer_step"] += 1

    def on_train_batch_end(self, trainer, module, *_):
        self.outcome.hooks["on_train_batch_end"] += 1
        if trainer.global_step != self.outcome.global_step:
            self.outcome.global_step = trainer.global_step
            self.outcome.weights.append(flat_weights(module))
            self.outcome.updates.append(_numbers(trainer.callback_metrics))
        if hasattr(trainer.strategy, "deepspeed_engine"):
            self.outcome.engine_steps = trainer.strategy.model.global_steps

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.outcome.validations.append(_numbers(trainer.callback_metrics))


class _MemoryLogger(Logger):
    name, version = "memory", 0

    def __init__(self, logged):
        super().__init__()
        self.logged = logged

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.logged[name].append((step, value))

    def log_hyperparams(self, *args, **kwargs):
        pass


def _numbers(metrics):
    return {name: float(value) for name, value in metrics.items()}


def loader_of(batches):
    """A sized loader that yields these batches as they are."""
    return DataLoader(list(batches), batch_size=None, collate_fn=lambda batch: batch)


class Unsized:
    def __init__(self, batches):
        self.batches = list(batches)

    def __iter__(self):
        return iter(self.batches)


def claiming(length):
    """A kind of loader whose ``len()`` says this, whatever it holds."""
    return type("WrongLength", (Unsized,), {"__len__": lambda _: length})


def run(layout, script, *, may_fail=False, **trainer_arguments):
    """Call ``script(trainer, rank)`` on every rank of the layout, and return each rank's :class:`Outcome`.

    Arguments that hold state, such as callbacks, are copied to each rank.
    """

    def on_rank(rank):
        outcome = Outcome()
        arguments = QUIET | {"max_epochs": 1, "num_sanity_val_steps": 0, "log_every_n_steps": 1}
        arguments |= {"logger": layout.own(_MemoryLogger)(outcome.logged)} | trainer_arguments
        arguments["callbacks"] = [*arguments.get("callbacks", []), layout.own(Recorder)(outcome)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome.result = script(layout.own(L.Trainer)(**layout.trainer_arguments() | arguments), rank)
            except Exception as error:
                if not may_fail:
                    raise
                outcome.error, outcome.traceback = error.with_traceback(None), traceback.format_exc()
        outcome.warnings = [str(warning.message) for warning in caught]
        os.environ.pop("PL_GLOBAL_SEED", None)
        return outcome

    return layout.call(on_rank)


def fit(layout, task, shards, *, validation=None, as_loader=loader_of, **arguments):
    """Train on ``shards[rank][microbatch][row]``, exactly as they are given."""

    def script(trainer, rank):
        module = layout.module_of(task)
        loaders = [None if s is None else as_loader(map(task.collate, s[rank])) for s in (shards, validation)]
        trainer.fit(module, *loaders)
        return task.result(module)

    return run(layout, script, use_distributed_sampler=False, **arguments)


def evaluate(layout, task, shards, *, stage="validate", as_loader=loader_of, **arguments):
    """Validate or test on ``shards[rank][microbatch][row]``. Each outcome's result is the logged values."""

    def script(trainer, rank):
        results = getattr(trainer, stage)(
            layout.module_of(task), as_loader(map(task.collate, shards[rank])), verbose=False
        )
        return results[0] if results else {}

    return run(layout, script, use_distributed_sampler=False, **arguments)


def assert_all_raise(outcomes, kind, *texts):
    """Every rank has raised this error, so none was left waiting."""
    for outcome in outcomes:
        assert isinstance(outcome.error, kind), outcome.traceback or "It did not raise."
        assert all(text in str(outcome.error) for text in texts), outcome.traceback
