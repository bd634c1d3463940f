"""Standing in for a Hugging Face model's attention implementation, and calling the one that it had."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from lit_loss.data.extras import import_extra


class DeferredMask:
    """What the model asked of the mask interface. The first layer that attends with it builds what it needs.

    It is no dataclass, since FSDP2 would read all that one holds, and some of a config's settings raise when read.
    """

    def __init__(self, own: str, arguments: dict[str, Any], pack: Any = None) -> None:
        self.build: Any = import_extra("transformers").AttentionMaskInterface().get(own)
        self.arguments, self.pack = arguments, pack
        self._made: list[Any] = []

    def once(self, make: Callable[[], Any]) -> Any:
        if not self._made:
            self._made.append(make())
        return self._made[0]


def registered(own: str, suffix: str, attention: Callable[..., Any], mask: Callable[..., Any]) -> str:
    """The name under which transformers calls these two, with the model's ``own`` implementation as first argument."""
    transformers, name = import_extra("transformers"), own + suffix
    if name not in transformers.AttentionInterface():  # a new function would make compiled layers compile again
        transformers.AttentionInterface.register(name, partial(attention, own))
        transformers.AttentionMaskInterface.register(name, partial(mask, own))
    return name


def own_attention(own: str, layer: Any, **replaced: Any) -> Callable[..., Any]:
    """The function that the layer would have called, with the layer as its first argument."""
    attend = import_extra("transformers").AttentionInterface().get(own)
    attend = attend or sys.modules[type(layer).__module__].eager_attention_forward  # each architecture has its own
    config = copy.copy(layer.config)
    set_attention(config, own)  # flash attention finds its kernel by this name
    return partial(attend, _LayerView(layer, config=config, **replaced))


def configs_of(net: nn.Module) -> list[Any]:
    """The configs that the model's layers read their attention implementation from."""
    configs = (vars(module).get("config") for module in net.modules())
    return list({id(config): config for config in configs if hasattr(config, "_attn_implementation")}.values())


def attention_of(config: Any) -> str:
    return config._attn_implementation or "eager"


def set_attention(config: Any, name: str | None) -> None:
    config._attn_implementation = {"": name}  # a plain name would reach the nested configs too


class _LayerView:
    """An attention layer with some attributes replaced, since transformers' attention functions read them there."""

    def __init__(self, layer: nn.Module, **replaced: Any) -> None:
        vars(self).update(replaced, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
