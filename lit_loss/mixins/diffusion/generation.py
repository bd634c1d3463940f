"""Showing the network its half-finished rows as training did."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.diffusion.noise import highest_rate
from lit_loss.functional.diffusion.progress import Progress
from lit_loss.functional.options import check_whole_number
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.mixins.diffusion.prediction import Prediction
from lit_loss.network.cache import CACHE_KEY, CachedRows
from lit_loss.network.few_tokens import with_weights_first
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
        self._module, self._prompts, self.skips_finished = module, prompts, skips_finished
        self._network, self._device, self._may_fuse = Network(module), device, may_fuse
        self.is_block_causal = module.block_size is not None
        self.masked = (prompts.ids == module.mask_token_id) & prompts.kept
        self.blocks = _blocks(prompts, self.masked, module.block_size, block_size)
        self._batch_of = prompts.batcher(self._network, inputs, device, sees_padding=True, may_fuse=may_fuse)
        if module.shift_logits and self.masked[:, :1].any():
            raise ValueError(
                "With shift_logits nothing predicts a row's first token. Start the prompt with a start token."
            )

    def start(self) -> Progress:
        prompts = self._prompts
        return Progress(prompts.ids, self.masked, self.masked, self.blocks, prompts.keys, self.is_block_causal)

    def predict(self, ids: Tensor, rates: Tensor, wanted: Tensor, cached: CachedRows | None = None) -> Prediction:
        """One forward pass, as far as the wanted positions need. Each tensor is ``[rows, length]``.

        With ``cached``, a row's wanted positions lie in one block, and the blocks before it must never change again.
        """
        module, rows = self._module, torch.arange(len(ids), device="cpu")
        if self.skips_finished:
            rows = rows[wanted.any(1)] if wanted.any() else rows[:1]
        columns = self._columns_to_read(rows, wanted[rows], cached)

        def seen(values: Tensor) -> Tensor:
            return values[rows[:, None], columns]

        shown = ids.new_zeros(len(ids), columns.shape[1]).index_put((rows,), seen(ids))
        batch = self._batch_of(shown, rows if self.skips_finished else None)
        dtype = module._rate_dtype()
        batch["mask_rate"] = self._sent(seen(rates).to(dtype).clamp(max=highest_rate(dtype)))
        if self.is_block_causal:
            positions, length = self._sent(columns), int(columns.max()) + 1
            batch |= {"attention_mask": self._visible(rows, positions, length), "position_ids": positions}
            if cached is not None:
                batch[CACHE_KEY] = cached.cache_for(positions, length)
        with ExitStack() as stack:
            if cached is not None:
                # Each compiled layer would need a graph of its own, and so use up torch's limit on recompiling.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(with_weights_first(module, columns.numel(), self._device))
            outputs = self._network.run(batch, None, may_fuse=self._may_fuse)
        outputs.check_shape(columns.shape)
        return Prediction(module, batch, outputs, rows, columns[:, 0], ids.shape)

    def _columns_to_read(self, rows: Tensor, wanted: Tensor, cached: CachedRows | None) -> Tensor:
        """``[rows, width]``. No block of a block model sees a later one, so those are left off."""
        columns, blocks = self._prompts.columns[rows], self.blocks[rows]
        if not self.is_block_causal:
            return columns
        current = blocks.masked_fill(~wanted, 0).amax(1, keepdim=True)
        ends = (blocks <= current).sum(1)
        if cached is None:
            return columns[:, : int(ends.max())]
        # With shifted logits, a block's first token is predicted at the last column of the block before it.
        first_read = columns.masked_fill(~wanted, columns.shape[1]).amin(1) - int(self._module.shift_logits)
        return cached.plan(rows, first_read, (blocks < current).sum(1), ends)

    def _visible(self, rows: Tensor, positions: Tensor, length: int) -> Tensor:
        """``[rows, 1, width, length]``: what training shows a noised block, when every block before it is clean.

        Padding sees itself, or its softmax would be NaN.
        """
        blocks, kept = (self._sent(values[rows, :length]) for values in (self.blocks, self._prompts.kept))
        visible = kept[:, None] & (blocks[:, None] <= blocks.gather(1, positions)[..., None])
        return (visible | (positions[..., None] == torch.arange(length, device=self._device)))[:, None]

    def _sent(self, values: Tensor) -> Tensor:
        return values.to(self._device, non_blocking=True)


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
