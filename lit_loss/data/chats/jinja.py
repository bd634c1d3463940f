"""Compiling a chat template in transformers' own sandbox, so that it writes what it writes at inference."""

from functools import lru_cache
from typing import Any

from jinja2 import nodes
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from lit_loss.data.extras import import_extra

_OF_A_DICT = frozenset(dir(dict))
_OF_A_TEXT = frozenset(["startswith", "endswith", "strip", "lstrip", "rstrip", "split"])


@lru_cache(maxsize=16)
def compiled(source: str) -> Any:
    """A chat is rendered twice for each answer, and the sandbox's check of each attribute would take most of that time.

    So the lookups that it always allows are answered first: a dict's items, a string's commonest methods, and the plain
    values of loops and namespaces.
    """
    import_extra("transformers")
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template("").environment.overlay()
    checked = environment.getattr

    def look_up(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in _OF_A_DICT:
            return owner[name] if name in owner else environment.undefined(obj=owner, name=name)
        if kind is str and name in _OF_A_TEXT:
            return getattr(owner, name)
        is_open = issubclass(kind, (LoopContext, Namespace)) and not name.startswith("_")
        if is_open and type(value := getattr(owner, name, None)) in (bool, int, str):
            return value
        return checked(owner, name)

    environment.getattr = look_up
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # they are copied for each call, which a ChainMap makes slow
    return template


def names_read(source: str) -> tuple[set[str], set[str]]:
    """The variables that a template reads, and the keys that it may look up. Its comments and prose don't count."""
    tree = compiled(source).environment.parse(source)
    variables = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
    texts = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    return variables, texts | {node.attr for node in tree.find_all(nodes.Getattr)}


def last_literal(source: str) -> str:
    """The fixed text that a template ends with, outside any condition or loop."""
    body = compiled(source).environment.parse(source).body
    parts = body[-1].nodes if body and isinstance(body[-1], nodes.Output) else []
    try:
        return "".join(str(part.as_const()) for part in parts)
    except nodes.Impossible:
        return ""
