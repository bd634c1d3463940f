"""Showing the network its half-finished rows as training did, and drawing tokens from what it predicts."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.cross_entropy import real_columns
from lit_loss.functional.diffusion.blocks import block_causal_mask
from lit_loss.functional.diffusion.unmasking import Unmasker
from lit_loss.functional.sampling import TokenSampler
from lit_loss.mixins.diffusion.options import check_whole_number
from lit_loss.mixins.inference import Prompts
from lit_loss.parallel.vocabulary import all_columns


def fill_masks(
    module: Any,
    prompts: Prompts,
    inputs: Mapping[str, Any],
    unmasker: Unmasker,
    draw: TokenSampler,
    block_size: int | None,
) -> Iterator[Tensor]:
    """The ids after each forward pass of a module that has the diffusion mixin."""
    mask_id, device, is_block_causal = module.mask_token_id, module.device, module.block_size is not None
    masked = (prompts.ids == mask_id) & prompts.kept
    blocks = _blocks(prompts, masked, module.block_size, block_size)
    batch_of = prompts.batcher(module, inputs, sees_padding=True)
    if module.shift_logits and masked[:, :1].any():
        raise ValueError("With shift_logits nothing predicts a row's first token. Start the prompt with a start token.")

    def propose(ids: Tensor, rates: Tensor, wanted: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = wanted.nonzero(as_tuple=True)
        length, for_blocks = ids.shape[1], {}
        if is_block_causal:  # no block sees a later one, so those are left off
            unfinished = blocks == blocks.masked_fill(~wanted, -1).amax(1, keepdim=True)
            length = int(unfinished.any(0).nonzero().max()) + 1
            visible = block_causal_mask(blocks[:, :length].to(device), prompts.kept[:, :length].to(device))
            for_blocks = {"attention_mask": visible, "position_ids": prompts.columns[:, :length].to(device)}
        batch = batch_of(ids[:, :length]) | for_blocks
        logits = module.denoise(batch["input_ids"], rates[:, :length].to(module._rate_dtype()).to(device), batch)
        logits = all_columns(logits)[rows.to(device), columns.to(device) - int(module.shift_logits)]
        tokens, probabilities = draw(real_columns(logits, module.vocab_size, without=mask_id), uniforms)
        return tokens + (tokens >= mask_id), probabilities

    return unmasker.run(propose, prompts.ids, masked, blocks, prompts.keys, is_block_causal=is_block_causal)


def _blocks(prompts: Prompts, masked: Tensor, trained_size: int | None, size: int | None) -> Tensor:
    """A block model's blocks start at the row's first token, as in training. Others count masked positions alone."""
    if trained_size is not None:
        if size not in (None, trained_size):
            raise ValueError(f"The module has block_size={trained_size}, so it cannot generate in blocks of {size}.")
        return prompts.columns // trained_size
    if size is None:
        return torch.zeros_like(prompts.ids)
    check_whole_number("block_size", size, 1)
    return (masked.cumsum(1) - 1).clamp(min=0) // size
