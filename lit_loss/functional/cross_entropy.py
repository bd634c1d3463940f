"""Cross-entropy per token, over the real columns of a padded vocabulary."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.softmax import Softmax
from lit_loss.functional.vocabulary import Shard, real_size

IGNORE_INDEX = -100


def token_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    vocab_size: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    shard: Shard | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss and its negative log-likelihood, in float32 or wider.

    With ``lse`` the logsumexp of the first ``vocab_size`` logits and ``s`` the smoothing::

        nll  = lse - logits[target]
        loss = (1 - s) · nll + s · (lse - mean of those logits) + z_loss · lse²

    Smoothing follows Szegedy et al. 2016, and z-loss follows Chowdhery et al. 2022 (PaLM).

    Args:
        logits: ``[..., columns]``, with the vocabulary last.
        targets: ``[...]`` token ids. Both results are 0 where the target is -100.
        vocab_size: The number of token ids. Any further columns are padding, and get no probability or gradient. By
            default, all columns are ids.
        label_smoothing: The share of the target's probability that is spread over the vocabulary.
        z_loss: The coefficient of each token's squared log-normalizer, which is the logsumexp of its logits.
        shard: A ``lit_loss.VocabShard``, if the logits are this rank's part of the columns. They are never gathered.

    Returns:
        ``loss`` and ``nll``, each ``[...]``.

    >>> loss, nll = token_cross_entropy(torch.zeros(2, 16), torch.tensor([3, -100]), vocab_size=10)
    >>> nll.exp().round().tolist()
    [10.0, 1.0]
    """
    if logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"The logits have shape {tuple(logits.shape)} but the labels have shape {tuple(targets.shape)}. "
            "There must be one row of logits per label, with the vocabulary last."
        )
    if shard is not None:
        return _of_shard(logits, targets, Softmax(vocab_size, None, None, label_smoothing, z_loss, shard))
    logits = real_columns(logits, vocab_size)
    log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    nll = F.nll_loss(log_probs.reshape(-1, logits.shape[-1]), targets.reshape(-1), reduction="none").view_as(targets)
    if not (label_smoothing or z_loss):
        return nll, nll

    loss = nll
    if label_smoothing:
        loss = (1 - label_smoothing) * nll - label_smoothing * log_probs.mean(-1)
    if z_loss:
        logsumexp = nll + logits.gather(-1, targets.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        loss = loss + z_loss * logsumexp.masked_fill(targets == IGNORE_INDEX, 0).square()
    return loss.masked_fill(targets == IGNORE_INDEX, 0), nll


def real_columns(logits: Tensor, vocab_size: int | None, without: int | None = None) -> Tensor:
    """The first ``vocab_size`` columns, less the column ``without``. The ids after that one move down by one."""
    if real_size(logits.shape[-1], vocab_size) < logits.shape[-1]:
        logits = logits[..., :vocab_size]
    if without is None or without >= logits.shape[-1]:
        return logits
    return torch.cat([logits[..., :without], logits[..., without + 1 :]], dim=-1)


def in_real_columns(targets: Tensor, columns: int, without: int | None = None) -> Tensor:
    """The targets as indices into the ``columns`` that :func:`real_columns` leaves. One outside them is clamped."""
    ids = targets if without is None else targets - (targets > without).long()
    return torch.where(targets == IGNORE_INDEX, targets, ids.clamp(0, columns - 1))


def _of_shard(logits: Tensor, targets: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
    size = softmax.size(logits.shape[-1])
    is_outside = (targets < 0) | (targets >= size)  # no rank has such a column, and none may wait to be told

    def losses_by(softmax: Softmax) -> Tensor:
        losses = softmax.score(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))[0].view_as(targets)
        return losses.masked_fill(is_outside, torch.nan).masked_fill(targets == IGNORE_INDEX, 0)

    nll = losses_by(replace(softmax, label_smoothing=0.0, z_loss=0.0))
    return losses_by(softmax) if softmax.label_smoothing or softmax.z_loss else nll, nll
