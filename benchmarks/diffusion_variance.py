"""How much the loss and the gradient of one fixed window vary from one draw of the noise to the next.

A pretrained encoder scores 16 rows of 32 tokens, in microbatches of 2. lit_loss trains on them with a learning rate of
0. The baselines are plain PyTorch with weight 1/t and t above 0.001: drawn independently, or stratified within each
microbatch. Every estimate takes one forward pass a row.
"""

import argparse
import logging
import random
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lit_loss.data.files import read_records
from lit_loss.data.tokenizer import HuggingFaceTokenizer
from lit_loss.models import PretrainedDiffusionLM

WINDOW, MICROBATCH = 16, 2
SMALLEST_TIME = 1e-3
RESAMPLES = 2000


class Draws:
    """The losses, and the gradient's variance summed over all parameters, by Welford's method."""

    def __init__(self, parameters):
        self.parameters, self.losses, self.squares = list(parameters), [], 0.0
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]

    def add(self, loss):
        self.losses.append(float(loss))
        share = 1 / len(self.losses)
        for parameter, mean in zip(self.parameters, self.means, strict=True):
            deviation = parameter.grad - mean
            self.squares += (1 - share) * deviation.square().sum().item()
            mean.add_(deviation, alpha=share)

    @property
    def gradient_variance(self):
        return self.squares / (len(self.losses) - 1)


class Frozen(PretrainedDiffusionLM):
    def configure_optimizers(self):
        self.draws = Draws(self.parameters())
        return torch.optim.SGD(self.parameters(), lr=0)

    def on_train_epoch_end(self):  # an epoch is one window, and its gradient is still there
        self.draws.add(self.trainer.callback_metrics["train_loss"])


def read_rows(path, model_name, length):
    """The first tokens of randomly chosen lines, between the two special tokens, which are not scored."""
    tokenizer, lines = HuggingFaceTokenizer(model_name), [line for _, line in read_records(Path(path))]
    random.Random(0).shuffle(lines)
    long_enough = (ids for ids in map(tokenizer.encode, lines) if len(ids) >= length)
    return torch.tensor([[tokenizer.start_id, *next(long_enough)[:length], tokenizer.end_id] for _ in range(WINDOW)])


def ours(module, rows, draws):
    labels = F.pad(rows[:, 1:-1], (1, 1), value=-100)
    loader = DataLoader([{"input_ids": r, "labels": t} for r, t in zip(rows, labels, strict=True)], MICROBATCH)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    L.Trainer(devices=1, accumulate_grad_batches=WINDOW // MICROBATCH, max_epochs=draws, **quiet).fit(module, loader)
    return module.draws


def baseline(module, rows, draws, strata):
    module.to("cuda" if torch.cuda.is_available() else "cpu")
    result, generator, clean = Draws(module.parameters()), torch.Generator().manual_seed(0), rows[:, 1:-1]
    for _ in range(draws):
        stratum = torch.rand(WINDOW // strata, strata, generator=generator).argsort(1).view(WINDOW, 1)
        times = SMALLEST_TIME + (1 - SMALLEST_TIME) * (stratum + torch.rand(WINDOW, 1, generator=generator)) / strata
        masked = torch.rand(clean.shape, generator=generator) < times
        noised = rows.masked_fill(F.pad(masked, (1, 1)), module.mask_token_id)
        logits = module.net(noised.to(module.device)).logits[:, 1:-1][masked]
        logits[:, module.mask_token_id] = -torch.inf
        losses = F.cross_entropy(logits, clean[masked].to(module.device), reduction="none").cpu()
        loss = (losses / times.expand_as(clean)[masked]).sum() / clean.numel()
        module.zero_grad()
        loss.backward()
        result.add(loss.detach())
    return result


def ratio_interval(losses, our_losses):
    """A 95% bootstrap interval of the ratio of two variances."""
    generator = torch.Generator().manual_seed(0)
    first, second = (x[torch.randint(len(x), (RESAMPLES, len(x)), generator=generator)] for x in (losses, our_losses))
    return (first.var(1) / second.var(1)).nanquantile(torch.tensor([0.025, 0.975])).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a text file, such as WikiText-2's validation split")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--length", type=int, default=32)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    module, rows = Frozen(options.model), read_rows(options.path, options.model, options.length)

    print("| Estimator | Mean loss | Loss variance | Times ours (95% interval) | Gradient variance | Times ours |")
    print("|---|---|---|---|---|---|")
    our = ours(module, rows, options.draws)
    our_losses = torch.tensor(our.losses)
    print(f"| lit_loss | {our_losses.mean():.3f} | {our_losses.var():.3g} | | {our.gradient_variance:.3g} | |")
    for name, strata in (("1/t, independent", 1), ("1/t, stratified within each microbatch", MICROBATCH)):
        other = baseline(module, rows, options.draws, strata)
        losses = torch.tensor(other.losses)
        lowest, highest = ratio_interval(losses, our_losses)
        print(
            f"| {name} | {losses.mean():.3f} | {losses.var():.3g} "
            f"| {losses.var() / our_losses.var():.1f} ({lowest:.1f} to {highest:.1f}) "
            f"| {other.gradient_variance:.3g} | {other.gradient_variance / our.gradient_variance:.2f} |"
        )


if __name__ == "__main__":
    main()
