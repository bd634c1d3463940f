"""A step on the meta device, where reading a value, mixing devices or a copy that a GPU would wait for raises."""

import traceback
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lit_loss.window.engine import Engine
from lit_loss.window.life import OpenWindow, Share
from lit_loss.window.ranks import Ranks
from lit_loss.window.worker import Worker
from tests.harness.runs import QUIET

META = torch.device("meta")


class RefusesBlockingCopies(TorchFunctionMode):
    """Without ``non_blocking``, a copy from the host waits until a GPU has done all its work, just as a read does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        result = function(*args, **kwargs)
        if name in ("to", "type_as", "tensor", "as_tensor", "new_tensor", "copy_"):
            source = args[name in ("new_tensor", "copy_")] if args else None
            is_copied = result.is_meta and not getattr(source, "is_meta", False)
        else:  # indices on the host are copied too
            indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__", "index_put") else ()
            is_copied = any(_is_on_host(index) and index.ndim for index in indices) and args[0].is_meta
        if is_copied and not kwargs.get("non_blocking") and not _is_first_use():
            raise AssertionError(f"`{name}` copies from the host, and would wait for the device.")
        return result


def _is_first_use():
    """Frozen weights come to the device in the first step that needs them, and stay there."""
    return any(Path(frame.filename).stem in ("placement", "starting_weights") for frame in traceback.extract_stack())


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not value.is_meta


def step_on_meta(module, batch, *, is_training, rank=0, ranks=1):
    """Open a window on the host, and take its one step on the meta device. Returns the batch that the window made."""
    if ranks > 1 and not dist.is_initialized():
        dist.init_process_group("gloo")
    module.trainer = L.Trainer(accelerator="cpu", logger=False, **QUIET)
    worker = Worker(module, Engine(), Ranks(SimpleNamespace(world_size=ranks, global_rank=rank, root_device=META)))
    worker.set_up()
    step_name = "training_step" if is_training else "validation_step"
    window = OpenWindow(worker, index=0, step_name=step_name)
    window.open(lambda: Share([batch], has_more=False))
    prepared = window.next_microbatch()
    module.to(META)
    # `training_step` in either stage, since it returns the loss.
    on_device = module.transfer_batch_to_device(prepared, META, 0)
    with RefusesBlockingCopies():
        loss = window.forward(module.training_step, on_device)
        loss.backward()
    assert loss.device == META
    assert all(parameter.grad.device == META for parameter in module.parameters() if parameter.requires_grad)
    return prepared
