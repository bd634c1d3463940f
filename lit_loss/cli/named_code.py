"""Finding the code that saved arguments name, before the parser imports any of it.

jsonargparse imports a ``class_path`` at any depth, and any string whose parameter is typed as a class or a callable.
It also reads a string as YAML, which can hold more of both.
"""

import os
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import Enum
from functools import cache
from inspect import Parameter
from pathlib import PurePath
from pprint import pformat
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from jsonargparse import ArgumentParser, Namespace, get_loader
from jsonargparse._parameter_resolvers import get_signature_parameters

import lit_loss
import lit_loss.data
import lit_loss.models
from lit_loss.models.optimization.recipe import harmless_class_paths

CLASS_KEY = "_class_path"  # among the arguments that LightningCLI saves
TEACHER_OPTIONS = "teacher_kwargs"  # among those of PretrainedDistilledLM
TRUST_FLAG = "--trust_checkpoint"
TRUST_HELP = "let the checkpoint run any code that it names or has pickled; only for one whose source you trust"

_PLAIN = (bool, int, float, str, bytes, NoneType, PurePath, Enum, Collection)
_DATASET_KEYS = ("path", "dataset", "val_dataset", "test_dataset")
_BUILT_IN_ATTENTION = (None, "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
_CHOOSING_FILES = ("ignore_mismatched_sizes", "local_files_only", "subfolder", "use_safetensors", "variant")


def code_in(arguments: Mapping[str, Any], may_import: Callable[[str], bool]) -> Iterator[str]:
    """The names in a class's saved arguments, its own first. Classes are imported only if ``may_import`` says so."""
    rest = {key: value for key, value in arguments.items() if key != CLASS_KEY}
    return _in_call(arguments[CLASS_KEY], rest, may_import)


def code_given(parser: ArgumentParser, config: Namespace, section: str) -> list[str]:
    """The names in what the user gave, as a checkpoint would spell them, and those among the classes' defaults."""
    arguments = as_saved(yaml.safe_load(parser.dump(config, skip_validation=True)).get(section))
    return list(code_in(arguments, lambda name: True)) if CLASS_KEY in arguments else []


def is_own(name: str) -> bool:
    """Only exact public names count, since a path that merely starts with ours can reach whatever a module imported."""
    return name in _own_names()


def foreign_code(arguments: Mapping[str, Any], given: Collection[str] = ()) -> list[str]:
    """The names in saved arguments that are neither lit_loss's own nor among those that the user has ``given``."""

    def is_allowed(name: str) -> bool:
        return is_own(name) or name in given

    return list(dict.fromkeys(name for name in code_in(arguments, is_allowed) if not is_allowed(name)))


def refuse_foreign_code(path: Any, section: str, arguments: Mapping[str, Any], given: Collection[str]) -> None:
    """``section`` is "model" or "data"."""
    if names := foreign_code(arguments, given):
        is_class = names[0] == arguments[CLASS_KEY]
        raise ValueError(
            f"{path} names code for its {section} that is not lit_loss's own: {', '.join(map(repr, names))}. A "
            "checkpoint alone may not run that. Add --config with a config that names it too, such as your run's "
            f"config.yaml, or {f'--{section} {names[0]}, or ' if is_class and names[0].isprintable() else ''}"
            f"{TRUST_FLAG} if you trust its source."
        )


def as_saved(spec: Any) -> dict[str, Any]:
    """A config's ``model`` or ``data`` section, in the flat form in which a checkpoint holds it."""
    spec = {"class_path": spec} if isinstance(spec, str) else spec or {}
    named = {CLASS_KEY: spec["class_path"]} if "class_path" in spec else {}
    if not spec.keys() & {"class_path", "init_args", "dict_kwargs"}:
        return dict(spec)
    return named | (spec.get("init_args") or {}) | (spec.get("dict_kwargs") or {})


def as_spec(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of :func:`as_saved`."""
    return {"class_path": arguments[CLASS_KEY], "dict_kwargs": {k: v for k, v in arguments.items() if k != CLASS_KEY}}


@cache
def _own_names() -> frozenset[str]:
    names = set()
    for module in (lit_loss, lit_loss.data, lit_loss.functional, lit_loss.models):
        for name in module.__all__:
            if hasattr(value := getattr(module, name), "__qualname__"):
                names |= {f"{module.__name__}.{name}", f"{value.__module__}.{value.__qualname__}"}
    return frozenset(name for name in names if name.startswith("lit_loss.")) | harmless_class_paths()


def _in_call(name: Any, arguments: Mapping[Any, Any], may_import: Callable[[str], bool]) -> Iterator[str]:
    yield str(name)
    if not may_import(str(name)):
        return
    try:
        hints = {parameter.name: parameter.annotation for parameter in parameters_of(pkgutil.resolve_name(name))}
    except (ImportError, AttributeError, ValueError):  # which the parser will report
        hints = {}
    arguments = _with_source_of_teacher(arguments)
    yield from _of_libraries(arguments)
    for key, value in arguments.items():
        # The parser takes `a.b` and `a+` for parts of `a`. Whatever is under such a key is taken to be a name.
        is_plain_key = str(key).isidentifier() and key not in ("class_path", "init_args", "dict_kwargs")
        yield from _in_value(value, hints.get(key, Any) if is_plain_key else Callable, may_import)


def _with_source_of_teacher(arguments: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A teacher's options are judged as a model's are, so consent to them holds for that teacher alone."""
    given = arguments.get(TEACHER_OPTIONS)
    given = _as_yaml(given) if isinstance(given, str) else given
    if not isinstance(given, Mapping):
        return arguments
    return {**arguments, TEACHER_OPTIONS: {**given, "model_name": arguments.get("teacher_name")}}


@cache
def parameters_of(component: Any) -> list[Any]:
    """Also those behind ``**kwargs``, as the parser sees them."""
    return get_signature_parameters(component)


def _in_value(value: Any, hint: Any, may_import: Callable[[str], bool]) -> Iterator[str]:
    if isinstance(value, str):
        if _takes_code(hint) and not _is_text(value, hint):
            yield value
        elif (loaded := _as_yaml(value)) != value:
            yield from _in_value(loaded, hint, may_import)
    elif isinstance(value, Mapping) and "class_path" in value:
        parts = [key for key in ("init_args", "dict_kwargs") if isinstance(value.get(key), Mapping)]
        yield str(value["class_path"])
        for part in parts:
            yield from _in_call(value["class_path"], value[part], may_import)
        yield from _in_value([value[key] for key in value if key not in ("class_path", *parts)], Callable, may_import)
    elif isinstance(value, Mapping):
        yield from _of_libraries(value)
        for key, item in value.items():
            yield from _in_value(item, Callable if str(key).endswith("class_path") else _inside(hint), may_import)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _in_value(item, _inside(hint), may_import)


def _of_libraries(arguments: Mapping[Any, Any]) -> Iterator[str]:
    """Plain arguments that make transformers, PEFT or datasets run code. Consent holds for one source only."""
    source = ", ".join(str(arguments[key]) for key in ("model_name", "path", "data_files") if key in arguments)
    source += f" at {arguments['revision']}" if arguments.get("revision") else ""
    if arguments.get("attn_implementation") not in _BUILT_IN_ATTENTION:  # any other names a repository of kernels
        yield f"attn_implementation={arguments['attn_implementation']}"
    if given := arguments.get("from_pretrained_kwargs"):
        for key, value in given.items() if isinstance(given, Mapping) else [("from_pretrained_kwargs", given)]:
            if not _only_loads(key, value):
                yield f"{key}={pformat(value, width=sys.maxsize)} for {source}"
    if arguments.get("trust_remote_code"):
        yield f"trust_remote_code for {source}"
    if arguments.get("megatron_config"):
        yield str(arguments.get("megatron_core", "megatron.core"))
    if any(isinstance(arguments.get(key), str) and arguments[key] == "pandas" for key in _DATASET_KEYS):
        yield f"the pickle reader of datasets for {source}"


def _only_loads(key: Any, value: Any) -> bool:
    """The arguments of ``from_pretrained`` that are known to run nothing. Others can fetch kernels, or unpickle."""
    if key == "quantization_config":
        is_given = isinstance(value, Mapping) and ("load_in_4bit" in value or "load_in_8bit" in value)
        return is_given and value.get("quant_method", "bitsandbytes") == "bitsandbytes"
    return key in _CHOOSING_FILES or (
        key == "experts_implementation" and value in ("eager", "grouped_mm", "batched_mm")
    )


def _takes_code(hint: Any) -> bool:
    """Whether any part of a type is other than plain data."""
    origin = get_origin(hint) or hint
    if origin in (Any, Parameter.empty, Ellipsis, Literal):
        return False
    is_plain = origin in (Union, UnionType) or (isinstance(origin, type) and issubclass(origin, _PLAIN))
    return not is_plain or any(map(_takes_code, get_args(hint)))


def _inside(hint: Any) -> Any:
    """Inside a value that may hold code, every string is taken to be a name."""
    return Callable if _takes_code(hint) else Any


def _is_text(value: str, hint: Any) -> bool:
    """Whether a parameter that takes code also takes this string as it is, like a schedule's or a model's name."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    if any(get_origin(option) is Literal and value in get_args(option) for option in options):
        return True
    is_config = ":" in value or os.path.isfile(os.path.expanduser(value))  # the parser would read a class from there
    return options[0] is str and not is_config


def _as_yaml(text: str) -> Any:
    try:
        return get_loader("yaml")(text)
    except (yaml.YAMLError, ValueError):
        return text
