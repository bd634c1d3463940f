"""One short ``fit`` of a new module, and what it did to the weights."""

import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import seed_everything
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_loss.loops.attach import current_run
from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.loaders import longest
from lit_loss.loops.reuse import uses_of
from lit_loss.mixins import WindowLossMixin
from lit_loss.patches import Patches
from lit_loss.verification import controls
from lit_loss.verification.rows import Microbatch, Served, copied, drops_rows, excerpt, short_length, validation_length
from lit_loss.verification.subject import Builder
from lit_loss.verification.weights import Weights, read_weights, take_gradients, trainable_names, write_weights
from lit_loss.window.objective import Objective

Rows = dict[tuple[str, int], list[Microbatch]]  # by "train" or "val", and the loader's index

_LOSS_SCALE_POWERS = (15, 10, 5, 0)
_HALVES = {"bf16": torch.bfloat16, "16": torch.float16, "transformer": torch.bfloat16}


@dataclass(frozen=True)
class Trial:
    """Measures a full window or, if ``is_short``, the short one after a full window at rate 0 and a validation."""

    seed: int
    learning_rate: float = 1.0
    is_short: bool = False
    clips: bool = False  # as the module's hooks do and, with a limit, as the Trainer does
    clip_limit: float | None = None
    # The rest makes it a reference: one device, no accumulation, and the layout's rows and weights.
    rows: Rows | None = None
    start: Weights | None = None
    split: tuple[int, int] = (1, 1)  # the layout's K and W
    with_mesh: bool = False
    objective: Callable[[Any, Any], Tensor] | None = None  # the loss that the user means, in plain PyTorch
    averages: bool = False  # the mean of the microbatches' own updates, after a validation
    noise_seed: int = 0
    watch: Callable[[LightningModule, Patches], None] | None = None  # puts an experiment's hooks on the module


@dataclass
class Outcome:
    """What one rank saw."""

    start: Weights = field(default_factory=dict)
    update: Weights = field(default_factory=dict)
    intended_update: Weights = field(default_factory=dict)  # by the trial's objective
    validation: dict[str, float] = field(default_factory=dict)
    rows: Rows = field(default_factory=dict)
    # What `window_loss` was given in the measured window ("train") and in validation; None without such a loss.
    features: dict[str, list[Weights]] | None = None
    strategy: str = ""
    data_rank: int = 0
    accumulation: int = 1
    dtype: torch.dtype = torch.float64  # the coarsest in use
    clipping: str | None = None  # "norm" or "value" if the Trainer would clip, or "own" if only the module would
    batch_norms: list[str] = field(default_factory=list)
    needs_mesh: bool = False  # whether the module may shard itself
    has_overflowed: bool = False
    accumulates_manually: bool = False
    regroups: bool = False
    ends_on_full_window: bool = False
    drops_validation_rows: bool = False


def run_trial(build: Builder, trial: Trial) -> Outcome:
    """Every rank must call this. A float16 step that overflows is skipped, so it is retried at a lower loss scale."""
    for power in _LOSS_SCALE_POWERS:
        if not (outcome := _fit(build, trial, power)).has_overflowed:
            break
    return outcome


def gathered(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


class _Finished(Exception):
    """Ends the run before its closing hooks, which tend to save things."""


def _fit(build: Builder, trial: Trial, loss_scale_power: int) -> Outcome:
    with controls.undisturbed(), tempfile.TemporaryDirectory() as folder, Patches() as patches:
        seed_everything(trial.seed, verbose=False)
        subject = build()
        if trial.rows is not None:
            subject = subject.on_one_device(with_mesh=trial.with_mesh)
            controls.set_split_sizes_to_one(subject.module, patches, accumulation=trial.split[0], ranks=trial.split[1])
            if isinstance(subject.module, Objective):
                patches.set(subject.module, "_regroups", lambda: False)  # the reference keeps its padding
        controls.replace_zeros(subject.module)
        probe = type("Probe", (_Probe, package_of(subject.module).Callback), {})(trial, patches)
        trainer = subject.trainer(probe, folder)
        probe.install(trainer, subject.module, loss_scale_power)
        with suppress(_Finished):
            trainer.fit(subject.module, **subject.data)
    if not probe.outcome.start:
        raise ValueError(
            f"{type(subject.module).__name__} did not train. It needs a `training_step` and training data."
        )
    return probe.outcome


class _Probe:
    """A callback of either Lightning package."""

    def __init__(self, trial: Trial, patches: Patches) -> None:
        self.outcome = Outcome()
        self._trial, self._patches = trial, patches
        self._sgd = controls.PlainSGD(averages=trial.averages)
        self._loaders: Counter[str] = Counter()
        self._earlier_metrics: dict[str, Any] = {}
        self._loss_scale = 1
        self._first_step: int | None = None

    def install(self, trainer: Any, module: LightningModule, loss_scale_power: int) -> None:
        trial, config = self._trial, getattr(trainer.strategy, "config", None) or {}  # DeepSpeed's
        if any([config.pop("gradient_clipping", None), trainer.gradient_clip_val]):
            self.outcome.clipping = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
        trainer.gradient_clip_val = trial.clip_limit
        if not trial.clips:
            controls.switch_clipping_off(module, self._patches, self._note_own_clipping)
        if not (trial.is_short if trial.rows is None else ("val", 0) in trial.rows):
            trainer.limit_val_batches = 0
        # Training has no validation between its windows, whose `zero_grad` would hide gradients that are left over.
        self._patches.set(module, "on_validation_model_zero_grad", lambda: None)
        self._loss_scale = 2**loss_scale_power
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            scaler._init_scale = float(self._loss_scale)
        if config:
            trainer.strategy.initial_scale_power = config.get("fp16", {})["initial_scale_power"] = loss_scale_power
        self._patches.wrap(trainer.strategy, "process_dataloader", partial(self._serve, trainer))
        if isinstance(module, WindowLossMixin):
            self.outcome.features = {"train": [], "val": []}
            self._patches.wrap(module, "window_loss", partial(self._note_features, trainer, self.outcome.features))

    def on_train_start(self, trainer: Any, module: LightningModule) -> None:
        for callback in trainer.callbacks:
            callback.on_exception = lambda *args: None
        self._sgd.replace_steps(trainer, self._patches)
        controls.switch_dropout_off(module, self._patches)
        controls.switch_tf32_off(self._patches)
        self.outcome.start = read_weights(trainer.strategy)
        if trainer.world_size == 1 and trainer.strategy.model is module and not self._trial.with_mesh:
            # Undo the step afterwards, since a hook may have attached weights that the user still holds.
            self._patches.callback(module.zero_grad)
            self._patches.callback(write_weights, module, self.outcome.start)
        if self._trial.start is not None:
            write_weights(module, self._trial.start)
            self.outcome.start = read_weights(trainer.strategy)
        if self._trial.noise_seed:
            controls.reseed(module, self._trial.noise_seed)
        if self._trial.watch is not None:
            self._trial.watch(module, self._patches)

    def on_train_batch_start(self, trainer: Any, module: LightningModule, batch: Any, index: int) -> None:
        if self._trial.objective is not None:
            self.outcome.intended_update = self._intended_update(self._trial.objective, trainer, module, batch)
        # Lightning does not count the steps of a bare optimizer, and the optimizer is spared those of an empty window.
        windows, steps = index // self.outcome.accumulation, max(trainer.global_step, self._sgd.steps)
        self.outcome.accumulates_manually |= not module.automatic_optimization and windows > steps
        run = current_run(trainer)
        uses = 1 if run is None else uses_of(trainer)
        if index == (self.outcome.accumulation * uses if self._trial.is_short else 0):
            self._sgd.learning_rate, self._first_step = self._trial.learning_rate, trainer.global_step
        elif uses > 1 and self._first_step not in (None, trainer.global_step):
            self.on_train_epoch_end(trainer, module)  # a window's later uses would start from the large step

    def on_validation_start(self, trainer: Any, module: LightningModule) -> None:
        self._earlier_metrics = dict(trainer.callback_metrics)
        trainer.callback_metrics.clear()

    def on_validation_end(self, trainer: Any, module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        self.outcome.validation = {name: float(value) for name, value in metrics.items()}
        metrics.update(self._earlier_metrics | metrics)
        trainer.limit_val_batches = 0

    def on_train_epoch_end(self, trainer: Any, module: LightningModule) -> None:
        strategy, outcome = trainer.strategy, self.outcome
        self._sgd.apply_mean(len(outcome.rows["train", 0]))
        end = read_weights(strategy)
        for name in trainable_names(strategy):
            wide = torch.promote_types(end[name].dtype, torch.float32)
            outcome.update[name] = end[name].to(wide) - outcome.start[name].to(wide)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        has_shrunk = scaler is not None and scaler.is_enabled() and scaler.get_scale() < self._loss_scale
        outcome.has_overflowed = has_shrunk or getattr(strategy.model, "skipped_steps", 0) > 0
        outcome.regroups = isinstance(module, Objective) and module._regroups()
        outcome.strategy = type(strategy).__name__
        has_own_layout = type(module).configure_model is not package_of(module).LightningModule.configure_model
        outcome.needs_mesh = has_own_layout and hasattr(strategy, "device_mesh")
        outcome.data_rank = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("rank", 0)
        outcome.batch_norms = controls.training_batch_norms(module)
        dtypes = [parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()]
        dtypes += [_HALVES.get(str(trainer.precision).split("-")[0], torch.float64)]
        outcome.dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        raise _Finished

    def _note_features(self, trainer: Any, seen: dict[str, list[Weights]], original: Any, features: Weights) -> Tensor:
        if self._sgd.learning_rate or not trainer.training:
            copies = {name: values.detach().to("cpu", copy=True) for name, values in features.items()}
            seen["train" if trainer.training else "val"].append(copies)
        if trainer.training and (self._trial.watch is not None or self._trial.averages):
            # These trials are about the other terms and logged values, and this loss may not exist for so few rows.
            return torch.zeros((), device=trainer.strategy.root_device, requires_grad=True)
        return original(features)

    def _note_own_clipping(self) -> None:
        self.outcome.clipping = self.outcome.clipping or "own"

    def _intended_update(
        self, objective: Callable[[Any, Any], Tensor], trainer: Any, module: LightningModule, batch: Any
    ) -> Weights:
        with trainer.precision_plugin.train_step_context():
            loss = objective(module, copied([batch])[0])
        loss.backward()
        trained = [p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]]
        return {name: -self._trial.learning_rate * values for name, values in take_gradients(module, trained).items()}

    def _serve(self, trainer: Any, original: Any, loader: Any) -> Served:
        loader, stage = original(loader), "train" if trainer.training else "val"
        key = stage, self._loaders[stage]
        self._loaders[stage] += 1
        if self._trial.rows is not None:
            trainer.accumulate_grad_batches = 1  # a DataModule may have derived another
            self.outcome.rows[key] = self._trial.rows[key]
        else:
            self.outcome.rows[key] = self._excerpt(trainer, loader, stage)
        self.outcome.accumulation = trainer.val_check_interval = trainer.accumulate_grad_batches
        return Served(loader, self.outcome.rows[key])

    def _excerpt(self, trainer: Any, loader: Any, stage: str) -> list[Microbatch]:
        length, accumulation = longest(gathered(sized_len(loader))), trainer.accumulate_grad_batches
        if stage == "val":
            self.outcome.drops_validation_rows |= drops_rows(loader)
            return excerpt(loader, head=validation_length(accumulation) - 1, tail=1, longest=length)
        rows = excerpt(loader, head=accumulation, tail=short_length(accumulation, length), longest=length)
        self.outcome.ends_on_full_window = accumulation > 1 and length is not None and length % accumulation == 0
        if (found := max(gathered(len(rows)))) <= accumulation:
            raise ValueError(
                f"A full window and a short one take more than {accumulation} microbatches on a rank, but the training "
                f"data gives {found}. Add data, or lower the batch size or the accumulation."
            )
        return rows if self._trial.is_short else rows[:accumulation]
