"""A user's own LightningCLI script."""

import lightning as L
from lightning.pytorch.cli import LightningCLI

from lit_loss import TokenLossMixin
from tests.harness.tasks import VOCAB, Tokens
from tests.scripts.common import loader


class MyLM(TokenLossMixin, L.LightningModule):
    def __init__(self, **kwargs):
        super().__init__(shift=True, vocab_size=VOCAB, **kwargs)
        self.net = Tokens().network()

    def forward(self, input_ids):
        return self.net(input_ids)


class MyData(L.LightningDataModule):
    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader()


if __name__ == "__main__":
    LightningCLI(MyLM, MyData)
