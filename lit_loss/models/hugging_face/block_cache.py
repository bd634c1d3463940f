"""A converted causal model's passes with a ``KeyValueCache``.

transformers' own caches only append, in all rows alike, and a sliding layer's forgets by column. A block is written
again in each pass, and rows are at different columns. So the model gets ours, and masks that keep to its windows.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lit_loss.data.extras import import_extra
from lit_loss.models.hugging_face.inputs import unwrapped
from lit_loss.models.hugging_face.reach import Reach
from lit_loss.network.cache import KeyValueCache

_NAMES = ("cache", "past_key_values")  # today's, and that of earlier versions of transformers


def why_no_cache(net: Any) -> str | None:
    """What can be told of a decoder without a trial."""
    if _cache_argument(net) is None:
        return "its model takes none"
    if getattr(getattr(net, "active_peft_config", None), "alora_invocation_tokens", None):
        return "its adapters look for their tokens in the whole row"
    return None


def cached_inputs(net: Any, reach: Reach, ours: KeyValueCache, visible: Any, positions: Tensor) -> dict[str, Any]:
    """The model's cache and mask. ``visible`` is ``[rows, 1, queries, keys]``, and key i has position i."""
    keys = torch.arange(visible.shape[-1], device=visible.device)[None]
    name = str(_cache_argument(net))
    stand_in = _stand_in_class()(ours, visible.shape[-1] - visible.shape[-2])
    return {name: stand_in, "attention_mask": reach.masks(net, visible, positions, keys)}


def _cache_argument(net: Any) -> str | None:
    arguments = inspect.signature(type(unwrapped(net)).forward).parameters
    return next((name for name in _NAMES if name in arguments), None)


@cache
def _stand_in_class() -> type:
    """Made on first use, since transformers is an extra."""

    class StandIn(import_extra("transformers").DynamicCache):  # type: ignore[misc]
        def __init__(self, ours: KeyValueCache, length: int) -> None:
            super().__init__()
            self._ours, self._length = ours, length

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            return self._ours.extend(keys, values)

        def get_seq_length(self, *_: Any, **__: Any) -> int:
            """That of the furthest row. A model that takes its positions from this fails the cache's trial."""
            return self._length

    return StandIn
