"""The output layer and its cross-entropy, forward and backward: lit_loss beside its peers and the bare products.

Each round runs every way once, in the opposite order to the round before. A result is the median of the rounds'
ratios. cut-cross-entropy takes part if it is installed. On a GPU, or with --shapes, the peers are compiled plain
PyTorch and, if it is installed, Liger.
"""

import argparse
import importlib
import itertools
import statistics
import sys
import time
import warnings
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F

from benchmarks.step_time import median_and_interval
from benchmarks.traffic import SHAPES
from lit_loss.functional import linear_cross_entropy

OURS, FLOOR, COMPILED, BASELINE = "lit_loss", "the bare products", "compiled plain PyTorch", "the baseline"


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


def liger(hidden, weight, targets):
    """With its weight gradient summed in float32, as ours is."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(reduction="sum", accum_dtype=torch.float32)(weight, hidden, targets)


def functional_in(checkout):
    """``lit_loss.functional`` as another checkout has it, beside our own."""

    def unload():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "lit_loss"}

    own, package = unload(), ModuleType("lit_loss")
    package.__path__ = [str(Path(checkout, "lit_loss"))]
    # torch knows one operator of a name, so that module is shared.
    sys.modules |= {"lit_loss": package, "lit_loss.functional.kernel_op": own["lit_loss.functional.kernel_op"]}
    try:
        return importlib.import_module("lit_loss.functional")
    finally:
        unload()
        sys.modules |= own


LOSSES = {OURS: linear_cross_entropy, "plain PyTorch": plain, "torch's linear_cross_entropy": torch_chunked}
LOSSES |= {"cut-cross-entropy": cut} if find_spec("cut_cross_entropy") else {}


def inputs(options, positions, share):
    generator = torch.Generator(options.device).manual_seed(0)
    like, dtype = {"device": options.device, "generator": generator}, getattr(torch, options.dtype)
    hidden = torch.randn(positions, options.hidden, **like).to(dtype)
    weight = (0.02 * torch.randn(options.vocabulary, options.hidden, **like)).to(dtype)
    targets = torch.randint(options.vocabulary, (positions,), **like)
    targets[torch.randperm(positions, **like)[round(share * positions) :]] = -100
    return hidden.requires_grad_(), weight.requires_grad_(), targets


def passes(losses, hidden, weight, targets):
    """For each way, a call that gives the two gradients. The floor writes into memory that it already has."""
    rows, matrix = hidden.detach()[targets != -100], weight.detach()
    logits, of_rows, of_matrix = rows @ matrix.T, torch.zeros_like(rows), torch.zeros_like(matrix)

    def floor():
        torch.mm(rows, matrix.T, out=logits)
        return torch.mm(logits, matrix, out=of_rows), torch.mm(logits.T, rows, out=of_matrix)

    on_host = dict.fromkeys((OURS, BASELINE), targets.cpu())  # where lit_loss reads them
    ways = {name: gradients_by(loss, hidden, weight, on_host.get(name, targets)) for name, loss in losses.items()}
    return ways | {FLOOR: floor}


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


def compare(ways, reference, label, options):
    """Check each way's gradients against the reference's, time them all, and print a row for each."""
    expected, tolerance = ways[reference](), 1e-4 if options.dtype == "float32" else 5e-2
    losses = [name for name in ways if name != FLOOR]
    for name in losses:  # this also warms each one up
        for found, wanted in zip(ways[name](), expected, strict=True):
            assert (found - wanted).float().norm() <= tolerance * wanted.float().norm(), f"{name} is wrong."
    memory = {name: f"{mebibytes_beyond_gradients(ways[name], options.device):.0f}" for name in losses}
    rounds = [
        {name: seconds(ways[name], options.device) for name in list(ways)[:: -1 if number % 2 else 1]}
        for number in range(options.rounds)
    ]
    for name in ways:
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(*median_and_interval(r[OURS] / r[name] for r in rounds))
        cells = label, name, f"{statistics.median(r[name] for r in rounds):.3g}", ratio, memory.get(name, "")
        print(f"| {' | '.join(cells)} |", flush=True)


def print_header(first):
    print(f"| {first} | Way | Seconds | lit_loss over it (95% interval) | MiB beyond the gradients |")
    print("| --- " * 5 + "|")


def compare_at_shapes(options, ways_of):
    """``ways_of(options)`` gives the ways at the sizes that those options hold."""
    print_header("Positions x hidden x vocabulary")
    for shape in options.shapes:
        options.positions, options.hidden, options.vocabulary = shape
        compare(ways_of(options), COMPILED, " x ".join(f"{size:,}" for size in shape), options)


def parse_options(parser):
    """Add the options that the benchmarks of both losses have, and parse them."""

    def shape(text):
        positions, hidden, vocabulary = map(int, text.split("x"))
        return positions, hidden, vocabulary

    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="bfloat16 on a GPU, and otherwise float32")
    parser.add_argument("--shapes", type=shape, nargs="+", help="such as 8192x768x50304; a GPU has three by default")
    parser.add_argument("--compiler", default="inductor", help="the backend that compiles plain PyTorch")
    parser.add_argument("--baseline", type=functional_in, help="the folder of another checkout, to time it too")
    options = parser.parse_args()
    if options.rounds < 6:
        parser.error("A 95% interval needs at least 6 rounds.")
    options.dtype = options.dtype or ("bfloat16" if options.device == "cuda" else "float32")
    options.shapes = options.shapes or (SHAPES if options.device == "cuda" else None)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "The output layer can't use")  # or its fall-back would be timed in its name
    torch.set_num_threads(1)
    return options


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--positions", type=int, default=1024, help="memory is also measured at ten times as many")
    parser.add_argument("--hidden", type=int, default=768, help="the size of a hidden state")
    parser.add_argument("--vocabulary", type=int, default=50304, help="the number of columns")
    parser.add_argument("--scored", type=float, nargs="+", default=[1.0, 0.5, 0.3], help="shares of the positions")
    parser.add_argument("--rounds", type=int, default=16, help="at least 6")
    options = parse_options(parser)
    baseline = {BASELINE: options.baseline.linear_cross_entropy} if options.baseline else {}
    if options.shapes:
        losses = {OURS: linear_cross_entropy, **baseline}
        losses[COMPILED] = torch.compile(plain, backend=options.compiler, dynamic=False)
        if options.device == "cuda" and find_spec("liger_kernel"):
            losses["Liger"] = liger
        else:
            print("Liger is left out: it needs a GPU and the package liger-kernel.\n")
        compare_at_shapes(options, lambda sizes: passes(losses, *inputs(sizes, sizes.positions, 1.0)))
        return
    print_header("Scored")
    for share in options.scored:
        ways = passes({OURS: linear_cross_entropy, **baseline} | LOSSES, *inputs(options, options.positions, share))
        compare(ways, "plain PyTorch", f"{share:.0%}", options)
    for positions in (options.positions * times for times in (1, 4, 10)):
        call = gradients_by(linear_cross_entropy, *inputs(options, positions, 1.0))
        print(f"{positions} positions: {mebibytes_beyond_gradients(call, options.device):.1f} MiB beyond the gradients")


if __name__ == "__main__":
    main()
