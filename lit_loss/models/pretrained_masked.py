"""Pretrained Hugging Face encoders, as masked language models and as masked diffusion models."""

from typing import Any

import torch
from torch import Tensor

from lit_loss.data import TextDataModule
from lit_loss.functional.attention.visibility import Visibility, is_worth_taking_apart
from lit_loss.functional.documents import attention_mask_of, document_offsets
from lit_loss.mixins import MaskedDiffusionMixin, TokenLossMixin
from lit_loss.models.hugging_face.by_document import (
    call_by_document,
    implementation_of,
    in_own_form,
    takes_whole_masks,
    warn_if_costly,
)
from lit_loss.models.hugging_face.pack_attention import Pack, is_flash
from lit_loss.models.hugging_face.sequence_parallel import call_on_slice, whole_inputs
from lit_loss.models.hugging_face.source import Source
from lit_loss.models.pretrained import PretrainedModule
from lit_loss.parallel.sequence import SequenceSlice
from lit_loss.strategies.weights.unread import read_under_transforms

# Each numbers its positions and narrows its attention in its own way, which `forward` must know.
_ARCHITECTURES = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")


class _Encoder(PretrainedModule):
    _auto_class = "AutoModelForMaskedLM"
    _is_causal = False

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        sequence_slice: SequenceSlice | None = None,
    ) -> Tensor:
        read_under_transforms(self)
        own_ids, config = input_ids, self.net.config
        if sequence_slice is not None:
            input_ids, attention_mask, position_ids = whole_inputs(sequence_slice)
        pack = self._pack_of(input_ids, attention_mask, position_ids)
        visible = (
            self._whole_mask(input_ids, attention_mask, position_ids) if pack is None else torch.ones_like(own_ids)
        )
        if position_ids is None:
            kept = torch.ones_like(input_ids) if attention_mask is None or attention_mask.ndim > 2 else attention_mask
            position_ids = document_offsets(kept != 0, None)  # so that padding on the left moves nothing
        inputs = {"input_ids": own_ids, "attention_mask": visible}
        inputs["position_ids"] = position_ids.expand_as(input_ids) + self._first_position
        if hasattr(config, "type_vocab_size"):
            inputs["token_type_ids"] = torch.zeros_like(own_ids) if token_type_ids is None else token_type_ids
        if sequence_slice is not None:
            return call_on_slice(self.net, sequence_slice, None, pack, **inputs).logits
        return (self.net(**inputs) if pack is None else call_by_document(self.net, pack, **inputs)).logits

    def _reads_visibility(self) -> bool:
        return self._attends_by_document and takes_whole_masks(implementation_of(self.net))

    def _pack_of(self, input_ids: Tensor, mask: Tensor | Visibility | None, positions: Tensor | None) -> Pack | None:
        """The rows' documents, if attention is to go by them."""
        if isinstance(mask, Visibility):
            return _pack(mask, positions)
        if (mask is None and positions is None) or (mask is not None and mask.ndim > 2) or input_ids.is_meta:
            return None
        needs_lengths = positions is not None and is_flash(implementation_of(self.net))  # which takes no mask of pairs
        if not (needs_lengths or is_worth_taking_apart(input_ids)):
            return None
        pack = _pack(Visibility.of(input_ids, mask, positions, is_causal=False), positions)
        if needs_lengths or self._reads_visibility():
            return pack
        warn_if_costly(self.model_name, pack)
        return None

    def _whole_mask(self, input_ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> Any:
        config = self.net.config
        visible = mask if positions is None else attention_mask_of(input_ids, mask, positions, is_causal=False)
        if config.model_type != "modernbert" or visible is None or visible.ndim != 4:
            return in_own_form(self.net, visible)
        # Given one whole mask, its local layers would look everywhere.
        positions = torch.arange(input_ids.shape[1], device=input_ids.device) if positions is None else positions
        positions = positions.expand_as(input_ids)
        is_near = (positions[:, None, :, None] - positions[:, None, None, :]).abs() <= config.sliding_window
        masks = {"full_attention": visible, "sliding_attention": visible & is_near}
        return {kind: in_own_form(self.net, mask) for kind, mask in masks.items()}


@torch.compiler.disable
def _pack(visibility: Visibility, positions: Tensor | None) -> Pack:
    documents = visibility.documents
    positions = torch.arange(documents.shape[1], device=documents.device) if positions is None else positions
    return Pack(visibility, positions.expand_as(documents))


class PretrainedDiffusionLM(MaskedDiffusionMixin, _Encoder):
    """Fine-tunes a BERT, DistilBERT, ModernBERT, RoBERTa or XLM-RoBERTa model as a denoiser, with its own mask token.

    Args:
        model_name: The model's name or folder, which must also hold its tokenizer.
    """

    def __init__(self, model_name: str, **kwargs: Any) -> None:
        model_name = str(model_name)
        tokenizer = _checked_source(model_name, kwargs).tokenizer()
        super().__init__(
            model_name=model_name, mask_token_id=tokenizer.mask_token_id, vocab_size=len(tokenizer), **kwargs
        )
        self.save_hyperparameters(ignore="head_kernel")  # a function would keep the checkpoint from loading
        self._take_softcap()

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        self._meet_engine()


class PretrainedMaskedLM(TokenLossMixin, _Encoder):
    """Fine-tunes an encoder on batches that a collator has masked, with the clean tokens as ``labels``.

    Args:
        model_name: The model's name or folder, which must also hold its tokenizer. The architectures are those of
            ``PretrainedDiffusionLM``.
    """

    def __init__(self, model_name: str, **kwargs: Any) -> None:
        model_name = str(model_name)
        _checked_source(model_name, kwargs)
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


def _checked_source(model_name: str, options: dict[str, Any]) -> Source:
    is_trusted = options.get("trust_remote_code", False)
    source = Source.find(model_name, options.get("revision"), is_trusted, options.get("from_pretrained_kwargs"))
    architecture = source.config().model_type
    if architecture not in _ARCHITECTURES:
        raise ValueError(
            f"{model_name} has type {architecture}, and only {', '.join(_ARCHITECTURES)} are known to obey masks and "
            "positions. Give it a LightningModule of your own, with one of the mixins."
        )
    return source
