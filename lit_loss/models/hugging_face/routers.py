"""Finding the routers of a Hugging Face mixture of experts, and the weight that its own loss gives them."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_loss.models.hugging_face.inputs import unwrapped


@dataclass(frozen=True)
class Routers:
    top_k: int  # the experts that each token goes to
    weight: float  # of the load-balancing loss in the model's own loss

    def logits_in(self, output: Any, input_ids: Tensor) -> Tensor:
        """``[layers, rows, length, experts]``, from the output of a pass with ``output_router_logits``."""
        layers = getattr(output, "router_logits", None)
        if not layers or not all(isinstance(layer, Tensor) and layer.shape == layers[0].shape for layer in layers):
            raise ValueError("The model does not report its routers' logits as usual. Set router_loss_weight to 0.")
        return torch.stack([layer.view(*input_ids.shape, -1) for layer in layers])


def routers_of(net: Any) -> Routers | None:
    """None if the model has no routers that it can be asked about."""
    model, text = unwrapped(net), net.config.get_text_config()

    def setting(*names: str) -> Any:
        return next((getattr(owner, name) for owner in (model, text) for name in names if hasattr(owner, name)), None)

    if not hasattr(text, "output_router_logits") or not (top_k := setting("num_experts_per_tok")):
        return None
    # Some configs, such as Llama 4's, have a weight for a loss that the model never computes.
    computes_loss = "aux_loss" in inspect.unwrap(type(model).forward).__code__.co_varnames
    return Routers(top_k, (setting("router_aux_loss_coef", "aux_loss_coef") or 0.0) if computes_loss else 0.0)
