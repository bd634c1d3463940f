"""From a record to a document: token ids, of which those that are not scored are stored as ``~id``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lit_loss.data.files import MAX_RECORD_CHARACTERS
from lit_loss.data.tokenizer import Tokenizer
from lit_loss.functional.cross_entropy import IGNORE_INDEX

_KINDS = ("input_ids", "messages", "completion", "text")  # the first that a record has says what it is
_ROLES = ("system", "developer", "user", "assistant", "tool")


def plain_text(record: Any) -> str | None:
    """The record's text, if it is all to be scored. Such texts can be tokenized many at a time."""
    if isinstance(record, Mapping) and _kind(record) == "text":
        return _string(record, "text")
    return _string({"text": record}, "text") if isinstance(record, str) else None


def text_document(ids: list[int], tokenizer: Tokenizer, *, add_end: bool) -> list[int]:
    return [*tokenizer.first_ids, *ids, *[tokenizer.end_id] * add_end] if ids else []


def other_document(record: Any, tokenizer: Tokenizer, *, add_end: bool) -> list[int]:
    """The document of a record that is no plain text."""
    record = record if isinstance(record, Mapping) else {"input_ids": record}
    kind = _kind(record)
    if kind == "input_ids":
        return _tokenized(record)
    if kind == "messages":
        return _chat(record, tokenizer)
    prompt, completion = (tokenizer.encode(_string(record, key)) for key in ("prompt", "completion"))
    return [*(~i for i in (*tokenizer.first_ids, *prompt)), *completion, *[tokenizer.end_id] * add_end]


def _kind(record: Mapping[str, Any]) -> str:
    for kind in _KINDS:
        if record.get(kind) is not None:
            return kind
    raise ValueError(
        f"it needs `text`, `prompt` and `completion`, `messages` or `input_ids`, but its keys are {list(record)}"
    )


def _string(record: Mapping[str, Any], key: str) -> str:
    value = record.get(key)
    if not isinstance(value, str):
        raise ValueError(f"`{key}` must be a string, but is {'missing' if value is None else type(value).__name__}")
    if len(value) > MAX_RECORD_CHARACTERS:
        raise ValueError(f"`{key}` has more than {MAX_RECORD_CHARACTERS:,} characters. Split it")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"`{key}` holds half a character, {value[error.start]!a}") from None
    return value


def _tokenized(record: Mapping[str, Any]) -> list[int]:
    ids = np.asarray(record["input_ids"])
    labels, kept = (ids if record.get(key) is None else np.asarray(record[key]) for key in ("labels", "attention_mask"))
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < 2**31)):
        raise ValueError("it must be a string, a mapping, or one row of token ids")
    if labels.shape != ids.shape or kept.shape != ids.shape or ((labels != ids) & (labels != IGNORE_INDEX)).any():
        raise ValueError(f"its `labels` must be its `input_ids` or {IGNORE_INDEX}, unshifted, and any mask as long")
    if weights := [key for key in ("loss_weights", "token_scales", "group_id", "sample_id") if key in record]:
        raise ValueError(f"`{weights[0]}` would be lost in the cache. Use a DataLoader with lit_loss.data's collators")
    document = np.where(labels == IGNORE_INDEX, ~ids.astype(np.int64), ids)
    return (document if kept is ids else document[kept != 0]).tolist()


def _chat(record: Mapping[str, Any], tokenizer: Tokenizer) -> list[int]:
    messages = record["messages"]
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError("`messages` must be a list of objects with `role` and `content`")
    for number, message in enumerate(messages, start=1):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise ValueError(f"message {number} must be an object with `content` and a `role` among {_ROLES}")
        if not (message.get("tool_calls") and message.get("content") is None):
            _string(message, "content")
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("no message is the assistant's, so there is nothing to learn")
    ids, scored = tokenizer.encode_chat(messages, record.get("tools"))
    return [token if is_scored else ~token for token, is_scored in zip(ids, scored, strict=True)]
