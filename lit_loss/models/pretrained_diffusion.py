"""A pretrained Hugging Face model as a masked diffusion model: an encoder as it is, or a causal model converted."""

from typing import Any

from lit_loss.mixins import MaskedDiffusionMixin
from lit_loss.models.hugging_face.reach import Reach
from lit_loss.models.hugging_face.whole_model import auto_class_for
from lit_loss.models.pretrained_both_ways import ENCODERS, BothWaysModule, source_of


class PretrainedDiffusionLM(MaskedDiffusionMixin, BothWaysModule):
    """Fine-tunes a Hugging Face model as a denoiser. A causal model is made to look both ways, or by blocks.

    Args:
        model_name: The name or folder of a causal model, or of a BERT, DistilBERT, ModernBERT, RoBERTa or XLM-RoBERTa
            model. It must also hold the tokenizer.
        mask_token_id: The id that hides a token. By default the model's own mask token, or else a new one.
    """

    def __init__(self, model_name: str, *, mask_token_id: int | None = None, **kwargs: Any) -> None:
        model_name = str(model_name)
        source = source_of(model_name, kwargs)
        config, tokenizer = source.config(), source.tokenizer()
        self._is_causal = config.model_type not in ENCODERS
        choices = (mask_token_id, tokenizer.mask_token_id, getattr(config, "mask_token_id", None), len(tokenizer))
        mask_id = next(choice for choice in choices if choice is not None)
        super().__init__(model_name=model_name, mask_token_id=mask_id, vocab_size=len(tokenizer), **kwargs)
        self.save_hyperparameters(ignore="head_kernel")  # a function would keep the checkpoint from loading
        self._take_softcap()
        if self._is_causal:
            self._convert()

    def _convert(self) -> None:
        """Make a causal model a denoiser."""
        self._reach = Reach.of_decoder(self.net.config.get_text_config())
        self._add_tokens([self.mask_token_id])

    def _auto_class_for(self, config: Any) -> str:
        return auto_class_for(config, self.model_name, multimodal=False) if self._is_causal else self._auto_class

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        self._meet_engine()
