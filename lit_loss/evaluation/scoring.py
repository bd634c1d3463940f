"""Continuations with their contexts, and how a diffusion module bounds their likelihood and decodes them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lit_loss.evaluation.batching import Batcher, padded
from lit_loss.evaluation.prompting import Ids
from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.functional.diffusion.strata import draws_to_enumerate
from lit_loss.mixins import MaskedDiffusionMixin
from lit_loss.patches import Patches

Draws = int | Literal["exact"]


class Pair(NamedTuple):
    """Neither part is empty."""

    context: Ids
    continuation: Ids

    @property
    def row(self) -> Ids:
        return self.context + self.continuation


class Estimate(float):
    """A log-likelihood that carries its standard error, also through the harness and its cache."""

    stderr: float

    def __new__(cls, value: float, stderr: float = 0.0) -> "Estimate":
        if math.isnan(value):  # a task would take it for the likeliest answer
            raise ValueError("The model gave a likelihood that is NaN. If it runs in float16, try bfloat16 or float32.")
        estimate = super().__new__(cls, value)
        estimate.stderr = stderr
        return estimate


class _Decided(Exception):
    """Raised in ``on_step`` to leave ``generate``, once each row is either complete or wrong."""


def windows(start_id: int, ids: Ids, longest_row: int) -> Iterator[Pair]:
    """Rows that score each token once, as the harness's do: they overlap by one token, and the last is filled up."""
    row, stride = (start_id, *ids), longest_row - 1
    for first in range(1, len(row), stride):
        end = min(first + stride, len(row))
        yield Pair(row[max(end - longest_row, 0) : first], row[first:end])


def bounds(
    module: MaskedDiffusionMixin, pairs: Iterable[Pair], batcher: Batcher, *, draws: Draws, seed: int
) -> dict[Pair, Estimate]:
    """Each pair's ELBO. Its masks are keyed by its own tokens."""

    def passes(pair: Pair) -> int:
        """Short continuations are exact after a few passes, so they are kept out of the batches of long ones."""
        needed = draws_to_enumerate(min(len(pair.continuation), module.block_size or len(pair.continuation)))
        return needed if draws == "exact" else min(needed, draws)

    scores: dict[Pair, Estimate] = {}
    with _without_filling(module):
        for batch in batcher(pairs, "Scoring", lambda pair: len(pair.row), passes):
            ids, mask = padded([pair.row for pair in batch])
            labels = ids.masked_fill(~_in_continuation(batch, mask), IGNORE_INDEX)
            inputs = {} if mask.all() else {"attention_mask": mask}
            values, errors = module.log_likelihood(ids, labels, draws=draws, seed=seed, **inputs)
            scores |= dict(zip(batch, map(Estimate, values.tolist(), errors.tolist()), strict=True))
    return scores


def greedy_pairs(module: MaskedDiffusionMixin, pairs: Iterable[Pair], batcher: Batcher) -> set[Pair]:
    """Those whose continuation the model writes into that many masks, revealing the surest token in each pass.

    That is LLaDA's definition. A revealed token stays, so the first wrong one decides, and most rows take one pass.
    """
    with _without_filling(module):
        batches = batcher(pairs, "Decoding greedily", lambda pair: len(pair.row))
        return {pair for batch in batches for pair in _greedy_in(module, batch)}


def _greedy_in(module: MaskedDiffusionMixin, batch: list[Pair]) -> list[Pair]:
    clean, mask = padded([pair.row for pair in batch])
    is_wrong = torch.zeros(len(batch), dtype=torch.bool, device="cpu")

    def compare(ids: Tensor) -> None:
        is_masked = ids == module.mask_token_id
        is_wrong.logical_or_(((ids != clean) & ~is_masked).any(1))
        if (is_wrong | ~is_masked.any(1)).all():
            raise _Decided

    blanks = clean.masked_fill(_in_continuation(batch, mask), module.mask_token_id)
    # All is spelt out, since a module that was trained by GRPO has the defaults of its rollouts.
    greedily = {"sampler": "confidence", "temperature": 0.0, "block_size": None, "max_new_tokens": 0}
    greedily |= {"steps": None, "threshold": None, "top_p": 1.0, "top_k": None, "end_token_id": []}
    with suppress(_Decided):
        module.generate(blanks, attention_mask=mask, on_step=compare, **greedily)  # type: ignore[arg-type]
    return [pair for pair, wrong in zip(batch, is_wrong.tolist(), strict=True) if not wrong]


def on_canvas(module: MaskedDiffusionMixin, pair: Pair) -> Pair:
    """The continuation as a whole answer: followed by end tokens, to the end of the canvas or of its last block."""
    assert module.end_token_id is not None
    if module.canvas_length is None:
        added = 1 + -(len(pair.row) + 1) % (module.block_size or 1)
    elif (added := module.canvas_length - len(pair.continuation)) < 0:
        raise ValueError(
            f"A continuation has {len(pair.continuation)} tokens, more than canvas_length={module.canvas_length}. "
            "Evaluate without `canvas`."
        )
    return Pair(pair.context, pair.continuation + (module.end_token_id,) * added)


@contextmanager
def _without_filling(module: MaskedDiffusionMixin) -> Iterator[None]:
    """The module would add end tokens to each row and score them, as if every continuation ended its text."""
    with Patches() as patches:
        for name in ("canvas_length", "end_token_id"):
            patches.set(module, name, None)
        yield


def _in_continuation(batch: list[Pair], mask: Tensor) -> Tensor:
    starts = torch.tensor([len(pair.context) for pair in batch], device="cpu")
    return (mask != 0) & (torch.arange(mask.shape[1], device="cpu") >= starts[:, None])
