"""Which positions of a token batch are scored, and against what."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.functional.documents import number_documents

LOSS_KEYS = ("labels", "shift_labels", "loss_weights", "token_scales", "group_id", "sample_id")
TOKEN_KEYS = ("input_ids", "attention_mask", "position_ids", "token_type_ids", *LOSS_KEYS)


@dataclass(frozen=True, eq=False)
class Targets:
    """A batch's targets. Every tensor is ``[rows, length]`` and aligned with the logits, but for ``group_ids``,
    which may be ``[rows, 1]``."""

    ids: Tensor
    scored: Tensor
    weights: Tensor | None
    scales: Tensor | None
    group_ids: Tensor | None
    documents: Tensor | None  # each position's document, counted from 0 within its row
    kept: Tensor | None  # False at padding


def token_targets(batch: Mapping[str, Any], *, shift: bool, labels_are_inputs: bool = False) -> Targets:
    """Read the targets off a batch, without reading any tensor's values on the host.

    With ``labels_are_inputs``, the attention mask applies to unshifted labels too.
    """
    source = label_key(batch)
    labels = _tensor(batch, source)
    if labels.ndim != 2:
        raise ValueError(f"`{source}` must have shape [rows, length], but has shape {tuple(labels.shape)}.")
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise ValueError(f"`{source}` must hold integer token ids, but is {labels.dtype}.")
    ids = labels.long()

    # In an encoder-decoder batch the mask is the encoder's, even where the two lengths happen to be equal.
    is_mask_ours = shift or labels_are_inputs or source == "input_ids"
    mask = _per_position(batch, "attention_mask", ids) if is_mask_ours else None
    if mask is None and source == "input_ids" and batch.get("attention_mask") is not None:
        raise ValueError(
            "Without `labels`, `attention_mask` must have shape [rows, length]. Add `labels` to the batch."
        )
    kept = None if mask is None else mask != 0
    positions = _per_position(batch, "position_ids", ids)
    documents = None if positions is None else number_documents(positions, kept)

    if kept is not None and source != "shift_labels":
        ids = ids.masked_fill(~kept, IGNORE_INDEX)
    weights, scales, group_ids = (per_label(batch, key, ids) for key in ("loss_weights", "token_scales", "group_id"))
    if shift and source != "shift_labels":
        ids = _from_next_position(ids, IGNORE_INDEX)
        if kept is not None:
            ids = ids.masked_fill(~kept, IGNORE_INDEX)
        if documents is not None:
            ids = ids.masked_fill(documents != _from_next_position(documents, -1), IGNORE_INDEX)
        weights, scales, group_ids = (
            part if part is None or part.shape[1] == 1 else _from_next_position(part, 0)
            for part in (weights, scales, group_ids)
        )

    scored = ids != IGNORE_INDEX
    weights, scales = (part if part is None else torch.where(scored, part, 0) for part in (weights, scales))
    return Targets(ids, scored, weights, scales, group_ids, documents, kept)


def label_range(targets: Targets) -> Tensor:
    """``[2]``: the lowest and the highest scored label, with 0 counted among them."""
    return torch.stack(F.pad((targets.ids * targets.scored).flatten(), (0, 1)).aminmax())


def check_label_range(lowest: int, highest: int, vocab_size: int | None) -> None:
    """Refuse labels that are neither ignored nor in the vocabulary."""
    if lowest < 0 or (vocab_size is not None and highest >= vocab_size):
        size = "" if vocab_size is None else f" of {vocab_size} ids"
        raise ValueError(
            f"The labels hold {lowest if lowest < 0 else highest}, which is outside the vocabulary{size}. "
            f"Mark ignored positions with {IGNORE_INDEX}, and check vocab_size against the tokenizer and the model."
        )


def label_key(batch: Mapping[str, Any]) -> str:
    """The key that the batch's targets are read from."""
    for key in ("shift_labels", "labels", "input_ids"):
        if batch.get(key) is not None:
            return key
    raise ValueError(
        f"The batch has neither `labels` nor `input_ids`; its keys are {list(batch)}. "
        "Add one, or rename them in `token_batch`."
    )


def _tensor(batch: Mapping[str, Any], key: str) -> Tensor:
    if not isinstance(batch[key], Tensor):
        raise TypeError(f"`{key}` must be a tensor, but is a {type(batch[key]).__name__}. Convert it in the collator.")
    return batch[key]


def _per_position(batch: Mapping[str, Any], key: str, labels: Tensor) -> Tensor | None:
    """A model input that also describes the labels' positions, or None if it is the model's alone."""
    if batch.get(key) is None or (values := _tensor(batch, key)).ndim > 2:
        return None
    if _fits(values, labels):
        return values.expand_as(labels)
    inputs = batch.get("input_ids")
    if isinstance(inputs, Tensor) and _fits(values, inputs):
        return None
    raise ValueError(f"`{key}` has shape {tuple(values.shape)}, but the labels have shape {tuple(labels.shape)}.")


def _fits(values: Tensor, tokens: Tensor) -> bool:
    return values.shape in (tokens.shape, (1, tokens.shape[-1]), tokens.shape[-1:])


def per_label(batch: Mapping[str, Any], key: str, labels: Tensor) -> Tensor | None:
    """``[rows, length]`` or ``[rows, 1]``: a value that is given per label or per row."""
    if batch.get(key) is None:
        return None
    values = _tensor(batch, key)
    rows = labels.shape[0]
    if values.shape not in (labels.shape, (rows,), (rows, 1)):
        raise ValueError(
            f"`{key}` has shape {tuple(values.shape)}, but the labels have shape {tuple(labels.shape)}. "
            "Give one value per label, or one per row."
        )
    return values.unsqueeze(1) if values.ndim == 1 else values


def per_token_entries(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those of ``TOKEN_KEYS`` that hold a value for each token, as ``[rows, length]``."""
    tokens = batch["input_ids"]
    entries = {key: batch[key] for key in TOKEN_KEYS if isinstance(batch.get(key), Tensor)}
    return {
        key: values.expand_as(tokens)
        for key, values in entries.items()
        if (values.shape == tokens.shape if key in LOSS_KEYS else _fits(values, tokens))
    }


def _from_next_position(values: Tensor, last: int) -> Tensor:
    # Moving the labels left, rather than slicing the logits, spares a copy of the largest tensor in the step.
    return F.pad(values, (0, 1), value=last)[:, 1:]
