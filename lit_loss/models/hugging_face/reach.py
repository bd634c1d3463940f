"""How far each kind of a model's layers looks, and masks over all pairs of tokens that keep to that.

Given one ready mask, transformers hands it to every layer as it is, so a layer with a window would look everywhere.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_loss.models.hugging_face.by_document import in_own_form

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"


@dataclass(frozen=True)
class Reach:
    """Distances are between positions and not columns, so they hold after padding, in a pack and in a doubled row.

    Attributes:
        kinds: The kinds of layers, by transformers' names. A model with several takes a mask for each.
        window: A sliding layer sees the tokens that are fewer than this many positions away, on either side.
        chunk_size: A chunked layer sees the tokens of its own chunk of this many positions.
    """

    kinds: tuple[str, ...] = (FULL,)
    window: int | None = None
    chunk_size: int | None = None

    @classmethod
    def of_encoder(cls, config: Any) -> "Reach":
        return cls((FULL, SLIDING), config.sliding_window + 1) if config.model_type == "modernbert" else cls()

    @classmethod
    def of_decoder(cls, config: Any) -> "Reach":
        """As transformers reads a config when it makes the masks for ``generate``."""
        window, chunk_size = getattr(config, "sliding_window", None), getattr(config, "attention_chunk_size", None)
        kinds = getattr(config, "layer_types", None) or [SLIDING if window else CHUNKED if chunk_size else FULL]
        return cls(tuple(dict.fromkeys(kinds)), window, chunk_size)

    def masks(self, net: Any, visible: Tensor, query_positions: Tensor, key_positions: Tensor) -> Any:
        """The model's ``attention_mask``.

        Args:
            net: The model.
            visible: ``[rows, 1, queries, keys]``, True where a query may attend to a key.
            query_positions: ``[rows, queries]``, from 0 in each document.
            key_positions: ``[rows, keys]``.
        """
        queries, keys = query_positions[:, None, :, None], key_positions[:, None, None, :]
        masks = {kind: in_own_form(net, self._narrowed(kind, visible, queries, keys)) for kind in self.kinds}
        return masks if len(masks) > 1 else masks[self.kinds[0]]

    def _narrowed(self, kind: str, visible: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        if kind == SLIDING and self.window:
            is_near = (keys > queries - self.window) & (keys < queries + self.window)
        elif kind == CHUNKED and self.chunk_size:
            is_near = queries // self.chunk_size == keys // self.chunk_size
        else:
            return visible
        if visible.is_floating_point():  # a user's own mask, which is added to the scores
            return torch.where(is_near, visible, torch.finfo(visible.dtype).min)
        return visible & is_near
