"""A head that says which positions to reveal."""

from torch import Tensor, nn


class PlannerHead(nn.Module):
    """From ``[rows, length, width]`` hidden states to ``[rows, length]`` logits, by a two-layer perceptron.

    The hidden states have attended to the whole row, so each position is judged on its own.

    Args:
        width: The size of the hidden states.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, 1)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layers(hidden)[..., 0]
