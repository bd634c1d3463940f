"""The manual's uniform-noise diffusion: its bound is right, and its module is exact on every engine."""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch

from tests.harness.diffusion import TinyDenoiser, left_padded, packed, right_padded
from tests.harness.docs import blocks_in
from tests.harness.exactness import assert_updates
from tests.harness.layouts import ENGINES, ONE_DEVICE, on
from tests.harness.reference import rows_of, windows_of
from tests.harness.runs import evaluate, fit
from tests.harness.tasks import VOCAB, Task, ragged_shards


@cache
def page():
    return blocks_in("python")["uniform-diffusion#uniform-noise-diffusion"].definitions()


def noise_of(clean, time):
    return (1 - time) * torch.eye(VOCAB, dtype=torch.float64)[clean] + time / VOCAB


def quadrature(logits_of, clean):
    """The page's terms, summed over every noised row and integrated over time."""
    noised = torch.tensor(list(itertools.product(range(VOCAB), repeat=len(clean))))
    total = 0
    for node, weight in zip(*np.polynomial.legendre.leggauss(60), strict=True):
        root = (node + 1) / 2
        time = root**4  # which takes out the logarithm at t = 0
        chances = noise_of(clean, time)[torch.arange(len(clean)), noised].prod(1)
        times = torch.full(noised.shape, time, dtype=torch.float64)
        terms = page().nelbo_terms(logits_of(noised, time), clean.expand_as(noised), noised, times)
        total += 2 * weight * root**3 * (chances * terms.sum(1)).sum().item()
    return total


def test_a_constant_prediction_gives_its_cross_entropy():
    logits = torch.randn(VOCAB, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    found = quadrature(lambda noised, _: logits.expand(*noised.shape, -1), torch.tensor([3]))
    assert found == pytest.approx(-logits.log_softmax(0)[3].item(), rel=1e-8)


def test_the_bound_is_tight_for_the_true_distribution_of_two_tokens():
    """The best prediction for a position is its distribution given the other one's noised token."""
    joint = (2 * torch.randn(VOCAB**2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))).softmax(0)
    joint = joint.view(VOCAB, VOCAB)

    def best(noised, time):
        likelihoods = noise_of(noised, time)  # of each clean token, since the noise is symmetric
        return torch.stack([likelihoods[:, 1] @ joint.T, likelihoods[:, 0] @ joint], 1).log()

    assert quadrature(best, torch.tensor([3, 7])) == pytest.approx(-joint[3, 7].log().item(), rel=1e-8)


@dataclass
class Uniform(Task):
    """The page's module, around a network that also takes packs."""

    collate: object = right_padded

    def build(self):
        return TinyDenoiser(VOCAB, is_timed=True)

    def module(self):
        class Module(page().UniformDiffusion):
            def forward(self, noised, time, batch):
                self.seen.append((noised, time))
                return self.net(noised, batch["attention_mask"], batch.get("position_ids"), time)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=Uniform.learning_rate)

        module = Module()
        del module.embedding
        module.net, module.seen = self.network(), []
        return module

    def objective(self, net, rows):
        """The divergence between the two processes' rates of jumping, summed over where to."""
        total = 0
        for row in rows:
            length, scored, time = len(row["labels"]), row["labels"] != -100, row["time"][0]
            noised = row["noised"][:length]
            prediction = net(noised[None], mask_rate=time.expand(1, length))[0].softmax(-1)
            true, model = noise_of(row["input_ids"], time), (1 - time) * prediction + time / VOCAB
            true, model = (q / q.gather(1, noised[:, None]) / (VOCAB * (1 - time)) for q in (true, model))
            total = total + (true * (true / model).log() - true + model)[scored].sum()
        return total / sum((row["labels"] != -100).sum() for row in rows)


@on(*ENGINES)
def test_the_module_is_exact(layout):
    shards = ragged_shards(layout.ranks, [5, 2])
    shards[-1][1] += shards[0][0]  # copies
    windows = [rows[::-1] for rows in windows_of(shards, 3)]
    noises = fit(ONE_DEVICE, Uniform(), [windows])[0].result
    windows = [
        [row | {"noised": noised, "time": time} for row, noised, time in zip(rows, *noise, strict=True)]
        for rows, noise in zip(windows, noises, strict=True)
    ]
    task = Uniform(left_padded if layout.is_deepspeed else packed)
    assert_updates(fit(layout, task, shards, accumulate_grad_batches=3), task, windows)
    whole = evaluate(ONE_DEVICE, Uniform(), [[rows_of(shards)]])[0].result
    assert evaluate(layout, task, shards)[0].result == pytest.approx(whole, rel=1e-5)


def test_the_modules_noise_estimates_the_bound():
    ids, copies, task = torch.tensor([3, 7]), 20_000, Uniform()
    batch = {"input_ids": ids.repeat(copies, 1), "labels": ids.repeat(copies, 1), "sample_id": torch.arange(copies)}
    task.collate = lambda _: batch | {"attention_mask": torch.ones(copies, 2, dtype=torch.long)}
    net = task.network().double().requires_grad_(False)
    bound = quadrature(lambda noised, time: net(noised, mask_rate=torch.full(noised.shape, time)), ids)
    assert evaluate(ONE_DEVICE, task, [[[]]])[0].result["val_loss"] == pytest.approx(bound / 2, rel=0.04)
