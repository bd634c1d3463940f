"""Rewards that read a rollout's text."""

import re
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

from lit_loss.mixins.grpo.rewards import Rollouts

_NUMBER = r"-?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])\.\d+)"
# A minus after an operand is a subtraction or a range, and no sign.
_NUMBER_IN_TEXT = re.compile(rf"(?:(?<![\w)])|(?!-)){_NUMBER}")
# What stands before a denominator, an exponent or a radicand, none of which is the value of its expression.
_BEFORE_A_PART = re.compile(r"(?:/|\^[{(]?|\}\{|\de\+?|\de-|(?:sqrt|√)[{(]?)\s*$")
# Other ways to write a minus and a thousands separator, a dollar sign after a minus, and the power of a unit.
_SPELLINGS = {
    "\N{MINUS SIGN}": "-",
    r"\{,\}|,\\!": ",",
    r"\\?\$(?=[\d.])": "",
    r"(?<=[A-Za-z])(\}?)\^(?:\d|\{\d\})": r"\1",
}
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# A line with words and with more text below it is a Markdown heading, and not GSM8K's mark of the answer.
_AFTER_HASHES = re.compile(r"####\s*+(.*+(?=\s*\Z)|[^A-Za-z\n]++$)", re.MULTILINE)
_BOX = "\\boxed{"


class AnswerReward:
    r"""A reward: 1 if a rollout's final answer is the reference's, and 0 otherwise.

    A text's final answer is in its last ``<answer>`` tags, in its last ``\boxed{}``, or after its last ``####``, and is
    otherwise the whole text. The two agree if they are equal but for white space. If the reference's is a number, they
    also agree if the last number in the rollout's equals it, and is no denominator, exponent or radicand.

    Args:
        column: The column that holds the reference, with dots for the keys of an object, as in
            ``"reward_model.ground_truth"``. By default the record's ``answer``, or else its reference answer.
    """

    def __init__(self, column: str | None = None) -> None:
        self.column = column

    def __call__(self, rollouts: Rollouts) -> list[float]:
        pairs = zip(rollouts.completion_texts, self._references(rollouts), rollouts.prompt_texts, strict=True)
        return [float(_agree(_final(text), self._checked(reference, prompt))) for text, reference, prompt in pairs]

    def _references(self, rollouts: Rollouts) -> list[Any]:
        if self.column is None:
            texts = rollouts.answer_texts
            given = _listed(rollouts.batch.get("answer", texts))
            return [text if value in (None, "") else value for value, text in zip(given, texts, strict=True)]
        name, *keys = [self.column] if self.column in rollouts.batch else self.column.split(".")
        values = _listed(rollouts.batch[name])
        for key in keys:
            values = [value.get(key) if isinstance(value, Mapping) else None for value in values]
        return values

    def _checked(self, reference: Any, prompt: str) -> str:
        if isinstance(reference, float):  # whose shortest form may have an exponent
            reference = f"{Decimal(repr(reference)):f}"
        if not isinstance(reference, str | Real) or not (final := _final(str(reference))):
            where = "an `answer` column or a reference answer" if self.column is None else f"`{self.column}`"
            raise ValueError(
                f"The prompt {prompt[-100:]!r} needs a text or a number in {where}, but has {reference!r:.60}. "
                "Give every record one, and name its column as AnswerReward's `column`."
            )
        return final


class FormatReward:
    """A reward: 1 if a rollout's whole text, without the white space around it, matches a pattern, and 0 otherwise.

    Args:
        pattern: A regular expression, in which a dot also matches a line break.
    """

    def __init__(self, pattern: str) -> None:
        try:
            self.pattern = re.compile(pattern, re.DOTALL)
        except re.error as error:
            raise ValueError(f"FormatReward's pattern {pattern!r} is no regular expression: {error}.") from None

    def __call__(self, rollouts: Rollouts) -> list[float]:
        return [float(self.pattern.fullmatch(text.strip()) is not None) for text in rollouts.completion_texts]


def _listed(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _final(text: str) -> str:
    """Each mark narrows what the one before has left, since a box may stand inside the tags."""
    text = [text, *_TAGGED.findall(text)][-1]
    if _BOX in text:
        text, depth = text.rpartition(_BOX)[2], 1
        for place, character in enumerate(text):
            if not (depth := depth + (character == "{") - (character == "}")):
                return text[:place].strip()
    return [text, *_AFTER_HASHES.findall(text)][-1].strip()


def _agree(found: str, reference: str) -> bool:
    """Digits with a zero in front, such as a Sudoku's, are a text."""
    if "".join(found.split()) == "".join(reference.split()):
        return True
    for spelling, plain in _SPELLINGS.items():
        found, reference = (re.sub(spelling, plain, text) for text in (found, reference))
    if not re.fullmatch(_NUMBER, reference) or re.match(r"0\d", reference):
        return False
    *_, last = None, *_NUMBER_IN_TEXT.finditer(found)
    if last is None or _BEFORE_A_PART.search(found[: last.start()]):
        return False
    return Decimal(last[0].replace(",", "")) == Decimal(reference.replace(",", ""))
