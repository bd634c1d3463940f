"""Modules and rows to verify."""

import random

import lit_loss
from tests.harness.tasks import LM, StockLM, Tokens, pad, ragged_row, row_of

_rng = random.Random(0)
RAGGED = [ragged_row(_rng) for _ in range(59)]
EQUAL = [row_of(5, _rng) for _ in range(59)]


class Stock(StockLM):
    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=len(batch["labels"]), sync_dist=True)


def scaled_by(factor):
    """A module with the mixin, whose loss is off by ``factor(K, W)``."""

    class Scaled(LM):
        def training_step(self, batch):
            return super().training_step(batch) * factor(self.trainer.accumulate_grad_batches, self.trainer.world_size)

    return Scaled


def verify(module_class=LM, rows=RAGGED, *, layout=None, **arguments):
    arguments = {"collate_fn": pad, "batch_size": 2, "accumulate_grad_batches": 3, "accelerator": "cpu"} | arguments
    arguments = arguments if layout is None else arguments | layout.trainer_arguments()
    return lit_loss.verify(Tokens(module_class).module, rows, **arguments)


def findings(report):
    """The diagnoses of each check that did not pass."""
    return {check.name: set(check.diagnoses) for check in report.checks if check.verdict != "ok"}
