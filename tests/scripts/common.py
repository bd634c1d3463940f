"""The data of the launched programs, and the callback that saves their outcomes."""

import random
from pathlib import Path

import torch
from torch.utils.data import DataLoader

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
