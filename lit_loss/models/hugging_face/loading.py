"""Running ``from_pretrained`` without reading the weights.

transformers does all that it usually does: it renames keys, fuses experts, casts, ties, computes buffers and draws what
the source lacks. But it is handed unread tensors, which note its operations on them and carry those out when read.
"""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from lit_loss.data.extras import import_extra
from lit_loss.models.hugging_face.own_code import keeping_attention_kernels
from lit_loss.models.hugging_face.source import Source
from lit_loss.models.hugging_face.version_4 import from_pretrained
from lit_loss.patches import Patches
from lit_loss.strategies.weights.files import unread_weights
from lit_loss.strategies.weights.unread import Read, Unread, peeking


@dataclass
class Stored:
    """What the source held when a model was loaded from it."""

    files: list[str] = field(default_factory=list)
    tensors: dict[str, Read] | None = None  # as they are in those files, unless these had to be read whole
    parameters: dict[str, Read] = field(default_factory=dict)  # as the model takes them, where they were left unread
    missing: set[str] = field(default_factory=set)  # the parameters that transformers had to initialize


def load(auto_class: str, source: Source, config: Any, arguments: dict[str, Any]) -> tuple[Any, Stored]:
    """The model. Its parameters are unread, unless they are quantized or in a format that must be read whole."""
    transformers, stored = import_extra("transformers"), Stored()
    fill_as_usual, results = transformers.PreTrainedModel._load_pretrained_model, []

    def stock(*args: Any, **kwargs: Any) -> Any:
        results.append(fill_as_usual(*args, **kwargs))
        return results[-1]

    def fill(model: Any, state_dict: Any, files: list[str] | None, *args: Any, **kwargs: Any) -> Any:
        if stored.files:  # again, for an adapter that lies beside the model
            return stock(model, state_dict, files, *args, **kwargs)
        stored.files = [os.path.abspath(file) for file in files or ()]
        tensors = None if state_dict is not None or arguments.get("weights_only") is False else _unread(stored.files)
        if tensors is not None:
            stored.tensors = {key: tensor.read for key, tensor in tensors.items()}
        # A quantizer's kernels need real tensors.
        is_quantized = getattr(model.config, "quantization_config", None) or getattr(model, "is_quantized", False)
        if tensors is None or is_quantized or arguments.get("disable_mmap"):
            return stock(model, state_dict, files, *args, **kwargs)
        result = stock(model, tensors, files, *args, **kwargs)
        for name, parameter in model.named_parameters():
            if isinstance(parameter, Unread):
                parameter.stop_deferring()
                stored.parameters[name] = parameter.read
        for buffer in model.buffers():
            if isinstance(buffer, Unread):
                buffer.keep()
        return result

    # No argument of `from_pretrained` takes both a name and the tensors to use for its files.
    with (
        patch.object(transformers.PreTrainedModel, "_load_pretrained_model", staticmethod(fill)),
        keeping_attention_kernels(),
    ):
        net, stored.missing = from_pretrained(
            getattr(transformers, auto_class), source.model.name, results, config=config, **arguments
        )
    return net, stored


def probed(net: Any, probe: Callable[[Any], bool]) -> bool:
    """Whether a probe of what comes after the model's layers passes. It leaves unread weights unread."""
    with peeking(net.parameters()):
        with _only_first_layers(net):  # each pass reads all that it uses
            if probe(net):
                return True
        return probe(net)


def stacks_of(net: Any) -> list[nn.ModuleList]:
    """The outermost lists of layers."""

    def within(parent: nn.Module) -> Iterator[nn.ModuleList]:
        for child in parent.children():
            yield from [child] if isinstance(child, nn.ModuleList) else within(child)

    return list(within(net))


def one_layer_of_each_kind(net: Any) -> AbstractContextManager[None]:
    """For a probe of the layers themselves, which then reads few of a deep model's weights."""
    return _only_first_layers(net, lambda layer: tuple(map(type, layer.modules())))


@contextmanager
def _only_first_layers(net: Any, kind_of: Callable[[nn.Module], Hashable] = lambda _: None) -> Iterator[None]:
    """The others repeat the last output. They stay in place, since BigBird rebuilds its layers as it runs."""
    depth = getattr(net.config.get_text_config(), "num_hidden_layers", None)
    outputs: list[Any] = []
    with Patches() as patches:
        for stack in (stack for stack in stacks_of(net) if depth and len(stack) == depth):
            first_of_kind: dict[Hashable, nn.Module] = {}
            for layer in stack:
                if first_of_kind.setdefault(kind_of(layer), layer) is layer:
                    patches.callback(layer.register_forward_hook(lambda _, __, output: outputs.append(output)).remove)
                else:
                    patches.set(layer, "forward", lambda *_, **__: outputs[-1])
        yield


def _unread(files: list[str]) -> dict[str, Any] | None:
    tensors: dict[str, Tensor] = {}
    for file in files:
        if (found := unread_weights(file)) is None:
            return None
        tensors |= {key: tensor for key, tensor in found.items() if isinstance(tensor, Unread)}
    return tensors or None
