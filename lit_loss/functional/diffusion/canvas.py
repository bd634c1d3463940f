"""A fixed canvas: each answer is padded to one length with end-of-text tokens, which are scored like any other.

The model then learns where an answer ends. Padding to the longest row instead would let batch mates set the count.
For block diffusion the canvas can be a whole number of blocks, since a short last block gives the end away.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.functional.diffusion.units import kept_of, last_scored, number_runs
from lit_loss.functional.documents import document_offsets
from lit_loss.functional.targets import Targets, per_token_entries


@dataclass(frozen=True, eq=False)
class Canvas:
    """How a batch's rows become longer ones, padded on the right. Each tensor is ``[rows, new length]``."""

    sources: Tensor  # the old position; for an added token, that of the answer's last
    is_added: Tensor
    kept: Tensor
    added_so_far: Tensor  # in the same document
    end_token_id: int

    def apply(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch on the canvas, on its own device. No value is read there."""
        sources, is_added, kept, added_so_far = (
            part.to(batch["input_ids"].device, non_blocking=True)
            for part in (self.sources, self.is_added, self.kept, self.added_so_far)
        )
        moved = {key: values.gather(1, sources) for key, values in per_token_entries(batch).items()}
        labels = moved.get("labels", moved["input_ids"]).long().masked_fill(is_added, self.end_token_id)
        moved["labels"] = labels.masked_fill(~kept, IGNORE_INDEX)
        moved["input_ids"] = moved["input_ids"].long().masked_fill(is_added, self.end_token_id)
        moved["attention_mask"] = kept.to(moved.get("attention_mask", sources).dtype)
        if "position_ids" in moved:
            moved["position_ids"] = moved["position_ids"] + added_so_far
        return {**batch, **moved}

    def move(self, values: Tensor) -> Tensor:
        """Any ``[rows, length, ...]`` on the canvas. An added token gets the value of its answer's last."""
        return values[torch.arange(len(values), device="cpu")[:, None], self.sources]


def plan_canvas(
    targets: Targets,
    end_token_id: int,
    *,
    canvas_length: int | None,
    block_size: int | None,
    further_end_ids: Sequence[int] = (),
) -> Canvas:
    """Add tokens after each document's last target until it has ``canvas_length``. One with no target gets none.

    With no ``canvas_length``, a last target that is the end token, or one of ``further_end_ids``, is followed by end
    tokens to the end of its block.
    """
    kept, scored = kept_of(targets), targets.scored
    offsets = document_offsets(kept, targets.documents)
    document_of = number_runs(torch.zeros_like(offsets) if targets.documents is None else targets.documents)
    last = last_scored(offsets, document_of, scored)

    def count_in_document(flags: Tensor) -> Tensor:
        return document_of[flags].bincount(minlength=flags.numel())[document_of]

    lengths = count_in_document(scored)
    if canvas_length is None:
        is_end = torch.isin(targets.ids, targets.ids.new_tensor([end_token_id, *further_end_ids]))
        missing = (-1 - last) % (block_size or 1) * count_in_document(is_end & (offsets == last))
    elif (lengths > canvas_length).any():
        raise ValueError(
            f"An answer has {lengths.max()} tokens, more than canvas_length={canvas_length}. "
            "Raise canvas_length, or shorten or drop that row."
        )
    else:
        missing = canvas_length - lengths
    copies = kept + missing * (scored & (offsets == last))
    ends = copies.cumsum(1)

    columns = torch.arange(max([1, *copies.sum(1).tolist()]), device=kept.device).repeat(len(kept), 1)
    sources = torch.searchsorted(ends, columns, right=True).clamp(max=kept.shape[1] - 1)
    is_kept = columns < ends[:, -1:]
    copy = (columns - (ends - copies).gather(1, sources)) * is_kept
    after_answer = (missing * ((offsets > last) & (lengths > 0))).gather(1, sources)
    return Canvas(sources, copy > 0, is_kept, copy + after_answer, end_token_id)
