"""The time of an update with lit_loss over that with stock Lightning, on rows of equal length.

Both train the same transformer on the same batches, in many short fits that take turns, so that a busy machine slows
both alike. Each pair of fits gives one ratio. The result is their median, with a distribution-free 95% interval.
"""

import argparse
import gc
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
from lit_loss.functional import padded_vocab_size
from lit_loss.models.transformer import Transformer

# A GPU gets the size of GPT-2 small. Neither vocabulary needs padded columns, so stock has none to slice off.
DEFAULTS = {
    "cpu": {"pairs": 300, "updates": 3, "rows": 16, "length": 128, "width": 128, "layers": 2, "heads": 4},
    "cuda": {"pairs": 8, "updates": 10, "rows": 8, "length": 1024, "width": 768, "layers": 12, "heads": 12},
}
DEFAULTS["cpu"] |= {"vocabulary": 256, "precision": "32-true"}
DEFAULTS["cuda"] |= {"vocabulary": 50304, "precision": "bf16-mixed"}
WARMUP_UPDATES = 2  # the first creates the optimizer's state, and DDP rebuilds its buckets in the second


class Network(L.LightningModule):
    def __init__(self, options):
        super().__init__()
        torch.manual_seed(0)
        self.is_on_cpu = options.device == "cpu"
        sizes = {name: getattr(options, name) for name in ("width", "layers", "heads")}
        # Drawing that many weights on the host would take longer than a fit.
        with torch.device("cpu" if self.is_on_cpu else f"cuda:{os.environ.get('LOCAL_RANK', '0')}"):
            self.net = Transformer(vocab_size=options.vocabulary, **sizes)

    def forward(self, input_ids):
        return self.net(input_ids)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=None if self.is_on_cpu else True)


class Stock(Network):
    """As fast as a stock module gets: it shifts the labels rather than copy the logits, and syncs nothing it logs."""

    def training_step(self, batch):
        targets = F.pad(batch["labels"], (0, 1), value=-100)[:, 1:]
        loss = F.cross_entropy(self(batch["input_ids"]).flatten(0, 1), targets.flatten())
        self.log("train_loss", loss, prog_bar=self.is_on_cpu)  # for the bar, Lightning would wait for a GPU
        return loss


class Exact(TokenLossMixin, Network):
    def __init__(self, options):
        super().__init__(options, shift=True, vocab_size=options.vocabulary)


class ExactWithFusedHead(Exact):
    def hidden_states(self, batch):
        return self.net(batch["input_ids"], with_head=False)

    def output_head(self):
        return self.net.head


class Clock(L.Callback):
    """Notes when these updates end, so that an interval holds whole windows, their reading included.

    It waits for a GPU only then. In between, the host may run ahead of the GPU, as far as the code under test lets it.
    """

    def __init__(self, *updates):
        self.updates, self.ends = updates, {}

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in self.updates and trainer.global_step not in self.ends:
            if trainer.strategy.root_device.type == "cuda":
                torch.cuda.synchronize(trainer.strategy.root_device)
            self.ends[trainer.global_step] = time.perf_counter()


def seconds_per_update(module_class, options):
    if options.device == "cuda":
        gc.collect()  # the previous fit's weights and optimizer state, which are gigabytes
    updates = WARMUP_UPDATES + options.updates
    clock = Clock(WARMUP_UPDATES, updates)
    ids = torch.randint(options.vocabulary, (options.rows, options.length), generator=torch.Generator().manual_seed(0))
    # One window more than is used, so that the last timed window reads ahead like any other.
    batches = [{"input_ids": ids, "labels": ids}] * options.accumulation * (updates + 1)
    loader = torch.utils.data.DataLoader(batches, batch_size=None, pin_memory=options.device == "cuda")
    trainer = L.Trainer(
        accelerator=options.device,
        precision=options.precision,
        devices=options.ranks,
        strategy="auto" if options.ranks == 1 else "ddp" if module_class is Stock else "exact_ddp",
        accumulate_grad_batches=options.accumulation,
        max_steps=updates,
        callbacks=clock,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module_class(options), loader)
    return (clock.ends[updates] - clock.ends[WARMUP_UPDATES]) / options.updates


def median_and_interval(values):
    """The number of values below the true median is binomial, which says how far out a 95% interval must reach."""
    values = sorted(values)
    size = len(values)
    tails = itertools.accumulate(math.comb(size, below) / 2**size for below in range(size))
    outside = sum(tail <= 0.025 for tail in tails) - 1
    return statistics.median(values), values[outside], values[-1 - outside]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The defaults, by device: {DEFAULTS}")
    parser.add_argument("--device", "--accelerator", default="cpu", choices=DEFAULTS, help="by default, cpu")
    parser.add_argument("--ranks", type=int, default=1, help="more than the default of 1 compares exact_ddp with ddp")
    parser.add_argument("--pairs", type=int, help="pairs of fits; at least 6")
    parser.add_argument("--updates", type=int, help="timed updates in each fit")
    parser.add_argument("--accumulation", type=int, default=2, help="microbatches per rank and update; by default, 2")
    parser.add_argument("--rows", type=int, help="rows in a microbatch")
    parser.add_argument("--length", type=int, help="tokens in a row")
    parser.add_argument("--width", type=int, help="the transformer's width")
    parser.add_argument("--layers", type=int, help="the transformer's blocks")
    parser.add_argument("--heads", type=int, help="the transformer's attention heads")
    parser.add_argument("--vocabulary", type=int, help="a multiple of 64")
    parser.add_argument("--precision", help="the Trainer's")
    parser.add_argument("--fused-head", action="store_true", help="give lit_loss the output layer, not the logits")
    parser.add_argument("--control", action="store_true", help="compare stock with itself, which should give 1")
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    options = parser.parse_args()
    if options.vocabulary != padded_vocab_size(options.vocabulary):
        parser.error(f"Stock would score padded columns too. Try --vocabulary={padded_vocab_size(options.vocabulary)}.")
    if options.pairs < 6:
        parser.error("A 95% interval needs at least 6 pairs.")
    return options


def main():
    options = parse_options()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    ours = ExactWithFusedHead if options.fused_head else Exact
    contenders = [("stock", Stock), ("ours", Stock if options.control else ours)]
    pairs = []
    for number in range(options.pairs + 1):
        order = contenders if number % 2 else reversed(contenders)
        pairs.append({name: seconds_per_update(module_class, options) for name, module_class in order})
    del pairs[0]  # it warms the process up

    if os.environ.get("LOCAL_RANK", "0") == "0":
        settings = ", ".join(f"{name}={value}" for name, value in vars(options).items())
        print(f"Settings: {settings}, {torch.get_num_threads()} threads a rank")
        print(f"Stock update: {1000 * statistics.median(pair['stock'] for pair in pairs):.1f} ms")
        added = median_and_interval(1000 * (pair["ours"] - pair["stock"]) for pair in pairs)
        print("Added: {:.2f} ms (95% interval {:.2f} to {:.2f})".format(*added))
        ratio = median_and_interval(pair["ours"] / pair["stock"] for pair in pairs)
        print("Ratio: {:.3f} (95% interval {:.3f} to {:.3f})".format(*ratio))


if __name__ == "__main__":
    main()
