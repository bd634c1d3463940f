"""One epoch's records from several sources, in one order that can be taken up again anywhere."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lit_loss.data.documents import Encoder
from lit_loss.data.sources import Source


@dataclass
class StreamSource:
    source: Source
    encoder: Encoder
    weight: float | None  # its share of the documents; all None means each document once, sources interleaved
    name: str


class Record(NamedTuple):
    source: int
    place: str
    content: Any
    identity: bytes


class Offset(NamedTuple):
    """Where a source's next record is."""

    drawn: int = 0  # the records that it has given in this epoch
    passes: int = 0  # how often it has been read through
    piece: int = 0  # the file, counted in this pass's order
    skip: int = 0  # the records before it in that file


@dataclass(frozen=True)
class Mix:
    sources: Sequence[StreamSource]
    held_out: Container[bytes]
    seed: int
    epoch: int

    def random(self, purpose: str, *numbers: int) -> np.random.RandomState:
        """The same on every rank. This generator's stream never changes between versions of NumPy."""
        return np.random.RandomState([self.seed % 2**32, self.epoch, *purpose.encode(), *numbers])

    def records_in(self, index: int, pieces: Sequence[Source], skip: int = 0) -> Iterator[tuple[int, int, Record]]:
        """Those that are not held out, each after its piece's number and its own in that piece."""
        encoder = self.sources[index].encoder
        for piece_number, piece in enumerate(pieces):
            for number, (place, content) in enumerate(piece.records(progress=False, skip=skip), skip):
                if (identity := encoder.identity(place, content)) not in self.held_out:
                    yield piece_number, number, Record(index, place, content, identity)
            skip = 0


class MixReader(Iterator[Record]):
    """Draws from the source that is furthest behind its share, until every source has been read through once."""

    def __init__(self, mix: Mix, offsets: Sequence[Offset]) -> None:
        self._readers = [_SourceReader(mix, index, offset) for index, offset in enumerate(offsets)]

    @property
    def offsets(self) -> tuple[Offset, ...]:
        return tuple(reader.offset for reader in self._readers)

    @property
    def has_ended(self) -> bool:
        return all(reader.offset.passes for reader in self._readers)

    def __next__(self) -> Record:
        if self.has_ended:
            raise StopIteration
        running = (reader for reader in self._readers if reader.weight or not reader.offset.passes)
        return min(running, key=lambda reader: (reader.offset.drawn + 0.5) / (reader.weight or 1)).draw()


class _SourceReader:
    """Looks one record ahead, so that a pass is known to be over as soon as its last record is drawn."""

    def __init__(self, mix: Mix, index: int, offset: Offset) -> None:
        self._mix, self._index, self.offset = mix, index, offset
        self.weight = mix.sources[index].weight
        self._upcoming: Record | None = None
        if offset.skip or offset.piece or not offset.passes:
            self._open()

    def draw(self) -> Record:
        if self._upcoming is None:
            self._open()
        if (record := self._upcoming) is None:
            raise ValueError(f"{self._mix.sources[self._index].name} has no records left when it is read again.")
        self.offset = self.offset._replace(drawn=self.offset.drawn + 1)
        self._look_ahead()
        return record

    def _open(self) -> None:
        pieces = self._mix.sources[self._index].source.pieces()
        order = self._mix.random("files", self._index, self.offset.passes).permutation(len(pieces))
        self._first_piece = self.offset.piece
        rest = [pieces[number] for number in order[self._first_piece :]]
        self._records = self._mix.records_in(self._index, rest, self.offset.skip)
        self._look_ahead()

    def _look_ahead(self) -> None:
        drawn, passes = self.offset.drawn, self.offset.passes
        if (found := next(self._records, None)) is None:
            self._upcoming, self.offset = None, Offset(drawn, passes + 1)
        else:
            piece, skip, self._upcoming = found
            self.offset = Offset(drawn, passes, self._first_piece + piece, skip)
