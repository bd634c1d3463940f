"""Writes docs/api.md from the signatures and docstrings of the public names."""

import dataclasses
import importlib
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import lit_loss
from lit_loss.verification.report import Check, Report

MODULES = (
    "lit_loss",
    "lit_loss.functional",
    "lit_loss.network",
    "lit_loss.data",
    "lit_loss.models",
    "lit_loss.testing",
)
INTRODUCTION = """# API reference

Every public name, with its signature. The linked pages say what the arguments mean, and `help()` adds their types.
A class also has the methods of the one that it builds on. `python scripts/api_reference.py` writes this page.

`lit_loss.pytorch_lightning` has the three strategy classes for a Trainer of `pytorch_lightning`, with equal arguments.
"""
GUIDES = {
    "balance.md": "BalanceLossMixin balance_count detailed_balance subtrajectory_balance trajectory_balance",
    "command.md#the-small-models": "CausalLM DiffusionLM",
    "data.md": "TextDataModule",
    "diffusion.md": "MaskedDiffusionMixin",
    "model-parallel.md": "ExactModelParallelStrategy SequenceSlice VocabShard padded_vocab_size",
    "objectives.md": "FrozenReference NetworkOutput run_network",
    "output-layer.md#the-functions": "linear_cross_entropy linear_log_probs",
    "own-loss.md": "NormalizedLossMixin LossTerm KeyedCount Window",
    "packing.md": "PackedBatchSampler collate_packed collate_padded",
    "pretrained.md": "PretrainedCausalLM PretrainedDiffusionLM PretrainedMaskedLM",
    "strategies.md": "ExactDDPStrategy ExactDeepSpeedStrategy",
    "token-loss.md": "TokenLossMixin token_cross_entropy",
    "trajectories.md": "DiffusionGRPOMixin DiffusionGRPOLM PlannerHead Rollouts TeacherReward step_penalty "
    "unmask_log_prob",
    "verify.md": "verify",
    "verify.md#the-report": "Report Check",
    "verify.md#your-objective-in-pytest": "assert_exact",
}
# What a module may define. The mixins look for these by name, so they have no signature in the source.
_NETWORK = {
    "hidden_states(batch)": "`[rows, length, H]`: everything but the head, for the fused output layer.",
    "output_head()": "The module that turns hidden states into logits, or None for full logits.",
    "tensor_parallel_plan(ranks)": "Each submodule's `ParallelStyle`, for tensor parallelism.",
}
OPTIONAL_METHODS = {
    "TokenLossMixin": _NETWORK,
    "MaskedDiffusionMixin": _NETWORK | {"planner_logits(hidden, batch)": "`[rows, length]`: a planner's logits."},
}
# Users are handed these, and don't build them.
RETURNED = {"lit_loss": {"Report": Report, "Check": Check}}
ATTRIBUTES = {
    **{kind.__name__: [f.name for f in dataclasses.fields(kind)] for kind in (lit_loss.Rollouts, Report, Check)},
    "NetworkOutput": [],
    "SequenceSlice": ["whole", "start", "width", "length"],
    "Window": ["index", "rank", "is_filler"],
}
CALLED_BY_THE_LIBRARY = {"handles_gradient_accumulation", "sampler"}


def summary(thing):
    """A docstring's first paragraph, as Markdown."""
    text = " ".join(inspect.cleandoc(thing.__doc__).split("\n\n")[0].split())
    text = re.sub(r":\w+:`", "`", text).replace("``", "`")
    return text.removesuffix("::") + "." if text.endswith("::") else text


def call(name, parameters):
    def shown(parameter):
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = repr(parameter.default).replace("'", '"').removeprefix("datetime.")
        return stars + parameter.name + ("" if parameter.default is parameter.empty else f"={default}")

    words, has_star = [], False
    for parameter in parameters:
        words += ["*"] * (parameter.kind is parameter.KEYWORD_ONLY and not has_star) + [shown(parameter)]
        has_star |= parameter.kind in (parameter.VAR_POSITIONAL, parameter.KEYWORD_ONLY)
    return f"`{name}({', '.join(words)})`"


def parameters_of(function):
    return [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]


def is_ours(kind):
    return kind.__module__.startswith("lit_loss.")


def arguments_of(kind, inherited):
    """A class's own arguments, and those that it passes on to bases of ours other than ``inherited``."""
    bases = [base for base in kind.__mro__ if is_ours(base) and "__init__" in vars(base) and base not in inherited]
    if not bases:
        return parameters_of(lambda *args, **kwargs: None)
    parameters = parameters_of(bases[0].__init__)
    for base in bases[1:]:
        if parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
            named = {parameter.name for parameter in parameters}
            passed_on = [p for p in parameters_of(base.__init__) if p.name not in named]
            parameters[-1:-1] = [p.replace(kind=p.KEYWORD_ONLY) for p in passed_on]
    return parameters


def members_of(kind, inherited):
    """The documented methods and properties, but for Lightning's hooks and what ``inherited`` has."""
    foreign = {name for base in kind.__mro__ if not is_ours(base) for name in vars(base)}
    members = {}
    for base in filter(is_ours, kind.__mro__):
        for name, member in vars(base).items() if base not in inherited else ():
            is_listed = not name.startswith("_") and name not in foreign | CALLED_BY_THE_LIBRARY
            if is_listed and isinstance(member, property | cached_property) and member.__doc__:
                members.setdefault(name, f"`{name}`: {summary(member)}")
            elif is_listed and inspect.isroutine(member) and member.__doc__:
                title = f"{kind.__name__}.{name}" if isinstance(member, classmethod | staticmethod) else name
                members.setdefault(name, f"{call(title, parameters_of(getattr(base, name)))}: {summary(member)}")
    return list(members.values())


def wrapped(text, indent=""):
    return textwrap.fill(text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def described(name, thing):
    guides = [f" [More]({page})." for page, names in GUIDES.items() if name in names.split()]
    return summary(thing) + "".join(guides)


def class_section(name, kind, public):
    parent = next((base for base in kind.__mro__[1:] if base in public), None)
    inherited = () if parent is None else parent.__mro__
    if name in ATTRIBUTES:
        usage = "Attributes: " + ", ".join(f"`{attribute}`" for attribute in ATTRIBUTES[name]) + "."
        usage = usage if ATTRIBUTES[name] else "It is returned to you, and has only methods."
    else:  # a ready module sets some of its mixin's options itself, so only mixins list what they inherit
        usage = call(name, arguments_of(kind, () if name.endswith("Mixin") else inherited))
    builds_on = "" if parent is None else f" Builds on [`{parent.__name__}`](#{parent.__name__.lower()})."
    members = members_of(kind, inherited)
    members += [f"`{method}`: Optional. {text}" for method, text in OPTIONAL_METHODS.get(name, {}).items()]
    listed = "\n".join(wrapped(f"- {member}", "  ") for member in members)
    return [f"### {name}", wrapped(usage), wrapped(described(name, kind) + builds_on), *[listed] * bool(listed)]


def page():
    modules = {name: importlib.import_module(name) for name in MODULES}
    public = [getattr(module, name) for module in modules.values() for name in module.__all__]
    parts = [INTRODUCTION.strip()]
    for title, module in modules.items():
        named = {name: getattr(module, name) for name in module.__all__} | RETURNED.get(title, {})
        functions, classes = [], []
        for name, thing in named.items():
            if inspect.isclass(thing):
                classes += class_section(name, thing, public)
            elif inspect.ismodule(thing):
                functions.append(f"- [`{name}`](#{thing.__name__.replace('.', '')}): {summary(thing)}")
            elif callable(thing):
                functions.append(f"- {call(name, parameters_of(thing))}: {described(name, thing)}")
            else:  # a constant, whose docstring is in the source alone
                (text,) = re.findall(rf'^{name}\b.*\n"""(.*)"""$', inspect.getsource(module), re.MULTILINE)
                functions.append(f"- `{name}`: {text}")
        listed = "\n".join(wrapped(function, "  ") for function in functions)
        parts += [f"## {title}", *[listed] * bool(listed), *classes]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/api.md").write_text(page(), "utf-8")
