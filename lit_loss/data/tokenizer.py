"""Tokenizers: bytes, which need no download, or one of Hugging Face's."""

import hashlib
import json
import re
import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lit_loss.data.extras import import_extra

_DOCUMENT_BOUNDARY = 256
_BOUNDARY_MARKER = "<|boundary|>"
BYTE_VOCAB_SIZE = 257
ADDED_MASK_SETTING = "lit_loss_added_mask"  # in the config of a tokenizer whose mask token an export has added

_ANCHORS = ("\n", "0", "|")  # in most vocabularies, one of these never merges with what follows it
_ENCODING = threading.Lock()  # a call changes the tokenizer's settings, and two threads may make one


class Tokenizer:
    """A token is a UTF-8 byte, and one more id marks a document's ends.

    A *marker* is a token that is matched whole, such as a template's ``<|im_end|>``. No text encodes to a special one
    unless ``parse_markers`` says so.
    """

    vocab_size = BYTE_VOCAB_SIZE
    start_id = end_id = _DOCUMENT_BOUNDARY
    first_ids: Sequence[int] = (_DOCUMENT_BOUNDARY,)  # what a document starts with
    unknown_id: int | None = None
    fingerprint = released_fingerprint = "bytes"

    def __init__(self) -> None:
        self.markers = {_BOUNDARY_MARKER: _DOCUMENT_BOUNDARY}
        self.special_markers = [_BOUNDARY_MARKER]
        self.named_markers: dict[str, Any] = dict.fromkeys(["bos_token", "eos_token"], _BOUNDARY_MARKER)
        self.model_stop_ids: list[int] = []  # from the model's generation config, if that is known
        self.chat_template: str | dict[str, str] | None = None

    @property
    def stop_ids(self) -> set[int]:
        return {self.end_id, *self.model_stop_ids}

    def vocabulary(self) -> dict[str, int]:
        return {chr(byte): byte for byte in range(_DOCUMENT_BOUNDARY)}

    def encode(self, text: str, *, parse_markers: bool = False) -> list[int]:
        return self.encode_many([text], parse_markers=parse_markers)[0]

    def encode_many(self, texts: list[str], *, parse_markers: bool = False) -> list[list[int]]:
        if not parse_markers:
            return [list(text.encode()) for text in texts]
        split = (text.split(_BOUNDARY_MARKER) for text in texts)
        return [[i for part in parts for i in (_DOCUMENT_BOUNDARY, *part.encode())][1:] for parts in split]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(byte for byte in ids if byte < _DOCUMENT_BOUNDARY).decode(errors="replace")

    def spell(self, ids: Sequence[int]) -> str:
        """The text, with every marker written out."""
        parts = (_BOUNDARY_MARKER.encode() if i == _DOCUMENT_BOUNDARY else bytes([i]) for i in ids)
        return b"".join(parts).decode(errors="replace")

    def spelt_marker(self, text: str) -> str | None:
        """The first special marker that a text spells out."""
        found = self._special_pattern.search(text)
        return found and found[0]

    @cached_property
    def starts_a_word(self) -> bool:
        """Whether each text is taken to start a word, as SentencePiece and WordPiece do, so that pieces don't join."""
        return self.spell(self.encode("a") + self.encode("b")) != self.spell(self.encode("ab"))

    def encode_pair(self, first: str, second: str, *, parse_markers: bool = False) -> tuple[list[int], list[int]]:
        """The ids of ``first`` alone, as a model is given a prompt, and those that carry on from it with ``second``.

        Where the vocabulary can't start ``second`` inside a word, a token that spans both texts counts to the second.
        """
        first_ids, joint = self.encode_many([first, first + second], parse_markers=parse_markers)
        if joint[: len(first_ids)] == first_ids:
            return first_ids, joint[len(first_ids) :]
        for anchor in ("", *_ANCHORS):
            lead, anchored = self.encode_many([anchor, anchor + second], parse_markers=parse_markers)
            second_ids = anchored[len(lead) :]
            if anchored[: len(lead)] == lead and self.spell(first_ids + second_ids) == self.spell(joint):
                return first_ids, second_ids
        shared = next((i for i, (a, b) in enumerate(zip(first_ids, joint, strict=False)) if a != b), len(joint))
        return joint[:shared], joint[shared:]

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return any_of(self.special_markers)


class HuggingFaceTokenizer(Tokenizer):
    """A pretrained tokenizer, by its name or folder. A document starts as that tokenizer would start it."""

    def __init__(self, name: str, **options: Any) -> None:
        tokenizer = self._tokenizer = import_extra("transformers").AutoTokenizer.from_pretrained(name, **options)
        self.revision = options.get("revision")
        # Before the first call, which changes the backend's settings.
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        self._backend = _plain_backend(tokenizer)
        self.vocab_size, self.chat_template = len(tokenizer), tokenizer.chat_template
        self.named_markers = dict(tokenizer.special_tokens_map)
        added = {i: token for i, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        if tokenizer.init_kwargs.get(ADDED_MASK_SETTING) and self._backend is not None:
            self._backend = _never_matching(self._backend, added.pop(tokenizer.mask_token_id).content)
        # Many vocabularies have no such token, and name their end token in its place.
        self.unknown_id = tokenizer.unk_token_id if "unk" in str(tokenizer.unk_token).lower() else None
        self.markers = {token.content: i for i, token in added.items()}
        self.special_markers = [token.content for i, token in added.items() if token.special and i != self.unknown_id]

        plain, with_special = self.encode("a"), tokenizer.encode("a")
        self.first_ids = with_special[: with_special.index(plain[0])]
        ends = [i for i in (tokenizer.eos_token_id, tokenizer.sep_token_id) if i is not None]
        # A config that nobody filled in names some default id, which is then no marker of an end.
        no_ends = {self.unknown_id, tokenizer.mask_token_id, tokenizer.bos_token_id, tokenizer.cls_token_id} - {*ends}
        stop_ids = _model_stop_ids(name, options)
        self.model_stop_ids = [i for i in stop_ids if (i in added or i in ends) and i not in no_ends]
        appended = [i for i in ends if i == with_special[-1]]  # an encoder's, which has no generation config
        choices = [*(i for i in ends if i in self.model_stop_ids), *self.model_stop_ids, *appended, *ends]
        if not choices:
            raise ValueError(f"The tokenizer {name} has no token to end a document: neither sep_token nor eos_token.")
        self.end_id = choices[0]
        starts = (tokenizer.cls_token_id, tokenizer.bos_token_id)
        is_cls_used = tokenizer.cls_token_id in self.first_ids  # LLaDA's tokenizer names one that no text starts with
        self.start_id = next(i for i in (*(starts if is_cls_used else starts[::-1]), self.end_id) if i is not None)

        self.released_fingerprint = _digest(rules, tokenizer.chat_template, ends[-1] if ends else None)
        ids = self.first_ids, self.end_id, self.model_stop_ids, self.unknown_id
        versions = [version(package) for package in ("transformers", "tokenizers")]
        self.fingerprint = _digest(rules, added, self.named_markers, ids, _settings(tokenizer), versions)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def encode_many(self, texts: list[str], *, parse_markers: bool = False) -> list[list[int]]:
        with _ENCODING:
            if self._backend is not None:  # which need not work out each token's place in the text
                self._backend.encode_special_tokens = not parse_markers
                return [found.ids for found in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
            options = {"add_special_tokens": False, "split_special_tokens": not parse_markers, "verbose": False}
            found = self._tokenizer(texts, return_attention_mask=False, **options)["input_ids"] if texts else []
            if parse_markers or self._tokenizer.is_fast:
                return found
            # Under transformers 4.57, a call of a tokenizer in Python, such as Dream's, drops `split_special_tokens`.
            return [
                self._tokenizer.convert_tokens_to_ids(self._tokenizer.tokenize(text, split_special_tokens=True))
                if self._special_pattern.search(text)
                else ids
                for text, ids in zip(texts, found, strict=True)
            ]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([i for i in ids if i not in (self.start_id, self.end_id)])

    def spell(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def tokenizer_of(name: str | None, module: Any = None) -> Tokenizer:
    """If ``module`` is a pretrained one from the same source, its revision and its trust in remote code hold here."""
    options = module.tokenizer_options(name) if hasattr(module, "tokenizer_options") else {}
    return Tokenizer() if name in (None, "bytes") else HuggingFaceTokenizer(str(name), **options)


def any_of(markers: Sequence[str]) -> re.Pattern[str]:
    """Matches the longest of these strings, or nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")


def _plain_backend(tokenizer: Any) -> Any:
    """The tokenizer's compiled part, unless its class does more to a text than hand it over."""
    base = import_extra("transformers").PreTrainedTokenizerFast
    methods = ("__call__", "_encode_plus", "_batch_encode_plus")
    if not tokenizer.is_fast or any(getattr(type(tokenizer), m, None) is not getattr(base, m, None) for m in methods):
        return None
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer.backend_tokenizer


def _never_matching(backend: Any, token: str) -> Any:
    """A copy to which this added token's spelling is plain text, also in a chat. Removing it would move later ids."""
    rules = json.loads(backend.to_str())
    for entry in rules["added_tokens"]:
        if entry["content"] == token:
            entry["content"] = uuid.uuid4().hex
    return type(backend).from_str(json.dumps(rules))


def _model_stop_ids(name: str, options: dict[str, Any]) -> list[int]:
    with suppress(OSError):  # a tokenizer without its model, or a model that does not generate
        ids = import_extra("transformers").GenerationConfig.from_pretrained(name, **options).eos_token_id
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
    return []


def _settings(tokenizer: Any) -> list[Any]:
    """What a tokenizer's Python code may act on, beside its backend's rules, wherever its files lie."""
    settings: list[Any] = [type(tokenizer).__name__]
    for key, value in sorted(tokenizer.init_kwargs.items()):
        if key.endswith("_file"):
            is_read = not tokenizer.is_fast and value is not None and Path(value).is_file()
            settings += [hashlib.sha256(Path(value).read_bytes()).hexdigest()] if is_read else []
        elif key not in ("name_or_path", "is_local", "local_files_only", "chat_template", "vocab", "merges"):
            settings += [(key, value)] if isinstance(value, str | int | float | list | dict) else []
    return settings


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
