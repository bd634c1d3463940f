"""Text as batches of tokens."""

from lit_loss.data.text import TextDataModule

__all__ = ["TextDataModule"]
