"""With ``top_k``, the tokens that each draw was made among.

They are recorded, and replay normalizes over the same ones. Choosing them anew would give a token the probability 0
as soon as an update, a rounding difference or the reference ranked it just below them.
"""

import torch
from torch import Tensor

from lit_loss.functional.diffusion.progress import Pass
from lit_loss.functional.floats import at_least_float32


def likeliest_columns(logits: Tensor, k: int) -> Tensor:
    """``[n, k]``, from ``[n, columns]`` logits. Ties go to the lower column, as they do when a token is drawn."""
    return logits.sort(descending=True, stable=True).indices[:, :k]


def column_of(tokens: Tensor, mask_token_id: int) -> Tensor:
    """In logits that have no column for the mask."""
    return tokens - (tokens > mask_token_id).long()


def candidates_in(done: Pass, k: int, mask_token_id: int) -> Tensor:
    """``[n, k]`` columns on the host, for the n positions that a pass has revealed."""
    logits = done.proposal.logits
    chosen = done.revealed[done.eligible].nonzero()[:, 0].to(logits.device)
    candidates = likeliest_columns(logits[chosen], k).cpu()
    if not (candidates == column_of(done.ids[done.revealed], mask_token_id)[:, None]).any(1).all():
        raise ValueError(
            f"The sampler wrote a token that is not among the {k} likeliest, so it has no probability under "
            "rollout_top_k. Take the tokens from the step's `tokens`, or leave rollout_top_k out."
        )
    return candidates


def log_probs_among(logits: Tensor, candidates: Tensor, drawn: Tensor, temperature: float) -> Tensor:
    """``[n]``: that of each drawn column when only its candidates can be drawn. It is -inf if it is none of them."""
    logits = at_least_float32(logits)
    log_probs = (logits.gather(1, candidates) / temperature).log_softmax(1)
    return log_probs.masked_fill(candidates != drawn[:, None], -torch.inf).amax(1)
