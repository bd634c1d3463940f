"""torch's Muon on sharded matrices.

Left to DTensor, its iteration would add up the ranks' partial products in bfloat16. That takes collectives in each
round, and makes the update depend on the layout by several percent. So each matrix is gathered once, in its turn.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_loss.loops.compat.internals import expect
from lit_loss.loops.joint import separate
from lit_loss.patches import Patches
from lit_loss.strategies.fsdp.checkpoints import shard_like

_ORTHOGONALIZE = "_zeropower_via_newtonschulz"


def orthogonalize_whole(optimizer: Optimizer, patches: Patches) -> None:
    """Until the patches are closed."""
    if any(isinstance(each, torch.optim.Muon) for each in separate(optimizer)):
        source = import_module("torch.optim._muon")
        expect(source, [f"{_ORTHOGONALIZE}(grad, ns_coefficients, ns_steps, eps)"])
        patches.wrap(source, _ORTHOGONALIZE, _on_whole)


def _on_whole(original: Callable[..., Tensor], update: Tensor, *args: Any) -> Tensor:
    if not isinstance(update, DTensor):
        return original(update, *args)
    rounded: Any = update.bfloat16()  # as the iteration does first, which halves what is sent
    return shard_like(original(rounded.full_tensor(), *args), update)
