"""Cross-entropy that works in the logits' own memory, and leaves its gradient there."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_loss.functional.kernel_op import KernelOptions, run_kernel_
from lit_loss.functional.vocabulary import Shard, real_size


@dataclass(frozen=True)
class Softmax:
    """How logits become losses. The columns from ``vocab_size`` on, and the column ``without``, are left out.

    With x the V other logits after capping, t the target, s the smoothing and z the z-loss::

        loss     = lse(x) - (1 - s) · x[t] - s · mean(x) + z · lse(x)²
        ∂loss/∂x = (1 + 2 z · lse(x)) · softmax(x) - (1 - s) · onehot(t) - s / V
    """

    vocab_size: int | None = None
    without: int | None = None
    softcap: float | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    shard: Shard | None = None

    def __post_init__(self) -> None:
        if self.vocab_size is not None and self.vocab_size < 1:
            raise ValueError(f"vocab_size must be at least 1, but is {self.vocab_size}.")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"softcap must be positive and finite, or None, but is {self.softcap}.")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must lie between 0 and 1, but is {self.label_smoothing}.")
        if not self.z_loss >= 0:
            raise ValueError(f"z_loss must not be negative, but is {self.z_loss}.")

    def size(self, width: int) -> int:
        """The number of token ids, where this rank has ``width`` columns."""
        return real_size(width, self.vocab_size, self.shard)

    def columns(self, width: int) -> int:
        """The columns of all ranks together. Chunks are sized by these, so that all shards choose alike."""
        return width if self.shard is None else self.shard.columns

    def score_(self, logits: Tensor, targets: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """``[n]`` losses and negative log-likelihoods of ``[n, width]`` logits, which are overwritten.

        Given ``[n]`` weights, the logits end as the gradient of Σ weights · losses. No target makes a kernel fail, but
        the results for one outside the vocabulary mean nothing.
        """
        width, smoothing, shard = logits.shape[1], self.label_smoothing, self.shard
        size, start = self.size(width), 0 if shard is None else shard.start
        has_gap = self.without is not None and self.without < size
        slopes = cap_(logits, self.softcap, with_slopes=weights is not None)
        self.leave_out_(logits, -math.inf)
        highest = logits.amax(1)
        if shard is not None:
            shard._all_max_(highest)  # before subtracting it: a shard of nothing but padding has -inf
        logits.sub_(highest[:, None])
        columns = (targets - start).clamp(0, width - 1)
        is_here = columns == targets - start
        at_target = logits.gather(1, columns[:, None])[:, 0].masked_fill(~is_here, 0)
        mean = torch.zeros_like(at_target)
        if smoothing:
            self.leave_out_(logits, 0)
            mean = logits.sum(1) / (size - has_gap)
            self.leave_out_(logits, -math.inf)
        sums = torch.stack([logits.exp_().sum(1), at_target, mean])
        normalizer, at_target, mean = sums if shard is None else shard._all_sum_(sums)

        log_normalizer = normalizer.log()
        logsumexp, nll = highest + log_normalizer, log_normalizer - at_target
        losses = (1 - smoothing) * nll + smoothing * (log_normalizer - mean) if smoothing else nll
        losses = losses + self.z_loss * logsumexp.square() if self.z_loss else losses
        if weights is not None:
            logits.mul_((weights * (1 + 2 * self.z_loss * logsumexp) / normalizer)[:, None])
            logits.scatter_add_(1, columns[:, None], ((smoothing - 1) * weights * is_here)[:, None])
            if smoothing:
                logits.sub_((smoothing / (size - has_gap) * weights)[:, None])
            if slopes is not None:
                logits.mul_(slopes)
            self.leave_out_(logits, 0)
        return losses, nll

    def score_by_kernel_(
        self, logits: Tensor, width: int, targets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """As :meth:`score_`, for logits of any precision that fill the first ``width`` columns of their memory."""
        parts = run_kernel_(logits, None, targets, weights, self._kernel_options(width), self.shard)
        return parts[:, 1], parts[:, 2]

    def _kernel_options(self, width: int) -> KernelOptions:
        size, start = self.size(width), 0 if self.shard is None else self.shard.start
        real = min(max(size - start, 0), width)
        gap = self.without if self.without is not None and self.without < size else None
        without = gap - start if gap is not None and 0 <= gap - start < real else -1
        smoothing = self.label_smoothing or None
        return KernelOptions(start, real, without, size - (gap is not None), self.softcap, smoothing, self.z_loss)

    def kernel_variant(self) -> Hashable:
        """The choices for which Triton compiles a kernel of their own."""
        return self.softcap is None, not self.label_smoothing

    def for_trial(self, ids: Tensor, teacher_logits: Tensor) -> tuple["Softmax", Tensor]:
        """The same variant with moderate numbers, and its targets, for comparing the kernel with plain PyTorch."""
        return replace(
            self, softcap=self.softcap and 6.0, label_smoothing=self.label_smoothing and 0.5, z_loss=0.01
        ), ids

    def leave_out_(self, logits: Tensor, value: float) -> Tensor:
        """Fill the columns of ``[n, width]`` logits that are no part of the softmax."""
        start = 0 if self.shard is None else self.shard.start
        logits[:, max(self.size(logits.shape[1]) - start, 0) :].fill_(value)
        if self.without is not None and self.without >= start:
            logits[:, self.without - start : self.without - start + 1].fill_(value)
        return logits

    def score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """As :meth:`score_`, on a copy, and with losses that are differentiable."""
        return _OfLogits.apply(self, logits, targets, torch.is_grad_enabled() and logits.requires_grad)


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    """``softcap · tanh(logits / softcap)``, or the logits as they are without a cap."""
    return logits if softcap is None else softcap * (logits / softcap).tanh()


def cap_(logits: Tensor, softcap: float | None, *, with_slopes: bool) -> Tensor | None:
    """Cap the logits in place. The result is the cap's derivative, if there is a cap and that is asked for."""
    if softcap is None:
        return None
    logits.div_(softcap).tanh_()
    slopes = logits.square().neg_().add_(1) if with_slopes else None
    logits.mul_(softcap)
    return slopes


class _OfLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, softmax: Softmax, logits: Tensor, targets: Tensor, is_trained: bool) -> tuple[Tensor, Tensor]:
        copy = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        losses, nll = softmax.score_(copy, targets, copy.new_ones(len(copy)) if is_trained else None)
        ctx.save_for_backward(copy)
        ctx.mark_non_differentiable(nll)
        return losses.clone(), nll

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.saved_tensors[0] * of_losses[:, None], None, None
