"""Reading a record as a prompt for reinforcement learning, which needs no answer and keeps all of its columns."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from lit_loss.data.notes import Findings
from lit_loss.data.records.bodies import Completion, Text, alpaca_prompt, answer_of, chat_with_settings
from lit_loss.data.records.fields import Fields, checked_text
from lit_loss.data.records.kinds import KINDS, MEDIA, Record, RecordReader, holds_messages, shortened
from lit_loss.data.records.messages import Chat, Message, read_messages
from lit_loss.data.records.pairs import has_sides
from lit_loss.data.records.tokens import Tokens, read_tokens

_OF_TOKENS = ("input_ids", *KINDS["input_ids"])
_FOR_SUPERVISED_LOSSES = ("loss_weights", "group_id", "kto_tag")


class PromptReader(RecordReader):
    """A ``Text`` is a prompt alone. In a ``Chat``, only a reference answer has a weight, and it is the last message."""

    def recognize(self, records: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        return iter(records)

    @property
    def gives_pairs(self) -> bool:
        return False

    def read(self, given: Any, findings: Findings) -> Record:
        if isinstance(given, str):
            return Record(Text(checked_text(given, "text")), columns=_as_json({"text": given}, findings))
        if not isinstance(given, Mapping):
            is_chat = isinstance(given, list) and given and isinstance(given[0], Mapping)
            given = {"messages" if is_chat else "input_ids": given}
        fields, columns = self._fields(given), {}
        body = self._prompt(fields, findings)
        for key, value in given.items():
            name = str(key).strip().lower()
            if name in MEDIA and value is not None:
                findings.add(f"`{key}` is left out, since a prompt can only be text here")
            elif not (isinstance(body, Tokens) and name in _OF_TOKENS):
                columns[str(key)] = value
        for name in _FOR_SUPERVISED_LOSSES:
            if name in fields:
                findings.add(f"`{fields.key(name)}` reaches the rewards like any other column, and does nothing else")
        for theirs in self._of_records.values():
            if theirs.strip().lower() not in {str(key).strip().lower() for key in given}:
                findings.add(f"`columns` names `{theirs}`, but there is no such key")
        return Record(body, columns=_as_json(columns, findings))

    def _prompt(self, fields: Fields, findings: Findings) -> Text | Completion | Chat | Tokens:
        if self.pairs is False and has_sides(fields) and (self.prefers_sides or self._is_only_a_pair(fields)):
            chosen = self._pair(fields, findings)
            return _answered(chosen) if isinstance(chosen, Chat) else chosen  # type: ignore[return-value]
        kind = self._kind_of_prompt(fields)
        if kind == "input_ids":
            return Tokens([_prompt_if_unmarked(ids) for ids in read_tokens(fields).sequences], None)
        if kind == "text":
            return Text(fields.text("text"))
        is_whole_chat, answer = kind in ("messages", "conversations"), []
        if is_whole_chat:
            messages = read_messages(fields.structure(kind), kind, self._of_messages, findings)
        elif kind == "output":
            messages = alpaca_prompt(fields)
            answer = [] if (output := _answer_text(fields, "output")) is None else [answer_of(output)]
        elif holds_messages(fields, "prompt") or holds_messages(fields, "completion"):
            messages = self._turn(fields, "prompt", findings)
            if holds_messages(fields, "completion"):
                answer = self._turn(fields, "completion", findings)
            elif (completion := _answer_text(fields, "completion")) is not None:
                answer = [answer_of(completion)]
        else:
            prompt, completion = fields.text("prompt"), _answer_text(fields, "completion")
            return Text(prompt) if completion is None else Completion(prompt, completion)
        if not messages or not (messages[-1].content.strip() or len(messages) > 1 or answer):
            return Text("")
        messages = [replace(message, weight=0.0) for message in messages + answer]
        chat = chat_with_settings(messages, fields, findings, wraps_tools=kind in ("conversations", "output"))
        return _answered(chat) if is_whole_chat or answer else chat

    def _kind_of_prompt(self, fields: Fields) -> str:
        """The kinds that have an answer come first, in the order that they have in supervised training."""

        def has(name: str) -> bool:  # a table has every column in every row
            return name in fields and not (isinstance(value := fields.peek(name), str) and not value)

        asks = has("instruction") or has("input")
        choices = [
            ("input_ids", has("input_ids")),
            ("messages", has("messages")),
            ("completion", has("completion") and "prompt" in fields),
            ("conversations", has("conversations")),
            ("output", has("instruction") and has("output")),
            ("completion", has("prompt")),
            ("output", asks),
            ("text", "text" in fields),
            ("completion", "prompt" in fields),
            ("output", "instruction" in fields or "input" in fields),
        ]
        if kind := next((kind for kind, fits in choices if fits and kind in self._kinds), None):
            return kind
        needed = "`prompt`, `messages`, `conversations`, `instruction`, `text` or `input_ids`"
        if self._kinds != list(KINDS):
            names = ({"completion": "prompt", "output": "instruction"}.get(kind, kind) for kind in self._kinds)
            needed = " or ".join(f"`{self.columns.get(name, name)}`" for name in names) + ", as `columns` says"
        filled = [key for key, value in fields.given.items() if value is not None]
        raise ValueError(
            f"a prompt needs {needed}, but it has only {shortened(filled)}. Name your own with `columns`: "
            "{instruction: question} asks it in a chat, and {prompt: question} gives the text as it is"
        )


def _answered(chat: Chat) -> Chat:
    """With the last message as the reference answer, if it is the assistant's."""
    *earlier, last = chat.messages
    if last.role == "assistant" and not earlier:
        raise ValueError("its only message is the assistant's, so there is no prompt. Add the question")
    messages: list[Message] = [replace(message, weight=0.0) for message in earlier]
    return replace(chat, messages=[*messages, replace(last, weight=float(last.role == "assistant"))])


def _answer_text(fields: Fields, name: str) -> str | None:
    """A reference answer may be a number. One of any other type is only a column."""
    value = fields.peek(name)
    return fields.text(name) if isinstance(value, str) else str(value) if isinstance(value, Real) else None


def _prompt_if_unmarked(ids: list[int]) -> list[int]:
    """A row in which every token would be scored has no marks, so it is all prompt."""
    return [~token for token in ids] if min(ids) >= 0 else ids


def _as_json(columns: dict[str, Any], findings: Findings) -> str:
    """JSON, so that the values are the same from the cache as from a stream, and reading them runs no code."""

    def converted(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        findings.add(f"a column holds a value of the type {type(value).__name__}, which the rewards get as a string")
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)

    try:
        return json.dumps(columns, default=converted)
    except TypeError as error:
        raise ValueError(f"a column cannot be stored for the rewards: {error}") from None
