"""Reading a record as a prompt for reinforcement learning, which needs no answer and keeps all of its columns."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from numbers import Real
from typing import Any

from lit_loss.data.notes import Findings
from lit_loss.data.records.bodies import Completion, NoAnswer, Text, alpaca_prompt, answer_of, chat_with_settings
from lit_loss.data.records.fields import Fields, checked_text
from lit_loss.data.records.kinds import (
    KINDS,
    MEDIA,
    RECORDS_FOR_KIND,
    Record,
    RecordReader,
    as_mapping,
    holds_messages,
    shortened,
)
from lit_loss.data.records.messages import Chat, Message, read_messages
from lit_loss.data.records.pairs import has_sides
from lit_loss.data.records.tokens import Tokens, read_tokens

_OF_TOKENS = ("input_ids", *KINDS["input_ids"])
_FOR_SUPERVISED_LOSSES = ("loss_weights", "group_id", "kto_tag")


class AnswerText(Text):
    """A text that is a reference answer. Its prompt is the start token, or without one the text's first token."""


class PromptReader(RecordReader):
    """A ``Text`` is a prompt alone. In a ``Chat``, only a reference answer has a weight, and it is the last message.

    Some records can be a prompt or hold an answer: a text, unmarked ids, and a chat that goes on after an answer.
    ``prompts`` says which. While it is None they hold answers, as in version 0.1.0, and the user is told.
    """

    prompts: bool | None = None

    def recognize(self, records: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """A source holds prompts if one of its first records can be nothing else."""
        rest, first = iter(records), []
        for place, given in islice(rest, RECORDS_FOR_KIND if self.prompts is None else 0):
            first.append((place, given))
            if not isinstance(given, str) and self._has_no_answer(self._fields(as_mapping(given))):
                self.prompts = True
                break
        return chain(first, rest)

    def read_like(self, other: RecordReader) -> str:
        self.prompts = getattr(other, "prompts", None)
        return super().read_like(other) + f"prompts={self.prompts}"

    @property
    def gives_pairs(self) -> bool:
        return False

    def read(self, given: Any, findings: Findings) -> Record:
        if isinstance(given, str):
            text = self._text(checked_text(given, "text"), findings)
            return Record(text, columns=_as_json({"text": given}, findings))
        given = as_mapping(given)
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
        if self.pairs is False and has_sides(fields) and (self.prefers_sides or self._has_no_answer(fields)):
            chosen = self._pair(fields, findings)
            return _answered(chosen) if isinstance(chosen, Chat) else chosen  # type: ignore[return-value]
        kind = self._kind_of_prompt(fields)
        if kind == "input_ids":
            return Tokens([self._row(ids, findings) for ids in read_tokens(fields).sequences], None)
        if kind == "text":
            return self._text(fields.text("text"), findings)
        is_whole_chat, answer = kind in ("messages", "conversations"), []
        if is_whole_chat:
            messages = read_messages(fields.structure(kind), kind, self._of_messages, findings)
            messages = self._to_last_answer(messages, findings) if kind == "messages" else messages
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

    def _text(self, text: str, findings: Findings) -> Text:
        reading = "the text is read as a reference answer, so the model generates from one token alone"
        return Text(text) if not text or self._is_prompt(reading, findings) else AnswerText(text)

    def _row(self, ids: list[int], findings: Findings) -> list[int]:
        """A row in which every token would be scored has no marks."""
        if min(ids) >= 0:
            reading = "`input_ids` are read as a reference answer, so the model generates from their first token alone"
            return [~token for token in ids] if self._is_prompt(reading, findings) else ids
        if max(ids) < 0:
            self._is_prompt("no token is labelled, so the row is left out", findings)
        return ids

    def _to_last_answer(self, messages: list[Message], findings: Findings) -> list[Message]:
        end = max((place + 1 for place, message in enumerate(messages) if message.role == "assistant"), default=0)
        reading = "the chat's last answer is read as the reference answer, and the messages after it are left out"
        return messages if end in (0, 1, len(messages)) or self._is_prompt(reading, findings) else messages[:end]

    def _is_prompt(self, other_reading: str, findings: Findings) -> bool:
        if self.prompts is None:
            findings.add(
                f"{other_reading}. If such a record is a prompt as a whole, set prompts=True. To keep this reading "
                "without a warning, set prompts=False"
            )
        return bool(self.prompts)

    def _kind_of_prompt(self, fields: Fields) -> str:
        """The kinds that have an answer come first, in the order that they have in supervised training."""
        with suppress(NoAnswer):
            if not self.prompts and self._kind(fields) == "text" and fields.peek("text"):
                return "text"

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
