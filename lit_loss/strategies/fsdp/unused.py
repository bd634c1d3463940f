"""Making FSDP2 reduce every trained parameter, also one that a rank's microbatch has not used.

FSDP2 packs the gradients that exist into one buffer. Ranks that used different parameters would add up gradients that
belong to different ones, or wait for each other for ever.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lit_loss.patches import require


def reduce_unused_parameters(root: Any) -> None:
    """torch has a switch for this from 2.13 on. For older versions, the missing gradients are filled in."""
    if hasattr(root, "set_reduce_scatter_unused_params"):
        root.set_reduce_scatter_unused_params(True)
        return
    for group in _parameter_groups(root):
        require(group, "fsdp_params")
        group.post_backward = partial(_with_zeros_for_unused, group, require(group, "post_backward"))


def _parameter_groups(root: nn.Module) -> list[Any]:
    groups: list[Any] = []
    for state in (require(unit, "_get_fsdp_state")() for unit in root.modules() if isinstance(unit, FSDPModule)):
        # A unit has at most one group in torch 2.11.
        groups += getattr(state, "_fsdp_param_groups", None) or [require(state, "_fsdp_param_group")]
    return list(dict.fromkeys(filter(None, groups)))  # modules that were sharded together share theirs


def _with_zeros_for_unused(group: Any, post_backward: Callable[..., None], *args: Any) -> None:
    for parameter in group.fsdp_params if require(group, "reduce_grads") else ():
        whole = getattr(parameter, "_unsharded_param", None)  # it exists once the unit has been gathered
        if whole is None or not whole.requires_grad:
            continue
        if whole.grad is None and require(parameter, "unsharded_accumulated_grad") is None:
            whole.grad = torch.zeros_like(whole)
    post_backward(*args)
