"""For one answer, the prompt that inference gives the model, and the text that the model should write after it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lit_loss.data.chats.template import ANSWER, QUESTION, RESULT, THINKING_SWITCHES, Template, Written
from lit_loss.data.records.messages import Call, Message

_LONGEST_BLOCK = 80
_TWO_LAST_MARKERS = re.compile(r"(<[^<>]+>)[^<>]*<[^<>]+>\s*$")


def prompt_and_answer(
    template: Template, messages: Sequence[Written], tools: list[Any], options: Mapping[str, Any], said: Message
) -> tuple[str, str]:
    """For the last of these messages, which is ``said``. The answer's text runs to the end of what the template writes.

    An answer with reasoning would come from a model whose thinking is on, unless the user has said otherwise.
    """
    reasoning, reply = template.reasoning_and_reply(said)
    exchange = _Exchange(template, messages[:-1], tools, options)
    prompt, answer = exchange.split(messages[-1], reasoning)
    if answer is not None and shows_reasoning(answer, reasoning, reply):
        return prompt, answer
    if reasoning:
        names = [name for name in THINKING_SWITCHES if name in template.variables_read]
        switches = [given[name] for given in (options, template.variables) for name in names if name in given]
        thinking, thinking_prompt, reasoned = exchange, prompt, answer
        if names and not switches:
            thinking = replace(exchange, options={**options, **THINKING_SWITCHES})
            thinking_prompt, reasoned = thinking.split(messages[-1], reasoning)
        if reasoned is not None and not shows_reasoning(reasoned, reasoning, reply):
            is_off = bool(switches) and not switches[0]
            reasoned = None if is_off else thinking.with_reasoning(thinking_prompt, reasoned, reasoning)
        if reasoned is not None:
            return thinking_prompt, reasoned
        if answer is None:  # the reasoning has no place, which the caller notes
            prompt, answer = exchange.split(template.with_parts(messages[-1], "", reply), "")
    if answer is None:
        raise ValueError(
            f"the chat template writes message {len(messages)} otherwise than its generation prompt starts it, so the "
            "answer's tokens cannot be told. Set `chat_template` to a copy in which the two agree"
        )
    return prompt, answer


def shows_reasoning(answer: str, reasoning: str, reply: str) -> bool:
    """Whether an answer's text holds the reasoning, and not merely a reply that repeats it."""
    reasoning = reasoning.strip()
    return not reasoning or answer.count(reasoning) > reply.count(reasoning)


@dataclass
class _Exchange:
    """The messages before an answer, as a template writes them under some options."""

    template: Template
    before: Sequence[Written]
    tools: list[Any]
    options: Mapping[str, Any]

    def split(self, answer: Written, reasoning: str) -> tuple[str, str | None]:
        """The prompt, and the answer's text if that can be told."""
        prompt = self.template.render(self.before, self.tools, self.options, asks=True)
        whole = self.template.render([*self.before, answer], self.tools, self.options)
        text = _after(prompt, whole, reasoning, self.template.reasoning_tag)
        return prompt, self._after_last_question(answer, reasoning) if text is None else text

    def with_reasoning(self, prompt: str, answer: str, reasoning: str) -> str | None:
        """Put reasoning where the model generates it, for a template that only writes answers as they look later."""
        if not (tag := self.template.reasoning_tag):
            return self._with_block_of_a_call(answer, reasoning)
        opening, closing, text = f"<{tag}>", f"</{tag}>", reasoning.strip("\n")
        block, start = _last_block(prompt, tag), len(answer) - len(answer.lstrip())
        if block and not _is_open(block):
            return None
        if empty := re.match(rf"(\s*{opening}\n?|)\s*?(\n?{closing})", answer):
            return empty[1] + text + empty[2] + answer[empty.end() :]
        return None if closing in answer else f"{answer[:start]}{opening}\n{text}\n{closing}\n\n{answer[start:]}"

    def _with_block_of_a_call(self, answer: str, reasoning: str) -> str | None:
        """Some templates write reasoning only before a tool call, which shows the markers that go around it."""
        (call,) = self.template.written([Message("assistant", "", calls=[Call("f", {"x": ANSWER})])])
        try:
            asked = self._ending(asks=True)
            bare, reasoned = (self._ending(self.template.with_parts(call, text, "")) for text in ("", RESULT))
        except ValueError:
            return None
        if asked is None or bare is None or reasoned is None or not bare.startswith(asked):
            return None
        rest = bare.removeprefix(asked)
        block = reasoned.removeprefix(asked).removesuffix(rest)
        return (
            block.replace(RESULT, reasoning) + answer if RESULT in block and reasoned == asked + block + rest else None
        )

    def _ending(self, *answers: Written, asks: bool = False) -> str | None:
        """What the template writes after the text of the message that is answered."""
        chat = [*self.before[:-1], _with_text(self.before[-1], QUESTION), *answers]
        _, found, text = self.template.render(chat, self.tools, self.options, asks=asks).rpartition(QUESTION)
        return text if found else None

    def _after_last_question(self, answer: Written, reasoning: str) -> str | None:
        """Some templates rewrite earlier text once an answer follows, so compare from the last message's end."""
        template = self.template
        asked, answered = self._ending(asks=True), self._ending(answer)
        if asked is None or answered is None:
            return None
        if (found := _after(asked, answered, reasoning, template.reasoning_tag)) is not None:
            return found
        # That end may change too, or be followed by instructions. Then look for the generation prompt itself.
        unasked = self._ending() or ""
        opener = asked.removeprefix(unasked).lstrip() if asked.startswith(unasked) else ""
        if opener and opener in answered:
            start = answered.index(opener)
            has_instructions = unasked.startswith(answered[:start]) and template.writes_after_chat
            instructions = unasked[start:] if has_instructions else ""
            return _after(opener, answered[start:].removesuffix(instructions), reasoning, template.reasoning_tag)
        if reasoning:
            return None
        # The generation prompt may open a reasoning block in markers of the model's own, which a written answer lacks.
        reasoned = self._ending(answer | template.reasoning_keys(RESULT)) or ""
        if reasoned.startswith(asked + RESULT):
            return reasoned.removeprefix(asked + RESULT)
        written = (self._ending(*template.written([Message("assistant", ANSWER)])) or "").partition(ANSWER)[0]
        # After a tool's result, a written answer may carry on the turn of the call, with no header of its own.
        carries_on = self.before[-1]["role"] == "tool" and written == unasked
        header = written if carries_on else _before_empty_block(asked, written)
        return answered[len(header) :] if header is not None and answered.startswith(header) else None


def _before_empty_block(asked: str, written: str) -> str | None:
    """A generation prompt up to the whole empty block that it ends in, given what comes before a written answer."""
    if asked.startswith(written) and len(re.findall("<[^<>]+>", asked[len(written) :])) == 2:
        return written
    block = _TWO_LAST_MARKERS.search(asked)
    is_block = block and re.search("(?i)think|thought|reason", block[1]) and block[1] not in written
    return asked[: block.start()] if block and is_block else None


def _after(prompt: str, whole: str, reasoning: str, tag: str | None) -> str | None:
    """What follows the prompt in the whole text, where the two agree but for a reasoning block or white space.

    The prompt and the result together hold at most one reasoning block, and that is closed.
    """
    opening, closing, block = f"<{tag}>", f"</{tag}>", _last_block(prompt, tag)
    if whole.startswith(prompt):
        reply = whole[len(prompt) :]
        if block is None:  # a template may write an empty block before content that has its own
            return re.sub(rf"\A(\s*){opening}\s*{closing}\s*(?={opening})", r"\1", reply) if tag else reply
        if not reply.lstrip().startswith(opening) and (closing in reply or not _is_open(block)):
            return reply
    else:
        header = prompt[: block.start() if block else None].rstrip()
        if not whole.startswith(header):
            return None
        reply = whole[len(header) :]
    reply = reply.lstrip()
    if block is None:
        return reply
    newline = "\n" * prompt.endswith("\n")
    has_block = reply.startswith((opening, closing)) and closing in reply
    reply = reply.partition(closing)[2] if has_block else 2 * newline + reply
    if not _is_open(block):
        return reply.lstrip("\n")
    return reasoning.strip("\n") + newline + closing + reply  # the model has to close what the prompt has opened


def _last_block(prompt: str, tag: str | None) -> re.Match[str] | None:
    """The reasoning block, open or empty, in which a prompt ends."""
    if not tag:
        return None
    pattern = re.compile(rf"(?:<{tag}>\s*(?:</{tag}>)?|</{tag}>)\s*$")
    return pattern.search(prompt, max(len(prompt) - _LONGEST_BLOCK, 0))


def _is_open(block: re.Match[str]) -> bool:
    return "</" not in block[0]


def _with_text(message: Written, text: str) -> Written:
    return message | {"content": [{"type": "text", "text": text}] if isinstance(message["content"], list) else text}
