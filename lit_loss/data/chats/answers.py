"""For one answer, the prompt that inference gives the model, and the text that the model should write after it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lit_loss.data.chats.template import ANSWER, QUESTION, REASONING_KEYS, RESULT, Template, Written

_THINKING_SWITCHES = {"enable_thinking": True, "thinking": True}
_LONGEST_BLOCK = 80


def prompt_and_answer(
    template: Template, messages: Sequence[Written], tools: list[Any], options: Mapping[str, Any], reasoning: str
) -> tuple[str, str]:
    """For the last of these messages. The answer's text runs to the end of what the template writes.

    An answer with reasoning would come from a model whose thinking is on, unless the user has said otherwise.
    """
    settings = [options]
    if reasoning and not _THINKING_SWITCHES.keys() & {*options, *template.variables}:
        settings.append({**options, **_THINKING_SWITCHES})
    found = []
    for setting in settings:
        prompt = template.render(messages[:-1], tools, setting, asks=True)
        answer = _after(prompt, template.render(messages, tools, setting), reasoning, template.reasoning_tag)
        answer = _after_last_question(template, messages, tools, setting, reasoning) if answer is None else answer
        if answer is not None:
            if reasoning.strip() in answer:
                return prompt, answer
            found.append((prompt, answer))
    if not found:
        raise ValueError(
            f"the chat template writes message {len(messages)} otherwise than its generation prompt starts it, so the "
            "answer's tokens cannot be told. Set `chat_template` to another template"
        )
    return found[0]


def _after(prompt: str, whole: str, reasoning: str, tag: str | None) -> str | None:
    """What follows the prompt in the whole text, where the two agree but for a reasoning block or white space."""
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    opening, closing = f"<{tag}>", f"</{tag}>"
    pattern = re.compile(rf"(?:{opening}\s*(?P<closed>{closing})?|(?P<lone>{closing}))\s*$")
    block = pattern.search(prompt, max(len(prompt) - _LONGEST_BLOCK, 0)) if tag else None
    header = prompt[: block.start() if block else None].rstrip()
    if not whole.startswith(header):
        return None
    reply = whole[len(header) :].lstrip()
    if block is None:
        return reply
    newline = "\n" * prompt.endswith("\n")
    has_block = reply.startswith((opening, closing)) and closing in reply
    reply = reply.partition(closing)[2] if has_block else 2 * newline + reply
    if block["closed"] or block["lone"]:
        return reply.lstrip("\n")
    return reasoning.strip("\n") + newline + closing + reply  # the model has to close what the prompt has opened


def _after_last_question(
    template: Template, messages: Sequence[Written], tools: list[Any], options: Mapping[str, Any], reasoning: str
) -> str | None:
    """Some templates write earlier text otherwise once an answer follows, so compare from the last message's end."""
    *earlier, question, answer = messages

    def ending(*more: Written) -> str | None:
        chat = [*earlier, _with_text(question, QUESTION), *more]
        _, found, text = template.render(chat, tools, options, asks=not more).rpartition(QUESTION)
        return text if found else None

    asked, answered = ending(), ending(answer)
    if asked is None or answered is None:
        return None
    if (found := _after(asked, answered, reasoning, template.reasoning_tag)) is not None:
        return found
    if reasoning:
        return None
    # The generation prompt may open a reasoning block in markers of the model's own, which a written answer lacks.
    reasoned = ending(answer | dict.fromkeys(REASONING_KEYS, RESULT)) or ""
    if reasoned.startswith(asked + RESULT):
        return reasoned.removeprefix(asked + RESULT)
    # Or it may hold a whole empty block.
    plain = ending(_with_text({"role": "assistant", "content": answer["content"]}, ANSWER)) or ""
    header = plain.partition(ANSWER)[0]
    is_block = asked.startswith(header) and len(re.findall("<[^<>]+>", asked[len(header) :])) == 2
    return answered[len(header) :] if is_block and answered.startswith(header) else None


def _with_text(message: Written, text: str) -> Written:
    return message | {"content": text if isinstance(message["content"], str) else [{"type": "text", "text": text}]}
