"""Marks on the parameters and buffers that must stay in float32 when the rest of a model is in half precision."""

import torch
from torch import nn

_MARKS = "_lit_loss_float32"  # on the layer, since engines replace the tensors


def keep_in_float32(layer: nn.Module, name: str, beside: torch.dtype) -> None:
    vars(layer).setdefault(_MARKS, set()).add((name, beside))


def stays_in_float32(layer: nn.Module, name: str, beside: torch.dtype) -> bool:
    return (name, beside) in vars(layer).get(_MARKS, ())
