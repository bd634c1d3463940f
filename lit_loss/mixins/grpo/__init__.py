"""The mixin for reinforcement learning of masked diffusion. Start reading at ``mixin``."""

from lit_loss.mixins.grpo.mixin import DiffusionGRPOMixin
from lit_loss.mixins.grpo.rewards import Rollouts, step_penalty

__all__ = ["DiffusionGRPOMixin", "Rollouts", "step_penalty"]
