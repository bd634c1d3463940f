"""The ``generate`` method of masked diffusion."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lit_loss.functional.diffusion.own_sampler import Sampler
from lit_loss.functional.diffusion.unmasking import SamplerName
from lit_loss.functional.endings import Endings, Stop
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.mixins.diffusion.sampling import Sample, Sampling, can_draw
from lit_loss.network.continuation import between_passes, with_other_ranks
from lit_loss.network.inference import evaluating
from lit_loss.network.view import Network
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
        sampler: SamplerName | Sampler = "ancestral",
        steps: int | None = None,
        threshold: float | None = None,
        block_size: int | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        end_token_id: int | Sequence[int] | None = None,
        stop: Stop | None = None,
        cache: bool | None = None,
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
                first, ``"entropy"`` the positions of lowest entropy, and ``"margin"`` those whose likeliest token is
                furthest ahead. ``"threshold"`` reveals all draws that are likely enough at once. ``"planner"`` lets the
                module's ``planner_logits`` choose. A function of your own takes a ``SamplingStep``, and returns the
                next ids.
            steps: The most forward passes for a block. By default, one for each token. A sampler of your own gets
                exactly this many.
            threshold: The probability at which ``"threshold"`` reveals a draw. By default 0.9.
            block_size: Finish this many positions before the next. By default the module's, or all at once.
            temperature: The logits are divided by it. At 0 the likeliest token is taken.
            top_p: Sample from the smallest set of likeliest tokens that holds this much probability.
            top_k: Sample from this many likeliest tokens. It applies before ``top_p``.
            end_token_id: One id or several. A row ends at the first among its new tokens, once all before it are
                revealed, and is filled up with it. By default a causal model that was converted to blocks stops at its
                own end tokens, and another block model after a block that ends in the module's ``end_token_id``.
                ``[]`` never stops.
            stop: Called with a row's index and its new tokens up to the first that may still change, whenever it has
                more. True ends the row, which is filled up with the first end token.
            cache: Keep the keys and values of a block model's finished blocks. The tokens are the same without it, up
                to rounding. By default it is used where the network offers it, and True warns where it does not.
            seed: The same seed gives the same text. By default, the module's.
            sample_id: ``[rows]`` integers that seed each row's random draws, together with ``seed``. By default, the
                row's index.
            on_step: Called with the ids after each forward pass.
            **inputs: Further inputs of the network, which are added to the batch.
        """
        with with_other_ranks(self, self.device) as goes_on, evaluating(self):
            self._check_options()
            new_tokens = (self.canvas_length or 0) if max_new_tokens is None else max_new_tokens
            seed = self.seed if seed is None else seed
            prompts = self._prompts_to_fill(input_ids, attention_mask, new_tokens, seed, sample_id)
            if max_new_tokens is None and not new_tokens and not (input_ids.long() == self.mask_token_id).any():
                raise ValueError("There is nothing to generate. Set max_new_tokens, or put the mask id in input_ids.")
            newer, own_inputs = Network(self).options_and_inputs(
                top_k=top_k, end_token_id=end_token_id, stop=stop, cache=cache
            )
            if not new_tokens and (Endings(newer["end_token_id"]).end_ids or newer["stop"] is not None):
                warnings.warn("end_token_id and stop have no effect without max_new_tokens.", stacklevel=1)
            if newer["end_token_id"] is None:
                newer["end_token_id"] = [token for token in self._default_end_ids() if can_draw(self, token)]
                # Training fills a document's last block with this token. Inside a block, it may only end a chat's turn.
                newer["closing_id"] = None if self.block_size is None else self.end_token_id
            sampling = Sampling(
                sampler=between_passes(sampler),
                steps=steps,
                threshold=threshold,
                block_size=block_size,
                temperature=temperature,
                top_p=top_p,
                **newer | {"stop": between_passes(newer["stop"])},
            )
            sample = Sample(self, prompts, inputs | own_inputs, sampling, may_fuse=sampler == "planner")
            for _ in sample.passes(goes_on):
                if on_step is not None:
                    between_passes(on_step)(prompts.as_given(sample.text()))
        return prompts.as_given(sample.text())

    def _default_end_ids(self) -> Sequence[int]:
        """The tokens that end a row wherever they stand. By default none, since in a chat more text follows one."""
        return ()
