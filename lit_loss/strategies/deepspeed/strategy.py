"""Exact DeepSpeed. The package itself is imported only when this strategy is built."""

import os
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lit_loss.loops.attach import current_run
from lit_loss.loops.compat.internals import expect
from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.compat.versions import check_version
from lit_loss.loops.joint import separate
from lit_loss.loops.optimizers import set_up_jointly
from lit_loss.loops.resume.rank_files import read_rank_files, write_rank_files
from lit_loss.patches import Patches, not_called
from lit_loss.strategies.base import ExactStrategy
from lit_loss.strategies.deepspeed.checkpoints import leaving_out, load_without_optimizer, restoring_frozen
from lit_loss.strategies.deepspeed.config import read_config, settle_config, zero_stage
from lit_loss.strategies.deepspeed.engine import OF_ENGINE, DeepSpeedEngine
from lit_loss.strategies.deepspeed.flat_partitions import refuse_unfit
from lit_loss.strategies.deepspeed.partitioning import gather_trained_tokens_together, partition_unread
from lit_loss.strategies.folders import save_whole
from lit_loss.strategies.weights.files import load_leaving_unread
from lit_loss.strategies.weights.left_out import left_out_of
from lit_loss.strategies.weights.unread import peeking, read_alike
from lit_loss.window.ranks import Ranks

if TYPE_CHECKING:
    _Base = DeepSpeedStrategy
else:
    _Base = object


class ExactDeepSpeed(ExactStrategy, _Base):
    """What ``ExactDeepSpeedStrategy`` adds to the ``DeepSpeedStrategy`` of either Lightning package."""

    _engine_class = DeepSpeedEngine
    _stock_class_name = "DeepSpeedStrategy"

    def __init__(self, *args: Any, find_unused_parameters: bool = False, **kwargs: Any) -> None:
        if find_spec("deepspeed") is None:
            raise ModuleNotFoundError(
                "ExactDeepSpeedStrategy needs DeepSpeed, which is not installed. Install lit_loss with its "
                '[deepspeed] extra, or run pip install "deepspeed==0.20.*". Or select strategy="exact_ddp".'
            )
        check_version(import_module("deepspeed"))
        super().__init__(*args, **kwargs)
        if find_unused_parameters and self.zero_stage_3:
            raise ValueError(
                "ZeRO-3 needs every rank to use the same parameters. For find_unused_parameters use stage 2."
            )
        self.find_unused_parameters = find_unused_parameters
        self._derived_keys: set[str] = set()

    @property
    def handles_gradient_accumulation(self) -> bool:
        """False, so that Lightning's hooks, scheduler and counters follow the window as they do under DDP."""
        return False

    @contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        """Nothing: the engine is told the boundary instead, and its ``no_sync`` is illegal from ZeRO-2 on."""
        yield

    def setup_environment(self) -> None:
        assert self.lightning_module is not None
        self._adapt_to_hooks(self.lightning_module.trainer)
        if not self._is_on_cpu:
            super().setup_environment()
        else:
            _use_plain_gloo()
            package_of(self).strategies.DDPStrategy.setup_environment(self)  # DeepSpeed's would insist on CUDA
        # Early, so that `setup` hooks see an accumulation that came from the config.
        expect(self, ["_config_initialized"])
        self._config_initialized = self._is_settled = False
        self._init_config_if_needed()
        if not self._is_settled:  # DeepSpeed would clip at a norm of 1
            raise not_called(self, "_format_batch_size_and_grad_accum_config")

    def setup_distributed(self) -> None:
        with self._numbered_devices():
            super().setup_distributed()

    def setup(self, trainer: Trainer) -> None:
        if self.zero_stage_3:
            assert self.lightning_module is not None
            gather_trained_tokens_together(self.lightning_module)
            read_alike(self.lightning_module)
            partition_unread(self.lightning_module, self.config, self.remote_device)
        super().setup(trainer)

    def init_deepspeed(self) -> None:
        assert self.lightning_module is not None
        with self._numbered_devices(), Patches() as patches:
            patches.wrap(self, "_init_optimizers", self._fit_to_partitions)
            if not zero_stage(self.config or {}):
                patches.enter_context(register_optimizer_step_pre_hook(_drop_gradients))
            set_up_jointly(self.lightning_module.trainer, super().init_deepspeed)
        expect(self.model, OF_ENGINE)
        self._wrapped_trainable = self._trainable()

    def teardown(self) -> None:
        # ZeRO leaves its hooks on the parameters, where they would take the gradients of the module's next fit.
        for hook in getattr(getattr(self.model, "optimizer", None), "_grad_acc_hooks", ()):
            hook.remove()
        super().teardown()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if "://" in str(filepath):
            Ranks(self).warn(
                f"DeepSpeed cannot write to a URL, so {filepath} is saved to the local folder {Path(filepath)}. "
                "Save to a local path, and copy the folder from there."
            )
        save_stock = partial(super().save_checkpoint, storage_options=storage_options)

        def save(folder: Any) -> None:
            save_stock(write_rank_files(checkpoint, folder, Ranks(self)), folder)

        with leaving_out(self.deepspeed_engine, left_out_of(checkpoint)):
            if (self.config or {}).get("checkpoint", {}).get("writer"):  # it may still be writing when this returns
                save(self.broadcast(filepath))
            else:
                save_whole(self, filepath, save)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        assert self.lightning_module is not None
        load = partial(super().load_checkpoint, checkpoint_path, weights_only)
        is_fitting = self.lightning_module.trainer.state.fn == TrainerFn.FITTING
        if self.zero_stage_3 and self.load_full_weights:
            path = self.broadcast(checkpoint_path)
            if self._can_leave_unread(path):
                return load_leaving_unread(path, "state_dict", "optimizer_states", weights_only=weights_only)
            return load()
        with restoring_frozen(self.deepspeed_engine):
            if self.zero_stage_3 and not is_fitting:
                return load_without_optimizer(self.deepspeed_engine, checkpoint_path, load)
            checkpoint = load()
        if is_fitting:
            read_rank_files(checkpoint, checkpoint_path, Ranks(self), weights_only=False)  # as DeepSpeed reads its own
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not (self.zero_stage_3 and self.load_full_weights):
            return  # the engine has loaded them
        assert self.lightning_module is not None
        saved = checkpoint["state_dict"]
        # Lightning drops the errors that it collects here.
        if strict and (missing := [key for key in self.lightning_module.state_dict() if key not in saved]):
            raise RuntimeError(f"The checkpoint lacks {missing[0]}")
        with peeking(saved.values()):
            super().load_model_state_dict(checkpoint, strict)

    @property
    def _saves_shards(self) -> bool:
        return True

    @property
    def _is_on_cpu(self) -> bool:
        return isinstance(self.accelerator, package_of(self).accelerators.CPUAccelerator)

    @contextmanager
    def _numbered_devices(self) -> Iterator[None]:
        """Lightning hands DeepSpeed the device's index, which a CPU device lacks."""
        with Patches() as patches:
            if self._is_on_cpu:
                patches.set(self, "_parallel_devices", [torch.device("cpu", i) for i in range(self.num_processes)])
            yield

    def _fit_to_partitions(self, original: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
        optimizer, scheduler = original()
        for each in separate(optimizer):  # DeepSpeed does this too, but would not reach into several
            each.param_groups[:] = [group for group in each.param_groups if group["params"]]
        refuse_unfit(optimizer, zero_stage(self.config or {}), self.root_device)
        return optimizer, scheduler

    def _adapt_to_hooks(self, trainer: Any) -> None:
        run, package = current_run(trainer), package_of(self)
        if run is None or not trainer.training:
            return
        if package.utilities.model_helpers.is_overridden("configure_gradient_clipping", run.module):
            raise ValueError(
                "DeepSpeed clips inside its own step, so your `configure_gradient_clipping` would have no effect. "
                "Remove it and set Trainer(gradient_clip_val=...)."
            )
        for callback in trainer.callbacks:
            if isinstance(callback, package.callbacks.GradientAccumulationScheduler):
                run.patches.wrap(callback, "on_train_start", _allow_scheduled_accumulation)

    def _load_config(self, config: str | Path | dict[str, Any] | None) -> dict[str, Any] | None:
        config = os.environ.get(self.DEEPSPEED_ENV_VAR) if config is None else config
        return None if config is None else read_config(config)

    def _format_config(self) -> None:
        assert self.config is not None
        for key in self._derived_keys:  # from an earlier run, whose Trainer may have had other settings
            self.config.pop(key, None)
        given = set(self.config)
        try:
            super()._format_config()
        finally:
            self._derived_keys = set(self.config) - given

    def _format_batch_size_and_grad_accum_config(self) -> None:
        assert self.config is not None
        if self.lightning_module is not None:
            settle_config(self.config, self.lightning_module.trainer)
            self._is_settled = True


class ExactDeepSpeedStrategy(ExactDeepSpeed, DeepSpeedStrategy):
    """Lightning's ``DeepSpeedStrategy``, with the same arguments, made exact for any split of a window.

    It runs ZeRO 0 to 3 on CUDA or CPU ranks. Registered as ``exact_`` plus each stock DeepSpeed name.

    Args:
        find_unused_parameters: Lets ranks use different parameters under ZeRO-2, which then holds a whole gradient on
            each rank. ZeRO-0 and 1 always allow it, and ZeRO-3 cannot.
    """


def _use_plain_gloo() -> None:
    import deepspeed

    if deepspeed.get_accelerator().device_name() != "cpu":
        raise ValueError(
            'The Trainer runs on the CPU, but DeepSpeed has chosen a GPU. Set Trainer(accelerator="cuda"), '
            "or the environment variable DS_ACCELERATOR=cpu."
        )
    # At first use DeepSpeed would spend over a minute compiling a shared-memory collective, unless it is marked so.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def _drop_gradients(optimizer: Optimizer, *_: Any) -> None:
    # In half precision ZeRO-0 starts with a step on zeros, which would decay the weights and count as Adam's first.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _allow_scheduled_accumulation(original: Callable[..., None], trainer: Trainer, module: LightningModule) -> None:
    # The callback refuses any DeepSpeedStrategy, whose engine has a fixed accumulation. Ours is told each boundary.
    original(SimpleNamespace(strategy=None, accumulate_grad_batches=trainer.accumulate_grad_batches), module)
