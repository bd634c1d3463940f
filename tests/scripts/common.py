"""The data of the launched programs, the callback that saves their outcomes, and the check of those."""

import random
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.harness.exactness import assert_updates
from tests.harness.reference import network_at
from tests.harness.runs import Outcome, Recorder
from tests.harness.tasks import pad, ragged_row

_rng = random.Random(0)
ROWS = [ragged_row(_rng) for _ in range(21)]
WINDOWS = [ROWS[:16], ROWS[16:]]  # with 2 ranks, 2 rows a microbatch and an accumulation of 4


def loader():
    return DataLoader(ROWS, 2, collate_fn=pad)


class SavesOutcome(Recorder):
    def __init__(self, name: str = "run"):
        super().__init__(Outcome())
        self.name = name

    def on_fit_end(self, trainer, module):
        self.outcome.result = {"node": trainer.node_rank, "strategy": type(trainer.strategy).__name__}
        torch.save(vars(self.outcome) | {"logged": {}}, f"{self.name}_{trainer.global_rank}.pt")


def saved_outcomes(name="run"):
    return [Outcome(**torch.load(path, weights_only=False)) for path in sorted(Path().glob(f"{name}_?.pt"))]


def assert_both_ranks_are_exact(name, task, *, clip=None):
    outcomes = saved_outcomes(name)
    assert len(outcomes) == 2
    assert_updates(outcomes, task, WINDOWS, clip=clip)
    perplexity = task.perplexity(network_at(task, outcomes[0].weights[-1]), ROWS)
    assert [outcome.validations[-1]["val_perplexity"] for outcome in outcomes] == [pytest.approx(perplexity)] * 2
    return outcomes
