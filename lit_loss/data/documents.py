"""From records to documents, many at a time, since a pretrained tokenizer works on many texts in parallel."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lit_loss.data.notes import Notes
from lit_loss.data.records import other_document, plain_text, text_document
from lit_loss.data.tokenizer import Tokenizer


@dataclass
class Document:
    """One record's tokens: one sequence, none if the record is empty, or several for some chats."""

    sequences: list[list[int]]  # an id that is not scored is stored as `~id`
    weights: list[list[float]] | None = None  # one for each id; None if all are 1
    group_id: int | None = None


class Encoder:
    """Turns one source's records into documents. ``notes`` counts what the user should hear of."""

    def __init__(self, tokenizer: Tokenizer, *, add_end: bool = True) -> None:
        self.tokenizer, self.add_end, self.notes = tokenizer, add_end, Notes()

    def encode(self, records: Sequence[tuple[str, Any]]) -> list[Document]:
        """A document for each place and record. A bad one raises a ValueError that starts with its place."""
        documents = []
        for place, record in records:
            try:
                if (text := plain_text(record)) is None:
                    ids = other_document(record, self.tokenizer, add_end=self.add_end)
                else:
                    ids = text_document(self.tokenizer.encode(text), self.tokenizer, add_end=self.add_end)
            except ValueError as error:
                raise ValueError(f"{place}: {error}.") from None
            documents.append(Document([ids] if ids else []))
        return documents

    def identity(self, place: str, record: Any) -> bytes:
        """Equal for copies of a record, and found without tokenizing it."""
        return hashlib.blake2b(repr(plain_text(record) or record).encode(), digest_size=8).digest()
