"""Modules as a user would write them. The recorded pickles name these classes, so they must stay here."""

import lightning as L
import torch

from lit_loss import MaskedDiffusionMixin, TokenLossMixin


class Bigram(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Embedding(8, 3), torch.nn.Linear(3, 8))

    def forward(self, input_ids, attention_mask=None):
        return self.net(input_ids)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


class Causal(TokenLossMixin, Bigram):
    def __init__(self):
        super().__init__(shift=True)


class Denoiser(MaskedDiffusionMixin, Bigram):
    def __init__(self):
        super().__init__(mask_token_id=7)
