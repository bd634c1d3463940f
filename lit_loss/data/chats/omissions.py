"""Finding what a template leaves out of a chat.

A message's own text can't be looked for: a template may escape it, and a short one is found anywhere. So the chat is
rendered again with a stand-in for each text. Chats of one shape share the result.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from lit_loss.data.chats.answers import shows_reasoning
from lit_loss.data.chats.endings import Endings
from lit_loss.data.chats.template import Template, some_tool, stand_in
from lit_loss.data.chats.turns import Turn, turns_of
from lit_loss.data.notes import Findings
from lit_loss.data.records.messages import Call, Chat, Message, as_function

_REMEMBERED_SHAPES = 4096
_ADVICE = "Set `chat_template` to one that has a place for it"


class Omissions:
    def __init__(self, template: Template, endings: Endings) -> None:
        self._template, self._endings = template, endings
        self._by_shape: dict[Hashable, list[str]] = {}

    def check(self, chat: Chat, turns: list[Turn], findings: Findings) -> None:
        """Raise if an answer or a call would not be learnt at all, and note anything else that is lost."""
        shape = (bool(chat.tools), repr(chat.options), *map(_shape, chat.messages))
        if shape not in self._by_shape:
            if len(self._by_shape) >= _REMEMBERED_SHAPES:
                self._by_shape.clear()
            self._by_shape[shape] = list(self._left_out(_with_stand_ins(chat)))
        for part in self._by_shape[shape]:
            findings.add(f"the chat template leaves out {part}. {_ADVICE}")
        for turn in turns:
            message = chat.messages[turn.index]
            reasoning, reply = self._template.reasoning_and_reply(message)
            if not shows_reasoning(turn.answer, reasoning, reply):
                switch = "or switch its thinking on with `chat_template_kwargs`"
                findings.add(f"the chat template leaves out an answer's reasoning. {_ADVICE}, {switch}")
            if reply.strip() not in turn.answer:
                change = "leaves out the text beside a tool call" if message.calls else "changes an answer's text"
                findings.add(f"the chat template {change}")
        for message in chat.messages:
            findings.unread_keys.update(key for key in message.extras if key not in self._template.keys_read)

    def _left_out(self, chat: Chat) -> Iterator[str]:
        turns = turns_of(chat, self._template, self._endings, Findings())
        answers = {turn.index: turn.answer for turn in turns}
        text = "".join(turn.context + turn.answer for turn in turns)
        if chat.tools and stand_in("tools") not in text:
            yield "`tools`"
        for index, message in enumerate(chat.messages[: turns[-1].index + 1]):
            shown = answers.get(index, text)
            missing = [call for call in message.calls if call.name not in shown or call.arguments["x"] not in shown]
            if missing and index in answers:
                which = "`tool_calls`" if missing == message.calls else f"some of message {index + 1}'s `tool_calls`"
                raise ValueError(
                    f"the chat template leaves {which} out. Set `chat_template` to one that shows them, or write them "
                    "into `content`"
                )
            if missing:
                yield "the `tool_calls` of an answer that is only context"
            if message.content not in shown and index in answers and not message.calls:
                raise ValueError(f"the chat template leaves the answer in message {index + 1} out. {_ADVICE}")
            if message.content not in shown and not message.calls:
                yield f"a message of the role `{message.role}`"
            if message.role != "tool" and message.extras.get("name", "") not in text:
                yield "a speaker's `name`"


def _shape(message: Message) -> Hashable:
    return message.role, bool(message.content), len(message.calls), bool(message.weight), "name" in message.extras


def _with_stand_ins(chat: Chat) -> Chat:
    messages = []
    for index, message in enumerate(chat.messages):
        calls = [
            Call(stand_in("call", index, number), {"x": stand_in("value", index, number)}, None, call.extras)
            for number, call in enumerate(message.calls)
        ]
        is_named = "name" in message.extras and message.role != "tool"
        extras = message.extras | ({"name": stand_in("name", index)} if is_named else {})
        content = message.content and stand_in(index)
        messages.append(replace(message, content=content, reasoning="", calls=calls, extras=extras))
    return Chat(messages, [as_function(some_tool(stand_in("tools")))] if chat.tools else [], chat.options)
