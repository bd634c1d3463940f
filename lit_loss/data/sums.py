"""The task of the GRPO configs: write a number as a sum of two, as in ``7352=4121+3231``.

A prompt has many answers, so no digit is likely at first. But its columns are independent, so two passes suffice.
"""

import random
import re
from functools import cache

from lit_loss.data.text import TextDataModule
from lit_loss.mixins.grpo import Rollouts

DIGITS = 4
HELD_OUT = 500
ANSWERS_PER_NUMBER = 4
_SUM = re.compile(rb"(\d+)=(\d+)\+(\d+)")


class Sums(TextDataModule):
    """Numbers with sums that carry nothing, drawn uniformly. Validation and testing each have numbers of their own."""

    def __init__(self, batch_size: int = 64, global_batch_size: int | None = None) -> None:
        records = _records()
        super().__init__(
            val_dataset=records[:HELD_OUT],
            test_dataset=records[HELD_OUT : 2 * HELD_OUT],
            dataset=records[2 * HELD_OUT :],
            add_end_token=False,
            max_length=3 * DIGITS + 3,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
        )
        self.save_hyperparameters(logger=False)


@cache
def _records() -> list[dict[str, str]]:
    rng = random.Random(0)
    numbers = [f"{number:0{DIGITS}}" for number in rng.sample(range(10**DIGITS), 10**DIGITS)]
    return [_record(number, rng) for number in numbers + numbers[2 * HELD_OUT :] * (ANSWERS_PER_NUMBER - 1)]


def _record(number: str, rng: random.Random) -> dict[str, str]:
    first = "".join(str(rng.randint(0, int(digit))) for digit in number)
    return {"prompt": f"{number}=", "completion": f"{first}+{int(number) - int(first):0{DIGITS}}"}


def is_right(row: list[int]) -> bool:
    """Whether a row of ids, after its start token, is a true equation."""
    match = _SUM.fullmatch(bytes(row[1:])) if max(row[1:]) < 256 else None
    return match is not None and int(match[1]) == int(match[2]) + int(match[3])


def adds_up(rollouts: Rollouts) -> list[bool]:
    """The task's reward: 1 for a true equation, and 0 for anything else."""
    return [is_right(row) for row in rollouts.input_ids.tolist()]
