"""The output layer's kernel as an operator of torch, which meta tensors can call without Triton."""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from lit_loss.functional.vocabulary import Shard

# A row of logits is stored in a multiple of this many columns, so that the kernel and the products get wide loads.
ALIGNMENT = 64
# A program reads this many columns at a time. At 16 for each thread, registers leave room for several programs on each
# multiprocessor, so that one computes while another waits for memory.
BLOCK, WARPS = 4096, 8


class KernelOptions(NamedTuple):
    """What the kernel needs to know of a ``Softmax`` or a ``Divergence``."""

    start: int  # the id of this rank's first column
    real: int  # how many of its columns come before the padding
    without: int  # the one among them that is left out, or -1
    size: int  # the number of ids in the softmax, on all ranks together
    softcap: float | None
    smoothing: float | None
    z_loss: float
    cross_entropy_weight: float = 1.0
    teacher_softcap: float | None = None
    temperature: float = 1.0
    kl_weight: float = 0.0
    reverse: bool = False


def run_kernel_(
    logits: Tensor,
    teacher: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    options: KernelOptions,
    shard: Shard | None,
) -> Tensor:
    """``[n, 3]``: each row's KL, its cross-entropy and its negative log-likelihood, in float32.

    Args:
        logits: Contiguous ``[n, stride]``. Given ``[n]`` weights, they end as the gradient of the weighted sum of
            ``kl_weight · KL + cross_entropy_weight · cross-entropy``.
        teacher: The teacher's logits in the same shape, or None for no KL.
        ids: ``[n]`` targets, or None for no cross-entropy.
    """
    ids = None if ids is None else ids.long().contiguous()
    weights = None if weights is None else weights.float().contiguous()
    statistics = None
    if shard is not None:
        statistics = _over_shards(_score_rows_(logits, teacher, ids, None, None, True, *options), options, shard)
    return _score_rows_(logits, teacher, ids, weights, statistics, False, *options)


def _over_shards(statistics: Tensor, options: KernelOptions, shard: Shard) -> Tensor:
    """Join the shards' ``[n, 8]`` statistics, as the kernel joins those of a row's blocks."""
    own = statistics[:, :2]
    normalizer, student_sum, teacher_sum, gap_sum, at_target, logit_sum = statistics[:, 2:].unbind(1)
    highest = shard._all_max_(own.clone(memory_format=torch.contiguous_format))
    # Without a teacher, its highest logit is -inf. Subtracting that gives NaN, which TORCH_NCCL_NAN_CHECK stops at.
    base = highest.masked_fill(highest == -math.inf, 0)
    student_decay, teacher_decay = ((own - base) / options.temperature).exp().unbind(1)
    student_shift, teacher_shift = ((own.masked_fill(own == -math.inf, 0) - base) / options.temperature).unbind(1)
    if options.reverse:
        decay, gap_sum = student_decay, gap_sum + student_sum * (student_shift - teacher_shift)
    else:
        decay, gap_sum = teacher_decay, gap_sum + teacher_sum * (teacher_shift - student_shift)
    sums = [normalizer * (own - base)[:, 0].exp(), student_sum * student_decay, teacher_sum * teacher_decay]
    sums += [torch.where(decay > 0, decay * gap_sum, 0), at_target, logit_sum]
    return torch.cat([highest, shard._all_sum_(torch.stack(sums, 1))], 1)


@torch.library.custom_op("lit_loss::score_rows_", mutates_args=["logits"])
def _score_rows_(
    logits: Tensor,
    teacher: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    statistics: Tensor | None,
    only_statistics: bool,
    start: int,
    real: int,
    without: int,
    size: int,
    softcap: float | None,
    smoothing: float | None,
    z_loss: float,
    cross_entropy_weight: float,
    teacher_softcap: float | None,
    temperature: float,
    kl_weight: float,
    reverse: bool,
) -> Tensor:
    """One launch. It reads the logits once unless it has their statistics, and reads and writes them given weights."""
    from lit_loss.functional.triton_kernel import score_rows

    results = _results(logits, teacher, ids, weights, statistics, only_statistics)
    with torch.cuda.device(logits.device) if logits.is_cuda else nullcontext():  # Triton launches on the current device
        score_rows[(len(logits),)](
            *(logits, teacher, ids, weights, statistics, results, logits.shape[1], start, real, without, size),
            *(softcap, smoothing, z_loss, cross_entropy_weight, teacher_softcap, temperature, kl_weight),
            REVERSE=reverse,
            ONLY_STATISTICS=only_statistics,
            BLOCK=BLOCK,
            num_warps=WARPS,
            enable_fp_fusion=True,  # Triton 3.9 warns that this will stop being the default
        )
    return results


def _results(
    logits: Tensor,
    teacher: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    statistics: Tensor | None,
    only_statistics: bool,
    *options: object,
) -> Tensor:
    return logits.new_empty(len(logits), 8 if only_statistics else 3, dtype=torch.float32)


_score_rows_.register_fake(_results)
