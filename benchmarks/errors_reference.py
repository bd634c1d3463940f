"""What should come out in ``benchmarks.errors``, and which faults explain what did. Nothing here calls lit_loss.

An objective is Σ weight · nats over rows, and a fault is a change to those weights. So the reference, with or without
faults, is plain PyTorch in float64 on one batch.
"""

from collections import Counter
from dataclasses import dataclass
from enum import Enum
from itertools import combinations

import torch
import torch.nn.functional as F

from benchmarks.errors_task import LEARNING_RATE, collate, dataset_of, network

EXACT = 1e-5


class Fault(Enum):
    MEAN_OF_MEANS = "each microbatch's mean counts equally, whatever its tokens"
    SHORT_WINDOW = "a short window is divided by the whole accumulation"
    REPEATS = "the sampler repeats rows so that the ranks come out even"
    BATCH_MEANS = "each microbatch's mean is weighted by its rows, not its tokens"
    STEP_MEANS = "each microbatch's nats are divided by the ranks' mean tokens in that step, and weighted by its rows"


@dataclass(frozen=True)
class Figure:
    error: float  # against the reference
    faults: tuple[Fault, ...] | None  # the fewest under which the reference gives the same result; None if none do
    residual: float | None  # the error against that


def row_weights(steps, faults, *, accumulation=None, earlier=()):
    """Each row's weight in ``steps[step][rank][row]``. A repeat is a row met before, there or among ``earlier``."""
    seen, batches = set(earlier), []
    for number, step in enumerate(steps):
        for batch in step:
            new = [row for row in dict.fromkeys(batch) if row not in seen]
            seen.update(new)
            if rows := batch if Fault.REPEATS in faults else new:
                batches.append((number, rows, len(new)))
    ranks, weights = len(steps[0]), Counter()
    all_rows = [row for _, rows, _ in batches for row in rows]
    for number, rows, new_rows in batches:
        weight = 1 / tokens(all_rows)
        if Fault.MEAN_OF_MEANS in faults:
            weight = 1 / len(batches) / tokens(rows)
        if Fault.BATCH_MEANS in faults:
            weight = len(rows) / len(all_rows) / tokens(rows)
        if Fault.STEP_MEANS in faults:  # Trainer drops a repeat's share of the average, but not its loss or tokens
            step_tokens = sum(tokens(others) for step, others, _ in batches if step == number)
            weight = new_rows / len(set(all_rows)) * ranks / step_tokens
        if Fault.SHORT_WINDOW in faults:
            weight *= len(steps) / accumulation
        for row in rows:
            weights[row] += weight
    return weights


def rows_of(*windows):
    return [row for steps in windows for step in steps for batch in step for row in batch]


def tokens(rows):
    return sum(len(row) - 1 for row in rows)


def token_mean(rows):
    return dict.fromkeys(rows, 1 / tokens(rows))


def row_nats(parameters, rows):
    """The network at these parameters, and each row's nats from one batch."""
    net, batch = network().double(), collate(dataset_of(rows))
    torch.nn.utils.vector_to_parameters(parameters.clone(), net.parameters())
    labels = batch.pop("labels")
    nats = F.cross_entropy(net(**batch).logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none").sum(1)
    return net, dict(zip(rows, nats, strict=True))


def objective(nats, weights):
    return sum(weight * nats[row] for row, weight in weights.items())


def update_figure(old, new, rows, steps, **window):
    """For the update from ``old`` to ``new``, which should be that of ``rows`` and was made from ``steps``."""
    net, nats = row_nats(old, list(dict.fromkeys(rows + rows_of(steps))))

    def update(weights):
        gradients = torch.autograd.grad(objective(nats, weights), list(net.parameters()), retain_graph=True)
        return -LEARNING_RATE * torch.nn.utils.parameters_to_vector(gradients)

    expected = update(token_mean(rows))
    assert expected.norm() >= 0.01 * old.norm(), "The step is too small to show an error."
    suspects = Fault.MEAN_OF_MEANS, Fault.SHORT_WINDOW, Fault.REPEATS
    return _figure(new - old, expected, suspects, lambda faults: update(row_weights(steps, faults, **window)))


@torch.no_grad()
def perplexity_figure(parameters, found, rows, steps):
    _, nats = row_nats(parameters, rows)
    expected = objective(nats, token_mean(rows)).exp()
    suspects = Fault.REPEATS, Fault.BATCH_MEANS, Fault.STEP_MEANS
    return _figure(found, expected, suspects, lambda faults: objective(nats, row_weights(steps, faults)).exp())


def _figure(found, expected, suspects, reference_under):
    error = ((found - expected).norm() / expected.norm()).item()
    for size in range(len(suspects) + 1):
        for faults in combinations(suspects, size):
            faulty = reference_under(faults) if faults else expected
            if (residual := ((found - faulty).norm() / faulty.norm()).item()) <= EXACT:
                return Figure(error, faults, residual)
    return Figure(error, None, None)
