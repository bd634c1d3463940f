"""Where a model's weights are."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor


def is_sharded(model: nn.Module) -> bool:
    """Whether ZeRO-3, FSDP or tensor parallelism has spread any of its weights over the ranks."""
    return any(hasattr(parameter, "ds_id") or isinstance(parameter, DTensor) for parameter in model.parameters())


def move_to(model: nn.Module, device: torch.device) -> None:
    """Bring along a frozen model that the Trainer does not know of. One that an engine has sharded is left alone."""
    if not is_sharded(model) and any(parameter.device != device for parameter in model.parameters()):
        with torch.inference_mode(False):  # or validation would leave it with weights that training cannot use
            model.to(device)
