"""What the window needs from whatever holds the gradients."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_loss.patches import Patches


class Engine:
    """Fits one device. A strategy subclasses it where its engine behaves otherwise."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    @property
    def scales_loss(self) -> bool:
        """Whether a float16 loss scale is in use, which makes a non-finite gradient routine."""
        return self._scaler is not None

    @property
    def sequence_mesh(self) -> Any:
        """The ranks that each take a slice of this rank's rows, or None."""
        return None

    def call_inside(self, call: Callable[[], Any]) -> Any:
        """Engines gather sharded weights in their own ``forward``, so the call takes the place of the module's."""
        module, wrapper = self.trainer.lightning_module, self._strategy.model
        if wrapper is module:
            return call()
        results = []
        with Patches() as patches:

            def forward(_: None) -> None:
                patches.close()
                results.append(call())  # not returned, so that the engine neither moves nor hooks the batches

            patches.set(module, "forward", forward)
            wrapper(None)
        return results[0]

    def open_window(self, *, terms_differ: bool, is_aligned: bool, follows_abandoned: bool) -> None:
        """Get ready for a window.

        Args:
            terms_differ: Its microbatches hold different terms, so ranks may use different parameters.
            is_aligned: It starts at a multiple of the accumulation, where Lightning clears the gradients itself.
            follows_abandoned: The previous window ended before its optimizer step.
        """
        if not is_aligned:
            self.trainer.optimizers[0].zero_grad()

    def start_microbatch(self, *, is_first: bool, is_last: bool) -> None:
        """Called before each forward pass, with its place in the window."""

    def backward(self, backward: Callable[..., Tensor], loss: Tensor, *, is_last: bool) -> Tensor:
        """Run Lightning's ``backward`` so that the engine divides by the number of ranks and nothing else."""
        return backward(loss)

    def gradient_norm(self) -> Tensor | None:
        """The window's unscaled gradient norm before the step, on the device; None if only the step can tell."""
        norm = self._local_gradient_norm()
        return norm if self._scaler is None else norm / self._scaler.get_scale()

    def stepped_gradient_norm(self) -> float | None:
        """The norm that the step found, for engines whose :meth:`gradient_norm` is None."""
        return None

    def report(self) -> Any:
        """What this rank tells the others before the step."""
        return None

    def check_replica(self, first: Any, other: Any) -> None:
        """Raise if the :meth:`report` of a replica does not fit that of the first."""

    def reconcile(self, reports: list[Any]) -> None:
        """Act on every rank's :meth:`report`."""

    def skip_step(self) -> None:
        """End the window without changing the weights or the optimizer's state."""
        self.trainer.optimizers[0].zero_grad()

    @property
    def _strategy(self) -> Any:
        return self.trainer.strategy

    @property
    def _scaler(self) -> Any:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def _optimized_parameters(self) -> list[Tensor]:
        return [parameter for group in self.trainer.optimizers[0].param_groups for parameter in group["params"]]

    def _local_gradient_norm(self) -> Tensor:
        return total_norm([p.grad for p in self._optimized_parameters() if p.grad is not None])


def total_norm(gradients: list[Tensor]) -> Tensor:
    """In float32 or wider."""
    gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    if all(g.dtype.itemsize >= 4 for g in gradients):
        return torch.nn.utils.get_total_norm(gradients)
    norms = [torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)) for g in gradients]
    return torch.linalg.vector_norm(torch.stack(norms))
