"""The mixin for masked diffusion, its options, and what it plans on the host."""

from lit_loss.mixins.diffusion.mixin import MaskedDiffusionMixin

__all__ = ["MaskedDiffusionMixin"]
