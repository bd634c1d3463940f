"""The options that say how a module's logits become losses."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from lit_loss.functional.linear import Kernel
from lit_loss.network.keywords import keyword_options


@keyword_options
class HeadOptions:
    """A base of the mixins over tokens. A module without it has the defaults.

    Args:
        label_smoothing: The share of the target's probability that is spread over the vocabulary.
        z_loss: The coefficient of each token's squared log-normalizer, which is the logsumexp of its logits.
        fused_head: Set it to False to compute the full logits, even if the module has ``hidden_states`` and
            ``output_head``.
        head_softcap: For a model that caps its logits, the c in c · tanh(x / c), where x is the head's output.
        head_kernel: A function to use in place of our fused cross-entropy. See ``kernel`` in ``linear_cross_entropy``.
    """

    label_smoothing: float = 0.0
    z_loss: float = 0.0
    fused_head: bool = True
    head_softcap: float | None = None
    head_kernel: Kernel | None = None

    def _unpredicted_id(self) -> int | None:
        """An id whose column is left out of the softmax, as diffusion's mask is."""
        return None

    def _further_inputs(self) -> Collection[str] | None:
        """The keys that a shipped ``forward`` takes through ``**kwargs``, or None for any."""
        return None

    def _known_tokenizer(self) -> Any:
        """The Hugging Face tokenizer that came with the model, or None."""
        return None

    def _checking_pass(self, batch: Mapping[str, Any]) -> AbstractContextManager[None]:
        """Around each forward pass that is scored, for what a model must check of itself."""
        return nullcontext()

    def _network_logits(self, batch: Mapping[str, Any]) -> Tensor:
        """The full logits, through whichever of the mixin's methods a user may have overridden."""
        raise NotImplementedError
