"""Records that are tokenized already, with the marks that other trainers put on their tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lit_loss.data.records.fields import Fields
from lit_loss.functional.cross_entropy import IGNORE_INDEX

MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")


@dataclass
class Tokens:
    sequences: list[list[int]]  # an id that is not scored is stored as `~id`
    weights: list[list[float]] | None


def read_tokens(fields: Fields) -> Tokens:
    ids = _array(fields.structure("input_ids"))
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < 2**31)):
        raise ValueError("it must be a string, a mapping, or one row of token ids")
    for key in ("token_scales", "sample_id", "shift_labels"):
        if key in fields:
            raise ValueError(f"`{key}` would be lost in the cache. Use a DataLoader with lit_loss.data's collators")
    ids = ids.astype(np.int64)
    labels = _per_token(fields, "labels", ids)
    if labels is not None and ((labels != ids) & (labels != IGNORE_INDEX)).any():
        raise ValueError(f"its `labels` must be its `input_ids` or {IGNORE_INDEX}, unshifted")
    is_scored = np.ones(len(ids), bool) if labels is None else labels != IGNORE_INDEX
    for key in MASKS:
        if (mask := _per_token(fields, key, ids)) is not None:
            if not np.isin(mask, (0, 1)).all():
                raise ValueError(f"`{key}` must hold 0 and 1 alone. Put other weights in `loss_weights`")
            is_scored &= mask == 1
    weights = _weights(fields, ids)
    stored = np.where(is_scored if weights is None else is_scored & (weights > 0), ids, ~ids)

    mask = _per_token(fields, "attention_mask", ids)
    kept = np.arange(len(ids)) if mask is None else np.flatnonzero(mask)
    parts = [part for part in np.split(kept, np.searchsorted(kept, _later_starts(fields, ids))) if len(part)]
    return Tokens(
        [stored[p].tolist() for p in parts], None if weights is None else [weights[p].tolist() for p in parts]
    )


def _weights(fields: Fields, ids: np.ndarray) -> np.ndarray | None:
    """Those of single tokens. One number for the whole record is read as for any other kind."""
    given = fields.peek("loss_weights")
    if not (given.lstrip().startswith("[") if isinstance(given, str) else _array(given).ndim):
        return None
    weights = _per_token(fields, "loss_weights", ids)
    if weights is not None and not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("`loss_weights` must be finite and not negative")
    return weights


def _later_starts(fields: Fields, ids: np.ndarray) -> np.ndarray:
    """Where the second and further sequences start, in a record that another trainer has packed."""
    positions = _per_token(fields, "position_ids", ids)
    if (lengths := fields.structure("seq_lengths")) is None:
        return np.zeros(0, int) if positions is None else np.flatnonzero(np.diff(positions) <= 0) + 1
    lengths = _array(lengths)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any() or lengths.sum() != len(ids):
        raise ValueError(f"`seq_lengths` must be integers that add up to the {len(ids)} `input_ids`")
    return lengths.cumsum()[:-1]


def _per_token(fields: Fields, key: str, ids: np.ndarray) -> np.ndarray | None:
    if (given := fields.structure(key)) is None:
        return None
    values = _array(given)
    if values.shape != ids.shape or values.dtype.kind not in "biuf":
        raise ValueError(f"`{key}` must hold one number for each of the {len(ids)} `input_ids`")
    return values


def _array(values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:  # ragged, which the caller's check of the type then reports
        return np.asarray([None])
