"""Tokenizers: bytes, which need no download, or one of Hugging Face's."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Protocol, runtime_checkable

DOCUMENT_BOUNDARY = 256
BYTE_VOCAB_SIZE = 257


@runtime_checkable
class Tokenizer(Protocol):
    """A document is ``start_id``, its text's ids, and ``end_id``. No text encodes to a special id."""

    vocab_size: int
    start_id: int
    end_id: int

    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class ByteTokenizer:
    """A token is a UTF-8 byte, and one more id marks a document's ends."""

    vocab_size = BYTE_VOCAB_SIZE
    start_id = end_id = DOCUMENT_BOUNDARY

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(byte for byte in ids if byte < DOCUMENT_BOUNDARY).decode(errors="replace")


class HuggingFaceTokenizer:
    """A pretrained tokenizer, by its name or folder."""

    def __init__(self, name: str) -> None:
        tokenizer = self._tokenizer = import_transformers().AutoTokenizer.from_pretrained(name)
        ends = [i for i in (tokenizer.sep_token_id, tokenizer.eos_token_id) if i is not None]
        if not ends:
            raise ValueError(f"The tokenizer {name} has no token to end a document: neither sep_token nor eos_token.")
        self.vocab_size, self.end_id = len(tokenizer), ends[0]
        self.start_id = next(i for i in (tokenizer.cls_token_id, tokenizer.bos_token_id, ends[0]) if i is not None)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([i for i in ids if i not in (self.start_id, self.end_id)])


def import_transformers() -> Any:
    """The package, which only pretrained models and tokenizers need."""
    if find_spec("transformers") is None:
        raise ModuleNotFoundError(
            "Pretrained models and tokenizers need transformers, which is not installed. "
            'Install lit_loss with its [hf] extra, or run pip install "transformers>=5".'
        )
    import transformers

    return transformers
