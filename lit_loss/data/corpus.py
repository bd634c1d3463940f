"""From the sources to the rows of each split: tokenizing, holding out, and repeating by weight."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch.utils.data import ConcatDataset

from lit_loss.data.cache import TokenCache, tokenized
from lit_loss.data.cache.format_1 import format_1_name
from lit_loss.data.cache.reading import open_cache
from lit_loss.data.documents import Encoder
from lit_loss.data.files import python_manual
from lit_loss.data.mix import Ingredient, passes_of
from lit_loss.data.orders import shuffled_range
from lit_loss.data.pairs import OVERLONG_ADVICE
from lit_loss.data.rows import Overlong, PairRows, PromptRows, Rows
from lit_loss.data.sources import Records, Source, source_of
from lit_loss.data.splits import SPLITS, Draw, separate_copies

HELD_OUT = SPLITS[1:]


@dataclass
class Portion:
    """One source's rows in one split."""

    name: str | None
    rows: Rows
    held_out: int = 0  # documents of the source that are in another split
    copies: int = 0  # documents that are left out, since another split has them too
    partial_pass: Rows | None = None  # what an epoch takes beyond its whole passes
    whole_passes: int = 1

    @property
    def epoch(self) -> list[Rows]:
        return [self.rows] * self.whole_passes + ([] if self.partial_pass is None else [self.partial_pass])


@dataclass
class RowSet:
    """What one loader serves. The order is planned with the ``withheld`` rows in it, so the others keep theirs."""

    portions: list[Portion]
    withheld_rows: Rows | None = None

    @cached_property
    def dataset(self) -> Any:
        parts = [rows for portion in self.portions for rows in portion.epoch]
        return parts[0] if len(parts) == 1 else ConcatDataset(parts)

    @cached_property
    def withheld(self) -> np.ndarray | None:
        """Their positions in ``planned_lengths``."""
        if self.withheld_rows is None:
            return None
        return np.searchsorted(self.dataset.starts, self.withheld_rows.starts) + np.arange(len(self.withheld_rows))

    @cached_property
    def planned_lengths(self) -> np.ndarray:
        if self.withheld_rows is not None and self.withheld is not None:
            places = self.withheld - np.arange(len(self.withheld))
            return np.insert(self.dataset.lengths, places, self.withheld_rows.lengths)
        lengths = [rows.lengths for portion in self.portions for rows in portion.epoch]
        return lengths[0] if len(lengths) == 1 else np.concatenate(lengths)


@dataclass
class Corpus:
    """The data of one stage. Only what its splits need is read.

    Args:
        ingredients: The sources.
        wanted: The splits that the stage uses.
        shares: The share of a source that is held out for each split, where no data is given for it.
        new_encoder: Makes an encoder for a source's ``columns``.
    """

    ingredients: Sequence[Ingredient]
    wanted: Sequence[str]
    shares: Mapping[str, float]
    new_encoder: Callable[..., Encoder]
    cache_dir: Path
    max_length: int
    overlong: Overlong

    def __post_init__(self) -> None:
        self._caches: dict[tuple[int, str], TokenCache] = {}
        # Outside a mix the one ingredient is trained on even without data, which then is the default text.
        self.trained = [i for i in self.ingredients if "train" in i.locations or i.name is None]

    def training(self) -> RowSet:
        portions = [self._drawn(ingredient, "train") for ingredient in self.trained]
        for portion in portions:
            if not len(portion.rows):
                where = f" of {portion.name}" if portion.name else ""
                cause = " and is no copy of a held-out one" if portion.copies else ""
                if portion.rows.cache.has_prompts and portion.rows.overlong_documents:
                    raise ValueError(
                        f"No training prompt{where} fits max_length={self.max_length}{cause}. Raise max_length."
                    )
                if portion.rows.cache.has_pairs and portion.rows.overlong_documents:
                    advice = OVERLONG_ADVICE if self.overlong == "split" else "Raise max_length."
                    raise ValueError(f"No training pair{where} fits max_length={self.max_length}{cause}. {advice}")
                raise ValueError(
                    f"No training document{where} has a token to score within max_length={self.max_length}{cause}."
                )
        if portions[0].name is None:
            copies = self._draws[0].copies("train") if portions[0].copies else None
            return RowSet(portions, None if copies is None else self._rows(portions[0].rows.cache, copies))
        all_passes = passes_of(self.trained, [portion.rows.scored_documents for portion in portions])
        for portion, draw, passes in zip(portions, self._draws, all_passes, strict=True):
            portion.whole_passes, more = divmod(round(passes * portion.rows.documents), portion.rows.documents)
            if more:
                is_chosen, kept = np.zeros(len(draw.splits), bool), np.flatnonzero(draw.kept("train"))
                is_chosen[kept[shuffled_range(len(kept), np.random.RandomState(0))[:more]]] = True
                portion.partial_pass = self._rows(portion.rows.cache, is_chosen)
        return RowSet(portions)

    def held_out(self, split: str) -> list[RowSet]:
        """One for each source that has such data, or else an empty one."""
        portions = []
        for ingredient in self.ingredients:
            if split in ingredient.locations:
                portions.append(Portion(ingredient.name, self._rows(self._cache(ingredient, split), None)))
            elif ingredient in self.trained and not self._is_given_for_all(split):
                portions.append(self._drawn(ingredient, split))
        return [RowSet([portion]) for portion in [p for p in portions if p.rows.documents or p.copies] or portions[:1]]

    def kinds(self) -> list[tuple[str, bool]]:
        """Each source that has been read for the wanted splits: its name, and whether it holds pairs."""
        return [
            (str(self.ingredients[index].locations.get(split, "the default text")), cache.has_pairs)
            for (index, split), cache in self._caches.items()
            if split == "train" or split in self.wanted
        ]

    def column_names(self) -> set[str]:
        """Those that any prompt has, in any source that has been read."""
        return {name for cache in self._caches.values() for name in cache.info.get("column_names", ())}

    def identity(self, training: RowSet) -> str:
        """Changes with the rows of an epoch, and not with where or how they are stored."""
        digest = hashlib.sha256(f"{self.max_length} {self.overlong}".encode())
        for portion, draw in zip(training.portions, self._draws, strict=True):
            for values in (portion.rows.cache.digests, draw.splits, draw.is_copy):
                digest.update(values.data)
            digest.update(repr([len(rows) for rows in portion.epoch]).encode())
        return digest.hexdigest()[:32]

    def format_1_identity(self) -> str | None:
        """What a state of format 1 holds for the same rows, or None if it cannot have had them."""
        (ingredient, *others), encoder = self.trained, self.new_encoder(columns=self.trained[0].columns)
        name = None if others else format_1_name(self.source(ingredient, "train", encoder), encoder, self.cache_dir)
        old, new = name and open_cache(self.cache_dir / name, format_version=1), self._cache(ingredient, "train")
        if not name or (old and not np.array_equal(old.ends, new.ends)):
            return None
        return f"{name} {np.count_nonzero(self._draws[0].splits == 0)} {self.max_length} {self.overlong}"

    def source(self, ingredient: Ingredient, split: str, encoder: Encoder, *, streaming: bool = False) -> Source:
        if (location := ingredient.locations.get(split)) is None:
            return Records(python_manual(), "Python's language reference")
        keys = encoder.reader.keys
        return source_of(location.paths, location.dataset, name=location.argument, keys=keys, streaming=streaming)

    @cached_property
    def _draws(self) -> list[Draw]:
        """One for each source that is trained on."""
        caches = [self._cache(ingredient, "train") for ingredient in self.trained]
        draws = [self._draw(i, cache.documents) for i, cache in zip(self.trained, caches, strict=True)]
        given = self._of_given_data(lambda ingredient, split: self._cache(ingredient, split).digests)
        self._separate(draws, [cache.digests for cache in caches], given)
        return draws

    def _draw(self, ingredient: Ingredient, documents: int) -> Draw:
        location = ingredient.locations.get("train")
        return Draw.of(
            "The default text" if location is None else str(location), documents, self._shares_of(ingredient)
        )

    def _shares_of(self, ingredient: Ingredient) -> dict[str, float]:
        drawn = (split for split in HELD_OUT if split not in ingredient.locations and not self._is_given_for_all(split))
        return {split: self.shares[split] for split in drawn}

    def _separate(self, draws: list[Draw], digests: list[np.ndarray], given: list[np.ndarray]) -> bool:
        is_given_trained = separate_copies(draws, digests, given)
        if is_given_trained:
            rank_zero_warn(
                "All training documents are in the validation or test data too. They are trained on all the same, so "
                "those losses say nothing about new text."
            )
        return is_given_trained

    def _of_given_data(self, digests_of: Callable[[Ingredient, str], np.ndarray]) -> list[np.ndarray]:
        """Data for another stage need not be there yet."""
        found = []
        for ingredient, split in ((i, s) for i in self.ingredients for s in HELD_OUT if s in i.locations):
            try:
                found.append(digests_of(ingredient, split))
            except (OSError, ValueError) as error:
                if split in self.wanted:
                    raise
                rank_zero_warn(f"The {split} data cannot be read, so copies of it may be trained on. {error}")
        return found

    def _is_given_for_all(self, split: str) -> bool:
        return any(split in i.locations for i in self.ingredients if i not in self.trained)

    def _drawn(self, ingredient: Ingredient, split: str) -> Portion:
        draw = self._draws[self.trained.index(ingredient)]
        rows, copies = self._rows(self._cache(ingredient, "train"), draw.kept(split)), int(draw.copies(split).sum())
        return Portion(ingredient.name, rows, len(draw.splits) - rows.documents - copies, copies)

    def _cache(self, ingredient: Ingredient, split: str) -> TokenCache:
        key = self.ingredients.index(ingredient), split
        if key not in self._caches:
            encoder = self.new_encoder(columns=ingredient.columns)
            self._caches[key] = self._tokenized(self.source(ingredient, split, encoder), encoder)
        return self._caches[key]

    def _tokenized(self, source: Source, encoder: Encoder) -> TokenCache:
        cache = tokenized(source, encoder, self.cache_dir)
        for warning in cache.notes.warnings().values():
            rank_zero_warn(warning)
        return cache

    def _rows(self, cache: TokenCache, is_chosen: np.ndarray | None) -> Rows:
        extras = {name for other in (cache, *self._caches.values()) for name in other.info["extras"]}
        kind = PromptRows if cache.has_prompts else PairRows if cache.has_pairs else Rows
        return kind(cache, is_chosen, self.max_length, self.overlong, extras)
