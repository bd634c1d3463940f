"""How a run's text became tokens, which whoever prompts the trained model must repeat."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from lit_loss.data.chats import ChatEncoder
from lit_loss.data.chats.choice import chosen_template, with_defaults
from lit_loss.data.chats.encoder import end_ids_of
from lit_loss.data.mix import as_strings
from lit_loss.data.text import TextDataModule
from lit_loss.data.tokenizer import HuggingFaceTokenizer, Tokenizer, tokenizer_of

_CHECKPOINT_KEY = "lit_loss_text_format"


@dataclass(frozen=True)
class TextFormat:
    """Plain values, so that a checkpoint can hold them, also where it can't hold the data's arguments."""

    tokenizer_name: str
    chat_template: str | dict[str, str] | None  # Jinja text, whose defaults are the data's `chat_template_kwargs`
    end_ids: list[int]  # the tokens that end a document or an answer, the document's first
    vocab_size: int = 0
    vocabulary_digest: str | None = None
    is_models_tokenizer: bool = False  # then it moves with the model

    @classmethod
    def of(cls, data: object) -> "TextFormat | None":
        """None for a user's own kind of data, and for bytes, which no pretrained model reads."""
        if not (isinstance(data, TextDataModule) and isinstance(data.tokenizer, HuggingFaceTokenizer)):
            return None
        name = str(data.tokenizer_name)
        return cls._resolved(name, data.tokenizer, as_strings(data.chat_template), data.chat_template_kwargs)

    @classmethod
    def saved_in(cls, checkpoint: Mapping[str, Any], model_name: str | None = None) -> "TextFormat | None":
        """What :meth:`save_in` wrote. ``model_name`` is where the model is now."""
        saved = checkpoint.get(_CHECKPOINT_KEY)
        try:
            text = None if saved is None else cls(**saved)
        except TypeError as error:
            raise ValueError(f"The checkpoint's `{_CHECKPOINT_KEY}` is damaged: {error}.") from None
        if text is not None and text.is_models_tokenizer and model_name is not None:
            return replace(text, tokenizer_name=str(model_name))
        return text

    @classmethod
    def from_data_arguments(cls, given: object, default_tokenizer: str) -> "TextFormat | None":
        """For a checkpoint of version 0.1, which has only the arguments of its ``TextDataModule``."""
        if not (isinstance(given, Mapping) and given.keys() & {"add_end_token", "chat_template"}):
            return None
        name, template = str(given.get("tokenizer_name") or default_tokenizer), given.get("chat_template")
        return cls._resolved(name, tokenizer_of(name), template, given.get("chat_template_kwargs"))

    def save_in(self, checkpoint: dict[str, Any], model_name: str | None = None) -> None:
        checkpoint[_CHECKPOINT_KEY] = asdict(replace(self, is_models_tokenizer=self.tokenizer_name == model_name))

    def check_vocabulary(self, vocabulary: Mapping[str, int]) -> None:
        """A checkpoint holds only the tokenizer's name, and what that names may have been replaced since."""
        if self.vocabulary_digest not in (None, _digest(vocabulary, self.vocab_size)):
            raise ValueError(
                f"The tokenizer {self.tokenizer_name} gives its tokens other ids than the one that was trained with. "
                "Put that one back, or give its place as tokenizer_name."
            )

    @classmethod
    def _resolved(
        cls, name: str, tokenizer: Tokenizer, given: str | None, variables: Mapping[str, Any] | None
    ) -> "TextFormat":
        template = chosen_template(given, tokenizer)
        end_ids = end_ids_of(tokenizer, partial(ChatEncoder, tokenizer, template, variables))
        template, size = with_defaults(template, variables or {}), tokenizer.vocab_size
        return cls(name, template, end_ids, size, _digest(tokenizer.vocabulary(), size))


def _digest(vocabulary: Mapping[str, int], size: int) -> str:
    """Of the first ``size`` ids, since tokens that are added after them change none of these."""
    tokens = sorted((i, token) for token, i in vocabulary.items() if i < size)
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()
