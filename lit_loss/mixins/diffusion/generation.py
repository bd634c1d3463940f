"""Showing the network its half-finished rows as training did, and drawing tokens from what it predicts."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.diffusion.blocks import block_causal_mask
from lit_loss.functional.diffusion.unmasking import Pass, Proposal, Unmasker
from lit_loss.functional.options import check_whole_number
from lit_loss.functional.sampling import TokenSampler
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.mixins.diffusion.prediction import Prediction, check_planner
from lit_loss.network.inference import Prompts
from lit_loss.network.view import Network


class Denoising:
    """A module's network on these prompts. The rows stay on the host, so a prediction reads nothing from the device.

    With ``skips_finished``, a pass leaves out the rows that are complete, and each input must be a tensor of rows.
    Without ``may_fuse``, a pass goes through ``denoise`` even where the module has ``hidden_states``.
    """

    def __init__(
        self,
        module: DiffusionOptions,
        prompts: Prompts,
        inputs: Mapping[str, Any],
        block_size: int | None,
        device: torch.device,
        *,
        skips_finished: bool = False,
        may_fuse: bool = True,
    ) -> None:
        self._module, self._prompts, self._skips_finished = module, prompts, skips_finished
        self._network, self._device, self._may_fuse = Network(module), device, may_fuse
        self.is_block_causal = module.block_size is not None
        self.masked = (prompts.ids == module.mask_token_id) & prompts.kept
        self.blocks = _blocks(prompts, self.masked, module.block_size, block_size)
        self._batch_of = prompts.batcher(self._network, inputs, device, sees_padding=True, may_fuse=may_fuse)
        if module.shift_logits and self.masked[:, :1].any():
            raise ValueError(
                "With shift_logits nothing predicts a row's first token. Start the prompt with a start token."
            )

    def passes(self, unmasker: Unmasker, draw: TokenSampler) -> Iterator[Pass]:
        if unmasker.sampler == "planner":
            check_planner(self._module)
        propose, ids, keys = partial(self._propose, unmasker, draw), self._prompts.ids, self._prompts.keys
        return unmasker.run(propose, ids, self.masked, self.blocks, keys, is_block_causal=self.is_block_causal)

    def idle(self, unmasker: Unmasker, draw: TokenSampler) -> None:
        """A pass whose result is dropped. The other ranks are not finished, and all must gather weights together."""
        ids, nothing_wanted = self._prompts.ids, torch.zeros_like(self.masked)
        self._propose(unmasker, draw, ids, torch.ones_like(ids), nothing_wanted, ids.new_zeros(0).double())

    def predict(self, ids: Tensor, rates: Tensor, wanted: Tensor) -> Prediction:
        """One forward pass, as far as the wanted positions need. Each argument is ``[rows, length]``."""
        module, prompts, length = self._module, self._prompts, ids.shape[1]
        rows = torch.arange(len(ids), device="cpu")
        if self._skips_finished:
            rows = rows[wanted.any(1)] if wanted.any() else rows[:1]

        def seen(values: Tensor) -> Tensor:
            return values[rows, :length].to(self._device, non_blocking=True)

        for_blocks = {}
        if self.is_block_causal:  # no block sees a later one, so those are left off
            length = int((self.blocks[0] <= self.blocks.masked_fill(~wanted, 0).max()).sum())
            visible = block_causal_mask(seen(self.blocks), seen(prompts.kept))
            for_blocks = {"attention_mask": visible, "position_ids": seen(prompts.columns)}
        batch = self._batch_of(ids[:, :length], rows if self._skips_finished else None) | for_blocks
        batch["mask_rate"] = seen(rates.to(module._rate_dtype()))
        outputs = self._network.run(batch, None, may_fuse=self._may_fuse)
        outputs.check_shape((len(rows), length))
        return Prediction(module, batch, outputs, rows, ids.shape)

    def _propose(
        self, unmasker: Unmasker, draw: TokenSampler, ids: Tensor, rates: Tensor, wanted: Tensor, uniforms: Tensor
    ) -> Proposal:
        prediction = self.predict(ids, rates, wanted)
        planned = prediction.planner_logits() if unmasker.sampler == "planner" else None
        tokens, probabilities, log_probs = draw.draw(prediction.logits(wanted), uniforms)
        tokens = tokens + (tokens >= self._module.mask_token_id)
        return Proposal(tokens, probabilities, log_probs, None if planned is None else planned.cpu())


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
