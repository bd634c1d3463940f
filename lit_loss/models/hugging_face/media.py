"""Keeping ranks in step when only some of their microbatches have images, video or sound.

DeepSpeed and FSDP2 communicate in each layer that runs, so a rank may not skip the vision tower while another runs it.
A microbatch without media therefore borrows the rows of one that has some, and their outputs are dropped.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.models.hugging_face.inputs import ROW_KEYS, is_per_token
from lit_loss.window.prepare import Window

_ADVICE = "Give the ranks' microbatches the same kinds of input, or use exact_ddp, whose ranks may differ."


def media_in(inputs: Mapping[str, Any]) -> frozenset[str]:
    """The names of the inputs that are not the tokens' own, such as ``pixel_values``."""
    ids = inputs["input_ids"]
    return frozenset(name for name in inputs if name not in ROW_KEYS and not is_per_token(name, inputs[name], ids))


def rows_to_borrow(microbatches: Sequence[Mapping[str, Any]], window: Window) -> Mapping[str, Any] | None:
    """The inputs of the window's smallest microbatch with media, if a rank will need them. All ranks must call it."""
    by_rank = window.gather([(media_in(one), one["input_ids"].numel(), _can_join(one)) for one in microbatches])
    if all(len({media for media, _, _ in together}) == 1 for together in zip(*by_rank, strict=False)):
        return None
    everyone = [(*entry, rank, index) for rank, entries in enumerate(by_rank) for index, entry in enumerate(entries)]
    kinds = sorted({tuple(sorted(media)) for media, *_ in everyone})
    if len(kinds) > 2 or kinds[0] or not all(can_join for _, _, can_join, *_ in everyone):
        raise ValueError(
            f"The ranks' microbatches have the inputs {' and '.join(str(list(kind)) for kind in kinds)} beside their "
            f"tokens, so they would run different layers, which this engine does not allow. {_ADVICE}"
        )
    _, lender, index = min((size, rank, index) for media, size, _, rank, index in everyone if media)
    return window.gather(dict(microbatches[index]) if window.rank == lender else None)[lender]


def with_borrowed_rows(own: Mapping[str, Any], borrowed: Mapping[str, Any]) -> dict[str, Any]:
    """One batch of our rows and then the borrowed ones, padded on the right. All its media are the borrowed rows'."""
    parts = (own, borrowed)
    width = max(part["input_ids"].shape[1] for part in parts)

    def entry(part: Mapping[str, Any], name: str) -> Tensor:
        ids = part["input_ids"]
        defaults = {"attention_mask": torch.ones_like(ids), "position_ids": torch.ones_like(ids).cumsum(1) - 1}
        values = part.get(name, defaults.get(name, torch.zeros_like(ids, dtype=torch.bool)))
        return F.pad(values.expand_as(ids), (0, width - ids.shape[1]))

    names = {*own, *borrowed, "attention_mask"} - media_in(borrowed)
    return {**borrowed, **{name: torch.cat([entry(part, name) for part in parts]) for name in names}}


def _can_join(inputs: Mapping[str, Any]) -> bool:
    """False for a whole attention mask, and for cross-attention, where each row must bring its own images."""
    media = media_in(inputs)
    return all(value.ndim <= 2 for name, value in inputs.items() if name not in media)
