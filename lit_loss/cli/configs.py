"""Reading and writing config files, whatever the locale."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import fsspec
import yaml
from jsonargparse import Namespace
from jsonargparse.typing import Path as ParserPath
from lightning.pytorch.cli import LightningArgumentParser

from lit_loss.cli.errors import saving
from lit_loss.data.files.decoding import decoded
from lit_loss.data.files.limits import one_line

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # as jsonargparse chooses


def config_text(content: bytes, name: str) -> str:
    """A config's text. It is refused if a YAML reader would drop a part of it without a word."""
    text = "".join(decoded(io.BytesIO(content), name))  # type: ignore[arg-type]
    try:
        root = yaml.compose(text, _LOADER)
    except yaml.YAMLError as error:
        if not name.endswith((".yaml", ".yml")):  # the parser also reads lists of paths
            return text
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise ValueError(f"{name}{line}: not valid YAML ({getattr(error, 'problem', one_line(error))}).") from None
    for earlier, later in _overwritten(root, set()):
        raise ValueError(
            f"{name}, line {later.start_mark.line + 1}: `{later.value}` would replace the `{earlier.value}` of "
            f"line {earlier.start_mark.line + 1}. Merge the two."
        )
    return text


def reading_configs() -> AbstractContextManager[Any]:
    """While it lasts, the parser reads files through :func:`config_text`.

    jsonargparse reads in the locale's encoding, and has no hook for the files that a config refers to.
    """
    stock = ParserPath.read_text

    def read_text(path: ParserPath) -> str:
        if str(path) == "-":
            return config_text(stock(path).encode(), "stdin")
        with path.open("rb") as file:
            return config_text(file.read(), str(path))

    return patch.object(ParserPath, "read_text", read_text)


class Utf8Parser(LightningArgumentParser):
    """Saves a run's config as UTF-8, where jsonargparse would use the locale's encoding."""

    def save(self, namespace: Namespace, path: Any, *args: Any, **kwargs: Any) -> None:
        text = self.dump(namespace, skip_none=False)
        with saving(path), fsspec.open(path, "w", encoding="utf-8", expand=False) as file:
            file.write(text)


def _overwritten(node: Any, seen: set[int]) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """Pairs of keys in one mapping: the same twice, or `trainer.devices` and then `trainer`."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in seen:  # an alias repeats a node
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        covered: dict[str, yaml.Node] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in covered:
                yield covered[key.value], key
            parts = key.value.split(".")
            covered |= {".".join(parts[: count + 1]): key for count in range(len(parts))}
    for child in node.value:
        yield from _overwritten(child[1] if isinstance(node, yaml.MappingNode) else child, seen)
