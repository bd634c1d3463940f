"""A contrastive update of a sentence encoder: WindowLossMixin beside plain accumulation and sentence-transformers.

Each sentence is to pick the one that follows it. Every round makes one update in each way, on the same pairs and the
same network, in the opposite order to the round before. A result is the median of the rounds' ratios.
sentence-transformers takes part if it is installed.
"""

import argparse
import itertools
import logging
import random
import re
import statistics
import time
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from benchmarks.step_time import median_and_interval
from lit_loss import WindowLossMixin
from lit_loss.functional import contrastive_loss

OURS, PLAIN, CACHED = "lit_loss", "plain accumulation", "sentence-transformers"
SCALE, MAX_TOKENS = 20.0, 64


class Plain(L.LightningModule):
    """The negatives are only the microbatch's, so this is another loss. It is the floor for the time and the memory."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def embed(self, tokens):
        hidden, mask = self.net(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        return F.normalize((hidden * mask).sum(1) / mask.sum(1))

    def training_step(self, batch):
        queries, keys = map(self.embed, batch)
        return F.cross_entropy(SCALE * queries @ keys.T, torch.arange(len(queries)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)  # so that every update starts from the same weights


class Ours(WindowLossMixin, Plain):
    def row_features(self, batch):
        return {"query": self.embed(batch[0]), "key": self.embed(batch[1])}

    def window_loss(self, features):
        return contrastive_loss(features["query"], features["key"], scale=SCALE)


class Clock(L.Callback):
    def on_train_start(self, trainer, module):
        self.started = time.process_time()

    def on_train_end(self, trainer, module):
        self.seconds = time.process_time() - self.started


def neighbouring_sentences(path):
    paragraphs = (re.split(r"(?<=[.!?])\s+", line.strip()) for line in Path(path).read_text("utf-8").splitlines())
    return [pair for sentences in paragraphs for pair in zip(sentences[::2], sentences[1::2], strict=False)]


def tokenized(tokenizer, pairs, padding=True):
    options = {"padding": padding, "truncation": True, "max_length": MAX_TOKENS, "return_tensors": "pt"}
    return [dict(tokenizer(list(sentences), **options)) for sentences in zip(*pairs, strict=True)]


# Each way makes one update, returns its CPU time without tokenizing, and leaves its gradient in the network.


def fit(module_class, net, tokenizer, rows, pairs, padding=True):
    batches = [tokenized(tokenizer, pairs[start : start + rows], padding) for start in range(0, len(pairs), rows)]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    clock = Clock()
    trainer = L.Trainer(accelerator="cpu", max_steps=1, accumulate_grad_batches=len(batches), callbacks=clock, **quiet)
    net.zero_grad()
    trainer.fit(module_class(net), DataLoader(batches, batch_size=None))
    return clock.seconds


def cached_update(model, tokenizer, rows, pairs):
    """In a bare loop, so that none of its time is a trainer's. It cuts the padding off each microbatch by itself."""
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    loss = CachedMultipleNegativesRankingLoss(model, scale=SCALE, mini_batch_size=rows)
    columns, optimizer = tokenized(tokenizer, pairs), torch.optim.SGD(model.parameters(), lr=0.0)
    model.zero_grad()
    started = time.process_time()
    loss(columns, None).backward()
    optimizer.step()
    return time.process_time() - started


def one_batch(net, tokenizer, pairs):
    net.zero_grad()
    Plain(net).training_step(tokenized(tokenizer, pairs)).backward()


def gradient_of(way, net, pairs):
    way(pairs)
    return torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None]).double()


def peak_bytes(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda event: event.start_ns())))


def load(options):
    """The network, its tokenizer, and the ways to update it."""
    tokenizer, peers = AutoTokenizer.from_pretrained(options.model), {}
    if find_spec("sentence_transformers"):
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(options.model, device="cpu")
        net, peers = model.transformers_model, {CACHED: partial(cached_update, model, tokenizer, options.rows)}
    else:
        net = AutoModel.from_pretrained(options.model)
    ways = {name: partial(fit, kind, net, tokenizer, options.rows) for name, kind in ((OURS, Ours), (PLAIN, Plain))}
    return net, tokenizer, ways | peers


def compare_gradients(net, tokenizer, ways, pairs):
    net.eval()  # the ways would draw their dropout in another order
    ours = gradient_of(ways[OURS], net, pairs)
    others = {"one batch": partial(one_batch, net, tokenizer)} | {name: ways[name] for name in ways if name != OURS}
    for name, way in others.items():
        theirs = gradient_of(way, net, pairs)
        print(f"Gradient against {name}: {(ours - theirs).norm() / theirs.norm():.1e}")
    net.train()


def compare_times(ways, samples):
    rounds = [
        {name: ways[name](pairs) for name in list(ways)[:: -1 if number % 2 else 1]}
        for number, pairs in enumerate(samples)
    ]
    print(f"Seconds an update: {statistics.median(seconds[OURS] for seconds in rounds):.3g}")
    for name in (name for name in ways if name != OURS):
        ratio = median_and_interval(seconds[OURS] / seconds[name] for seconds in rounds)
        print("Time over {}: {:.3f} (95% interval {:.3f} to {:.3f})".format(name, *ratio))


def compare_memory(net, ways, draw, options):
    """All rows are padded to one length, so that the peak does not depend on the longest microbatch."""
    for microbatches in options.memory_microbatches:
        pairs = draw(microbatches)
        peaks = {}
        for name in (OURS, PLAIN):
            net.zero_grad()  # freeing these inside the profile would lower its peak
            peaks[name] = peak_bytes(partial(ways[name], pairs, "max_length"))
        peaks["features"] = 2 * len(pairs) * net.config.hidden_size * net.dtype.itemsize
        cells = ", ".join(f"{name} {size / 2**20:.2f}" for name, size in peaks.items())
        print(f"MiB with {microbatches} microbatches: {cells}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("path", help="a text file with one paragraph a line, such as WikiText-2's validation split")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="an encoder, mean-pooled")
    parser.add_argument("--rows", type=int, default=4, help="pairs in a microbatch")
    parser.add_argument("--microbatches", type=int, default=8, help="in an update, for the gradient and the time")
    parser.add_argument("--memory-microbatches", type=int, nargs="*", default=[4, 40], help="the same, for the memory")
    parser.add_argument("--rounds", type=int, default=8, help="at least 6")
    options = parser.parse_args()
    if options.rounds < 6:
        parser.error("A 95% interval needs at least 6 rounds.")
    pairs, rng = neighbouring_sentences(options.path), random.Random(0)
    if len(pairs) < (needed := options.rows * max([options.microbatches, *options.memory_microbatches])):
        parser.error(f"An update takes {needed} pairs of sentences, but {options.path} has {len(pairs)}.")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)

    def draw(microbatches):
        return rng.sample(pairs, microbatches * options.rows)

    net, tokenizer, ways = load(options)
    compare_gradients(net, tokenizer, ways, draw(options.microbatches))  # this also warms each way up
    compare_memory(net, ways, draw, options)
    compare_times(ways, [draw(options.microbatches) for _ in range(options.rounds)])


if __name__ == "__main__":
    main()
