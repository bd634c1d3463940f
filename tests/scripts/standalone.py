"""A program that knows only ``pytorch_lightning``. It imports that after lit_loss, and its ranks before."""

import logging
import sys

if __name__ == "__main__":
    import lit_loss

    assert "pytorch_lightning" not in sys.modules

import pytorch_lightning as pl
import torch

import lit_loss
from tests.harness.porting import ported
from tests.harness.runs import QUIET
from tests.harness.tasks import Tokens
from tests.scripts import common

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
assert "exact_ddp" in pl.strategies.StrategyRegistry


class LM(lit_loss.TokenLossMixin, pl.LightningModule):
    def __init__(self):
        super().__init__(shift=True)
        self.net = Tokens().network()

    def forward(self, input_ids):
        return self.net(input_ids)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=Tokens.learning_rate)

    def configure_callbacks(self):
        return ported(common.SavesOutcome)()


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return common.loader()

    def val_dataloader(self):
        return common.loader()


if __name__ == "__main__":
    options = {"accumulate_grad_batches": 4, "max_epochs": 1, "logger": False} | QUIET
    trainer, module = pl.Trainer(accelerator="cpu", strategy="exact_ddp_spawn", devices=2, **options), LM()
    module.trainer = trainer
    assert module.tokens_seen == 0  # which puts our progress into the Trainer that is pickled
    trainer.fit(module, Data())
