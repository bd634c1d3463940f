"""Records with a chosen and a rejected answer: finding the prompt that the two share."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from lit_loss.data.files import Cells
from lit_loss.data.notes import Findings
from lit_loss.data.records.bodies import Completion, alpaca_prompt, answer_of, chat_of
from lit_loss.data.records.fields import Fields
from lit_loss.data.records.messages import ROLES, Chat, Message, read_messages

SIDES = ("chosen", "rejected")

_PROMPT_KEYS = ("prompt", "conversations", "messages", "instruction", "input", "question")  # the first one wins
_HUMAN, _ASSISTANT = "\n\nHuman:", "\n\nAssistant:"  # as Anthropic's hh-rlhf writes a chat
_LETTER = re.compile(r"(?=\w)[\x00-\u0dff\u1e00-\u1fff]")  # of the scripts that put spaces between words
_LONGEST_ECHO = 20  # in characters; answers may well start with a shorter prompt, as with "Hello"
_NAME_THE_PROMPT = "name it with `columns`: {{instruction: {0}}} makes a chat, and {{prompt: {0}}} joins the texts"
_OTHER_PROMPTS = "`chosen` and `rejected` differ before their answers start, so the pair is left out"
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


@dataclass
class PairReader:
    """Reads one record.

    Args:
        fields: The record.
        named: Our keys that the user's ``columns`` name.
        message_columns: The user's own keys within a message.
        findings: Hears what the user should know.
    """

    fields: Fields
    named: Collection[str]
    message_columns: Mapping[str, str]
    findings: Findings

    def read(self) -> Pair:
        keys = [key for key in _PROMPT_KEYS if key in self.fields]
        keys = [key for key in keys if key in self.named] or keys
        key = next((key for key in keys if not _is_blank(self.fields.peek(key))), None)
        has_prompt_key = bool(keys) or any(str(name).lower() in _PROMPT_KEYS for name in self.fields.given)  # as null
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
                raise ValueError(f"`{key}` must end in the message that is answered, but ends in the assistant's")
            return self._chats(prompt, sides, None if prompt else _NO_PROMPT, key)

        for name in {"messages", "conversations"} - {key}:  # beside whole chats, they are a copy of one
            self.fields.get(name)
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
        return Pair(chosen, rejected, len(chosen.messages) - len(answers[0]), fault)

    def _side(self, side: str) -> list[Message]:
        if not self._holds_messages(side):
            return [answer_of(self.fields.text(side))]
        messages = self._messages(side) or [answer_of("")]
        if not any(message.role == "assistant" for message in messages):
            raise ValueError(f"no message of `{side}` is the assistant's")
        return messages

    def _prompt(self, key: str) -> list[Message]:
        if key in ("conversations", "messages") or self._holds_messages(key):
            return self._messages(key)
        if key in ("instruction", "input"):
            return alpaca_prompt(self.fields)
        return [Message("user", self.fields.text(key))]

    def _messages(self, key: str) -> list[Message]:
        given = self.fields.structure(key)
        try:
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
