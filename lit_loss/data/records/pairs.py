"""Records with a chosen and a rejected answer: finding the prompt that the two share."""

import re
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from lit_loss.data.files import Cells
from lit_loss.data.notes import Findings
from lit_loss.data.records.bodies import Completion, alpaca_history, answer_of, chat_of
from lit_loss.data.records.fields import Fields, plain
from lit_loss.data.records.messages import ROLES, Chat, Message, read_messages, read_tools

SIDES = ("chosen", "rejected")
OPENAI_SIDES = {"chosen": "preferred_output", "rejected": "non_preferred_output"}

_PROMPT_KEYS = ("prompt", "conversations", "messages", "instruction", "input", "question")  # the first one leads
_CHAT_KEYS = ("conversations", "messages")  # beside another prompt, these are a chat for supervised training
_PARTS = ("prompt", "instruction", "input", "question", "history")
_HUMAN, _ASSISTANT = "\n\nHuman:", "\n\nAssistant:"  # as Anthropic's hh-rlhf writes a chat
_LETTER = re.compile(r"(?=\w)[\x00-\u0dff\u1e00-\u1fff]")  # of the scripts that put spaces between words
_LONGEST_ECHO = 20  # in characters; answers may well start with a shorter prompt, as with "Hello"
_NAME_THE_PROMPT = "name it with `columns`: {{instruction: {0}}} makes a chat, and {{prompt: {0}}} joins the texts"
_OTHER_PROMPTS = "`chosen` and `rejected` differ before their answers start, so the pair is left out"
_PART_UNREAD = "a part of the prompt is left unread, since `chosen` and `rejected` are whole chats without it"
_NO_PROMPT = "the prompt is empty, so the pair is left out"


@dataclass
class Pair:
    """Each side is the prompt with one of the answers."""

    chosen: Completion | Chat
    rejected: Completion | Chat
    shared_messages: int = 0  # those of the prompt, in a chat
    fault: str | None = None  # why the two can't be compared


def has_sides(fields: Fields) -> bool:
    return all(side in fields for side in SIDES)


def with_output_as_sides(fields: Fields) -> Mapping[Any, Any] | None:
    """The record with `chosen` and `rejected` for an `output` of two answers, as LLaMA-Factory once had it."""
    with suppress(ValueError):
        answers = plain(fields.structure("output"), "output")
        if isinstance(answers, list) and len(answers) == len(SIDES) and not any(side in fields for side in SIDES):
            record: Any = copy(fields.given) if isinstance(fields.given, Cells) else dict(fields.given)
            if all(isinstance(answer, str) for answer in answers):
                record.update(zip(SIDES, answers, strict=True), **{fields.key("output"): None})
                return record
    return None


@dataclass
class PairReader:
    """Reads one record.

    Args:
        fields: The record.
        named: The user's own key for some of ours.
        message_columns: The user's own keys within a message.
        findings: Hears what the user should know.
    """

    fields: Fields
    named: Mapping[str, str]
    message_columns: Mapping[str, str]
    findings: Findings
    _tools: list[Any] = field(default_factory=list, init=False)  # those that come with the prompt's messages

    def read(self) -> Pair:
        key = self._leading_key()
        pair = self._pair(key)
        if lost := self._lost_parts(pair, key):
            cause = f"`{self.fields.key(lost[0])}` would be left out of the prompt"
            if key is None or key == "input" or key not in self.named:
                raise ValueError(f"{cause}. {self._advice(key, lost[0])}")
            for name in lost:
                self.findings.add(f"`{self.fields.key(name)}` is left unread, since `columns` names another prompt")
        return pair

    def _leading_key(self) -> str | None:
        keys = [key for key in _PROMPT_KEYS if key in self.fields]
        named = {*self.named, *(("instruction", "question") if "input" in self.named else ())}  # it goes with those
        keys = [key for key in keys if key in named] or keys
        return next((key for key in keys if not _is_blank(self.fields.peek(key))), None)

    def _lost_parts(self, pair: Pair, key: str | None) -> list[str]:
        """The keys that hold a part of a prompt, but whose text the pair lacks. A copy of what it has is no loss."""
        unread = self.fields.unread()
        others = [name for name in _PARTS if name != key and name in self.fields and self.fields.key(name) in unread]
        if pair.fault or not others:
            return []
        body = pair.chosen
        prompt = body.prompt if isinstance(body, Completion) else "\n".join(m.content for m in body.messages[:-1])
        return [name for name in others if not _is_within(self._value(name), prompt)]

    def _advice(self, key: str | None, lost: str) -> str:
        """Each `columns` is tried on the record before it is advised."""
        part, lead = self.fields.key(lost), self.fields.key(key or lost)
        candidates = [{"instruction": lead}, {"instruction": part}, {"input": part}, {"prompt": part}]
        candidates += [{"instruction": lead, "input": part}, {"instruction": part, "input": lead}]
        candidates += [{"system": lead}, {"system": part}]
        if working := next((columns for columns in candidates if self._reads_all_with(columns)), None):
            written = ", ".join(f"{ours}: {theirs}" for ours, theirs in working.items())
            advice = f"To use it, add {{{written}}} to `columns`."
        else:
            advice = "To use it, write it into the prompt in the records."
        if key is None or key == "input":
            return f"{advice} Otherwise remove it from them"
        return f"{advice} To do without it, add {{{key}: {lead}}} to `columns`"

    def _reads_all_with(self, columns: dict[str, str]) -> bool:
        if any(ours in self.fields and not _is_blank(self.fields.peek(ours)) for ours in columns):
            return False  # it would take the place of a key that is in use
        sides, named = {side: self.fields.key(side) for side in SIDES}, {**self.named, **columns}
        reader = PairReader(Fields(self.fields.given, named | sides), named, self.message_columns, Findings())
        try:
            pair = reader._pair(key := reader._leading_key())
            is_whole = not (pair.fault or reader._lost_parts(pair, key) or reader.findings.texts)
        except ValueError:
            return False
        return is_whole and reader.fields.unread().keys() <= self.fields.unread().keys() - {*columns.values()}

    def _pair(self, key: str | None) -> Pair:
        has_prompt_key = any(name in self.fields for name in _PROMPT_KEYS)
        has_prompt_key |= any(str(name).lower() in _PROMPT_KEYS for name in self.fields.given)  # as null
        if any(map(self._holds_messages, SIDES)):
            return self._of_chats(key, has_prompt_key=has_prompt_key)
        if key is None:
            return self._of_whole_texts(has_prompt_key=has_prompt_key)
        if key != "prompt" or self._holds_messages(key):
            return self._of_chats(key, has_prompt_key=True)
        prompt, answers = self.fields.text(key), [self.fields.text(side) for side in SIDES]
        if len(prompt) > _LONGEST_ECHO and all(answer.startswith(prompt) for answer in answers):
            self.findings.add(
                "both answers start with the prompt, which is then there twice. If they are whole texts, remove "
                "`prompt` from the records"
            )
        return self._completions(prompt, answers)

    def _completions(self, prompt: str, answers: list[str], fault: str | None = None) -> Pair:
        self._note_empty(not all(answer.strip() for answer in answers))
        return Pair(Completion(prompt, answers[0]), Completion(prompt, answers[1]), fault=fault)

    def _of_whole_texts(self, *, has_prompt_key: bool) -> Pair:
        texts, fault = [self.fields.text(side) for side in SIDES], None
        shared = commonprefix(texts)  # noqa: RUF071, since these are no paths
        if all(text.lstrip().startswith(_HUMAN.lstrip()) for text in texts):
            before, found, after = shared.rpartition(_ASSISTANT)
            prompt = before + found
            fault = _OTHER_PROMPTS if not found or _HUMAN in after else None
        elif has_prompt_key:
            prompt, fault = "", _NO_PROMPT
        else:
            prompt = _up_to_a_word(shared, texts)
            prose = [key for key, value in self.fields.unread().items() if isinstance(value, str) and " " in value]
            advice = _NAME_THE_PROMPT.format(prose[0] if prose else "query")
            if not prompt.strip():
                raise ValueError(
                    f"it has no `prompt`, and `chosen` and `rejected` don't start alike. If another key holds the "
                    f"prompt, {advice}"
                )
            if prose:
                self.findings.add(
                    f"the prompt is taken to be the start that `chosen` and `rejected` share. If it is in "
                    f"`{prose[0]}`, {advice}"
                )
        return self._completions(prompt, [text[len(prompt) :] for text in texts], fault)

    def _of_chats(self, key: str | None, *, has_prompt_key: bool) -> Pair:
        sides = [self._side(side) for side in SIDES]
        prompt = [] if key is None else self._prompt(key)
        repeats_prompt = bool(prompt) and all(_has_message(side[:-1], prompt[-1]) for side in sides)
        if prompt and not repeats_prompt and all(side[0].role == "assistant" for side in sides):
            if _said(prompt[-1]) == _said(sides[0][-1]):  # a chat that is stored with its chosen answer
                prompt = prompt[:-1]
            elif prompt[-1].role == "assistant":
                raise ValueError(
                    f"`{key}` must end in the message that is answered, but ends in the assistant's. If both answers "
                    "carry on from that one, remove it and put its text at the start of `chosen` and of `rejected`"
                )
            return self._chats(prompt, sides, None if prompt else _NO_PROMPT, key)

        for name in {*_CHAT_KEYS} - {key}:  # beside whole chats, they are a copy of one
            stored, said = self._value(name) if name in self.fields else None, "\n".join(m.content for m in sides[0])
            if not _is_within(stored[:-1] if isinstance(stored, list) else stored, said):
                self.findings.add(_PART_UNREAD)
        if any(len(side) == 1 for side in sides):  # an answer alone, in place of the other side's last
            before = max(sides, key=len)[:-1]
            sides = [before + side if len(side) == 1 else side for side in sides]
        shortest = min(map(len, sides)) - 1
        shared = next((i for i in range(shortest) if _said(sides[0][i]) != _said(sides[1][i])), shortest)
        own, answers = sides[0][:shared], [side[shared:] for side in sides]
        if key is not None and not any(_has_message(own, message) for message in prompt):
            if self._holds_messages(key):
                own = prompt + own
            else:
                self.findings.add(f"`{key}` is left unread, since `chosen` and `rejected` are whole chats without it")
        elif not all(_has_message(sides[0], message) for message in _asked(prompt)):
            if [*map(_said, _asked(prompt)[-len(own) :])] == [*map(_said, own)]:  # the chats repeat only its end
                own = _asked(prompt)
            else:
                self.findings.add(_PART_UNREAD)
        if any(answer[0].role != "assistant" for answer in answers):
            return self._chats(own, answers, _OTHER_PROMPTS, key)
        if not own and not has_prompt_key:
            raise ValueError("its answers have no `prompt`. Name its key with `columns`, as in {prompt: query}")
        return self._chats(own, answers, None if own else _NO_PROMPT, key)

    def _chats(self, prompt: list[Message], answers: list[list[Message]], fault: str | None, key: str | None) -> Pair:
        self._note_empty(any(not (m.content.strip() or m.calls or m.reasoning) for m, *_ in answers))
        context, wraps_tools = [replace(m, weight=0.0) for m in prompt], key not in (None, "prompt", "messages")
        chosen, rejected = (
            chat_of(context + answer, self.fields, self.findings, wraps_tools=wraps_tools) for answer in answers
        )
        if self._tools:
            if chosen.tools and chosen.tools != self._tools:
                raise ValueError(f"it has `tools` both in `{key}` and beside it, and they differ. Remove one")
            chosen.tools = rejected.tools = self._tools
        return Pair(chosen, rejected, len(chosen.messages) - len(answers[0]), fault)

    def _side(self, side: str) -> list[Message]:
        if not self._holds_messages(side):
            return [answer_of(self.fields.text(side))]
        messages = self._messages(side) or [answer_of("")]
        if not any(message.role == "assistant" for message in messages):
            raise ValueError(f"no message of `{side}` is the assistant's")
        return messages

    def _prompt(self, key: str) -> list[Message]:
        if key in _CHAT_KEYS or self._holds_messages(key):
            return self._messages(key)
        parts = [self.fields.text(key)]
        if key != "prompt":  # as in Alpaca, where `question` may stand for `instruction`
            parts = [self._text("instruction"), self._text("input")]
            if not parts[0] and (question := self._text("question")).strip() not in parts[1]:
                parts[0] = question
        history = self._value("history") if "history" in self.fields else None
        is_chat = isinstance(history, list) and any(isinstance(turn, Mapping) for turn in history)
        earlier = self._messages("history") if is_chat else alpaca_history(self.fields)
        asked = Message("user", "\n".join(filter(None, parts)) or self.fields.text(key))
        return earlier if _has_message(earlier[-1:], asked) else [*earlier, asked]

    def _text(self, key: str) -> str:
        return "" if _is_blank(self.fields.peek(key)) else self.fields.text(key, default="")

    def _value(self, key: str) -> Any:
        """With the JSON in a string read, where that stands for a list or an object."""
        if key == "history" or self._holds_messages(key):
            with suppress(ValueError):
                return plain(self.fields.structure(key), key)
        return self.fields.get(key)

    def _messages(self, key: str) -> list[Message]:
        given = self.fields.structure(key)
        try:
            if key not in SIDES and isinstance(given, Mapping) and "messages" in (request := Fields(given)):  # OpenAI's
                given, self._tools = request.structure("messages"), read_tools(request.structure("tools"))
                self.findings.unread_keys.update(f"{key}.{name}" for name in request.unread())
            given = [given] if isinstance(given, Mapping) else given
            return read_messages(given, key, self.message_columns, self.findings)
        except ValueError as error:
            raise ValueError(f"in `{key}`, {error}") from None

    def _holds_messages(self, key: str) -> bool:
        value = self.fields.peek(key)
        if not isinstance(self.fields.given, Cells):  # there a string is text, whatever it looks like
            return not isinstance(value, str) and hasattr(value, "__len__")
        # Also in Python's quotes, which pandas writes. That is then refused, rather than trained on as text.
        role = "|".join(["role", "from", re.escape(self.message_columns.get("role", "role"))])
        starts_as_object = re.match(r"""\s*(\[\s*)?\{\s*["']""", value)
        has_role = rf"""["']({role})["']\s*:\s*["']({"|".join(ROLES)})["']"""
        return bool(starts_as_object and re.search(has_role, value, re.IGNORECASE))

    def _note_empty(self, is_empty: bool) -> None:
        if is_empty:
            self.findings.add("an answer of the pair is empty, so nothing but its end is scored")


def _is_blank(value: Any) -> bool:
    return hasattr(value, "__len__") and not len(value)


def _is_within(value: Any, text: str) -> bool:
    """Whether the text has all that the value says. A message says its content, and a part of that its text."""
    if isinstance(value, Mapping):
        content = Fields(value).get("content", "value", "text")
        value = list(value.values()) if content is None else content
    if isinstance(value, list):
        return all(_is_within(part, text) for part in value)
    return value is None or str(value).strip() in text


def _asked(prompt: list[Message]) -> list[Message]:
    """Without the answer that a chat may be stored with."""
    return prompt[:-1] if prompt and prompt[-1].role == "assistant" else prompt


def _said(message: Message) -> Any:
    return message.role, message.content, message.reasoning, [(call.name, call.arguments) for call in message.calls]


def _has_message(messages: list[Message], wanted: Message) -> bool:
    return any((m.role, m.content.strip()) == (wanted.role, wanted.content.strip()) for m in messages)


def _up_to_a_word(shared: str, texts: list[str]) -> str:
    """Without the word in which the texts part, nor the space before it, which a tokenizer takes as that word's."""
    end = len(shared)
    if any(_LETTER.match(text, end) for text in texts):
        while end and _LETTER.match(shared, end - 1):
            end -= 1
    return shared[:end].removesuffix(" ")
