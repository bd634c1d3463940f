"""Switching off what would hide an error or look like one, such as the optimizer's rule, clipping and dropout."""

import logging
import os
import random
import re
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lit_loss.patches import Patches
from lit_loss.strategies.deepspeed.engine import inner_optimizers

_DROPOUT_RATE = re.compile(r"dropout|pdrop$|layerdrop$|(^|_)drop(_path)?(_rate|_prob|_p)?$")
_SPLIT_SIZES = {
    "accumulation": re.compile("accum|microbatches_per_window", re.IGNORECASE),
    "ranks": re.compile("world_size|num_gpus|num_devices"),
}
_CONFIG_DEPTH = 2
_NOISE_SCALE = 0.02
_DROPOUT_LAYER = re.compile(r"Dropout|StochasticDepth")


class PlainSGD:
    """Takes the place of the optimizers' ``step``. They keep their classes, so schedulers and hooks run as usual.

    Args:
        averages: Don't move the weights until :meth:`apply_mean`.
    """

    def __init__(self, *, averages: bool) -> None:
        self.learning_rate = 0.0
        self.steps = 0
        self._held: dict[Tensor, Tensor] | None = {} if averages else None

    def replace_steps(self, trainer: Any, patches: Patches) -> None:
        engine = trainer.strategy.model
        for optimizer in inner_optimizers(engine) if hasattr(engine, "basic_optimizer") else trainer.optimizers:
            patches.set(optimizer, "step", partial(self._step, optimizer))
            if hasattr(optimizer, "_step_supports_amp_scaling"):  # a fused step would unscale the gradients itself
                patches.set(optimizer, "_step_supports_amp_scaling", False)

    @torch.no_grad()
    def apply_mean(self, microbatches: int) -> None:
        for parameter, change in (self._held or {}).items():
            parameter.add_(change / microbatches)

    def _step(self, optimizer: Any, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        loss = None if closure is None else closure()
        self.steps += 1
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        with torch.no_grad():
            for parameter in parameters if self.learning_rate else ():
                if self._held is not None and parameter not in self._held:
                    self._held[parameter] = torch.zeros_like(parameter)
                target = parameter if self._held is None else self._held[parameter]
                target.add_(parameter.grad, alpha=-self.learning_rate)
        return loss


def switch_dropout_off(module: nn.Module, patches: Patches) -> None:
    """Set the dropout rates to 0. ``eval()`` would also change what else the module does in training."""
    parts = list(module.modules())
    configs = [part.config for part in parts if hasattr(vars(part).get("config"), "__dict__")]
    for owner in {id(owner): owner for owner in (*parts, *configs)}.values():
        is_layer = _DROPOUT_LAYER.search(type(owner).__name__)
        for name, value in list(vars(owner).items()):
            if type(value) is float and 0 < value <= 1 and (_DROPOUT_RATE.search(name) or (is_layer and name == "p")):
                patches.set(owner, name, 0.0)
    # For rates that come from anywhere else.
    patches.set(F, "dropout", lambda input, *args, **kwargs: input)
    attend = F.scaled_dot_product_attention

    def attend_whole(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *a: Any, **k: Any
    ) -> Any:
        return attend(query, key, value, attn_mask, 0.0, *a, **k)

    patches.set(F, "scaled_dot_product_attention", attend_whole)


def switch_clipping_off(module: LightningModule, patches: Patches, on_attempt: Callable[[], None]) -> None:
    """Call ``on_attempt`` instead of clipping, also where the module's hooks clip by themselves."""

    def clip_gradients(optimizer: Any, gradient_clip_val: Any = None, *args: Any, **kwargs: Any) -> None:
        if gradient_clip_val:
            on_attempt()

    patches.set(module, "clip_gradients", clip_gradients)
    for owner, name in ((nn.utils.clip_grad, "_clip_grads_with_norm_"), (nn.utils, "clip_grad_value_")):
        patches.set(owner, name, lambda *args, **kwargs: on_attempt())


def switch_tf32_off(patches: Patches) -> None:
    """Torch has two sets of switches, and raises when one is read after the other was set."""
    backends: Any = torch.backends
    try:
        matmul, cudnn = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    except RuntimeError:
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            patches.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        return
    if matmul != "highest":
        patches.callback(torch.set_float32_matmul_precision, matmul)
        torch.set_float32_matmul_precision("highest")
    if cudnn and torch.cuda.is_initialized():
        patches.callback(setattr, backends.cudnn, "allow_tf32", True)
        backends.cudnn.allow_tf32 = False


@torch.no_grad()
def replace_zeros(module: nn.Module) -> None:
    """A layer that starts at zero, as LoRA's second does, would leave those before it without a gradient."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} is lazy, so it has no weights to compare. Run the module once where it is made.")
        if parameter.requires_grad and type(parameter) is nn.Parameter and not (parameter.is_meta or parameter.any()):
            parameter.copy_(_NOISE_SCALE * torch.randn(parameter.shape, generator=generator, device="cpu"))


def set_split_sizes_to_one(module: LightningModule, patches: Patches, **sizes: int) -> None:
    """A module that was given K or W as an argument would divide one batch by it too, and so hide its factor."""
    for settings in (*_settings_in(vars(module)), *_settings_in(module.hparams)):
        for name, value in list(settings.items()):
            if type(value) is int and any(value == sizes[k] and p.search(str(name)) for k, p in _SPLIT_SIZES.items()):
                patches.callback(settings.__setitem__, name, value)  # a config may be the user's own object
                settings[name] = 1


def _settings_in(holder: Any, depth: int = _CONFIG_DEPTH) -> Iterator[MutableMapping[Any, Any]]:
    """A mapping or a plain object, and the configs inside it."""
    settings = holder if isinstance(holder, MutableMapping) else getattr(holder, "__dict__", None)
    if isinstance(settings, MutableMapping) and not callable(holder):
        yield settings
        for name in [name for name in settings if depth and not str(name).startswith("_")]:
            yield from _settings_in(settings[name], depth - 1)


def training_batch_norms(module: nn.Module) -> list[str]:
    """The layers that normalize by the statistics of their batch."""
    layers = ((name, part) for name, part in module.named_modules() if isinstance(part, _BatchNorm))
    return [name for name, layer in layers if layer.training or layer.running_mean is None]


def seed_generators(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def reseed(module: nn.Module, seed: int) -> None:
    """Seed the global generators, and those that the module holds."""
    seed_generators(seed)
    for value in (value for part in module.modules() for value in vars(part).values()):
        if isinstance(value, torch.Generator):
            value.manual_seed(seed)
        elif isinstance(value, random.Random):
            value.seed(seed)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seed).state


@contextmanager
def undisturbed() -> Iterator[None]:
    """Quiet, and leaving the process's random state, environment and torch's flags as they were."""
    with Patches() as undo, isolate_rng(include_cuda=torch.cuda.is_initialized()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        environment = dict(os.environ)
        undo.callback(os.environ.update, environment)
        undo.callback(lambda: [os.environ.pop(name) for name in os.environ.keys() - environment.keys()])
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(_restore_determinism, torch.are_deterministic_algorithms_enabled(), warn_only)
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        yield


def _restore_determinism(is_on: bool, warn_only: bool) -> None:
    if torch.are_deterministic_algorithms_enabled() != is_on:  # the call imports the compiler
        torch.use_deterministic_algorithms(is_on, warn_only=warn_only)
