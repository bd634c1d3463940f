"""What the steps produced: kept on the device, moved to the host in one go, and turned into metrics."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lit_loss.functional.targets import check_label_range
from lit_loss.metrics import KeyedTermMetric, MonteCarloError, Perplexity, TermMetric
from lit_loss.window.step import TOKEN_TERM, Step
from lit_loss.window.sums import NO_KEY, TermSums, add_terms, check_announced, count_parts, term_sums, to_host

_REPLICA_TOLERANCE = 1e-2  # a GPU's sums are not repeatable, and a missing part is far larger


@dataclass
class RankSums:
    """One rank's results since the last collective."""

    terms: dict[str, TermSums] = field(default_factory=dict)
    nats: float = 0.0
    tokens: int | None = None  # None if the objective has no tokens
    nats_by_draw: Tensor | None = None

    def check_replica(self, other: "RankSums") -> None:
        """Only one replica's sums are used, so each must have found those of the whole microbatches."""
        for name in sorted(self.terms.keys() | other.terms.keys()):
            first, second = (sums.terms[name].total if name in sums.terms else 0.0 for sums in (self, other))
            if abs(first - second) > _REPLICA_TOLERANCE * max(abs(first), abs(second), _REPLICA_TOLERANCE):
                raise ValueError(
                    f"Term {name!r} has the total {first:.4g} on one rank and {second:.4g} on a replica of it. Add up "
                    "a slice's totals by `sequence_slice.sum`, and return split logits as a DTensor."
                )


@dataclass
class _Pending:
    alarms: list[str]
    names: list[str]
    token_passes: list[tuple[int, bool]]  # each one's vocabulary size, and whether its tokens count
    announced: dict[str, TermSums] | None


class Tally:
    """Holds detached results without reading them, because each read would stall a GPU."""

    def __init__(self) -> None:
        self._pending: list[_Pending] = []
        self._values: list[Any] = []
        self._errors: list[Exception] = []

    def add(self, step: Step, announced: dict[str, TermSums] | None = None) -> None:
        """Note a real microbatch's step. With ``announced``, its counts will be checked against that."""
        self._errors += step.errors
        if not step.terms:
            return
        terms = [item for terms in step.terms for item in terms.items()]
        passes = list(zip([sums.vocab_size for sums in step.token_sums], step.counted_token_sums(), strict=True))
        self._pending.append(_Pending([text for _, text in step.alarms], [n for n, _ in terms], passes, announced))
        values: list[Any] = [flag for flag, _ in step.alarms]
        for sums in step.token_sums:
            values += [sums.label_range, sums.nats, sums.tokens, sums.nats_by_draw]
        for _, term in terms:
            values += [*count_parts(term.count), term.total, term.coefficient]
        self._values += [value.detach() if isinstance(value, Tensor) else value for value in values]

    def fail(self, error: Exception) -> None:
        """Make the next :meth:`drain` raise."""
        self._errors.append(error)

    def drain(self, *others: Any) -> tuple[RankSums, list[Any]]:
        """Check and add up what was noted. ``others`` are moved to the host in the same transfer."""
        pending, values, errors = self._pending, self._values, self._errors
        self._pending, self._values, self._errors = [], [], []
        if errors:
            raise errors[0]
        on_host = iter(to_host([*values, *others]))
        sums = RankSums()
        sums.terms = add_terms([_read(microbatch, on_host, sums) for microbatch in pending])
        return sums, list(on_host)


def _read(microbatch: _Pending, values: Iterator[Any], sums: RankSums) -> dict[str, TermSums]:
    for text in microbatch.alarms:
        if next(values):
            raise ValueError(text)
    for vocab_size, is_counted in microbatch.token_passes:
        (lowest, highest), nats, tokens = (next(values).tolist() for _ in range(3))
        by_draw = next(values)
        check_label_range(lowest, highest, vocab_size)
        if is_counted:
            sums.nats += nats
            sums.tokens = (sums.tokens or 0) + tokens
            if by_draw is not None:
                sums.nats_by_draw = by_draw.double() + (0 if sums.nats_by_draw is None else sums.nats_by_draw)
    terms = add_terms([{name: term_sums(name, *[next(values) for _ in range(6)])} for name in microbatch.names])
    if microbatch.announced is not None:
        check_announced(microbatch.announced, terms)
    return terms


class Totals:
    """The metrics of one window, or of one evaluation loader, over all ranks."""

    def __init__(self) -> None:
        self._metrics: dict[tuple[str, str], TermMetric | KeyedTermMetric] = {}
        self._perplexity = Perplexity()
        self._error: MonteCarloError | None = None
        self._filled: set[tuple[str, str]] = set()
        self.has_terms = False
        self.tokens: int | None = None

    def reset(self) -> None:
        for metric in (self._perplexity, *self._metrics.values()):
            metric.reset()
        self._filled.clear()
        self.has_terms, self.tokens, self._error = False, None, None

    def update(self, ranks: list[RankSums]) -> None:
        token_counts = [rank.tokens for rank in ranks if rank.tokens is not None]
        if token_counts:
            self.tokens = (self.tokens or 0) + sum(token_counts)
            self._perplexity.update(sum(rank.nats for rank in ranks), sum(token_counts))
        for by_draw in (rank.nats_by_draw for rank in ranks if rank.nats_by_draw is not None):
            self._error = MonteCarloError() if self._error is None else self._error
            self._error.update(by_draw)
        for name, term in add_terms(rank.terms for rank in ranks).items():
            self.has_terms = True
            metric = self._metric(name, term)
            if isinstance(metric, KeyedTermMetric):
                metric.update(list(term.entries), list(term.entries.values()))
            else:
                metric.update(*term.entries[NO_KEY][:3])
            # As a plain sum, the token term has no count to say that it is empty.
            if not term.is_empty and not (name == TOKEN_TERM and self.tokens == 0):
                self._filled.add((name, term.kind))

    def values(self) -> dict[str, Tensor]:
        """Each non-empty term's value, and ``loss``, the objective. Nothing if every term is empty."""
        computed = {name: self._metrics[name, kind].compute() for name, kind in sorted(self._filled)}
        if not computed:
            return {}
        return {name: value[0] for name, value in computed.items()} | {"loss": sum(computed.values())[1]}  # type: ignore[index]

    def perplexity(self) -> dict[str, Tensor]:
        """The perplexity, with its standard error where it is an estimate."""
        if not self.tokens:
            return {}
        perplexity = self._perplexity.compute()
        if self._error is None:
            return {"perplexity": perplexity}
        return {"perplexity": perplexity, "perplexity_stderr": perplexity * self._error.compute() / self.tokens}

    def _metric(self, name: str, term: TermSums) -> TermMetric | KeyedTermMetric:
        if (name, term.kind) not in self._metrics:
            is_keyed = term.kind == "a keyed mean"
            metric = KeyedTermMetric() if is_keyed else TermMetric(is_plain_sum=term.kind == "a plain sum")
            self._metrics[name, term.kind] = metric
        return self._metrics[name, term.kind]
