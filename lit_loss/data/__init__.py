"""Text as batches of tokens."""

from lit_loss.data.collate import collate_packed, collate_padded
from lit_loss.data.samplers import PackedBatchSampler
from lit_loss.data.text import TextDataModule

__all__ = ["PackedBatchSampler", "TextDataModule", "collate_packed", "collate_padded"]
