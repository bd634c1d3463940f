"""Counting ahead: from what each microbatch announces to the factors that its terms are scaled by."""

from collections.abc import Mapping
from typing import Any

import torch

from lit_loss.functional.floats import as_float64, sent_to
from lit_loss.functional.terms import KeyedCount, check_count_shape, keyed_shares
from lit_loss.window.numbers import Maxima, Message
from lit_loss.window.objective import Objective
from lit_loss.window.step import KeyedScale, Scales
from lit_loss.window.sums import TermSums, add_terms, count_parts, term_sums, terms_message, to_host


def counts_message(announced: list[dict[str, TermSums]]) -> Message:
    """A rank's counts. A microbatch's pattern is its terms, and whether each is empty."""
    patterns = (frozenset((name, term.is_empty) for name, term in terms.items()) for terms in announced)
    return terms_message(add_terms(announced)) | {"patterns": Maxima.fromkeys(patterns, ())}


def announce(objective: Objective, batch: Any) -> dict[str, TermSums]:
    """What ``loss_counts`` says of a batch, checked."""
    counts = objective.loss_counts(batch)
    if not isinstance(counts, Mapping):
        raise TypeError(f"`loss_counts` must map each term's name to its count, but gave a {type(counts).__name__}.")
    for count in counts.values():
        check_count_shape(count)
    return {name: term_sums(name, *to_host(count_parts(count))) for name, count in counts.items()}


def window_scales(terms: dict[str, TermSums], real_microbatches: int, device: torch.device) -> Scales:
    """The factors that make the mean over the window's real microbatches equal the objective."""
    scales = Scales(as_float64(real_microbatches), {}, {})
    for name, term in terms.items():
        if term.is_empty:
            continue
        if term.kind == "a mean":
            scales.of_mean[name] = as_float64(real_microbatches / term.count)
        elif term.kind == "a keyed mean":
            keys = torch.tensor(sorted(term.entries), device="cpu")
            _, _, counts, weights, logs = as_float64([term.entries[key] for key in keys.tolist()]).unbind(1)
            factors = real_microbatches * keyed_shares(KeyedCount(keys, counts, weights, log_weights=logs))
            scales.of_keyed[name] = KeyedScale(keys.to(device), sent_to(factors, device))
    return scales


def terms_differ(counted: Message) -> bool:
    """Whether microbatches hold different terms, and so may use different parameters."""
    patterns = counted["patterns"]
    names = {frozenset(name for name, _ in pattern) for pattern in patterns}
    has_one_term = len(names) == 1 and len(next(iter(names))) == 1  # an empty microbatch still runs the whole model
    return len(patterns) > 1 and not has_one_term
