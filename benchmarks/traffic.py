"""The bytes that the output layer moves for each logit outside its matrix products, forward and backward.

They are counted on meta tensors, which take the path that CUDA takes, so this needs no GPU and no Triton. Each operator
counts what it reads and what it writes, as if no cache held any of it. The kernel counts each of its passes. A
product with a single row or column, such as a bias's, is only a pass over the logits, and counts as one.
"""

import argparse
from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_loss.functional import chunks, divergence, linear_cross_entropy, linear_kl_divergence, linear_log_probs

SHAPES = [(4096, 4096, 128_256), (8192, 1024, 151_936), (8192, 768, 50_304)]  # positions, hidden size, vocabulary
PRODUCTS = {"mm", "addmm", "addmm_"}
ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view"}
OVERWRITE_THEIR_FIRST = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones"}
READ_WHAT_THEY_RETURN = {"gather", "index", "index_select"}


def size_of(*values):
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.is_meta)


class Traffic(TorchDispatchMode):
    """Bytes outside the products. ``accumulated`` is what products read and write again, to add to an earlier one."""

    outside = accumulated = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        result = op(*args, **kwargs)
        if name in PRODUCTS:
            (left, right), adds = args[name != "mm" :][:2], name != "mm" and bool(kwargs.get("beta", 1))
            if 1 in (*left.shape, *right.shape):
                self.outside += size_of(left, right) + (1 + adds) * size_of(result)
            else:
                self.accumulated += 2 * adds * size_of(result)
        elif op.namespace == "lit_loss":
            logits, teacher, ids, weights, statistics = args[:5]
            reads = (statistics is None) + (weights is not None)  # for the statistics, and for the gradient
            self.outside += reads * size_of(logits, teacher) + (weights is not None) * size_of(logits)
            self.outside += size_of(ids, weights, statistics, result)
        elif name in READ_WHAT_THEY_RETURN:
            self.outside += size_of(args[1:], result, result)
        elif name == "scatter_add_":  # it touches only the places that it adds to
            self.outside += size_of(args[2]) + 3 * size_of(args[3])
        elif not op.is_view and name not in ALLOCATIONS:
            self.outside += size_of(args[name in OVERWRITE_THEIR_FIRST :], result)
        return result


def cross_entropy(hidden, weight, **options):
    return linear_cross_entropy(hidden, weight, torch.zeros(len(hidden), dtype=torch.long), **options)


def with_all_options(hidden, weight):
    options = {"softcap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-4, "vocab_size": len(weight) - 47}
    return cross_entropy(hidden, weight, token_weights=torch.ones(len(hidden)), **options)


def with_a_bias(hidden, weight):
    return cross_entropy(hidden, weight, bias=weight.new_empty(len(weight)).requires_grad_())


def log_probabilities(hidden, weight):
    return linear_log_probs(hidden, weight, torch.zeros(len(hidden), dtype=torch.long)).sum()


def kl(hidden, weight):
    return linear_kl_divergence(hidden, weight, hidden.detach(), weight.detach())


def kl_from_a_half_teacher(hidden, weight):
    teacher = (torch.empty_like(part, dtype=torch.bfloat16) for part in (hidden, weight))
    return linear_kl_divergence(hidden, weight, *teacher)


def under_autocast(loss, dtype=torch.bfloat16):
    """There is no autocast for meta tensors, so this tells the layer what it would be told on CUDA."""

    def cast(hidden, weight):
        half = {"product_dtype": lambda _: dtype}
        with patch.multiple(chunks, **half), patch.multiple(divergence, **half):
            return loss(hidden, weight)

    return cast


# The loss, the dtype of its inputs, and whether it may use the kernel
CASES = {
    "Cross-entropy": (cross_entropy, torch.bfloat16, True),
    "With padding, weights, a cap, smoothing and z-loss": (with_all_options, torch.bfloat16, True),
    "With a bias": (with_a_bias, torch.bfloat16, True),
    "With float32 weights under autocast": (under_autocast(cross_entropy), torch.float32, True),
    "In float16": (cross_entropy, torch.float16, True),
    "With float32 weights under float16 autocast": (under_autocast(cross_entropy, torch.float16), torch.float32, True),
    "In float32": (cross_entropy, torch.float32, True),
    "Log-probabilities": (log_probabilities, torch.bfloat16, True),
    "Log-probabilities, with float32 weights under autocast": (under_autocast(log_probabilities), torch.float32, True),
    "KL divergence": (kl, torch.bfloat16, True),
    "KL divergence, with the student's float32 weights under autocast": (
        under_autocast(kl_from_a_half_teacher),
        torch.float32,
        True,
    ),
    "KL divergence, with both models' float32 weights under autocast": (under_autocast(kl), torch.float32, True),
    "Cross-entropy without the kernel": (cross_entropy, torch.bfloat16, False),
    "KL divergence without the kernel": (kl, torch.bfloat16, False),
}


def bytes_per_logit(case, shape):
    """Those outside the products, and those with which the products accumulate."""
    (loss, dtype, has_kernel), (positions, width, vocabulary) = CASES[case], shape
    tensors = [
        torch.empty(rows, width, dtype=dtype, device="meta").requires_grad_() for rows in (positions, vocabulary)
    ]
    with (
        nullcontext() if has_kernel else patch.object(chunks, "may_use_kernel", lambda *_: False),
        Traffic() as traffic,
    ):
        torch.autograd.grad(loss(*tensors) / positions, tensors)
    return traffic.outside / (positions * vocabulary), traffic.accumulated / (positions * vocabulary)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("In brackets: the bytes that products move to add a chunk to the weight's gradient.\n")
    print(f"| Bytes a logit | {' | '.join(' x '.join(f'{size:,}' for size in shape) for shape in SHAPES)} |")
    print("| --- " * (1 + len(SHAPES)) + "|")
    for case in CASES:
        cells = ("{:.1f} ({:.1f})".format(*bytes_per_logit(case, shape)) for shape in SHAPES)
        print(f"| {case} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
