"""A pretrained Hugging Face causal model that learns from preferences."""

from typing import Any

from lit_loss.mixins.preference import PreferenceMixin
from lit_loss.models.pretrained_causal import PretrainedCausalLM


class PretrainedPreferenceLM(PreferenceMixin, PretrainedCausalLM):
    """``PretrainedCausalLM`` with ``PreferenceMixin``: DPO, IPO or SimPO on padded or packed pairs.

    Args:
        model_name: The model's name or folder, which must also hold its tokenizer. It is the reference too.
        router_loss_weight: It must be 0: a mixture of experts gets no load-balancing loss here.
    """

    def __init__(self, model_name: str, *, router_loss_weight: float = 0.0, **kwargs: Any) -> None:
        model_name = str(model_name)
        super().__init__(model_name=model_name, router_loss_weight=router_loss_weight, **kwargs)
