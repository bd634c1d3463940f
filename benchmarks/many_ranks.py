"""What a window costs one rank as the ranks grow, and what planning diffusion's noise costs.

One process runs a real Trainer as the first of many ranks, in PyTorch's fake process group. That group sends nothing:
an all-gather repeats this rank's data, and an all-reduce returns it, which we then scale as if all ranks had sent the
same. So the times are a rank's own CPU time, without the network, and the bytes say what the network would
carry: those that lit_loss hands to its collectives, and those that it gets back. They leave out the gradients.

So all ranks seem to have the same rows. The keyed term has the same four keys on every rank and in every window, which
is its best case, and diffusion plans for as many copies of each document as there are ranks.
"""

import argparse
import logging
import os
import pickle
import statistics
import sys
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from unittest.mock import patch

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore

from lit_loss import ExactDDPStrategy, MaskedDiffusionMixin, TokenLossMixin
from lit_loss.functional.diffusion.strata import window_strata

VOCAB_SIZE, ROWS, LENGTH, ACCUMULATION = 16, 4, 8, 2
WARMUP_WINDOWS = 2  # the first tells the terms' names, and DDP rebuilds its buckets in the second


class Toy(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Embedding(VOCAB_SIZE, 8), torch.nn.Linear(8, VOCAB_SIZE))

    def forward(self, input_ids):
        return self.net(input_ids)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Tokens(TokenLossMixin, Toy):
    pass


class Prepared(Tokens):
    def prepare_window(self, microbatches, window):
        window.sum(torch.ones(8))
        window.max(len(microbatches))
        return microbatches


class Diffusion(MaskedDiffusionMixin, Toy):
    pass


MODULES = {
    "Token loss": lambda: Tokens(shift=True),
    "A term with four keys": lambda: Tokens(shift=True, reduction="group_mean"),
    "`window.sum` and `max`": lambda: Prepared(shift=True),
    "Diffusion": lambda: Diffusion(mask_token_id=VOCAB_SIZE - 1),
}


class FirstOfMany(LightningEnvironment):
    creates_processes_externally = True


class Meter(L.Callback):
    """Times each window, and counts what the timed ones send."""

    def __init__(self):
        self.ends, self.counts = {}, Counter()

    def on_train_start(self, trainer, module):
        trainer.strategy.model.register_comm_hook(None, noop_hook)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step not in self.ends:
            self.ends[trainer.global_step] = time.process_time(), self.counts.copy()

    def watching(self):
        gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
        all_reduce, all_gather, loads = dist.all_reduce, getattr(dist, gather), pickle.loads

        def reduced(values, op=dist.ReduceOp.SUM, **options):
            all_reduce(values, op, **options)
            if op == dist.ReduceOp.SUM:
                values *= dist.get_world_size()
            self.counts.update(sent=values.nbytes, received=values.nbytes)

        def gathered(output, own):
            all_gather(output, own)
            self.counts.update(sent=own.nbytes, received=output.nbytes)

        def unpickled(data):
            self.counts.update(objects=1)
            return loads(data)

        stack = ExitStack()
        for owner, name, new in ((dist, "all_reduce", reduced), (dist, gather, gathered), (pickle, "loads", unpickled)):
            stack.enter_context(patch.object(owner, name, new))
        return stack


def measure_windows(make_module, ranks, windows):
    """The seconds of each steady window, and what they sent in all."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    torch.manual_seed(0)
    ids, meter = torch.randint(VOCAB_SIZE - 1, (ACCUMULATION, ROWS, LENGTH)), Meter()
    window = [{"input_ids": rows, "labels": rows, "group_id": torch.arange(ROWS)} for rows in ids]
    trainer = L.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=ranks,
        strategy=ExactDDPStrategy(cluster_environment=FirstOfMany(), process_group_backend="fake", init_sync=False),
        accumulate_grad_batches=ACCUMULATION,
        max_steps=WARMUP_WINDOWS + windows,
        callbacks=meter,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with meter.watching():
        trainer.fit(make_module(), torch.utils.data.DataLoader(window * (trainer.max_steps + 1), batch_size=None))
    dist.destroy_process_group()
    ends, counts = zip(*(meter.ends[step] for step in range(WARMUP_WINDOWS, trainer.max_steps + 1)), strict=True)
    return [end - start for start, end in pairwise(ends)], counts[-1] - counts[0]


def report_windows(options):
    """Returns the number of objects that were unpickled."""
    print(f"| Window | Ranks | ms | Against {options.ranks[0]} ranks | KB sent | KB received | Objects unpickled |")
    print("|---|---|---|---|---|---|---|")
    objects = 0
    for name, make_module in MODULES.items():
        rounds = [
            {ranks: measure_windows(make_module, ranks, options.windows) for ranks in options.ranks}
            for _ in range(options.repeats)
        ]
        medians = [{ranks: statistics.median(found[0]) for ranks, found in each.items()} for each in rounds]
        for ranks in options.ranks:
            seconds = statistics.median(each[ranks] for each in medians)
            ratio = statistics.median(each[ranks] / each[options.ranks[0]] for each in medians)
            counts = rounds[-1][ranks][1]
            sent, received = (counts[key] / options.windows / 1000 for key in ("sent", "received"))
            objects += counts["objects"]
            cells = f"{ranks:,} | {1000 * seconds:.1f} | {ratio:.2f} | {sent:,.1f} | {received:,.1f}"
            print(f"| {name} | {cells} | {counts['objects'] // options.windows:,} |")
    return objects


def seconds_of(function, *arguments, **keywords):
    start = time.process_time()
    function(*arguments, **keywords)
    return time.process_time() - start


def report_planning(options):
    print(f"| {options.documents:,} documents | Planning, ms | `torch.sort`, ms | Ratio |\n|---|---|---|---|")
    size, generator = options.documents, torch.Generator().manual_seed(0)
    keys, tiebreaks = torch.randint(-(2**63), 2**63 - 1, (2, size), generator=generator)
    for name, copies in (("All differ", 0), ("A tenth are copies", size // 10), ("Each comes twice", size // 2)):
        chosen = torch.cat([torch.arange(size - copies), torch.arange(copies)])[torch.randperm(size)]
        rows, flat = torch.stack([keys[chosen], tiebreaks[chosen]], 1), keys[chosen]  # rows, as the ranks send them
        pairs = [
            (seconds_of(window_strata, *rows.T, seed=0, step=step), seconds_of(torch.sort, flat))
            for step in range(options.repeats)
        ]
        planning, sorting = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
        print(f"| {name} | {planning:.0f} | {sorting:.0f} | {statistics.median(a / b for a, b in pairs):.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 4096], help="compared with the first")
    parser.add_argument("--windows", type=int, default=20, help="timed windows in each fit")
    parser.add_argument("--repeats", type=int, default=5, help="rounds of fits, and of plans")
    parser.add_argument("--documents", type=int, default=1_000_000, help="in the window that diffusion plans")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # as torchrun starts each rank; without it, Lightning would raise the number
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    objects = report_windows(options)
    print()
    report_planning(options)
    if objects:
        sys.exit("A steady window has sent objects.")


if __name__ == "__main__":
    main()
