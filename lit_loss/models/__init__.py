"""Ready LightningModules."""

from lit_loss.models.causal_lm import CausalLM
from lit_loss.models.diffusion_lm import DiffusionLM
from lit_loss.models.pretrained_causal import PretrainedCausalLM
from lit_loss.models.pretrained_masked import PretrainedDiffusionLM, PretrainedMaskedLM

__all__ = ["CausalLM", "DiffusionLM", "PretrainedCausalLM", "PretrainedDiffusionLM", "PretrainedMaskedLM"]
