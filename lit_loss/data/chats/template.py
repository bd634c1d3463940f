"""A chat template, and the form in which it wants its messages. That is found by trying, never by the model's name."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any

from jinja2 import TemplateError, UndefinedError

from lit_loss.data.chats.jinja import compiled, last_literal, names_read
from lit_loss.data.records.messages import Call, Message, as_function

Written = dict[str, Any]  # a message as the template gets it

THINKING_SWITCHES: dict[str, Any] = {"enable_thinking": True, "thinking": True}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_TAG_NAME = r"((?:\w+:)?(?:think|thinking|thought|reasoning))"


def stand_in(*label: str | int) -> str:
    """A text to look for in a template's output, which neither escaping nor trimming alters."""
    return f"zq{'x'.join(map(str, label))}qz"


QUESTION, ANSWER, RESULT = (stand_in(label) for label in "qar")


def some_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
    return {"name": name, "description": "x", "parameters": parameters}


@dataclass(frozen=True)
class _CallForm:
    arguments_as_text: bool = False
    needs_ids: bool = False
    no_text_as_none: bool = False  # the content beside a call, if it is empty


class Template:
    """Renders as transformers does, but without copying the chat for each call.

    Args:
        source: The Jinja text.
        variables: What it can read beside the chat, such as ``eos_token``.
        today: What it takes for the present.
    """

    _unasked = ""  # until it has been looked for

    def __init__(self, source: str, variables: Mapping[str, Any], today: datetime) -> None:
        self.source, self.variables = source, dict(variables)
        self._fixed = {"tools": None, "documents": None, "strftime_now": today.strftime}
        try:
            self.variables_read, self.keys_read = names_read(source)
        except TemplateError as error:
            raise ValueError(f"The chat template is not valid Jinja: {_one_line(error)}.") from None
        self._unasked = self._unasked_prompt()

    def render(
        self, messages: Sequence[Written], tools: list[Any], options: Mapping[str, Any], *, asks: bool = False
    ) -> str:
        """With ``asks``, the text ends in the generation prompt."""
        chat = {"messages": list(messages), "add_generation_prompt": asks, **({"tools": tools} if tools else {})}
        try:
            text = compiled(self.source).render({**self._fixed, **self.variables, **options, **chat})
        except Exception as error:  # a template is a program, and raises what it likes
            advice = "Change the record, or set `chat_template` to another template"
            if isinstance(error, UndefinedError) and (unset := re.fullmatch(r"'(\w+)' is undefined", str(error))):
                advice = f"Set `{unset[1]}` in `chat_template_kwargs`, or set `chat_template` to another template"
            raise ValueError(f"the chat template refuses it: {_one_line(error)}. {advice}") from None
        return text if asks else text.removesuffix(self._unasked)

    def written(self, messages: Sequence[Message]) -> list[Written]:
        """The messages in the form that this template shows."""
        has_calls = any(message.calls for message in messages)
        return self._written(messages, self._call_form if has_calls else _CallForm())

    def written_tools(self, tools: list[Any]) -> list[Any]:
        return [*map(as_function, tools)] if tools and self._needs_wrapped_tools else tools

    def try_out(self, *messages: Message, tools: Sequence[Any] = ()) -> str:
        """The text of these messages, or nothing if the template refuses them."""
        return self._attempt(self.written(messages), list(tools))

    @cached_property
    def reasoning_tag(self) -> str | None:
        """The name of the tags between which the template expects reasoning, if it knows any."""
        found = re.search(f"</{_TAG_NAME}>", self.source) or re.search(f"<{_TAG_NAME}>", self.source)
        return found and found[1]

    @cached_property
    def writes_after_chat(self) -> bool:
        """Whether more follows the last answer than the closing that an earlier one has too."""
        return self._writes_after_chat()

    def _writes_after_chat(self) -> bool:
        chat = [Message("user", QUESTION), Message("assistant", ANSWER)]
        last, earlier = (self.try_out(*messages).partition(ANSWER)[2] for messages in (chat, [*chat, chat[0]]))
        return not earlier.startswith(last)

    def reasoning_and_reply(self, message: Message) -> tuple[str, str]:
        """An answer's two parts, also where its content holds both."""
        content = message.content
        starts_with_think = content.lstrip().startswith("<think>")  # as data has it, whatever the model's own tag is
        tag = "think" if starts_with_think else self.reasoning_tag
        # Without a block that starts the content, a closing tag is reasoning only to a template that looks for it.
        if message.reasoning or not tag or f"</{tag}>" not in content:
            return message.reasoning, content
        reasoning, _, reply = content.partition(f"</{tag}>")
        return reasoning.lstrip().removeprefix(f"<{tag}>").strip("\n"), reply.lstrip("\n")

    def reasoning_keys(self, reasoning: str) -> Written:
        """Under each name that templates have for it."""
        return dict.fromkeys(_REASONING_KEYS, reasoning) if reasoning or self._needs_reasoning_key else {}

    def with_parts(self, answer: Written, reasoning: str, reply: str) -> Written:
        """The answer with this reasoning and this reply in place of its own."""
        answer = {key: value for key, value in answer.items() if key not in _REASONING_KEYS}
        if reasoning and self._shows_reasoning_part:
            return answer | {"content": _as_parts(reasoning, reply)}
        answer |= self.reasoning_keys(reasoning)
        is_none = not reply and "tool_calls" in answer and answer["content"] is None
        return answer if is_none else self._with_content(answer, reply)

    def _unasked_prompt(self) -> str:
        """The generation prompt, if the template writes it after every chat, as LLaDA's does. It ends no answer."""
        ending = last_literal(self.source)
        if not ending.strip():
            return ""
        question = Message("user", QUESTION)
        asked, answered = self.try_out(question), self.try_out(question, Message("assistant", ANSWER))
        return ending if answered.startswith(asked + ANSWER) and self._writes_after_chat() else ""

    def _written(self, messages: Sequence[Message], form: _CallForm) -> list[Written]:
        written, unanswered, calls_so_far = [], [], 0
        for message in messages:
            role = "system" if message.role == "developer" and not self._shows_developer else message.role
            one = self._with_content({**message.extras, "role": role}, message.content)
            if role == "assistant":
                one = self._with_reasoning(one, message)
                unanswered = [_written_call(call, form, calls_so_far + n) for n, call in enumerate(message.calls)]
                calls_so_far += len(unanswered)
                one |= {"tool_calls": unanswered} if unanswered else {}
                one |= {"content": None} if unanswered and form.no_text_as_none and not one["content"] else {}
            elif role == "tool" and unanswered and form.needs_ids:
                call = _answered_call(one, unanswered)
                unanswered = [other for other in unanswered if other is not call]
                one = {"tool_call_id": call["id"], "name": call["function"]["name"]} | one
            written.append(one)
        return written

    def _with_reasoning(self, answer: Written, message: Message) -> Written:
        reasoning, reply = self.reasoning_and_reply(message)
        # A block stays in the content if the template finds it there by itself, or has no other place for it.
        if message.reasoning or (reply != message.content and self._wants_block_apart):
            return self.with_parts(answer, reasoning, reply)
        return self.reasoning_keys("") | answer

    def _with_content(self, message: Written, text: str) -> Written:
        return message | {"content": [{"type": "text", "text": text}] if self._needs_parts else text}

    def _attempt(self, messages: Sequence[Written], tools: list[Any] | None = None, **options: Any) -> str:
        """A template that is made for tool use may refuse any chat without tools."""
        for offered in [tools] if tools else [[], [as_function(some_tool("f"))]]:
            with suppress(ValueError):
                return self.render(messages, offered, options)
        return ""

    @cached_property
    def _needs_parts(self) -> bool:
        """As some templates of models that also take images do."""
        as_text, as_parts = (
            self._attempt([{"role": "user", "content": content}])
            for content in (QUESTION, [{"type": "text", "text": QUESTION}])
        )
        return QUESTION not in as_text and QUESTION in as_parts

    @cached_property
    def _shows_developer(self) -> bool:
        first = self._with_content({"role": "developer"}, RESULT)
        return RESULT in self._attempt([first, *self.written([Message("user", QUESTION)])])

    @cached_property
    def _wants_block_apart(self) -> bool:
        """Whether the template has a place for reasoning, and does not move a block in the content there by itself."""
        if not (self._shows_reasoning_key or self._shows_reasoning_part):
            return False
        question = self._with_content({"role": "user"}, QUESTION)
        inline = self._with_content({"role": "assistant"}, f"<think>{RESULT}</think>{ANSWER}")
        as_given, apart = (
            "".join(self._attempt([question, answer], **THINKING_SWITCHES).split())
            for answer in (inline, self.with_parts(inline, RESULT, ANSWER))
        )
        return as_given != apart

    @cached_property
    def _shows_reasoning_key(self) -> bool:
        """Some templates show reasoning only before a tool call, or only when thinking is switched on."""
        for answer in (Message("assistant", ANSWER), Message("assistant", "", calls=[Call("f", {})])):
            question, written = self.written([Message("user", QUESTION), answer])
            if RESULT in self._attempt([question, written | self.reasoning_keys(RESULT)], **THINKING_SWITCHES):
                return True
        return False

    @cached_property
    def _shows_reasoning_part(self) -> bool:
        """As Mistral's do. Others print a list of parts as Python would, or join its texts."""
        answer = {"role": "assistant", "content": _as_parts(RESULT, ANSWER)}
        text = self._attempt([self._with_content({"role": "user"}, QUESTION), answer])
        is_marked = bool(text.partition(RESULT)[2].partition(ANSWER)[0].strip())
        return (
            is_marked and ANSWER in text and "type" not in text.partition(QUESTION)[2] and not self._shows_reasoning_key
        )

    @cached_property
    def _needs_reasoning_key(self) -> bool:
        """Whether the template refuses an answer that lacks it, even if there is no reasoning."""
        question, answer = (self._with_content({"role": role}, ANSWER) for role in ("user", "assistant"))
        with_keys = answer | dict.fromkeys(_REASONING_KEYS, "")
        return not self._attempt([question, answer]) and bool(self._attempt([question, with_keys]))

    @cached_property
    def _needs_wrapped_tools(self) -> bool:
        question, tool = Message("user", QUESTION), some_tool(RESULT)
        return RESULT not in self.try_out(question, tools=[tool])

    @cached_property
    def _call_form(self) -> _CallForm:
        """The first form in which a call comes out whole, and not as Python would print it.

        Some templates know a call only by a content of None, and otherwise drop it or add an empty answer after it.
        """
        call = Message("assistant", "", calls=[Call("f", {"x": ANSWER})])
        messages = [Message("user", QUESTION), call, Message("tool", RESULT)]
        forms = [_CallForm(as_text, needs_ids) for needs_ids, as_text in product((False, True), repeat=2)]
        for shown, form in product((messages, messages[:2]), forms):
            lengths = {}
            for variant in (form, replace(form, no_text_as_none=True)):
                text = self._attempt(self._written(shown, variant), [as_function(some_tool("f"))])
                if ANSWER in text and str(call.calls[0].arguments) not in text:
                    lengths[variant] = len(text)
            if lengths:
                shortest = min(lengths, key=lengths.__getitem__)
                return replace(shortest, needs_ids=form.needs_ids or "tool_call_id" in self.source)
        return _CallForm()


def _as_parts(reasoning: str, reply: str) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": reply}]


def _answered_call(result: Written, calls: list[dict[str, Any]]) -> dict[str, Any]:
    """The call that a result names by its id or its function, or else the first. Results may come in any order."""
    by_id = [call for call in calls if call["id"] == result.get("tool_call_id")]
    by_name = [call for call in calls if call["function"]["name"] == result.get("name")]
    return (by_id or by_name or calls)[0]


def _written_call(call: Call, form: _CallForm, number: int) -> dict[str, Any]:
    arguments = call.arguments
    if form.arguments_as_text:
        arguments = call.written or json.dumps(arguments, ensure_ascii=False)
    numbered = {"id": f"call{number:05}"} if form.needs_ids else {}  # nine letters and digits, as Mistral's demand
    return {**numbered, **call.extras, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".!")
