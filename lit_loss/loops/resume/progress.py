"""What lit_loss adds to a checkpoint. It lives beside ``global_step``, and is saved and restored with it."""

import copy
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import torch.distributed as dist
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor

from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.resume.batching import Leg
from lit_loss.loops.resume.rank_files import FILE_COUNT
from lit_loss.window.ranks import Ranks, replicas_of

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Position:
    """Where the data stood after the last update. It is the same on every rank."""

    epoch: int
    batches: int  # served in this epoch on each rank, fillers included
    updates: int  # in this epoch
    total_batches: int
    world_size: int  # of data-parallel ranks
    loader_length: int | None  # of the longest rank
    accumulation: int
    uses: int  # the updates that each window serves
    batching: dict[str, Any] | None  # the fields of a `Batching`; None if `batches` does not tell the rows
    legs: list[Leg]  # the parts of this epoch that had other layouts
    first_batch: int  # the number of the loader's first batch after them
    windows: int  # of the whole run. Loggers count these, and under manual optimization ``global_step`` does not


@dataclass(frozen=True)
class RankPosition:
    """The part of a position that each rank has for itself."""

    loader_states: list[Any]  # as of the last batch used, which may be the previous epoch's last
    is_exhausted: bool  # whether that epoch ran out of batches, rather than into a limit
    order_digests: list[int | None]
    random_at_start: dict[str, Any]  # of the epoch
    random: dict[str, Any]
    random_before_ahead: Tensor  # what a collator drew from for the next batch, which was read before the update
    held: dict[str, Any] | None = None  # the prepared window, while it has further updates to serve
    has_dropped: bool = False  # whether a collator has dropped a batch of this epoch, which `batches` then leaves out


@dataclass
class Owed:
    """What ``ReduceLROnPlateau`` has yet to do for the last update."""

    steps: dict[str, int] = field(default_factory=dict)  # for "step" the count of batches, and for "epoch" its index
    validation: bool = False  # whether one comes before these steps
    metrics: dict[str, float | None] = field(default_factory=dict)  # what they step on, in place of the Trainer's own
    averages: list[str] = field(default_factory=list)  # monitored names whose sum over the epoch is not saved


class Progress:
    """Stored at ``checkpoint["loops"]["fit_loop"]["lit_loss"]``, which stock Lightning ignores."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.reset()

    def __reduce__(self) -> Any:
        return _new_progress, (package_of(self).__name__,), vars(self)

    def reset(self) -> None:
        self.tokens_seen = 0
        self.current: tuple[Position, RankPosition] | None = None
        self.loaded: dict[str, Any] | None = None  # a checkpoint's position, until training has taken it up
        self.owed = Owed()
        self.is_inside_update = False  # whether the weights do not match the position and the schedulers
        self.have_ranks_met = False  # whether an exception has stopped all ranks at the same point
        self.is_saving_shards = False  # whether each rank is about to write its own part of the position

    def state_dict(self) -> dict[str, Any]:
        if self.is_inside_update:
            raise RuntimeError(
                "A checkpoint could not be resumed if it came between the optimizer's step and the schedulers', or "
                "while WeightAveraging has swapped the weights. Save in `on_train_batch_end` or "
                "`on_before_optimizer_step`, or resume from the previous checkpoint."
            )
        position = self.loaded
        if self.current is not None:
            position = vars(self.current[0]) | {"ranks": self._of_each_rank(self.current[1])}
        owed = asdict(self.owed)
        if position is not None:
            owed["metrics"] = monitored(self._trainer) | self.owed.metrics
            owed["averages"] += self._unfinished_averages(position)
        return {"tokens_seen": self.tokens_seen, "position": position, "owed": owed, "format_version": FORMAT_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint has lit_loss format {state_dict['format_version']}, but this version reads up to "
                f"format {FORMAT_VERSION}. Upgrade lit_loss."
            )
        self.tokens_seen, self.current, self.loaded = state_dict["tokens_seen"], None, state_dict.get("position")
        self.owed = Owed(**copy.deepcopy(state_dict.get("owed", {})))
        if self.loaded is not None and FILE_COUNT in self.loaded:
            self.loaded = {name: value for name, value in self.loaded.items() if name != FILE_COUNT}
            rank_zero_warn(
                "The checkpoint lacks some of the files `lit_loss/rank_*.pt`, which hold the ranks' loader and random "
                "states. So the loaders are read again, and dropout is not restored. To carry on exactly, resume from "
                "the whole folder as it was saved."
            )
        if self.loaded is not None and "legs" not in self.loaded:
            self.loaded = self._from_format_1(self.loaded)
            if metrics := self.loaded.pop("plateau_metrics", None):
                self.owed = Owed({"epoch": self.loaded["epoch"] - 1}, metrics=metrics)

    def _from_format_1(self, position: dict[str, Any]) -> dict[str, Any]:
        """It does not name its ``batching``, so keep what that can be worked out from once the loader is there."""
        options = self._trainer._checkpoint_connector._loaded_checkpoint.get("datamodule_hyper_parameters", {})
        ranks = position["ranks"] and [{"has_dropped": False} | rank for rank in position["ranks"]]
        return (
            {"uses": 1, "legs": [], "first_batch": 0}
            | position
            | {
                "ranks": ranks,
                "order_digest": ranks and ranks[0]["order_digests"][0],
                "data_options": {name: value for name, value in options.items() if isinstance(value, int | float)},
            }
        )

    def _unfinished_averages(self, position: dict[str, Any]) -> list[str]:
        fit_loop = self._trainer.fit_loop
        if not position["batches"] and fit_loop.epoch_progress.current.processed >= position["epoch"]:
            return []
        logged = [result.meta for result in fit_loop.epoch_loop._results.values() if result.meta.on_epoch]
        names = [meta.forked_name(on_step=False) for meta in logged]
        return [name for name in names if name in _monitors(self._trainer)]

    def _of_each_rank(self, own: RankPosition) -> list[Any] | None:
        """Every rank takes part in saving a checkpoint, unless an exception has put them out of step."""
        trainer = self._trainer
        if trainer.world_size == 1:
            return [dict(vars(own))]
        if not dist.is_initialized() or (trainer.interrupted and not (trainer.received_sigterm or self.have_ranks_met)):
            return None
        if self.is_saving_shards:
            here = Ranks(trainer.strategy)
            return [dict(vars(own)) if rank == here.rank else None for rank in range(here.size)]
        ranks: list[Any] = [None] * trainer.world_size
        dist.all_gather_object(ranks, vars(own))
        return ranks[:: replicas_of(trainer.strategy)]


def monitored(trainer: Any) -> dict[str, float | None]:
    """The latest values that plateau schedulers step on."""
    values = {name: trainer.callback_metrics.get(name) for name in _monitors(trainer)}
    return {name: None if value is None else float(value) for name, value in values.items()}


def _monitors(trainer: Any) -> list[str]:
    return [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]


def progress_of(trainer: Any) -> Progress:
    """The trainer's own. It outlives a run, so that a checkpoint saved after ``fit`` has it too."""
    if "lit_loss" not in vars(trainer.fit_loop):
        trainer.fit_loop.lit_loss = _new_progress(package_of(trainer).__name__, trainer)
    return trainer.fit_loop.lit_loss


def _new_progress(package: str, trainer: Any = None) -> Progress:
    return _progress_class(package)(trainer)


@cache
def _progress_class(package: str) -> type[Progress]:
    """A loop saves and restores only what derives from its own package's base class."""
    return type("Progress", (Progress, import_module(f"{package}.loops.progress")._BaseProgress), {})
