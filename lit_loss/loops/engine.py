"""The engine of a Trainer on one device. Each strategy subclasses it where its own behaves otherwise."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_loss.patches import Patches
from lit_loss.window.engine import Engine


class TrainerEngine(Engine):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    @property
    def scales_loss(self) -> bool:
        return self._scaler is not None

    def check_manual_optimization(self) -> None:
        """Raise if it cannot be exact on this engine."""

    def transfer(self, batch: Any) -> Any:
        batch = self.trainer.precision_plugin.convert_input(batch)
        batch = self.trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return self._strategy.batch_to_device(batch, dataloader_idx=0)

    def call_inside(self, call: Callable[[], Any]) -> Any:
        precision = self.trainer.precision_plugin
        in_precision = precision.train_step_context() if self.trainer.training else precision.val_step_context()
        # After a forward pass with gradients, DDP would reduce in the next backward pass, even inside a window.
        with in_precision, torch.no_grad():
            return self._call_as_forward(call)

    def gradient_norm(self) -> Tensor | None:
        norm = self._local_gradient_norm()
        return norm if self._scaler is None else norm / self._scaler.get_scale()

    def stepped_gradient_norm(self) -> float | None:
        """The norm that the step found, for engines whose :meth:`gradient_norm` is None."""
        return None

    def skip_step(self) -> None:
        """End the window without changing the weights or the optimizer's state."""
        self._clear_gradients()

    def drop_abandoned_window(self) -> None:
        """The previous epoch ended inside a window. Under manual optimization, nothing else clears its gradients."""
        self._clear_gradients()

    def start_unaligned_window(self) -> None:
        """Lightning clears the gradients only at multiples of the accumulation, and this window starts elsewhere."""
        self._clear_gradients()

    @property
    def _is_manual(self) -> bool:
        return not self.trainer.lightning_module.automatic_optimization

    @property
    def _strategy(self) -> Any:
        return self.trainer.strategy

    @property
    def _scaler(self) -> Any:
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def _call_as_forward(self, call: Callable[[], Any]) -> Any:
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

    def _clear_gradients(self) -> None:
        for optimizer in self.trainer.optimizers:
            optimizer.zero_grad()

    def _optimized_parameters(self) -> list[Tensor]:
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    def _local_gradient_norm(self) -> Tensor:
        return total_norm([p.grad for p in self._optimized_parameters() if p.grad is not None])


def total_norm(gradients: list[Tensor]) -> Tensor:
    """In float32 or wider."""
    gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    if all(g.dtype.itemsize >= 4 for g in gradients):
        return torch.nn.utils.get_total_norm(gradients)
    norms = [torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)) for g in gradients]
    return torch.linalg.vector_norm(torch.stack(norms))
