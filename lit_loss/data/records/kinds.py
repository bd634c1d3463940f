"""Telling what kind of record an object is, and reading it."""

import hashlib
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any

from lit_loss.data.files import Cells
from lit_loss.data.notes import Findings
from lit_loss.data.records.fields import Fields, checked_text, checked_weight, plain
from lit_loss.data.records.messages import Chat, Message, as_function, read_messages, read_tools
from lit_loss.data.records.tokens import MASKS, Tokens, read_tokens

# Each kind by the key that decides it, with the other keys that only it has. The first that fits a record wins.
_KINDS = {
    "input_ids": ("labels", "attention_mask", "position_ids", "seq_lengths", *MASKS),
    "messages": (),
    "completion": ("prompt",),
    "text": (),
    "conversations": (),
    "output": ("instruction", "input", "history"),
}
_FIRST_CHOICES = ("input_ids", "messages", "completion", "text")  # in lower case, these win over any key in another
_OF_CHATS = ("system", "tools", "chat_template_kwargs", "kto_tag")
_OF_MESSAGES = ("role", "content")
_COLUMNS = (*(key for kind, keys in _KINDS.items() for key in (kind, *keys)), *_OF_CHATS, *_OF_MESSAGES)
_COLUMNS += ("loss_weights", "group_id")
# Another trainer would act on these, so leaving one unread deserves more than a line in the summary.
_MEDIA = ("image", "images", "pixel_values", "video", "videos", "audio", "audios")
_WEIGHTS = ("weight", "loss_weight")
_TEXTS = ("messages", "completion", "conversations", "output", "chosen", "rejected", "documents", *_OF_CHATS)
_MEANINGFUL = {*_MEDIA, *_WEIGHTS, *_TEXTS, *MASKS, "token_scales"}


@dataclass
class Text:
    text: str


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Record:
    body: Text | Completion | Chat | Tokens
    weight: float = 1.0
    group_id: int | None = None


class RecordReader:
    """Reads records of any kind.

    Args:
        columns: The user's own key for some of ours. A kind whose key is named here is the only one that is read.
    """

    def __init__(self, columns: Mapping[str, str] | None = None) -> None:
        self.columns = _checked_columns({} if columns is None else columns)
        self._of_records = {ours: key for ours, key in self.columns.items() if ours not in _OF_MESSAGES}
        self._of_messages = {ours: key for ours, key in self.columns.items() if ours in _OF_MESSAGES}
        named = [kind for kind, keys in _KINDS.items() if self.columns.keys() & {kind, *keys}]
        self._kinds = named or list(_KINDS)

    @property
    def keys(self) -> set[str]:
        """In lower case, the keys by which a table's header is recognized."""
        return {*_KINDS, "prompt", "instruction", *(key.strip().lower() for key in self._of_records.values())}

    def read(self, given: Any, findings: Findings) -> Record:
        """A string is a text, a list is messages or token ids, and an object is what its keys say."""
        if isinstance(given, str):
            return Record(Text(checked_text(given, "text")))
        if not isinstance(given, Mapping):
            is_chat = isinstance(given, list) and given and isinstance(given[0], Mapping)
            given = {"messages" if is_chat else "input_ids": given}
        # The bulk of a large corpus, whose other keys need not be looked at again and again.
        if type(given.get("text")) is str and not self.columns and (others := _beside_text(tuple(given))) is not None:
            findings.unread_keys.update(others)
            return Record(Text(checked_text(given["text"], "text")))
        fields = Fields(given, self._of_records)
        kind = self._kind(fields)
        record = Record(self._body(kind, fields, findings), group_id=_group_id(fields.get("group_id")))
        if _has_one_weight(fields, record):
            record.weight = checked_weight(fields.get("loss_weights"), "loss_weights")
        self._note_unread(kind, fields, findings)
        return record

    def _kind(self, fields: Fields) -> str:
        fitting = [kind for kind in self._kinds if kind in fields]
        if isinstance(fields.given, Cells):  # a table has every column in every row
            filled = [kind for kind in fitting if any(map(fields.peek, (kind, *_KINDS[kind])))]
            fitting = [kind for kind in filled if fields.peek(kind)] or filled or fitting[-1:]
        if fitting:
            return next((k for k in fitting if k in _FIRST_CHOICES and fields.given.get(k) is not None), fitting[0])
        needed = (
            "`text`, `prompt` and `completion`, `messages`, `conversations`, `instruction` and `output`, or `input_ids`"
        )
        if self._kinds != list(_KINDS):
            needed = " or ".join(f"`{self.columns.get(kind, kind)}`" for kind in self._kinds) + ", as `columns` says"
        advice = (
            "Name your own with `columns`: {instruction: question, output: answer} makes a chat, and "
            "{prompt: question, completion: answer} joins the two texts"
        )
        keys = textwrap.shorten(str(list(fields.given)), 1000, placeholder=" ...]")
        raise ValueError(f"it needs {needed}, but its keys are {keys}. {advice}")

    def _body(self, kind: str, fields: Fields, findings: Findings) -> Text | Completion | Chat | Tokens:
        if kind == "input_ids":
            return read_tokens(fields)
        if kind == "text":
            return Text(fields.text("text"))
        if kind == "output":
            messages = _alpaca(fields)
        elif kind != "completion":
            messages = read_messages(fields.structure(kind), kind, self._of_messages, findings)
        elif _holds_messages(fields, "prompt") or _holds_messages(fields, "completion"):
            messages = self._turn(fields, "prompt", findings)
            for message in messages:
                message.weight = 0.0
            messages += self._turn(fields, "completion", findings)
        else:
            return Completion(fields.text("prompt"), fields.text("completion"))
        return _chat(messages, fields, findings, wraps_tools=kind not in _FIRST_CHOICES)

    def _turn(self, fields: Fields, key: str, findings: Findings) -> list[Message]:
        if _holds_messages(fields, key):
            return read_messages(fields.structure(key), key, self._of_messages, findings)
        return [Message("user", fields.text(key)) if key == "prompt" else _answer(fields.text(key))]

    def _note_unread(self, kind: str, fields: Fields, findings: Findings) -> None:
        unread = fields.unread()
        for ours, theirs in self._of_records.items() if unread else ():  # one of those may be the key that was meant
            is_used = ours in _KINDS[kind] or not any(ours in (other, *keys) for other, keys in _KINDS.items())
            if is_used and theirs.strip().lower() not in {str(key).strip().lower() for key in fields.given}:
                findings.add(f"`columns` names `{theirs}`, but there is no such key")
        for key, value in unread.items():
            name = key.strip().lower()
            if name == "label" and value is False and kind != "text":
                findings.add(
                    f"`{key}` is false, as KTO marks a bad answer, but the answer is trained on like any other. To "
                    f"leave such records out, set `columns` to {{loss_weights: {key}}}"
                )
            elif name in _MEDIA:
                findings.add(f"`{key}` is left unread, since only text can be trained on here")
            elif name in _WEIGHTS:
                findings.add(
                    f"`{key}` is left unread. To weight records by it, set `columns` to {{loss_weights: {key}}}"
                )
            elif (name in _MEANINGFUL and kind != "input_ids") or (name in fields and name == kind):
                advice = f". To read that instead, set `columns` to {{{name}: {key}}}" if name in _KINDS else ""
                findings.add(f"`{key}` is left unread, since the record is read by its `{kind}`{advice}")
            else:
                findings.unread_keys.add(key)


@lru_cache(maxsize=256)
def _beside_text(keys: tuple[Any, ...]) -> list[str] | None:
    """A text record's other keys, or None if one of them may say something about it."""
    others = [str(key) for key in keys if key != "text"]
    return None if any(key.strip().lower() in {*_COLUMNS, *_MEANINGFUL} for key in others) else others


def _checked_columns(columns: Any) -> dict[str, str]:
    if not isinstance(columns, Mapping) or not all(isinstance(key, str) for pair in columns.items() for key in pair):
        raise ValueError(f"columns must map our keys to yours, as in {{prompt: question}}, but is {columns!r}.")
    if unknown := [ours for ours in columns if ours.lower() not in _COLUMNS]:
        raise ValueError(
            f"columns maps our keys to yours, as in {{prompt: question}}, but {unknown[0]!r} is none of ours: "
            f"{', '.join(_COLUMNS)}."
        )
    return {ours.lower(): theirs for ours, theirs in columns.items()}


def _has_one_weight(fields: Fields, record: Record) -> bool:
    given = fields.peek("loss_weights")
    is_per_token = isinstance(record.body, Tokens) and record.body.weights is not None
    return not (given is None or is_per_token or (isinstance(given, str) and not given.strip()))


def _holds_messages(fields: Fields, key: str) -> bool:
    value = fields.peek(key)
    if isinstance(fields.given, Cells):  # anywhere else a string is text, whatever it looks like
        return bool(value) and "".join(value[:40].split()).lower().startswith(('[{"role"', '[{"content"', '[{"from"'))
    return not isinstance(value, str) and hasattr(value, "__len__")


def _answer(text: str) -> Message:
    return Message("assistant", text, weight=1.0)


def _alpaca(fields: Fields) -> list[Message]:
    """As LLaMA-Factory reads it: the instruction and the input on two lines, and the history's answers scored too."""
    if "instruction" not in fields and "input" not in fields:
        raise ValueError("it has `output` but neither `instruction` nor `input`. Name its question with `columns`")
    question = "\n".join(filter(None, (fields.text(key, default="") for key in ("instruction", "input"))))
    history = plain(fields.structure("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("`history` must be a list of pairs, each a question and its answer")
    pairs = [[checked_text(text, "history") for text in pair] for pair in history] + [[question, fields.text("output")]]
    return [message for asked, answered in pairs for message in (Message("user", asked), _answer(answered))]


def _chat(messages: list[Message], fields: Fields, findings: Findings, *, wraps_tools: bool) -> Chat:
    answers = [message for message in messages if message.role == "assistant"]
    if not answers:
        raise ValueError(
            "no message is the assistant's, so there is nothing to learn. If another key holds the answer, name both "
            "with `columns`, as in {prompt: conversations, completion: chosen}"
        )
    if fields.peek("kto_tag") not in (None, "") and not checked_weight(fields.get("kto_tag"), "kto_tag"):
        answers[-1].weight = 0.0
        findings.add("`kto_tag` marks the last answer as bad, so it is not scored")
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


def _group_id(given: Any) -> int | None:
    """An integer as it is, also in a table's cell. Any other name of a group gets a number of its own."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is None or given == "":
        return None
    if isinstance(given, list):
        if len(set(map(repr, given))) != 1:
            raise ValueError("`group_id` must be one value for the whole record")
        return _group_id(given[0])
    name = str(int(given) if isinstance(given, Integral | float) and given % 1 == 0 else given)
    if name.removeprefix("-").isdecimal() and len(name) < 19 and str(int(name)) == name:
        return int(name)
    return int.from_bytes(hashlib.blake2b(ascii(name).encode(), digest_size=7).digest()) + 2**62
