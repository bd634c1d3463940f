"""What the steps produced: kept on the device, moved to the host in one go, and added up over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch import Tensor

from lit_loss.functional.floats import as_float64
from lit_loss.metrics import KeyedTermMetric, TermMetric
from lit_loss.window.numbers import Message, Sums
from lit_loss.window.step import Statistics, Step
from lit_loss.window.sums import (
    NO_KEY,
    TermSums,
    add_terms,
    check_announced,
    count_parts,
    term_sums,
    terms_in,
    terms_message,
    to_host,
)

REPLICA_TOLERANCE = 1e-2  # a GPU's sums are not repeatable, and a missing part is far larger


@dataclass
class WindowSums:
    """A window's results on the host: one rank's, or the sums over all."""

    terms: dict[str, TermSums] = field(default_factory=dict)
    statistics: Statistics = field(default_factory=dict)

    def message(self) -> Message:
        statistics = Sums()
        for name, value in self.statistics.items():
            is_tensor = isinstance(value, Tensor)
            statistics[name, tuple(value.shape) if is_tensor else ()] = (
                tuple(value.flatten().tolist()) if is_tensor else (value,)
            )
        return terms_message(self.terms) | {"statistics": statistics}

    @classmethod
    def of(cls, message: Message) -> "WindowSums":
        sums = cls(terms_in(message))
        for (name, shape), values in message["statistics"].items():
            _add_statistic(sums.statistics, name, as_float64(values).view(shape) if shape else values[0])
        return sums

    def check_replica(self, other: "WindowSums") -> None:
        """Only one replica's sums are used, so each must have found those of the whole microbatches."""
        for name in sorted(self.terms.keys() | other.terms.keys()):
            first, second = (sums.terms[name].total if name in sums.terms else 0.0 for sums in (self, other))
            if abs(first - second) > REPLICA_TOLERANCE * max(abs(first), abs(second), REPLICA_TOLERANCE):
                raise ValueError(
                    f"Term {name!r} has the total {first:.4g} on one rank and {second:.4g} on a replica of it. Add up "
                    "a slice's totals by `sequence_slice.sum`, and return split logits as a DTensor."
                )


class PendingResults:
    """Puts off everything that needs a value from the device, because each read would stall a GPU."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., None], int]] = []  # each with its number of arguments
        self._arguments: list[Any] = []
        self.errors: list[Exception] = []  # `read` raises the first
        self._sums = WindowSums()
        self._terms_by_microbatch: list[dict[str, TermSums]] = []

    def call_later(self, function: Callable[..., None], *arguments: Any) -> None:
        """:meth:`read` will call the function, with the tensors among its arguments on the host."""
        self._calls.append((function, len(arguments)))
        self._arguments += [value.detach() if isinstance(value, Tensor) else value for value in arguments]

    def add(self, step: Step, announced: dict[str, TermSums] | None = None) -> None:
        """Note a real microbatch's step. With ``announced``, its counts will be checked against that."""
        self.errors += step.errors
        if not step.terms:
            return
        for check, arguments in step.checks:
            self.call_later(check, *arguments)
        for statistics in step.counted_statistics():
            for name, value in statistics.items():
                self.call_later(_add_statistic, self._sums.statistics, name, value)
        found: list[dict[str, TermSums]] = []
        for name, term in (item for terms in step.terms for item in terms.items()):
            self.call_later(_note_term, found, name, *count_parts(term.count), term.total, term.coefficient)
        self.call_later(self._end_microbatch, found, announced)

    def read(self, *others: Any) -> tuple[WindowSums, list[Any]]:
        """Check and add up what was noted. ``others`` are moved to the host in the same transfer."""
        if self.errors:
            raise self.errors[0]
        on_host = iter(to_host([*self._arguments, *others]))
        for function, count in self._calls:
            function(*islice(on_host, count))
        self._sums.terms = add_terms(self._terms_by_microbatch)
        return self._sums, list(on_host)

    def _end_microbatch(self, found: list[dict[str, TermSums]], announced: dict[str, TermSums] | None) -> None:
        self._terms_by_microbatch.append(add_terms(found))
        if announced is not None:
            check_announced(announced, self._terms_by_microbatch[-1])


def _note_term(found: list[dict[str, TermSums]], name: str, *parts: Any) -> None:
    found.append({name: term_sums(name, *parts)})


def _add_statistic(statistics: Statistics, name: str, value: Any) -> None:
    if isinstance(value, Tensor):  # as a Python number or in float64, so that long sums do not round
        value = value.double() if value.ndim else value.item()
    statistics[name] = statistics.get(name, 0) + value


class Totals:
    """The metrics of one window, or of one evaluation set, over all ranks."""

    def __init__(self) -> None:
        self._metrics: dict[tuple[str, str], TermMetric | KeyedTermMetric] = {}
        self._filled: set[tuple[str, str]] = set()
        self.has_terms = False
        self.statistics: Statistics = {}

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()
        self._filled, self.has_terms, self.statistics = set(), False, {}

    def update(self, sums: WindowSums) -> None:
        for name, value in sums.statistics.items():
            _add_statistic(self.statistics, name, value)
        for name, term in sums.terms.items():
            self.has_terms = True
            metric = self._metric(name, term)
            if isinstance(metric, KeyedTermMetric):
                metric.update(list(term.entries), list(term.entries.values()))
            else:
                metric.update(*term.entries[NO_KEY][:3])
            # A plain sum has no count to say that it is empty, so a statistic of the same name may say so for it.
            if not term.is_empty and self.statistics.get(name) != 0:
                self._filled.add((name, term.kind))

    def values(self) -> dict[str, Tensor]:
        """Each non-empty term's value, and ``loss``, the objective. Nothing if every term is empty."""
        computed = {name: self._metrics[name, kind].compute() for name, kind in sorted(self._filled)}
        if not computed:
            return {}
        return {name: value[0] for name, value in computed.items()} | {"loss": sum(computed.values())[1]}  # type: ignore[index]

    def _metric(self, name: str, term: TermSums) -> TermMetric | KeyedTermMetric:
        if (name, term.kind) not in self._metrics:
            is_keyed = term.kind == "a keyed mean"
            metric = KeyedTermMetric() if is_keyed else TermMetric(is_plain_sum=term.kind == "a plain sum")
            self._metrics[name, term.kind] = metric
        return self._metrics[name, term.kind]
