"""What a window asks of a module's loss. ``NormalizedLossMixin`` derives from this, and the other mixins from that."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from lit_loss.functional.terms import Count
from lit_loss.window.numbers import Keys, Maxima, Sums, Values
from lit_loss.window.prepare import Window
from lit_loss.window.step import Statistics, Step

Method = TypeVar("Method", bound=Callable[..., Any])

WHOLE_TERM = "window_loss"

_network_method_names: set[str] = set()


class WholeLoss(NamedTuple):
    """A loss in which the rows depend on each other. ``window/whole`` computes it."""

    row_features: Callable[[Any], Any]
    window_loss: Callable[[Mapping[str, Tensor]], Any]
    group_size: int | None  # in evaluation


class PaddedPart(NamedTuple):
    """A part of a microbatch whose rows are padded to one width, as ``window/regroup`` sees it. It is on the host."""

    batch: Any  # the microbatch, or what holds this part in it
    used: Tensor  # [rows, width]: False at padding
    lengths: Tensor  # [rows]: the columns that the network needs for each row
    scored: Tensor  # [rows]: each row's targets, by which a regrouped row is checked
    size: int  # the tokens that the network would run on, padding included
    known: Sequence[Tensor] = ()  # the entries whose values at padding are sure not to matter
    shared: Sequence[Tensor] = ()  # the entries that hold one row for all


class Precomputation:
    """What an objective works out on the host for each step, such as its noise. The batches stay as they are.

    This one calls ``compute`` on each microbatch by itself. A subclass that needs to know of the whole window puts its
    rank's part in ``shared``, which is reduced over the ranks with the counts. `for_each_microbatch` gets the result.
    """

    shared: Sums | Maxima | Keys | None = None

    def __init__(self, batches: list[Any], compute: Callable[[Any], Any] = lambda batch: None) -> None:
        self._batches, self._compute = batches, compute

    def for_each_microbatch(self, shared: Any, *, index: int, fillers: list[Any]) -> Iterator[Any]:
        """Each ``Step.precomputed``, the fillers' last. Lazily, so that the device is busy with the step before."""
        return map(self._compute, [*self._batches, *fillers])


class Objective:
    """The names are private because they share a namespace with those of the user's module."""

    _loss_step: Step | None = None
    _on_filler = False
    _ends_window = True
    _can_slice_rows = False  # whether it runs the network on one rank's slice of the rows, for sequence parallelism

    def loss_counts(self, batch: Any) -> Mapping[str, Count]:
        raise NotImplementedError

    def log_name(self, stage: str, metric: str) -> str | None:
        raise NotImplementedError

    def _set_up_loss(self) -> None:
        """Check the options, once the user can no longer change them."""

    def _manual_accumulation(self) -> int:
        """The microbatches of a window on each rank, under manual optimization."""
        return 1

    def _whole_loss(self) -> WholeLoss | None:
        """The part of the objective that does not add up over rows, if it has one."""
        return None

    def _regroups(self) -> bool:
        """Whether training windows are regrouped by length."""
        return False

    def _check_regrouping(self) -> None:
        """Raise a ValueError if this objective's windows cannot be regrouped."""

    def _padded_parts(self, batch: Any) -> Sequence[PaddedPart]:
        """The parts of a microbatch, which all hold the same rows. A ValueError says why it cannot be regrouped."""
        raise NotImplementedError

    def _precompute_for_window(self, batches: list[Any]) -> Precomputation:
        """For this rank's real microbatches of a training window, after they were counted."""
        return Precomputation(batches)

    def _survey_window(self, batches: list[Any]) -> Values | None:
        """Numbers that describe this rank's real microbatches. They travel with the counts, before any step."""

    def _agree_on_window(self, survey: Values, batches: list[Any], window: Window) -> None:
        """Agree on what the window's steps will run, given the surveys' maxima. It must raise on all ranks or none."""

    def _check_evaluation_batch(self, batch: Any, step_name: str) -> None:
        """Check a batch on the host, where an error can still reach the other ranks."""

    def _precompute_for_evaluation(self, batch: Any, step_name: str) -> Any:
        """The ``Step.precomputed`` of a checked batch."""

    def _full_precision_tensors(self, batch: Any) -> list[Tensor]:
        """Those of the batch's tensors that must not be cast to half precision."""
        return []

    def _head_to_gather(self) -> nn.Module | None:
        """The output layer, if the loss calls it by itself, after the network around it has returned."""
        return None

    def _metrics_of_window(self, statistics: Statistics, seconds: float | None) -> dict[str, Tensor]:
        """Further values to log, from the statistics of a whole window. ``seconds`` is None if it was skipped."""
        return {}

    def _metrics_of_evaluation_set(self, statistics: Statistics) -> dict[str, Tensor]:
        """Further values to log, from the statistics of a whole evaluation set."""
        return {}


def step_of(module: object) -> Step | None:
    """The step that the module is in, or None outside a window."""
    return module._loss_step if isinstance(module, Objective) else None


def updates_per_window(module: object) -> int:
    """How many updates each prepared window serves."""
    return getattr(module, "_window_uses", 1)


def can_slice_rows(module: object) -> bool:
    return isinstance(module, Objective) and module._can_slice_rows


def head_to_gather(module: object) -> nn.Module | None:
    return module._head_to_gather() if isinstance(module, Objective) else None


def runs_network(method: Method) -> Method:
    """Mark a method that users call outside the steps, so that an engine gathers sharded weights around it.

    The mark is on the name. So it holds for a user's override too, and for the ``generate`` of a wrapped class.
    """
    _network_method_names.add(method.__name__)
    return method


def methods_that_run_network(module: object) -> list[str]:
    return sorted(name for name in _network_method_names if inspect.isfunction(getattr(type(module), name, None)))
