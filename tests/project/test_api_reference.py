"""The API reference is up to date, and gives every public argument a type and a meaning."""

import inspect
import re
import runpy

import pytest

from tests.harness.launch import ROOT
from tests.released import interface


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/api_reference.py"))


@pytest.fixture(scope="module")
def sections(script):
    """The text under each heading of the page that the source gives."""
    _, *parts = re.split(r"^#+ (.*)\n", script["page"](), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def described(section):
    """The names in a section's tables that have every cell filled."""
    return re.findall(r"^\| `\**(\w+)` \| `[^`]+` \| \S.*\S \|$", section, re.MULTILINE)


def linked(section):
    """Each option that a section leaves to another class, and that class."""
    lists = re.findall(r"Options as in \[`(\w+)`\][^:]*:([^.]*)\.", section)
    return {option: home for home, options in lists for option in re.findall(r"\w+", options)}


def test_the_api_reference_is_that_of_the_source(script):
    assert (ROOT / "docs/api.md").read_text("utf-8") == script["page"](), "Run: python scripts/api_reference.py"


def test_every_public_argument_has_a_type_and_a_meaning(script, sections):
    things = {name: thing for named in script["PUBLIC"].values() for name, thing in named.items()}
    for name, thing in things.items():
        if inspect.isfunction(thing):
            assert described(sections[name]) == list(interface.parameters(thing)), name
        elif inspect.isclass(thing) and name not in script["ATTRIBUTES"]:
            own, passed_on = interface.arguments(thing)
            taken = {key for key, (kind, _) in own.items() if not kind.startswith("VAR_")}
            taken |= passed_on.keys() if name.endswith("Mixin") else set()  # a ready module sets some itself
            homes = linked(sections[name])
            for argument in taken:
                assert argument in described(sections[homes.get(argument, name)]), f"{name}: {argument}"
    for title in (title for title in sections if "." in title and not title.startswith("lit_loss")):
        name, method = title.split(".")
        function = script["OPTIONAL_METHODS"].get(name, {}).get(method) or getattr(things[name], method)
        assert described(sections[title]) == list(interface.parameters(function)), title


def without_a_type(rows) -> None:
    """Show some rows.

    Args:
        rows: How many.
    """


def without_a_meaning(rows: int) -> None:
    """Show some rows."""


@pytest.mark.parametrize("function", [without_a_type, without_a_meaning])
def test_an_argument_without_a_type_or_a_meaning_is_refused(script, function):
    with pytest.raises(ValueError, match="`rows` must have an annotation and an entry in the docstring"):
        script["function_section"]("show", function)


def test_an_inherited_option_is_described_once_and_linked(sections):
    assert [title for title, text in sections.items() if "reduction" in described(text)] == ["TokenLossMixin"]
    for name in ("MaskedDiffusionMixin", "DiffusionGRPOMixin", "CausalLM"):
        assert linked(sections[name])["reduction"] == "TokenLossMixin"


@pytest.mark.parametrize(("name", "option"), [("CausalLM", "shift"), ("DiffusionLM", "mask_token_id")])
def test_an_option_that_a_ready_module_sets_itself_is_not_offered(sections, name, option):
    assert option not in [*linked(sections[name]), *described(sections[name])]


@pytest.mark.parametrize(
    ("name", "attribute"), [("NormalizedLossMixin", "prepares_evaluation_batches"), ("Window", "is_training")]
)
def test_an_attribute_is_listed(sections, name, attribute):
    assert attribute in described(sections[name])
