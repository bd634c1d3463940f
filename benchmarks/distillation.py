"""The output layers of a student and a teacher with their KL divergence, forward and backward.

lit_loss is checked against plain PyTorch, and timed beside the four bare matrix products. Each round runs every way
once, in the opposite order to the round before. A result is the median of the rounds' ratios. On a GPU, or
with --shapes, the forward KL is timed beside compiled plain PyTorch.
"""

import argparse
import statistics
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.output_layer import (
    BASELINE,
    COMPILED,
    FLOOR,
    OURS,
    compare_at_shapes,
    inputs,
    mebibytes_beyond_gradients,
    parse_options,
    seconds,
)
from benchmarks.step_time import median_and_interval
from lit_loss.functional import linear_kl_divergence

TEMPERATURE, DIRECTIONS = 2.0, ("forward", "reverse")


def plain(hidden, weight, teacher_hidden, teacher_weight, *, reverse, temperature):
    q, p = (
        (F.linear(*layer).float() / temperature).log_softmax(-1)
        for layer in ((hidden, weight), (teacher_hidden, teacher_weight))
    )
    return F.kl_div(*((p, q) if reverse else (q, p)), reduction="sum", log_target=True)


def layers(options, positions):
    """The student's hidden states and weight, and a teacher's of the same sizes."""
    hidden, weight, _ = inputs(options, positions, 1.0)
    return hidden, weight, hidden.detach().roll(1, 1), weight.detach().roll(1, 0)


def gradients_by(loss, tensors, direction):
    total = partial(loss, *tensors, reverse=direction == "reverse", temperature=TEMPERATURE)
    return lambda: torch.autograd.grad(total() / len(tensors[0]), tensors[:2])


def bare_products(hidden, weight, teacher_hidden, teacher_weight):
    """Both models' logits and the student's two gradients, into memory that is allocated already."""
    hidden, weight = hidden.detach(), weight.detach()
    logits, of_hidden, of_weight = hidden @ weight.T, torch.zeros_like(hidden), torch.zeros_like(weight)

    def floor():
        torch.mm(teacher_hidden, teacher_weight.T, out=logits)
        torch.mm(hidden, weight.T, out=logits)
        return torch.mm(logits, weight, out=of_hidden), torch.mm(logits.T, hidden, out=of_weight)

    return floor


def checked(ours, theirs, options):
    """The memory of both passes, whose gradients must agree. This also warms ours up."""
    results = []

    def keeping(call):
        results.append(call())
        return results[-1]

    memory = [mebibytes_beyond_gradients(partial(keeping, call), options.device) for call in (ours, theirs)]
    tolerance = 1e-4 if options.dtype == "float32" else 5e-2
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).float().norm() <= tolerance * wanted.float().norm(), "The gradients differ."
    return memory


def compare(options):
    tensors = layers(options, options.positions)
    ours = {name: gradients_by(linear_kl_divergence, tensors, name) for name in DIRECTIONS}
    memory = {name: checked(ours[name], gradients_by(plain, tensors, name), options) for name in DIRECTIONS}
    ways = {"forward": ours["forward"], "floor": bare_products(*tensors), "reverse": ours["reverse"]}
    rounds = [
        {name: seconds(ways[name], options.device) for name in list(ways)[:: -1 if number % 2 else 1]}
        for number in range(options.rounds)
    ]
    print("| KL | Seconds | Over the four products (95% interval) | MiB beyond the gradients | Plain PyTorch's MiB |")
    for name in DIRECTIONS:
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(*median_and_interval(r[name] / r["floor"] for r in rounds))
        cells = name, f"{statistics.median(r[name] for r in rounds):.3g}", ratio, *(f"{m:.1f}" for m in memory[name])
        print(f"| {' | '.join(cells)} |", flush=True)


def ways_beside_compiled(options):
    losses = {OURS: linear_kl_divergence} | (
        {BASELINE: options.baseline.linear_kl_divergence} if options.baseline else {}
    )
    losses[COMPILED] = torch.compile(plain, backend=options.compiler, dynamic=False)
    tensors = layers(options, options.positions)
    ways = {name: gradients_by(loss, tensors, "forward") for name, loss in losses.items()}
    return ways | {FLOOR: bare_products(*tensors)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--positions", type=int, default=1024, help="memory is also measured at ten times as many")
    parser.add_argument("--hidden", type=int, default=768, help="the size of both models' hidden states")
    parser.add_argument("--vocabulary", type=int, default=50304, help="the number of columns")
    parser.add_argument("--rounds", type=int, default=6, help="at least 6")
    options = parse_options(parser)
    if options.shapes:
        compare_at_shapes(options, ways_beside_compiled)
        return
    if options.baseline:
        parser.error("--baseline needs --shapes.")
    compare(options)
    for direction in DIRECTIONS:
        call = gradients_by(linear_kl_divergence, layers(options, 10 * options.positions), direction)
        held = mebibytes_beyond_gradients(call, options.device)
        print(f"{direction}, {10 * options.positions} positions: {held:.1f} MiB beyond the gradients", flush=True)


if __name__ == "__main__":
    main()
