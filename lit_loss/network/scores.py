"""Running the network and scoring any targets, for an objective that is written with public names only."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.functional.cross_entropy import IGNORE_INDEX
from lit_loss.functional.divergence import Divergence
from lit_loss.network.inference import evaluating
from lit_loss.network.outputs import Outputs, check_labels
from lit_loss.network.view import Network
from lit_loss.window.objective import step_of
from lit_loss.window.step import Step


@dataclass(frozen=True, eq=False)
class Distillation:
    """What :meth:`NetworkOutput.kl_divergence` finds. All but ``loss`` are ``[rows, length]``, without a gradient.

    Attributes:
        loss: Each position's loss as ``[rows, length]`` or, given ``token_weights``, the weighted sum.
        kl: Each position's KL divergence, and 0 where nothing is scored.
        cross_entropy: Each target's cross-entropy, with the module's ``label_smoothing`` and ``z_loss``.
        log_probs: Each target's log-probability under the student, at temperature 1.
    """

    loss: Tensor
    kl: Tensor
    cross_entropy: Tensor
    log_probs: Tensor


class Counted(NamedTuple):
    """Targets whose scored positions the host has counted for a step, so that finding them needs no wait."""

    targets: Tensor
    step: Step | None


class NetworkOutput:
    """The result of one forward pass. Its methods apply the output layer, also if an engine has sharded its weight."""

    def __init__(
        self,
        outputs: Outputs,
        step: Step | None,
        *,
        is_frozen: bool = False,
        default_vocab_size: int | None = None,
        counted: Counted | None = None,
    ) -> None:
        self._step, self._is_frozen, self._counted = step, is_frozen, counted
        self._own_vocab_size = outputs.softmax.vocab_size
        softmax = replace(outputs.softmax, vocab_size=self._own_vocab_size or default_vocab_size)
        self._outputs = replace(outputs, softmax=softmax)

    def log_probs(self, targets: Tensor) -> Tensor:
        """Each target's log-probability as ``[rows, length]``, and 0 where the target is -100.

        Args:
            targets: ``[rows, length]`` token ids, each at the position that predicts it, with -100 where nothing is
                scored.
        """
        plain = replace(self._outputs.softmax, label_smoothing=0.0, z_loss=0.0)
        places, losses = self._score(replace(self._outputs, softmax=plain), targets, None)
        return self._spread(-losses, places, targets.shape)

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

    @torch.compiler.disable
    def kl_divergence(
        self,
        teacher: "NetworkOutput",
        targets: Tensor,
        *,
        token_weights: Tensor | None = None,
        reverse: bool = False,
        temperature: float = 1.0,
        kl_weight: float = 1.0,
        cross_entropy_weight: float = 0.0,
    ) -> Distillation:
        """``kl_weight · KL(teacher ‖ this) + cross_entropy_weight · cross-entropy``, from one pass over the logits.

        Args:
            teacher: Another model's output for the same rows, with the same vocabulary. It gets no gradient.
            targets: ``[rows, length]`` token ids, each at the position that predicts it, with -100 where nothing is
                scored.
            token_weights: A factor for each position's loss, in a shape that broadcasts to that of ``targets``. The
                losses are then summed, which spares making both models' logits again in the backward pass.
            reverse: Take KL(this ‖ teacher) instead.
            temperature: Both models' logits are divided by it, for the KL alone. There is no factor of temperature².
            kl_weight: The factor of the KL.
            cross_entropy_weight: The factor of the targets' cross-entropy.
        """
        outputs, taught = self._outputs, teacher._outputs
        self._check_targets(targets)
        if taught.part is not None and outputs.part is None:
            raise ValueError("The teacher was run on a slice of the rows, and the student on whole rows.")
        if taught.shape != outputs.shape:
            raise ValueError(
                f"The teacher has outputs at {taught.shape} positions, and the student at {outputs.shape}."
            )
        scored, device = targets != IGNORE_INDEX, outputs.values.device
        if not outputs.is_sparse:
            places, index = torch.arange(targets.numel(), device=device), None
            # At an unscored position a teacher may give NaN, which a weight of 0 would not remove.
            taught = replace(taught, values=torch.where(scored.to(device)[..., None], taught.values, 0))
        else:
            places, index = self._locate(targets)
        with teacher._head_mode():
            of_teacher = taught.as_teacher(
                places if taught.part is None or index is None else index, teacher._own_vocab_size
            )
        divergence = Divergence(
            **vars(outputs.softmax),
            teacher=of_teacher,
            reverse=reverse,
            temperature=temperature,
            kl_weight=kl_weight,
            ids=_at(targets.long(), places),
            cross_entropy_weight=cross_entropy_weight,
        )
        is_scored = _at(scored, places)
        weights = None if token_weights is None else _at(token_weights.expand_as(targets), places) * is_scored
        with self._head_mode():
            rows = torch.arange(len(places), device=device)
            loss, parts, vocab_size = replace(outputs, softmax=divergence, kernel=None).score(index, rows, weights)
        self._check_labels(targets, vocab_size)
        if weights is None:
            loss = self._spread(torch.where(is_scored, loss, 0), places, targets.shape)
        else:
            loss = outputs.over_slices(loss)
        kl, losses, nll = self._spread(torch.where(is_scored[:, None], parts, 0), places, targets.shape).unbind(-1)
        return Distillation(loss, kl, losses, -nll)

    def _score(self, outputs: Outputs, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        self._check_targets(targets)
        places, index = self._locate(targets)
        weights = None if weights is None else _at(weights, places)
        with self._head_mode():
            losses, _, vocab_size = outputs.score(index, _at(targets.long(), places), weights)
        self._check_labels(targets, vocab_size)
        return places, losses

    def _check_targets(self, targets: Tensor) -> None:
        if targets.ndim != 2 or targets.is_floating_point():
            raise ValueError(f"targets must be [rows, length] integers, not {list(targets.shape)} of {targets.dtype}.")
        self._outputs.check_shape(targets.shape)

    def _check_labels(self, targets: Tensor, vocab_size: int) -> None:
        ids = (targets.long() * (targets != IGNORE_INDEX)).flatten()
        check_labels(self._step, torch.stack(F.pad(ids, (0, 1)).aminmax()), vocab_size)

    def _locate(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        step = self._counted.step if self._counted is not None and self._counted.targets is targets else None
        places, index = self._outputs.locate(targets != IGNORE_INDEX, step)
        device = self._outputs.values.device
        return places.to(device, non_blocking=True), index.to(device, non_blocking=True)

    def _spread(self, values: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
        """``[rows, length, ...]`` from the ``[n, ...]`` values at each rank's flat ``places``."""
        own = values.new_zeros(shape.numel(), *values.shape[1:]).index_put((places,), values)
        return self._outputs.over_slices(own).view(*shape, *values.shape[1:])

    def _head_mode(self) -> AbstractContextManager[None]:
        head = self._outputs.head
        return evaluating(head) if self._is_frozen and head is not None else nullcontext()


def _at(values: Tensor, places: Tensor) -> Tensor:
    return values.to(places.device, non_blocking=True).flatten()[places]


def run_network(module: nn.Module, batch: Mapping[str, Any]) -> NetworkOutput:
    """Run a module's forward pass as the token losses do, and return an object that scores targets.

    Args:
        module: The module to run. If it has ``hidden_states`` and ``output_head``, it is run up to its head, and
            otherwise through ``forward``.
        batch: The network's inputs by name. ``forward`` gets the keys that it takes.
    """
    step = step_of(module)
    return NetworkOutput(Network(module).run(batch, step), step)
