"""The load-balancing loss of a mixture of experts (Fedus et al. 2022, Switch Transformer), as transformers has it.

With E experts, ``f`` the share of tokens that is routed to each and ``P`` its mean probability, both over all layers,
the loss is E · Σ f · P. ``f`` has no gradient. Once it is known for a whole window, the loss is a mean over tokens.
"""

import torch
from torch import Tensor

from lit_loss.functional.floats import at_least_float32


def expert_loads(router_logits: Tensor, kept: Tensor, top_k: int) -> Tensor:
    """``[E]``: how often the kept tokens choose each expert, by ``[layers, rows, length, E]`` logits."""
    chosen = router_logits.topk(top_k).indices
    loads = torch.zeros(router_logits.shape[-1], dtype=torch.int64, device=kept.device)
    return loads.index_add(0, chosen.flatten(), kept[..., None].expand_as(chosen).flatten().long())


def router_loss_total(router_logits: Tensor, kept: Tensor, loads: Tensor, top_k: int) -> Tensor:
    """The loss summed over these tokens, given the window's ``loads``."""
    probabilities = torch.where(kept[..., None], at_least_float32(router_logits).softmax(-1), 0).mean(0).sum((0, 1))
    shares = top_k * loads.to(probabilities.dtype) / loads.sum().clamp(min=1)
    return len(loads) * (shares * probabilities).sum()
