"""Real tokens per second on ragged paragraphs: lit_loss with packing, over stock Lightning with padded batches.

Each pair of fits makes one update of one pretrained model, on one random sample of paragraphs, in alternating
order. Both use AdamW, full logits and no dropout. The result is the median of the pairs' ratios.
"""

import argparse
import logging
import random
import statistics
import time
import warnings
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader

from lit_loss.data import TextDataModule, collate_padded
from lit_loss.data.files import read_records
from lit_loss.models import PretrainedCausalLM


class Stock(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(**batch, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


class Ours(PretrainedCausalLM):
    configure_optimizers = Stock.configure_optimizers


class Clock(L.Callback):
    def on_train_start(self, trainer, module):
        self.started = time.perf_counter()

    def on_train_end(self, trainer, module):
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.started


def seconds_to_fit(module, data, accumulation):
    clock = Clock()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"devices": 1, "max_epochs": 1, "limit_val_batches": 0, "accumulate_grad_batches": accumulation}
    L.Trainer(callbacks=clock, **options, **quiet).fit(module, data)
    return clock.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a text file with one paragraph a line, such as WikiText-2's validation split")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--global-batch", type=int, default=32, help="paragraphs in an update, and in a fit")
    parser.add_argument("--padded-batch", type=int, default=16, help="paragraphs in one of stock's microbatches")
    parser.add_argument("--max-tokens", type=int, default=512, help="tokens in one of ours")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    ours, lines = Ours(options.model, fused_head=False), [line for _, line in read_records(Path(options.path))]
    stock, ratios, tokens, totals = Stock(ours.net), [], 0, {"stock": 0.0, "ours": 0.0}
    for pair in range(-1, options.pairs):  # the first warms up
        sample = random.Random(pair).sample(lines, options.global_batch if pair >= 0 else 2)
        text = {"dataset": sample, "tokenizer_name": options.model, "val_fraction": 0, "test_fraction": 0}
        data = TextDataModule(**text, packing=True, max_length=options.max_tokens)
        data.setup("fit")
        rows = data.train_dataloader().dataset
        padded = DataLoader(rows, options.padded_batch, collate_fn=collate_padded)
        fits = {"stock": (stock, padded, len(padded)), "ours": (ours, data, len(data.train_dataloader()))}
        seconds = {name: seconds_to_fit(*fits[name]) for name in sorted(fits, reverse=pair % 2 == 0)}
        if pair >= 0:
            ratios.append(seconds["stock"] / seconds["ours"])
            tokens, totals = tokens + rows.tokens, {name: totals[name] + seconds[name] for name in totals}
            room = sum(batch["input_ids"].numel() for batch in padded)
            print(f"Pair {pair}: {rows.tokens} tokens, padded to {room}; ratio {ratios[-1]:.2f}")
    print(f"Real tokens a second: stock {tokens / totals['stock']:.0f}, lit_loss {tokens / totals['ours']:.0f}")
    print(f"Ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
