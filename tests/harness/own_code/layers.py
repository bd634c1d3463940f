"""A second file of code, which an export must take along."""

import torch
import torch.nn.functional as F
from torch import nn


def waves(positions, width):
    angles = positions[..., None] * 0.5 ** torch.arange(width // 2, device=positions.device).repeat(2)
    return angles.sin(), angles.cos()


class Table(nn.Module):
    """Like LLaDA's rotary embedding, it knows only the columns."""

    def __init__(self, config):
        super().__init__()
        self.config = config

    def get_rotary_embedding(self, length, device):
        return waves(torch.arange(length, device=device)[None, None], self.config.hidden_size // 2)


class Layer(nn.Module):
    """``config.trait`` gives it a way of its own to attend or to mix tokens."""

    def __init__(self, config, *, has_table):
        super().__init__()
        width, self.trait = config.hidden_size, getattr(config, "trait", None)
        self.q_proj, self.v_proj, self.out = (nn.Linear(width, width) for _ in range(3))
        self.k_proj = nn.Linear(width, width, bias=False)
        self.table = Table(config) if has_table else None

    def forward(self, hidden, mask=None, positions=None):
        query, key, value = (
            layer(hidden).unflatten(2, (2, -1)).transpose(1, 2) for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.table is None:
            sines, cosines = waves(positions[:, None], query.shape[-1])
        else:
            sines, cosines = self.table.get_rotary_embedding(hidden.shape[1], hidden.device)
        signs = torch.tensor([-1, 1], device=hidden.device).repeat_interleave(query.shape[-1] // 2)
        query, key = (
            (part * cosines + signs * part.roll(part.shape[-1] // 2, -1) * sines).to(value.dtype)
            for part in (query, key)
        )
        options = {"causal": {"is_causal": True}, "grouped": {"enable_gqa": True, "scale": 0.2}}.get(self.trait, {})
        if self.trait == "grouped":
            key, value = key.mean(1, keepdim=True), value.mean(1, keepdim=True)
        if self.trait in ("idle_mask", "own_mask"):
            mask = hidden.new_ones(hidden.shape[1], hidden.shape[1]).triu(3) * (-1e4 if self.trait == "own_mask" else 0)
        if self.trait == "own_kernel":
            attended = (query @ key.mT).softmax(-1) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, **options)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2)).tanh()
        return (hidden + hidden.roll(1, 1) if self.trait == "convolution" else hidden), None
