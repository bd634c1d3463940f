"""Terms on the host, as Python numbers: adding them up and comparing their counts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lit_loss.functional.terms import Count, KeyedCount
from lit_loss.window.numbers import Maxima, Message, Sums

Kind = Literal["a plain sum", "a mean", "a keyed mean"]

NO_KEY = 0
_COUNT_TOLERANCE = 1e-5  # float32 sums of weights differ this little between the host and a device


class Entry(NamedTuple):
    total: float = 0.0
    contribution: float = 0.0  # the total times its coefficient
    size: float = 0  # the count: an int, and so exact, unless tokens are weighted
    weight: float = 1.0
    log_weight: float = 0.0


@dataclass
class TermSums:
    """One term's sums by key. A term that is not keyed has the single key ``NO_KEY``."""

    kind: Kind
    entries: dict[int, Entry] = field(default_factory=dict)

    @property
    def count(self) -> float:
        return sum(entry.size for entry in self.entries.values())

    @property
    def total(self) -> float:
        return sum(entry.total for entry in self.entries.values())

    @property
    def is_empty(self) -> bool:
        return self.kind != "a plain sum" and not any(entry.size and entry.weight for entry in self.entries.values())


def to_host(values: list[Any]) -> list[Any]:
    """The values with their tensors on the host, in one transfer per device and dtype."""
    groups = defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, Tensor) and value.device.type != "cpu":
            groups[value.device, value.dtype].append(index)
    moved = list(values)
    for indices in groups.values():
        flat = torch.cat([values[index].flatten() for index in indices]).cpu()
        for index, part in zip(indices, flat.split([values[index].numel() for index in indices]), strict=True):
            moved[index] = part.view(values[index].shape)
    return moved


def count_parts(count: Count) -> list[Any]:
    """A count as keys, counts, weights and log-weights, detached and ready for :func:`to_host`."""
    if not isinstance(count, KeyedCount):
        return [None, count.detach() if isinstance(count, Tensor) else count, None, None]
    parts = [count.keys, count.counts, count.weights, count.log_weights]
    return [part.detach() if isinstance(part, Tensor) else part for part in parts]


def term_sums(
    name: str, keys: Any, counts: Any, weights: Any, log_weights: Any, total: Any = None, coefficient: Any = 1
) -> TermSums:
    """Sums from host values: the :func:`count_parts`, and the total if there is one yet."""
    coefficient = float(coefficient)
    if keys is None:
        total = 0.0 if total is None else float(total)
        size = 0 if counts is None else counts.item() if hasattr(counts, "item") else counts
        _check_not_negative(name, "count", size, size)
        return TermSums(
            "a plain sum" if counts is None else "a mean", {NO_KEY: Entry(total, total * coefficient, size)}
        )

    sums = TermSums("a keyed mean")
    if len(keys) == 0:
        return sums
    weights = torch.ones_like(keys) if weights is None else weights
    for label, values in (("count", counts), ("key weight", weights)):
        _check_not_negative(name, label, values.min().item(), values.max().item())
    log_weights = torch.zeros_like(keys) if log_weights is None else log_weights
    if not log_weights.isfinite().all():
        raise ValueError(f"Term {name!r} has log_weights that are not finite. Give a weight of 0 in `weights`.")
    unique_keys, slots = keys.unique(return_inverse=True)

    def by_key(values: Tensor, how: str) -> list[Any]:
        values = values.double() if values.is_floating_point() else values.long()
        return values.new_zeros(len(unique_keys)).scatter_reduce(0, slots, values, how, include_self=False).tolist()

    totals = by_key(torch.zeros_like(keys) if total is None else total, "sum")
    lowest, highest = (zip(by_key(weights, how), by_key(log_weights, how), strict=True) for how in ("amin", "amax"))
    columns = unique_keys.tolist(), totals, by_key(counts, "sum"), lowest, highest
    for key, key_total, size, low, high in zip(*columns, strict=True):
        sums.entries[key] = Entry(key_total, key_total * coefficient, size, *low)
        _check_one_weight(name, key, sums.entries[key], Entry(0, 0, 0, *high))
    return sums


def add_terms(parts: Iterable[Mapping[str, TermSums]]) -> dict[str, TermSums]:
    """Add terms by name. A term that a part lacks counts as 0 there."""
    added: dict[str, TermSums] = {}
    for terms in parts:
        for name, term in terms.items():
            sums = added.setdefault(name, TermSums(term.kind))
            if sums.kind != term.kind:
                raise ValueError(f"Term {name!r} is {sums.kind} in one microbatch but {term.kind} in another.")
            for key, entry in term.entries.items():
                _add_entry(name, sums, key, entry)
    return added


def terms_message(terms: Mapping[str, TermSums]) -> Message:
    """The parts of a message that add up terms over the ranks."""
    sums, weights = Sums(), Maxima()
    for name, term in terms.items():
        if not term.entries:
            sums[name, term.kind, NO_KEY] = 0.0, 0.0, 0
        for key, (total, contribution, size, weight, log_weight) in term.entries.items():
            sums[name, term.kind, key] = total, contribution, size
            if term.kind == "a keyed mean":
                weights[name, key] = weight, log_weight, -weight, -log_weight
    return {"terms": sums, "key weights": weights}


def terms_in(message: Message) -> dict[str, TermSums]:
    """The terms of a reduced message, checked as :func:`add_terms` checks them, with their keys in order."""
    found: dict[tuple[str, Kind], TermSums] = {}
    for (name, kind, key), sums in sorted(message["terms"].items()):
        term = found.setdefault((name, kind), TermSums(kind))
        if kind != "a keyed mean":
            term.entries[key] = Entry(*sums)
        elif (weights := message["key weights"].get((name, key))) is not None:
            term.entries[key] = Entry(*sums)._replace(weight=-weights[2], log_weight=-weights[3])
            _check_one_weight(name, key, term.entries[key], Entry(0, 0, 0, *weights[:2]))
    return add_terms({name: term} for (name, _), term in found.items())


def check_announced(announced: Mapping[str, TermSums], found: Mapping[str, TermSums]) -> None:
    """Refuse a microbatch whose terms differ from what ``loss_counts`` said, since the window was scaled by that."""
    for name in {**announced, **found}:
        kind = (announced.get(name) or found[name]).kind
        expected, actual = announced.get(name, TermSums(kind)), found.get(name, TermSums(kind))
        if expected.kind != actual.kind:
            raise ValueError(f"Term {name!r} is {actual.kind}, but `loss_counts` announced {expected.kind}.")
        for key in {**expected.entries, **actual.entries}:
            said, got = expected.entries.get(key, Entry()), actual.entries.get(key, Entry())
            where = f" for key {key}" if kind == "a keyed mean" else ""
            if got.size and name not in announced:
                raise ValueError(
                    f"Term {name!r} has count {got.size}{where}, but `loss_counts` announced 0. Add the term there."
                )
            if not _is_same_count(said.size, got.size):
                raise ValueError(
                    f"Term {name!r} has count {got.size}{where}, but `loss_counts` announced {said.size}. "
                    "`loss_counts` sees the batch before Lightning's transfer hooks, so change what is scored in the "
                    "collator or in `prepare_window`. In half precision, count with integers or list the weights in "
                    "`full_precision_keys`."
                )
            if got.size and not _is_same_weight(said, got):
                raise ValueError(
                    f"Term {name!r} has weight {_weight(got)}{where}, but `loss_counts` announced {_weight(said)}."
                )


def _add_entry(name: str, sums: TermSums, key: int, entry: Entry) -> None:
    old = sums.entries.get(key)
    if old is not None:
        _check_one_weight(name, key, old, entry)
        total, contribution = old.total + entry.total, old.contribution + entry.contribution
        entry = Entry(total, contribution, old.size + entry.size, old.weight, old.log_weight)
    sums.entries[key] = entry


def _is_same_count(first: float, second: float) -> bool:
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    return math.isclose(first, second, rel_tol=_COUNT_TOLERANCE)


def _check_not_negative(name: str, label: str, lowest: float, highest: float) -> None:
    for value in (lowest, highest):
        if not 0 <= value < math.inf:
            raise ValueError(f"Term {name!r} has {label} {value}. A {label} must be finite and not negative.")


def _is_same_weight(first: Entry, second: Entry) -> bool:
    return _is_same_count(first.weight, second.weight) and _is_same_count(first.log_weight, second.log_weight)


def _weight(entry: Entry) -> str:
    return f"{entry.weight} · exp({entry.log_weight})" if entry.log_weight else f"{entry.weight}"


def _check_one_weight(name: str, key: int, first: Entry, second: Entry) -> None:
    if not _is_same_weight(first, second):
        raise ValueError(
            f"Key {key} of term {name!r} has two weights, {_weight(first)} and {_weight(second)}. It may have only one."
        )
