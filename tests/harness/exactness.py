"""Comparing a run with the reference."""

import pytest
import torch

from tests.harness.reference import network_at, sgd_update, windows_of
from tests.harness.runs import fit, flat_weights

FLOAT32, FLOAT64 = 1e-5, 1e-10
SKIPPED = None  # stands for the rows of a window that must change nothing


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def update_errors(outcome, task, windows, *, clip=None):
    steps = zip(outcome.weights[:-1], outcome.weights[1:], windows, strict=True)
    return [relative_error(new - old, sgd_update(task, old, rows, clip=clip).change) for old, new, rows in steps]


def assert_updates(outcomes, task, windows, *, clip=None, tolerance=FLOAT32):
    """Each update, and what was reported of it, is that of one batch of the window's rows, on every rank."""
    first = outcomes[0]
    assert len(first.updates) == len(windows)
    for other in outcomes[1:]:
        assert other.updates == first.updates
        assert all(map(torch.equal, other.weights, first.weights))
    for old, new, rows, logged in zip(first.weights, first.weights[1:], windows, first.updates, strict=False):
        if rows is SKIPPED:
            assert torch.equal(new, old)
            continue
        expected = sgd_update(task, old, rows, clip=clip)
        assert expected.change.norm() >= 0.01 * old.norm(), "The step is too small to show an error."
        assert not clip or expected.gradient_norm > clip, "The clipping is not active."
        assert relative_error(new - old, expected.change) <= tolerance
        if task.has_mixin:
            assert logged["train_loss"] == pytest.approx(expected.loss, rel=tolerance)
            assert logged["train_grad_norm"] == pytest.approx(expected.gradient_norm, rel=tolerance)


def assert_exact(layout, task, shards, accumulation, *, clip=None, epochs=1, tolerance=FLOAT32, **arguments):
    """Train on ``shards[rank][microbatch][row]``, check every update, and return the outcomes."""
    arguments |= {"accumulate_grad_batches": accumulation, "gradient_clip_val": clip, "max_epochs": epochs}
    outcomes = fit(layout, task, shards, **arguments)
    assert relative_error(outcomes[0].weights[0], flat_weights(network_at(task))) <= tolerance
    assert_updates(outcomes, task, windows_of(shards, accumulation) * epochs, clip=clip, tolerance=tolerance)
    return outcomes
