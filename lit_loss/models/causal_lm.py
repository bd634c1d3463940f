"""The language model that ``lit-loss fit`` trains by default."""

from typing import Any

from lit_loss.data.tokenizer import BYTE_VOCAB_SIZE
from lit_loss.mixins import TokenLossMixin
from lit_loss.models.small import SmallModule
from lit_loss.models.transformer import Transformer


class CausalLM(TokenLossMixin, SmallModule):
    """A small transformer that predicts the next token, trained by AdamW with warm-up and cosine decay.

    Args:
        vocab_size: The number of token ids. The default fits ``TextDataModule``.
        width: The size of the hidden states.
        layers: The number of transformer blocks.
        heads: The number of attention heads.
        learning_rate: The peak learning rate.
        weight_decay: The optimizer's decay, for matrices only.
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
        self.save_hyperparameters(ignore="head_kernel")  # a function would keep the checkpoint from loading
        self.learning_rate, self.weight_decay, self.warmup_steps = learning_rate, weight_decay, warmup_steps
        self.net = Transformer(vocab_size=vocab_size, width=width, layers=layers, heads=heads)
