"""The output layer and its cross-entropy, forward and backward: lit_loss beside its peers and the bare products.

Each round runs every way once, in the opposite order to the round before. A result is the median of the rounds'
ratios. cut-cross-entropy takes part if it is installed.
"""

import argparse
import itertools
import statistics
import time
import warnings
from importlib.util import find_spec

import torch
import torch.nn.functional as F

from benchmarks.step_time import median_and_interval
from lit_loss.functional import linear_cross_entropy

OURS, FLOOR = "lit_loss", "the three products"


def plain(hidden, weight, targets):
    return F.cross_entropy(F.linear(hidden, weight).float(), targets, reduction="sum")


def torch_chunked(hidden, weight, targets):
    scored = targets != -100  # it would not skip the others by itself
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=512, chunking_method=None)
    return F.linear_cross_entropy(hidden[scored], weight, targets[scored], reduction="sum", options=options)


def cut(hidden, weight, targets):
    import cut_cross_entropy

    has_kernel = hidden.is_cuda and hidden.dtype.itemsize == 2
    implementation = "cce" if has_kernel else "torch_compile"
    return cut_cross_entropy.linear_cross_entropy(hidden, weight, targets, reduction="sum", impl=implementation)


LOSSES = {OURS: linear_cross_entropy, "plain PyTorch": plain, "torch's linear_cross_entropy": torch_chunked}
LOSSES |= {"cut-cross-entropy": cut} if find_spec("cut_cross_entropy") else {}


def inputs(options, positions, share):
    generator, like = (
        torch.Generator().manual_seed(0),
        {"device": options.device, "dtype": getattr(torch, options.dtype)},
    )
    hidden = torch.randn(positions, options.hidden, generator=generator).to(**like)
    weight = (0.02 * torch.randn(options.vocabulary, options.hidden, generator=generator)).to(**like)
    targets = torch.randint(options.vocabulary, (positions,), generator=generator)
    targets[torch.randperm(positions, generator=generator)[round(share * positions) :]] = -100
    return hidden.requires_grad_(), weight.requires_grad_(), targets.to(options.device)


def passes(hidden, weight, targets):
    """For each way, a call that gives the two gradients. The floor writes into memory that it already has."""
    rows, matrix = hidden.detach()[targets != -100], weight.detach()
    logits, of_rows, of_matrix = rows @ matrix.T, torch.zeros_like(rows), torch.zeros_like(matrix)

    def floor():
        torch.mm(rows, matrix.T, out=logits)
        return torch.mm(logits, matrix, out=of_rows), torch.mm(logits.T, rows, out=of_matrix)

    return {name: gradients_by(loss, hidden, weight, targets) for name, loss in LOSSES.items()} | {FLOOR: floor}


def gradients_by(loss, hidden, weight, targets):
    return lambda: torch.autograd.grad(loss(hidden, weight, targets) / len(targets), (hidden, weight))


def seconds(call, device):
    """On a CPU, the process's own time, which other programs disturb least."""
    clock, wait = (time.process_time, torch.cpu) if device == "cpu" else (time.perf_counter, torch.cuda)
    wait.synchronize()
    started = clock()
    call()
    wait.synchronize()
    return clock() - started


def mebibytes_beyond_gradients(call, device):
    """The peak of what a pass allocates, less the gradients that it returns."""
    if device == "cpu":
        with torch.profiler.profile(profile_memory=True) as profile:
            gradients = call()
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        peak = max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda event: event.start_ns())))
    else:
        torch.cuda.reset_peak_memory_stats()
        before, gradients = torch.cuda.memory_allocated(), call()
        peak = torch.cuda.max_memory_allocated() - before
    return (peak - sum(gradient.nbytes for gradient in gradients)) / 2**20


def compare(options, share):
    ways = passes(*inputs(options, options.positions, share))
    expected, tolerance = ways["plain PyTorch"](), 1e-4 if options.dtype == "float32" else 5e-2
    for name in LOSSES:  # this also warms each one up
        for found, wanted in zip(ways[name](), expected, strict=True):
            assert (found - wanted).float().norm() <= tolerance * wanted.float().norm(), f"{name} is wrong."
    memory = {name: f"{mebibytes_beyond_gradients(ways[name], options.device):.0f}" for name in LOSSES}
    rounds = [
        {name: seconds(ways[name], options.device) for name in list(ways)[:: -1 if number % 2 else 1]}
        for number in range(options.rounds)
    ]
    for name in ways:
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(*median_and_interval(r[OURS] / r[name] for r in rounds))
        cells = f"{share:.0%}", name, f"{statistics.median(r[name] for r in rounds):.3g}", ratio, memory.get(name, "")
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--positions", type=int, default=1024, help="memory is also measured at ten times as many")
    parser.add_argument("--hidden", type=int, default=768, help="the size of a hidden state")
    parser.add_argument("--vocabulary", type=int, default=50304, help="the number of columns")
    parser.add_argument("--scored", type=float, nargs="+", default=[1.0, 0.5, 0.3], help="shares of the positions")
    parser.add_argument("--rounds", type=int, default=16, help="at least 6")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    options = parser.parse_args()
    if options.rounds < 6:
        parser.error("A 95% interval needs at least 6 rounds.")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| Scored | Way | Seconds | lit_loss over it (95% interval) | MiB beyond the gradients |")
    for share in options.scored:
        compare(options, share)
    for positions in (options.positions * times for times in (1, 4, 10)):
        call = gradients_by(linear_cross_entropy, *inputs(options, positions, 1.0))
        print(f"{positions} positions: {mebibytes_beyond_gradients(call, options.device):.1f} MiB beyond the gradients")


if __name__ == "__main__":
    main()
