"""Saving and loading DeepSpeed's checkpoints."""

import os
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_loss.patches import Patches
from lit_loss.strategies.weights.files import load_leaving_unread, unread_contents
from lit_loss.strategies.weights.left_out import left_out_of
from lit_loss.strategies.weights.unread import peeking

_FRAGMENTS = "frozen_param_fragments"  # a rank's part of each frozen weight, from ZeRO-2 on


def pickled_classes() -> list[Any]:
    """The classes of DeepSpeed that its optimizers' states hold. All are plain records."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    return [DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]


@contextmanager
def leaving_out(engine: Any, keys: Collection[str]) -> Iterator[None]:
    """Inside, the engine saves none of these. Its own option drops all frozen weights, even those that were trained."""

    def without(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        entries = original(*args, **kwargs)
        for key in keys:
            entries.pop(key, None)
        return entries

    with Patches() as patches:
        if keys:
            patches.wrap(engine, "module_state_dict", without)
            patches.wrap(engine, "_get_zero_frozen_param_attributes", without)
        yield


@contextmanager
def restoring_frozen(engine: Any) -> Iterator[None]:
    """Inside, the engine keeps the frozen weights that a checkpoint leaves out, and reads the others one by one."""
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    def read(original: Callable[..., Any], path: str, *args: Any, **kwargs: Any) -> Any:
        if not (path.endswith("model_states.pt") and zipfile.is_zipfile(path)):
            return original(path, *args, **kwargs)
        return load_leaving_unread(path, _FRAGMENTS, weights_only=False)  # as DeepSpeed reads it

    def restore(original: Callable[..., None], checkpoint: dict[str, Any], **kwargs: Any) -> None:
        own, parameters = engine.module.state_dict(), dict(engine.module.named_parameters())
        fragments = checkpoint.get(_FRAGMENTS)
        for key in own.keys() & left_out_of(checkpoint):
            checkpoint["module"][key] = own[key]
            if fragments is not None and key in parameters:
                fragments[key] = getattr(parameters[key], "ds_tensor", parameters[key])
        with peeking((fragments or {}).values()):
            original(checkpoint=checkpoint, **kwargs)

    with Patches() as patches:
        if engine.zero_optimization_partition_weights():
            if engine.checkpoint_engine is None:  # as it is without an optimizer
                patches.set(engine, "checkpoint_engine", TorchCheckpointEngine())
            patches.wrap(engine.checkpoint_engine, "load", read)
        patches.wrap(engine, "load_module_state_dict", restore)
        yield


def load_without_optimizer(engine: Any, path: Any, load: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """ZeRO-3 stores the weights in its optimizer's shards, and ``load`` crashes on an engine that has no optimizer."""
    from deepspeed.runtime.zero import GatheredParameters

    engine.optimizer.partition_all_parameters()  # a fit leaves small ones whole, and `load` expects all to be empty
    with Patches() as patches:
        patches.set(engine, "_load_zero_checkpoint", lambda *args, **kwargs: True)
        checkpoint = load()  # the frozen weights, the buffers and Lightning's own state; it also checks the names
    parameters = dict(engine.module.named_parameters(remove_duplicate=False))
    for name, shape, pieces in _trained_weights(path, checkpoint["param_shapes"]):
        if name not in parameters:
            continue
        parameter = parameters[name]
        if shape != parameter.ds_shape:
            raise ValueError(
                f"{name} has shape {tuple(shape)} in {path}, but {tuple(parameter.ds_shape)} in the module."
            )
        with torch.no_grad(), GatheredParameters(parameter, modifier_rank=0):
            rest = parameter.view(-1)
            for piece in pieces:  # the last ones end in padding
                rest[: len(piece)] = piece[: len(rest)]
                rest = rest[len(piece) :]
    return checkpoint


def _trained_weights(path: Any, groups: list[dict[str, Any]]) -> Iterator[tuple[str, torch.Size, Iterator[Tensor]]]:
    """Each weight's name, shape and flat pieces. DeepSpeed's own reader would hold all the frozen weights meanwhile.

    A rank's file has flat tensors, and in them an equal part of each weight, one after the other.
    """
    from deepspeed.utils.zero_to_fp32 import get_optim_files

    files = get_optim_files(os.path.join(path, Path(path, "latest").read_text().strip()))
    ranks = [unread_contents(file, weights_only=False)["optimizer_state_dict"]["fp32_flat_groups"] for file in files]
    index = start = 0
    for name, shape in (item for group in groups for item in group.items()):
        size = -(-shape.numel() // len(ranks))
        while start + size > len(ranks[0][index]):
            index, start = index + 1, 0
        yield name, shape, (flats[index].read()[start : start + size] for flats in ranks)
        start += size
