"""The output layers of a student and a teacher with their KL divergence, forward and backward.

lit_loss is timed beside plain PyTorch and the four bare matrix products. Each round runs every way once, in the
opposite order to the round before. A result is the median of the rounds' ratios.
"""

import argparse
import statistics
import warnings
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.output_layer import inputs, mebibytes_beyond_gradients, seconds
from benchmarks.step_time import median_and_interval
from lit_loss.functional import linear_kl_divergence

TEMPERATURE = 2.0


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


def gradients_by(loss, tensors, reverse):
    total = partial(loss, *tensors, reverse=reverse, temperature=TEMPERATURE)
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


def compare(options, reverse):
    tensors, device = layers(options, options.positions), options.device
    ours, theirs = (gradients_by(loss, tensors, reverse) for loss in (linear_kl_divergence, plain))
    tolerance = 1e-4 if options.dtype == "float32" else 5e-2
    for found, wanted in zip(ours(), theirs(), strict=True):  # this also warms each one up
        assert (found - wanted).float().norm() <= tolerance * wanted.float().norm(), "The gradients differ."
    ways = {"lit_loss": ours, "the four products": bare_products(*tensors), "plain PyTorch": theirs}
    rounds = [
        {name: seconds(ways[name], device) for name in list(ways)[:: -1 if number % 2 else 1]}
        for number in range(options.rounds)
    ]
    for name, call in ways.items():
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(*median_and_interval(r["lit_loss"] / r[name] for r in rounds))
        memory = f"{mebibytes_beyond_gradients(call, device):.0f}" if call in (ours, theirs) else ""
        cells = "reverse" if reverse else "forward", name, f"{statistics.median(r[name] for r in rounds):.3g}"
        print(f"| {' | '.join([*cells, ratio, memory])} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--positions", type=int, default=1024, help="memory is also measured at ten times as many")
    parser.add_argument("--hidden", type=int, default=768, help="the size of both models' hidden states")
    parser.add_argument("--vocabulary", type=int, default=50304, help="the number of columns")
    parser.add_argument("--rounds", type=int, default=10, help="at least 6")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    options = parser.parse_args()
    if options.rounds < 6:
        parser.error("A 95% interval needs at least 6 rounds.")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| KL | Way | Seconds | lit_loss over it (95% interval) | MiB beyond the gradients |")
    for reverse in (False, True):
        compare(options, reverse)
    for direction in ("forward", "reverse"):
        call = gradients_by(linear_kl_divergence, layers(options, 10 * options.positions), direction == "reverse")
        held = mebibytes_beyond_gradients(call, options.device)
        print(f"{direction}, {10 * options.positions} positions: {held:.1f} MiB beyond the gradients")


if __name__ == "__main__":
    main()
