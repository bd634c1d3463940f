"""The names that the GRPO configs of version 0.1.0 import."""

from lit_loss.data.sums import Sums, adds_up

__all__ = ["Sums", "adds_up"]
