"""Running a module with other values in the place of some weights, while the weights themselves stay untouched.

Engines and optimizers find a weight in its layer's ``_parameters``, and the layer's code finds it as an attribute. So
for a while each layer gets a subclass, in which a property of that name gives the stand-in. That is how
``torch.nn.utils.parametrize`` works too.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode

from lit_loss.parallel.copies import Spread, awaits_fsdp, laid_out_like, whole_shape
from lit_loss.patches import Patches
from lit_loss.window.batches import tensors_in

_STAND_INS = "_lit_loss_stand_ins"
_READS_NO_VALUE = ("to", "data", "grad")  # as in `inputs.to(weight)` and `weight.data.new(size)`


def named_weights(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The parameters and buffers, under every name that they have."""
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def misfit(module: nn.Module, values: Mapping[str, Tensor | Spread]) -> str | None:
    """The first of these names under which the module has no weight of that shape."""
    shapes = {name: whole_shape(weight) for name, weight in named_weights(module)}
    return next((name for name in values if shapes.get(name) != values[name].shape), None)


@contextmanager
def standing_in(module: nn.Module, values: Mapping[str, Tensor | Spread], device: torch.device) -> Iterator[None]:
    """Inside, the module computes with these values, which are named as its weights are. Tied weights stay tied."""
    named = named_weights(module)
    by_weight = {id(weight): values[name] for name, weight in named if name in values}
    by_layer: dict[nn.Module, dict[str, _StandIn]] = defaultdict(dict)
    for name, weight in named:
        if id(weight) in by_weight:
            path, _, attribute = name.rpartition(".")
            layer = module.get_submodule(path)
            by_layer[layer][attribute] = _StandIn(layer, attribute, by_weight[id(weight)], device)
    with Patches() as patches:
        for layer, stand_ins in by_layer.items():
            vars(layer)[_STAND_INS] = stand_ins
            patches.callback(vars(layer).pop, _STAND_INS)
            patches.callback(setattr, layer, "__class__", type(layer))
            layer.__class__ = _with_properties(cast(type, type(layer)), frozenset(stand_ins))
        # Under FSDP the ranks may use different layers of a unit, such as experts. So all gather the unit as a whole.
        for unit in (unit for unit in module.modules() if isinstance(unit, FSDPModule)):
            own = [one for layer in _layers_of(unit) for one in by_layer.get(layer, {}).values()]
            if own:
                _hold(own)  # if the step has gathered the unit already
                patches.enter_context(unit.register_forward_pre_hook(partial(_hold, own)))
                patches.enter_context(unit.register_forward_hook(partial(_release, own)))
        yield


class Bypasses(TorchFunctionMode):
    """Inside, it notes the weights that are computed with although they have stand-ins. That slows each operation."""

    def __init__(self, module: nn.Module, values: Mapping[str, Any]) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in named_weights(module) if name in values}
        # TorchScript reads a layer's weights past Python, and so past this mode too.
        layers = {name: module.get_submodule(name.rpartition(".")[0]) for name in values}
        self.found = [name for name, layer in layers.items() if isinstance(layer, torch.jit.ScriptModule)]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(getattr(function, "__self__", None), "__name__", None) or getattr(function, "__name__", "")
        takes_only_its_kind = name in _READS_NO_VALUE or name.startswith("new") or name.endswith(("_like", "_as"))
        if tensors_in(result) and not takes_only_its_kind:
            self.found += [self._names[id(t)] for t in tensors_in([args, kwargs]) if id(t) in self._names]
        return result


class _StandIn:
    def __init__(self, layer: nn.Module, attribute: str, values: Tensor | Spread, device: torch.device) -> None:
        self._layer, self._attribute, self._values, self._device = layer, attribute, values, device
        self.held: Tensor | None = None

    @property
    def weight(self) -> Any:
        """As it is now: FSDP puts another object there while it is gathered."""
        return dict.get(self._layer._parameters, self._attribute, self._layer._buffers.get(self._attribute))

    def read(self) -> Tensor:
        if awaits_fsdp(weight := self.weight):
            return weight
        if self._attribute in self._layer._parameters and not isinstance(weight, nn.Parameter):
            return weight  # the layer has read the stand-in, and has put its own part of that there for one call
        if self.held is not None:
            return self.held
        values = self._values
        return laid_out_like(values.whole(self._device) if isinstance(values, Spread) else values, weight)


def _hold(stand_ins: list[_StandIn], *_: Any) -> None:
    for stand_in in stand_ins:
        stand_in.held = None if awaits_fsdp(stand_in.weight) else stand_in.read()


def _release(stand_ins: list[_StandIn], *_: Any) -> None:
    for stand_in in stand_ins:
        if awaits_fsdp(stand_in.weight):
            stand_in.held = None


def _layers_of(unit: nn.Module) -> Iterator[nn.Module]:
    yield unit
    for child in unit.children():
        if not isinstance(child, FSDPModule):
            yield from _layers_of(child)


@cache
def _with_properties(kind: type, names: frozenset[str]) -> type:
    def read(name: str, layer: nn.Module) -> Tensor:
        return vars(layer)[_STAND_INS][name].read()

    members = {name: property(partial(read, name)) for name in names}
    return type(kind)(
        kind.__name__, (kind,), members | {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    )
