"""From a stream's records to rows, cut as the cache's are, and from rows to a batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lit_loss.data.collate import collate_packed, collate_padded
from lit_loss.data.pairs import OVERLONG_ADVICE
from lit_loss.data.plans import Document, prompt_length
from lit_loss.data.records import SIDES
from lit_loss.data.rows import Overlong
from lit_loss.data.streaming.mix import Record, StreamSource
from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.mixins.grpo.columns import COLUMNS_KEY


class Tokens(NamedTuple):
    """One row."""

    ids: np.ndarray  # an id that is not scored is stored as `~id`
    weights: np.ndarray | None
    group_id: int | None = None
    rejected: "Tokens | None" = None  # then this is a pair, and the rest is its chosen side
    columns: str | None = None  # then this is a prompt, and these are its record as JSON

    @property
    def sides(self) -> list["Tokens"]:
        return [self] if self.rejected is None else [self, self.rejected]

    @property
    def length(self) -> int:
        return sum(len(side.ids) for side in self.sides)


@dataclass
class Row:
    tokens: Tokens
    document: int  # no other in the epoch has this number

    def as_pair(self) -> dict[str, "Row"]:
        return {side: Row(tokens, self.document) for side, tokens in zip(SIDES, self.tokens.sides, strict=True)}


class RowMaker:
    """Tokenizes and cuts records, and keeps a warning for each kind of loss, from the first record that has it."""

    def __init__(self, sources: Sequence[StreamSource], max_length: int, overlong: Overlong) -> None:
        self._sources, self._max_length, self._truncates = sources, max_length, overlong == "truncate"
        self.findings: dict[str, str] = {}
        self._overlong_prompts: dict[str, None] = {}  # by their places, since a record may be read again

    def count_overlong_prompts(self) -> None:
        """Add a warning with their number so far, unless that has been given."""
        if count := len(self._overlong_prompts):
            self.findings.setdefault(
                f"{count} overlong prompts",
                f"So far this rank has left out {count:,} training prompt{'s' * (count > 1)} of more than max_length="
                f"{self._max_length} tokens, since a prompt is never cut. The first is "
                f"{next(iter(self._overlong_prompts))}. Raise max_length to keep them.",
            )

    def rows_of(self, records: Sequence[Record]) -> list[list[Tokens]]:
        """For each record, its rows that have something to score."""
        rows: dict[int, list[Tokens]] = {}
        for index in sorted({record.source for record in records}):
            encoder = self._sources[index].encoder
            chosen = [number for number, record in enumerate(records) if record.source == index]
            documents = encoder.encode([(records[number].place, records[number].content) for number in chosen])
            for number, document in zip(chosen, documents, strict=True):
                cut = self._cut_pair if encoder.reader.gives_pairs else self._cut_document
                cut = cut if document.columns is None else self._whole_prompts
                rows[number] = cut(document, records[number].place) if document.sequences else []
            for finding, warning in encoder.notes.warnings().items():
                self.findings.setdefault(finding, warning)
        return [rows[number] for number in range(len(records))]

    def _cut_document(self, document: Document, place: str) -> list[Tokens]:
        if not (rows := list(self._cut(document, place))):
            self._note_unscored(place)
        return rows

    def _whole_prompts(self, document: Document, place: str) -> list[Tokens]:
        fitting = [ids for ids in document.sequences if prompt_length(ids) <= self._max_length]
        if len(fitting) < len(document.sequences):
            self._overlong_prompts[place] = None
            if str(len(self._overlong_prompts)).rstrip("0") == "1":  # 1, 10, 100, ..., as the epoch may never end
                self.count_overlong_prompts()
        if not all(map(prompt_length, fitting)):
            self._note_unscored(place)
        return [
            Tokens(np.array(ids, np.int32), None, columns=document.columns) for ids in fitting if prompt_length(ids)
        ]

    def _cut_pair(self, document: Document, place: str) -> list[Tokens]:
        if not self._truncates and max(map(len, document.sequences)) > self._max_length:
            self.findings.setdefault(
                "unsplit",
                f"Training pairs that are longer than max_length={self._max_length} are left out, since a pair can't "
                f"be split. The first is {place}. {OVERLONG_ADVICE}",
            )
            return []
        sides = list(self._cut(document, place))
        if len(sides) < 2 or np.array_equal(sides[0].ids, sides[1].ids):
            self._note_unscored(place)
            return []
        return [sides[0]._replace(rejected=sides[1])]

    def _cut(self, document: Document, place: str) -> Iterator[Tokens]:
        """A row's first token is only context, so the rows of a split sequence overlap by one."""
        length = self._max_length
        for index, sequence in enumerate(document.sequences):
            kept = slice(length if self._truncates else None)
            ids = np.array(sequence[kept], np.int32)
            weights = None if document.weights is None else np.array(document.weights[index][kept], np.float32)
            if len(sequence) > length:
                self._note_overlong(place, len(sequence), has_unscored=bool((ids < 0).any()))
            for start in range(0, len(ids) - 1, length - 1):
                span = slice(start, start + length)
                if (ids[span][1:] >= 0).any():
                    # Copies, so that a row which waits for a pack does not keep all of its document in memory.
                    yield Tokens(ids[span].copy(), None if weights is None else weights[span].copy(), document.group_id)

    def _note_overlong(self, place: str, tokens: int, *, has_unscored: bool) -> None:
        if self._truncates:
            self.findings.setdefault(
                "truncated",
                f"Training documents are truncated to max_length={self._max_length}. The first is {place}, which "
                f"loses {tokens - self._max_length:,} tokens.",
            )
        elif has_unscored:
            self.findings.setdefault(
                "split",
                f"Training documents are split at max_length={self._max_length}, so the later part of an answer does "
                f"not see its prompt. The first is {place}. Raise max_length to avoid that.",
            )

    def _note_unscored(self, place: str) -> None:
        advice = " Raise max_length if their answers were cut off." if self._truncates else ""
        self.findings.setdefault(
            "unscored",
            f"Some training documents have nothing to score, and are left out. The first is {place}.{advice}",
        )


def as_prompt(row: Row) -> dict[str, Any]:
    """As the cache gives it."""
    return _labelled(row.tokens.ids) | {COLUMNS_KEY: row.tokens.columns}


def _labelled(ids: np.ndarray) -> dict[str, Any]:
    labels = np.where(ids < 0, IGNORE_INDEX, ids)
    labels[:1] = IGNORE_INDEX
    return {"input_ids": np.where(ids < 0, ~ids, ids), "labels": labels}


def collate(rows: Iterable[Row], *, packing: bool, has_groups: bool) -> dict[str, Tensor]:
    """All rows get the same keys. ``has_groups`` asks for ``group_id`` even where none of these has one."""
    rows = list(rows) or [Row(Tokens(np.zeros(0, np.int32), None), 0)]  # which the collator makes a placeholder of
    has_groups |= any(row.tokens.group_id is not None for row in rows)
    has_weights = any(row.tokens.weights is not None for row in rows)
    documents = []
    for row in rows:
        ids, weights, group_id, *_ = row.tokens
        document = _labelled(ids)
        if has_weights:
            document["loss_weights"] = np.ones(len(ids), np.float32) if weights is None else weights
        if has_groups:
            document["group_id"] = ~row.document if group_id is None else group_id
        documents.append(document)
    return (collate_packed if packing else collate_padded)(documents)
