"""Running the network and scoring any targets, for an objective that is written with public names only."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.network.inference import evaluating
from lit_loss.network.outputs import Outputs, check_labels
from lit_loss.network.view import Network
from lit_loss.window.objective import step_of
from lit_loss.window.step import Step


class NetworkOutput:
    """The result of one forward pass. Its methods apply the output layer, also if an engine has sharded its weight."""

    def __init__(self, outputs: Outputs, step: Step | None, *, is_frozen: bool = False) -> None:
        self._outputs, self._step, self._is_frozen = outputs, step, is_frozen

    def log_probs(self, targets: Tensor) -> Tensor:
        """Each target's log-probability as ``[rows, length]``, and 0 where the target is -100.

        Args:
            targets: ``[rows, length]`` token ids, each at the position that predicts it, with -100 where nothing is
                scored.
        """
        plain = replace(self._outputs.softmax, label_smoothing=0.0, z_loss=0.0)
        places, losses = self._score(replace(self._outputs, softmax=plain), targets, None)
        own = losses.new_zeros(targets.numel()).index_put((places,), -losses)
        return self._outputs.over_slices(own).view(targets.shape)

    def cross_entropy(self, targets: Tensor, *, token_weights: Tensor | None = None) -> Tensor:
        """The weighted sum of the targets' cross-entropies, with the module's ``label_smoothing`` and ``z_loss``.

        Args:
            targets: ``[rows, length]`` token ids, each at the position that predicts it, with -100 where nothing is
                scored.
            token_weights: A factor for each token's loss, in a shape that broadcasts to that of ``targets``. By default
                1.
        """
        weights = targets.new_ones(()) if token_weights is None else token_weights
        return self._outputs.over_slices(self._score(self._outputs, targets, weights.expand_as(targets))[1])

    def _score(self, outputs: Outputs, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        if targets.ndim != 2 or targets.is_floating_point():
            raise ValueError(f"targets must be [rows, length] integers, not {list(targets.shape)} of {targets.dtype}.")
        outputs.check_shape(targets.shape)
        device, scored, ids = outputs.values.device, targets != IGNORE_INDEX, targets.long().flatten()
        places, index = (part.to(device, non_blocking=True) for part in outputs.locate(scored))
        weights = None if weights is None else weights.to(device, non_blocking=True).flatten()[places]
        with evaluating(outputs.head) if self._is_frozen and outputs.head is not None else nullcontext():
            losses, _, vocab_size = outputs.score(index, ids.to(device, non_blocking=True)[places], weights)
        check_labels(self._step, torch.stack(F.pad(ids * scored.flatten(), (0, 1)).aminmax()), vocab_size)
        return places, losses


def run_network(module: nn.Module, batch: Mapping[str, Any]) -> NetworkOutput:
    """Run a module's forward pass as the token losses do, and return an object that scores targets.

    Args:
        module: The module to run. If it has ``hidden_states`` and ``output_head``, it is run up to its head, and
            otherwise through ``forward``.
        batch: The network's inputs by name. ``forward`` gets the keys that it takes.
    """
    step = step_of(module)
    return NetworkOutput(Network(module).run(batch, step), step)
