"""The shipped transformer as a masked diffusion model."""

from typing import Any

from lit_loss.data.tokenizer import BYTE_VOCAB_SIZE
from lit_loss.mixins import MaskedDiffusionMixin
from lit_loss.models.small import SmallModule
from lit_loss.models.transformer import Transformer


class DiffusionLM(MaskedDiffusionMixin, SmallModule):
    """A small transformer that looks both ways and fills in masks. Its mask id is ``vocab_size``.

    Its positions are relative, so it cannot tell them apart in a row of nothing but masks. Start each row with a token
    that is not scored, as ``TextDataModule`` does.

    Args:
        vocab_size: The number of token ids, without the mask. The default fits ``TextDataModule``.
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
        super().__init__(mask_token_id=vocab_size, vocab_size=vocab_size, **kwargs)
        self.save_hyperparameters(ignore="head_kernel")  # a function would keep the checkpoint from loading
        self.learning_rate, self.weight_decay, self.warmup_steps = learning_rate, weight_decay, warmup_steps
        self.net = Transformer(
            vocab_size=vocab_size, width=width, layers=layers, heads=heads, is_causal=False, extra_ids=1
        )
