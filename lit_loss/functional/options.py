"""The checks that options share. Each names the option, what it takes and what it was given."""

import operator
from typing import Any, get_args


def check_whole_number(name: str, value: Any, lowest: int) -> None:
    try:
        is_valid = operator.index(value) >= lowest and not isinstance(value, bool)
    except TypeError:
        is_valid = False
    if not is_valid:
        raise ValueError(f"{name} must be an integer of at least {lowest}, but is {value!r}.")


def check_choice(name: str, value: Any, choices: Any) -> None:
    """``choices`` is a ``Literal``."""
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, but is {value!r}.")
