"""Pretrained Hugging Face encoders as masked language models."""

from typing import Any

from lit_loss.data import TextDataModule
from lit_loss.mixins import TokenLossMixin
from lit_loss.models.pretrained_both_ways import ENCODERS, BothWaysModule, source_of
from lit_loss.models.pretrained_diffusion import PretrainedDiffusionLM  # noqa: F401  (version 0.1 pickled it from here)


class PretrainedMaskedLM(TokenLossMixin, BothWaysModule):
    """Fine-tunes an encoder on batches that a collator has masked, with the clean tokens as ``labels``.

    Args:
        model_name: The model's name or folder, which must also hold its tokenizer. It is a BERT, DistilBERT,
            ModernBERT, RoBERTa or XLM-RoBERTa model.
    """

    def __init__(self, model_name: str, **kwargs: Any) -> None:
        model_name = str(model_name)
        if (architecture := source_of(model_name, kwargs).config().model_type) not in ENCODERS:
            raise ValueError(
                f"{model_name} has type {architecture}, and only {', '.join(ENCODERS)} are known to obey masks and "
                "positions. Give it a LightningModule of your own, with one of the mixins."
            )
        super().__init__(model_name=model_name, shift=False, **kwargs)
        self.save_hyperparameters(ignore="head_kernel")  # a function would keep the checkpoint from loading
        self._take_softcap()

    def setup(self, stage: str) -> None:
        if isinstance(getattr(self.trainer, "datamodule", None), TextDataModule):
            raise ValueError(
                "TextDataModule masks nothing, so PretrainedMaskedLM would see its answers. Use PretrainedDiffusionLM, "
                "which masks rows itself: biased_rate_range=(0.15, 0.15) keeps to BERT's rate."
            )
        super().setup(stage)

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        self._meet_engine()
