"""A chat as turns of text: each answer with the context that comes before it."""

from collections.abc import Iterator
from dataclasses import dataclass

from lit_loss.data.chats.answers import prompt_and_answer
from lit_loss.data.chats.endings import Endings
from lit_loss.data.chats.template import Template
from lit_loss.data.notes import Findings
from lit_loss.data.records import Chat

MAX_CHAT_CHARACTERS = 50_000_000


@dataclass
class Turn:
    index: int  # of the answer's message
    context: str  # the prompt, or what it adds to the turn before
    answer: str  # with its stop token
    weight: float
    continues: bool  # whether the prompt starts with the turn before, so that both can share a row
    rest: str = ""  # what the template writes after the chat's last answer


def turns_of(
    chat: Chat, template: Template, endings: Endings, findings: Findings, *, row_per_answer: bool = False
) -> list[Turn]:
    """One for each answer that is scored. With ``row_per_answer``, nothing follows an answer in its row."""
    turns, size = [], 0
    for turn in _turns(chat, template, endings, findings, row_per_answer):
        turns.append(turn)
        size += len(turn.context) + len(turn.answer)
        check_size(size, row_per_answer=row_per_answer)
    return turns


def check_size(characters: int, *, row_per_answer: bool) -> None:
    """Rows that each repeat the turns before them grow with the square of a chat's length."""
    if characters > MAX_CHAT_CHARACTERS:
        cause = "with row_per_answer" if row_per_answer else "under this chat template"
        raise ValueError(
            f"its rows would have more than {MAX_CHAT_CHARACTERS:,} characters, since each answer needs one of "
            f'its own {cause}. Split it, or set scored_turns="last"'
        )


def _turns(
    chat: Chat, template: Template, endings: Endings, findings: Findings, row_per_answer: bool
) -> Iterator[Turn]:
    messages, tools = template.written(chat.messages), template.written_tools(chat.tools)
    scored = [index for index, message in enumerate(chat.messages) if message.weight]
    so_far = None
    for index in scored:
        message, following = chat.messages[index], chat.messages[index + 1 : index + 2]
        prompt, written = prompt_and_answer(template, messages[: index + 1], tools, chat.options, message)
        awaits_tool = bool(message.calls) or any(other.role == "tool" for other in following)
        answer, rest = endings.cut(written, awaits_tool=awaits_tool, findings=findings)
        continues = not row_per_answer and so_far is not None and prompt.startswith(so_far)
        turn = Turn(
            index, prompt.removeprefix(so_far or "") if continues else prompt, answer, message.weight, continues
        )
        so_far = prompt + answer
        if index == scored[-1] and not row_per_answer:
            whole = template.render(messages, tools, chat.options) if following else so_far + rest
            turn.rest = whole[len(so_far) :] if whole.startswith(so_far) else ""
        yield turn
