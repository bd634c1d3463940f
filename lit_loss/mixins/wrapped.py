"""A mixin in front of a user's finished module, whose own names must go on working."""

import inspect
from collections.abc import Iterable
from typing import Any

_LIBRARY, _MIXINS = "lit_loss.", "lit_loss.mixins."
_SHARED_OPTION = "vocab_size"  # the one name that means the same to both


def is_ours(part: Any) -> bool:
    """Whether a class or method is lit_loss's own."""
    return str(getattr(part, "__module__", None)).startswith(_LIBRARY)


def wrapped_classes(kind: type) -> tuple[type, ...]:
    """The bases that come after every mixin."""
    last = max(index for index, base in enumerate(kind.__mro__) if base.__module__.startswith(_MIXINS))
    return kind.__mro__[last + 1 :]


def make_room(kind: type) -> None:
    """Keep a wrapped class's ``generate``, and refuse an argument of its ``__init__`` that a mixin would swallow."""
    wrapped = wrapped_classes(kind)
    own_generate = next((vars(base)["generate"] for base in wrapped if "generate" in vars(base)), None)
    if own_generate is not None and is_ours(getattr(kind, "generate", None)):
        kind.generate = own_generate  # type: ignore[attr-defined]
    for base in wrapped:
        if not is_ours(base):
            _refuse_clashes(kind, _arguments(base), f"`{base.__name__}.__init__` takes")


def refuse_own_attributes(module: Any) -> None:
    """Call between the wrapped classes' ``__init__`` and the mixins', which would overwrite these."""
    _refuse_clashes(type(module), vars(module), f"A base class of {type(module).__name__} sets")


def _refuse_clashes(kind: type, names: Iterable[str], finding: str) -> None:
    mixins = [base for base in kind.__mro__ if base.__module__.startswith(_MIXINS)]
    if clashes := sorted({name for base in mixins for name in _arguments(base)}.intersection(names) - {_SHARED_OPTION}):
        raise TypeError(
            f"{finding} `{clashes[0]}`, which is also an option of the mixin and would be lost. Rename it or, if it "
            "means the same, give it to the mixin instead."
        )


def share_vocab_size(kind: type, given: int | None, args: tuple[Any, ...]) -> tuple[int | None, dict[str, Any]]:
    """The size that a wrapped class will have, and the keyword that passes a given one on, if it takes one."""
    arguments = _reachable_arguments(wrapped_classes(kind))
    if _SHARED_OPTION not in arguments:
        return given, {}
    parameter, place = arguments[_SHARED_OPTION], list(arguments).index(_SHARED_OPTION)
    if place < len(args) and parameter.kind != parameter.KEYWORD_ONLY:
        return args[place] if given is None else given, {}
    if given is not None:
        return given, {_SHARED_OPTION: given}
    return None if parameter.default is parameter.empty else parameter.default, {}


def _reachable_arguments(bases: tuple[type, ...]) -> dict[str, inspect.Parameter]:
    """Those of the first ``__init__``, and of the next for as long as one passes its keywords on."""
    found: dict[str, inspect.Parameter] = {}
    for base in (base for base in bases if inspect.isfunction(vars(base).get("__init__"))):
        found |= {name: parameter for name, parameter in _arguments(base).items() if name not in found}
        if inspect.getfullargspec(vars(base)["__init__"]).varkw is None:
            break
    return found


def _arguments(base: type) -> dict[str, inspect.Parameter]:
    """Those that the class's own ``__init__`` names."""
    init = vars(base).get("__init__")
    parameters = list(inspect.signature(init).parameters.values())[1:] if inspect.isfunction(init) else []
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
