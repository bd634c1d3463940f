"""From records to documents, many at a time, since a pretrained tokenizer works on many texts in parallel."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

from lit_loss.data.chats import ChatEncoder
from lit_loss.data.chats.encoder import Plan, Span
from lit_loss.data.notes import Findings, Notes
from lit_loss.data.records import Chat, Completion, Record, RecordReader, Text, Tokens
from lit_loss.data.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 200_000
_RECORD_OVERHEAD = 50  # in characters, so that a batch of very short records stays small too


@dataclass
class Document:
    """One record's tokens: one sequence, none if the record is empty, or several for some chats."""

    sequences: list[list[int]]  # an id that is not scored is stored as `~id`
    weights: list[list[float]] | None = None  # one for each id; None if all are 1
    group_id: int | None = None


@dataclass
class _Waiting:
    place: str
    record: Record
    plan: Plan | None  # None for a record that is tokenized already
    findings: Findings


class Encoder:
    """Turns one source's records into documents. ``notes`` counts what the user should hear of.

    Args:
        tokenizer: Makes the ids.
        add_end: Whether a text or completion is followed by the end token.
        parse_markers: Whether special tokens that a text, prompt or completion spells out are read as such.
        columns: The user's own key for some of ours.
        chats: Writes the chats. By default, with the tokenizer's template.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        add_end: bool = True,
        parse_markers: bool = False,
        columns: Mapping[str, str] | None = None,
        chats: ChatEncoder | None = None,
    ) -> None:
        self.tokenizer, self.add_end, self.parse_markers = tokenizer, add_end, parse_markers
        self.reader, self.chats, self.notes = RecordReader(columns), chats or ChatEncoder(tokenizer), Notes()

    @property
    def fingerprint(self) -> str:
        """Of all that decides a record's tokens."""
        options = self.add_end, self.parse_markers, sorted(self.reader.columns.items())
        return repr((self.tokenizer.fingerprint, self.chats.fingerprint, options))

    def encode(self, records: Iterable[tuple[str, Any]]) -> list[Document]:
        """A document for each place and record. A bad one raises a ValueError that starts with its place."""
        return [document for documents in self.in_batches(records) for document in documents]

    def in_batches(self, records: Iterable[tuple[str, Any]]) -> Iterator[list[Document]]:
        """The same, holding only a few at a time."""
        # A pretrained tokenizer lets go of Python's lock, so it works on one batch while the next is being read.
        with ThreadPoolExecutor(1) as worker:
            started = ((batch, worker.submit(self._tokenized, batch)) for batch in self._planned(records))
            for (batch, ids), _ in pairwise(chain(started, [([], Future())])):
                yield [self._document(waiting, ids.result()) for waiting in batch]

    def identity(self, place: str, record: Any) -> bytes:
        """Equal for copies of a record, whatever their format and weights, and found without tokenizing."""
        body = self._read(place, record, Findings()).body
        said: Any
        if isinstance(body, Chat):
            calls = [[(call.name, call.arguments) for call in message.calls] for message in body.messages]
            said = [(m.role, m.content, m.reasoning) for m in body.messages], calls
        elif isinstance(body, Tokens):
            said = [[max(i, ~i) for i in ids] for ids in body.sequences]
        else:
            said = body.text if isinstance(body, Text) else body.prompt + body.completion
        return hashlib.blake2b(ascii(said).encode(), digest_size=8).digest()

    def is_plain_text(self, place: str, given: Any) -> bool:
        """Whether a record is a text and says nothing more. It is noted as if it had been encoded."""
        findings = Findings()
        record = self._read(place, given, findings)
        if not isinstance(record.body, Text) or record != Record(record.body):
            return False
        self._plan(record.body, findings)
        self.notes.add_all(findings, place)
        return True

    def _read(self, place: str, given: Any, findings: Findings) -> Record:
        try:
            return self.reader.read(given, findings)
        except (ValueError, RecursionError) as error:
            raise _at(place, error) from None

    def _plan(self, body: Text | Completion | Chat | Tokens, findings: Findings) -> Plan | None:
        if isinstance(body, Tokens):
            return None
        if isinstance(body, Chat):
            return self.chats.plan(body, findings)
        texts = [body.text] if isinstance(body, Text) else [body.prompt, body.completion]
        for marker in () if self.parse_markers else filter(None, map(self.tokenizer.spelt_marker, texts)):
            findings.add(
                f"the text spells out {marker}, which stays plain text. To read it as that special token, set "
                "parse_special_tokens=True"
            )
            break
        if isinstance(body, Text):
            return Plan(
                texts, self.parse_markers, lambda ids: self._framed([], ids[body.text]) if ids[body.text] else []
            )
        if self.tokenizer.starts_a_word:  # so the completion alone would gain a space
            return Plan(
                [],
                False,
                lambda _: self._framed(*self.tokenizer.encode_pair(*texts, parse_markers=self.parse_markers), True),
            )
        return Plan(texts, self.parse_markers, lambda ids: self._framed(ids[body.prompt], ids[body.completion], True))

    def _framed(self, context: list[int], target: list[int], has_prompt: bool = False) -> list[list[Span]]:
        """With the ids that start and end a document, unless the text has spelt them out."""
        first, last = list(self.tokenizer.first_ids), [self.tokenizer.end_id] * self.add_end
        if self.parse_markers:
            first = [] if (context or target)[: len(first)] == first else first
            last = [] if target and target[-1] in self.tokenizer.stop_ids else last
        return [[(first, float(not has_prompt)), (context, 0.0), (target + last, 1.0)]]

    def _planned(self, records: Iterable[tuple[str, Any]]) -> Iterator[list[_Waiting]]:
        batch, size = [], 0
        for place, given in records:
            findings = Findings()
            try:
                record = self.reader.read(given, findings)
                plan = self._plan(record.body, findings)
            except (ValueError, RecursionError) as error:
                raise _at(place, error) from None
            batch.append(_Waiting(place, record, plan, findings))
            size += _RECORD_OVERHEAD + (sum(map(len, plan.texts)) if plan and plan.texts else _size(record.body))
            if size >= _CHARACTERS_AT_ONCE:
                yield batch
                batch, size = [], 0
        yield batch

    def _tokenized(self, batch: list[_Waiting]) -> dict[bool, dict[str, list[int]]]:
        """Each distinct text's ids, by whether its markers are read as such."""
        ids = {}
        for parse in (False, True):
            plans = (w.plan for w in batch if w.plan is not None and w.plan.parse_markers == parse)
            texts = list(dict.fromkeys(text for plan in plans for text in plan.texts))
            found = self.tokenizer.encode_many(texts, parse_markers=parse) if texts else []
            ids[parse] = dict(zip(texts, found, strict=True))
        return ids

    def _document(self, waiting: _Waiting, ids: Mapping[bool, Mapping[str, list[int]]]) -> Document:
        record, plan, unknown = waiting.record, waiting.plan, self.tokenizer.unknown_id
        if plan is None:
            assert isinstance(record.body, Tokens)
            document = Document(record.body.sequences, record.body.weights)
        else:
            sequences = plan.finish(ids[plan.parse_markers])
            if unknown is not None and any(unknown in span for spans in sequences for span, _ in spans):
                waiting.findings.add("the tokenizer has no token for some characters, and writes its unknown token")
            document = _joined(sequences)
        self.notes.add_all(waiting.findings, waiting.place)
        document.group_id = record.group_id
        return document if record.weight == 1 else _weighted(document, record.weight)


def _joined(sequences: list[list[Span]]) -> Document:
    sequences = [spans for spans in sequences if any(ids for ids, _ in spans)]
    document = Document([])
    for spans in sequences:
        document.sequences.append([])
        for ids, weight in spans:
            document.sequences[-1] += ids if weight else [~i for i in ids]
    if any(weight not in (0, 1) for spans in sequences for _, weight in spans):
        document.weights = [[weight for ids, weight in spans for _ in ids] for spans in sequences]
    return document


def _weighted(document: Document, factor: float) -> Document:
    if not factor:
        return Document([[min(i, ~i) for i in ids] for ids in document.sequences], None, document.group_id)
    weights = document.weights or [[1.0] * len(ids) for ids in document.sequences]
    return Document(document.sequences, [[factor * weight for weight in row] for row in weights], document.group_id)


def _size(body: Text | Completion | Chat | Tokens) -> int:
    if isinstance(body, Chat):
        return sum(len(message.content) + 1 for message in body.messages)
    if isinstance(body, Tokens):
        return sum(map(len, body.sequences))
    return sum(map(len, vars(body).values()))


def _at(place: str, error: Exception) -> ValueError:
    return ValueError(f"{place}: {'it is nested too deeply' if isinstance(error, RecursionError) else error}.")
