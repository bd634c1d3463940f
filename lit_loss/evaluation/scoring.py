"""The log-likelihood of continuations: exact for a causal module, and a bound with its error for a diffusion module."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lit_loss.evaluation.batching import Batcher, padded
from lit_loss.evaluation.prompting import Ids
from lit_loss.functional.cross_entropy import IGNORE_INDEX, real_columns
from lit_loss.functional.diffusion.strata import draws_to_enumerate
from lit_loss.functional.floats import at_least_float32, widest
from lit_loss.mixins import MaskedDiffusionMixin, TokenLossMixin
from lit_loss.network.inference import Prompts, evaluating
from lit_loss.network.outputs import check_labels
from lit_loss.network.view import Network
from lit_loss.patches import Patches

Draws = int | Literal["exact"]

_POSITIONS_AT_ONCE = 512  # whose logits are held together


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


def causal_scores(module: TokenLossMixin, pairs: Iterable[Pair], batcher: Batcher) -> dict[Pair, tuple[Estimate, bool]]:
    """Each pair's log-likelihood, and whether each of its tokens is the likeliest.

    The network never reads a pair's last token, so answers of one token to the same question share a row.
    """
    readers: dict[Ids, list[Pair]] = defaultdict(list)
    for pair in set(pairs):
        readers[pair.row[:-1]].append(pair)
    scores = {}
    with evaluating(module):
        for rows in batcher(readers, "Scoring", len):
            members = [(index, pair) for index, row in enumerate(rows) for pair in sorted(readers[row])]
            sizes = [len(pair.continuation) for _, pair in members]
            parts = (part.split(sizes) for part in _next_token_scores(module, rows, members))
            for (_, pair), log_probs, is_likeliest in zip(members, *parts, strict=True):
                scores[pair] = Estimate(log_probs.sum().item()), bool(is_likeliest.all())
    return scores


def _next_token_scores(
    module: TokenLossMixin, rows: list[Ids], members: list[tuple[int, Pair]]
) -> tuple[Tensor, Tensor]:
    """For each token of the pairs, which are given with their rows: its log-probability, and whether it is the top."""
    network, device = Network(module), module.device
    prompts = Prompts(*padded(rows), 0, 0, 0, None)
    outputs = network.run(prompts.batcher(network, {}, device, sees_padding=False, may_fuse=True)(prompts.ids), None)
    outputs.check_shape(prompts.ids.shape)
    listed = [(row, *at) for row, pair in members for at in enumerate(pair.continuation, len(pair.context) - 1)]
    in_rows, columns, tokens = torch.tensor(listed, device="cpu").T
    log_probs, is_likeliest = [], []
    for index, wanted in zip(
        *(x.split(_POSITIONS_AT_ONCE) for x in (outputs.at(in_rows, columns), tokens)), strict=True
    ):
        logits, softmax = outputs.local_logits(index.to(device, non_blocking=True))
        logits = at_least_float32(real_columns(logits, softmax.vocab_size))
        check_labels(None, torch.stack(wanted.aminmax()), logits.shape[1])
        wanted = wanted.to(device, non_blocking=True)
        log_probs.append(logits.gather(1, wanted[:, None])[:, 0] - logits.logsumexp(1))
        is_likeliest.append(logits.argmax(1) == wanted)
    return widest(torch.cat(log_probs).cpu()), torch.cat(is_likeliest).cpu()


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
