"""Writes docs/api.md from the signatures and docstrings of the public names."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from docstring_parser import google
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

import lit_loss
from lit_loss.evaluation import GenerativePerplexity, Perplexity
from lit_loss.functional.diffusion.own_sampler import SamplingStep
from lit_loss.network import Distillation, KeyValueCache, NetworkOutput, TokenPass
from lit_loss.verification.report import Check, Report

MODULES = (
    "lit_loss",
    "lit_loss.functional",
    "lit_loss.network",
    "lit_loss.data",
    "lit_loss.models",
    "lit_loss.evaluation",
    "lit_loss.testing",
)
INTRODUCTION = """# API reference

Every public name, with the type, default and meaning of each argument. An option or method that several classes share
is described once, and the others link to it. A class passes its `*args` and `**kwargs` on to its base classes.
"The host" is the CPU, and a [window](how-it-works.md) is every microbatch, on every rank, between two optimizer steps.

`lit_loss.pytorch_lightning` has the three strategy classes for a Trainer of `pytorch_lightning`, with equal arguments.
`python scripts/api_reference.py` writes this page from the docstrings.
"""
GUIDES = {
    "balance.md": "BalanceLossMixin balance_count detailed_balance subtrajectory_balance trajectory_balance",
    "command.md#the-small-models": "CausalLM DiffusionLM",
    "data.md": "TextDataModule",
    "diffusion.md": "MaskedDiffusionMixin",
    "distillation.md": "DistillationMixin PretrainedDistilledLM linear_kl_divergence",
    "evaluation.md": "Evaluator GenerativePerplexity HarnessLM Perplexity",
    "generation.md#a-sampler-of-your-own": "SamplingStep",
    "generation.md#a-cache-for-your-own-network": "KeyValueCache",
    "model-parallel.md": "ExactModelParallelStrategy SequenceSlice VocabShard padded_vocab_size",
    "noise.md": "KeyedRandom RowBounds",
    "objectives.md": "Distillation FrozenReference NetworkOutput StartingWeights TokenPass run_network",
    "output-layer.md#the-functions": "linear_cross_entropy linear_log_probs",
    "own-loss.md": "NormalizedLossMixin LossTerm KeyedCount Window",
    "packing.md": "PackedBatchSampler collate_packed collate_padded",
    "preferences.md": "PreferenceMixin PretrainedDiffusionPreferenceLM PretrainedPreferenceLM",
    "pretrained.md": "PretrainedCausalLM PretrainedDiffusionLM PretrainedMaskedLM",
    "strategies.md": "ExactDDPStrategy ExactDeepSpeedStrategy",
    "token-loss.md": "TokenLossMixin token_cross_entropy",
    "trajectories.md": "DiffusionGRPOMixin DiffusionGRPOLM PlannerHead Rollouts TeacherReward step_penalty "
    "unmask_log_prob",
    "verify.md": "verify",
    "verify.md#the-report": "Report Check",
    "verify.md#your-objective-in-pytest": "assert_exact",
    "window-loss.md": "WindowLossMixin contrastive_loss",
}


# What a module may define. The mixins look for these by name, so they have no signature in the library.
def hidden_states(batch: Mapping[str, Any]) -> Tensor:
    """Optional. Run everything but the head, for the fused output layer, and return ``[rows, length, H]``.

    Args:
        batch: The network's inputs by name, such as ``input_ids``.
    """


def output_head() -> nn.Module | None:
    """Optional. The module that turns hidden states into logits, or None for full logits."""


def tensor_parallel_plan(ranks: int) -> dict[str, ParallelStyle]:
    """Optional. Each submodule's ``ParallelStyle``, for tensor parallelism.

    Args:
        ranks: The number of ranks that share each layer.
    """


def planner_logits(hidden: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """Optional. The ``[rows, length]`` logits with which a planner chooses the positions to reveal.

    Args:
        hidden: The ``[rows, length, H]`` result of ``hidden_states``.
        batch: The batch that ``hidden_states`` was given.
    """


_NETWORK = {method.__name__: method for method in (hidden_states, output_head, tensor_parallel_plan)}
OPTIONAL_METHODS = {"TokenLossMixin": _NETWORK, "MaskedDiffusionMixin": _NETWORK | {"planner_logits": planner_logits}}
CALLED_BY_THE_LIBRARY = {"handles_gradient_accumulation", "sampler"}
_SPECIAL_TYPES = {NoneType: "None", None: "None", ...: "...", inspect.Parameter.empty: ""}
PUBLIC = {m.__name__: {name: getattr(m, name) for name in m.__all__} for m in map(importlib.import_module, MODULES)}
PUBLIC["lit_loss"] |= {"Report": Report, "Check": Check}
CLASSES = [thing for named in PUBLIC.values() for thing in named.values() if inspect.isclass(thing)]


def entries(thing, section):
    """The text for each name in the "param" or "attribute" section of a docstring."""
    found = google.parse(thing.__doc__ or "").params
    return {entry.arg_name.lstrip("*"): entry.description for entry in found if entry.args[0] == section}


# Users are handed these, and don't build them. tests/released/record.py reads this and the other constants.
_HANDED = (
    lit_loss.Rollouts,
    lit_loss.RowBounds,
    lit_loss.SequenceSlice,
    lit_loss.Window,
    SamplingStep,
    KeyValueCache,
    NetworkOutput,
    TokenPass,
    Distillation,
    Report,
    Check,
    Perplexity,
    GenerativePerplexity,
)
ATTRIBUTES = {kind.__name__: list(entries(kind, "attribute")) for kind in _HANDED}


def markdown(text):
    return re.sub(r":\w+:`", "`", " ".join(text.split())).replace("``", "`")


def summary(name, thing):
    """A docstring's first paragraph, and a link to the guide."""
    guides = [f" [More]({page})." for page, names in GUIDES.items() if name in names.split()]
    return markdown(thing.__doc__.split("\n\n")[0]) + "".join(guides)


def literal(value):
    return repr(value).replace("'", '"').removeprefix("datetime.")


def type_name(hint):
    """An annotation with its aliases spelled out and without module names, the same in every version of Python."""
    origin, parts = get_origin(hint), get_args(hint) or getattr(hint, "__constraints__", ())
    if isinstance(hint, list):
        return f"[{', '.join(map(type_name, hint))}]"
    if not parts:
        return _SPECIAL_TYPES.get(hint, getattr(hint, "__name__", ""))
    if origin in (Literal, Union, UnionType, None):
        return " | ".join(map(literal if origin is Literal else type_name, parts))
    return origin.__name__ + type_name(list(parts))


def table(*rows):
    """A header and its rows. A gap is refused, so that no argument goes without a type or a meaning."""
    if gaps := [row[0] for row in rows if not all(cell.strip("`") for cell in row)]:
        raise ValueError(f"{', '.join(gaps)} must have an annotation and an entry in the docstring.")
    header, *lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
    return ["\n".join([header, "|---" * len(rows[0]) + "|", *lines])] if lines else []


def parameters_of(function):
    return [p for p in inspect.signature(function, eval_str=True).parameters.values() if p.name != "self"]


def is_variadic(parameter):
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def call(name, parameters):
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return name + str(signature).replace("'", '"').replace("datetime.", "")


def argument_table(parameters, documented):
    """An argument has the meaning that the first of the ``documented`` functions or classes gives it."""
    meanings = {name: text for thing in reversed(documented) for name, text in entries(thing, "param").items()}

    def row(p):
        default = "none" if is_variadic(p) else "required" if p.default is p.empty else f"`{literal(p.default)}`"
        name = p.replace(annotation=p.empty, default=p.empty)
        return f"`{name}`", f"`{type_name(p.annotation)}`", default, markdown(meanings.get(p.name, ""))

    return table(("Argument", "Type", "Default", "Meaning"), *map(row, parameters))


def function_section(name, function, overridden=()):
    """What a docstring leaves out comes from the methods that it overrides, or from the function that it names."""
    named = re.findall(r"arguments\s+are\s+those\s+of\s+:func:`(\w+)`", function.__doc__)
    documented = [function, *overridden, *(function.__globals__[other] for other in named)]
    parameters, returns = parameters_of(function), google.parse(function.__doc__).returns
    usage = f"`{call(name, parameters)} -> {type_name(get_type_hints(function)['return'])}`"
    result = [] if returns is None else [f"Returns: {markdown(returns.description)}"]
    return [usage, summary(name, function), *argument_table(parameters, documented), *result]


def our_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("lit_loss.")]


def home_of(base):
    """Where a class's options and methods are described: at the class, or else at its simplest public subclass."""
    return min((kind for kind in CLASSES if base in kind.__mro__), key=lambda kind: len(kind.__mro__))


def options_of(kind):
    """Each argument that a class takes, also through ``**kwargs``, with the class that declares it."""
    found, already_set = {}, set()
    for base in (base for base in our_bases(kind) if "__init__" in vars(base)):
        parameters = parameters_of(base.__init__)
        for p in (p for p in parameters if not is_variadic(p) and p.name not in already_set):
            found.setdefault(p.name, (base, p))
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
        already_set |= set(re.findall(r"(\w+)=", inspect.getsource(base.__init__)))  # such as CausalLM's shift=True
    return found


def members_of(kind):
    """Each documented method and property, but for Lightning's hooks, with the class that declares it."""
    foreign = {name for base in kind.__mro__ if base not in our_bases(kind) for name in vars(base)}
    found = {}
    for base in our_bases(kind):
        for name, member in vars(base).items():
            is_listed = not name.startswith("_") and name not in foreign | CALLED_BY_THE_LIBRARY
            if is_listed and hasattr(member, "__get__") and member.__doc__:
                found.setdefault(name, (base, getattr(base, name)))
    return found


def attribute_table(kind, properties):
    hints, rows = get_type_hints(kind), [("Attribute", "Type", "Meaning")]
    for name, text in entries(kind, "attribute").items():
        rows.append((f"`{name}`", f"`{type_name(hints.get(name) or type(getattr(kind, name)))}`", markdown(text)))
    for name, member in properties.items():
        hint = get_type_hints(member.fget if isinstance(member, property) else member.func)["return"]
        rows.append((f"`{name}`", f"`{type_name(hint)}`", summary("", member)))
    return table(*rows)


def link(kind):
    return f"[`{kind.__name__}`](#{kind.__name__.lower()})"


def class_section(name, kind):
    options, members = {} if name in ATTRIBUTES else options_of(kind), members_of(kind)

    def at(home, declared):
        return {key: thing for key, (base, thing) in declared.items() if home_of(base) is home}

    first = next((base.__init__ for base in our_bases(kind) if "__init__" in vars(base)), lambda *args, **kwargs: None)
    usage = "You are given it, and don't build it." if name in ATTRIBUTES else f"`{call(name, parameters_of(first))}`"
    builds_on = [f" Builds on {link(base)}." for base in kind.__mro__[1:] if base in CLASSES][:1]
    parts = [usage, summary(name, kind) + "".join(builds_on)]
    parts += argument_table(at(kind, options).values(), our_bases(kind))
    for home in dict.fromkeys(home_of(base) for base in our_bases(kind) if home_of(base) is not kind):
        for words, declared in (("Options", options), ("Methods and attributes", members)):
            if shared := at(home, declared):
                parts.append(f"{words} as in {link(home)}: {', '.join(f'`{key}`' for key in shared)}.")
    own = at(kind, members) | OPTIONAL_METHODS.get(name, {})
    properties = {key: member for key, member in own.items() if isinstance(member, property | cached_property)}
    parts += attribute_table(kind, properties)
    for key in (key for key in own if key not in properties):
        overridden = [vars(base)[key] for base in our_bases(kind) if key in vars(base)]
        title = f"{name}.{key}" if inspect.ismethod(own[key]) else key
        parts += [f"#### {name}.{key}", *function_section(title, own[key], overridden)]
    return parts


def page():
    parts = []
    for title, named in PUBLIC.items():
        parts.append(f"## {title}")
        for name, thing in sorted(named.items(), key=lambda item: (callable(item[1]), inspect.isclass(item[1]))):
            if callable(thing):
                parts += [f"### {name}", *(class_section if inspect.isclass(thing) else function_section)(name, thing)]
            elif inspect.ismodule(thing):
                parts.append(f"[`{name}`](#{thing.__name__.replace('.', '')}): {summary(name, thing)}")
            else:  # a constant, whose docstring is in the source alone
                source = inspect.getsource(importlib.import_module(title))
                ((hint, text),) = re.findall(rf'^{name}: (.*?) = .*\n"""(.*)"""$', source, re.MULTILINE)
                parts.append(f"`{name}: {hint}`: {text}")
    wrapper = textwrap.TextWrapper(120, break_long_words=False, break_on_hyphens=False)
    return "\n\n".join([INTRODUCTION.strip(), *(p if p.startswith("|") else wrapper.fill(p) for p in parts)]) + "\n"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/api.md").write_text(page(), "utf-8")
