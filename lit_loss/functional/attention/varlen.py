"""PyTorch's flash attention for documents that lie end to end. It needs no compiler, but their lengths on the host."""

import inspect
from collections.abc import Collection
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from lit_loss.functional.attention.ragged import Documents
from lit_loss.functional.attention.trial import TriedKernel

_MODULE = "torch.nn.attention.varlen"
_WIDEST_HEAD, _HEAD_MULTIPLE, _OLDEST_CARD = 256, 8, (8, 0)


def varlen_attention(
    documents: Documents, query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, scale: float | None = None
) -> Tensor:
    """Each is ``[rows, heads, length, head_width]``. The keys and values may have fewer heads."""
    query, key, value = map(_autocast, (query, key, value))
    options: dict[str, object] = {"scale": scale, "window_size": (-1, 0 if is_causal else -1)}
    if (copies := query.shape[1] // key.shape[1]) > 1:
        if "enable_gqa" in _keywords():
            options["enable_gqa"] = True
        else:
            key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    lengths = (documents.boundaries, documents.boundaries, documents.longest, documents.longest)

    def attention(*parts: Tensor) -> Tensor:
        return import_module(_MODULE).varlen_attn(*(part.contiguous() for part in parts), *lengths, **options)

    return documents.end_to_end(attention, query, key, value)


def can_use_varlen(query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool) -> bool:
    if not query.is_cuda or "window_size" not in _keywords():
        return False
    query, width = _autocast(query[:, :, :0]), query.shape[3]
    fits = query.dtype.itemsize == 2 and width == value.shape[3] <= _WIDEST_HEAD and width % _HEAD_MULTIPLE == 0
    fits = fits and torch.cuda.get_device_capability(query.device) >= _OLDEST_CARD
    return fits and KERNEL.works_on(query, key, is_causal=is_causal)


@cache
def _keywords() -> Collection[str]:
    """torch 2.9 lacks the function, 2.10 its window and scale, and 2.11 its grouped queries."""
    return inspect.signature(import_module(_MODULE).varlen_attn).parameters if find_spec(_MODULE) else ()


def _autocast(values: Tensor) -> Tensor:
    """Autocast does not know this kernel, and rotary positions often leave the queries and keys in float32."""
    is_cast = values.is_cuda and torch.is_autocast_enabled("cuda") and values.dtype != torch.float64
    return values.to(torch.get_autocast_dtype("cuda")) if is_cast else values


KERNEL = TriedKernel(
    "variable-length attention",
    lambda visibility: partial(varlen_attention, Documents(visibility.documents), is_causal=visibility.is_causal),
)
