"""DeepSpeed's own Adam, for an optimizer that is offloaded to the host."""

from typing import Any

import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch.optim import Optimizer

_SHARED_SETTINGS = ("lr", "betas", "eps", "weight_decay")


def for_offload(optimizer: Optimizer, strategy: Any) -> Optimizer:
    """``DeepSpeedCPUAdam`` in place of a new Adam or AdamW that the strategy offloads. Any other is returned as is."""
    zero = (getattr(strategy, "config", None) or {}).get("zero_optimization", {})
    is_offloaded = (zero.get("offload_optimizer") or {}).get("device", "none") != "none" or zero.get("cpu_offload")
    if not (is_offloaded and zero.get("stage")) or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return optimizer
    groups = optimizer.param_groups
    if any(group["amsgrad"] or group["maximize"] for group in groups):  # which it would ignore
        return optimizer
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    is_decoupled = type(optimizer) is torch.optim.AdamW or optimizer.defaults.get("decoupled_weight_decay", False)
    settings = {name: optimizer.defaults[name] for name in _SHARED_SETTINGS}
    try:
        own = DeepSpeedCPUAdam([dict(group) for group in groups], adamw_mode=is_decoupled, **settings)
    except Exception as error:  # it is compiled at its first use, which can fail in many ways
        cause = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0][:200]
        rank_zero_warn(
            f"DeepSpeed's CPU Adam could not be built ({cause}), so torch's {type(optimizer).__name__} makes the same "
            "updates, more slowly. It needs ninja and a C++ compiler: see `ds_report`."
        )
        return optimizer
    own.register_load_state_dict_post_hook(_convert_torchs_state)
    return own


def _convert_torchs_state(optimizer: Optimizer) -> None:
    """For a checkpoint that was saved with torch's Adam."""
    for group in optimizer.param_groups:
        group.setdefault("bias_correction", True)
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = int(state["step"])
