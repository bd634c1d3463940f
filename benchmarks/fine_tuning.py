"""Scored tokens per second in fine-tuning: lit_loss beside stock Lightning and Hugging Face's Trainer.

A pair is a paragraph cut at a random word into a prompt and a completion, and only the completion is scored. In each
round every trainer makes one update of the same model on the same random pairs, with AdamW and no dropout, in the
opposite order to the round before. A result is the median of the rounds' ratios.
"""

import argparse
import logging
import random
import statistics
import tempfile
import warnings
from pathlib import Path

import transformers
from torch.utils.data import DataLoader

from benchmarks.step_time import median_and_interval
from benchmarks.throughput import Clock, Ours, Stock, seconds_to_fit
from lit_loss.data import TextDataModule, collate_padded
from lit_loss.data.files import read_records


class TrainerClock(Clock, transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        super().on_train_start(None, model)

    def on_step_end(self, args, state, control, model, **_):
        super().on_train_end(None, model)

    def on_train_end(self, *args, **kwargs):
        pass


def seconds_in_trainer(net, rows, collator):
    """With the Trainer's default of 8 rows a microbatch."""
    clock = TrainerClock()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, num_train_epochs=1, learning_rate=1e-5, **quiet)
        arguments.gradient_accumulation_steps = -(-len(rows) // arguments.per_device_train_batch_size)
        trainer = transformers.Trainer(net, arguments, collator, rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return clock.seconds


def pair_of(paragraph, rng):
    words = paragraph.split()
    cut = rng.randrange(1, len(words))
    return {"prompt": " ".join(words[:cut]), "completion": " " + " ".join(words[cut:])}


def run_round(ours, pairs, options, *, is_reversed):
    """The number of scored tokens, and each trainer's seconds."""
    text = {"dataset": pairs, "tokenizer_name": options.model, "val_fraction": 0, "test_fraction": 0}
    data = TextDataModule(**text, packing=True, max_length=options.max_tokens)
    data.setup("fit")
    dataset, tokenizer = data.train_dataloader().dataset, transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [{key: dataset[index][key].tolist() for key in ("input_ids", "labels")} for index in range(len(dataset))]
    padded = DataLoader(rows, options.padded_batch, collate_fn=collate_padded)
    padding, flattening = transformers.DataCollatorForSeq2Seq(tokenizer), transformers.DataCollatorWithFlattening()
    fits = {
        "lit_loss, packed and fused": lambda: seconds_to_fit(ours, data, len(data.train_dataloader())),
        "Stock Lightning, padded": lambda: seconds_to_fit(Stock(ours.net), padded, len(padded)),
        "Trainer, padded": lambda: seconds_in_trainer(ours.net, rows, padding),
        "Trainer, padding-free": lambda: seconds_in_trainer(ours.net, rows, flattening),
    }
    seconds = {name: fits[name]() for name in list(fits)[:: -1 if is_reversed else 1]}
    room = sum(batch["input_ids"].numel() for batch in padded)
    print(f"{dataset.scored_tokens} of {dataset.tokens} tokens scored, padded to {room}: {seconds}")
    return dataset.scored_tokens, {name: seconds[name] for name in fits}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a text file with one paragraph a line, such as WikiText-2's validation split")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=6, help="at least 6")
    parser.add_argument("--global-batch", type=int, default=32, help="pairs in an update")
    parser.add_argument("--padded-batch", type=int, default=8, help="pairs in one of stock Lightning's microbatches")
    parser.add_argument("--max-tokens", type=int, default=512, help="tokens in one of ours")
    options = parser.parse_args()
    if options.rounds < 6:
        parser.error("A 95% interval needs at least 6 rounds.")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    ours = Ours(options.model)
    paragraphs = [line for _, line in read_records(Path(options.path)) if len(line.split()) > 1]
    rounds = []
    for number in range(-1, options.rounds):  # the first warms up
        rng = random.Random(number)
        pairs = [pair_of(text, rng) for text in rng.sample(paragraphs, options.global_batch if number >= 0 else 2)]
        rounds.append(run_round(ours, pairs, options, is_reversed=number % 2 == 0))
    tokens, seconds = zip(*rounds[1:], strict=True)
    print("| Trainer | Scored tokens a second | lit_loss over it (95% interval) |")
    for name in seconds[0]:
        ratio = median_and_interval(times[name] / next(iter(times.values())) for times in seconds)
        speed = statistics.fmean(tokens) / statistics.fmean(times[name] for times in seconds)
        print("| {} | {:.0f} | {:.2f} ({:.2f} to {:.2f}) |".format(name, speed, *ratio))


if __name__ == "__main__":
    main()
