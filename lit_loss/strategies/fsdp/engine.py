"""What the window needs from FSDP2 and DTensor."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor

from lit_loss.loops.engine import TrainerEngine
from lit_loss.strategies.fsdp import gradients
from lit_loss.strategies.fsdp.sharding import call_gathered
from lit_loss.strategies.fsdp.tensor_parallel import is_split_by

_GRADIENT_TOLERANCE = 1e-2  # a GPU's backward pass is not repeatable


class ShardedEngine(TrainerEngine):
    """FSDP reduces after every microbatch, so that a rank never holds more than its shard of the gradient."""

    @property
    def sequence_mesh(self) -> Any:
        return self._strategy._sequence_mesh

    def check_manual_optimization(self) -> None:
        raise ValueError(
            "FSDP cannot be exact under manual optimization: a step is one forward pass to it, and the optimizer would "
            'not see the gradients of a backward pass inside that. Select strategy="exact_ddp", or leave '
            "`automatic_optimization` True and customize the update in `optimizer_step`."
        )

    def _call_as_forward(self, call: Callable[[], Any]) -> Any:
        return call_gathered(self.trainer.lightning_module, call)

    def report(self) -> tuple[int, list[float]]:
        """Which of FSDP's shards this rank has, and their gradients' norms for the layers that are not split."""
        shard = self._strategy.device_mesh["data_parallel"].get_local_rank()
        return shard, gradients.local_norms(list(self._unsplit.values()))

    def check_replica(self, first: Any, other: Any) -> None:
        if first[0] != other[0]:
            return
        floor = _GRADIENT_TOLERANCE**2 * max(first[1], default=0)  # below it, a gradient may be all rounding
        for index, (ours, theirs) in enumerate(zip(first[1], other[1], strict=True)):
            if abs(ours - theirs) > max(_GRADIENT_TOLERANCE * max(ours, theirs), floor):
                raise ValueError(
                    f"{list(self._unsplit)[index]} is not split, but its gradient differs between tensor-parallel "
                    "ranks. If it acts on a split tensor, as a norm over each head does, give it a style that adds up "
                    "its gradient, such as SequenceParallel(sequence_dim=<the split one>, use_local_output=True)."
                )

    def _local_gradient_norm(self) -> Tensor:
        parameters = self._optimized_parameters()
        norm = gradients.global_norm(parameters, self._strategy.root_device)
        if self._scaler is not None:
            gradients.share_overflow(parameters, norm)
        return norm

    @cached_property
    def _unsplit(self) -> dict[str, Tensor]:
        tensor, named = self._strategy.device_mesh["tensor_parallel"], self.trainer.lightning_module.named_parameters()
        return {n: p for n, p in named if tensor.size() > 1 and not is_split_by(p, tensor)}
