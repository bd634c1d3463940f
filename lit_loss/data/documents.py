"""From records to documents, many at a time, since a pretrained tokenizer works on many texts in parallel."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from lit_loss.data.chats import ChatEncoder
from lit_loss.data.notes import Findings, Notes
from lit_loss.data.pairs import LeftOut, joined
from lit_loss.data.plans import Document, Plan
from lit_loss.data.records import Chat, Completion, Pair, Record, RecordReader, Text, Tokens
from lit_loss.data.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 200_000
_RECORD_OVERHEAD = 100  # in characters, so that a batch of very short records stays small too

Body = Text | Completion | Chat | Tokens | Pair
Ids = Mapping[bool, Mapping[str, list[int]]]  # each text's, by whether its markers are read as such


@dataclass
class _Batch:
    places: list[str] = field(default_factory=list)
    # A plain text waits as it is. There may be billions, and most of their time would go into making plans.
    waiting: list[str | tuple[Record, Plan]] = field(default_factory=list)
    characters: int = 0


class Encoder:
    """Turns one source's records into documents. ``notes`` counts what the user should hear of.

    Args:
        tokenizer: Makes the ids.
        add_end: Whether a text or completion is followed by the end token.
        parse_markers: Whether special tokens that a text, prompt or completion spells out are read as such.
        columns: The user's own key for some of ours.
        pairs: The DataModule's option.
        chats: Writes the chats. By default, with the tokenizer's template.
    """

    reader_class = RecordReader

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        add_end: bool = True,
        parse_markers: bool = False,
        columns: Mapping[str, str] | None = None,
        pairs: bool | None = None,
        chats: ChatEncoder | None = None,
    ) -> None:
        self.tokenizer, self.add_end, self.parse_markers = tokenizer, add_end, parse_markers
        self.reader = self.reader_class(columns, pairs=pairs)
        self.chats, self.notes = chats or ChatEncoder(tokenizer), Notes()

    @property
    def fingerprint(self) -> str:
        """Of all that decides a record's tokens."""
        options = self.add_end, self.parse_markers, sorted(self.reader.columns.items())
        pairs = () if self.reader.pairs is None else (self.reader.pairs,)  # so that older caches keep their names
        return repr((self.tokenizer.fingerprint, self.chats.fingerprint, options, *pairs))

    def encode(self, records: Iterable[tuple[str, Any]]) -> list[Document]:
        """A document for each place and record. A bad one raises a ValueError that starts with its place."""
        batches = self._batches(records)
        return [document for batch in batches for document in self._documents(batch, self._tokenized(batch))]

    def in_batches(self, records: Iterable[tuple[str, Any]]) -> Iterator[list[Document]]:
        """The same, holding only a few at a time."""
        # A pretrained tokenizer lets go of Python's lock, so it works on one batch while the next is being read.
        with ThreadPoolExecutor(1) as worker:
            started = ((batch, worker.submit(self._tokenized, batch)) for batch in self._batches(records))
            for (batch, ids), _ in pairwise(chain(started, [(_Batch(), Future())])):
                yield self._documents(batch, ids.result())

    def identity(self, place: str, record: Any) -> bytes:
        """Equal for copies of a record, whatever their format and weights, and found without tokenizing."""
        try:
            body = self.reader.read(record, Findings()).body
        except (ValueError, RecursionError) as error:
            raise _at(place, error) from None
        return hashlib.blake2b(ascii(_said(body)).encode(), digest_size=8).digest()

    def is_plain_text(self, place: str, given: Any) -> bool:
        """Whether a record is a text and says nothing more. It is noted as if it had been encoded."""
        return isinstance(self._planned(place, given), str)

    def _batches(self, records: Iterable[tuple[str, Any]]) -> Iterator[_Batch]:
        batch = _Batch()
        for place, given in records:
            waiting = self._planned(place, given)
            batch.places.append(place)
            batch.waiting.append(waiting)
            batch.characters += _RECORD_OVERHEAD + (len(waiting) if isinstance(waiting, str) else _size(*waiting))
            if batch.characters >= _CHARACTERS_AT_ONCE:
                yield batch
                batch = _Batch()
        yield batch

    def _planned(self, place: str, given: Any) -> str | tuple[Record, Plan]:
        findings = Findings()
        try:
            record = self.reader.read(given, findings)
            waiting: str | tuple[Record, Plan]
            says_more = record.weight != 1 or record.group_id is not None or record.columns is not None
            if isinstance(record.body, Text) and not says_more:
                waiting = self._checked(record.body.text, findings)
            else:
                waiting = record, self._plan(record.body, findings)
        except (ValueError, RecursionError) as error:
            raise _at(place, error) from None
        self.notes.add_all(findings, place)
        return waiting

    def _plan(self, body: Body, findings: Findings) -> Plan:
        if isinstance(body, Pair):
            return self._plan_pair(body, findings)
        if isinstance(body, Tokens):
            return Plan([], False, lambda _: Document(body.sequences, body.weights))
        if isinstance(body, Chat):
            return self.chats.plan(body, findings)
        parse = self.parse_markers
        if isinstance(body, Text):
            return Plan([self._checked(body.text, findings)], parse, lambda ids: self._text(ids[body.text]))
        texts = [self._checked(text, findings) for text in (body.prompt, body.completion)]
        if self.tokenizer.starts_a_word:  # so the completion alone would gain a space
            return Plan([], parse, lambda _: self._completion(*self.tokenizer.encode_pair(*texts, parse_markers=parse)))
        return Plan(texts, parse, lambda ids: self._completion(ids[body.prompt], ids[body.completion]))

    def _plan_pair(self, pair: Pair, findings: Findings) -> Plan:
        if pair.fault:
            findings.add(pair.fault)
            return Plan([], False, lambda _: Document([]))
        sides = pair.chosen, pair.rejected
        chosen, rejected = (self._plan(side, findings) for side in sides)
        together = all(self.chats.scores(side, pair.shared_messages) for side in sides if isinstance(side, Chat))
        return Plan(
            chosen.texts + rejected.texts,
            chosen.parse_markers,
            lambda ids: joined(
                chosen.finish(ids),
                rejected.finish(ids),
                start_together=together,
                row_per_answer=self.chats.row_per_answer,
            ),
        )

    def _checked(self, text: str, findings: Findings) -> str:
        if not self.parse_markers and (marker := self.tokenizer.spelt_marker(text)):
            findings.add(
                f"the text spells out {marker}, which stays plain text. To read it as that special token, set "
                "parse_special_tokens=True"
            )
        return text

    def _text(self, ids: list[int]) -> Document:
        return Document([[*self._start_for(ids), *ids, *self._end_for(ids)]] if ids else [])

    def _completion(self, prompt: list[int], completion: list[int]) -> Document:
        context = [*self._start_for(prompt or completion), *prompt]
        return Document.of([[(context, 0.0), (completion + self._end_for(completion), 1.0)]])

    def _start_for(self, ids: list[int]) -> list[int]:
        """Nothing if the text has spelt it out. The same goes for the end."""
        first = list(self.tokenizer.first_ids)
        return [] if self.parse_markers and ids[: len(first)] == first else first

    def _end_for(self, ids: list[int]) -> list[int]:
        is_spelt = self.parse_markers and ids and ids[-1] in self.tokenizer.stop_ids
        return [self.tokenizer.end_id] if self.add_end and not is_spelt else []

    def _tokenized(self, batch: _Batch) -> Ids:
        texts: dict[bool, dict[str, None]] = {False: {}, True: {}}  # each once, however many records share it
        for waiting in batch.waiting:
            if isinstance(waiting, str):
                texts[self.parse_markers][waiting] = None
            else:
                texts[waiting[1].parse_markers].update(dict.fromkeys(waiting[1].texts))
        return {
            parse: dict(zip(own, self.tokenizer.encode_many([*own], parse_markers=parse) if own else [], strict=True))
            for parse, own in texts.items()
        }

    def _documents(self, batch: _Batch, ids: Ids) -> list[Document]:
        documents, unknown = [], self.tokenizer.unknown_id
        for place, waiting in zip(batch.places, batch.waiting, strict=True):
            if isinstance(waiting, str):
                document, is_ours = self._text(ids[self.parse_markers][waiting]), True
            else:
                record, plan = waiting
                document, is_ours = self._finished(place, plan, ids), not isinstance(record.body, Tokens)
                document.group_id, document.columns = record.group_id, record.columns
                document = document if record.weight == 1 else document.times(record.weight)
            if unknown is not None and is_ours and any(unknown in s or ~unknown in s for s in document.sequences):
                self.notes.add("the tokenizer has no token for some characters, and writes its unknown token", place)
            documents.append(document)
        return documents

    def _finished(self, place: str, plan: Plan, ids: Ids) -> Document:
        try:
            return plan.finish(ids[plan.parse_markers])
        except LeftOut as finding:
            self.notes.add(str(finding), place)
            return Document([])
        except ValueError as error:
            raise _at(place, error) from None


def _said(body: Body) -> Any:
    if isinstance(body, Pair):
        return {"chosen": _said(body.chosen), "rejected": _said(body.rejected)}
    if isinstance(body, Chat):
        calls = [[(call.name, call.arguments) for call in message.calls] for message in body.messages]
        return [(m.role, m.content, m.reasoning) for m in body.messages], calls
    if isinstance(body, Tokens):
        return [[max(i, ~i) for i in ids] for ids in body.sequences]
    return body.text if isinstance(body, Text) else body.prompt + body.completion


def _size(record: Record, plan: Plan) -> int:
    body = record.body
    if record.columns is not None and not isinstance(body, Tokens):
        return len(record.columns)
    if isinstance(body, Pair):
        return sum(map(len, plan.texts)) or len(str(_said(body)))
    if isinstance(body, Chat):
        return sum(map(len, plan.texts or (message.content for message in body.messages)))
    return sum(map(len, body.sequences if isinstance(body, Tokens) else vars(body).values()))


def _at(place: str, error: Exception) -> ValueError:
    return ValueError(f"{place}: {'it is nested too deeply' if isinstance(error, RecursionError) else error}.")
