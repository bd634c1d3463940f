"""Tokenizers: bytes, which need no download, or one of Hugging Face's."""

import hashlib
from bisect import bisect
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from lit_loss.data.extras import import_extra

_DOCUMENT_BOUNDARY = 256
BYTE_VOCAB_SIZE = 257

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    """A token is a UTF-8 byte, and one more id marks a document's ends. No text encodes to a special id."""

    vocab_size = BYTE_VOCAB_SIZE
    start_id = end_id = _DOCUMENT_BOUNDARY
    first_ids: Sequence[int] = (_DOCUMENT_BOUNDARY,)  # what a document starts with
    fingerprint = "bytes"

    def vocabulary(self) -> dict[str, int]:
        return {chr(byte): byte for byte in range(_DOCUMENT_BOUNDARY)}

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0]

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(byte for byte in ids if byte < _DOCUMENT_BOUNDARY).decode(errors="replace")

    def encode_chat(self, messages: Messages, tools: Any = None) -> tuple[list[int], list[bool]]:
        """The ids, and whether each is the assistant's. A turn is its role, a colon, its text and the end id."""
        if tools or any(message.get("tool_calls") for message in messages):
            raise ValueError("tools need a tokenizer with a chat template")
        parts: list[tuple[Sequence[int], bool]] = [(self.first_ids, False)]
        for message in messages:
            parts.append((self.encode(f"{message['role']}:\n"), False))
            parts.append(([*self.encode(message["content"]), self.end_id], message["role"] == "assistant"))
        return [i for ids, _ in parts for i in ids], [is_scored for ids, is_scored in parts for _ in ids]

    def encode_question(self, text: str) -> list[int]:
        """A user's turn, and the start of the assistant's."""
        ids, scored = self.encode_chat([{"role": "user", "content": text}, {"role": "assistant", "content": "a"}])
        return ids[: scored.index(True)]


class HuggingFaceTokenizer(Tokenizer):
    """A pretrained tokenizer, by its name or folder. A document starts as that tokenizer would start it."""

    def __init__(self, name: str) -> None:
        tokenizer = self._tokenizer = import_extra("transformers").AutoTokenizer.from_pretrained(name)
        ends = [i for i in (tokenizer.sep_token_id, tokenizer.eos_token_id) if i is not None]
        if not ends:
            raise ValueError(f"The tokenizer {name} has no token to end a document: neither sep_token nor eos_token.")
        self.vocab_size, self.end_id = len(tokenizer), ends[0]
        self.start_id = next(i for i in (tokenizer.cls_token_id, tokenizer.bos_token_id, ends[0]) if i is not None)
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        self.fingerprint = hashlib.sha256(repr((rules, tokenizer.chat_template, self.end_id)).encode()).hexdigest()
        with_special = tokenizer.encode("a")
        self.first_ids = with_special[: with_special.index(self.encode("a")[0])]
        self._special_ids = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self._tokenizer(texts, return_attention_mask=False, **options)["input_ids"] if texts else []

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([i for i in ids if i not in (self.start_id, self.end_id)])

    def encode_chat(self, messages: Messages, tools: Any = None) -> tuple[list[int], list[bool]]:
        """By the chat template. What it adds for an assistant's turn is scored, up to the last special token."""
        if self._tokenizer.chat_template is None:
            return super().encode_chat(messages, tools)
        text = self._render(messages, tools)
        if any(m.get("tool_calls") for m in messages) and "tool_calls" not in str(self._tokenizer.chat_template):
            raise ValueError("the chat template leaves `tool_calls` out. Write them into `content`")
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, scored = encoded["input_ids"], [False] * len(encoded["input_ids"])
        for turn in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            if turn == 0:
                raise ValueError("it starts with the assistant's message. Put a system or user message first")
            before, after = self._render(messages[:turn], tools, asks=True), self._render(messages[: turn + 1], tools)
            if not (text.startswith(after) and after.startswith(before)):
                raise ValueError(
                    f"the chat template writes message {turn + 1} otherwise than the model would have, so its tokens "
                    "cannot be told. Give each of the assistant's turns a record of its own"
                )
            spans = encoded["offset_mapping"]
            places = range(
                bisect(spans, len(before), key=itemgetter(1)), bisect(spans, len(after) - 1, key=itemgetter(0))
            )
            stop = max((place for place in places if ids[place] in self._special_ids), default=len(ids))
            for place in places:
                scored[place] = place <= stop
        return ids, scored

    def _render(self, messages: Messages, tools: Any, *, asks: bool = False) -> str:
        try:
            options = {"tools": tools, "tokenize": False, "add_generation_prompt": asks}
            return self._tokenizer.apply_chat_template(list(messages), **options)
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template refuses it: {error}") from None


def tokenizer_of(name: str | None) -> Tokenizer:
    return Tokenizer() if name in (None, "bytes") else HuggingFaceTokenizer(str(name))
