"""Texts, completions and chats, and reading the parts that several kinds of record have in common."""

from dataclasses import dataclass

from lit_loss.data.notes import Findings
from lit_loss.data.records.fields import Fields, checked_text, checked_weight, plain
from lit_loss.data.records.messages import Chat, Message, as_function, read_tools

PROMPTS_ADVICE = "Prompts without answers are for a GRPO module; to read them without one, set prompts=True"


@dataclass
class Text:
    text: str


@dataclass
class Completion:
    prompt: str
    completion: str


class NoAnswer(ValueError):
    """A record has nothing to learn, unless it is read as a pair."""


def answer_of(text: str) -> Message:
    return Message("assistant", text, weight=1.0)


def alpaca_prompt(fields: Fields) -> list[Message]:
    """As LLaMA-Factory reads it: the instruction and the input on two lines, and the history's answers scored too."""
    question = "\n".join(filter(None, (fields.text(key, default="") for key in ("instruction", "input"))))
    return [*alpaca_history(fields), Message("user", question)]


def alpaca_history(fields: Fields) -> list[Message]:
    history = plain(fields.structure("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise ValueError("`history` must be a list of pairs, each a question and its answer")
    turns = [[checked_text(text, "history") for text in turn] for turn in history]
    return [message for asked, answered in turns for message in (Message("user", asked), answer_of(answered))]


def chat_of(messages: list[Message], fields: Fields, findings: Findings, *, wraps_tools: bool) -> Chat:
    """A chat to learn from."""
    answers = [message for message in messages if message.role == "assistant"]
    if not answers:
        raise NoAnswer(
            "no message is the assistant's, so there is nothing to learn. If another key holds the answer, name both "
            "with `columns`, as in {prompt: conversations, completion: chosen}. For pairs, name the two answers, as in "
            f"{{chosen: better, rejected: worse}}. {PROMPTS_ADVICE}"
        )
    if fields.peek("kto_tag") not in (None, "") and not checked_weight(fields.get("kto_tag"), "kto_tag"):
        answers[-1].weight = 0.0
        findings.add("`kto_tag` marks the last answer as bad, so it is not scored")
    return chat_with_settings(messages, fields, findings, wraps_tools=wraps_tools)


def chat_with_settings(messages: list[Message], fields: Fields, findings: Findings, *, wraps_tools: bool) -> Chat:
    """With what the record says beside its messages."""
    system = fields.text("system", default="")
    if system and messages[0].role != "system":
        messages.insert(0, Message("system", system))
    elif system and system != messages[0].content:
        findings.add("`system` is left out, since the messages start with another system message")
    options = plain(fields.structure("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise ValueError("`chat_template_kwargs` must be an object")
    wraps_tools |= "tools" not in fields
    tools = read_tools(fields.structure("tools", "functions"))
    return Chat(messages, [*map(as_function, tools)] if wraps_tools else tools, options)
