"""The held-out data of a stream, which is drawn from its start and kept out of all of it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

import numpy as np

from lit_loss.data.cache import tokenized
from lit_loss.data.corpus import Corpus, Portion
from lit_loss.data.documents import Encoder
from lit_loss.data.mix import Ingredient
from lit_loss.data.notes import Findings
from lit_loss.data.sources import Records, Source
from lit_loss.data.splits import Draw
from lit_loss.data.streaming import StreamSource

FIRST_RECORDS = 20_000
_FIRST_CHARACTERS = 50_000_000
_RECORDS_FOR_KEYS = 100


@dataclass
class _Start:
    """How a source's first records are split."""

    records: list[tuple[str, Any]]
    draw: Draw


class StreamedCorpus(Corpus):
    """Tokenizes only what is held out."""

    @cached_property
    def streams(self) -> list[StreamSource]:
        streams = []
        for ingredient in self.trained:
            encoder = self.new_encoder(columns=ingredient.columns)
            source = self.source(ingredient, "train", encoder, streaming=True)
            encoder.reader.recognize(source.records(progress=False))
            streams.append(StreamSource(source, encoder, ingredient.weight, ingredient.name or source.name))
        return streams

    @property
    def held_out_identities(self) -> frozenset[bytes]:
        return self._starts[1]

    def kinds(self) -> list[tuple[str, bool]]:
        is_read = "train" in self.wanted or "streams" in vars(self)
        streams = self.streams if is_read else []
        return [(stream.name, stream.encoder.reader.gives_pairs) for stream in streams] + super().kinds()

    def column_names(self) -> set[str]:
        """A stream is known only by its first records."""
        names = super().column_names()
        for stream in self.streams if "streams" in vars(self) else ():
            for _, record in _first_records(stream.source.records(progress=False)):
                with suppress(ValueError, RecursionError):  # the stream raises it, with the record's place
                    names.update(json.loads(stream.encoder.reader.read(record, Findings()).columns or "{}"))
        return names

    def unread_keys(self) -> set[str]:
        """Those of each source's first records."""
        findings = Findings()
        for stream in self.streams:
            for _, record in _first_records(islice(stream.source.records(progress=False), _RECORDS_FOR_KEYS)):
                with suppress(ValueError, RecursionError):  # the stream raises it, with the record's place
                    stream.encoder.reader.read(record, findings)
        return findings.unread_keys

    @cached_property
    def _starts(self) -> tuple[list[_Start], frozenset[bytes]]:
        starts, identities, rests = [], [], []
        for ingredient, stream in zip(self.trained, self.streams, strict=True):
            rest, is_drawn_from = stream.source.records(progress=False), any(self._shares_of(ingredient).values())
            records = list(_first_records(rest)) if is_drawn_from else []
            if is_drawn_from and not records:
                raise ValueError(f"{stream.source.name} has no text.")
            starts.append(_Start(records, self._draw(ingredient, len(records)) if records else _all_trained(0)))
            identities.append(_identities(records, stream.encoder))
            rests.append(starmap(stream.encoder.identity, rest))
        given = self._of_given_data(self._given_identities)
        draws = [start.draw for start in starts]
        # The start may be held out whole, as when the first file is the validation data, while the rest is not.
        drawn = [numbers[draw.splits != 0] for draw, numbers in zip(draws, identities, strict=True)]
        later = _stand_in(chain(*rests), _as_set(given + drawn))
        if self._separate([*draws, _all_trained(len(later))], [*identities, later], given):
            given = []
        drawn = [numbers[(draw.splits != 0) & ~draw.is_copy] for draw, numbers in zip(draws, identities, strict=True)]
        return starts, _as_set(given + drawn)

    def _given_identities(self, ingredient: Ingredient, split: str) -> np.ndarray:
        encoder = self.new_encoder(columns=ingredient.columns)
        records = self.source(ingredient, split, encoder).records(progress=False)
        return _identities(encoder.reader.recognize(records), encoder)

    def _drawn(self, ingredient: Ingredient, split: str) -> Portion:
        number = self.trained.index(ingredient)
        start, reader = self._starts[0][number], self.streams[number].encoder.reader
        records = [start.records[index] for index in np.flatnonzero(start.draw.kept(split))]
        # A cache can't be empty, so an empty split chooses nothing from a cache of one text.
        source = _Excerpt(records or [("", "none")], f"the {split} share of {ingredient.name or 'the stream'}")
        encoder = self.new_encoder(columns=ingredient.columns) if records else self.new_encoder(pairs=None)
        if records:  # which may be too few to show their source's kind
            source.reading = encoder.reader.read_like(reader)
        cache = self._tokenized(source, encoder) if records else tokenized(source, encoder, self.cache_dir)
        rows = self._rows(cache, None if records else np.zeros(1, bool))
        return Portion(ingredient.name, rows, copies=int(start.draw.copies(split).sum()))


class _Excerpt(Source):
    """Records that keep the places which they had in their source."""

    reading = ""  # whatever else decides how they are read

    def __init__(self, records: list[tuple[str, Any]], name: str) -> None:
        self._records, self.name = records, name

    def fingerprint(self, cache_dir: Path) -> str:
        kinds = {type(record).__name__ for _, record in self._records}
        content = Records([record for _, record in self._records], self.name).fingerprint(cache_dir)
        return content + repr(sorted(kinds)) + self.reading

    def released_fingerprint(self, cache_dir: Path) -> None:
        return None

    def records(self, *, progress: bool = True, skip: int = 0) -> Iterator[tuple[str, Any]]:
        return iter(self._records[skip:])


def _first_records(records: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    size = 0
    for place, record in islice(records, FIRST_RECORDS):
        yield place, record
        if (size := size + len(str(record))) > _FIRST_CHARACTERS:
            return


def _identities(records: Any, encoder: Encoder) -> np.ndarray:
    return np.frombuffer(b"".join(encoder.identity(place, record) for place, record in records), np.uint64)


def _stand_in(identities: Iterator[bytes], held_out: frozenset[bytes]) -> np.ndarray:
    """One record for all of these: the first that is not held out, or else the last, if there is any."""
    identity = b""
    for identity in identities if held_out else ():
        if identity not in held_out:
            break
    return np.frombuffer(identity, np.uint64)


def _all_trained(documents: int) -> Draw:
    return Draw(np.zeros(documents, np.int8), np.zeros(documents, bool))


def _as_set(identities: list[np.ndarray]) -> frozenset[bytes]:
    return frozenset(number.tobytes() for numbers in identities for number in numbers)
