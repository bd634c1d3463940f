"""What the modules share whose Hugging Face model looks both ways: an encoder, or a decoder that is made to."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.attention.visibility import Visibility, is_worth_taking_apart
from lit_loss.functional.documents import attention_mask_of, document_offsets
from lit_loss.models.hugging_face.block_cache import cached_inputs
from lit_loss.models.hugging_face.by_document import (
    call_by_document,
    implementation_of,
    takes_whole_masks,
    warn_if_costly,
)
from lit_loss.models.hugging_face.pack_attention import Pack, is_flash
from lit_loss.models.hugging_face.reach import Reach
from lit_loss.models.hugging_face.sequence_parallel import call_on_slice, whole_inputs
from lit_loss.models.hugging_face.source import Source
from lit_loss.models.pretrained import PretrainedModule
from lit_loss.network.cache import KeyValueCache
from lit_loss.parallel.sequence import SequenceSlice
from lit_loss.strategies.weights.unread import read_under_transforms

# Each numbers its positions and narrows its attention in its own way, which `forward` must know.
ENCODERS = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")


class BothWaysModule(PretrainedModule):
    """A token sees its whole document, or what a mask over all pairs shows it, as far as each layer reaches."""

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
        key_value_cache: KeyValueCache | None = None,
    ) -> Tensor:
        read_under_transforms(self)
        if self._own_code is not None:
            return self._own_code(self.net, input_ids, attention_mask, position_ids)
        ids, mask, positions = input_ids, attention_mask, position_ids
        if sequence_slice is not None:
            ids, mask, positions = whole_inputs(sequence_slice)
        if positions is None:
            kept = torch.ones_like(ids) if mask is None or mask.ndim > 2 else mask
            places = document_offsets(kept != 0, None)  # so that padding on the left moves nothing
        else:
            places = positions.expand_as(ids)
        pack = self._pack_of(ids, mask, positions, places)
        inputs: dict[str, Any] = {"input_ids": input_ids, "position_ids": places + self._first_position}
        if key_value_cache is not None:
            inputs |= cached_inputs(self.net, self._reach, key_value_cache, mask, places)
        elif pack is None:
            inputs["attention_mask"] = self._whole_mask(ids, mask, positions, places)
        else:
            inputs["attention_mask"] = torch.ones_like(input_ids)
        if hasattr(self.net.config, "type_vocab_size"):
            inputs["token_type_ids"] = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        return self._call_net(inputs, pack, sequence_slice).logits

    def _call_net(self, inputs: dict[str, Any], pack: Pack | None, part: SequenceSlice | None) -> Any:
        """The model's output. With a ``pack``, attention goes by its documents and the mask hides nothing."""
        if part is not None:
            return call_on_slice(self.net, part, None, pack, **inputs)
        return self.net(**inputs) if pack is None else call_by_document(self.net, pack, **inputs)

    @cached_property
    def _reach(self) -> Reach:
        return Reach.of_encoder(self.net.config)

    def _reads_visibility(self) -> bool:
        if self._own_code is not None:
            return not self._own_code.keeps_noise
        return self._attends_by_document and takes_whole_masks(implementation_of(self.net))

    def _pack_of(
        self, ids: Tensor, mask: Tensor | Visibility | None, positions: Tensor | None, places: Tensor
    ) -> Pack | None:
        """The rows' documents, if attention is to go by them."""
        if isinstance(mask, Visibility):
            return _pack(mask, places, self._is_causal)
        if (mask is not None and mask.ndim > 2) or ids.is_meta:
            return None
        if mask is None and positions is None and not self._is_causal:
            return None
        needs_lengths = positions is not None and is_flash(implementation_of(self.net))  # which takes no mask of pairs
        if not (needs_lengths or is_worth_taking_apart(ids)):
            return None
        pack = _pack(Visibility.of(ids, mask, positions, is_causal=False), places, self._is_causal)
        if needs_lengths or self._reads_visibility():
            return pack
        warn_if_costly(self.model_name, pack)
        return None

    def _whole_mask(self, ids: Tensor, mask: Tensor | None, positions: Tensor | None, places: Tensor) -> Any:
        if mask is None and self._is_causal:  # left to itself, a decoder would look only to the left
            mask = torch.ones_like(ids)
        if positions is not None or self._is_causal:
            mask = attention_mask_of(ids, mask, positions, is_causal=False)
        return mask if mask is None or mask.ndim != 4 else self._reach.masks(self.net, mask, places, places)


@torch.compiler.disable
def _pack(visibility: Visibility, positions: Tensor, mirrors_rule: bool) -> Pack:
    return Pack(visibility, positions, mirrors_rule=mirrors_rule)


def source_of(model_name: str, options: dict[str, Any]) -> Source:
    """The source that a module with these arguments will load."""
    is_trusted = options.get("trust_remote_code", False)
    return Source.find(model_name, options.get("revision"), is_trusted, options.get("from_pretrained_kwargs"))
