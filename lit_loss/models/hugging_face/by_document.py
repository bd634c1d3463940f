"""Running a Hugging Face model so that its attention goes document by document.

The model has an attention implementation of ours for the length of one call. So its config, as it is exported or
pickled, and every other call, such as those of ``generate``, keep the implementation that it was loaded with.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.attention.visibility import PADDING, Visibility, is_worth_taking_apart
from lit_loss.models.hugging_face.attention_interface import (
    DeferredMask,
    attention_of,
    configs_of,
    own_attention,
    registered,
    set_attention,
)
from lit_loss.models.hugging_face.inputs import ROW_KEYS, inputs_of, is_per_token, unwrapped
from lit_loss.models.hugging_face.loading import one_layer_of_each_kind
from lit_loss.models.hugging_face.pack_attention import Pack, attend_in_pack, is_flash, with_padding_as
from lit_loss.network.probing import differ, probing
from lit_loss.patches import Patches, require
from lit_loss.strategies.weights.unread import peeking

_SUFFIX = "_by_document"  # after the name of the model's own implementation
_MASKED = ("sdpa", "eager")  # the implementations that take a mask over all pairs of tokens
_CHECKPOINTER = "_gradient_checkpointing_func"  # where transformers' layers keep the function that checkpoints them
# Any other tensor is meant for a special kernel, such as the keys that a sparse layer has chosen. A model passes
# those in place of a mask under an implementation that it doesn't know. The trial is too short for the choice to show.
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}
_TRIED_LENGTHS = (5, 2, 3)  # the last two share a group
_COSTLY_LENGTH, _COSTLY_RATIO = 2048, 4

_current_pack: ContextVar[Pack | None] = ContextVar("pack", default=None)


def implementation_of(net: Any) -> str:
    return attention_of(net.config.get_text_config())


def takes_whole_masks(implementation: str) -> bool:
    return implementation.startswith(_MASKED)


def in_own_form(net: Any, mask: Any) -> Any:
    """Eager attention adds a mask over all pairs to its scores, whatever the mask's type."""
    if mask is None or mask.ndim != 4 or mask.dtype != torch.bool or not implementation_of(net).startswith("eager"):
        return mask
    return torch.zeros_like(mask, dtype=net.dtype).masked_fill(~mask, torch.finfo(net.dtype).min)


def call_by_document(net: Any, pack: Pack, /, **inputs: Any) -> Any:
    """The model's output on this pack."""
    with _attending(net, pack):
        output = net(**inputs)
    _switch_in_backward(net, output.logits)
    return output


def call_causal_model(
    net: Any, name: str, inputs: Mapping[str, Any], *, given_mask: Tensor | None, is_tried: bool, **options: Any
) -> Any:
    """The output for inputs that are laid out.

    ``given_mask`` is the batch's ``attention_mask`` from before that, and ``is_tried`` is what
    :func:`can_attend_by_document` found.
    """
    if (pack := _causal_pack(net, inputs, given_mask)) is None:
        return net(**inputs, **options)
    if is_flash(implementation_of(net)):
        return net(**inputs, **options, **pack.flash_options())
    others = ((key, value) for key, value in inputs.items() if key not in ROW_KEYS)  # which the trial did not have
    if is_tried and all(is_per_token(key, value, inputs["input_ids"]) and not value.any() for key, value in others):
        return call_by_document(net, pack, **inputs, **options)
    warn_if_costly(name, pack)
    return net(**inputs, **options)


def can_attend_by_document(net: Any, *, is_causal: bool) -> bool:
    """Whether the model gives a pack the same outputs that way. That is tried rather than looked up."""
    if implementation_of(net) not in _MASKED or "position_ids" not in inputs_of(net) or net.config.output_attentions:
        return False
    if implementation_of(net) == "eager" and getattr(net.config, "reorder_and_upcast_attn", False):
        return False  # GPT-2 would stop casting its scores up, which shows only once they overflow in half precision
    columns = torch.arange(max(_TRIED_LENGTHS), device=net.device).expand(len(_TRIED_LENGTHS), -1)
    kept = columns < columns.new_tensor(_TRIED_LENGTHS)[:, None]
    padded = {"input_ids": 4 + (columns + kept.sum(1, keepdim=True)) % 7, "position_ids": columns}
    packed = {key: values[kept][None] for key, values in padded.items()}
    ids, positions = packed.values()
    pack = Pack(Visibility.of(ids, None, positions, is_causal=is_causal), None if is_causal else positions)
    # A causal model finds the documents by itself. An encoder can only be told of padding.
    others = {"use_cache": False} if is_causal else {"attention_mask": torch.ones_like(ids)}
    # Some layers need those that are skipped, as when they share their keys. Then the whole model is tried.
    for layers in (one_layer_of_each_kind(net), nullcontext()):
        own = None
        with suppress(Exception), peeking(net.parameters()), probing(net), layers:
            own = net(**packed, **others).logits[0] if is_causal else net(**padded, attention_mask=kept).logits[kept]
            found = call_by_document(net, pack, **packed, **others).logits[0]
            is_understood = pack.was_attended and pack.tensor_options <= _KNOWN_TENSORS
            return is_understood and not differ(net, found, own, is_same_shape=False)
        if own is not None:  # only our way failed, as with a model that reads its mask itself
            break
    return False


def warn_if_costly(name: str, pack: Pack) -> None:
    """For a pack that the model will attend over as a whole."""
    documents = pack.documents
    if documents.shape[1] > max(_COSTLY_LENGTH, _COSTLY_RATIO * documents.longest):
        warnings.warn(
            f"{name} cannot attend document by document, so its time and memory grow with the square of a pack's "
            "length. The results are exact. For speed, make the packs shorter and accumulate more of them.",
            stacklevel=1,
        )


@torch.compiler.disable
def _causal_pack(net: Any, inputs: Mapping[str, Any], given_mask: Tensor | None) -> Pack | None:
    """The rows' documents, if the model's attention has a use for them."""
    ids, positions, own = inputs["input_ids"], inputs.get("position_ids"), implementation_of(net)
    if positions is None or positions.ndim != 2 or "attention_mask" in inputs or ids.is_meta:
        return None
    takes_lengths = is_flash(own) and inspect.getfullargspec(inspect.unwrap(type(unwrapped(net)).forward)).varkw
    if not (takes_lengths or (takes_whole_masks(own) and is_worth_taking_apart(ids))):
        return None
    documents, length = Visibility.of(ids, None, positions, is_causal=True).documents, ids.shape[1]
    # The lengths that flash attention is handed must cover the whole rows, so there the padding is one last document.
    pack = Pack(Visibility(with_padding_as(length - 1 if takes_lengths else PADDING, documents, given_mask)))
    return pack if (pack.documents.lengths == length).sum() < len(ids) else None


@torch.compiler.disable
def _attending(net: Any, pack: Pack) -> Patches:
    configs = configs_of(net)
    patches = _with_our_attention(configs)
    patches.callback(_current_pack.reset, _current_pack.set(pack))
    for layer in (layer for layer in net.modules() if _CHECKPOINTER in vars(layer)):
        patches.wrap(layer, _CHECKPOINTER, partial(_checkpointed, configs))
    return patches


def _with_our_attention(configs: list[Any]) -> Patches:
    patches = Patches()
    for config in configs:
        if not (own := attention_of(config)).endswith(_SUFFIX):
            patches.callback(set_attention, config, config._attn_implementation)
            set_attention(config, registered(own, _SUFFIX, _attention, _deferred_mask))
    return patches


def _checkpointed(
    configs: list[Any], checkpoint: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The backward pass runs the layer again, after the call has ended."""

    def forward_with_our_attention(*args: Any, **kwargs: Any) -> Any:
        with _with_our_attention(configs):
            return forward(*args, **kwargs)

    return checkpoint(forward_with_our_attention, *args, **kwargs)


@torch.compiler.disable
def _switch_in_backward(net: Any, logits: Tensor) -> None:
    """For layers that the user checkpoints in a way of their own, the whole backward pass gets our attention.

    That would not do for transformers' checkpointing, which goes with ``compile``: a compiled layer of another, short
    microbatch in the same backward pass would be recomputed by another graph than it ran with.
    """

    def switch(_: Tensor) -> None:
        patches = _with_our_attention(configs_of(net))
        at_end = partial(patches.close)
        weakref.finalize(at_end, patches.close)  # a backward pass that fails drops its callbacks
        require(torch.autograd.Variable, "_execution_engine").queue_callback(at_end)

    is_checkpointed = net.training and any(vars(layer).get("gradient_checkpointing") for layer in net.modules())
    if logits.requires_grad and not is_checkpointed:
        logits.register_hook(switch)


@torch.compiler.disable
def _deferred_mask(own: str, /, **arguments: Any) -> Any:
    """A call from another thread or a backward pass may find our attention in place. It gets the usual mask."""
    mask = DeferredMask(own, arguments, _current_pack.get())
    return mask.build(**arguments) if mask.pack is None else mask


@torch.compiler.disable
def _attention(
    own: str, layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, Any]:
    attend = own_attention(own, layer)
    if (pack := _current_pack.get()) is not None:
        pack.tensor_options.update(name for name, value in options.items() if isinstance(value, Tensor))
    if not isinstance(attention_mask, DeferredMask):
        return attend(query, key, value, attention_mask, **options)
    attended = attend_in_pack(own, attend, attention_mask, attention_mask.pack, options, query, key, value)
    return attended.transpose(1, 2).contiguous(), None
