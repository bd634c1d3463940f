"""A mixin in front of a user's finished module, whose own names must go on working."""

import inspect
from collections.abc import Iterable
from functools import partial
from types import CodeType
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule

from lit_loss.loops.compat.packages import is_lightning_module
from lit_loss.network.view import is_ours

if TYPE_CHECKING:
    _Base = LightningModule
else:
    _Base = object

_MIXINS = ("lit_loss.mixins.", "lit_loss.network.")
_FRAMEWORKS = ("builtins", "torch", "lightning", "lightning_fabric", "pytorch_lightning")
_LOADING_ARGUMENTS = set(inspect.signature(LightningModule.load_from_checkpoint).parameters)
_SHARED_OPTIONS = {"vocab_size", "microbatches_per_window"}  # the names that mean the same to both
# These are newer than modules that may use the name for something else, and keep it.
_YIELDED_OPTIONS = {"regroup", "probe_denoiser"}


class WrappingMixin(_Base):
    """The last of the mixins. It refuses a wrapped class that uses an option's name, and keeps its ``generate``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # the wrapped classes are set up now, and no option is set yet
        _refuse_clashes(type(self), vars(self), f"A base class of {type(self).__name__} sets")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrapped = _wrapped_classes(cls)
        own_generate = next((vars(base)["generate"] for base in wrapped if "generate" in vars(base)), None)
        if own_generate is not None and is_ours(getattr(cls, "generate", None)):
            cls.generate = own_generate  # type: ignore[attr-defined]
        for base in (base for base in wrapped if not is_ours(base)):
            _refuse_clashes(cls, _arguments([base]), f"`{base.__name__}.__init__` takes")

    if not TYPE_CHECKING:  # the signature stays Lightning's

        @type(vars(LightningModule)["load_from_checkpoint"])  # a classmethod that refuses a call on an instance
        def load_from_checkpoint(cls, checkpoint_path, *args, **kwargs):
            try:
                return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
            except TypeError:
                wrapped = next(base for base in _wrapped_classes(cls) if hasattr(base, "load_from_checkpoint"))
                if is_ours(wrapped) or is_lightning_module(wrapped):
                    raise
                if hasattr(checkpoint_path, "seek"):
                    checkpoint_path.seek(0)
                given = {name: kwargs.pop(name) for name in kwargs.keys() - _LOADING_ARGUMENTS}
                return _with_whole_signature(cls, wrapped, given).load_from_checkpoint(checkpoint_path, *args, **kwargs)


def _with_whole_signature(kind: type, wrapped: type, given: dict[str, Any]) -> Any:
    """A stand-in class that names all the arguments of ``kind``, and builds a ``kind`` when it is called.

    Lightning fits saved hyperparameters to the signature of ``__init__``, and ``**kwargs`` hides a wrapped ``config``.
    """
    stand_in: Any = type(kind.__name__, (wrapped,), {"__new__": lambda _, **saved: kind(**saved | given)})
    own, *others = inspect.signature(stand_in.__init__).parameters.values()
    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in _arguments(kind.__mro__).values()]
    stand_in.__init__ = lambda: None
    stand_in.__init__.__signature__ = inspect.Signature([own, *named, *(p for p in others if p.kind == p.VAR_KEYWORD)])
    return stand_in


def share_option(name: str, kind: type, given: int | None, args: tuple[Any, ...]) -> tuple[int | None, dict[str, Any]]:
    """The value that a wrapped class will have, and the keyword that passes a given one on, if it takes one."""
    arguments = _arguments(_wrapped_classes(kind))
    if name not in arguments:
        return given, {}
    parameter, place = arguments[name], list(arguments).index(name)
    if place < len(args) and parameter.kind != parameter.KEYWORD_ONLY:
        return args[place] if given is None else given, {}
    if given is not None:
        return given, {name: given}
    return None if parameter.default is parameter.empty else parameter.default, {}


share_vocab_size = partial(share_option, "vocab_size")


def is_wrapped_argument(name: str, kind: type) -> bool:
    """Whether a wrapped class takes this keyword: by name, or through ``**kwargs`` with code that knows the name."""
    wrapped = _wrapped_classes(kind)
    inits = [vars(base)["__init__"] for base in _users(wrapped) if inspect.isfunction(vars(base).get("__init__"))]
    takes_any = bool(inits) and inspect.getfullargspec(inits[0]).varkw is not None
    return name in _arguments(_users(wrapped)) or (takes_any and is_used_by(wrapped, name))


def is_used_by(bases: Iterable[type], name: str) -> bool:
    """Whether the user's own among these classes define the name, or have code that uses it as an attribute or key."""

    def mentions(code: CodeType) -> bool:
        inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
        return name in code.co_names or name in code.co_consts or any(map(mentions, inner))

    members = [item for base in _users(bases) for item in vars(base).items()]
    functions = (inspect.unwrap(member) for _, member in members if inspect.isfunction(member))
    return name in dict(members) or any(mentions(f.__code__) for f in functions if inspect.isfunction(f))


def _users(bases: Iterable[type]) -> list[type]:
    return [b for b in bases if not is_ours(b) and b.__module__.partition(".")[0] not in _FRAMEWORKS]


def _wrapped_classes(kind: type) -> tuple[type, ...]:
    return kind.__mro__[kind.__mro__.index(WrappingMixin) + 1 :]


def option_names(kind: type) -> set[str]:
    return {name for base in kind.__mro__ if base.__module__.startswith(_MIXINS) for name in _arguments([base])}


def _refuse_clashes(kind: type, names: Iterable[str], finding: str) -> None:
    if clashes := sorted(option_names(kind).intersection(names) - _SHARED_OPTIONS - _YIELDED_OPTIONS):
        raise TypeError(
            f"{finding} `{clashes[0]}`, which is also an option of the mixin and would be lost. Rename it or, if it "
            "means the same, give it to the mixin instead."
        )


def _arguments(bases: Iterable[type]) -> dict[str, inspect.Parameter]:
    """The named parameters of each ``__init__`` in turn, up to and including the first without ``**kwargs``."""
    found: dict[str, inspect.Parameter] = {}
    for init in filter(inspect.isfunction, (vars(base).get("__init__") for base in bases)):
        parameters = list(inspect.signature(init).parameters.values())[1:]
        named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        found |= {parameter.name: parameter for parameter in named if parameter.name not in found}
        if inspect.getfullargspec(init).varkw is None:
            break
    return found
