"""An experiment that shows whether a loss couples rows.

If a loss adds up over rows, with counts that come from the data, then one row's gradient does not depend on what the
network computes for another. So a batch gets each of its rows twice, the layers' outputs for the second copy are
disturbed, and the gradient that reaches the first copy is watched. Labels and masks stay as they are, and with them
every such count. Where the copies lie in a layer's output is found by comparing it with the output for one copy.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_loss.patches import Patches
from lit_loss.verification.rows import Microbatch
from lit_loss.verification.weights import Weights, distance, norm

# The first step has one copy of the rows, and each further step has two. These are the sizes of their noise, relative
# to a layer's output. Two steps without any show how much changes by itself. Weak noise keeps a deep network finite,
# and strong noise changes a count.
_NOISE = (0.0, 0.0, 0.3, 1.0, 3.0)
_FEWEST_ROWS, _MOST_ROWS = 2, 8
_CONTROL_MARGIN = 10
_LEAST_ROUNDING = 1e-4


class Coupling(NamedTuple):
    layer: str | None  # the first whose output for one row changed with another row; None if only the gradient did


class _Copies(NamedTuple):
    """Along ``axis``, a tensor has ``blocks`` blocks, such as two views, each with one copy and then the other."""

    axis: int
    blocks: int

    def of(self, values: Tensor, copy: int) -> Tensor:
        return values.unflatten(self.axis, (self.blocks, 2, -1)).select(self.axis + 1, copy)


@dataclass
class _Step:
    """What was seen of the first copy, by layer and call."""

    outputs: Weights = field(default_factory=dict)
    gradients: Weights = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)


class CouplingExperiment:
    """Watches a fit on one device, at a learning rate of 0, whose batches are those of :meth:`batches`."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = max(tolerance, _LEAST_ROUNDING)
        self._steps: list[_Step] = []
        self._copies: dict[str, _Copies] = {}

    @staticmethod
    def batches(window: Microbatch) -> list[Microbatch]:
        """One for each step. Half of the window's rows fit in memory twice."""
        rows = window[: min(max(len(window) // 2, _FEWEST_ROWS), _MOST_ROWS)]
        return [rows, *[rows * 2] * len(_NOISE)]

    def install(self, module: nn.Module, patches: Patches) -> None:
        self._steps, self._copies = [], {}
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        patches.wrap(module, "on_train_batch_start", self._start_step)
        for name, layer in module.named_modules():
            if list(layer.parameters(recurse=False)) and not isinstance(layer, torch.jit.ScriptModule):
                patches.enter_context(layer.register_forward_hook(partial(self._watch, name or type(layer).__name__)))

    def result(self) -> Coupling | None:
        doubled = self._steps[1:]
        if len(doubled) < len(_NOISE):
            return None
        for key in self._copies:
            if self._has_changed([{key: step.outputs[key]} if key in step.outputs else {} for step in doubled]):
                return Coupling(key.rpartition("#")[0])
        return Coupling(None) if self._has_changed([step.gradients for step in doubled]) else None

    def _has_changed(self, by_step: list[Weights]) -> bool:
        def change(before: Weights, after: Weights) -> float:
            return distance({key: before[key] for key in before.keys() & after.keys()}, after)

        by_itself, *with_noise = starmap(change, pairwise(by_step))
        limit = _CONTROL_MARGIN * by_itself + self._tolerance * norm(by_step[0])
        return any(limit < size < math.inf for size in with_noise)

    def _start_step(self, original: Any, *args: Any) -> Any:
        self._steps.append(_Step())
        return original(*args)

    def _watch(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> Any:
        if type(output) is tuple and output:  # as from attention or a recurrent layer
            return self._watch(name, layer, inputs, output[0]), *output[1:]
        if not self._steps or type(output) is not Tensor or not output.is_floating_point():
            return output
        number, step = len(self._steps) - 1, self._steps[-1]
        step.calls[name] += 1
        key, values = f"{name}#{step.calls[name]}", output.detach().to("cpu", copy=True)
        single = self._steps[0].outputs
        if number == 0:
            single[key] = values
        elif number == 1 and key in single and (found := self._find_copies(single[key], values)):
            self._copies[key] = found
        copies = self._copies.get(key)
        # A layer that gets a varying share of the rows, as an expert does, no longer has the copies where they were.
        if copies is None or values.shape != _doubled_shape(single[key], copies.axis):
            return output
        step.outputs[key] = copies.of(values, 0).clone()
        noise = torch.zeros_like(values)
        if size := _NOISE[number - 1]:
            copies.of(noise, 1).normal_(generator=torch.Generator().manual_seed(number))
            noise *= size * step.outputs[key].float().square().mean().sqrt()
        output = output + noise.to(output.device)  # a sum saves no tensor that checkpointing would miss
        if output.requires_grad:
            output.register_hook(partial(_add_gradient, step.gradients, key, copies))
        return output

    def _find_copies(self, single: Tensor, doubled: Tensor) -> _Copies | None:
        """None unless exactly one arrangement fits. Several do where all rows are alike, as in position embeddings."""
        candidates = [
            _Copies(axis, blocks)
            for axis, size in enumerate(single.shape)
            for blocks in range(1, size + 1)
            if size % blocks == 0 and doubled.shape == _doubled_shape(single, axis)
        ]
        once = {"": single}
        fitting = [
            copies
            for copies in candidates
            if all(distance(once, {"": copies.of(doubled, copy)}) <= self._tolerance * norm(once) for copy in (0, 1))
        ]
        return fitting[0] if len(fitting) == 1 else None


def _doubled_shape(single: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(size * (2 if index == axis else 1) for index, size in enumerate(single.shape))


def _add_gradient(gradients: Weights, key: str, copies: _Copies, gradient: Tensor) -> None:
    gradients[key] = gradients.get(key, 0) + copies.of(gradient.detach(), 0).cpu()
