"""The Triton kernel that turns a chunk's logits into losses and their gradient, in place.

One program takes one row. It reads the row once for its statistics, with an online softmax (Milakov and Gimelshein
2018), and once more to write the gradient over it. All arithmetic is in float32. The formulas are those of ``Softmax``
and ``Divergence``, and ``kernel_op`` describes the arguments. Triton compiles away what belongs to one that is None.

Only this module imports Triton.
"""

import triton
import triton.language as tl


@triton.jit
def _exp(x: tl.tensor, factor: tl.tensor = 1.0) -> tl.tensor:
    """exp(factor · x) in two instructions. ``tl.exp`` spends three more on results below 1e-38."""
    return tl.exp2(x * (factor * 1.4426950408889634))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 it is a series, since 1 - exp(-2x) loses its digits there. The interpreter has no tanh of its own."""
    square, decay = x * x, _exp(tl.abs(x), -2.0)
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    far = (1 - decay) / (1 + decay)
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, -far, far))


@triton.jit
def _read(pointers: tl.tensor, exists: tl.tensor, is_real: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Capped logits, and -inf in the columns that are left out. A load is only wide if its mask is aligned."""
    logits = tl.load(pointers, mask=exists, other=0.0).to(tl.float32)
    if softcap is not None:
        logits = softcap * _tanh(logits * (1 / softcap))
    return tl.where(is_real, logits, float("-inf"))


@triton.jit
def _base(highest: tl.tensor) -> tl.tensor:
    """What is subtracted before exp. It is 0 while every logit so far is -inf, which would otherwise give NaN."""
    return tl.where(highest == float("-inf"), 0.0, highest)


@triton.jit
def _times(probability: tl.tensor, value: tl.tensor) -> tl.tensor:
    """An id of probability 0 adds nothing, even where its value is not finite."""
    return tl.where(probability > 0, probability * value, 0.0)


# Triton would compile again for each value that is 1 or a multiple of 16, and for each alignment of a chunk's slice.
@triton.jit(
    do_not_specialize=["start", "real", "without", "size"],
    do_not_specialize_on_alignment=["ids", "weights", "given", "results"],
)
def score_rows(
    logits: tl.tensor,
    teacher: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    given: tl.tensor,
    results: tl.tensor,
    stride: tl.int32,
    start: tl.int32,
    real: tl.int32,
    without: tl.int32,
    size: tl.int32,
    softcap: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.float32,
    cross_entropy_weight: tl.float32,
    teacher_softcap: tl.tensor,
    temperature: tl.float32,
    kl_weight: tl.float32,
    REVERSE: tl.constexpr,
    ONLY_STATISTICS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # a chunk may hold more than 2³¹ logits
    logits += row * stride
    if teacher is not None:
        teacher += row * stride
    per_temperature = 1 / temperature
    if ids is not None:
        column = tl.load(ids + row) - start
        is_here = (column >= 0) & (column < real)
        target = tl.where(is_here, column, -1).to(tl.int32)

    # The sums of exponentials, and the gaps between the two models' logits, are relative to the highest logits.
    if given is not None:
        given += row * 8
        highest, teacher_highest = tl.load(given), tl.load(given + 1)
        normalizer, student_sum, teacher_sum = tl.load(given + 2), tl.load(given + 3), tl.load(given + 4)
        gap_sum, at_target, logit_sum = tl.load(given + 5), tl.load(given + 6), tl.load(given + 7)
    else:
        zero = tl.full((), 0.0, tl.float32)
        highest, teacher_highest = zero - float("inf"), zero - float("inf")
        normalizer, student_sum, teacher_sum, gap_sum, at_target, logit_sum = zero, zero, zero, zero, zero, zero
        if ids is not None:
            at_target = tl.where(is_here, _read(logits + target, is_here, target != without, softcap), 0.0)
        for first in range(0, real, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            is_real = (columns < real) & (columns != without)
            x = _read(logits + columns, columns < stride, is_real, softcap)
            before = highest
            highest = tl.maximum(highest, tl.max(x, 0))
            if smoothing is not None:
                logit_sum += tl.sum(tl.where(is_real, x, 0.0), 0)
            x -= _base(highest)
            if ids is not None:
                normalizer = normalizer * _exp(before - _base(highest)) + tl.sum(_exp(x), 0)
            if teacher is not None:
                y = _read(teacher + columns, columns < stride, is_real, teacher_softcap)
                teacher_before = teacher_highest
                teacher_highest = tl.maximum(teacher_highest, tl.max(y, 0))
                y -= _base(teacher_highest)
                q, p = _exp(x, per_temperature), _exp(y, per_temperature)
                student_decay = _exp(before - _base(highest), per_temperature)
                teacher_decay = _exp(teacher_before - _base(teacher_highest), per_temperature)
                shift = (_base(before) - _base(highest)) - (_base(teacher_before) - _base(teacher_highest))
                shift *= per_temperature
                if REVERSE:
                    gap_sum = _times(student_decay, gap_sum + student_sum * shift)
                    gap_sum += tl.sum(_times(q, x - y), 0) * per_temperature
                else:
                    gap_sum = _times(teacher_decay, gap_sum - teacher_sum * shift)
                    gap_sum += tl.sum(_times(p, y - x), 0) * per_temperature
                student_sum = student_sum * student_decay + tl.sum(q, 0)
                teacher_sum = teacher_sum * teacher_decay + tl.sum(p, 0)

    if ONLY_STATISTICS:
        results += row * 8
        tl.store(results, highest)
        tl.store(results + 1, teacher_highest)
        tl.store(results + 2, normalizer)
        tl.store(results + 3, student_sum)
        tl.store(results + 4, teacher_sum)
        tl.store(results + 5, gap_sum)
        tl.store(results + 6, at_target)
        tl.store(results + 7, logit_sum)
    else:
        kl, loss, nll = 0.0, 0.0, 0.0
        if ids is not None:
            logsumexp = highest + tl.log(normalizer)
            nll = tl.log(normalizer) + (highest - at_target)
            loss = nll
            if smoothing is not None:
                loss = (1 - smoothing) * nll + smoothing * (tl.log(normalizer) + (highest - logit_sum / size))
            loss += tl.where(z_loss > 0, z_loss * logsumexp * logsumexp, 0.0)
        if teacher is not None:
            # Rounded exactly, so that a student that equals its teacher has no loss and no gradient.
            ratio = tl.div_rn(student_sum, teacher_sum)
            mean_gap = gap_sum / (student_sum if REVERSE else teacher_sum)
            kl = mean_gap - tl.log(ratio) if REVERSE else mean_gap + tl.log(ratio)
        tl.store(results + row * 3, kl)
        tl.store(results + row * 3 + 1, loss)
        tl.store(results + row * 3 + 2, nll)

        if weights is not None:
            weight = tl.load(weights + row)
            if ids is not None:
                of_target = weight * cross_entropy_weight
                of_softmax = of_target * (1 + 2 * z_loss * logsumexp) / normalizer
                if smoothing is not None:
                    of_all = of_target * smoothing / size
                    of_target *= 1 - smoothing
            if teacher is not None:
                of_kl = weight * kl_weight * per_temperature / student_sum
            tl.debug_barrier()  # every thread has read the target's logit before one of them overwrites it
            blocks = tl.cdiv(stride, BLOCK)
            for block in range(blocks):
                columns = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)  # the row's end may still be in the cache
                is_real = (columns < real) & (columns != without)
                capped = _read(logits + columns, columns < stride, is_real, softcap)
                x = capped - highest
                gradient = tl.zeros((BLOCK,), tl.float32)
                if ids is not None:
                    gradient = of_softmax * _exp(x) - tl.where(columns == target, of_target, 0.0)
                    if smoothing is not None:
                        gradient -= of_all
                if teacher is not None:
                    y = _read(teacher + columns, columns < stride, is_real, teacher_softcap) - teacher_highest
                    q = _exp(x, per_temperature)
                    if REVERSE:
                        gradient += of_kl * (_times(q, x - y) * per_temperature - q * mean_gap)
                    else:
                        gradient += of_kl * (q - _exp(y, per_temperature) * ratio)
                if softcap is not None:
                    gradient *= ((softcap - capped) * (1 / softcap)) * ((softcap + capped) * (1 / softcap))
                gradient = tl.where(is_real, gradient, 0.0).to(logits.dtype.element_ty)
                tl.store(logits + columns, gradient, mask=columns < stride)
