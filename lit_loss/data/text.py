"""The DataModule for text, prompts with completions, and chats."""

import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch.utils.data import DataLoader

from lit_loss.data.cache import default_cache_dir, remembered_date
from lit_loss.data.chats import ChatEncoder, ScoredTurns
from lit_loss.data.chats.choice import chosen_template, with_file_read
from lit_loss.data.chats.encoder import end_ids_of
from lit_loss.data.chats.sharing import needs_row_per_answer
from lit_loss.data.collate import collate_packed, collate_padded
from lit_loss.data.corpus import HELD_OUT, Corpus, RowSet
from lit_loss.data.documents import Encoder
from lit_loss.data.mix import DATA_KEYS, Ingredient, as_plain_values, as_strings, ingredients_of
from lit_loss.data.pairs import check_one_kind, collate_pairs
from lit_loss.data.preview import LEGEND, PROMPT_LEGEND, shown
from lit_loss.data.prompts import PromptEncoder, collate_prompts, reads_prompts
from lit_loss.data.ranks import compare_rows, is_on_all_ranks, on_every_rank
from lit_loss.data.records import RecordReader
from lit_loss.data.rows import Overlong
from lit_loss.data.samplers import PackedWindowSampler, WindowSampler
from lit_loss.data.streamed_corpus import StreamedCorpus
from lit_loss.data.streaming import StreamLoader
from lit_loss.data.summary import stream_summary, summary, warn_of_losses
from lit_loss.data.tokenizer import Tokenizer, tokenizer_of
from lit_loss.functional.options import check_choice, check_whole_number
from lit_loss.window.ranks import replicas_of

Paths = str | Path | list[str] | None

_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",)}
_STATE_VERSION = 2
_FRACTION_TOLERANCE = 0.011  # so that 0.33 is a third
_DERIVED: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # each Trainer's accumulation, where it is not the user's


class TextDataModule(LightningDataModule):
    """Rows of tokens from files or datasets, padded or packed.

    A record is a text, a ``prompt`` with a ``completion``, a chat in one of the usual formats, ``input_ids``, or a
    pair of a ``chosen`` and a ``rejected`` answer. For GRPO it needs no answer. Each source is tokenized once, into a
    cache that the ranks share, unless it is streamed.

    Args:
        path: The training file, folder, glob or URL, or several. By default, Python's language reference.
        val_path: The validation files. By default, a share of the training documents is held out.
        test_path: The test files. By default, another share is held out.
        dataset: In place of ``path``: a Hugging Face dataset, its name or ``load_dataset``'s arguments, a torch dataset
            or a list.
        val_dataset: A validation dataset, given like ``dataset``, in place of ``val_path``.
        test_dataset: A test dataset, given like ``dataset``, in place of ``test_path``.
        mix: In place of ``path``: several sources, each a mapping with ``path`` or ``dataset``, and optionally its
            ``weight`` among the documents, a ``name``, ``columns`` and held-out data of its own.
        columns: Maps the field names that we expect to those of your records, such as ``{"prompt": "question",
            "completion": "answer"}``.
        pairs: Whether a batch is ``{"chosen": ..., "rejected": ...}``. By default it is if the records have those keys
            and can be read in no other way. True reads them even beside ``messages`` or ``text``. False trains on the
            chosen answers alone, where the records would be pairs.
        prompts: For reinforcement learning: whether a plain text, unlabelled ``input_ids`` or a chat that goes on after
            its last answer is a prompt as a whole. With False it holds a reference answer, and by default it does with
            a warning. True gives rows of prompts even where there is no module with ``DiffusionGRPOMixin``.
        streaming: Tokenize the training data while it is trained on, with no cache.
        tokenizer_name: A Hugging Face tokenizer's name or folder. By default a token is a byte.
        chat_template: Jinja text, a file, or another tokenizer's name. By default, the tokenizer's own.
        chat_template_kwargs: Variables for the template, such as ``{"enable_thinking": False}``.
        scored_turns: Whether all of a chat's answers are scored, or the last alone.
        row_per_answer: Whether each scored answer of a chat ends a row of its own, with the earlier turns as context.
            By default it does if the module is a diffusion model, whose answers would otherwise see the later turns.
        parse_special_tokens: Whether a special token that is written out in a text, prompt or completion becomes that
            token, or stays plain text.
        add_end_token: Whether a text or completion is followed by the tokenizer's end token.
        val_fraction: The share held out for validation, where no validation data is given.
        test_fraction: The share held out for testing, where no test data is given.
        max_length: The most tokens of one document in a row. Of a prompt's row, the answer does not count.
        overlong: Whether a longer document is split into several rows, or truncated.
        batch_size: The most rows in one microbatch on one rank. With ``packing``, it is used only if
            ``global_batch_size`` is set. Sequence-parallel ranks add theirs up, so with 2 of them, 0.5 means that they
            share one row.
        packing: Join a microbatch's rows into one, with no padding.
        max_tokens: With ``packing``, the most tokens in one microbatch, before sequence parallelism splits it. By
            default ``max_length``. Both sides of a pair count, so for pairs it is at least twice that.
        global_batch_size: The rows in one update, over all ranks. The Trainer's accumulation is derived from it.
        global_batch_tokens: With ``packing``, the most tokens in one update, in place of ``global_batch_size``. It must
            be a multiple of ``max_tokens``.
        seed: Decides the order of the rows. By default, that of ``seed_everything``, or 0. All ranks need the same.
        cache_dir: Where tokens are kept. By default ``$LIT_LOSS_CACHE``, or ``~/.cache/lit_loss``.
        num_workers: The worker processes of each loader.
    """

    pairs: bool | None = None  # also for a module that an earlier version has pickled
    prompts: bool | None = None
    row_per_answer: bool | None = None
    _has_row_per_answer = False  # whether the data that was read last does
    _is_for_grpo = False  # set by `lit-loss preview`, which builds no module
    _has_pairs = False  # whether the data that was read last does
    _column_names: list[str] | None = None  # of the data that was read last, if it holds prompts

    def __init__(
        self,
        path: Paths = None,
        *,
        val_path: Paths = None,
        test_path: Paths = None,
        dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        mix: list[dict[str, Any] | str] | None = None,
        columns: dict[str, str] | None = None,
        pairs: bool | None = None,
        prompts: bool | None = None,
        streaming: bool = False,
        tokenizer_name: str | None = None,
        chat_template: str | Path | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        scored_turns: ScoredTurns = "all",
        row_per_answer: bool | None = None,
        parse_special_tokens: bool = False,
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
        path, val_path, test_path = (as_strings(given) for given in (path, val_path, test_path))
        tokenizer_name, chat_template, cache_dir = map(as_strings, (tokenizer_name, chat_template, cache_dir))
        self._datasets = {"dataset": dataset, "val_dataset": val_dataset, "test_dataset": test_dataset}
        # Not if a source is an object, or a checkpoint would claim the default text.
        if (plain := as_plain_values({"mix": mix, **self._datasets})) is not None:
            self.save_hyperparameters(ignore=[name for name in self._datasets if plain[name] is None], logger=False)
            plain["chat_template"] = with_file_read(chat_template)
            self.hparams.update({name: value for name, value in plain.items() if value and name in self.hparams})
        self.path, self.val_path, self.test_path = path, val_path, test_path
        self.mix, self.columns, self.pairs, self.streaming = mix, columns, pairs, streaming
        self.prompts, self.row_per_answer = prompts, row_per_answer
        self.tokenizer_name, self.add_end_token = tokenizer_name, add_end_token
        self.chat_template, self.chat_template_kwargs = chat_template, chat_template_kwargs
        self.scored_turns, self.parse_special_tokens = scored_turns, parse_special_tokens
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.max_length, self.overlong = max_length, overlong
        self.batch_size, self.packing, self.max_tokens = batch_size, packing, max_tokens
        self.global_batch_size, self.global_batch_tokens = global_batch_size, global_batch_tokens
        self.seed, self.cache_dir, self.num_workers = seed, cache_dir, num_workers
        self._row_sets: dict[str, list[RowSet]] = {}
        self._training: Corpus | None = None
        self._training_data: str | None = None
        self._today: date | None = None  # for a chat template that writes the date
        self._has_train_loader = False
        self._check_options()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer in use. It has ``encode(text)``, ``decode(ids)``, ``start_id`` and ``end_id``."""
        return tokenizer_of(self.tokenizer_name, getattr(self.trainer, "lightning_module", None))

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end a document or a chat's answer, the document's first."""
        return end_ids_of(self.tokenizer, self._chats)

    def setup(self, stage: str) -> None:
        # Not in `prepare_data`: here every rank meets a broken record itself, and each node can have its own cache.
        self._check_options()
        self._rows_per_microbatch()
        splits = _SPLITS_OF_STAGE.get(stage, ())
        for split in splits if stage != "fit" else ():
            if not has_split(self, split):
                raise ValueError(f"There is no {split} data, since {split}_fraction is 0. Give {split}_path.")
        if self.trainer is not None and is_on_all_ranks(self.trainer, stage):
            self._read(splits, partial(on_every_rank, self.trainer))
            compare_rows(self.trainer, {split: self._row_sets[split] for split in splits})
        else:
            self._read(splits)
        if stage == "fit" and self.trainer is not None:
            self._derive_accumulation(self.trainer)
            rank_zero_info(self._summary())

    def train_dataloader(self) -> DataLoader | StreamLoader:
        if self._training is None:
            self._read(("train",))
        self._has_train_loader = True
        return self._stream() if self.streaming else self._loader(self._row_sets["train"][0], "train")

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._held_out_loaders("val")

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._held_out_loaders("test")

    def preview(self, rows: int = 3) -> str:
        """A summary of the data, and its first rows as the model will see them, with the scored tokens marked.

        Args:
            rows: How many rows of each source to show.
        """
        check_whole_number("rows", rows, 0)
        self._check_options()
        self._read(_SPLITS_OF_STAGE["fit"])
        if self.trainer is not None:
            self._derive_accumulation(self.trainer)
        if self.streaming:
            stream = self._stream()
            batches = (stream.collate([row]) for microbatch in stream.microbatches() for row in microbatch)
            firsts = {"": list(islice(batches, rows))}
        else:
            portions = self._row_sets["train"][0].portions
            firsts = {p.name or "": [p.rows[index] for index in range(min(rows, len(p.rows)))] for p in portions}
            if (names := self._column_names) is not None:
                firsts = {name: [collate_prompts(names, [row]) for row in found] for name, found in firsts.items()}
        texts = [
            shown(row, number, name, self.tokenizer)
            for name, found in firsts.items()
            for number, row in enumerate(found, start=1)
        ]
        legend = LEGEND if self._column_names is None else PROMPT_LEGEND
        return "\n\n".join([self._summary(), *[legend] * bool(texts), *texts])

    def state_dict(self) -> dict[str, Any]:
        today = None if self._today is None else self._today.isoformat()
        return {"format_version": _STATE_VERSION, "training_data": self._training_data, "template_date": today}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (version := state_dict.get("format_version", _STATE_VERSION)) > _STATE_VERSION:
            raise ValueError(
                f"The checkpoint's data state has format {version}, but this version reads up to format "
                f"{_STATE_VERSION}. Upgrade lit_loss."
            )
        if self.trainer is None or self.trainer.state.fn != "fit" or self._training is None:
            return
        if self._today is not None and state_dict.get("template_date") not in (None, self._today.isoformat()):
            self._return_to_date(date.fromisoformat(state_dict["template_date"]))
        own = self._training.format_1_identity() if version == 1 and not self.streaming else self._training_data
        if state_dict.get("training_data") is not None and state_dict["training_data"] != own:
            rank_zero_warn(
                "The training data is not what the checkpoint was trained on. The rest of the epoch may repeat or miss "
                "rows, and documents that are held out now may have been trained on."
            )

    def _ingredients(self) -> list[Ingredient]:
        given = {key: self._datasets[key] if key in self._datasets else getattr(self, key) for key in DATA_KEYS}
        return ingredients_of(given, self.mix, self.columns)

    def _read(self, splits: Sequence[str], call: Callable[[Callable[[], Any]], Any] = operator.call) -> None:
        """``call`` runs the two parts that read files. Between them the ranks may talk."""
        chats = call(self._chats)
        if chats.today is not None and splits:
            chats.today = self._today = self._today or self._agreed_date()
        call(partial(self._read_rows, splits, chats))

    def _read_rows(self, splits: Sequence[str], chats: ChatEncoder) -> None:
        shares = {split: getattr(self, f"{split}_fraction") for split in HELD_OUT}
        options: dict[str, Any] = {"add_end": self.add_end_token, "parse_markers": self.parse_special_tokens}
        module = getattr(self.trainer, "lightning_module", None)
        if has_prompts := reads_prompts(self.prompts or self._is_for_grpo, module):
            self._check_prompt_options()
            options["prompts"] = self.prompts
        kept_kind = self._column_names is not None, self._has_row_per_answer
        if splits and (has_prompts, chats.row_per_answer) != kept_kind:  # the rows were read for another kind of module
            self._row_sets, self._training, self._has_row_per_answer = {}, None, chats.row_per_answer
        new_encoder = partial(
            PromptEncoder if has_prompts else Encoder, self.tokenizer, pairs=self.pairs, chats=chats, **options
        )
        corpus = (StreamedCorpus if self.streaming else Corpus)(
            self._ingredients(), splits, shares, new_encoder, self._cache_dir(), self.max_length, self.overlong
        )
        for split in splits:
            if split == "train":
                self._row_sets[split] = [] if self.streaming else [corpus.training()]
                self._training_data = "a stream" if self.streaming else corpus.identity(self._row_sets[split][0])
                self._training, self._has_train_loader = corpus, False
            else:
                self._row_sets[split] = corpus.held_out(split)
            for portion in (portion for row_set in self._row_sets[split] for portion in row_set.portions):
                warn_of_losses(split, portion, self.max_length)
        if splits:
            self._has_pairs = check_one_kind(corpus.kinds())
            self._column_names = sorted({*corpus.column_names(), *(self._column_names or ())}) if has_prompts else None
            self._check_room()

    def _chats(self) -> ChatEncoder:
        template = chosen_template(as_strings(self.chat_template), self.tokenizer)
        if (row_per_answer := self.row_per_answer) is None:
            module = getattr(self.trainer, "lightning_module", None)
            row_per_answer = needs_row_per_answer(type(module), getattr(module, "block_size", None))
        return ChatEncoder(
            self.tokenizer,
            template,
            self.chat_template_kwargs,
            scored_turns=self.scored_turns,
            row_per_answer=row_per_answer,
        )

    def _agreed_date(self, replace_by: date | None = None) -> date:
        """Nodes with caches of their own may remember different days."""
        day = remembered_date(self._cache_dir(), self.tokenizer.fingerprint, replace_by=replace_by)
        return day if self.trainer is None else self.trainer.strategy.broadcast(day)

    def _return_to_date(self, day: date) -> None:
        """To that of a checkpoint, so that the rows are those that it was trained on."""
        self._agreed_date(replace_by=day)
        if self._has_train_loader:  # some engines load a checkpoint only after the loaders are built
            rank_zero_warn(f"The checkpoint's chats were dated {day}. Start this run again to get the same rows.")
        else:
            self._today = day
            self._read(_SPLITS_OF_STAGE["fit"])

    def _cache_dir(self) -> Path:
        return default_cache_dir() if self.cache_dir is None else Path(self.cache_dir).expanduser().absolute()

    def _ranks(self) -> int:
        return 1 if self.trainer is None else self.trainer.world_size // replicas_of(self.trainer.strategy)

    def _derive_accumulation(self, trainer: Any) -> None:
        if (per_update := self._items_per_update()) is None:
            return
        accumulation = math.ceil(per_update / (self._items_per_microbatch() * self._ranks()))
        is_scheduled = any(hasattr(callback, "get_accumulate_grad_batches") for callback in trainer.callbacks)
        if is_scheduled or trainer.accumulate_grad_batches not in (1, accumulation, _DERIVED.get(trainer)):
            raise ValueError(
                f"The data's global batch gives an accumulation of {accumulation} on {self._ranks()} ranks, "
                f"but the Trainer has {'a schedule for it' if is_scheduled else trainer.accumulate_grad_batches}. "
                "Set it in one place only."
            )
        trainer.accumulate_grad_batches = _DERIVED[trainer] = accumulation

    def _summary(self) -> str:
        if isinstance(self._training, StreamedCorpus):
            room, rows = self._pack_size(), "pairs" if self._has_pairs else "rows"
            rows = rows if self._column_names is None else "prompts"
            update = f"{self._streamed_per_update():,} " + (f"packs of up to {room:,} tokens" if room else rows)
            return stream_summary(self._training, update, self.trainer, self._column_names)
        (training,), ranks = self._row_sets["train"], self._ranks()
        sampler = self._sampler(training, "train", rank=0, num_replicas=ranks)  # each rank's is as long
        return summary(training, sampler, self.trainer, ranks, self._column_names)

    def _pack_size(self) -> int | None:
        """None where a microbatch is a number of rows, packed or not. An *item* is such a pack, or else a row."""
        return self.max_tokens or self._longest_item() if self.packing and not self.global_batch_size else None

    def _longest_item(self) -> int:
        return self.max_length * (2 if self._has_pairs or self.pairs else 1)

    def _items_per_microbatch(self) -> int:
        return 1 if self._pack_size() else self._rows_per_microbatch()

    def _items_per_update(self) -> int | None:
        room = self._pack_size()
        return self.global_batch_tokens // room if self.global_batch_tokens and room else self.global_batch_size

    def _streamed_per_update(self) -> int:
        accumulation = 1 if self.trainer is None else self.trainer.accumulate_grad_batches
        return self._items_per_update() or self._ranks() * accumulation * self._items_per_microbatch()

    def _seed(self) -> int:
        return int(os.getenv("PL_GLOBAL_SEED", 0)) if self.seed is None else self.seed

    def _sampler(self, rows: RowSet, split: str, **ranks: int) -> WindowSampler:
        is_training, lengths = split == "train", rows.planned_lengths
        options: dict[str, Any] = {"seed": self._seed(), "shuffle": is_training, "withheld": rows.withheld, **ranks}
        options["per_update"] = self._items_per_update() if is_training else None
        if room := self._pack_size():
            return PackedWindowSampler(lengths, room, **options)
        return WindowSampler(len(lengths), per_microbatch=self._rows_per_microbatch(), lengths=lengths, **options)

    def _stream(self) -> StreamLoader:
        assert isinstance(self._training, StreamedCorpus)
        return StreamLoader(
            self._training.streams,
            held_out=self._training.held_out_identities,
            max_length=self.max_length,
            overlong=self.overlong,
            packing=self.packing,
            room=self._pack_size(),
            per_microbatch=self._items_per_microbatch(),
            per_update=self._streamed_per_update(),
            seed=self._seed(),
            num_workers=self.num_workers,
            column_names=self._column_names,
        )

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

    def _held_out_loaders(self, split: str) -> DataLoader | list[DataLoader]:
        if split not in self._row_sets:
            self._read((split,))
        loaders = [self._loader(rows, split) for rows in self._row_sets[split]]
        return loaders if len(loaders) > 1 else loaders[0]

    def _loader(self, rows: RowSet, split: str) -> DataLoader:
        collate: Callable[..., Any] = collate_packed if self.packing else collate_padded
        if blank := rows.portions[0].rows.blank_with_extras():
            collate = partial(_collate_or_blank, collate, blank)
        if rows.portions[0].rows.cache.has_pairs:
            collate = partial(collate_pairs, collate)
        if self._column_names is not None:
            collate = partial(collate_prompts, self._column_names)
        sampler = self._sampler(rows, split)
        loader = DataLoader(rows.dataset, batch_sampler=sampler, collate_fn=collate, num_workers=self.num_workers)
        if split != "train" and (name := rows.portions[0].name) is not None:
            vars(loader)["source_name"] = name  # under which its values are logged
        return loader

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
        check_choice("scored_turns", self.scored_turns, ScoredTurns)
        RecordReader(self.columns)
        for name in ("pairs", "prompts", "row_per_answer"):
            if not isinstance(getattr(self, name), bool | None):
                raise ValueError(f"{name} must be True, False or None, but is {getattr(self, name)!r}.")
        if (self.max_tokens or self.global_batch_tokens) and (self.global_batch_size or not self.packing):
            raise ValueError(
                "max_tokens and global_batch_tokens need packing=True, and don't go with global_batch_size, "
                "which counts rows."
            )
        self._check_room()

    def _check_prompt_options(self) -> None:
        if self.packing:
            raise ValueError(
                "Each prompt needs a row of its own to grow in, so rows can't be packed. Turn packing off."
            )
        if self.pairs:
            raise ValueError("pairs=True is for preference training, but the records are read as prompts. Remove it.")
        if self.overlong == "truncate":
            rank_zero_warn(
                'overlong="truncate" has no effect on prompts. One that does not fit max_length is left out, and a '
                "reference answer is always kept whole."
            )

    def _check_room(self) -> None:
        room = self.max_tokens or self._longest_item()
        if room < self.max_length:
            raise ValueError(f"A row of max_length={self.max_length} does not fit into max_tokens={room}.")
        if room < self._longest_item():
            raise ValueError(
                f"A pair is two rows of up to max_length={self.max_length}, which don't fit into max_tokens={room}. "
                f"Set max_tokens to at least {self._longest_item()}, or lower max_length."
            )
        if self.global_batch_tokens and self.global_batch_tokens % room:
            lower = max(self.global_batch_tokens // room, 1) * room
            raise ValueError(
                f"global_batch_tokens={self.global_batch_tokens} must be a multiple of a microbatch's {room} tokens, "
                f"such as {lower} or {lower + room}."
            )


def _collate_or_blank(collate: Callable[..., Any], blank: Mapping[str, Any], rows: list[Any]) -> Any:
    """A rank without rows needs the keys of the others' batches too."""
    return collate(rows or [blank])


def has_split(data: TextDataModule, split: str) -> bool:
    """Whether any "val" or "test" data is held out or named. It reads nothing."""
    return bool(getattr(data, f"{split}_fraction")) or any(split in each.locations for each in data._ingredients())
