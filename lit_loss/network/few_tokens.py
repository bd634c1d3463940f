"""Faster linear layers for a CPU's pass on a handful of tokens, as each step of a cached block model is.

For so few rows, MKL computes ``weight @ inputs.T`` in up to half the time of ``inputs @ weight.T``, which is the form
that ``nn.Linear`` uses. With one row, or with 8 and more, there is nothing to gain.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lit_loss.patches import Patches

_FEW_TOKENS = range(2, 8)


@contextmanager
def with_weights_first(module: nn.Module, tokens: int, device: torch.device) -> Iterator[None]:
    """For one pass on this many tokens. It leaves alone any layer whose class or ``forward`` is not torch's own."""
    with Patches() as patches:
        if tokens in _FEW_TOKENS and device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
            for layer in module.modules():
                if type(layer) is nn.Linear and "forward" not in vars(layer):
                    patches.set(layer, "forward", partial(_forward, layer))
        yield


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:  # the argument has torch's name
    weight = layer.weight
    if type(weight) is not nn.Parameter or type(input) is not Tensor or weight.dtype != torch.float32:
        return nn.Linear.forward(layer, input)  # sharded, quantized, or in a precision that MKL does not multiply
    products = (weight @ input.reshape(-1, weight.shape[1]).T).T.contiguous().view(*input.shape[:-1], len(weight))
    return products if layer.bias is None else products + layer.bias
