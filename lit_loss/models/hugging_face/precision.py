"""A model's dtypes in a run: what stays in float32 beside half precision, and what an engine cannot keep."""

import copy
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor, nn

from lit_loss.models.hugging_face.own_code import is_own_denoiser
from lit_loss.models.hugging_face.source import plain_arguments
from lit_loss.strategies.deepspeed.strategy import ExactDeepSpeed
from lit_loss.strategies.fsdp.strategy import ExactModelParallel
from lit_loss.strategies.weights.float32 import keep_in_float32, stays_in_float32

_HALF = (torch.bfloat16, torch.float16)
_INT8_THRESHOLD = 6.0  # transformers' default
_QUANTIZED_AND_SHARDED = (
    "DeepSpeed and FSDP2 would cast or cut up the packed weights of a quantized model. "
    'Train it on one device, or with strategy="exact_ddp".'
)


def check_quantization(config: Any, arguments: Mapping[str, Any], adapters: Any) -> None:
    """``adapters`` is PEFT's config, or None."""
    stored, given = getattr(config, "quantization_config", None), plain_arguments(arguments).get("quantization_config")
    settings = {**(given or {}), **(stored or {})}  # transformers lets a quantized source have its way
    if not settings or (given or {}).get("dequantize"):
        return
    # Where their kernels are missing, transformers loads these two as ordinary weights.
    if adapters is None and (given or settings.get("quant_method") not in ("mxfp4", "fp8")):
        raise ValueError("The model is quantized, and such weights cannot be trained. Set lora.")
    if settings.get("load_in_8bit") and getattr(adapters, "use_dora", False):
        raise ValueError(
            "Under DoRA, a layer in 8 bits loses its scales once the model has been evaluated, and then fails. "
            "Quantize with load_in_4bit, or leave use_dora out."
        )
    if settings.get("load_in_8bit") and settings.get("llm_int8_threshold", _INT8_THRESHOLD):
        raise ValueError(
            "In 8 bits, bitsandbytes picks the columns that it does not quantize from the whole microbatch, so a row's "
            "loss would depend on its batch mates. Quantize with llm_int8_threshold=0, or with load_in_4bit."
        )


def check_engine_before_loading(strategy: type, from_pretrained_kwargs: Mapping[str, Any]) -> None:
    """A quantized model is read when its module is built, so whoever knows the strategy by then can refuse sooner."""
    given = plain_arguments(from_pretrained_kwargs).get("quantization_config")
    if given and not given.get("dequantize") and issubclass(strategy, ExactDeepSpeed | ExactModelParallel):
        raise ValueError(_QUANTIZED_AND_SHARDED)


def check_engine(net: Any, trainer: Trainer) -> None:
    strategy = trainer.strategy
    if getattr(net, "is_quantized", False) and isinstance(strategy, ExactDeepSpeed | ExactModelParallel):
        raise ValueError(_QUANTIZED_AND_SHARDED)
    if isinstance(strategy, ExactDeepSpeed) and net.config.dtype in _HALF:
        config = strategy.config or {}
        if not any(config.get(section, {}).get("enabled") for section in ("bf16", "fp16")):
            raise ValueError(
                f"The model's dtype is {net.config.dtype}, but DeepSpeed would cast it to the Trainer's precision, "
                f'{trainer.precision}. Set that to "bf16-mixed", or leave dtype out.'
            )


def warn_of_half_precision(module: nn.Module, trainer: Trainer) -> None:
    if isinstance(trainer.strategy, ExactDeepSpeed):
        return  # its optimizer keeps a copy in float32
    if trainer.precision.endswith("16-true") or any(p.requires_grad and p.dtype in _HALF for p in module.parameters()):
        rank_zero_warn(
            "Weights that are trained are in half precision, where small updates round away. Set the Trainer's "
            'precision to "bf16-mixed", and either leave dtype out or train LoRA adapters alone.'
        )


def mark_float32(net: Any) -> None:
    """Mark what the model lists, and what it makes in float32 whatever its dtype, such as rotary frequencies."""
    fixed = _fixed_in_float32(net)
    strict = list(getattr(net, "_keep_in_fp32_modules_strict", None) or ())
    listed = {torch.bfloat16: strict, torch.float16: [*strict, *(getattr(net, "_keep_in_fp32_modules", None) or ())]}
    for name, _ in chain(net.named_parameters(), net.named_buffers(remove_duplicate=False)):
        layer, _, attribute = name.rpartition(".")
        for half, patterns in listed.items():
            if name in fixed or any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns):
                keep_in_float32(net.get_submodule(layer), attribute, half)


def sparing_float32(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A conversion for ``module._apply`` that only moves the marked tensors, where it would round them."""
    marked = {
        (id(tensor), half)
        for layer in module.modules()
        for name, tensor in chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
        for half in _HALF
        if tensor.dtype == torch.float32 and stays_in_float32(layer, name, half)
    }

    def spare(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        return tensor.to(converted.device) if (id(tensor), converted.dtype) in marked else converted

    return spare


def _fixed_in_float32(net: Any) -> set[str]:
    rotary = {name for name, _ in net.named_buffers(remove_duplicate=False) if name.endswith("inv_freq")}
    if is_own_denoiser(net.config.to_dict()):  # LLaDA names the CPU as its device, so its twin would take real memory
        return rotary
    with suppress(Exception), torch.device("meta"):  # a model that needs further arguments or real values
        config = copy.deepcopy(net.config)
        for part in (config, *(getattr(config, key) for key in config.sub_configs)):
            if part is not None:
                part.dtype = torch.bfloat16
        twin = type(net)._from_config(config, dtype=torch.bfloat16)
        tensors = chain(twin.named_parameters(), twin.named_buffers(remove_duplicate=False))
        return {name for name, tensor in tensors if tensor.dtype == torch.float32}
    return rotary
