"""A pair as tokens: one document of two sequences, which stay together from there to the batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lit_loss.data.plans import Document
from lit_loss.data.records import SIDES

OVERLONG_ADVICE = 'Raise max_length, or set overlong="truncate" to cut the ends off their answers.'


class LeftOut(Exception):
    """The two sides can't be compared. The message is a finding."""


def joined(chosen: Document, rejected: Document, *, start_together: bool, row_per_answer: bool = False) -> Document:
    """``start_together`` says that each side's first scored token is the first after the prompt."""
    sides = chosen, rejected
    if any(len(side.sequences) > 1 for side in sides):
        if row_per_answer:
            raise ValueError(
                "an answer of several turns needs several rows, or a diffusion model would see the later turns, but "
                'each side of a pair must be one. Set scored_turns="last"'
            )
        raise ValueError(
            "an answer of several turns needs several rows under this chat template, but each side of a pair must "
            'be one. Set scored_turns="last", or `chat_template` to one that writes every turn alike'
        )
    if not all(side.sequences for side in sides):
        raise LeftOut("an answer has no tokens, so the pair is left out")
    sequences = [side.sequences[0] for side in sides]
    if _ids(sequences[0]) == _ids(sequences[1]):
        raise LeftOut("`chosen` and `rejected` are the same, so the pair is left out")
    weights = [side.weights[0] if side.weights else [1.0] * len(side.sequences[0]) for side in sides]
    starts = [next((place for place, token in enumerate(ids) if token >= 0), None) for ids in sequences]
    if start_together and starts[0] is not None and starts[1] is not None:
        # One prompt may be longer by a token that the other's answer merges with, or by an empty reasoning block.
        start, ends = min(starts[0], starts[1]), (starts[0], starts[1])
        if sequences[0][:start] != sequences[1][:start]:
            raise ValueError(
                "the chat template gives its two answers different prompts, as it may if only one has reasoning. "
                "Set its switch for all records, as in chat_template_kwargs={enable_thinking: true}"
            )
        for ids, row, end in zip(sequences, weights, ends, strict=True):
            ids[start:end], row[start:end] = _ids(ids[start:end]), [row[end]] * (end - start)
    return Document(sequences, weights if any(side.weights for side in sides) else None)


def collate_pairs(
    collate: Callable[[list[Any]], dict[str, Tensor]], pairs: Sequence[Mapping[str, Any]]
) -> dict[str, dict[str, Tensor]]:
    return {side: collate([pair[side] for pair in pairs]) for side in SIDES}


def check_one_kind(kinds: Sequence[tuple[str, bool]]) -> bool:
    """Whether these sources, by their names, hold pairs. Their batches go to one loss, so all must, or none."""
    names = {has_pairs: name for name, has_pairs in reversed(kinds)}
    if len(names) > 1:
        raise ValueError(
            f"The records of {names[True]} are pairs, but those of {names[False]} are not read as pairs. If they have "
            "`chosen` and `rejected` too, set pairs=True. Otherwise leave them out, or set pairs=False to train on "
            "the chosen answers alone."
        )
    return True in names


def _ids(stored: list[int]) -> list[int]:
    return [max(token, ~token) for token in stored]
