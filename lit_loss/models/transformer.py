"""A small pre-norm causal transformer with rotary positions. It has no dropout, so it is exact for any split."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.functional.targets import number_documents

_COLUMN_MULTIPLE = 64  # matrix products are faster on such sizes; the loss leaves the extra columns out
_ROTARY_BASE = 10_000


class Transformer(nn.Module):
    def __init__(self, *, vocab_size: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width < 1 or width % (2 * heads):
            raise ValueError(f"width must be a positive multiple of 2 * heads, but width={width} and heads={heads}.")
        self.head_width = width // heads
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size + -vocab_size % _COLUMN_MULTIPLE, bias=False)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        """``[rows, length]`` each, to ``[rows, length, columns]`` logits. Padding on the right needs no mask."""
        visible = _visible(input_ids, attention_mask, position_ids)
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        exponents = torch.arange(0, self.head_width, 2, device=input_ids.device).float() / self.head_width
        angles = position_ids.reshape(-1, 1, input_ids.shape[1], 1) * _ROTARY_BASE**-exponents
        rotation = angles.cos(), angles.sin()
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden, rotation, visible)
        return self.head(self.norm(hidden))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.from_heads = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], visible: Tensor | None) -> Tensor:
        query, key, value = self.to_qkv(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(
            _rotate(query, *rotation), _rotate(key, *rotation), value, attn_mask=visible, is_causal=visible is None
        )
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


def _rotate(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = vectors.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(vectors.dtype)


def _visible(input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor | None:
    """``[rows, 1, length, length]``: the kept, earlier tokens of each token's document. None means plainly causal."""
    if attention_mask is None and position_ids is None:
        return None
    kept = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0
    columns = torch.arange(input_ids.shape[1], device=input_ids.device)
    visible = (columns < columns[:, None]) & kept[:, None, :]
    if position_ids is not None:
        documents = number_documents(position_ids.expand_as(input_ids), kept)
        visible = visible & (documents[:, :, None] == documents[:, None, :])
    return (visible | (columns == columns[:, None])).unsqueeze(1)  # padding sees itself, or its softmax would be NaN
