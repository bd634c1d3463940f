"""An output layer's inputs, and its loss on whole logits in plain PyTorch."""

import torch
import torch.nn.functional as F


def random_case(seed, *, shape=(3, 7), columns=16, dtype=torch.float64):
    """Hidden states, a weight, a bias, targets below 10 of which a third are ignored, and signed token weights."""
    generator = torch.Generator().manual_seed(seed)
    hidden, weight, bias, weights = (
        torch.randn(size, generator=generator).to(dtype) for size in ((*shape, 5), (columns, 5), (columns,), shape)
    )
    targets = torch.randint(-5, 10, shape, generator=generator)
    return (
        *(part.requires_grad_() for part in (hidden, weight, bias)),
        targets.masked_fill(targets < 0, -100),
        weights,
    )


def reference_total(
    hidden, weight, targets, *, bias=None, token_weights=1, vocab_size=None, softcap=None, label_smoothing=0.0, z_loss=0
):
    logits = F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())[..., :vocab_size]
    logits = (logits if softcap is None else softcap * (logits / softcap).tanh()).flatten(0, -2)
    losses = F.cross_entropy(logits, targets.flatten(), reduction="none", label_smoothing=label_smoothing)
    losses = (losses + z_loss * logits.logsumexp(-1) ** 2).view_as(targets)
    return (losses * (targets != -100) * token_weights).sum()


def per_token_kernel(hidden, weight, targets, bias=None, softcap=None):
    """A user's own kernel: torch's, where that will do."""
    if softcap is None:
        return F.linear_cross_entropy(hidden, weight, targets, linear_bias=bias, reduction="none")
    return F.cross_entropy(softcap * (F.linear(hidden, weight, bias) / softcap).tanh(), targets, reduction="none")
