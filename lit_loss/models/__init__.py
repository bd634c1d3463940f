"""Ready LightningModules."""

from lit_loss.models.causal_lm import CausalLM

__all__ = ["CausalLM"]
