"""Between text and a module's tokens, by the conventions of lm-evaluation-harness's own ``HFLM``."""

import os
import tempfile
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from functools import cached_property
from typing import Any

from torch import nn

from lit_loss.data.chats import ChatEncoder
from lit_loss.data.chats.choice import chosen_template, with_defaults
from lit_loss.data.chats.template import Template, stand_in
from lit_loss.data.records import Message
from lit_loss.data.tokenizer import BYTE_VOCAB_SIZE, HuggingFaceTokenizer, Tokenizer, tokenizer_of
from lit_loss.loops.attach import trainer_of
from lit_loss.models.hugging_face.decoding import end_ids_of
from lit_loss.models.pretrained import PretrainedModule, text_format_of
from lit_loss.models.small import SmallModule

Ids = tuple[int, ...]

_CUT_HERE = stand_in("cut")


class Prompting:
    """A module's tokenizer, chat template and end tokens: those that are given, or else those it was trained with."""

    def __init__(self, module: nn.Module, tokenizer: Any, chat_template: str | Mapping[str, str] | None) -> None:
        trained = text_format_of(module) if isinstance(module, PretrainedModule) else None
        data = getattr(trainer_of(module), "datamodule", None)  # type: ignore[arg-type]
        if tokenizer is None:
            tokenizer = trained.tokenizer_name if trained else tokenizer_in(data) or _shipped_tokenizer(module)
        self.tokenizer, self.tokenizer_name = _loaded(tokenizer, module)
        vocab_size = getattr(module, "vocab_size", None)
        if vocab_size is not None and vocab_size < self.tokenizer.vocab_size - 1:  # the mask may be the last
            raise ValueError(f"The model has {vocab_size} token ids, but the tokenizer {self.tokenizer.vocab_size}.")
        if trained is not None:
            trained.check_vocabulary(self.tokenizer.vocabulary())
        elif isinstance(module, PretrainedModule) and self.tokenizer_name != module.model_name:
            self._warn_if_foreign_to(module)

        if isinstance(chat_template, Mapping):
            self._templates: str | Mapping[str, str] | None = chat_template
        elif chat_template is None and trained is not None:
            self._templates = trained.chat_template
        else:
            self._templates = template_of(data, self.tokenizer, chat_template)
        self._mask_id = getattr(module, "mask_token_id", None)
        self._special_ids = {
            self.tokenizer.unknown_id,
            *map(self.tokenizer.markers.get, self.tokenizer.special_markers),
        }
        own_ends = end_ids_of(module.net, trained) if isinstance(module, PretrainedModule) else []
        filling = getattr(module, "end_token_id", None)
        self.end_ids = {*self.tokenizer.stop_ids, *own_ends, *([] if filling is None else [filling])}

    def plain(self, text: str, *, parse_markers: bool = True) -> Ids:
        """With no start token. A text that spells the mask token keeps those letters, or it would have a blank."""
        tokenizer, mask = self.tokenizer, self._mask_id
        ids = tokenizer.encode(text, parse_markers=parse_markers)
        if mask is None or mask not in ids:
            return tuple(ids)
        letters = tokenizer.encode(tokenizer.spell([mask]))
        if mask in letters:
            raise ValueError(f"The mask id {mask} is an ordinary token of the text {text[:60]!r}. Choose another id.")
        return tuple(part for token in ids for part in (letters if token == mask else [token]))

    def started(self, text: str) -> Ids:
        """Started as the tokenizer starts a text, unless the text spells out the start token, as a chat may."""
        ids = self.plain(text)
        return ids if ids[:1] == (self.tokenizer.start_id,) else (*self.tokenizer.first_ids, *ids)

    def prompt(self, text: str) -> Ids:
        """Never empty, since the first new token needs one before it."""
        return self.started(text) or (self.tokenizer.start_id,)

    def pair(self, context: str, continuation: str) -> tuple[Ids, Ids]:
        """The context's trailing white space goes to the continuation, whose first token it is usually part of."""
        head = context.rstrip()
        tail = context[len(head) :] + continuation
        if not head:
            start, ids = self.tokenizer.start_id, self.plain(tail)
            return (start,), ids[ids[:1] == (start,) :]
        ids = self.prompt(head)
        # A short continuation can vanish into the context's last token. It is then tokenized alone.
        return ids, self.prompt(head + tail)[len(ids) :] or self.plain(tail)

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens."""
        return self.tokenizer.decode([token for token in ids if token not in self._special_ids])

    def as_written(self, text: str) -> str:
        """The text as the model would write it. An uncased tokenizer changes it, and unknown characters are lost."""
        return self.decode(self.plain(text, parse_markers=False))

    def warn_of_lost_text(self, texts: Sequence[str]) -> None:
        if changed := sum(_letters(self.as_written(text)) != _letters(text) for text in texts):
            warnings.warn(
                f"The tokenizer drops or changes characters, such as capitals, in {changed} of the {len(texts)} texts. "
                "The model need not predict those, so its figures by byte or word look better than they are.",
                stacklevel=1,
            )

    @property
    def chat_template(self) -> str | None:
        """The Jinja text, or None if chats are written as ``TextDataModule`` writes them without one."""
        if not isinstance(self._templates, Mapping):
            return self._templates
        if "default" not in self._templates:
            raise ValueError(f"There is no default chat template. Set chat_template to one of {[*self._templates]}.")
        return self._templates["default"]

    @cached_property
    def answer_end_ids(self) -> set[int]:
        """The tokens in which the chat template ends an answer."""
        with suppress(ValueError):  # a broken template is reported when a chat is written with it
            return set(ChatEncoder(self.tokenizer, self._templates).answer_end_ids())
        return set()

    def chat(self, messages: Sequence[Mapping[str, str]], *, asks: bool) -> str:
        """The text up to the start of an answer or, without ``asks``, to the end of the last message's content."""
        turns = [Message(message["role"], message["content"]) for message in messages]
        if asks:
            return self._written(turns, asks=True)
        turns[-1].content += f"{_CUT_HERE} "
        text, found, rest = self._written(turns, asks=False).rpartition(_CUT_HERE)
        if not found:
            raise ValueError("The chat template leaves out the last message, so that it cannot be continued.")
        return text if rest.startswith(" ") else text.rstrip()  # as a template that trims its messages would

    def _warn_if_foreign_to(self, module: PretrainedModule) -> None:
        try:
            own = {i: token for token, i in tokenizer_of(module.model_name, module).vocabulary().items()}
        except Exception:  # it comes without one, which transformers reports in many ways
            return
        given = self.tokenizer.vocabulary()
        if 2 * sum(own.get(i, token) != token for token, i in given.items()) > len(given):
            warnings.warn(
                f"The tokenizer {self.tokenizer_name} gives its tokens other ids than that of {module.model_name}. "
                "Unless the model was trained with it, the results mean nothing.",
                stacklevel=1,
            )

    def _written(self, turns: list[Message], *, asks: bool) -> str:
        if (template := self._template) is None:
            end = self.tokenizer.spell([self.tokenizer.end_id])
            return "".join(f"{turn.role}:\n{turn.content}{end}" for turn in turns) + "assistant:\n" * asks
        return template.render(template.written(turns), [], {}, asks=asks)

    @cached_property
    def _template(self) -> Template | None:
        source, midnight = self.chat_template, datetime.combine(date.today(), time())
        return Template(source, self.tokenizer.named_markers, midnight) if source else None


def template_of(data: Any, tokenizer: Tokenizer, given: str | None = None) -> str | Mapping[str, str] | None:
    """The given template, or else the one with which a DataModule writes chats."""
    if given is not None:
        return chosen_template(given, tokenizer)
    template = chosen_template(getattr(data, "chat_template", None), tokenizer)
    return with_defaults(template, getattr(data, "chat_template_kwargs", None) or {})


def tokenizer_in(data: Any) -> str | Tokenizer | None:
    """A DataModule's tokenizer, by its name if it has one."""
    if name := getattr(data, "tokenizer_name", None):
        return str(name)
    return data.tokenizer if isinstance(getattr(data, "tokenizer", None), Tokenizer) else None


def _letters(text: str) -> str:
    """Without what many tokenizers tidy up: white space, and the form of a character."""
    return "".join(unicodedata.normalize("NFKC", text).split())


def _shipped_tokenizer(module: nn.Module) -> str:
    if isinstance(module, PretrainedModule):
        return module.model_name
    if isinstance(module, SmallModule) and module.vocab_size == BYTE_VOCAB_SIZE:
        return "bytes"
    raise ValueError(
        f"{type(module).__name__} does not say how its text is tokenized. Give `tokenizer`: a Hugging Face tokenizer, "
        'its name or folder, or "bytes".'
    )


def _loaded(given: Any, module: nn.Module) -> tuple[Tokenizer, str]:
    """The tokenizer and its name."""
    if isinstance(given, str | os.PathLike):
        return tokenizer_of(str(given), module), str(given)
    if isinstance(given, Tokenizer):
        return given, given.fingerprint
    if not callable(getattr(given, "save_pretrained", None)):
        raise ValueError(
            f'tokenizer must be a Hugging Face tokenizer, its name or folder, or "bytes", not a {type(given).__name__}.'
        )
    with tempfile.TemporaryDirectory() as folder:  # a copy, since encoding changes a tokenizer's settings
        given.save_pretrained(folder)
        runs_own_code = type(given).__module__.startswith("transformers_modules.")  # which its owner has trusted
        return HuggingFaceTokenizer(folder, trust_remote_code=runs_own_code), given.name_or_path
