"""Reading a batch as prompts, on the host."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.diffusion.units import diffusion_targets, kept_of, sample_ids_of
from lit_loss.functional.keys import key_of
from lit_loss.functional.targets import TOKEN_KEYS
from lit_loss.mixins.grpo.columns import COLUMNS_KEY, by_column, digest_of

_UNUSED_KEYS = ("loss_weights", "token_scales", "group_id")


@dataclass(frozen=True, eq=False)
class PromptRows:
    """A batch's prompts. Where it has none, one row stands in, so that the network has something to run on."""

    ids: Tensor  # [rows, length]
    kept: Tensor  # [rows, length]: the prompt, without padding or answer
    answers: list[list[int]]
    others: dict[str, Any]  # an entry for each row
    keys: Tensor  # [rows]: the same for any padding
    tiebreaks: Tensor  # [rows]: these differ if the tokens, the answers or any other entries do
    count: int  # of real rows: all or none

    def repeated(self, keys: Tensor, copies: int) -> "PromptRows":
        """Each row several times, with a key for each copy."""
        rows = torch.arange(len(self.ids), device="cpu").repeat_interleave(copies if self.count else 1)
        keys = key_of(keys[rows], torch.arange(len(rows), device="cpu") % copies)
        return replace(self._taken(rows), keys=keys, count=self.count * copies)

    def _taken(self, rows: Tensor) -> "PromptRows":
        others = {key: _take(values, rows) for key, values in self.others.items()}
        parts = self.ids[rows], self.kept[rows], _take(self.answers, rows), others
        return PromptRows(*parts, self.keys[rows], self.tiebreaks[rows], len(rows))


def read_prompts(batch: Mapping[str, Any], mask_token_id: int, vocab_size: int | None) -> PromptRows:
    """Split each row into its prompt and its answer.

    If the batch has ``labels``, the answer is a row's last stretch of labelled tokens, and the prompt is all that comes
    before it. A row without any label is left out, unless the batch has its records' columns, as one of prompts does.
    """
    batch = {key: values.cpu() if isinstance(values, Tensor) else values for key, values in batch.items()}
    records = batch.pop(COLUMNS_KEY, None)
    targets = diffusion_targets(batch, shift_logits=False)
    ids, kept = batch["input_ids"].long(), kept_of(targets)
    _refuse_what_would_be_lost(batch, is_packed=targets.documents is not None and bool(targets.documents.any()))
    if targets.kept is None and batch.get("attention_mask") is not None:
        raise ValueError("Prompts need an `attention_mask` of shape [rows, length], since the rows will grow.")
    if not ids.numel():
        raise ValueError("A batch of prompts needs at least one row and one column. To drop it, collate it to None.")

    is_answer, is_real = torch.zeros_like(kept), kept.any(1)
    if batch.get("labels") is not None:
        runs = (targets.scored & ~F.pad(targets.scored, (1, 0))[:, :-1]).cumsum(1)
        is_from_answer = runs == runs[:, -1:]
        is_from_answer &= runs > 0
        is_real = targets.scored.any(1) if records is None else is_real
        is_answer, kept = targets.scored & is_from_answer, kept & ~is_from_answer
        if (is_real & ~kept.any(1)).any():
            raise ValueError(
                "A row's `labels` start at its first token, which leaves no prompt. Give the prompt the label -100, "
                "or, if the rows are prompts alone, remove `labels` in the collator or in `token_batch`."
            )
    is_outside = kept & is_real[:, None] & (ids != mask_token_id) & ((ids < 0) | (ids >= (vocab_size or torch.inf)))
    if is_outside.any():
        raise ValueError(f"A prompt holds the id {ids[is_outside][0]}, which is outside the vocabulary.")

    def hash_of(values: Tensor, is_counted: Tensor) -> Tensor:
        return (key_of(is_counted.cumsum(1), values) * is_counted).sum(1)

    keys = hash_of(ids, kept)
    tiebreaks = key_of(keys, hash_of(targets.ids, is_answer))
    if (sample_ids := sample_ids_of(batch, targets)) is not None:
        keys = key_of(sample_ids.expand_as(ids).gather(1, kept.int().argmax(1, keepdim=True))[:, 0])
    answers = [row[chosen].tolist() for row, chosen in zip(targets.ids, is_answer, strict=True)]
    others = {k: _of_rows(k, v, len(ids)) for k, v in batch.items() if v is not None and k not in TOKEN_KEYS}
    others |= {} if sample_ids is None else {"sample_id": batch["sample_id"]}
    for _, values in sorted(others.items()):  # or which of two such rows gets which noise would depend on their order
        tiebreaks = key_of(tiebreaks, torch.tensor([_digest(value) for value in values], device="cpu"))
    if records is not None:  # in the low bits, so they order only the rows that nothing else tells apart
        digests = [digest_of(record) for record in _of_rows(COLUMNS_KEY, records, len(ids))]
        tiebreaks, others = tiebreaks >> 32 << 32 | torch.tensor(digests, device="cpu"), by_column(records) | others
    prompts = PromptRows(ids, kept, answers, others, keys, tiebreaks, len(ids))
    if is_real.any():
        return prompts._taken(is_real.nonzero()[:, 0])
    first = prompts._taken(ids.new_zeros(1))
    token = ids.new_full((1, 1), int(mask_token_id == 0))
    return replace(first, ids=token, kept=torch.ones_like(token, dtype=torch.bool), count=0)


def _refuse_what_would_be_lost(batch: Mapping[str, Any], *, is_packed: bool) -> None:
    if is_packed:
        raise ValueError("The rows are packed, but each prompt needs a row of its own to grow in. Turn packing off.")
    for key in _UNUSED_KEYS:
        if batch.get(key) is not None:
            raise ValueError(
                f"GRPO has no use for the batch's `{key}`: a group is one prompt's rollouts, and their advantages "
                "weigh them. Remove it, or rename it for a reward to read."
            )
    if isinstance(types := batch.get("token_type_ids"), Tensor) and types.any():
        raise ValueError("Nothing says which `token_type_ids` the new tokens get. Remove them, or set them all to 0.")


def _of_rows(key: str, values: Any, rows: int) -> Any:
    is_listed = isinstance(values, Sequence) and not isinstance(values, str)
    if not (is_listed or (isinstance(values, Tensor | np.ndarray) and values.ndim)) or len(values) != rows:
        raise ValueError(
            f"Each prompt is copied, so the batch's `{key}` must be a tensor or a list with an entry for each of its "
            f"{rows} rows. Change or remove it, in the collator or in `token_batch`."
        )
    return values


def _digest(value: Any) -> int:
    """A hash of one row's entry. Zeros that pad it at its end change nothing."""
    if isinstance(value, Tensor):
        value = value.detach().double().numpy() if value.is_floating_point() else value.numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return zlib.crc32(np.trim_zeros(value.ravel(), "b").tobytes())
    return zlib.crc32(repr(value).encode())


def _take(values: Any, rows: Tensor) -> Any:
    return values[rows] if isinstance(values, Tensor) else [values[row] for row in rows.tolist()]
