"""Exact DistributedDataParallel."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from lit_loss.loops.compat.internals import expect
from lit_loss.loops.engine import TrainerEngine
from lit_loss.loops.saving import has_lost_its_ranks
from lit_loss.patches import require
from lit_loss.strategies.averaging import average_gradients
from lit_loss.strategies.base import ExactStrategy
from lit_loss.window.numbers import Sums
from lit_loss.window.step import attached_zero

if TYPE_CHECKING:
    _Base = DDPStrategy
else:
    _Base = object

_OF_WRAPPER = (
    "_check_reducer_finalized()",
    "_remove_autograd_hooks()",
    "require_backward_grad_sync",
    "require_forward_param_sync",
)


class _DDPEngine(TrainerEngine):
    """Lets ranks hold different terms, and so use different parameters, at no cost to those that don't."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._without_gradient: set[str] = set()

    def start_microbatch(self, *, is_first: bool, is_last: bool) -> None:
        strategy = self._strategy
        if self._is_manual:  # `average_gradients` takes the reducer's place, and buffers are sent once a window
            strategy.model.require_backward_grad_sync, strategy.model.require_forward_param_sync = False, is_first
            return
        if (is_first or is_last) and (changed := strategy._frozen_or_unfrozen()):
            if not is_first:
                raise RuntimeError(
                    f"{changed[0]} was frozen or unfrozen inside a window, so it has only part of its gradient. "
                    "Change `requires_grad` when an epoch starts, or right after an optimizer step."
                )
            strategy.model._remove_autograd_hooks()
            strategy.model = strategy.lightning_module
            strategy.configure_ddp()
        if strategy.model.static_graph and not is_last:
            raise ValueError("DDP cannot accumulate gradients with static_graph=True. Remove that argument.")
        strategy.model.require_backward_grad_sync = is_last  # Lightning's `no_sync` may have gone to the old wrapper

    def backward(self, backward: Callable[..., Tensor], loss: Tensor, *, is_last: bool) -> Tensor:
        result = backward(loss)
        if is_last:
            self._without_gradient = set() if self._has_reduced() else self._finish_reduction(loss)
        return result

    def check_manual_optimization(self) -> None:
        if require(self._strategy, "_ddp_comm_hook") or require(self._strategy, "_ddp_kwargs").get("static_graph"):
            raise ValueError(
                "Under manual optimization, lit_loss averages the gradients itself, so DDP's ddp_comm_hook and "
                "static_graph cannot be used. Remove that argument."
            )

    def average_gradients(self, parameters: Sequence[tuple[Tensor, bool]]) -> None:
        average_gradients(parameters)

    def parameter_use(self) -> Sums:
        """Counts the ranks: all under None, and under a parameter's name those that have no gradient for it."""
        return Sums(dict.fromkeys([None, *self._without_gradient], (1,)))

    def reconcile(self, use: Any) -> None:
        # On one device these would have no gradient, and weight decay and momentum would leave them alone.
        for name in self._without_gradient:
            if use[name] == use[None]:
                self.trainer.lightning_module.get_parameter(name).grad = None

    def _has_reduced(self) -> bool:
        ddp = self._strategy.model
        if ddp.find_unused_parameters or ddp.static_graph:
            return True
        try:
            ddp._check_reducer_finalized()
        except RuntimeError:
            return False
        return True

    def _finish_reduction(self, loss: Tensor) -> set[str]:
        """DDP reduces a bucket once all its parameters have had a backward pass, so give the rest an empty one."""
        reached = _leaves(loss)
        unused = {name: p for name, p in self.trainer.lightning_module.named_parameters() if id(p) not in reached}
        without_gradient = {name for name, parameter in unused.items() if parameter.grad is None}
        zero = attached_zero(unused.values())
        if isinstance(zero, Tensor):
            zero.backward()
        self._strategy.model._check_reducer_finalized()
        return without_gradient


def _leaves(loss: Tensor) -> set[int]:
    seen: set[Any] = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    if any(node.name() == "CheckpointFunctionBackward" for node in seen):
        raise RuntimeError(
            "Some parameters got no gradient, and reentrant checkpointing hides which. "
            "Checkpoint with use_reentrant=False, or freeze the parameters that are not used."
        )
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class ExactDDP(ExactStrategy, _Base):
    """What ``ExactDDPStrategy`` adds to the ``DDPStrategy`` of either Lightning package."""

    _engine_class = _DDPEngine
    _stock_class_name = "DDPStrategy"

    def configure_ddp(self) -> None:
        super().configure_ddp()
        expect(self.model, _OF_WRAPPER)
        self._wrapped_trainable = self._trainable()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any) -> None:
        if self.lightning_module is not None and has_lost_its_ranks(self.lightning_module.trainer):
            message = f"Only the ranks had the trained weights, so their parent process does not write {filepath}."
            warnings.warn(message, stacklevel=1)
        else:
            super().save_checkpoint(checkpoint, filepath, *args, **kwargs)


class ExactDDPStrategy(ExactDDP, DDPStrategy):
    """Lightning's ``DDPStrategy``, with the same arguments, made exact for any split of a window.

    Registered as ``exact_ddp``, and as ``exact_`` plus each other stock DDP name.
    """
