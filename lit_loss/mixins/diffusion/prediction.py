"""What one forward pass on half-finished rows says of their tokens, and of which to reveal."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_loss.functional.cross_entropy import real_columns
from lit_loss.functional.diffusion.progress import Proposal
from lit_loss.functional.floats import at_least_float32
from lit_loss.functional.sampling import TokenSampler
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.network.outputs import Outputs
from lit_loss.network.view import Network
from lit_loss.parallel.vocabulary import all_columns


def has_planner(module: nn.Module | None) -> bool:
    return callable(getattr(module, "planner_logits", None))


def check_planner(module: nn.Module) -> None:
    if not has_planner(module) or Network(module).fused_head() is None:
        raise ValueError(
            f"A planner reads the hidden states, so {type(module).__name__} needs `planner_logits(hidden, batch)`, "
            "`hidden_states` and `output_head`, with fused_head=True. Define them, or choose another sampler."
        )


@dataclass(frozen=True, eq=False)
class Prediction:
    """A pass that may have left out some rows and columns. ``wanted`` is a mask over all of them, on the host."""

    module: DiffusionOptions
    batch: Mapping[str, Any]
    outputs: Outputs
    rows: Tensor  # on the host
    starts: Tensor  # on the host: the first column that the network got of each of these rows
    shape: torch.Size  # of the whole rows

    def logits(self, wanted: Tensor) -> Tensor:
        """``[n, real columns]`` at the n wanted positions, to draw from."""
        logits, softmax = self.outputs.local_logits(self._index(wanted))
        return real_columns(all_columns(logits, softmax.shard), softmax.vocab_size, without=softmax.without)

    def propose(self, wanted: Tensor, uniforms: Tensor, draw: TokenSampler, with_planner: bool) -> Proposal:
        """Draw a token at each of the n wanted positions, from n uniform numbers."""
        planned, logits = self.planner_logits().cpu() if with_planner else None, self.logits(wanted)
        tokens, probabilities, log_probs = draw.draw(logits, uniforms)
        return Proposal(tokens + (tokens >= self.module.mask_token_id), probabilities, log_probs, planned, logits)

    def log_probs(self, ids: Tensor, wanted: Tensor, temperature: float) -> Tensor:
        """``[rows, length]``: those of the wanted positions' ids at this temperature, and 0 elsewhere."""
        index, tokens = self._index(wanted), self.on_device(ids[wanted])
        if temperature == 1:  # which the fused head can score without making all the logits
            losses = self.outputs.score(index, tokens).losses
        else:
            logits, softmax = self.outputs.local_logits(index)
            losses = softmax.score(at_least_float32(logits) / temperature, tokens)[0]
        places = self.on_device(wanted.flatten().nonzero()[:, 0])
        return losses.new_zeros(wanted.numel()).index_put((places,), -losses).view(self.shape)

    def planner_logits(self, *, trains_network: bool = True) -> Tensor:
        """``[rows, length]``, and 0 in what the network has not seen."""
        hidden = self.outputs.values
        if not trains_network:  # a gradient of 0, since engines differ in what they do with a missing one
            hidden = hidden.detach() + 0 * hidden
        logits = self.module.planner_logits(hidden, self.batch)  # type: ignore[operator]
        if not isinstance(logits, Tensor) or logits.shape != hidden.shape[:2]:
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise ValueError(f"`planner_logits` must return [rows, length], {tuple(hidden.shape[:2])}, but gave {got}.")
        logits, (rows, length) = at_least_float32(logits), self.shape
        columns = self.starts[:, None] + int(self.module.shift_logits) + torch.arange(logits.shape[1], device="cpu")
        places = self.on_device(self.rows[:, None]), self.on_device(columns)
        return logits.new_zeros(rows, length + 1).index_put(places, logits)[:, :length]

    def on_device(self, values: Tensor) -> Tensor:
        return values.to(self.outputs.values.device, non_blocking=True)

    def _index(self, wanted: Tensor) -> Tensor:
        rows, columns = wanted[self.rows].nonzero(as_tuple=True)
        return self.on_device(self.outputs.at(rows, columns - self.starts[rows] - int(self.module.shift_logits)))
