"""An optimizer or a scheduler that is yet to be built: from a name, a config's entry or a function."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lit_loss.models.optimization.schedule import ScheduleName, WarmupSchedule, check_schedule

# A parser leaves a string and a dict as they are, where it would fill a callable's arguments with their defaults.
Given = str | dict[str, Any] | Callable[..., Any] | None

# What a checkpoint holds in place of a function.
UNSAVED = "a function that the checkpoint could not hold, so give it to load_from_checkpoint again"

_SCHEDULE_PATH = "lit_loss.models.WarmupSchedule"
_BASES = {"optimizer": Optimizer, "lr_scheduler": LRScheduler}


@dataclass(frozen=True)
class Recipe:
    """``function(first, **arguments)`` builds it, where ``first`` is the parameters or the optimizer."""

    function: Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.function is WarmupSchedule:  # now, before any weights are loaded
            check_schedule(**self.arguments)

    @classmethod
    def of(cls, key: str, given: Given) -> "Recipe | None":
        """``key`` is "optimizer" or "lr_scheduler"."""
        if given is None:
            return None
        if given == UNSAVED:  # only training needs it, so the module still loads
            return cls(partial(_refuse_unsaved, key))
        if key == "lr_scheduler" and given in get_args(ScheduleName):
            return cls(WarmupSchedule, {"name": given})
        if isinstance(given, str):
            return cls(_torch_class(key, given))
        if isinstance(given, Mapping):
            recipe = _from_config(key, given)
        elif isinstance(given, partial) and not given.args:
            recipe = cls(given.func, dict(given.keywords))
        elif callable(given):
            recipe = cls(given)
        else:
            raise TypeError(
                f"{key} is a {type(given).__name__}, but it must be built after the model is sharded. Give its class, "
                "or a function that builds it, such as functools.partial(torch.optim.SGD, momentum=0.9)."
            )
        if unknown := [name for name in recipe.arguments if not recipe.takes(name, or_any=True)]:
            raise ValueError(f"The {key} {recipe.name} has no argument {unknown[0]!r}.")
        return recipe

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def is_a(self, kind: type) -> bool:
        return isinstance(self.function, type) and issubclass(self.function, kind)

    def takes(self, name: str, *, or_any: bool = False) -> bool:
        """Whether it has this parameter or, with ``or_any``, one for any keywords."""
        parameters = inspect.signature(self.function).parameters
        return name in parameters or (or_any and any(p.kind == p.VAR_KEYWORD for p in parameters.values()))

    def leaves_open(self, name: str) -> bool:
        return self.takes(name) and self.arguments.get(name) is None

    def build(self, first: Any, **others: Any) -> Any:
        return self.function(first, **self.arguments | others)

    def as_config(self) -> dict[str, Any] | None:
        """As plain values, which a checkpoint can hold. None if it has no such form, like a lambda."""
        if not isinstance(self.function, type) or (path := path_of(self.function)) is None:
            return None
        arguments = {name: path_of(value) if callable(value) else value for name, value in self.arguments.items()}
        is_whole = all(arguments[name] is not None for name, value in self.arguments.items() if callable(value))
        return {"class_path": path, "init_args": arguments} if is_whole and _is_plain(arguments) else None


def _refuse_unsaved(key: str, _: Any) -> None:
    raise ValueError(f"This module's {key} was {UNSAVED}, as {key}=... To train with the default, give None.")


def harmless_class_paths() -> set[str]:
    """The optimizers and schedulers of torch and Lightning, which a checkpoint may name without being trusted."""
    paths = {"lightning.pytorch.cli.ReduceLROnPlateau"}
    for key, package in (("optimizer", torch.optim), ("lr_scheduler", torch.optim.lr_scheduler)):
        for name, kind in _torch_classes(key).items():
            paths |= {f"{package.__name__}.{name}", f"{kind.__module__}.{name}"}
    return paths


def _from_config(key: str, config: Mapping[str, Any]) -> Recipe:
    path, unknown = config.get("class_path"), config.keys() - {"class_path", "init_args", "dict_kwargs"}
    if unknown or not isinstance(path, str):
        raise ValueError(f"{key} must be a name, or have a class_path and its init_args, but is {dict(config)}.")
    arguments = dict(config.get("init_args") or {}) | dict(config.get("dict_kwargs") or {})
    if key == "lr_scheduler" and path == WarmupSchedule.__name__:
        path = _SCHEDULE_PATH
    try:
        kind = pkgutil.resolve_name(path) if "." in path else _torch_class(key, path)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"The {key} {path} cannot be imported: {error}.") from error
    if not (isinstance(kind, type) and issubclass(kind, _BASES[key])):
        raise ValueError(f"The {key} {path} is no subclass of torch's {_BASES[key].__name__}.")
    return Recipe(kind, _typed(kind, arguments))


def _typed(kind: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """With the functions that strings name, and the tuples that YAML has no form for."""
    hints = {name: str(parameter.annotation) for name, parameter in inspect.signature(kind).parameters.items()}

    def typed(value: Any, hint: str) -> Any:
        if isinstance(value, list):
            return (tuple if hint.startswith("tuple") else list)(typed(item, hint) for item in value)
        return pkgutil.resolve_name(value) if isinstance(value, str) and "Callable" in hint else value

    return {name: typed(value, hints.get(name, "")) for name, value in arguments.items()}


def _torch_classes(key: str) -> dict[str, type]:
    members = vars(torch.optim if key == "optimizer" else torch.optim.lr_scheduler)
    return {name: kind for name, kind in members.items() if isinstance(kind, type) and issubclass(kind, _BASES[key])}


def _torch_class(key: str, name: str) -> type:
    """A bare string imports nothing, since a checkpoint may hold any."""
    classes = _torch_classes(key)
    short = name.removeprefix("torch.optim.").removeprefix("lr_scheduler.")
    if short not in classes:
        ours = f"one of {get_args(ScheduleName)}, or " if key == "lr_scheduler" else ""
        raise ValueError(
            f"{key}={name!r} is not known. Give {ours}the name of a class of torch.optim. For any other class, give "
            "its class_path and init_args."
        )
    return classes[short]


def path_of(thing: Any) -> str | None:
    """The name under which another process could import it."""
    if thing is WarmupSchedule:
        return _SCHEDULE_PATH
    module, name = getattr(thing, "__module__", "__main__"), getattr(thing, "__qualname__", "<")
    if _torch_classes("optimizer").get(name) is thing:
        module = "torch.optim"
    return None if module == "__main__" or "<" in name else f"{module}.{name}"


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)
