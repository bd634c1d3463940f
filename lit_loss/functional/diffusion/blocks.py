"""Block diffusion: each block is denoised given the clean blocks before it (Arriola et al. 2025, BD3-LM).

One pass over a row's noised copy followed by its clean copy scores all of its blocks.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.attention.visibility import PADDING, Visibility, is_worth_taking_apart
from lit_loss.functional.diffusion.units import kept_of
from lit_loss.functional.documents import document_offsets, visible_tokens
from lit_loss.functional.targets import Targets, per_token_entries


def doubled_batch(
    batch: Mapping[str, Any], targets: Targets, block_size: int, *, takes_visibility: bool = False
) -> dict[str, Any]:
    """The batch with each row twice over, the same positions in both halves, and the mask between them.

    For a network that takes one, the mask of long rows is a ``Visibility`` instead of a tensor over all pairs.
    """
    kept = kept_of(targets)
    offsets = document_offsets(kept, targets.documents)
    entries = {"position_ids": offsets} | per_token_entries(batch)
    doubled = {key: values.repeat(1, 2) for key, values in entries.items()}
    is_compact = takes_visibility and is_worth_taking_apart(doubled["input_ids"])
    mask_of = block_diffusion_visibility if is_compact else block_diffusion_mask
    return {**batch, **doubled, "attention_mask": mask_of(offsets // block_size, kept, targets.documents)}


def block_diffusion_visibility(blocks: Tensor, kept: Tensor, documents: Tensor | None) -> Visibility:
    """What :func:`block_diffusion_mask` says of the kept tokens."""
    documents = (torch.zeros_like(blocks) if documents is None else documents).masked_fill(~kept, PADDING)
    return Visibility(documents.repeat(1, 2), blocks=torch.cat([2 * blocks, 2 * blocks + 1], 1))


def block_diffusion_mask(blocks: Tensor, kept: Tensor, documents: Tensor | None) -> Tensor:
    """``[rows, 1, 2 · length, 2 · length]`` over [noised; clean], True where a query may attend to a key.

    A noised token sees its own noised block and the clean blocks before it. A clean token sees the clean blocks up to
    its own. Here are two blocks, of two tokens and of one:

    >>> block_diffusion_mask(torch.tensor([[0, 0, 1]]), torch.ones(1, 3, dtype=torch.bool), None)[0, 0].int()
    tensor([[1, 1, 0, 0, 0, 0],
            [1, 1, 0, 0, 0, 0],
            [0, 0, 1, 1, 1, 0],
            [0, 0, 0, 1, 1, 0],
            [0, 0, 0, 1, 1, 0],
            [0, 0, 0, 1, 1, 1]], dtype=torch.int32)
    """
    of_query, of_key = blocks[:, :, None], blocks[:, None, :]
    own, earlier = of_key == of_query, of_key < of_query
    allowed = torch.cat([torch.cat([own, earlier], 2), torch.cat([torch.zeros_like(own), own | earlier], 2)], 1)
    return visible_tokens(kept.repeat(1, 2), None if documents is None else documents.repeat(1, 2), allowed)


def logit_columns(targets: Targets, block_size: int | None, shift_logits: bool) -> Tensor:
    """``[rows, length]``: the position of the network's output that predicts each token."""
    length = targets.ids.shape[1]
    columns = torch.arange(length, device=targets.ids.device).expand_as(targets.ids) - int(shift_logits)
    if block_size is None or not shift_logits:
        return columns
    # A block's first token follows the clean copy of the block before it, which is what sampling has.
    return columns + length * (document_offsets(kept_of(targets), targets.documents) % block_size == 0)
