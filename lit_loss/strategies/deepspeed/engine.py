"""Driving DeepSpeed's engine by windows: Lightning owns the boundary, and DeepSpeed is told where it is."""

import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lit_loss.loops.engine import TrainerEngine
from lit_loss.patches import Patches, not_called, require, unexpected
from lit_loss.window.numbers import Maxima, ranks_differ, to_compare
from lit_loss.window.step import attached_zero

OF_ENGINE = (
    "_get_zero_frozen_param_attributes(attr_func)",
    "_load_zero_checkpoint",
    "backward(loss, retain_graph, scale_wrt_gas)",
    "basic_optimizer",
    "coalesce_grad_reduction()",
    "is_gradient_accumulation_boundary()",
    "set_gradient_accumulation_boundary(is_boundary)",
    "torch_autocast_z0_gradscaler",
)
_REDUCE = "reduce_ready_partitions_and_remove_grads"


def inner_optimizers(engine: Any) -> list[Any]:
    """The torch optimizers that DeepSpeed's own optimizer wraps, and steps on its partitions."""
    optimizers = engine.basic_optimizer, getattr(engine.optimizer, "backup_optimizer", None)
    return [optimizer for optimizer in optimizers if optimizer is not None]


class DeepSpeedEngine(TrainerEngine):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._window_patches = Patches()
        self._is_coalescing = False
        self._reduction_order = 0

    @property
    def _engine(self) -> Any:
        return self._strategy.model

    @property
    def _stage(self) -> int:
        return self._engine.zero_optimization_stage()

    @property
    def _scaler(self) -> Any:
        return self._engine.torch_autocast_z0_gradscaler

    @property
    def scales_loss(self) -> bool:
        autocast_scaler = self._scaler or getattr(self._engine.optimizer, "torch_autocast_gradscaler", None)
        return self._engine.fp16_enabled() or autocast_scaler is not None

    def check_manual_optimization(self) -> None:
        raise ValueError(
            "DeepSpeed cannot be exact under manual optimization: it takes one loss and one optimizer, and holds the "
            'gradients where your code can neither clip nor clear them. Select strategy="exact_ddp", or leave '
            "`automatic_optimization` True and customize the update in `optimizer_step`."
        )

    def drop_abandoned_window(self) -> None:
        raise RuntimeError(
            "The last epoch was ended inside a window, and DeepSpeed cannot drop half a window's gradients. "
            "Return -1 from `on_train_batch_start` only right after an optimizer step, or use limit_train_batches."
        )

    def start_unaligned_window(self) -> None:
        """DeepSpeed clears the gradients in its own step."""

    def expect_other_weights(self) -> None:
        # ZeRO-3 prefetches by a trace of earlier passes. It notices another module, but fails on another parameter.
        if self._stage == 3:
            coordinator = require(self._engine.optimizer, "_get_param_coordinator")()
            if coordinator.is_complete_trace():
                require(coordinator, "_invalidate_trace")()

    def open_window(self, *, terms_differ: bool) -> None:
        self._window_patches.close()
        optimizer = self._engine.optimizer
        # ZeRO reduces gradients in the order that backward produces them, and assumes it is the same on every rank.
        reduces_as_it_goes = self._stage > 1 or hasattr(optimizer, _REDUCE)  # ZeRO-1 may have a plain bfloat16 one
        self._reduction_order = 0
        if reduces_as_it_goes:
            require(optimizer, "_coalesce_grad_reduction")
            self._window_patches.wrap(optimizer, _REDUCE, self._note_reduction)
        # ZeRO-1 would lose what the last microbatch does not use, and it holds the whole gradient anyway.
        may_differ = self._stage == 1 or terms_differ or self._strategy.find_unused_parameters
        self._is_coalescing = reduces_as_it_goes and may_differ and self._stage < 3
        if self._is_coalescing:  # one reduction, in a fixed order, when the window ends
            self._window_patches.enter_context(self._engine.coalesce_grad_reduction())

    def start_microbatch(self, *, is_first: bool, is_last: bool) -> None:
        if is_last and (changed := self._strategy._frozen_or_unfrozen()):
            raise RuntimeError(
                f"{changed[0]} was frozen or unfrozen after DeepSpeed had partitioned the trainable parameters. "
                'Set `requires_grad` before `configure_optimizers` ends, or select strategy="exact_ddp".'
            )
        self._engine.set_gradient_accumulation_boundary(is_last and not self._is_coalescing)

    def backward(self, backward: Callable[..., Tensor], loss: Tensor, *, is_last: bool) -> Tensor:
        if is_last and self._is_coalescing:
            loss = loss + attached_zero(self._engine.parameters())
        # Lightning has divided by the accumulation already.
        result = backward(loss * self._missing_loss_scale(), scale_wrt_gas=False)
        if is_last:
            if self._stage > 1 and not self._is_coalescing and not self._reduction_order:
                raise not_called(self._engine.optimizer, _REDUCE)
            self._window_patches.close()
            self._engine.set_gradient_accumulation_boundary(True)
        elif not self._is_coalescing:
            if self._engine.is_gradient_accumulation_boundary():
                raise unexpected("DeepSpeed is about to step inside a window")
            self._engine.step()  # off the boundary this only counts the microbatch
        return result

    def gradient_norm(self) -> Tensor | None:
        gradient_norm = super().gradient_norm() if self._stage == 0 else None
        return None if gradient_norm is None else gradient_norm / self._missing_loss_scale()

    def stepped_gradient_norm(self) -> float | None:
        norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else math.inf
        return None if norm is None else float(norm)

    def parameter_use(self) -> Maxima:
        return Maxima(order=to_compare(self._reduction_order))

    def reconcile(self, use: Any) -> None:
        if ranks_differ(use["order"]):
            raise RuntimeError(
                f"The ranks used different parameters in this window, so ZeRO-{self._stage} mixed up their gradients. "
                "The weights are unchanged. Run the same submodules on every rank, masking what does not apply, "
                "or select ExactDeepSpeedStrategy(stage=2, find_unused_parameters=True)."
            )

    def skip_step(self) -> None:
        # `zero_grad()` leaves ZeRO-1 and 2 holding the window's gradients. The engine's own step clears them at every
        # stage and keeps its count equal to `global_step`, so it runs, around an optimizer that does nothing.
        with Patches() as patches:
            for optimizer in inner_optimizers(self._engine):
                patches.set(optimizer, "step", lambda *args, **kwargs: None)
            self._engine.step()

    def _optimized_parameters(self) -> list[Tensor]:
        return list(self._engine.parameters())  # in half precision the optimizer holds float32 copies

    def _missing_loss_scale(self) -> float:
        """ZeRO-0 in float16 unscales the gradients of a loss that ``engine.backward`` never scaled."""
        if self._stage == 0 and self._engine.fp16_enabled():
            return self._engine.optimizer.loss_scale_config.cur_scale
        return 1.0

    def _note_reduction(self, original: Callable[..., None], parameter: Any, *args: Any) -> None:
        if not self._engine.optimizer._coalesce_grad_reduction:
            self._reduction_order = hash((self._reduction_order, self._engine.optimizer.get_param_id(parameter)))
        original(parameter, *args)
