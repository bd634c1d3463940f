"""From the generation arguments of a task and of the user to those of a module's ``generate``."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lit_loss.functional.options import check_whole_number
from lit_loss.mixins import MaskedDiffusionMixin, TokenLossMixin

Module = TokenLossMixin | MaskedDiffusionMixin

_NAMES_OF_LENGTH = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # as the harness has them
_OF_THE_HARNESS = {"until", "do_sample", *_NAMES_OF_LENGTH}
_SET_BY_EVALUATION = {"attention_mask", "end_token_id", "on_step", "sample_id", "seed", "stop"}
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "top_p": 1, "top_k": 0, "min_p": 0}  # these ask for nothing
_FOR_SAMPLING = ("top_p", "top_k")
_SAMPLERS_WITHOUT_CHANCE = (None, "confidence", "entropy", "margin", "threshold")  # a causal model has none


@dataclass(frozen=True)
class Decoding:
    """How prompts are continued."""

    max_new_tokens: int
    until: tuple[str, ...]
    arguments: dict[str, Any]  # the others of `generate`

    @property
    def is_random(self) -> bool:
        return self.arguments["temperature"] != 0 or self.arguments.get("sampler") not in _SAMPLERS_WITHOUT_CHANCE

    @property
    def settings(self) -> dict[str, Any]:
        return {"max_new_tokens": self.max_new_tokens, "until": list(self.until), **self.arguments}


def checked_generation(module: Module, given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own arguments. One that nothing would read is an error."""
    if not isinstance(given, Mapping):
        raise ValueError(f"generation must be a mapping of arguments, such as {{'steps': 16}}, but is {given!r}.")
    known = _arguments_of(module) | _OF_THE_HARNESS
    if unknown := [name for name in given if name not in known]:
        listed = ", ".join(sorted(known - {*_NAMES_OF_LENGTH} | {"max_new_tokens"}))
        raise ValueError(f"{type(module).__name__} has no generation argument `{unknown[0]}`. It takes {listed}.")
    return dict(given)


def decoding_of(module: Module, task: Mapping[str, Any], user: Mapping[str, Any], default_length: int) -> Decoding:
    """The user's arguments win over the task's. As in the harness, decoding is greedy unless one of them samples."""
    if user.keys() & {"do_sample", "temperature"}:  # the two are one choice, so the task's half is not mixed in
        task = {name: value for name, value in task.items() if name != "do_sample"}
        if "temperature" not in user and not (user["do_sample"] and task.get("temperature")):
            task.pop("temperature", None)
    lengths = [source[name] for source in (user, task) for name in _NAMES_OF_LENGTH if source.get(name) is not None]
    check_whole_number("max_new_tokens", length := next(iter(lengths), default_length), 1)
    given = {name: value for name, value in {**task, **user}.items() if value is not None}
    given = {name: value for name, value in given.items() if name not in _NEUTRAL or value != _NEUTRAL[name]}
    until = given.get("until", ())

    known = _arguments_of(module)
    arguments = {name: value for name, value in given.items() if name in known}
    for name in sorted(given.keys() - known - _OF_THE_HARNESS):
        _warn(f"The task's generation argument `{name}` has no effect, since {type(module).__name__} does not take it.")
    temperature = arguments["temperature"] = _temperature(given)
    for name in _FOR_SAMPLING:
        if temperature == 0 and arguments.pop(name, None) is not None:
            _warn(f"`{name}` has no effect, since decoding is greedy. To sample, set a temperature above 0.")
    if isinstance(module, MaskedDiffusionMixin):
        usual = "confidence" if temperature == 0 else "ancestral"
        arguments.setdefault("sampler", getattr(module, "rollout_sampler", usual))
        if (size := getattr(module, "rollout_block_size", None)) is not None:
            arguments.setdefault("block_size", size)
    return Decoding(length, tuple(filter(None, [until] if isinstance(until, str) else map(str, until))), arguments)


def _temperature(given: Mapping[str, Any]) -> float:
    samples = given.get("do_sample")
    temperature = float(given.get("temperature", bool(samples)))
    if samples is not None and bool(samples) != (temperature != 0):
        _warn(f"Decoding is greedy, since do_sample is {samples} and temperature is {temperature}. Make them agree.")
        return 0.0
    return temperature


def _arguments_of(module: Module) -> set[str]:
    """The options of the mixin's ``generate``, and of any that overrides it."""
    methods = [vars(kind)["generate"] for kind in type(module).__mro__ if "generate" in vars(kind)]
    parameters = [parameter for method in methods for parameter in inspect.signature(method).parameters.values()]
    names = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY or p.default is not p.empty}
    return names - _SET_BY_EVALUATION - _OF_THE_HARNESS


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
