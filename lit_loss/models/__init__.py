"""Ready LightningModules."""

from lit_loss.models.causal_lm import CausalLM
from lit_loss.models.diffusion_lm import DiffusionLM
from lit_loss.models.pretrained_diffusion_lm import PretrainedDiffusionLM

__all__ = ["CausalLM", "DiffusionLM", "PretrainedDiffusionLM"]
