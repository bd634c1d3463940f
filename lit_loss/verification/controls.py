"""What would hide an error or feign one, and is switched off: the optimizer's rule, clipping and dropout."""

import logging
import os
import random
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lit_loss.window.patches import Patches

_DROPOUT_RATE = re.compile(r"dropout|pdrop$|layerdrop$|(^|_)drop(_path)?(_rate|_prob|_p)?$")
_DROPOUT_LAYER = re.compile(r"Dropout|StochasticDepth")


class PlainSGD:
    """Takes the place of the optimizers' ``step``. They keep their classes, so schedulers and hooks run as usual.

    Args:
        averages: Don't move the weights until :meth:`apply_mean`.
    """

    def __init__(self, *, averages: bool) -> None:
        self.learning_rate = 0.0
        self._held: dict[Tensor, Tensor] | None = {} if averages else None

    def replace_steps(self, trainer: Any) -> None:
        engine = trainer.strategy.model
        optimizers = trainer.optimizers
        if hasattr(engine, "basic_optimizer"):  # DeepSpeed's own steps these, on its partitions
            optimizers = [engine.basic_optimizer, getattr(engine.optimizer, "backup_optimizer", None)]
        for optimizer in filter(None, optimizers):
            optimizer.step = lambda closure=None, *, optimizer=optimizer, **_: self._step(optimizer, closure)
            optimizer._step_supports_amp_scaling = False  # a fused step would unscale the gradients itself

    @torch.no_grad()
    def apply_mean(self, microbatches: int) -> None:
        for parameter, change in (self._held or {}).items():
            parameter.add_(change / microbatches)

    def _step(self, optimizer: Any, closure: Callable[[], Any] | None) -> Any:
        loss = None if closure is None else closure()
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        with torch.no_grad():
            for parameter in parameters if self.learning_rate else ():
                if self._held is not None and parameter not in self._held:
                    self._held[parameter] = torch.zeros_like(parameter)
                target = parameter if self._held is None else self._held[parameter]
                target.add_(parameter.grad, alpha=-self.learning_rate)
        return loss


def switch_dropout_off(module: nn.Module, patches: Patches) -> None:
    """Not by ``eval()``, which would change what else the module does in training."""
    parts = list(module.modules())
    configs = [part.config for part in parts if hasattr(vars(part).get("config"), "__dict__")]
    for owner in {id(owner): owner for owner in (*parts, *configs)}.values():
        is_layer = _DROPOUT_LAYER.search(type(owner).__name__)
        for name, value in list(vars(owner).items()):
            if type(value) is float and 0 < value <= 1 and (_DROPOUT_RATE.search(name) or (is_layer and name == "p")):
                patches.set(owner, name, 0.0)
    patches.set(F, "dropout", lambda input, *args, **kwargs: input)  # for rates that are written into `forward`


def switch_clipping_off(module: Any, patches: Patches) -> None:
    """Also where the module's hooks clip by themselves."""
    patches.set(module, "clip_gradients", lambda *args, **kwargs: None)
    patches.set(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", lambda *args, **kwargs: None)


def training_batch_norms(module: nn.Module) -> list[str]:
    """The layers that normalize by the statistics of their batch."""
    layers = (
        (name, part) for name, part in module.named_modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)
    )
    return [name for name, layer in layers if layer.training or layer.running_mean is None]


def reseed(module: nn.Module, seed: int) -> None:
    """The global generators, and those that the module holds."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    for value in (value for part in module.modules() for value in vars(part).values()):
        if isinstance(value, torch.Generator):
            value.manual_seed(seed)
        elif isinstance(value, random.Random):
            value.seed(seed)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seed).state


@contextmanager
def undisturbed() -> Iterator[None]:
    """Quiet, without TensorFloat-32, and leaving the process's random state and environment as they were."""
    with Patches() as undo, isolate_rng(include_cuda=torch.cuda.is_initialized()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        environment = dict(os.environ)
        undo.callback(os.environ.update, environment)
        undo.callback(lambda: [os.environ.pop(name) for name in os.environ.keys() - environment.keys()])
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        backends: Any = torch.backends
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield
