"""A small pre-norm transformer with rotary positions. It has no dropout, so it is exact for any split."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.functional.documents import moved_back, number_documents, padding_last, visible_tokens

_COLUMN_MULTIPLE = 64  # matrix products are faster on such sizes; the loss leaves the extra columns out
_ROTARY_BASE = 10_000


class Transformer(nn.Module):
    """``extra_ids`` more ids can be read than are predicted."""

    def __init__(
        self, *, vocab_size: int, width: int, layers: int, heads: int, is_causal: bool = True, extra_ids: int = 0
    ) -> None:
        super().__init__()
        if heads < 1 or width < 1 or width % (2 * heads):
            raise ValueError(f"width must be a positive multiple of 2 * heads, but width={width} and heads={heads}.")
        self.head_width, self.is_causal = width // heads, is_causal
        self.embedding = nn.Embedding(vocab_size + extra_ids, width)
        self.blocks = nn.ModuleList(_Block(width, heads, is_causal) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size + -vocab_size % _COLUMN_MULTIPLE, bias=False)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        """``[rows, length]`` each, to ``[rows, length, columns]`` logits. A mask of 4 dimensions is used as given."""
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        if self.is_causal and position_ids is None and attention_mask is not None and attention_mask.ndim == 2:
            # No token sees padding that is moved to the end, and attention without a mask has a faster kernel.
            order = padding_last(attention_mask)
            hidden = self._hidden(input_ids.gather(1, order), order, None)
            return self.head(moved_back(hidden, order))
        visible = attention_mask_of(input_ids, attention_mask, position_ids, is_causal=self.is_causal)
        return self.head(self._hidden(input_ids, columns if position_ids is None else position_ids, visible))

    def _hidden(self, input_ids: Tensor, position_ids: Tensor, visible: Tensor | None) -> Tensor:
        exponents = torch.arange(0, self.head_width, 2, device=input_ids.device).float() / self.head_width
        angles = position_ids.reshape(-1, 1, input_ids.shape[1], 1) * _ROTARY_BASE**-exponents
        rotation = angles.cos(), angles.sin()
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden, rotation, visible)
        return self.norm(hidden)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, is_causal: bool) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.from_heads = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], visible: Tensor | None) -> Tensor:
        query, key, value = self.to_qkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = _rotate(query, *rotation), _rotate(key, *rotation)
        is_causal = self.is_causal and visible is None
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=visible, is_causal=is_causal)
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def _rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = vectors.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(vectors.dtype)


def attention_mask_of(
    input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, *, is_causal: bool
) -> Tensor | None:
    """``[rows, 1, length, length]``: the kept tokens of each token's document. None if there is nothing to hide."""
    if attention_mask is not None and attention_mask.ndim == 4:
        return attention_mask
    if attention_mask is None and position_ids is None:
        return None
    kept = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0
    documents = None if position_ids is None else number_documents(position_ids.expand_as(input_ids), kept)
    columns = torch.arange(input_ids.shape[1], device=input_ids.device)
    return visible_tokens(kept, documents, columns < columns[:, None] if is_causal else None)
