"""Exact FSDP2, with tensor and sequence parallelism."""

import shutil
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
import torch.distributed as dist
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from lit_loss.functional.options import check_whole_number
from lit_loss.loops.attach import current_run
from lit_loss.loops.compat.internals import expect
from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.compat.versions import FSDP_RANGE, check_version
from lit_loss.loops.joint import separate
from lit_loss.loops.resume.randomness import random_state, set_random_state
from lit_loss.parallel.sequence import prepare_for_slices
from lit_loss.patches import Patches
from lit_loss.strategies.base import ExactStrategy
from lit_loss.strategies.folders import save_whole
from lit_loss.strategies.fsdp import checkpoints, gradients
from lit_loss.strategies.fsdp.engine import ShardedEngine
from lit_loss.strategies.fsdp.filling import fill, filled_afterwards
from lit_loss.strategies.fsdp.muon import orthogonalize_whole
from lit_loss.strategies.fsdp.sharding import (
    align_replicas,
    call_gathered,
    is_laid_out,
    lay_out,
    mesh_of,
    step_gathered,
)
from lit_loss.strategies.fsdp.tensor_parallel import ties_of
from lit_loss.strategies.weights.files import load_leaving_unread
from lit_loss.strategies.weights.unread import read_alike
from lit_loss.window.objective import can_slice_rows
from lit_loss.window.ranks import Ranks, replicas_of

if TYPE_CHECKING:
    _Base = ModelParallelStrategy
else:
    _Base = object


class ExactModelParallel(ExactStrategy, _Base):
    """What ``ExactModelParallelStrategy`` adds to the ``ModelParallelStrategy`` of either Lightning package."""

    _engine_class = ShardedEngine
    _stock_class_name = "ModelParallelStrategy"

    def __init__(
        self,
        data_parallel_size: Literal["auto"] | int = "auto",
        tensor_parallel_size: Literal["auto"] | int = 1,
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        *,
        sequence_parallel_size: int = 1,
    ) -> None:
        super().__init__(
            data_parallel_size, tensor_parallel_size, save_distributed_checkpoint, process_group_backend, timeout
        )
        expect(self, ["_data_parallel_size", "_tensor_parallel_size", "_save_distributed_checkpoint", "_device_mesh"])
        sizes = {"data": data_parallel_size, "tensor": tensor_parallel_size, "sequence": sequence_parallel_size}
        for name, size in sizes.items():
            if size != "auto" or name == "sequence":
                check_whole_number(f"{name}_parallel_size", size, 1)
        self.sequence_parallel_size = sequence_parallel_size
        self._sequence_mesh: Any = None

    @property
    def tensor_parallel_size(self) -> int:
        if self._tensor_parallel_size != "auto":
            return self._tensor_parallel_size
        ranks = (
            self.num_processes if self._data_parallel_size == "auto" else self.world_size // self._data_parallel_size
        )
        return max(ranks // self.sequence_parallel_size, 1)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": Ranks(self).size, "rank": Ranks(self).rank}

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def connect(self, model: LightningModule) -> None:
        check_version(torch, FSDP_RANGE, user="exact_fsdp")
        expect(model, ["_device_mesh"])
        if self.sequence_parallel_size > 1 and not can_slice_rows(model):
            raise ValueError(
                f"Only TokenLossMixin and MaskedDiffusionMixin split rows into slices, and {type(model).__name__} has "
                "neither. Leave sequence_parallel_size at 1."
            )
        super().connect(model)

    def setup_environment(self) -> None:
        self._setup_distributed()
        mesh = partial(mesh_of, dist.group.WORLD, self.root_device.type)
        # FSDP shards over the slices too, so for `fully_shard` they are part of "data_parallel".
        tensor, sequence = self.tensor_parallel_size, self.sequence_parallel_size
        self._device_mesh = mesh(data_parallel=self.world_size // tensor, tensor_parallel=tensor)
        if sequence > 1:
            self._sequence_mesh = mesh(rows=Ranks(self).size, slices=sequence, layers=tensor)["slices"]
        self._module._device_mesh = self._device_mesh
        prepare_for_slices(self._module, self._sequence_mesh)
        self._ties = ties_of(self._module)  # before `configure_model` can undo them

    def setup(self, trainer: Trainer) -> None:
        module, is_new = self._module, not is_laid_out(self._module)
        if is_new:
            read_alike(module)
            with filled_afterwards(module, self.root_device):
                self.precision_plugin.convert_module(module)
                lay_out(module, self.device_mesh, self.root_device, self._ties, trainer.precision)
        if vars(module).setdefault("_laid_out_on", self.device_mesh) != self.device_mesh:
            raise ValueError(
                f"{type(module).__name__} was sharded by an earlier run, with another tensor_parallel_size. "
                "Save a checkpoint, and load it into a new module."
            )
        with Patches() as patches:
            patches.set(module, "configure_model", lambda: None)  # Lightning insists on one
            super().setup(trainer)
        if is_new:
            align_replicas(module, self.device_mesh["tensor_parallel"], self.root_device)
        self._check_optimizers()
        self._align_randomness()
        if (run := current_run(trainer)) is not None:
            run.patches.set(self.precision_plugin, "clip_grad_by_norm", partial(gradients.clip_by_norm, self))
            run.patches.set(self.precision_plugin, "clip_grad_by_value", partial(gradients.clip_by_value, self))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return step_gathered(self._module, super().training_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return call_gathered(self._module, super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return call_gathered(self._module, super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return call_gathered(self._module, super().predict_step, *args, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with Patches() as patches:
            orthogonalize_whole(optimizer, patches)
            result = super().optimizer_step(optimizer, *args, **kwargs)
        cast(FSDPModule, self._module).reshard()  # or weights that a hook had gathered would outlive the update
        return result

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._module.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._plain.optimizer_state(self, optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._save_distributed_checkpoint:
            if storage_options is not None or "://" in str(filepath):
                raise ValueError("A checkpoint of shards is a local folder. Set save_distributed_checkpoint=False.")
            write = partial(checkpoints.write_folder, checkpoint, self._module, self.optimizers)
            save_whole(self, filepath, write)
            return
        checkpoint = checkpoints.gathered(checkpoint)
        if self.is_global_zero and checkpoints.is_sharded_folder(filepath):
            shutil.rmtree(filepath)
        self._plain.save_checkpoint(self, checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        path = self.broadcast(checkpoint_path)
        if self._can_leave_unread(path):
            return load_leaving_unread(path, "state_dict", "optimizer_states", weights_only=weights_only)
        if not checkpoints.is_sharded_folder(path):
            return self._plain.load_checkpoint(self, path, weights_only)
        is_fitting = self._module.trainer.state.fn == TrainerFn.FITTING
        return checkpoints.read_folder(Path(path), self._module, with_optimizers=is_fitting, weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        own, state = self._module.state_dict(), dict(checkpoint["state_dict"])
        for name, saved in state.items():
            if checkpoints.is_whole_of(saved, own.get(name)):
                state[name] = fill(own[name], saved)  # at once, so that there is never a second copy of the shards
        self._module.load_state_dict(state, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = map(checkpoints.optimizer_state_like, checkpoint["optimizer_states"], self.optimizers)
        self._plain.load_optimizer_state_dict(self, {"optimizer_states": list(states)})

    @property
    def _module(self) -> LightningModule:
        return cast(LightningModule, self.lightning_module)

    @property
    def _plain(self) -> Any:
        """The base class of all strategies, whose checkpoints are ordinary files."""
        return package_of(self).strategies.Strategy

    def _configure_launcher(self) -> None:
        """The Trainer calls this when it is built, so wrong sizes launch no rank."""
        data, ranks, replicas = self._data_parallel_size, self.world_size, replicas_of(self)
        if ranks % replicas or data not in ("auto", ranks // replicas):
            raise ValueError(
                f"data_parallel_size={data!r}, tensor_parallel_size={self.tensor_parallel_size} and "
                f"sequence_parallel_size={self.sequence_parallel_size} must multiply to the number of ranks, "
                f"which is {ranks}. Change them, or the Trainer's devices."
            )
        super()._configure_launcher()

    def _check_optimizers(self) -> None:
        own = set(map(id, self._module.parameters()))
        built = self.optimizers if self._module.trainer.state.fn == TrainerFn.FITTING else ()
        for optimizer in (each for joint in built for each in separate(joint)):
            if own.isdisjoint(id(parameter) for group in optimizer.param_groups for parameter in group["params"]):
                raise ValueError(
                    "The optimizer has none of the module's parameters, so it would train nothing. FSDP2 replaces "
                    "them when it shards the module. Build the optimizer in `configure_optimizers`."
                )

    def _align_randomness(self) -> None:
        """Replicas must draw the same shuffles, augmentations and dropout, also in a run without a seed."""
        if (replicas := replicas_of(self)) > 1:
            states: list[Any] = [None] * self.world_size
            dist.all_gather_object(states, random_state(self.root_device))
            set_random_state(states[self.global_rank - self.global_rank % replicas], self.root_device)


class ExactModelParallelStrategy(ExactModelParallel, ModelParallelStrategy):
    """Lightning's ``ModelParallelStrategy``, made exact for any split of a window. Registered as ``exact_fsdp``.

    It shards the module with FSDP2, as far as ``configure_model`` has not. The three sizes multiply to the number of
    ranks. Ranks that are tensor or sequence parallel get the same rows, which count once.

    Args:
        data_parallel_size: The number of groups of ranks that get different rows. By default, all that are left.
        tensor_parallel_size: The number of ranks that share each layer. ``"auto"`` takes the rest of a node.
        save_distributed_checkpoint: Whether a checkpoint is a folder of shards, or one ordinary file.
        process_group_backend: The backend of ``torch.distributed``. By default, NCCL on CUDA and gloo on a CPU.
        timeout: How long a collective may take.
        sequence_parallel_size: The number of ranks that each hold a slice of the same rows.
    """
