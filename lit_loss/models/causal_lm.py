"""The language model that ``lit-loss fit`` trains by default."""

import math
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from lit_loss.data.tokenizer import BYTE_VOCAB_SIZE
from lit_loss.mixins import TokenLossMixin
from lit_loss.models.transformer import Transformer


class CausalLM(TokenLossMixin, LightningModule):
    """A small transformer that predicts the next token, trained by AdamW with warm-up and cosine decay.

    Args:
        vocab_size: The number of token ids. The default fits ``TextDataModule``.
        width: The size of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads.
        learning_rate: The peak learning rate.
        weight_decay: AdamW's decay, for matrices only.
        warmup_steps: The number of updates over which the learning rate rises.
    """

    def __init__(
        self,
        *,
        vocab_size: int = BYTE_VOCAB_SIZE,
        width: int = 128,
        layers: int = 2,
        heads: int = 4,
        learning_rate: float = 3e-3,
        weight_decay: float = 0.1,
        warmup_steps: int = 20,
        **kwargs: Any,
    ) -> None:
        super().__init__(shift=True, vocab_size=vocab_size, **kwargs)
        self.save_hyperparameters()
        self.learning_rate, self.weight_decay, self.warmup_steps = learning_rate, weight_decay, warmup_steps
        self.net = Transformer(vocab_size=vocab_size, width=width, layers=layers, heads=heads)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        return self.net(input_ids, attention_mask, position_ids)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # By module rather than by shape, because ZeRO-3 may have emptied the parameters already.
        matrices = [m.weight for m in self.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding)]
        others = [p for p in self.parameters() if not any(p is matrix for matrix in matrices)]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, lr=self.learning_rate, betas=(0.9, 0.95), weight_decay=self.weight_decay)
        schedule = partial(_warmup_then_cosine, self.warmup_steps, self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def _warmup_then_cosine(warmup_steps: int, total_steps: float, step: int) -> float:
    warmup = min((step + 1) / max(warmup_steps, 1), 1.0)
    progress = min(step / total_steps, 1.0) if total_steps > 0 else 0.0  # -1 for a loader of unknown length
    return warmup * (0.55 + 0.45 * math.cos(math.pi * progress))
