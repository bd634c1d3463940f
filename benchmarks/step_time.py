"""The time of an update with lit_loss over that with stock Lightning, on rows of equal length.

Both train the same transformer on the same batches, in many short fits that take turns, so that a busy machine slows
both alike. Each pair of fits gives one ratio. The result is their median, with a distribution-free 95% interval.
"""

import argparse
import itertools
import logging
import math
import os
import statistics
import time
import warnings

import lightning as L
import torch
import torch.nn.functional as F

from lit_loss import TokenLossMixin
from lit_loss.models.transformer import Transformer

VOCAB_SIZE = 256  # needs no padded columns, so that stock has none to slice off
WARMUP_UPDATES = 2  # the first creates the optimizer's state, and DDP rebuilds its buckets in the second


class Network(L.LightningModule):
    def __init__(self, options):
        super().__init__()
        torch.manual_seed(0)
        self.net = Transformer(vocab_size=VOCAB_SIZE, width=options.width, layers=options.layers, heads=4)

    def forward(self, input_ids):
        return self.net(input_ids)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Stock(Network):
    """As fast as a stock module gets: it shifts the labels rather than copy the logits, and syncs nothing it logs."""

    def training_step(self, batch):
        targets = F.pad(batch["labels"], (0, 1), value=-100)[:, 1:]
        loss = F.cross_entropy(self(batch["input_ids"]).flatten(0, 1), targets.flatten())
        self.log("train_loss", loss, prog_bar=True)
        return loss


class Exact(TokenLossMixin, Network):
    def __init__(self, options):
        super().__init__(options, shift=True, vocab_size=VOCAB_SIZE)


class Clock(L.Callback):
    """Notes when each update ends, so that an interval holds a whole window, its reading included."""

    def __init__(self):
        self.ends = {}

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step not in self.ends:
            if trainer.strategy.root_device.type == "cuda":
                torch.cuda.synchronize()
            self.ends[trainer.global_step] = time.perf_counter()


def seconds_per_update(module_class, options):
    updates, clock = WARMUP_UPDATES + options.updates, Clock()
    ids = torch.randint(VOCAB_SIZE, (options.rows, options.length), generator=torch.Generator().manual_seed(0))
    # One window more than is used, so that the last timed window reads ahead like any other.
    batches = [{"input_ids": ids, "labels": ids}] * options.accumulation * (updates + 1)
    trainer = L.Trainer(
        accelerator=options.accelerator,
        devices=options.ranks,
        strategy="auto" if options.ranks == 1 else "exact_ddp" if module_class is Exact else "ddp",
        accumulate_grad_batches=options.accumulation,
        max_steps=updates,
        callbacks=clock,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module_class(options), torch.utils.data.DataLoader(batches, batch_size=None))
    return (clock.ends[updates] - clock.ends[WARMUP_UPDATES]) / options.updates


def median_and_interval(values):
    """The number of values below the true median is binomial, which says how far out a 95% interval must reach."""
    values = sorted(values)
    size = len(values)
    tails = itertools.accumulate(math.comb(size, below) / 2**size for below in range(size))
    outside = sum(tail <= 0.025 for tail in tails) - 1
    return statistics.median(values), values[outside], values[-1 - outside]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1, help="more than one compares exact_ddp with ddp")
    parser.add_argument("--accelerator", default="cpu", help="cpu or cuda")
    parser.add_argument("--pairs", type=int, default=300, help="pairs of fits; at least 6")
    parser.add_argument("--updates", type=int, default=3, help="timed updates in each fit")
    parser.add_argument("--accumulation", type=int, default=2, help="microbatches per rank and update")
    parser.add_argument("--rows", type=int, default=16, help="rows in a microbatch")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--width", type=int, default=128, help="the transformer's width")
    parser.add_argument("--layers", type=int, default=2, help="the transformer's blocks")
    parser.add_argument("--control", action="store_true", help="compare stock with itself, which should give 1")
    options = parser.parse_args()
    if options.pairs < 6:
        parser.error("A 95% interval needs at least 6 pairs.")
    return options


def main():
    options = parse_options()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    contenders = [("stock", Stock), ("ours", Stock if options.control else Exact)]
    pairs = []
    for number in range(options.pairs + 1):
        order = contenders if number % 2 else reversed(contenders)
        pairs.append({name: seconds_per_update(module_class, options) for name, module_class in order})
    del pairs[0]  # it warms the process up

    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"{vars(options)}, {torch.get_num_threads()} threads a rank")
        print(f"Stock update: {1000 * statistics.median(pair['stock'] for pair in pairs):.1f} ms")
        added = median_and_interval(1000 * (pair["ours"] - pair["stock"]) for pair in pairs)
        print("Added: {:.2f} ms (95% interval {:.2f} to {:.2f})".format(*added))
        ratio = median_and_interval(pair["ours"] / pair["stock"] for pair in pairs)
        print("Ratio: {:.3f} (95% interval {:.3f} to {:.3f})".format(*ratio))


if __name__ == "__main__":
    main()
