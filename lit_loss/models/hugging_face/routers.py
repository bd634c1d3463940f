"""Finding the routers of a Hugging Face mixture of experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Routers:
    top_k: int  # the experts that each token goes to
    weight: float  # of the load-balancing loss in the model's own loss

    def logits_in(self, output: Any, input_ids: Tensor) -> Tensor:
        """``[layers, rows, length, experts]``, from the output of a pass with ``output_router_logits``."""
        return torch.stack([layer.view(*input_ids.shape, -1) for layer in output.router_logits])


def own_router_weight(config: Any) -> float:
    return getattr(config.get_text_config(), "router_aux_loss_coef", None) or 0.0


def routers_of(config: Any) -> Routers | None:
    """None if the model has no routers that report their logits."""
    text = config.get_text_config()
    if not hasattr(text, "output_router_logits") or not getattr(text, "num_experts_per_tok", None):
        return None
    return Routers(text.num_experts_per_tok, own_router_weight(config))
