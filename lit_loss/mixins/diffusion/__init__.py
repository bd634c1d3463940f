"""The mixin for masked diffusion, its options, and the noise that it draws on the host."""

from lit_loss.mixins.diffusion.mixin import MaskedDiffusionMixin

__all__ = ["MaskedDiffusionMixin"]
