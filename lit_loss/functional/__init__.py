"""The maths: pure functions on tensors, which know neither Lightning nor any engine."""

from lit_loss.functional.cross_entropy import token_cross_entropy

__all__ = ["token_cross_entropy"]
