"""A row as the model will see it, with the scored tokens marked."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from lit_loss.data.records import SIDES
from lit_loss.data.tokenizer import Tokenizer
from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.mixins.grpo.columns import COLUMNS_KEY

_LONGEST_VALUE = 100
_OPEN, _CLOSE = "\u27e6", "\u27e7"
LEGEND = f"Scored tokens are between {_OPEN} and {_CLOSE}."
PROMPT_LEGEND = f"A reference answer is between {_OPEN} and {_CLOSE}. The model sees only what comes before it."


def shown(item: Mapping[str, Any], number: int, source: str, tokenizer: Tokenizer) -> str:
    """A row, or both rows of a pair."""
    place = f"{number} of {source}" if source else str(number)
    if COLUMNS_KEY in item:
        return _shown_prompt(item, f"Prompt {place}", tokenizer)
    if "input_ids" in item:
        return _shown_row(item, f"Row {place}", tokenizer)
    return "\n\n".join(_shown_row(item[side], f"Pair {place}, {side}", tokenizer) for side in SIDES)


def _shown_prompt(batch: Mapping[str, Any], title: str, tokenizer: Tokenizer) -> str:
    """From a batch of one row, with its columns as the rewards get them."""
    row = _shown_row({key: batch[key] for key in ("input_ids", "labels")}, title, tokenizer, scored="in the answer")
    values = {name: json.dumps(value, ensure_ascii=False) for name, value in batch[COLUMNS_KEY][0].items()}
    return "\n".join(
        [
            row,
            *(
                f"  {name}: {text[:_LONGEST_VALUE]}{'...' * (len(text) > _LONGEST_VALUE)}"
                for name, text in values.items()
            ),
        ]
    )


def _shown_row(row: Mapping[str, Tensor], title: str, tokenizer: Tokenizer, *, scored: str = "scored") -> str:
    row = {key: values.flatten() for key, values in row.items()}  # a stream's comes as a batch of one
    ids, is_scored = row["input_ids"].tolist(), row["labels"] != IGNORE_INDEX
    weights = (is_scored * row.get("loss_weights", 1)).tolist()
    # Records that came as ids may be of another vocabulary.
    spell = tokenizer.spell if max(ids, default=0) < tokenizer.vocab_size else _as_numbers
    whole, text, so_far, end = spell(ids), "", "", 0
    for weight, run in groupby(weights):
        end += len(list(run))
        # From the row's start each time, since a tokenizer drops the space before the first token that it decodes.
        spelt = spell(ids[:end])
        if not whole.startswith(spelt):  # the run ends inside a character, which is shown with the next
            spelt = spelt.rstrip("\ufffd")
        part, so_far = spelt[len(so_far) :], spelt
        text += f"{_OPEN}{part}{_CLOSE}{'' if weight == 1 else f'(weight {weight:g})'}" if weight else part
    group = int(row["group_id"][0]) if "group_id" in row else -1
    facts = f"{len(ids):,} tokens, {int(is_scored.sum()):,} {scored}" + (f", group {group}" if group >= 0 else "")
    return f"--- {title}: {facts} ---\n{text}"


def _as_numbers(ids: Sequence[int]) -> str:
    return "".join(f"[{token}]" for token in ids)
