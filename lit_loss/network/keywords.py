"""Options that are declared once, as a dataclass's fields, and are a mixin's keyword arguments and attributes."""

import linecache
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar

Kind = TypeVar("Kind", bound=type)


def keyword_options(kind: Kind) -> Kind:
    """Like ``dataclass(kw_only=True)``, but ``__init__`` passes all other arguments on to the next base class.

    It is generated as source, since ``save_hyperparameters`` reads its local variables and jsonargparse its text.
    """
    options = fields(dataclass(kind, init=False, repr=False, eq=False, match_args=False))
    keywords, body, scope = [], [], dict[str, Any](__name__=kind.__module__)
    for option in options:
        name, has_factory = option.name, option.default_factory is not MISSING
        scope |= {f"{name}_type": option.type, f"new_{name}": option.default_factory}
        default = " | None = None" if has_factory else "" if option.default is MISSING else f" = {option.default!r}"
        keywords.append(f"{name}: {name}_type{default}")
        body.append(f"self.{name} = " + (f"new_{name}() if {name} is None else {name}" if has_factory else name))
    lines = ["def define(__class__):\n", f"  def __init__(self, *args, {', '.join(keywords)}, **kwargs):\n"]
    lines += [*(f"    {line}\n" for line in ["super().__init__(*args, **kwargs)", *body]), "  return __init__\n"]
    path = f"<options of {kind.__module__}.{kind.__name__}>"
    linecache.cache[path] = (0, None, lines, path)
    exec(compile("".join(lines), path, "exec"), scope)
    init = kind.__init__ = scope["define"](kind)  # type: ignore[misc]
    init.__qualname__ = f"{kind.__name__}.__init__"
    # Lightning would save only a dataclass's own fields, and a default on the class would hide a submodule.
    for name in vars(kind).keys() & {"__dataclass_fields__", "__dataclass_params__", *kind.__annotations__}:
        delattr(kind, name)
    kind.__annotations__ = {}  # which TorchScript would try to compile
    return kind
