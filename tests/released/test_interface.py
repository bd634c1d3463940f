"""A program that was written against a release finds its names, arguments, flags and config values."""

import json
import pkgutil

import pytest

from tests.released import interface
from tests.released.releases import each, restricted

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(released, found):
    """Why a call that fitted the released parameters would now fail or mean something else."""
    reasons, kinds = [], {kind for kind, _ in found.values()}
    for place, (name, (kind, default)) in enumerate(released.items()):
        new_kind, new_default = found.get(name, (None, None))
        if kind.startswith("VAR_"):
            reasons += [f"{name} is gone"] * (kind not in kinds)
        elif new_kind is None:
            reasons.append(f"{name} is gone")
        elif new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            reasons.append(f"{name} was {kind}, and is {new_kind}")
        elif kind in POSITIONAL and list(found).index(name) != place:
            reasons.append(f"{name} has moved")
        elif default not in (interface.REQUIRED, new_default):
            reasons.append(f"{name} was {default}, and is {new_default}")
    had_star = any(kind == "VAR_POSITIONAL" for kind, _ in released.values())
    for name, (kind, default) in found.items():
        if name not in released and not kind.startswith("VAR_") and default == interface.REQUIRED:
            reasons.append(f"{name} is new and required")
        elif had_star and kind in POSITIONAL and released.get(name, [None])[0] not in POSITIONAL:
            reasons.append(f"{name} takes what went to *args")
    return reasons


def by_keyword(options):
    return {name: ["KEYWORD_ONLY", default] for name, default in options.items()}


@each("names")
def test_a_name_is_exported_with_its_arguments_and_members(release, name, case):
    thing = interface.resolve(name)
    module, _, exported = name.rpartition(".")
    assert not module or exported in pkgutil.resolve_name(module).__all__
    for item in case.get("items", ()):
        assert item in thing
    for base in case.get("bases", ()):
        assert issubclass(thing, pkgutil.resolve_name(base))
    if "options" in case:
        own, options = interface.arguments(thing)
        # An option may move between a class and its bases. A base may require what the class itself gives it.
        released = case["parameters"] | by_keyword(case["options"])
        kept = {key: value for key, value in options.items() if key in released}
        assert not breaks(released, own | by_keyword(kept))
    elif "parameters" in case:
        assert not breaks(case["parameters"], interface.parameters(thing))
    for attribute in case.get("attributes", ()):
        assert attribute in interface.attributes(thing)
    for member, released in case.get("members", {}).items():
        if released is None:
            assert member in interface.attributes(thing)
            assert not callable(getattr(thing, member, None)), f"{member} was a property."
        else:
            assert not breaks(released, interface.member(thing, member) or {}), member
            assert callable(getattr(thing, member)), f"{member} was a method."


@pytest.mark.parametrize(
    ("function", "reasons"),
    [
        (lambda a, b=1, new=0, *, c=2, **others: None, []),
        (lambda a=0, b=1, c=2, **kwargs: None, []),
        (lambda a, b=0, *, c=2, **kwargs: None, ["b was 1, and is 0"]),
        (lambda a, new=0, b=1, *, c=2, **kwargs: None, ["b has moved"]),
        (lambda a, *, b=1, c=2, **kwargs: None, ["b was POSITIONAL_OR_KEYWORD, and is KEYWORD_ONLY"]),
        (lambda a, b=1, *, new: None, ["c is gone", "kwargs is gone", "new is new and required"]),
    ],
)
def test_only_a_change_that_breaks_a_call_is_reported(function, reasons):
    released = interface.parameters(lambda a, b=1, *, c=2, **kwargs: None)
    assert breaks(released, interface.parameters(function)) == reasons


@each("options")
def test_options_are_attributes(release, name, case):
    assert interface.options_as_attributes(name, case["given"], case["values"]) == case["values"]


@each("strategies")
def test_a_strategy_name_means_the_same(release, name, case):
    assert restricted(interface.strategies(name), case) == case


@each("flags")
def test_a_subcommand_has_its_flags(release, name, case):
    found = interface.flags(name)
    for flag, released in case.items():
        may_be_optional = {"is_required": True, "default": "None"} if released["is_required"] else {}
        assert restricted(found[flag], released) | may_be_optional == released, flag
    assert not [flag for flag in found.keys() - case.keys() if found[flag]["is_required"]]


@each("configs")
def test_a_config_parses_to_the_same_values(release, name, case, files):
    released = json.loads((files / f"configs/{name}.values.json").read_text("utf-8"))
    assert restricted(interface.config_values(files, case["given"]), released) == released
