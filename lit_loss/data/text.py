"""The DataModule for plain text."""

import random
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lit_loss.data.documents import python_manual, read_documents
from lit_loss.data.tokenizer import ByteTokenizer, HuggingFaceTokenizer, Tokenizer
from lit_loss.functional.cross_entropy import IGNORE_INDEX


class TextDataModule(LightningDataModule):
    """Ragged rows of tokens, from a text file with one document per line.

    A document longer than ``max_length`` is split into several rows, and each of its tokens is scored once.

    Args:
        path: The training text. By default, the language reference that ships with Python.
        val_path: The validation text. By default, a share of the training documents is held out.
        test_path: The test text. By default, another share is held out.
        tokenizer_name: A Hugging Face tokenizer's name or folder. By default a token is a byte.
        val_fraction: The share held out for validation, where there is no ``val_path``.
        test_fraction: The share held out for testing, where there is no ``test_path``.
        batch_size: The rows in one microbatch on one rank.
        max_length: The most tokens in a row.
        num_workers: The worker processes of each loader.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        tokenizer_name: str | None = None,
        val_fraction: float = 0.05,
        test_fraction: float = 0.05,
        batch_size: int = 16,
        max_length: int = 128,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        if batch_size < 1 or max_length < 2:
            raise ValueError(
                f"batch_size must be at least 1 and max_length at least 2, not {batch_size} and {max_length}."
            )
        if min(val_fraction, test_fraction) < 0 or val_fraction + test_fraction >= 1:
            raise ValueError(
                f"val_fraction={val_fraction} and test_fraction={test_fraction} must not be negative, "
                "and must leave something to train on."
            )
        # As strings, since a checkpoint that holds a Path cannot be loaded with `weights_only`.
        path, val_path, test_path = (None if given is None else str(given) for given in (path, val_path, test_path))
        self.save_hyperparameters(logger=False)
        self.path, self.val_path, self.test_path = path, val_path, test_path
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.batch_size, self.max_length, self.num_workers = batch_size, max_length, num_workers
        self.tokenizer_name = tokenizer_name
        self._rows: dict[str, Any] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Has ``encode(text)``, ``decode(ids)``, and the ``start_id`` and ``end_id`` that surround a document."""
        return ByteTokenizer() if self.tokenizer_name is None else HuggingFaceTokenizer(self.tokenizer_name)

    def setup(self, stage: str) -> None:
        if self._rows:
            return
        documents = python_manual() if self.path is None else read_documents(self.path)
        available = len(documents)
        random.Random(0).shuffle(documents)  # a fixed seed: the held-out text must not change between runs
        splits = {}
        for split, path, share in (
            ("val", self.val_path, self.val_fraction),
            ("test", self.test_path, self.test_fraction),
        ):
            held_out = 0 if path is not None or share == 0 else max(round(share * available), 1)
            splits[split] = documents[:held_out] if path is None else read_documents(path)
            del documents[:held_out]
        if not documents:
            raise ValueError(
                f"{self.path} has {available} non-blank lines, too few to hold some out. "
                "Give val_path and test_path, or set val_fraction and test_fraction to 0."
            )
        self._rows = {split: self._to_rows(texts) for split, texts in (splits | {"train": documents}).items()}

    def train_dataloader(self) -> DataLoader:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._loader("test")

    def _to_rows(self, documents: list[str]) -> list[Tensor]:
        # Rows overlap by one token, because a row's first token is not scored.
        stride = self.max_length - 1
        tokenizer = self.tokenizer
        encoded = (
            torch.tensor([tokenizer.start_id, *tokenizer.encode(text), tokenizer.end_id], dtype=torch.int32)
            for text in documents
        )
        return [ids[start : start + self.max_length] for ids in encoded for start in range(0, len(ids) - 1, stride)]

    def _loader(self, split: str) -> DataLoader:
        return DataLoader(
            self._rows[split], self.batch_size, shuffle=split == "train", collate_fn=_pad, num_workers=self.num_workers
        )


def _pad(rows: list[Tensor]) -> dict[str, Tensor]:
    labels = pad_sequence(rows, batch_first=True, padding_value=IGNORE_INDEX).long()
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORE_INDEX).long(), "labels": labels}
    labels[:, 0] = IGNORE_INDEX  # so that diffusion scores the tokens that a causal model does
    return batch
