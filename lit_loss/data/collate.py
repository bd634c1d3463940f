"""Turning documents into a batch: packed into one row, or padded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_loss.functional.cross_entropy import IGNORE_INDEX


def collate_packed(documents: Sequence[Any]) -> dict[str, Tensor]:
    """Join documents into one row, whose ``position_ids`` restart at each document. It has no padding and no mask.

    Args:
        documents: Each is a list or tensor of token ids, or a mapping with ``input_ids``. A mapping's other numbers,
            one per token or one for the document, become one per token. Strings are left out, and so are tokens that an
            ``attention_mask`` hides.

    >>> batch = collate_packed([[7, 8, 9], {"input_ids": [4, 5], "labels": [-100, 5]}])
    >>> batch["position_ids"].tolist(), batch["labels"].tolist()
    ([[0, 1, 2, 0, 1]], [[7, 8, 9, -100, 5]])
    """
    rows = [row | {"position_ids": torch.arange(len(row["input_ids"]))} for row in _rows(documents)]
    return {key: torch.cat([row[key] for row in rows])[None] for key in rows[0]}


def collate_padded(documents: Sequence[Any]) -> dict[str, Tensor]:
    """One row for each document, padded on the right, with an ``attention_mask``.

    The arguments are those of :func:`collate_packed`.
    """
    rows = [row | {"attention_mask": torch.ones_like(row["input_ids"])} for row in _rows(documents)]
    return {
        key: pad_sequence([row[key] for row in rows], True, IGNORE_INDEX if key.endswith("labels") else 0)
        for key in rows[0]
    }


def _rows(documents: Sequence[Any]) -> list[dict[str, Tensor]]:
    rows = [_row(document) for document in documents]
    for row in rows:
        if differing := row.keys() ^ rows[0].keys():
            raise ValueError(f"Only some documents have {sorted(differing)}. Give all of them the same keys.")
    if any(len(row["input_ids"]) for row in rows):
        return rows
    # A model cannot run on nothing, so a rank without documents gets a token that is not scored.
    zeros = {key: values.new_zeros(1) for key, values in (rows[0] if rows else _row([])).items()}
    return [{key: values + IGNORE_INDEX * key.endswith("labels") for key, values in zeros.items()}]


def _row(document: Any) -> dict[str, Tensor]:
    given = document if isinstance(document, Mapping) else {"input_ids": document}
    if "input_ids" not in given:
        raise ValueError(f"A document must have `input_ids`, but has {list(given)}. Tokenize it first.")
    ids = _numbers("input_ids", given["input_ids"])
    if ids.ndim != 1 or (ids.is_floating_point() and len(ids)):
        raise ValueError(f"A document's `input_ids` must be one row of integers, not {ids.dtype} {tuple(ids.shape)}.")
    row = {"input_ids": ids.long(), "labels": ids.long()}
    for key, value in given.items():
        if key not in ("input_ids", "position_ids") and value is not None and not isinstance(value, str):
            values = _numbers(key, value)
            if values.shape not in ((), ids.shape):
                raise ValueError(
                    f"`{key}` has shape {tuple(values.shape)} in a document of {len(ids)} tokens. "
                    "Give one value per token or one for all, or remove the key."
                )
            row[key] = (values.long() if key.endswith("labels") else values).expand(len(ids))
    kept = row.pop("attention_mask", None)
    return row if kept is None else {key: values[kept != 0] for key, values in row.items()}


def _numbers(key: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"`{key}` holds something other than numbers. Remove it from the documents.") from None
