"""A record on its way to tokens, and the document that it becomes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

Span = tuple[list[int], float]  # ids, and their weight in the loss


@dataclass(slots=True)
class Document:
    """One record's tokens: one sequence, none if the record is empty, two for a pair, or several for some chats."""

    sequences: list[list[int]]  # an id that is not scored is stored as `~id`
    weights: list[list[float]] | None = None  # one for each id; None if all are 1
    group_id: int | None = None
    columns: str | None = None  # for a prompt, its record as JSON

    @classmethod
    def of(cls, sequences: list[list[Span]]) -> "Document":
        sequences = [spans for spans in sequences if any(ids for ids, _ in spans)]
        document = cls([])
        for spans in sequences:
            document.sequences.append([])
            for ids, weight in spans:
                document.sequences[-1] += ids if weight else [~i for i in ids]
        if any(weight not in (0, 1) for spans in sequences for _, weight in spans):
            document.weights = [[weight for ids, weight in spans for _ in ids] for spans in sequences]
        return document

    def times(self, factor: float) -> "Document":
        """With every token's weight multiplied."""
        if not factor:
            return Document([[min(i, ~i) for i in ids] for ids in self.sequences], None, self.group_id)
        weights = self.weights or [[1.0] * len(ids) for ids in self.sequences]
        return Document(self.sequences, [[factor * weight for weight in row] for row in weights], self.group_id)


def prompt_length(ids: list[int]) -> int:
    """The tokens of a prompt's sequence that come before its reference answer, if it has one."""
    return next((place for place, token in enumerate(ids) if token >= 0), len(ids))


@dataclass(slots=True)
class Plan:
    """A record before it is tokenized, so that the texts of many can go to the tokenizer in one call."""

    texts: list[str]
    parse_markers: bool
    finish: Callable[[Mapping[str, list[int]]], Document]  # from the ids of each text
