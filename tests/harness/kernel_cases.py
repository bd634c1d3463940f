"""Cases that hold the output layer's kernel to the plain path, on a GPU or in Triton's interpreter.

The reference is the same call in float64, which never takes the kernel. As a program, this runs all cases on the CPU
on two ranks, and writes what failed to a file for each. Triton reads ``TRITON_INTERPRET`` when it is imported, so that
takes a fresh process.
"""

import json
import math
import random
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from lit_loss import VocabShard
from lit_loss.functional import kernel_check, kernel_op, linear_cross_entropy, linear_kl_divergence, linear_log_probs
from lit_loss.functional.divergence import Divergence, Teacher
from lit_loss.functional.linear import products_of, score_rows
from lit_loss.functional.softmax import Softmax

WIDE = kernel_op.BLOCK + 70
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.namespace == "lit_loss"
        return op(*args, **(kwargs or {}))


def quarters(generator, *shape):
    """Multiples of 1/4 up to 1. A few products of them are exact in bfloat16, so only the gradient is rounded."""
    return torch.randint(-4, 5, shape, generator=generator) / 4


def assert_near(found, expected, tolerance):
    found, expected = found.detach().double().cpu(), expected.detach().cpu()
    is_finite = expected.isfinite()
    torch.testing.assert_close(found[~is_finite], expected[~is_finite], equal_nan=True)
    assert (found - expected)[is_finite].norm() <= tolerance * expected[is_finite].norm(), (found, expected)


def any_mix(device, seed, *, ranks=1):
    """A cross-entropy for an even seed, and a KL for an odd one. With several ranks, each has a shard."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype, is_autocast = list(TOLERANCES)[seed % 3], seed % 3 > 0 and rng.random() < 0.5
    rows, columns = rng.choice([(3, ranks * WIDE), (5, 64), (9, 23)])
    size = rng.choice([columns, columns - 3, columns // 3])
    optional = {"without": rng.choice([0, size - 1, size]), "softcap": rng.choice([1.5, 300.0])}
    optional |= {"label_smoothing": 0.2, "z_loss": 0.1}
    options = {"vocab_size": size} | {name: value for name, value in optional.items() if rng.random() < 0.5}
    layer = [quarters(generator, *shape) for shape in ((rows, 4), (columns, 4), (columns,))]
    teacher = [quarters(generator, *shape) for shape in ((rows, 3), (rng.choice([size, columns + 80]), 3))]
    ids, weights = torch.randint(1, size - 1, (rows,), generator=generator), torch.randn(rows, generator=generator)
    kl = {"reverse": seed % 4 == 1, "temperature": rng.choice([1.0, 0.5, 2.0]), "kl_weight": 0.7}
    kl |= {"cross_entropy_weight": rng.choice([0.0, 0.4])}
    has_bias, has_ids, is_summed, is_trained, has_products = (rng.random() < p for p in (0.5, 0.6, 0.7, 0.8, 0.7))
    teacher_softcap, chunk_size = rng.choice([None, 2.0]), rng.choice([2, 4, None, None])

    def run(device, dtype, shard):
        leaves = [part.to(device, dtype, copy=True).requires_grad_() for part in layer]
        leaves[1].requires_grad_(is_trained)
        own = slice(None) if shard is None else slice(shard.start, shard.start + shard.width)
        softmax, targets, factors = Softmax(**options, shard=shard), ids.to(device), weights.to(device)
        if seed % 2:
            inputs, weight = (part.to(device, dtype) for part in teacher)
            taught = Teacher((), inputs @ weight.T, size, teacher_softcap)
            taught = Teacher.of_products([(inputs, weight)], size, teacher_softcap) if has_products else taught
            softmax = Divergence(**vars(softmax), teacher=taught, ids=targets if has_ids else None, **kl)
            targets = torch.arange(rows, device=device)
        head = leaves[0], leaves[1][own], leaves[2][own] if has_bias else None
        losses, parts = score_rows(
            *head, targets, softmax, weights=factors if is_summed else None, chunk_size=chunk_size
        )
        total = losses if is_summed else (losses * factors).sum()
        return losses, parts, 0.3 * total, [leaf for leaf in leaves[: 2 + has_bias] if leaf.requires_grad]

    with Launches() as launches, torch.autocast(device.type, dtype, enabled=is_autocast):
        found = run(device, torch.float32 if is_autocast else dtype, VocabShard(columns) if ranks > 1 else None)
    expected = run("cpu", torch.float64, None)
    assert_near(found[0], expected[0], 1e-5)
    assert_near(found[1], expected[1], 1e-5)
    gradients = [torch.autograd.grad(total, leaves) for *_, total, leaves in (found, expected)]
    for index, (ours, plain) in enumerate(zip(*gradients, strict=True)):
        if ranks > 1 and index:  # each rank has the gradient of its own columns
            dist.all_reduce(ours := ours.double())
        assert_near(ours, plain, TOLERANCES[dtype])
        assert not (index and ours[size:].any()), "The padding has a gradient."
    return launches.count


def _against_float64(device, function, tensors, tolerance=1e-5):
    """``function`` gives a total from ``tensors``, of which the first two are trained."""
    results = []
    with Launches() as launches:
        for place, dtype in ((device, torch.float32), ("cpu", torch.float64)):
            own = [part.to(place, dtype, copy=True).requires_grad_(index < 2) for index, part in enumerate(tensors)]
            total = function(*own)
            results.append([total, *torch.autograd.grad(total, own[:2])])
    for found, expected in list(zip(*results, strict=True))[: 3 if results[1][0].isfinite() else 1]:
        assert_near(found, expected, tolerance)
    return launches.count


def _layer(seed, columns=WIDE, rows=2):
    generator = torch.Generator().manual_seed(seed)
    return quarters(generator, rows, 4), quarters(generator, columns, 4)


def extreme_logits(device, kind, student, teacher):
    """The two values are added to a whole block of the models' logits, or to all of them if they are finite."""
    biases = [
        torch.full((WIDE,), float(value)).masked_fill((torch.arange(WIDE) >= WIDE - 40) & (not math.isfinite(value)), 0)
        for value in (student, teacher)
    ]

    def total(hidden, weight, teacher_hidden, teacher_weight, bias, teacher_bias):
        if kind == "cross-entropy":
            return linear_cross_entropy(hidden, weight, torch.tensor([WIDE - 1, WIDE - 9]), bias=bias)
        options = {"bias": bias, "teacher_bias": teacher_bias, "reverse": kind == "reverse"}
        return linear_kl_divergence(hidden, weight, teacher_hidden, teacher_weight, **options)

    return _against_float64(device, total, [*_layer(0), *_layer(1), *biases])


def small_float16_gradients(device):
    """Times any probability, these weights are 0 in float16. The loss scale must reach the kernel."""

    def total(hidden, weight):
        with torch.autocast(device.type, torch.float16):
            weights = torch.full((2,), 1e-8)
            return 2**26 * linear_cross_entropy(hidden, weight, torch.tensor([1, 7]), token_weights=weights)

    return _against_float64(device, total, _layer(0, 16), TOLERANCES[torch.float16])


def too_large_a_loss_scale(device):
    """A GradScaler skips the step only if the overflow shows in the gradient."""
    hidden, weight = (part.to(device).requires_grad_() for part in _layer(0, 16))
    with Launches() as launches, torch.autocast(device.type, torch.float16):
        total = linear_cross_entropy(hidden, weight, torch.tensor([1, 7]))
    assert total.isfinite()
    assert not torch.autograd.grad(2**20 * total, weight)[0].isfinite().all()
    return launches.count


def a_graph_used_twice(device):
    def total(hidden, weight):
        once = linear_cross_entropy(hidden, weight, torch.tensor([1, 7]))
        torch.autograd.grad(5 * once, weight, retain_graph=True)
        return once

    return _against_float64(device, total, _layer(0, 16))


def log_probabilities(device):
    def total(hidden, weight):
        return linear_log_probs(hidden, weight, torch.tensor([1, -100, 7], dtype=torch.int32)).sum().square()

    return _against_float64(device, total, _layer(0, 16, rows=3))


def a_student_that_equals_its_teacher(device):
    hidden, weight = (part.to(device).requires_grad_() for part in _layer(0))
    with Launches() as launches:
        for reverse in (False, True):
            total = linear_kl_divergence(hidden, weight, hidden, weight, reverse=reverse, temperature=0.7)
            assert not any(part.any() for part in (total, *torch.autograd.grad(total, [hidden, weight])))
    return launches.count


def adapters(device):
    def total(inputs, factor, hidden, weight):
        ids = torch.tensor([1, 7], device=hidden.device)
        extra = products_of(inputs, factor, None)
        return score_rows(hidden, weight, None, ids, Softmax(), weights=ids, adapters=extra)[0]

    return _against_float64(device, total, [*_layer(0, 16), *_layer(1, 16)])


def strided_inputs(device):
    def total(hidden, weight, factors):
        targets = torch.tensor([1, 0, 7, 0])[::2]
        return linear_cross_entropy(hidden[::2], weight.T.contiguous().T[::2], targets, token_weights=factors[::2, 0])

    hidden, weight = _layer(0, 32, rows=4)
    return _against_float64(device, total, [hidden, weight, hidden + 2])


def a_first_use_in_inference_mode(device):
    """As in a sanity check under Lightning's mixed precision."""
    hidden, weight = _layer(0, 16)
    loss = partial(linear_cross_entropy, targets=torch.tensor([1, 7]))
    with (
        patch.object(kernel_check, "_verdicts", {}),
        torch.inference_mode(),
        torch.autocast(device.type, torch.bfloat16),
        Launches() as launches,
    ):
        found = loss(hidden.to(device), weight.to(device))
    assert_near(found, loss(hidden.double(), weight.double()), 1e-5)
    return launches.count


def a_kernel_that_is_wrong_after_its_first_row(device):
    """The check at first use must see it."""
    sound = kernel_op._score_rows_

    def faulty(logits, *arguments):
        results = sound(logits, *arguments)
        logits[1:] = logits[0]
        return results

    hidden, weight = (part.to(device, torch.bfloat16) for part in _layer(0, 16))
    with (
        patch.object(kernel_check, "_verdicts", {}),
        patch.object(kernel_op, "_score_rows_", faulty),
        warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught,
    ):
        linear_cross_entropy(hidden, weight, torch.tensor([1, 7]))
    return any("differs from plain" in str(warning.message) for warning in caught)


EXTREMES = [("cross-entropy", value, 0) for value in (-math.inf, math.inf, math.nan, 4096)] + [
    (kind, *values)
    for kind in ("forward", "reverse")
    for values in ((-math.inf, -math.inf), (-math.inf, 0), (0, -math.inf), (math.nan, 0), (0, math.nan), (-512, 4096))
]
MIXES = {f"mix {seed}": partial(any_mix, seed=seed) for seed in range(18)}
SPECIAL = {
    f"{kind}, {student}, {teacher}": partial(extreme_logits, kind=kind, student=student, teacher=teacher)
    for kind, student, teacher in EXTREMES
} | {
    case.__name__: case
    for case in (
        small_float16_gradients,
        too_large_a_loss_scale,
        a_graph_used_twice,
        log_probabilities,
        a_student_that_equals_its_teacher,
        adapters,
        strided_inputs,
        a_first_use_in_inference_mode,
        a_kernel_that_is_wrong_after_its_first_row,
    )
}


def _a_fault_on_one_rank(device, fault):
    """Rank 1's kernel is faulty, for a variant that nothing else uses. Both ranks must fall back, and be right."""
    from lit_loss.functional import triton_kernel

    def broken(x):
        if fault == "error":
            raise RuntimeError("no compiler")
        return x

    columns, sound = {"error": 12, "wrong result": 14}[fault], triton_kernel._tanh
    hidden, weight = _layer(0, columns)
    arguments = {"targets": torch.tensor([1, 7]), "softcap": 2.0}
    own = partial(linear_cross_entropy, hidden, weight.chunk(2)[dist.get_rank()], shard=VocabShard(columns))
    triton_kernel._tanh = broken if dist.get_rank() else sound
    try:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            first = own(**arguments)
            with Launches() as launches:
                second = own(**arguments)
    finally:
        triton_kernel._tanh = sound
    (warning,) = (str(warning.message) for warning in caught)
    cause = {"error": "no compiler", "wrong result": "differs from plain"}[fault] if dist.get_rank() else "another rank"
    assert cause in warning, warning
    assert not launches.count
    for total in (first, second):
        assert_near(total, linear_cross_entropy(hidden.double(), weight.double(), **arguments), 1e-5)
    return True


def _a_group_after_another(device):
    """Only rank 0 has checked the kernel for these columns, in another group. Both must check it in this one."""
    hidden, weight = _layer(0, 18)
    loss, rank = partial(linear_cross_entropy, targets=torch.tensor([1, 17])), dist.get_rank()
    alone = [dist.new_group([member]) for member in range(2)][rank]
    with Launches() as launches:
        if rank == 0:
            loss(hidden, weight, shard=VocabShard(18, alone))
        found = loss(hidden, weight.chunk(2)[rank], shard=VocabShard(18))
    assert_near(found, loss(hidden.double(), weight.double()), 1e-5)
    return launches.count


SHARDED = {f"shards {seed}": partial(any_mix, seed=seed, ranks=2) for seed in range(100, 106)} | {
    f"{fault} on one rank": partial(_a_fault_on_one_rank, fault=fault) for fault in ("error", "wrong result")
}
SHARDED["a group after another"] = _a_group_after_another


def main(rank, files):
    warnings.simplefilter("error", UserWarning)
    warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, about the lanes that the kernel discards
    dist.init_process_group("gloo", rank=rank, world_size=2)
    failures = {}
    for name, case in [*SHARDED.items(), *list(MIXES.items())[rank::2], *list(SPECIAL.items())[rank::2]]:
        try:
            failures[name] = "" if case(torch.device("cpu")) else "The kernel was not used."
        except Exception:
            failures[name] = traceback.format_exc()
    Path(files[rank]).write_text(json.dumps(failures))


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, [sys.argv[1:]], nprocs=2, start_method="fork")  # to import only once
