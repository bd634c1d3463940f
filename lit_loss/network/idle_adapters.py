"""Finding the LoRA layers of PEFT whose adapters add nothing yet, and switching them off."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from lit_loss.parallel.copies import whole_copy
from lit_loss.patches import Patches


def idle_adapters(module: nn.Module) -> list[str]:
    """The names of the layers that give just what the layer inside them gives. All ranks must call it."""
    kind = getattr(sys.modules.get("peft.tuners.lora.layer"), "LoraLayer", ())
    return [name for name, layer in module.named_modules() if isinstance(layer, kind) and _is_idle(layer)]


def adapter_parameters(layer: Any) -> Iterator[nn.Parameter]:
    return (parameter for name in layer.adapter_layer_names for parameter in getattr(layer, name).parameters())


def switch_off(layer: nn.Module, patches: Patches) -> None:
    """PEFT's own switch also freezes the adapters, which engines would notice in the middle of a step."""
    patches.set(layer, "_disable_adapters", True)


def _is_idle(layer: Any) -> bool:
    """Each adapter adds B · A, of which one factor starts at zero. Variants, such as DoRA, do more than that."""
    if layer.lora_variant or layer.merged:
        return False
    factors = [*layer.lora_B.parameters(), *layer.lora_embedding_A.parameters()]
    return not any(whole_copy(factor).any() for factor in factors)
