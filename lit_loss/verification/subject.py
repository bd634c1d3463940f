"""What is verified, and a Trainer for it that writes nothing."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from lit_loss.data import TextDataModule
from lit_loss.loops.attach import use_running_ranks
from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.validation import UpdateInterval
from lit_loss.mixins import NormalizedLossMixin
from lit_loss.verification.controls import undisturbed

_EPOCHS, _STEPS = 1000, 100_000  # never reached; schedulers are built from them
_OVERRIDES = {
    **dict.fromkeys(["enable_progress_bar", "enable_model_summary"], False),
    **dict.fromkeys(["min_epochs", "min_steps", "max_time", "profiler", "limit_train_batches"], None),
    **dict.fromkeys(["num_sanity_val_steps", "overfit_batches", "reload_dataloaders_every_n_epochs"], 0),
    **{"fast_dev_run": False, "barebones": False, "num_nodes": 1, "max_epochs": _EPOCHS, "max_steps": _STEPS},
    **{"val_check_interval": None, "check_val_every_n_epoch": 1},
}
# These save, stop, display, or change what verification sets itself.
_LEFT_OUT = {
    *("Checkpoint", "BasePredictionWriter", "SaveConfigCallback", "EarlyStopping", "Timer"),
    *("ProgressBar", "ModelSummary", "LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor"),
    *("BatchSizeFinder", "LearningRateFinder", "GradientAccumulationScheduler"),
    *("StochasticWeightAveraging", "WeightAveraging"),
}


@dataclass(frozen=True)
class Subject:
    """A run as the user would start it: ``Trainer(**trainer_arguments).fit(module, **data)``."""

    module: LightningModule
    data: dict[str, Any]
    trainer_arguments: dict[str, Any]

    def on_one_device(self, *, with_mesh: bool) -> "Subject":
        """Without accumulation or an engine, unless the module needs a device mesh to build itself."""
        arguments, strategies = dict(self.trainer_arguments), self.part("strategies")
        strategy, devices = arguments.pop("strategy", None), devices_of(arguments)
        if with_mesh:
            is_object = isinstance(strategy, strategies.Strategy)
            arguments["strategy"] = type(strategy)() if is_object else strategy
        else:
            of_engines = (self.part("plugins").DeepSpeedPrecision, self.part("plugins").FSDPPrecision)
            arguments["plugins"] = [p for p in _listed(arguments.get("plugins")) if not isinstance(p, of_engines)]
        first = 1 if devices[0].index is None else [devices[0].index]
        arguments |= {"devices": first, "accumulate_grad_batches": 1, "sync_batchnorm": False}
        if isinstance(data := self.data.get("datamodule"), TextDataModule):
            data.batch_size = math.ceil(data.batch_size)  # it may have been one rank's share of a sliced row
        arguments["callbacks"] = self._kept(arguments.get("callbacks"))
        return replace(self, trainer_arguments=arguments)

    def trainer(self, callback: Any, folder: str) -> Any:
        module, replaced = self.module, ("logger", "profiler")
        arguments = {name: _copy_of(value) for name, value in self.trainer_arguments.items() if name not in replaced}
        # These two do nothing, but hooks expect to find them.
        idle_checkpoint = self.part("callbacks").ModelCheckpoint(folder, save_top_k=0)
        folders = dict.fromkeys(["save_dir", "root_dir", "log_dir"], folder)
        idle_logger = type("IdleLogger", (self.part("loggers.logger").DummyLogger,), folders)()
        of_clusters = self.part("plugins.environments").ClusterEnvironment
        arguments |= {
            "callbacks": [callback, *self._kept(arguments.get("callbacks")), idle_checkpoint],
            "plugins": [plugin for plugin in _listed(arguments.get("plugins")) if not isinstance(plugin, of_clusters)],
            "logger": idle_logger,
            "enable_checkpointing": True,
            "limit_val_batches": 0 if arguments.get("limit_val_batches") == 0 else None,
            "accumulate_grad_batches": accumulation_of(arguments),
            "default_root_dir": folder,
        }
        trainer = package_of(module).Trainer(**arguments | _OVERRIDES)
        trainer.save_checkpoint = lambda *args, **kwargs: None
        use_running_ranks(trainer)
        own_callbacks = module.configure_callbacks
        vars(module)["configure_callbacks"] = lambda: self._kept(own_callbacks())
        return trainer

    def part(self, name: str) -> Any:
        """A part of the Lightning package that the module was built on."""
        return import_module(f"{package_of(self.module).__name__}.{name}")

    def _kept(self, callbacks: Any) -> list[Any]:
        package = package_of(self.module).__name__
        return [
            callback
            for callback in _listed(callbacks)
            if not isinstance(callback, UpdateInterval)
            and not any(
                base.__name__ in _LEFT_OUT and base.__module__.startswith(package) for base in type(callback).__mro__
            )
        ]


Builder = Callable[[], Subject]


def subject_of(
    module: LightningModule, loaders: dict[str, Any], arguments: dict[str, Any], *, overrides_window: bool
) -> Subject:
    """For loaders and an accumulation that we offer to any module, so they are fitted to what this one takes."""
    if not isinstance(module, NormalizedLossMixin):
        return Subject(module, loaders, arguments)
    kind = type(module)
    if all(getattr(kind, name) is getattr(NormalizedLossMixin, name) for name in ("validation_step", "loss_terms")):
        arguments = arguments | {"limit_val_batches": 0}  # it only trains, as many a GAN does
    if not module.automatic_optimization:  # then the Trainer refuses an accumulation, and the mixin takes it
        own, accumulation = module.microbatches_per_window, arguments["accumulate_grad_batches"]
        if not overrides_window and own not in (1, accumulation):
            raise ValueError(
                f"The module has microbatches_per_window={own}, so give verify that as accumulate_grad_batches, and "
                f"not {accumulation}. It is not passed on to the Trainer."
            )
        module.microbatches_per_window, arguments = accumulation, arguments | {"accumulate_grad_batches": 1}
    return Subject(module, loaders, arguments)


def devices_of(trainer_arguments: dict[str, Any]) -> list[Any]:
    """The devices that Lightning would choose. The strategy is left out, since a notebook would refuse some."""
    given = {name: value for name, value in trainer_arguments.items() if name in ("accelerator", "devices")}
    if not isinstance(accelerator := given.get("accelerator", "auto"), str):
        given["accelerator"] = accelerator.name()  # the object may be of the other Lightning package
    options: dict[str, Any] = given | _OVERRIDES | {"logger": False, "plugins": LightningEnvironment()}
    with undisturbed():
        strategy = Trainer(**options).strategy
    return getattr(strategy, "parallel_devices", None) or [strategy.root_device]


def accumulation_of(trainer_arguments: dict[str, Any]) -> int:
    """The Trainer's accumulation or, with a GradientAccumulationScheduler, the largest that it schedules."""
    schedulers = [c for c in _listed(trainer_arguments.get("callbacks")) if hasattr(c, "get_accumulate_grad_batches")]
    return max(schedulers[0].scheduling.values()) if schedulers else trainer_arguments["accumulate_grad_batches"]


def _copy_of(argument: Any) -> Any:
    """Strategies, plugins and callbacks keep state, which must reach neither the next run nor the user's."""
    if isinstance(argument, list | tuple):
        return [_copy_of(part) for part in argument]
    try:
        return copy.deepcopy(argument)
    except TypeError:  # it holds a file or a lock
        return copy.copy(argument)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) else [] if given is None else [given]
