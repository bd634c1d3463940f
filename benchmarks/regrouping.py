"""What regroup=True saves on a shuffled, padded loader of paragraphs: tokens, and time against stock Lightning.

The tokens are counted over a whole epoch, in a fit of a toy model. The time is that of fits that take turns on the
first windows of the same loader, with AdamW and no dropout, each after an update on two tokens that is not timed.
"""

import argparse
import logging
import random
import statistics
import tempfile
import time
import warnings
import zlib
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lit_loss import TokenLossMixin
from lit_loss.data import collate_padded
from lit_loss.data.files import python_manual, read_records
from lit_loss.models import CausalLM, PretrainedCausalLM

STOCK, AS_GIVEN, REGROUPED = "stock Lightning", "lit_loss", "lit_loss, regroup=True"
RANDOM, TINY = "random", "tiny"
TINY_VOCAB, GPT2_VOCAB, MOST_TOKENS = 256, 50257, 1024


class Stock(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        if hasattr(self.net, "config"):  # a Hugging Face model, which has its own loss
            return self.net(**batch, use_cache=False).loss
        logits = self.net(batch["input_ids"], batch["attention_mask"])
        return F.cross_entropy(logits.flatten(0, 1), F.pad(batch["labels"], (0, 1), value=-100)[:, 1:].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


class Pretrained(PretrainedCausalLM):
    configure_optimizers = Stock.configure_optimizers


class Tiny(CausalLM):
    configure_optimizers = Stock.configure_optimizers


class Toy(TokenLossMixin, L.LightningModule):
    """It costs nothing, and is there to be served an epoch's microbatches."""

    configure_optimizers = Stock.configure_optimizers

    def __init__(self, regroup):
        super().__init__(shift=True, regroup=regroup)
        self.logits = torch.nn.Parameter(torch.zeros(2))

    def forward(self, input_ids):
        return self.logits.expand(*input_ids.shape, 2)


class Watch(L.Callback):
    """Notes each microbatch's mask after the updates that are skipped, and the time that they take."""

    def __init__(self, skipped):
        self.skipped, self.masks, self.ends = skipped, [], {}

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step >= self.skipped:
            self.masks.append(batch["attention_mask"])

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step not in self.ends:
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            self.ends[trainer.global_step] = time.perf_counter()

    @property
    def seconds(self):
        return self.ends[max(self.ends)] - self.ends[self.skipped]

    @property
    def real(self):
        return sum(int(mask.sum()) for mask in self.masks)

    @property
    def sizes(self):
        return [mask.numel() for mask in self.masks]


def watched_fit(module, rows, batches, options, *, skipped=0, **arguments):
    watch = Watch(skipped)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    arguments |= {"devices": 1, "max_epochs": 1, "accumulate_grad_batches": options.accumulation}
    L.Trainer(callbacks=watch, **arguments, **quiet).fit(
        module, DataLoader(rows, batch_sampler=batches, collate_fn=collate_padded)
    )
    return watch


def read_rows(options):
    """Each paragraph's token ids. A model without a tokenizer gets one id for each word."""
    paragraphs = python_manual() if options.path is None else [text for _, text in read_records(options.path)]
    paragraphs = paragraphs[: options.paragraphs]
    if options.model in (RANDOM, TINY):
        size = TINY_VOCAB if options.model == TINY else GPT2_VOCAB
        rows = [[zlib.crc32(word.encode()) % size for word in text.split()] for text in paragraphs]
    else:
        from transformers import AutoTokenizer

        rows = AutoTokenizer.from_pretrained(options.model)(paragraphs)["input_ids"]
    return [row[:MOST_TOKENS] for row in rows if len(row) > 1]


def build_model(options, folder):
    if options.model == TINY:
        return Tiny(vocab_size=TINY_VOCAB, width=16, layers=1, heads=2, fused_head=not options.full_logits)
    if options.model == RANDOM:
        from transformers import GPT2Config, GPT2LMHeadModel

        GPT2LMHeadModel(GPT2Config(n_layer=6)).save_pretrained(folder)
    return Pretrained(folder if options.model == RANDOM else options.model, fused_head=not options.full_logits)


def count_tokens(rows, batches, options):
    blank = [[0] * len(row) for row in rows]
    given, regrouped = (watched_fit(Toy(on), blank, batches, options, accelerator="cpu") for on in (False, True))
    if given.real != regrouped.real:
        raise SystemExit(f"The loader has {given.real} real tokens, but regrouped it has {regrouped.real}.")
    print(f"{len(rows)} paragraphs, {options.rows} rows a microbatch, accumulation {options.accumulation}\n")
    print("| One epoch | Real tokens | With padding | Largest microbatch | Times fewer tokens |")
    print("| --- | --- | --- | --- | --- |")
    for name, watch in (("as loaded", given), ("regrouped", regrouped)):
        cells = f"{watch.real:,} | {sum(watch.sizes):,} | {max(watch.sizes):,}"
        print(f"| {name} | {cells} | {sum(given.sizes) / sum(watch.sizes):.2f} |", flush=True)


def time_training(ours, rows, batches, options):
    names = [STOCK, *[AS_GIVEN] * options.also_as_given, REGROUPED]
    rows, warm_up = [*rows, rows[0][:2]], [[len(rows)]] * options.accumulation
    watches, per_fit = {name: [] for name in names}, options.windows * options.accumulation
    arguments = {"accelerator": options.device, "precision": options.precision, "skipped": 1}
    # A GPU first needs a whole round, in which it loads its kernels and its allocator grows.
    for number in range(-(options.device == "cuda"), options.rounds):
        timed = [batches[(number * per_fit + index) % len(batches)] for index in range(per_fit)]
        for name in reversed(names) if number % 2 else names:
            ours.regroup = name == REGROUPED
            watch = watched_fit(Stock(ours.net) if name == STOCK else ours, rows, warm_up + timed, options, **arguments)
            watches[name] += [watch] * (number >= 0)
    print(f"\n{options.model} on {options.device}, {options.precision}: {options.rounds} x {options.windows} updates\n")
    print("| Training | Real tokens | With padding | Real tokens a second | Times stock's (lowest to highest) |")
    print("| --- | --- | --- | --- | --- |")
    for name, own in watches.items():
        ratios = [stock.seconds / watch.seconds for stock, watch in zip(watches[STOCK], own, strict=True)]
        real, padded = sum(watch.real for watch in own), sum(sum(watch.sizes) for watch in own)
        cells = f"{real:,} | {padded:,} | {real / sum(watch.seconds for watch in own):,.0f}"
        print(f"| {name} | {cells} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, help="one paragraph a line; by default, Python's manual")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help=f"a name, or one that needs no download: {RANDOM} has distilgpt2's shape, {TINY} needs no transformers",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", help="by default 32-true on a CPU, and bf16-mixed on a GPU")
    parser.add_argument("--rows", type=int, default=8, help="in a microbatch")
    parser.add_argument("--accumulation", type=int, default=8)
    parser.add_argument("--paragraphs", type=int, help="use only the first so many")
    parser.add_argument("--rounds", type=int, help="fits of each contender: by default 1 on a CPU, and 5 on a GPU")
    parser.add_argument("--windows", type=int, help="timed updates in a fit: by default 1 on a CPU, and 4 on a GPU")
    parser.add_argument("--full-logits", action="store_true", help="do without the fused output layer, as stock does")
    parser.add_argument("--also-as-given", action="store_true", help="also time lit_loss without regrouping")
    parser.add_argument("--seed", type=int, default=0, help="of the shuffle")
    options = parser.parse_args()
    defaults = ("bf16-mixed", 5, 4) if options.device == "cuda" else ("32-true", 1, 1)
    for name, default in zip(("precision", "rounds", "windows"), defaults, strict=True):
        setattr(options, name, getattr(options, name) or default)
    return options


def main():
    options = parse_options()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rows = read_rows(options)
    order = random.Random(options.seed).sample(range(len(rows)), len(rows))
    batches = [order[start : start + options.rows] for start in range(0, len(order), options.rows)]
    count_tokens(rows, batches, options)
    with tempfile.TemporaryDirectory() as folder:
        time_training(build_model(options, folder), rows, batches, options)


if __name__ == "__main__":
    main()
