"""A pretrained Hugging Face encoder as a masked diffusion model."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from lit_loss.data import TextDataModule
from lit_loss.data.tokenizer import import_transformers
from lit_loss.functional.documents import document_offsets
from lit_loss.mixins import MaskedDiffusionMixin
from lit_loss.models.optimizer import adamw_with_cosine
from lit_loss.models.transformer import attention_mask_of

# Other architectures may ignore a mask or positions without a word, and block diffusion would then see its answers.
_ARCHITECTURES = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")


class PretrainedDiffusionLM(MaskedDiffusionMixin, LightningModule):
    """Fine-tunes a masked language model, with its own mask token and without dropout, as a denoiser.

    Args:
        model_name: The Hugging Face name or folder of a BERT, DistilBERT, ModernBERT, RoBERTa or XLM-RoBERTa model.
        learning_rate: The peak learning rate.
        weight_decay: AdamW's decay, for matrices only.
        warmup_steps: The number of updates over which the learning rate rises.
    """

    def __init__(
        self,
        model_name: str,
        *,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 20,
        **kwargs: Any,
    ) -> None:
        transformers = import_transformers()
        config = transformers.AutoConfig.from_pretrained(model_name)
        if config.model_type not in _ARCHITECTURES:
            raise ValueError(
                f"{model_name} has type {config.model_type}, and only {', '.join(_ARCHITECTURES)} are known to obey "
                "masks and positions. Give it a LightningModule of your own with MaskedDiffusionMixin."
            )
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        super().__init__(mask_token_id=tokenizer.mask_token_id, vocab_size=len(tokenizer), **kwargs)
        self.save_hyperparameters()
        self.model_name = model_name
        self.learning_rate, self.weight_decay, self.warmup_steps = learning_rate, weight_decay, warmup_steps
        config.update({name: 0.0 for name, value in vars(config).items() if "dropout" in name and value})
        options = {"config": config, "attn_implementation": "sdpa", "dtype": torch.get_default_dtype()}
        self.net = transformers.AutoModelForMaskedLM.from_pretrained(model_name, **options).train()

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, TextDataModule) and data.tokenizer.vocab_size != self.vocab_size:
            raise ValueError(
                f"{self.model_name} has {self.vocab_size} token ids, but the data's tokenizer has "
                f"{data.tokenizer.vocab_size}. Set the data's tokenizer_name to {self.model_name}."
            )

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        config = self.net.config
        visible: Any = attention_mask
        if position_ids is None:
            kept = torch.ones_like(input_ids) if attention_mask is None or attention_mask.ndim > 2 else attention_mask
            position_ids = document_offsets(kept != 0, None)  # so that padding on the left moves nothing
        else:
            visible = attention_mask_of(input_ids, attention_mask, position_ids, is_causal=False)
            position_ids = position_ids.expand_as(input_ids)
        if config.model_type == "modernbert" and visible is not None and visible.ndim == 4:
            # Given one whole mask, its local layers would look everywhere.
            is_near = (position_ids[:, None, :, None] - position_ids[:, None, None, :]).abs() <= config.sliding_window
            visible = {"full_attention": visible, "sliding_attention": visible & is_near}
        first_position = config.pad_token_id + 1 if config.model_type.endswith("roberta") else 0
        return self.net(input_ids, attention_mask=visible, position_ids=position_ids + first_position).logits

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_with_cosine(self, self.learning_rate, self.weight_decay, self.warmup_steps)
