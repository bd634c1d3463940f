"""Switching off a model's dropout and other noise, whose random draws depend on how a batch is split."""

import pickle
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_loss.data.extras import import_extra

_NOISE = re.compile(
    r"dropout(?!_seed)|pdrop$|layer_?drop$|drop_?path|drop_(prob|rate)$|stochastic_depth|jitter_noise$|mask_\w+_prob$"
    # No noise, but RWKV divides its weights in place while it evaluates, and a checkpoint would hold them so.
    r"|^rescale_every$"
)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# Phi-MoE's router also takes this setting as a threshold, in evaluation too, so it must keep its value.
_THRESHOLD_OF = {"phimoe": "router_jitter_noise"}

Silenced = dict[str, Any]  # the settings that were switched off, such as "text_config.dropout", with their values


def silence(config: Any) -> Silenced:
    """Set the noise of a config and of the configs inside it to 0, before a model is built from it."""
    settings = _noise_settings(config, _THRESHOLD_OF.get(config.model_type))
    for name, value in settings.items():
        setattr(config, name, _zero_like(value))
    for part, inner in vars(config).items():
        if isinstance(inner, import_extra("transformers").PretrainedConfig):
            settings |= {f"{part}.{name}": value for name, value in silence(inner).items()}
    return settings


@contextmanager
def restored(config: Any, silenced: Silenced) -> Iterator[None]:
    """Inside, the config has the noise that it came with."""
    places = []
    for path, value in silenced.items():
        # Of some multimodal models only the text part is loaded, and then its config is the outermost one.
        *parts, name = (path if hasattr(config, "text_config") else path.removeprefix("text_config.")).split(".")
        owner = reduce(lambda outer, part: getattr(outer, part, None), parts, config)
        places += [(owner, name, value)] if hasattr(owner, name) else []
    for owner, name, value in places:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, value in places:
            setattr(owner, name, _zero_like(value))


def silence_layers(net: Any) -> None:
    """Switch off the noise that no config sets: rates that are written into the model's code, and LoRA's dropout."""
    threshold = _THRESHOLD_OF.get(net.config.model_type)
    for path, layer in net.named_modules():
        if isinstance(layer, _DROPOUTS) and layer.p:
            layer.p = 0.0
            if "lora_dropout" in path:
                warnings.warn(
                    "lora_dropout is switched off like all other dropout, because its noise depends on how a batch is "
                    "split. Set dropout=True to keep it.",
                    stacklevel=1,
                )
        for name, value in _noise_settings(layer, threshold).items():
            setattr(layer, name, _zero_like(value))
        if isinstance(layer, _BATCH_NORMS) or threshold in vars(layer):
            layer.register_forward_pre_hook(_as_in_evaluation)  # a hook, since any `train()` would undo the mode


def _as_in_evaluation(layer: nn.Module, _: Any) -> None:
    """So that it takes no statistics from the microbatch, and samples no experts."""
    layer.training = False


@contextmanager
def warning_of_noise(net: nn.Module, device: torch.device, name: str) -> Iterator[None]:
    """Warn if the training pass inside draws random numbers. That finds noise of any kind, with no further pass."""
    host, others = _random_states(device)
    yield
    host_after, others_after = _random_states(device)
    # transformers draws a number on the host for each layer that LayerDrop may skip, even at a rate of 0.
    layers = list(net.modules())
    has_layerdrop = any(getattr(layer, "layerdrop", None) == 0 for layer in layers)
    is_quiet = _is_within_draws(host, host_after, len(layers) if has_layerdrop else 0)
    if not (is_quiet and others == others_after):
        warnings.warn(
            f"{name} draws random numbers in training although dropout=False, so its updates depend on how a batch is "
            "split. Switch that noise off in its config, or set dropout=True to accept it.",
            stacklevel=1,
        )


def _noise_settings(owner: Any, except_for: str | None) -> dict[str, Any]:
    def is_rate(value: Any) -> bool:
        return (
            any(map(is_rate, value)) if isinstance(value, list | tuple) else type(value) in (int, float) and value > 0
        )

    settings = vars(owner).items()
    return {name: value for name, value in settings if _NOISE.search(name) and name != except_for and is_rate(value)}


def _zero_like(value: Any) -> Any:
    """In the same type, since configs check the types of their settings."""
    return type(value)(map(_zero_like, value)) if isinstance(value, list | tuple) else type(value)(0)


def _random_states(device: torch.device) -> tuple[Tensor, bytes]:
    """That of torch's generator on the host, and those of the accelerator, NumPy and Python together."""
    is_accelerator = device.type not in ("cpu", "meta")
    own = torch.get_device_module(device).get_rng_state(device).tolist() if is_accelerator else None
    return torch.get_rng_state(), pickle.dumps((own, np.random.get_state(), random.getstate()))


def _is_within_draws(start: Tensor, end: Tensor, draws: int) -> bool:
    """Whether the host's generator gets from one state to the other by at most this many single numbers."""
    generator = torch.Generator().set_state(start)
    for _ in range(draws):
        if torch.equal(generator.get_state(), end):
            break
        torch.rand((), generator=generator, device="cpu")
    return torch.equal(generator.get_state(), end)
