"""The ``generate`` method of masked diffusion."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lit_loss.functional.diffusion.unmasking import SamplerName, Unmasker
from lit_loss.functional.sampling import TokenSampler
from lit_loss.mixins.diffusion.generation import Denoising
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.network.inference import evaluating
from lit_loss.window.objective import runs_network


class GeneratingMixin(DiffusionOptions):
    """Holds the ``generate`` method of ``MaskedDiffusionMixin``."""

    @runs_network
    def generate(
        self,
        input_ids: Tensor,
        *,
        max_new_tokens: int | None = None,
        attention_mask: Tensor | None = None,
        sampler: SamplerName = "ancestral",
        steps: int | None = None,
        threshold: float | None = None,
        block_size: int | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int | None = None,
        sample_id: Tensor | None = None,
        on_step: Callable[[Tensor], Any] | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Fill in each mask id and ``max_new_tokens`` further positions, and return the whole rows.

        Args:
            input_ids: ``[rows, length]`` prompts. Mask ids in them are filled in.
            max_new_tokens: How many positions to add. By default ``canvas_length``, or none.
            attention_mask: ``[rows, length]``, with 0 at padding.
            sampler: ``"ancestral"`` samples the model's own distribution. ``"confidence"`` reveals the likeliest draws
                first. ``"threshold"`` reveals all draws that are likely enough at once. ``"planner"`` lets the module's
                ``planner_logits`` choose.
            steps: The most forward passes for a block. By default, one for each token.
            threshold: The probability at which ``"threshold"`` reveals a draw. By default 0.9.
            block_size: Finish this many positions before the next. By default the module's, or all at once.
            temperature: The logits are divided by it. At 0 the likeliest token is taken.
            top_p: Sample from the smallest set of likeliest tokens that holds this much probability.
            seed: The same seed gives the same text. By default, the module's.
            sample_id: ``[rows]`` integers that seed each row's random draws, together with ``seed``. By default, the
                row's index.
            on_step: Called with the ids after each forward pass.
            **inputs: Further inputs of the network, which are added to the batch.
        """
        self._check_options()
        if max_new_tokens is None and self.canvas_length is None and not (input_ids.long() == self.mask_token_id).any():
            raise ValueError("There is nothing to generate. Set max_new_tokens, or put the mask id in input_ids.")
        new_tokens = (self.canvas_length or 0) if max_new_tokens is None else max_new_tokens
        seed = self.seed if seed is None else seed
        prompts = self._prompts_to_fill(input_ids, attention_mask, new_tokens, seed, sample_id)
        unmasker = Unmasker(sampler, self._training_estimator().schedule, steps, threshold)
        ids, draw = prompts.ids, TokenSampler(temperature, top_p)
        with evaluating(self):
            denoising = Denoising(self, prompts, inputs, block_size, self.device, may_fuse=sampler == "planner")
            for ids, *_ in denoising.passes(unmasker, draw):
                if on_step is not None:
                    on_step(prompts.as_given(ids))
        return prompts.as_given(ids)
