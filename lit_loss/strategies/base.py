"""The behaviour that every exact strategy shares. It has no Lightning base class of its own."""

import atexit
import os
import time
import zipfile
from typing import TYPE_CHECKING, Any, ClassVar

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import Strategy

from lit_loss.loops.attach import attach, current_run, is_starting, trainer_of
from lit_loss.loops.compat.internals import expect
from lit_loss.loops.compat.packages import STANDALONE, package_of
from lit_loss.loops.engine import TrainerEngine
from lit_loss.loops.wrapped import USED_OF_STRATEGIES
from lit_loss.patches import not_called, require

if TYPE_CHECKING:
    _Base = Strategy
else:
    _Base = object

_GLOO_GRACE_SECONDS = 0.25


class ExactStrategy(_Base):
    """Attaches the window when a run starts. Listed before the Lightning strategy that it makes exact."""

    _engine_class: ClassVar[type[TrainerEngine]]
    _stock_class_name: ClassVar[str]
    _wrapped_trainable: dict[int, str]  # an engine reduces only what was trainable when it was built

    def __repr__(self) -> str:
        # A Trainer of the other package refuses the strategy before it calls any other method, and shows this.
        package = package_of(self).__name__
        twin = "lit_loss" if package == STANDALONE else f"lit_loss.{STANDALONE}"
        return f"<{type(self).__name__} for {package}; the other Lightning package needs the class from {twin}>"

    @property
    def is_filler(self) -> bool:
        """Whether the current batch only keeps this rank in step with the others. It is for code without a mixin."""
        run = current_run(trainer_of(self.lightning_module)) if self.lightning_module is not None else None
        return run is not None and run.fillers.is_filler

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        trainer = trainer_of(model)
        if trainer is None:
            return
        # Lightning evaluates under `inference_mode` on NCCL but not on gloo. Weights that an engine gathers in that
        # mode cannot be trained afterwards, so every backend gets `no_grad`.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            require(loop, "inference_mode")
            loop.inference_mode = False
        if is_starting(trainer, model):
            attach(self._engine_class(trainer))
            stock = getattr(package_of(self).strategies, self._stock_class_name)
            expect(stock, USED_OF_STRATEGIES[self._stock_class_name])

    def on_train_start(self) -> None:
        if current_run(trainer_of(self.lightning_module)) is None:
            raise not_called(self, "connect")
        super().on_train_start()

    def teardown(self) -> None:
        if dist.is_initialized() and "gloo" in dist.get_backend():
            atexit.unregister(_let_gloo_finish)
            atexit.register(_let_gloo_finish)
        super().teardown()

    @property
    def _saves_shards(self) -> bool:
        """Whether a checkpoint is a folder to which every rank writes. This is the option of FSDP2's strategy."""
        return getattr(self, "_save_distributed_checkpoint", False)

    def _can_leave_unread(self, path: Any) -> bool:
        """Whether a checkpoint is one local file, which no plugin of the user's has to read."""
        is_stock = type(self.checkpoint_io) is package_of(self).plugins.TorchCheckpointIO
        return is_stock and os.path.isfile(path) and zipfile.is_zipfile(path)

    def _trainable(self) -> dict[int, str]:
        assert self.lightning_module is not None
        return {id(p): name for name, p in self.lightning_module.named_parameters() if p.requires_grad}

    def _frozen_or_unfrozen(self) -> list[str]:
        then, now = self._wrapped_trainable, self._trainable()
        return sorted(then.get(key) or now[key] for key in then.keys() ^ now.keys())


def _let_gloo_finish() -> None:
    # A gloo thread frees a collective's tensors after the call has returned, and aborts the process if Python is
    # shutting down by then. Only destroying the group joins its threads, and engines keep the group alive.
    time.sleep(_GLOO_GRACE_SECONDS)


def attach_for_mixin(trainer: Trainer | None, module: LightningModule) -> None:
    """Give a mixin its window on one device, and refuse a stock strategy that would split it inexactly."""
    if trainer is None or not is_starting(trainer, module) or isinstance(trainer.strategy, ExactStrategy):
        return
    strategy, package = trainer.strategy, package_of(trainer)
    stock, ours = package.strategies, f"lit_loss.{STANDALONE}" if package.__name__ == STANDALONE else "lit_loss"
    is_deepspeed = isinstance(strategy, stock.DeepSpeedStrategy)
    is_plain = isinstance(strategy, stock.SingleDeviceStrategy | stock.DDPStrategy) and not is_deepspeed
    if trainer.world_size > 1 or not is_plain:
        advice = f'strategy="exact_ddp" ("exact_ddp_notebook" in a notebook), or {ours}.ExactDDPStrategy(...)'
        if is_deepspeed:
            stage = 3 if getattr(strategy, "zero_stage_3", False) else 2
            advice = f'strategy="exact_deepspeed_stage_{stage}" or another stage, or {ours}.ExactDeepSpeedStrategy(...)'
        elif isinstance(strategy, stock.FSDPStrategy | stock.ModelParallelStrategy):
            advice = f'strategy="exact_fsdp", or {ours}.ExactModelParallelStrategy(...)'
        raise ValueError(
            f"{type(module).__name__} normalizes its loss over all ranks, which the stock {type(strategy).__name__} "
            f"cannot do exactly. Select {advice}."
        )
    attach(TrainerEngine(trainer))
