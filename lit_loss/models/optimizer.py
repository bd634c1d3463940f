"""The optimizer of the shipped models."""

import math
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler


def adamw_with_cosine(
    module: LightningModule, learning_rate: float, weight_decay: float, warmup_steps: int
) -> OptimizerLRScheduler:
    """AdamW that decays matrices only. Its rate warms up, then falls to a tenth by the run's last update."""
    # By module rather than by shape, because ZeRO-3 may have emptied the parameters already.
    matrices = {id(m.weight) for m in module.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding)}
    trained = [p for p in module.parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if id(p) in matrices]},
        {"params": [p for p in trained if id(p) not in matrices], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]  # DeepSpeed drops empty ones behind the scheduler's back
    optimizer = torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.95), weight_decay=weight_decay)
    schedule = partial(_warmup_then_cosine, warmup_steps, module.trainer.estimated_stepping_batches)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _warmup_then_cosine(warmup_steps: int, total_steps: float, step: int) -> float:
    warmup = min((step + 1) / max(warmup_steps, 1), 1.0)
    progress = min(step / total_steps, 1.0) if total_steps > 0 else 0.0  # -1 for a loader of unknown length
    return warmup * (0.55 + 0.45 * math.cos(math.pi * progress))
