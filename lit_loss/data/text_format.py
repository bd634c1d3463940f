"""How a run's text became tokens, which whoever prompts the trained model must repeat."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from lit_loss.data.chats import ChatEncoder
from lit_loss.data.chats.choice import chosen_template, with_defaults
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

    @classmethod
    def of(cls, data: object) -> "TextFormat | None":
        """None for a user's own kind of data, and for bytes, which no pretrained model reads."""
        if not (isinstance(data, TextDataModule) and isinstance(data.tokenizer, HuggingFaceTokenizer)):
            return None
        name = str(data.tokenizer_name)
        return cls._resolved(name, data.tokenizer, as_strings(data.chat_template), data.chat_template_kwargs)

    @classmethod
    def saved_in(cls, checkpoint: Mapping[str, Any]) -> "TextFormat | None":
        """What :meth:`save_in` wrote."""
        saved = checkpoint.get(_CHECKPOINT_KEY)
        try:
            return None if saved is None else cls(**saved)
        except TypeError as error:
            raise ValueError(f"The checkpoint's `{_CHECKPOINT_KEY}` is damaged: {error}.") from None

    @classmethod
    def from_data_arguments(cls, given: object, default_tokenizer: str) -> "TextFormat | None":
        """For a checkpoint of version 0.1, which has only the arguments of its ``TextDataModule``."""
        if not (isinstance(given, Mapping) and given.keys() & {"add_end_token", "chat_template"}):
            return None
        name, template = str(given.get("tokenizer_name") or default_tokenizer), given.get("chat_template")
        return cls._resolved(name, tokenizer_of(name), template, given.get("chat_template_kwargs"))

    def save_in(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_CHECKPOINT_KEY] = asdict(self)

    @classmethod
    def _resolved(
        cls, name: str, tokenizer: Tokenizer, given: str | None, variables: Mapping[str, Any] | None
    ) -> "TextFormat":
        template = chosen_template(given, tokenizer)
        end_ids = [tokenizer.end_id, *tokenizer.model_stop_ids]
        with suppress(ValueError):  # the data reports a broken template if it has a chat, and otherwise needs none
            end_ids += ChatEncoder(tokenizer, template, variables).answer_end_ids()
        return cls(name, with_defaults(template, variables or {}), list(dict.fromkeys(end_ids)))
