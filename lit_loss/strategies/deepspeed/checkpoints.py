"""Loading DeepSpeed's checkpoints."""

from collections.abc import Callable
from typing import Any

import torch

from lit_loss.patches import Patches


def pickled_classes() -> list[Any]:
    """The classes of DeepSpeed that its optimizers' states hold. All are plain records."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    return [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]


def load_without_optimizer(engine: Any, path: Any, load: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """ZeRO-3 stores the weights in its optimizer's shards, and ``load`` crashes on an engine that has no optimizer."""
    from deepspeed.runtime.zero import GatheredParameters
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    engine.optimizer.partition_all_parameters()  # a fit leaves small ones whole, and `load` expects all to be empty
    with Patches() as patches:
        patches.set(engine, "_load_zero_checkpoint", lambda *args, **kwargs: True)
        checkpoint = load()  # the buffers and Lightning's own state; it also checks the parameters' names
    weights = get_fp32_state_dict_from_zero_checkpoint(str(path), lazy_mode=True)  # one whole tensor at a time
    for name, parameter in engine.module.named_parameters():
        if name not in weights:
            continue
        saved = weights[name].contiguous()
        with torch.no_grad(), GatheredParameters(parameter, modifier_rank=0):
            if saved.shape != parameter.shape:
                raise ValueError(
                    f"{name} has shape {tuple(saved.shape)} in {path}, but {tuple(parameter.shape)} in the module."
                )
            parameter.copy_(saved)
    return checkpoint
