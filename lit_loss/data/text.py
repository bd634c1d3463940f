"""The DataModule for text, prompts with completions, and chats."""

import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch.utils.data import DataLoader

from lit_loss.data.cache import TokenCache, default_cache_dir, tokenized
from lit_loss.data.collate import collate_packed, collate_padded
from lit_loss.data.files import python_manual
from lit_loss.data.rows import Overlong, Rows
from lit_loss.data.samplers import PackedWindowSampler, WindowSampler, shuffled_range
from lit_loss.data.sources import Files, Records
from lit_loss.data.summary import summary, warn_of_losses
from lit_loss.data.tokenizer import Tokenizer, tokenizer_of
from lit_loss.functional.options import check_choice, check_whole_number
from lit_loss.window.ranks import replicas_of

Paths = str | Path | list[str] | None

_HELD_OUT = ("val", "test")
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",)}
_STATE_VERSION = 1
_FRACTION_TOLERANCE = 0.011  # so that 0.33 is a third
_DERIVED: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # each Trainer's accumulation, where it is not the user's


class TextDataModule(LightningDataModule):
    """Rows of tokens from text files, JSON Lines files or datasets, padded or packed.

    A record is a text, a ``prompt`` with a ``completion``, chat ``messages``, or ``input_ids``. Each source is
    tokenized once, into a cache that the ranks share.

    Args:
        path: The training file, or several. By default, the language reference that ships with Python.
        val_path: The validation files. By default, a share of the training documents is held out.
        test_path: The test files. By default, another share is held out.
        dataset: In place of ``path``: a Hugging Face dataset, a torch dataset or a list.
        val_dataset: In place of ``val_path``.
        test_dataset: In place of ``test_path``.
        tokenizer_name: A Hugging Face tokenizer's name or folder. By default a token is a byte.
        add_end_token: Whether a text or completion is followed by the tokenizer's end token.
        val_fraction: The share held out for validation, where no validation data is given.
        test_fraction: The share held out for testing, where no test data is given.
        max_length: The most tokens of one document in a row.
        overlong: Whether a longer document is split into several rows, or truncated.
        batch_size: The most rows in one microbatch on one rank. With ``packing``, only for ``global_batch_size``.
            Sequence-parallel ranks pool theirs, so with 2 of them 0.5 is one row over both.
        packing: Join a microbatch's rows into one, with no padding.
        max_tokens: With ``packing``, the most tokens in one microbatch, before any slicing. By default ``max_length``.
        global_batch_size: The rows in one update, over all ranks. The Trainer's accumulation is derived from it.
        global_batch_tokens: Or, with ``packing``, the most tokens in one update: a multiple of ``max_tokens``.
        seed: Decides the order. By default, that of ``seed_everything``, or 0.
        cache_dir: Where tokens are kept. By default ``$LIT_LOSS_CACHE``, or ``~/.cache/lit_loss``.
        num_workers: The worker processes of each loader.
    """

    def __init__(
        self,
        path: Paths = None,
        *,
        val_path: Paths = None,
        test_path: Paths = None,
        dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        tokenizer_name: str | None = None,
        add_end_token: bool = True,
        val_fraction: float = 0.05,
        test_fraction: float = 0.05,
        max_length: int = 128,
        overlong: Overlong = "split",
        batch_size: int | float = 16,
        packing: bool = False,
        max_tokens: int | None = None,
        global_batch_size: int | None = None,
        global_batch_tokens: int | None = None,
        seed: int | None = None,
        cache_dir: str | Path | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        # As strings, since a checkpoint that holds a Path cannot be loaded with `weights_only`.
        path, val_path, test_path = (_as_strings(given) for given in (path, val_path, test_path))
        tokenizer_name, cache_dir = (None if given is None else str(given) for given in (tokenizer_name, cache_dir))
        self._datasets = {"train": dataset, "val": val_dataset, "test": test_dataset}
        if all(given is None for given in self._datasets.values()):  # or a checkpoint would claim the default text
            self.save_hyperparameters(ignore=["dataset", "val_dataset", "test_dataset"], logger=False)
        self.path, self.val_path, self.test_path = path, val_path, test_path
        self.tokenizer_name, self.add_end_token = tokenizer_name, add_end_token
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.max_length, self.overlong = max_length, overlong
        self.batch_size, self.packing, self.max_tokens = batch_size, packing, max_tokens
        self.global_batch_size, self.global_batch_tokens = global_batch_size, global_batch_tokens
        self.seed, self.cache_dir, self.num_workers = seed, cache_dir, num_workers
        self._rows: dict[str, Rows] = {}
        self._training_data: str | None = None
        self._check_options()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Has ``encode(text)``, ``decode(ids)``, ``start_id`` and ``end_id``."""
        return tokenizer_of(self.tokenizer_name)

    def setup(self, stage: str) -> None:
        # Not in `prepare_data`: here every rank meets a broken record itself, and none waits in a collective.
        self._check_options()
        self._rows_per_microbatch()
        self._rows |= self._read_splits(_SPLITS_OF_STAGE.get(stage, ()))
        if stage == "fit" and self.trainer is not None:
            self._plan_training(self.trainer)
        for split in _SPLITS_OF_STAGE.get(stage, ()) if stage != "fit" else ():
            if self._source(split) is None and not getattr(self, f"{split}_fraction"):
                raise ValueError(f"There is no {split} data, since {split}_fraction is 0. Give {split}_path.")

    def train_dataloader(self) -> DataLoader:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._loader("test")

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": _STATE_VERSION, "training_data": self._training_data}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("format_version", _STATE_VERSION)) > _STATE_VERSION:
            raise ValueError(
                f"The checkpoint's data state has format {version}, but this version reads up to format "
                f"{_STATE_VERSION}. Upgrade lit_loss."
            )
        is_resuming = self.trainer is not None and self.trainer.state.fn == "fit"
        if is_resuming and state_dict.get("training_data") not in (None, self._training_data):
            rank_zero_warn(
                "The training data is not what the checkpoint was trained on. The rest of the epoch may repeat or miss "
                "rows, and documents that are held out now may have been trained on."
            )

    def _read_splits(self, wanted: tuple[str, ...]) -> dict[str, Rows]:
        sources = {split: self._source(split) for split in _HELD_OUT}
        parts: dict[str, tuple[TokenCache, np.ndarray | None]] = {}
        if "train" in wanted or any(sources[split] is None for split in wanted):
            parts = self._split_training_data([split for split in _HELD_OUT if sources[split] is None])
        parts |= {s: (self._tokenized(source), None) for s in _HELD_OUT if s in wanted and (source := sources[s])}
        splits = {split: Rows(*parts[split], self.max_length, self.overlong) for split in wanted}
        for split, rows in splits.items():
            warn_of_losses(split, rows, self.max_length)
        return splits

    def _split_training_data(self, held_out: list[str]) -> dict[str, tuple[TokenCache, np.ndarray | None]]:
        training = self._source("train") or Records(python_manual(), "Python's language reference")
        cache = self._tokenized(training)
        documents, parts = cache.info["documents"], {}
        remaining = shuffled_range(documents, np.random.RandomState(0))  # the held-out text is the same in every run
        for split in held_out:
            share = getattr(self, f"{split}_fraction")
            parts[split], remaining = np.split(remaining, [max(round(share * documents), 1) if share else 0])
        if not len(remaining):
            raise ValueError(
                f"{training.name} has {documents} documents, too few to hold some out. "
                "Give val_path and test_path, or set val_fraction and test_fraction to 0."
            )
        self._training_data = f"{cache.folder.name} {len(remaining)} {self.max_length} {self.overlong}"
        return {split: (cache, chosen) for split, chosen in (parts | {"train": remaining}).items()}

    def _source(self, split: str) -> Files | Records | None:
        prefix = "" if split == "train" else f"{split}_"
        paths, dataset = getattr(self, f"{prefix}path"), self._datasets[split]
        if paths is not None and dataset is not None:
            raise ValueError(f"Give {prefix}path or {prefix}dataset, not both.")
        if paths is not None:
            return Files(_as_strings(paths))
        return None if dataset is None else Records(dataset, f"{prefix}dataset")

    def _tokenized(self, source: Files | Records) -> TokenCache:
        cache_dir = default_cache_dir() if self.cache_dir is None else Path(self.cache_dir).expanduser().absolute()
        return tokenized(source, self.tokenizer, cache_dir, add_end=self.add_end_token)

    def _plan_training(self, trainer: Any) -> None:
        ranks = trainer.world_size // replicas_of(trainer.strategy)
        sampler = self._sampler("train", rank=0, num_replicas=ranks)  # each rank's is as long
        if self.global_batch_size or self.global_batch_tokens:
            accumulation = sampler._accumulation(ranks)
            is_scheduled = any(hasattr(callback, "get_accumulate_grad_batches") for callback in trainer.callbacks)
            if is_scheduled or trainer.accumulate_grad_batches not in (1, accumulation, _DERIVED.get(trainer)):
                raise ValueError(
                    f"The data's global batch gives an accumulation of {accumulation} on {ranks} ranks, "
                    f"but the Trainer has {'a schedule for it' if is_scheduled else trainer.accumulate_grad_batches}. "
                    "Set it in one place only."
                )
            trainer.accumulate_grad_batches = _DERIVED[trainer] = accumulation
        if not len(self._rows["train"]):
            raise ValueError(f"No training document has a token to score within max_length={self.max_length}.")
        rank_zero_info(summary(self._rows["train"], sampler, trainer, ranks))

    def _sampler(self, split: str, **ranks: int) -> WindowSampler:
        rows, is_training = self._rows[split], split == "train"
        seed = int(os.getenv("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed
        options: dict[str, Any] = {"seed": seed, "shuffle": is_training, **ranks}
        if not self.packing or self.global_batch_size:
            per_update = self.global_batch_size if is_training else None
            return WindowSampler(
                len(rows), per_microbatch=self._rows_per_microbatch(), per_update=per_update, **options
            )
        room = self.max_tokens or self.max_length
        per_update = self.global_batch_tokens // room if self.global_batch_tokens and is_training else None
        return PackedWindowSampler(rows.lengths, room, per_update=per_update, **options)

    def _rows_per_microbatch(self) -> int:
        """Of all the ranks that share them."""
        slices = getattr(getattr(self.trainer, "strategy", None), "sequence_parallel_size", 1)
        if self.batch_size % 1 == 0 or abs(self.batch_size * slices - 1) <= _FRACTION_TOLERANCE:
            return round(self.batch_size * slices)
        valid = "1, 2, 3, ..." if slices == 1 else f"{1 / slices:.3g}, which is one row over all, or 1, 2, 3, ..."
        raise ValueError(
            f"batch_size={self.batch_size} does not fit sequence_parallel_size={slices}. The valid values are {valid} "
            "A batch_size of 1/n needs ExactModelParallelStrategy(sequence_parallel_size=n)."
        )

    def _loader(self, split: str) -> DataLoader:
        if split not in self._rows:
            self._rows |= self._read_splits((split,))
        collate = collate_packed if self.packing else collate_padded
        return DataLoader(
            self._rows[split], batch_sampler=self._sampler(split), collate_fn=collate, num_workers=self.num_workers
        )

    def _check_options(self) -> None:
        if not (isinstance(self.batch_size, int | float) and 0 < self.batch_size < math.inf):
            raise ValueError(
                "batch_size must be an integer of at least 1, or 1/n with n sequence-parallel ranks, "
                f"but is {self.batch_size!r}."
            )
        check_whole_number("max_length", self.max_length, 2)
        for name in ("max_tokens", "global_batch_size", "global_batch_tokens"):
            if getattr(self, name) is not None:
                check_whole_number(name, getattr(self, name), 1)
        if min(self.val_fraction, self.test_fraction) < 0 or self.val_fraction + self.test_fraction >= 1:
            raise ValueError(
                f"val_fraction={self.val_fraction} and test_fraction={self.test_fraction} must not be negative, "
                "and must leave something to train on."
            )
        check_choice("overlong", self.overlong, Overlong)
        if (self.max_tokens or self.global_batch_tokens) and (self.global_batch_size or not self.packing):
            raise ValueError(
                "max_tokens and global_batch_tokens need packing=True, and don't go with global_batch_size, "
                "which counts rows."
            )
        room = self.max_tokens or self.max_length
        if room < self.max_length:
            raise ValueError(f"A row of max_length={self.max_length} does not fit into max_tokens={room}.")
        if self.global_batch_tokens and self.global_batch_tokens % room:
            lower = max(self.global_batch_tokens // room, 1) * room
            raise ValueError(
                f"global_batch_tokens={self.global_batch_tokens} must be a multiple of a microbatch's {room} tokens, "
                f"such as {lower} or {lower + room}."
            )


def _as_strings(paths: Any) -> Any:
    if paths is None:
        return None
    return [str(path) for path in paths] if isinstance(paths, list | tuple) else str(paths)
