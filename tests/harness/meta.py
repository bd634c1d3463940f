"""A step on the meta device, where reading a value or mixing devices raises."""

from types import SimpleNamespace

import lightning as L
import torch
import torch.distributed as dist

from lit_loss.window.engine import Engine
from lit_loss.window.life import OpenWindow, Share
from lit_loss.window.ranks import Ranks
from lit_loss.window.worker import Worker
from tests.harness.runs import QUIET

META = torch.device("meta")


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
    loss = window.forward(module.training_step, module.transfer_batch_to_device(prepared, META, 0))
    loss.backward()
    assert loss.device == META
    assert all(parameter.grad.device == META for parameter in module.parameters() if parameter.requires_grad)
    return prepared
