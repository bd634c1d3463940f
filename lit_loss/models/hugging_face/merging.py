"""A copy of a trained model with plain weights: adapters merged, quantized layers expanded, and all in one dtype."""

import copy
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_loss.models.hugging_face.trial_pass import TrialPass
from lit_loss.models.hugging_face.version_4 import declared_ties
from lit_loss.strategies.weights.float32 import stays_in_float32
from lit_loss.strategies.weights.unread import Unread, values_of

_ADAPTERS_ALONE = "Export the adapters alone, with merge_lora=False or --adapter."
_ROWS_AT_ONCE = 1024
_TOLERANCE = 1e-2  # of an output after merging, relative. It allows for a GPU's TF32 products.


def plain_copy(net: Any, dtype: torch.dtype, scratch: Path) -> Any:
    """The transformers model inside ``net``, with a config of its own. ``net`` stays as it is.

    A weight that needs no change is shared with ``net``. The others are made one layer at a time, and are mapped from
    files in ``scratch``, so memory never holds a second model.
    """
    model = net
    if hasattr(net, "get_base_model"):
        model, lora = net.get_base_model(), net.active_peft_config
        if getattr(lora, "alora_invocation_tokens", None) or getattr(lora, "arrow_config", None):
            raise ValueError(f"These adapters act on some tokens only, so no weights can hold them. {_ADAPTERS_ALONE}")
    adapted = [layer for layer in model.modules() if _is_adapted(layer)]
    trial = TrialPass(model, adapted) if adapted else None
    with torch.no_grad():
        plain = _Copier(trial, dtype, scratch).copy(model, "")
    plain.config = copy.deepcopy(model.config)
    for config in _configs(plain.config):
        config.dtype = dtype
        vars(config).pop("quantization_config", None)
    vars(plain).pop("hf_quantizer", None)
    _settle_ties(plain)
    if trial is not None:
        _check_logits(plain, model, trial.logits)
    return plain


class _Copier:
    def __init__(self, trial: TrialPass | None, dtype: torch.dtype, scratch: Path) -> None:
        self._dtype, self._files = dtype, (scratch / f"{number}.pt" for number in count())
        self._trial = trial

    def copy(self, module: nn.Module, name: str, *, is_new: bool = False) -> Any:
        """``is_new`` says that the module's weights were made here, and are not the live model's."""
        trial = self._trial
        if trial and "lora_A" in module._modules and trial.bypasses(module, _base_of(module)):
            module = _base_of(module)  # its adapter had no effect, and must get none
        if _is_quantized(module):
            module, is_new = _dequantized(module, name), True
        elif _is_adapted(module):
            return self.copy(_merged(module, name, trial.inputs.get(module) if trial else None), name, is_new=True)
        plain, prefix = copy.copy(module), f"{name}." if name else ""
        children, weights = module._modules.items(), module._parameters.items()
        vars(plain).update(
            _modules={key: None if m is None else self.copy(m, prefix + key, is_new=is_new) for key, m in children},
            _parameters={key: None if w is None else self._cast(module, key, prefix, is_new) for key, w in weights},
        )
        return plain

    def _cast(self, layer: nn.Module, key: str, prefix: str, is_new: bool) -> nn.Parameter:
        weight, name = getattr(layer, key), prefix + key
        if not _is_plain(weight):
            raise ValueError(f"{name} is quantized, and is no linear layer that could be expanded. {_ADAPTERS_ALONE}")
        is_new, weight = is_new or isinstance(weight, Unread), values_of(weight).detach()
        cast = weight.to(torch.float32 if stays_in_float32(layer, key, self._dtype) else self._dtype)
        if cast.dtype != weight.dtype and (cast.isinf() & weight.isfinite()).any():
            raise ValueError(f"{name} has values that are too large for {cast.dtype}. Export in bfloat16 or float32.")
        if is_new or cast.dtype != weight.dtype:
            # A copy, since `torch.save` would write all of the storage that a view lies in.
            torch.save(cast.to("cpu", copy=True, memory_format=torch.contiguous_format), file := next(self._files))
            cast = torch.load(file, mmap=True, weights_only=True)
        return nn.Parameter(cast, requires_grad=False)


def _merged(adapted: Any, name: str, inputs: tuple[Any, ...] | None) -> nn.Module:
    """PEFT merges in place and in the weight's dtype, so it gets a float32 copy of the layer, which is tied to none."""
    layer = _detached_copy(adapted)
    dtype = torch.float64 if any(weight.dtype == torch.float64 for weight in layer.parameters()) else torch.float32
    layer.to(dtype)
    inputs = inputs and tuple(v.to(dtype) if isinstance(v, Tensor) and v.is_floating_point() else v for v in inputs)
    with torch.autocast(next(layer.parameters()).device.type, enabled=False):
        expected = layer(*inputs) if inputs else None
        if hasattr(layer, "unload_and_optionally_merge_module"):
            layer = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            if _is_adapted(layer.base_layer):  # trained tokens under LoRA, which would merge into a temporary matrix
                layer.base_layer = _merged(layer.base_layer, name, None)
            layer.merge()
            layer = layer.base_layer
        if inputs and isinstance(expected, Tensor) and _differs(layer(*inputs), expected):
            raise ValueError(
                f"Once merged, {name} no longer gives the output that it was trained to. {_ADAPTERS_ALONE}"
            )
    return layer


def _dequantized(quantized: Any, name: str) -> nn.Linear:
    """A linear map's weights are its output for the identity. That holds for any format, and includes any adapter."""
    layer = _detached_copy(quantized)
    base = _base_of(layer)
    device = next(iter(layer.state_dict().values())).device
    identity = torch.eye(base.in_features, dtype=torch.float32, device=device)
    zero, has_bias = torch.zeros_like(identity[:1]), getattr(base, "bias", None) is not None
    try:
        bias = layer(zero)[0].float()
        base.bias = None  # or it would be added in half precision, and round the weights
        weight = (layer(identity) - layer(zero)).float().T
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"The quantized layer {name} can't be expanded here: {error}. {_ADAPTERS_ALONE}") from error
    linear = nn.Linear(base.in_features, base.out_features, bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    if has_bias or bias.any():
        linear.bias = nn.Parameter(bias)
    return linear


def _detached_copy(layer: nn.Module) -> Any:
    """PEFT keeps the arguments of a tied adapter. They are part of a graph, which ``deepcopy`` refuses."""
    arguments = [vars(module).get("kwargs") for module in layer.modules()]
    return copy.deepcopy(layer, {id(kept): kept for kept in arguments if kept}).eval()


def _check_logits(plain: Any, model: Any, expected: Tensor | None) -> None:
    """Where nothing was rounded and the copy can run, since it has its new weights on the host."""
    weights = [*plain.parameters(), *model.parameters()]
    if expected is None or not all(w.is_cpu and _is_plain(w) and w.element_size() >= 4 for w in weights):
        return
    if (found := TrialPass(plain).logits) is not None and _differs(found, expected):
        raise ValueError(f"Once merged, the model no longer gives the logits that it was trained to. {_ADAPTERS_ALONE}")


def _differs(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() > _TOLERANCE * expected.norm())


def _settle_ties(model: Any) -> None:
    """Tied weights stay tied if all are still equal. Otherwise ``from_pretrained`` must not tie any."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    declared = declared_ties(model)
    ties = {copied: original for copied, original in declared.items() if {copied, original} <= weights.keys()}
    if not all(_is_same(weights[copied], weights[original]) for copied, original in ties.items()):
        ties = {}
        for config in _configs(model.config):
            for name in ("tie_word_embeddings", "weight_tying"):  # the second is LLaDA's
                if hasattr(config, name):
                    setattr(config, name, False)
    replace, addresses = partial(_set_weight, model), set()
    for name, weight in weights.items():
        if name not in ties:
            if weight.data_ptr() in addresses:  # `save_pretrained` would leave it out
                weights[name] = replace(name, nn.Parameter(weight.clone(), requires_grad=False))
            addresses.add(weight.data_ptr())
    for copied, original in ties.items():
        replace(copied, weights[original])


def _is_same(first: Tensor, second: Tensor) -> bool:
    """Up to rounding, since the two ends of a tied adapter multiply their factors in opposite orders."""
    if first.data_ptr() == second.data_ptr():
        return True
    first, second, rounding = first.cpu(), second.cpu(), torch.finfo(first.dtype).eps
    slack = min(8 * rounding, 1e-6) * float(max(first.max(), -first.min()))
    parts = zip(first.split(_ROWS_AT_ONCE), second.split(_ROWS_AT_ONCE), strict=True)
    return first.shape == second.shape and all(torch.allclose(*pair, rtol=rounding, atol=slack) for pair in parts)


def _set_weight(model: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
    owner, _, key = name.rpartition(".")
    setattr(model.get_submodule(owner), key, weight)
    return weight


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if (nested := getattr(config, key, None)) is not None:
            yield from _configs(nested)


def _is_adapted(module: nn.Module) -> bool:
    """By PEFT's own test, on the class, since its wrappers pass other names on to the layer inside."""
    return hasattr(type(module), "unload_and_optionally_merge_module") or "base_layer" in module._modules


def _base_of(layer: Any) -> Any:
    return layer.get_base_layer() if "base_layer" in layer._modules else layer


def _is_quantized(module: nn.Module) -> bool:
    base = _base_of(module)
    is_linear = {"in_features", "out_features"} <= vars(base).keys() and not base._modules
    return is_linear and not _is_plain(getattr(base, "weight", None))


def _is_plain(weight: Any) -> bool:
    return type(weight) in (nn.Parameter, Tensor, Unread) and weight.is_floating_point() and weight.dtype.itemsize > 1
