"""What the ``chat_template`` option names."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_loss.data.extras import import_extra
from lit_loss.data.files.decoding import decoded
from lit_loss.data.tokenizer import Tokenizer, tokenizer_of

MAX_TEMPLATE_BYTES = 10_000_000


def with_file_read(given: str | None) -> str | None:
    """The template's text if ``given`` is a file, so that a checkpoint needs no file beside it."""
    if given is None or _is_jinja(given) or not (path := Path(given).expanduser()).is_file():
        return given
    if path.stat().st_size > MAX_TEMPLATE_BYTES:
        raise ValueError(f"chat_template: {path} has more than {MAX_TEMPLATE_BYTES:,} bytes, so it is no template.")
    with path.open("rb", buffering=0) as file:
        text = "".join(decoded(file, str(path))).removeprefix("\ufeff")
    if path.suffix.lower() == ".json":  # a tokenizer_config.json or chat_template.json
        try:
            text = json.loads(text)["chat_template"]
        except (ValueError, KeyError, TypeError, RecursionError):
            text = ""
    if not (isinstance(text, str) and _is_jinja(text)):
        raise ValueError(f"chat_template: {path} holds no Jinja template.")
    return text


def chosen_template(given: str | None, tokenizer: Tokenizer) -> str | Mapping[str, str] | None:
    """From Jinja text, a file, the name of one of the tokenizer's templates, or another tokenizer's name or folder."""
    given, own = with_file_read(given), tokenizer.chat_template
    if given is None or _is_jinja(given):
        return given or own
    if isinstance(own, Mapping) and given in own:
        return own[given]
    kinds = "Give Jinja text, a file, or the name or folder of a tokenizer that has a template"
    if Path(given).suffix.lower() in (".jinja", ".jinja2", ".j2", ".json", ".txt"):
        raise FileNotFoundError(f"chat_template: {given} does not exist. {kinds}.")
    try:
        template = tokenizer_of(given).chat_template
    except (OSError, ValueError):
        template = None
    if not template:
        raise ValueError(f"chat_template: no template was found under {given!r}. {kinds}.")
    return template


def with_defaults(
    template: str | Mapping[str, str] | None, variables: Mapping[str, Any]
) -> str | dict[str, str] | None:
    """A template that takes these values where its caller gives none, since a tokenizer has no place for them."""

    def with_preamble(source: str) -> str:
        # The new line after a tag is dropped, and keeps the first line of the source a line of its own.
        lines = [
            f"{{% if {name} is undefined or {name} is none %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
            for name, value in variables.items()
            if name.isidentifier() and name in source
        ]
        return "".join(lines) + source

    if isinstance(template, Mapping):
        return {name: with_preamble(source) for name, source in template.items()}
    return template and with_preamble(template)


def save_chosen_template(data: Any, folder: str | Path) -> None:
    """Give the tokenizer in ``folder`` the template that a DataModule was told to train with, if it was told one."""
    given = getattr(data, "chat_template", None)
    if given is None or not isinstance(getattr(data, "tokenizer", None), Tokenizer):
        return
    tokenizer = import_extra("transformers").AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = chosen_template(str(given), data.tokenizer)
    tokenizer.save_pretrained(folder)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _literal(value: Any) -> str:
    """Jinja reads Python's own spelling of JSON's values. Any other, such as a date, becomes its text."""
    return repr(json.loads(json.dumps(value, default=str)))
