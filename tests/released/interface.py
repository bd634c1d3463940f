"""The names, arguments, flags and config values that a program can rely on, as plain values."""

import argparse
import dis
import inspect
import typing
from contextlib import chdir
from functools import cached_property
from importlib import import_module

import pytest
import yaml

from tests.harness.command import lit_loss

REQUIRED = "required"


def resolve(name):
    """What a public name refers to. ``Report`` and ``Check`` are not exported, but ``verify`` returns them."""
    if name == "Report":
        return typing.get_type_hints(resolve("lit_loss.verify"))["return"]
    if name == "Check":
        return typing.get_args(typing.get_type_hints(resolve("Report"))["checks"])[0]
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)


def is_ours(kind):
    return kind.__module__.startswith("lit_loss.")


def parameters(function):
    """Each parameter's kind and default by its name, in order."""
    return {
        p.name: [p.kind.name, REQUIRED if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    }


def arguments(kind):
    """A class's own parameters, and the options that its ``**kwargs`` pass on to other classes of lit_loss."""
    inits = [parameters(base.__init__) for base in kind.__mro__ if is_ours(base) and "__init__" in vars(base)]
    own, *others = inits or [parameters(lambda *args, **kwargs: None)]  # which all go to Lightning's class
    passed_on, previous = {}, own
    for other in others:
        if not any(how == "VAR_KEYWORD" for how, _ in previous.values()):
            break
        named = {name: default for name, (how, default) in other.items() if not how.startswith("VAR_")}
        passed_on, previous = named | passed_on, other
    return own, {name: default for name, default in passed_on.items() if name not in own}


def member(kind, name):
    """A method's parameters, or None for a property."""
    found = getattr(kind, name)
    return None if isinstance(found, property | cached_property) or not callable(found) else parameters(found)


def attributes(kind):
    """What an instance has: the class's own names and fields, and those that ``__init__`` assigns."""
    names = set(dir(kind))
    for base in filter(is_ours, kind.__mro__):
        names |= set(inspect.get_annotations(base))
        if inspect.isfunction(base.__init__):
            names |= {step.argval for step in dis.get_instructions(base.__init__) if step.opname == "STORE_ATTR"}
    return names


def options_as_attributes(class_path, given, names):
    instance = resolve(class_path)(**given)
    return {name: repr(getattr(instance, name)) for name in names if hasattr(instance, name)}


def strategies(package):
    """The class and the arguments behind each ``exact_`` name in one Lightning package's registry."""
    module = import_module(
        {"lightning.pytorch": "lit_loss", "pytorch_lightning": "lit_loss.pytorch_lightning"}[package]
    )
    public = {id(getattr(module, name)): name for name in module.__all__}
    return {
        name: [public.get(id(entry["strategy"])), repr(sorted(entry["init_params"].items()))]
        for name, entry in import_module(package).strategies.StrategyRegistry.items()
        if name.startswith("exact_")
    }


def flags(subcommand):
    """What the parser that answers ``--help`` takes. Flags of the Trainer, or with a colon, are other projects'."""
    parsers = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "print_help", lambda parser, *_: parsers.append(parser))
        lit_loss(subcommand, "--help")
    return {
        flag: {
            "default": None if flag == "--device" else repr(action.default),  # which depends on the machine
            "nargs": action.nargs,
            "is_required": action.required,
            "choices": dict.fromkeys(action.choices or (), True),
        }
        for action in parsers[0]._actions
        for flag in action.option_strings
        if not flag.startswith("--trainer.") and ":" not in flag
    }


def config_values(folder, given):
    """Every key's value once ``lit-loss fit`` has parsed these arguments."""
    with chdir(folder):
        return yaml.safe_load(lit_loss("fit", *given, "--print_config"))
