"""One forward pass of a denoiser under noise: what it is shown, and how it is called."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.diffusion.blocks import doubled_batch
from lit_loss.functional.diffusion.noise import CLEAN_RATE, UNCHANGED, Noise, highest_rate
from lit_loss.functional.diffusion.units import diffusion_targets
from lit_loss.functional.targets import Targets
from lit_loss.mixins.diffusion.probe.mixin import ProbingMixin
from lit_loss.network.outputs import Outputs
from lit_loss.network.view import LogitsOf, Network
from lit_loss.parallel.sequence import SLICE_KEY
from lit_loss.window.objective import step_of
from lit_loss.window.step import Step


class NoisedPasses(ProbingMixin):
    """A base of ``MaskedDiffusionMixin``."""

    def denoise(self, noised_ids: Tensor, mask_rate: Tensor, batch: Mapping[str, Any]) -> Tensor:
        """Run the model, and return ``[rows, length, columns]`` logits.

        By default this is :meth:`token_logits` on the noised ids, with ``mask_rate`` if ``forward`` names it.

        Args:
            noised_ids: ``[rows, length]`` ids, some of them masked. With ``block_size``, each noised row is followed by
                its clean copy.
            mask_rate: ``[rows, length]`` masking rates in (0, 1), the same throughout a document or block.
            batch: The clean batch, in the shape of ``noised_ids``. Its ``input_ids`` hold the answers.
        """
        methods = Network(self).methods
        rate = {"mask_rate": mask_rate} if "mask_rate" in methods.forward_call.names or not methods.has_forward else {}
        return self.token_logits({**batch, "input_ids": noised_ids, **rate})

    def _noised_outputs(
        self, batch: Mapping[str, Any], targets: Targets, noise: Noise, step: Step | None
    ) -> tuple[Outputs, Noise]:
        """Run the network under noise from the host. Also returns, on the device, the part that is scored here."""
        device, dtype = targets.ids.device, self._rate_dtype()
        on_device = noise.to(device, dtype)
        noised, denoise = self._noised(batch, targets, on_device.masked, on_device.rates, on_device.replacements)
        outputs = Network(self).run(noised, step, denoise)
        # The clean half needs no logits, unless they predict each block's first token.
        shapes = [noised["input_ids"].shape] + [targets.ids.shape] * (not self.shift_logits and outputs.part is None)
        if outputs.shape not in shapes:
            raise ValueError(
                f"`{'denoise' if outputs.head is None else 'hidden_states'}` got ids of shape {tuple(shapes[0])} and "
                f"must return one row of {'logits' if outputs.head is None else 'features'} for each, but gave "
                f"{tuple(outputs.values.shape)}."
            )
        part = outputs.part
        return outputs, on_device if part is None else noise.within(part.start, part.width).to(device, dtype)

    def _noised(
        self,
        batch: Mapping[str, Any],
        targets: Targets,
        masked: Tensor,
        rates: Tensor,
        replacements: Tensor | None = None,
    ) -> tuple[dict[str, Any], LogitsOf]:
        """The batch as the network sees it, and a call of :meth:`denoise` on that batch or a slice of it."""
        clean = batch["input_ids"].long()
        noised = clean.masked_fill(masked, self.mask_token_id)
        if replacements is not None:
            noised = torch.where(replacements == UNCHANGED, noised, replacements)
        if self.block_size is not None:
            batch = doubled_batch(batch, targets, self.block_size, takes_visibility=Network(self).takes_visibility())
            noised, rates = torch.cat([noised, clean], 1), torch.cat([rates, torch.full_like(rates, CLEAN_RATE)], 1)

        def denoise(seen: Mapping[str, Any]) -> Tensor:
            rest = {key: values for key, values in seen.items() if key != "mask_rate"}
            answers = seen[SLICE_KEY].take(batch["input_ids"]) if SLICE_KEY in seen else batch["input_ids"]
            return self.denoise(seen["input_ids"], seen["mask_rate"], rest | {"input_ids": answers})

        return {**batch, "input_ids": noised, "mask_rate": rates}, denoise

    def _unmasked(self, batch: Mapping[str, Any]) -> tuple[dict[str, Any], LogitsOf]:
        targets = diffusion_targets(batch, shift_logits=False)
        nothing, dtype = torch.zeros_like(targets.scored), self._rate_dtype()
        return self._noised(batch, targets, nothing, torch.full_like(nothing, highest_rate(dtype), dtype=dtype))

    def _network_logits(self, batch: Mapping[str, Any]) -> Tensor:
        if "mask_rate" not in batch:
            raise ValueError("A denoiser's batch needs `mask_rate`, of shape [rows, length], beside the noised ids.")
        return self.denoise(batch["input_ids"], batch["mask_rate"], {k: batch[k] for k in batch if k != "mask_rate"})

    def _clean_logits(self, batch: Mapping[str, Any]) -> Tensor:
        seen, denoise = self._unmasked(batch)
        return denoise(seen)

    def _clean_outputs(self, batch: Mapping[str, Any]) -> Outputs:
        seen, denoise = self._unmasked(batch)
        return Network(self).run(seen, step_of(self), denoise)
