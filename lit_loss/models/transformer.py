"""A small pre-norm transformer with rotary positions. It has no dropout, so it is exact for any split."""

from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from lit_loss.functional.attention.trial import Attention
from lit_loss.functional.attention.visibility import Visibility, is_worth_taking_apart
from lit_loss.functional.attention.within import AttentionWithin
from lit_loss.functional.documents import attention_mask_of, moved_back, padding_last
from lit_loss.functional.vocabulary import padded_vocab_size
from lit_loss.network.cache import KeyValueCache
from lit_loss.parallel.sequence import SequenceSlice

_ROTARY_BASE = 10_000


class Transformer(nn.Module):
    """``extra_ids`` more ids can be read than are predicted."""

    def __init__(
        self, *, vocab_size: int, width: int, layers: int, heads: int, is_causal: bool = True, extra_ids: int = 0
    ) -> None:
        super().__init__()
        if heads < 1 or width < 1 or width % (2 * heads):
            raise ValueError(f"width must be a positive multiple of 2 * heads, but width={width} and heads={heads}.")
        self.heads, self.head_width, self.is_causal = heads, width // heads, is_causal
        self.embedding = nn.Embedding(vocab_size + extra_ids, width)
        self.blocks = nn.ModuleList(_Block(width, self.head_width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, padded_vocab_size(vocab_size), bias=False)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | Visibility | None = None,
        position_ids: Tensor | None = None,
        sequence_slice: SequenceSlice | None = None,
        *,
        with_head: bool = True,
        key_value_cache: KeyValueCache | None = None,
    ) -> Tensor:
        """``[rows, length]`` each, to logits or hidden states. A mask of 4 dimensions is used as given."""
        positions = torch.arange(input_ids.shape[1], device=input_ids.device) if position_ids is None else position_ids
        if sequence_slice is not None:
            whole = (sequence_slice.whole.get(key) for key in ("input_ids", "attention_mask", "position_ids"))
            hidden = self._hidden(input_ids, positions, partial(sequence_slice.attend, self._attention(*whole)))
        elif key_value_cache is not None:
            hidden = self._hidden(input_ids, positions, partial(_cached_attention, key_value_cache, attention_mask))
        elif self._can_move_padding(attention_mask, position_ids):  # once, rather than in each layer
            order = padding_last(attention_mask)
            hidden = moved_back(self._hidden(input_ids.gather(1, order), order, self._attention(input_ids)), order)
        else:
            hidden = self._hidden(input_ids, positions, self._attention(input_ids, attention_mask, position_ids))
        return self.head(hidden) if with_head else hidden

    def tensor_parallel_plan(self, ranks: int) -> dict[str, ParallelStyle]:
        """Each rank takes some of the heads, of the MLP's features and of the vocabulary (Shoeybi et al. 2019)."""
        if self.heads % ranks:
            raise ValueError(f"tensor_parallel_size={ranks} must divide the transformer's {self.heads} heads.")
        plan: dict[str, ParallelStyle] = {n: ColwiseParallel(output_layouts=Replicate()) for n in ("embedding", "head")}
        plan |= {f"blocks.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "mlp.1")}
        return plan | {f"blocks.*.{name}": RowwiseParallel() for name in ("from_heads", "mlp.3")}

    def _can_move_padding(self, mask: Tensor | Visibility | None, position_ids: Tensor | None) -> TypeGuard[Tensor]:
        """No token sees padding that is moved to the end, and attention without a mask has a faster kernel."""
        return self.is_causal and position_ids is None and isinstance(mask, Tensor) and mask.ndim == 2

    def _attention(
        self, input_ids: Any, attention_mask: Tensor | Visibility | None = None, position_ids: Tensor | None = None
    ) -> Attention:
        if isinstance(attention_mask, Visibility):
            return AttentionWithin(attention_mask)
        if not self._can_move_padding(attention_mask, position_ids):
            return self._attention_in_place(input_ids, attention_mask, position_ids)
        order = padding_last(attention_mask)[:, None, :, None]

        def with_padding_last(*parts: Tensor) -> Tensor:
            query, key, value = (part.take_along_dim(order, 2) for part in parts)
            return F.scaled_dot_product_attention(query, key, value, is_causal=True).take_along_dim(order.argsort(2), 2)

        return with_padding_last

    def _attention_in_place(self, input_ids: Tensor, mask: Tensor | None, position_ids: Tensor | None) -> Attention:
        has_documents = position_ids is not None if mask is None else mask.ndim == 2
        if has_documents and is_worth_taking_apart(input_ids):
            return AttentionWithin(Visibility.of(input_ids, mask, position_ids, is_causal=self.is_causal))
        visible = attention_mask_of(input_ids, mask, position_ids, is_causal=self.is_causal)
        return partial(F.scaled_dot_product_attention, attn_mask=visible, is_causal=self.is_causal and visible is None)

    def _hidden(self, input_ids: Tensor, position_ids: Tensor, attention: Attention) -> Tensor:
        exponents = torch.arange(0, self.head_width, 2, device=input_ids.device).float() / self.head_width
        angles = position_ids.reshape(-1, 1, input_ids.shape[1], 1) * _ROTARY_BASE**-exponents
        rotation = angles.cos(), angles.sin()
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden, rotation, attention)
        return self.norm(hidden)


class _Block(nn.Module):
    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.from_heads = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], attention: Attention) -> Tensor:
        normed, layers = self.norm(hidden), (self.query, self.key, self.value)
        query, key, value = (layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for layer in layers)
        attended = attention(_rotate(query, *rotation), _rotate(key, *rotation), value)
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def _cached_attention(cache: KeyValueCache, visible: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, *cache.extend(key, value), attn_mask=visible)


def _rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = vectors.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(vectors.dtype)
