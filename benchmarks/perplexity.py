"""A pretrained model's perplexity on paragraphs in several layouts, against transformers on each paragraph alone."""

import argparse
import logging
import math
import os
import warnings
from pathlib import Path

import lightning as L
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_loss.data import TextDataModule
from lit_loss.data.files import read_records
from lit_loss.models import PretrainedCausalLM

LAYOUTS = {"padded, 1 row": {"batch_size": 1}, "padded, 7 rows": {"batch_size": 7}, "packed": {"packing": True}}


@torch.no_grad()
def reference(name, paragraphs):
    net, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    rows = [ids for text in paragraphs if (ids := tokenizer(text, return_tensors="pt").input_ids).numel() > 1]
    nats = sum(net(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    return math.exp(nats / sum(ids.numel() - 1 for ids in rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a text file with one paragraph a line, such as WikiText-2's test split")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--paragraphs", type=int, default=101)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    paragraphs = [line for _, line in read_records(Path(options.path))][: options.paragraphs]
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    quiet = dict.fromkeys(["logger", "enable_progress_bar"], False)
    trainer = L.Trainer(
        accelerator="cpu", strategy="exact_ddp" if options.ranks > 1 else "auto", devices=options.ranks, **quiet
    )
    module, found = PretrainedCausalLM(options.model), {}
    ends = AutoTokenizer.from_pretrained(options.model).num_special_tokens_to_add() > 1  # GPT-2's adds none
    text = {"tokenizer_name": options.model, "add_end_token": ends, "max_length": 1024, "val_fraction": 0}
    for name, layout in LAYOUTS.items():
        data = TextDataModule(dataset=paragraphs, test_dataset=paragraphs, **text, **layout)
        found[name] = trainer.test(module, data, verbose=False)[0]["test_perplexity"]
    if trainer.is_global_zero:
        expected = reference(options.model, paragraphs)
        print(f"transformers: {expected:.6f}")
        for name, value in found.items():
            print(f"{name}: {value:.6f}, relative error {abs(value / expected - 1):.1e}")


if __name__ == "__main__":
    main()
