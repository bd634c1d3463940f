"""Telling what kind of record an object is, and reading it."""

import hashlib
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from numbers import Integral
from typing import Any

from lit_loss.data.files import Cells
from lit_loss.data.notes import Findings
from lit_loss.data.records.bodies import PROMPTS_ADVICE, Completion, NoAnswer, Text, alpaca_prompt, answer_of, chat_of
from lit_loss.data.records.fields import Fields, checked_text, checked_weight
from lit_loss.data.records.messages import Chat, Message, read_messages
from lit_loss.data.records.pairs import OPENAI_SIDES, SIDES, Pair, PairReader, has_sides, with_output_as_sides
from lit_loss.data.records.tokens import MASKS, Tokens, read_tokens

# Each kind by the key that decides it, with the other keys that only it has. The first that fits a record wins.
KINDS = {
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
_COLUMNS = (*(key for kind, keys in KINDS.items() for key in (kind, *keys)), *_OF_CHATS, *_OF_MESSAGES)
_COLUMNS += ("loss_weights", "group_id", *SIDES)
_PAIR = "chosen"  # its kind
RECORDS_FOR_KIND = 1000
# Another trainer would act on these, so leaving one unread deserves more than a line in the summary.
MEDIA = ("image", "images", "pixel_values", "video", "videos", "audio", "audios")
_WEIGHTS = ("weight", "loss_weight")
_TEXTS = ("messages", "completion", "conversations", "output", "chosen", "rejected", "documents", *_OF_CHATS)
_MEANINGFUL = {*MEDIA, *_WEIGHTS, *_TEXTS, *MASKS, "token_scales"}


@dataclass
class Record:
    body: Text | Completion | Chat | Tokens | Pair
    weight: float = 1.0
    group_id: int | None = None
    columns: str | None = None  # for a prompt, the record as JSON


class RecordReader:
    """Reads records of any kind.

    Args:
        columns: The user's own key for some of ours. A kind whose key is named here is the only one that is read.
        pairs: True reads every record as a pair, and False reads the chosen side alone of what would be one.
    """

    def __init__(self, columns: Mapping[str, str] | None = None, *, pairs: bool | None = None) -> None:
        self.columns = _checked_columns({} if columns is None else columns)
        self._of_records = {ours: key for ours, key in self.columns.items() if ours not in _OF_MESSAGES}
        self._of_messages = {ours: key for ours, key in self.columns.items() if ours in _OF_MESSAGES}
        named = [kind for kind, keys in KINDS.items() if self.columns.keys() & {kind, *keys}]
        self._kinds = named or list(KINDS)
        self.pairs = pairs
        # Whether `chosen` and `rejected` win over a record's other keys.
        self.prefers_sides = bool(pairs or self.columns.keys() & set(SIDES))

    @property
    def gives_pairs(self) -> bool:
        return self.prefers_sides and self.pairs is not False

    def recognize(self, records: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Find out from a source's first records whether it holds pairs, and give all of its records back.

        It does if one of them can be read in no other way. One record alone can't tell: a prompt with earlier answers
        in it is also a chat, and a file of nothing else has always been read as chats.
        """
        rest, first = iter(records), []
        for place, given in islice(rest, 0 if self.prefers_sides else RECORDS_FOR_KIND):
            first.append((place, given))
            if not (isinstance(given, Mapping) and has_sides(fields := self._fields(given))):
                break
            if self._has_no_answer(fields):
                self.prefers_sides = True
                break
        return chain(first, rest)

    def read_like(self, other: "RecordReader") -> str:
        """Take over what ``other`` has recognized, and describe that for a cache's name."""
        self.prefers_sides = other.prefers_sides
        return "by sides" * self.prefers_sides

    @property
    def keys(self) -> set[str]:
        """In lower case, the keys by which a table's header is recognized."""
        own = (key.strip().lower() for key in self._of_records.values())
        return {*KINDS, "prompt", "instruction", *OPENAI_SIDES.values(), *own}

    def read(self, given: Any, findings: Findings) -> Record:
        """A string is a text, a list is messages or token ids, and an object is what its keys say."""
        if self.gives_pairs and not (isinstance(given, Mapping) and has_sides(self._fields(given))):
            # Only on request, since two outputs may as well be two good answers.
            split = with_output_as_sides(self._fields(given)) if self.pairs and isinstance(given, Mapping) else None
            if split is None:
                raise self._not_a_pair(given)
            given = split
        if isinstance(given, str):
            return Record(Text(checked_text(given, "text")))
        given = as_mapping(given)
        # The bulk of a large corpus, whose other keys need not be looked at again and again.
        if type(given.get("text")) is str and not self.columns and (others := _beside_text(tuple(given))) is not None:
            findings.unread_keys.update(others)
            return Record(Text(checked_text(given["text"], "text")))
        fields = self._fields(given)
        kind = _PAIR if self._is_read_by_sides(fields) else self._kind(fields)
        body = self._pair(fields, findings) if kind == _PAIR else self._body(kind, fields, findings)
        record = Record(body, group_id=_group_id(fields.get("group_id")))
        if _has_one_weight(fields, record):
            record.weight = checked_weight(fields.get("loss_weights"), "loss_weights")
        self._note_unread(kind, fields, findings)
        return record

    def _fields(self, given: Mapping[Any, Any]) -> Fields:
        fields = Fields(given, self._of_records)
        if all(theirs in fields and ours not in fields for ours, theirs in OPENAI_SIDES.items()):
            return Fields(given, self._of_records | OPENAI_SIDES)
        return fields

    def _is_read_by_sides(self, fields: Fields) -> bool:
        if not has_sides(fields) or self.prefers_sides:
            return has_sides(fields)
        if not self._has_no_answer(self._fields(fields.given)):
            return False
        if self.pairs is None:
            raise ValueError(
                "it is a pair of `chosen` and `rejected`, but the records before it are not read as pairs. If all "
                "have those keys, set pairs=True. Otherwise separate the two kinds, or set pairs=False to train on "
                "the chosen answers alone"
            )
        return True

    def _has_no_answer(self, fields: Fields) -> bool:
        try:
            self._body(self._kind(fields), fields, Findings())
        except (ValueError, RecursionError) as error:  # any other is raised when the record is read, with its place
            return isinstance(error, NoAnswer)
        return False

    def _not_a_pair(self, given: Any) -> ValueError:
        sides = " and ".join(f"`{self.columns.get(side, side)}`" for side in SIDES)
        filled = [key for key, value in given.items() if value is not None] if isinstance(given, Mapping) else None
        found = f"is a {type(given).__name__}" if filled is None else f"has only {shortened(filled)}"
        return ValueError(
            f"the data is read as pairs, so it needs {sides}, but it {found}. Name your own keys with `columns`, as "
            "in {chosen: better, rejected: worse}, or remove the record. To train on chosen answers together with "
            "other records, set pairs=False"
        )

    def _pair(self, fields: Fields, findings: Findings) -> Pair | Text | Completion | Chat:
        pair = PairReader(fields, self._of_records, self._of_messages, findings).read()
        if self.gives_pairs:
            return pair
        if pair.fault:
            findings.add(pair.fault)
        return Text("") if pair.fault else pair.chosen

    def _kind(self, fields: Fields) -> str:
        fitting = [kind for kind in self._kinds if kind in fields]
        if isinstance(fields.given, Cells):  # a table has every column in every row
            filled = [kind for kind in fitting if any(map(fields.peek, (kind, *KINDS[kind])))]
            fitting = [kind for kind in filled if fields.peek(kind)] or filled or fitting[-1:]
        if fitting:
            return next((k for k in fitting if k in _FIRST_CHOICES and fields.given.get(k) is not None), fitting[0])
        needed = (
            "`text`, `prompt` and `completion`, `messages`, `conversations`, `instruction` and `output`, `chosen` and "
            "`rejected`, or `input_ids`"
        )
        if self._kinds != list(KINDS):
            needed = " or ".join(f"`{self.columns.get(kind, kind)}`" for kind in self._kinds) + ", as `columns` says"
        advice = (
            "Name your own with `columns`: {instruction: question, output: answer} makes a chat, "
            "{prompt: question, completion: answer} joins the two texts, and {chosen: better, rejected: worse} reads "
            "a pair for preference training"
        )
        if any(key in fields for key in ("prompt", "instruction")):
            advice += f". {PROMPTS_ADVICE}"
        raise NoAnswer(f"it needs {needed}, but its keys are {shortened(list(fields.given))}. {advice}")

    def _body(self, kind: str, fields: Fields, findings: Findings) -> Text | Completion | Chat | Tokens:
        if kind == "input_ids":
            return read_tokens(fields)
        if kind == "text":
            return Text(fields.text("text"))
        if kind == "output":
            if "instruction" not in fields and "input" not in fields:
                raise NoAnswer(
                    "it has `output` but neither `instruction` nor `input`. Name its question with `columns`"
                )
            if isinstance(outputs := fields.peek("output"), list) and len(outputs) == len(SIDES):
                raise ValueError(
                    "`output` must be a string, but is a list of two. If they are the chosen and the rejected "
                    "answer, in that order, set pairs=True"
                )
            messages = [*alpaca_prompt(fields), answer_of(fields.text("output"))]
        elif kind != "completion":
            messages = read_messages(fields.structure(kind), kind, self._of_messages, findings)
        elif holds_messages(fields, "prompt") or holds_messages(fields, "completion"):
            messages = self._turn(fields, "prompt", findings)
            for message in messages:
                message.weight = 0.0
            messages += self._turn(fields, "completion", findings)
        else:
            return Completion(fields.text("prompt"), fields.text("completion"))
        return chat_of(messages, fields, findings, wraps_tools=kind not in _FIRST_CHOICES)

    def _turn(self, fields: Fields, key: str, findings: Findings) -> list[Message]:
        if holds_messages(fields, key):
            return read_messages(fields.structure(key), key, self._of_messages, findings)
        return [Message("user", fields.text(key)) if key == "prompt" else answer_of(fields.text(key))]

    def _note_unread(self, kind: str, fields: Fields, findings: Findings) -> None:
        unread = fields.unread()
        for ours, theirs in self._of_records.items() if unread else ():  # one of those may be the key that was meant
            is_of_a_kind = any(ours in (other, *keys) for other, keys in KINDS.items())
            is_used = kind == _PAIR or ours in KINDS[kind] or not is_of_a_kind
            if is_used and theirs.strip().lower() not in {str(key).strip().lower() for key in fields.given}:
                findings.add(f"`columns` names `{theirs}`, but there is no such key")
        for key, value in unread.items():
            name = key.strip().lower()
            if name == "label" and value is False and kind != "text":
                findings.add(
                    f"`{key}` is false, as KTO marks a bad answer, but the answer is trained on like any other. To "
                    f"leave such records out, set `columns` to {{loss_weights: {key}}}"
                )
            elif name in MEDIA:
                findings.add(f"`{key}` is left unread, since only text can be trained on here")
            elif name in _WEIGHTS:
                findings.add(
                    f"`{key}` is left unread. To weight records by it, set `columns` to {{loss_weights: {key}}}"
                )
            elif kind == _PAIR and name in ("completion", "output"):
                findings.unread_keys.add(key)
            elif (name in _MEANINGFUL and kind != "input_ids") or (name in fields and name == kind):
                advice = f". To read that instead, set `columns` to {{{name}: {key}}}" if name in KINDS else ""
                if name in SIDES and has_sides(fields) and kind != _PAIR:
                    advice = ". To train on pairs, set pairs=True"
                elif name in _OF_CHATS and kind == _PAIR and "prompt" in fields:
                    advice = ". To make a chat of it, set `columns` to {instruction: prompt}"
                findings.add(f"`{key}` is left unread, since the record is read by its `{kind}`{advice}")
            else:
                findings.unread_keys.add(key)


def as_mapping(given: Any) -> Mapping[Any, Any]:
    """A list is messages or token ids."""
    if isinstance(given, Mapping):
        return given
    is_chat = isinstance(given, list) and given and isinstance(given[0], Mapping)
    return {"messages" if is_chat else "input_ids": given}


@lru_cache(maxsize=256)
def _beside_text(keys: tuple[Any, ...]) -> list[str] | None:
    """A text record's other keys, or None if one of them may say something about it."""
    others = [str(key) for key in keys if key != "text"]
    return None if any(key.strip().lower() in {*_COLUMNS, *_MEANINGFUL} for key in others) else others


def shortened(keys: list[Any]) -> str:
    return textwrap.shorten(str(keys), 1000, placeholder=" ...]")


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


def holds_messages(fields: Fields, key: str) -> bool:
    value = fields.peek(key)
    if isinstance(fields.given, Cells):  # anywhere else a string is text, whatever it looks like
        return bool(value) and "".join(value[:40].split()).lower().startswith(('[{"role"', '[{"content"', '[{"from"'))
    return not isinstance(value, str) and hasattr(value, "__len__")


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
