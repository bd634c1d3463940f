"""Which positions of a batch may be masked, and how they fall into units that are named by what they hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.functional.documents import document_offsets
from lit_loss.functional.keys import key_of
from lit_loss.functional.targets import Targets, per_label, token_targets


@dataclass(frozen=True, eq=False)
class Units:
    """A batch's n documents or blocks that have something to mask, in the order of its rows."""

    lengths: Tensor  # [n]: how many positions may be masked
    keys: Tensor  # [n]: the same for any padding or packing
    tiebreaks: Tensor  # [n]: these differ if anything about two documents differs
    document_keys: Tensor  # [n]
    of_position: Tensor  # [rows, length]: each position's unit, prompt and padding included; n where there is none
    documents: Tensor  # [n]: each unit's document, counted over the batch
    document_of: Tensor  # [rows, length]
    contents: Tensor  # a hash of each document, also of one without a target


def diffusion_targets(batch: Mapping[str, Any], *, shift_logits: bool) -> Targets:
    """The clean tokens that may be masked, aligned with ``input_ids``. No value is read on the host."""
    if batch.get("input_ids") is None or batch.get("shift_labels") is not None:
        raise ValueError(
            f"Masked diffusion needs the clean `input_ids`, and takes no `shift_labels`; the batch's keys are "
            f"{list(batch)}. Rename them in `token_batch`. For a model that predicts the next token, set shift_logits."
        )
    targets = token_targets(batch, shift=False, labels_are_inputs=True)
    if getattr(batch["input_ids"], "shape", None) != targets.ids.shape:
        raise ValueError(
            f"`input_ids` must be a tensor of the labels' shape, {tuple(targets.ids.shape)}. "
            f"Put prompt and answer in one row, and give the prompt the label {IGNORE_INDEX}."
        )
    if not shift_logits:
        return targets
    kept = kept_of(targets)
    scored = targets.scored & F.pad(kept, (1, 0))[:, :-1] & (document_offsets(kept, targets.documents) > 0)
    weights, scales = (part if part is None else part * scored for part in (targets.weights, targets.scales))
    ids = targets.ids.masked_fill(~scored, IGNORE_INDEX)
    return replace(targets, ids=ids, scored=scored, weights=weights, scales=scales)


def kept_of(targets: Targets) -> Tensor:
    """``[rows, length]``: False at padding."""
    return torch.ones_like(targets.scored) if targets.kept is None else targets.kept


def check_clean(batch: Mapping[str, Any], targets: Targets, mask_token_id: int) -> None:
    """Refuse targets that are not the row's own, unmasked tokens."""
    inputs = batch["input_ids"].long()
    is_mask = targets.scored & ((targets.ids == mask_token_id) | (inputs == mask_token_id))
    if is_mask.any():
        row, position = is_mask.nonzero()[0].tolist()
        raise ValueError(
            f"The mask id {mask_token_id} is among the targets, at position {position} of row {row}, but the model can "
            "never predict it. Give clean rows, without a masking collator, and check that mask_token_id is an id "
            f"that the text never uses. To leave a position out, give it the label {IGNORE_INDEX}."
        )
    differs = targets.scored & (targets.ids != inputs)
    if differs.any():
        row, position = differs.nonzero()[0].tolist()
        raise ValueError(
            f"At position {position} of row {row} the label is {targets.ids[row, position]} but the input is "
            f"{inputs[row, position]}. Each label must be its own clean token, or {IGNORE_INDEX}: don't shift or mask "
            "them. For a model that predicts the next token, set shift_logits."
        )
    sample_ids_of(batch, targets)


def sample_ids_of(batch: Mapping[str, Any], targets: Targets) -> Tensor | None:
    """``[rows, length]`` or ``[rows, 1]``, if the batch names its rows."""
    sample_ids = per_label(batch, "sample_id", targets.ids)
    if sample_ids is not None and sample_ids.is_floating_point():
        raise ValueError(f"`sample_id` must hold integers, but is {sample_ids.dtype}.")
    return sample_ids


def find_units(batch: Mapping[str, Any], targets: Targets, block_size: int | None) -> Units:
    """The units of a batch on the host. Blocks are counted from their document's first token."""
    kept = kept_of(targets)
    offsets = document_offsets(kept, targets.documents)
    documents = torch.zeros_like(offsets) if targets.documents is None else targets.documents
    blocks = torch.zeros_like(offsets) if block_size is None else offsets // block_size
    document_of, span_of = number_runs(documents), number_runs(documents, blocks)

    spans, lengths = span_of[targets.scored].unique_consecutive(return_counts=True)
    firsts = targets.scored.flatten().nonzero()[:, 0][lengths.cumsum(0) - lengths]
    unit_of_span = offsets.new_full((offsets.numel(),), len(spans))
    unit_of_span[spans] = torch.arange(len(spans), device=spans.device)

    def at_units(values: Tensor) -> Tensor:
        return values.expand_as(offsets).flatten()[firsts]

    def hashes(tokens: Tensor, is_counted: Tensor) -> Tensor:
        count = int(document_of.max()) + 1 if document_of.numel() else 0
        return offsets.new_zeros(count).index_add(0, document_of[is_counted], tokens[is_counted])

    of_units = at_units(document_of)
    tokens = key_of(2 * offsets + targets.scored, batch["input_ids"])
    sample_ids = sample_ids_of(batch, targets)
    if sample_ids is None:
        # Only up to the last target: with no attention mask, what follows it may be padding.
        is_before_end = offsets <= last_scored(offsets, document_of, targets.scored)
        document_keys = hashes(tokens, kept & is_before_end)[of_units]
    else:
        document_keys = key_of(at_units(sample_ids))
    factors = [part.double().view(torch.int64) for part in (targets.weights, targets.scales) if part is not None]
    groups = [] if targets.group_ids is None else [targets.group_ids]
    contents = hashes(key_of(tokens, *(part * targets.scored for part in factors + groups)), kept)
    keys = key_of(document_keys, at_units(blocks))
    return Units(
        lengths, keys, contents[of_units], document_keys, unit_of_span[span_of], of_units, document_of, contents
    )


def tiebreaks_together(parts: Sequence[Units]) -> list[Tensor]:
    """For token batches whose i-th documents belong together, as the two sides of pairs do.

    Copies of a document get different noise. If their partners differ, the loss depends on which copy gets which, so
    that must follow from the partners, and not from the order of the rows.
    """
    if len(parts) == 1:
        return [parts[0].tiebreaks]
    if len({len(part.contents) for part in parts}) > 1:
        return [key_of(part.tiebreaks, index) for index, part in enumerate(parts)]
    together = key_of(*(part.contents for part in parts))
    return [key_of(together[part.documents], index) for index, part in enumerate(parts)]


def number_runs(*labels: Tensor) -> Tensor:
    """``[rows, length]``: a number that rises, over the whole batch, at each new row and wherever a label changes."""
    starts = torch.stack([label != F.pad(label, (1, 0), value=-1)[:, :-1] for label in labels]).any(0)
    return starts.flatten().cumsum(0).view_as(starts) - 1


def last_scored(offsets: Tensor, document_of: Tensor, scored: Tensor) -> Tensor:
    """``[rows, length]``: the offset of the last target in each position's document, or -1."""
    ends = offsets.new_full((offsets.numel(),), -1)
    return ends.scatter_reduce(0, document_of[scored], offsets[scored], "amax")[document_of]
