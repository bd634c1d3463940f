"""Messages as OpenAI, TRL, ShareGPT, axolotl and LLaMA-Factory write them, in one form."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lit_loss.data.notes import Findings
from lit_loss.data.records.fields import Fields, checked_text, checked_weight, parsed, plain

MAX_MESSAGES = 2_000

_CALLING_ROLES = ("function_call", "tool_call")  # the assistant's, with the calls as the content
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLING_ROLES], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython", "function_response", "tool_response"], "tool"),
}
_WEIGHT_KEYS = ("weight", "loss_weight", "train", "training")
# Other trainers' marks, whose names may as well hold a measurement or a list.
_UNREAD_MARKS = ("loss", "loss_mask", "loss_scale", "loss_weights", "mask", "step_loss_mask")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_MEDIA_PART = re.compile(r"(input_|output_)?(image|audio|video)(_url)?")


@dataclass
class Call:
    name: str
    arguments: Any
    written: str | None = None  # the arguments' JSON, if the record holds them as a string
    extras: dict[str, Any] = field(default_factory=dict)  # such as its id


@dataclass
class Message:
    role: str
    content: str
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    weight: float = 0.0  # 0 for all that is only context
    extras: dict[str, Any] = field(default_factory=dict)  # further keys, which a template may read


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # variables for the template


def read_messages(given: Any, key: str, columns: Mapping[str, str], findings: Findings) -> list[Message]:
    given = given.tolist() if hasattr(given, "tolist") else given
    given = [given] if isinstance(given, Mapping) and key in ("prompt", "completion") else given
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise ValueError(f"`{key}` must be a list of objects with `role` and `content`")
    if len(given) > MAX_MESSAGES:
        raise ValueError(f"`{key}` has more than {MAX_MESSAGES:,} messages. Split it")
    messages = []
    for number, message in enumerate(given, start=1):
        if not isinstance(message, Mapping):
            raise ValueError(f"message {number} must be an object with `role` and `content`")
        try:
            messages.append(_message(Fields(message, columns), findings))
        except ValueError as error:
            raise ValueError(f"in message {number}, {error}") from None
    return messages


def read_tools(given: Any) -> list[Any]:
    tools = [given] if isinstance(given, Mapping) else plain(given, "tools") or []
    if not isinstance(tools, list):
        raise ValueError("`tools` must be a list of objects")
    tools = [parsed(tool, "tools") if isinstance(tool, str) else tool for tool in tools]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise ValueError("`tools` must be a list of objects. For a function, call transformers' `get_json_schema`")
    return tools


def as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A bare description of a function, wrapped as OpenAI's format has it."""
    is_bare = "name" in tool and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _message(fields: Fields, findings: Findings) -> Message:
    written_role = fields.get("role", "from")
    role = str(written_role).strip().lower()
    if role not in ROLES:
        known = ", ".join(dict.fromkeys(ROLES.values()))
        raise ValueError(
            f"the `role` is {'missing' if written_role is None else repr(written_role)}. Use one of {known}"
        )
    message = Message(ROLES[role], "", fields.text("reasoning_content", "thinking", "reasoning", default=""))
    message.calls = _calls(fields.structure("tool_calls", "function_call"))
    content = fields.get("content", "value", "refusal")
    if role in _CALLING_ROLES and isinstance(content, str):
        _read_calls_in_text(message, content)
    elif role in _CALLING_ROLES and content is not None:
        message.calls += _calls(content)
    elif _is_parts(content) and (message.role != "tool" or _is_result_in_parts(content)):
        _read_parts(message, content)
    elif message.role == "tool" and not isinstance(content, str | None):
        message.content = json.dumps(plain(content, "content"), ensure_ascii=False)
    elif content is not None or not (message.calls or message.reasoning):
        message.content = checked_text(content, "content")
    if (message.calls or message.reasoning) and message.role != "assistant":
        raise ValueError(f"the {message.role} has reasoning or tool calls, which only the assistant can have")

    weights = [checked_weight(fields.get(key), key) for key in _WEIGHT_KEYS if key in fields]
    weights += [float(not checked_weight(fields.get("masked"), "masked"))] if "masked" in fields else []
    if message.role == "assistant":
        message.weight = min(weights, default=1.0)
    elif any(weights):
        findings.add(f"a {message.role} message is marked to be scored, but only the assistant's are")
    message.extras = {key: plain(value, key) for key, value in fields.unread().items()}
    for key in message.extras:
        if key.strip().lower() in _UNREAD_MARKS:
            findings.add(f"a message's `{key}` is left unread. To leave an answer unscored, give it `weight` 0")
    if "train_detail" in message.extras:
        raise ValueError("`train_detail` marks parts of a message, which can't be honoured. Mark whole messages")
    return message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(
        isinstance(part, str) or (isinstance(part, Mapping) and {"type", "text"} & {str(k).lower() for k in part})
        for part in content
    )


def _is_result_in_parts(items: Sequence[Any]) -> bool:
    """A tool's result may be any JSON, so a list is parts only if every item is written just as one."""

    def is_part(item: Mapping[Any, Any]) -> bool:
        fields = Fields(item)
        kind = str(fields.get("type") or "text").lower()
        if kind not in _TEXT_PARTS:
            return bool(_MEDIA_PART.fullmatch(kind))
        is_text = isinstance(fields.get("text", "value", "content"), str)
        return is_text and fields.unread().keys() <= {"annotations", "cache_control"}

    return bool(items) and all(isinstance(item, Mapping) and is_part(item) for item in items)


def _read_parts(message: Message, parts: Sequence[Any]) -> None:
    for part in parts:
        fields = Fields({"text": part} if isinstance(part, str) else part)
        kind = str(fields.get("type") or "text").lower()
        if kind in _TEXT_PARTS:
            message.content += fields.text("text", "value", "content", "refusal")
        elif kind in _REASONING_PARTS and _is_parts(nested := fields.peek(kind)):  # as Mistral has them
            inner = Message(message.role, "")
            _read_parts(inner, nested)
            message.reasoning, message.calls = (
                message.reasoning + inner.reasoning + inner.content,
                message.calls + inner.calls,
            )
        elif kind in _REASONING_PARTS:
            message.reasoning += fields.text("text", "value", "content", *_REASONING_PARTS)
        elif kind in _CALL_PARTS:
            message.calls += _calls(fields.structure("value", "tool_call") or part)
        else:
            raise ValueError(f"a part of the content is of type {kind!r}, but only text can be trained on here")
        if marks := [key for key in (*_WEIGHT_KEYS, "masked") if key in fields]:
            raise ValueError(
                f"a part of the content has its own `{marks[0]}`, which can't be honoured. Mark whole messages"
            )


def _read_calls_in_text(message: Message, text: str) -> None:
    """LLaMA-Factory lets reasoning come first, and takes the calls with or without tags around them."""
    if text.lstrip().startswith("<think>") and "</think>" in text:
        reasoning, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
        message.reasoning = reasoning.strip("\n")
    if text.rstrip().endswith("</tool_call>"):
        before, *tagged = text.split("<tool_call>")
        message.content, calls = before.strip(), [call.strip().removesuffix("</tool_call>") for call in tagged]
    else:
        calls = [text]
    message.calls += [call for written in calls for call in _calls(parsed(written, "value"))]
    if not message.calls:
        raise ValueError("the role says that it is a tool call, but it holds none")


def _calls(given: Any) -> list[Call]:
    given = plain(given, "tool_calls")
    return [_call(call) for call in (given if isinstance(given, list) else [given] if given else [])]


def _call(given: Any) -> Call:
    given = parsed(given, "tool_calls") if isinstance(given, str) else given
    if not isinstance(given, Mapping):
        raise ValueError("a tool call must be an object with `name` and `arguments`")
    outer = Fields(given)
    outer.get("type")
    wrapped = outer.structure("function")
    inner = Fields(wrapped) if isinstance(wrapped, Mapping) else outer
    name, arguments = inner.text("name"), inner.get("arguments", "parameters", "input", "args")
    extras = outer.unread() | inner.unread()
    if not isinstance(arguments, str):
        return Call(name, {} if arguments is None else arguments, None, extras)
    try:
        return Call(name, plain(json.loads(arguments.strip() or "{}", strict=False), "arguments"), arguments, extras)
    except json.JSONDecodeError as error:
        raise ValueError(f"the `arguments` of the call to {name} are not valid JSON ({error})") from None
