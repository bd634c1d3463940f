"""Scaled dot-product attention under a visibility, by the way that suits the device."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.attention import flex
from lit_loss.functional.attention.ragged import Documents, Group
from lit_loss.functional.attention.trial import Attention
from lit_loss.functional.attention.varlen import can_use_varlen, varlen_attention
from lit_loss.functional.attention.visibility import Visibility, sees_block


class AttentionWithin:
    """Takes and returns ``[rows, heads, length, head_width]``, with 0 at padding. All layers of a pass share one."""

    def __init__(self, visibility: Visibility) -> None:
        self._visibility = visibility
        self._flexible: Attention | None = None
        self._by_document: Attention | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        visibility = self._visibility
        if flex.can_use_flex(query):
            if self._flexible is None:
                self._flexible = flex.flexible_attention(visibility)
            try:
                return self._flexible(query, key, value)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                flex.KERNEL.give_up(error)  # a new shape is compiled anew, which the trial could not vouch for
        if torch.compiler.is_compiling() or query.is_meta:
            return _as_one_operator(query, key, value, visibility.documents, visibility.is_causal, visibility.blocks)
        if self._by_document is None:
            self._by_document = by_document(visibility)
        return self._by_document(query, key, value)


def by_document(visibility: Visibility) -> Attention:
    """For any device. It reads the documents' lengths once."""
    documents, is_causal = Documents(visibility.documents), visibility.is_causal
    grouped = _in_groups(documents, visibility)

    def attention(*parts: Tensor) -> Tensor:
        if visibility.blocks is None and can_use_varlen(*parts, is_causal=is_causal):
            return varlen_attention(documents, *parts, is_causal=is_causal)
        return grouped(*parts)

    return attention


def group_mask(group: Group, blocks: Tensor | None) -> Tensor | None:
    """``[documents, 1, 1 or width, width]``: what hides the filler and other blocks. None if there is neither."""
    real = None if group.is_real is None else group.is_real[:, None, None, :]
    if blocks is None:
        return real
    own = blocks[group.rows, group.columns][:, None]
    visible = sees_block(own[..., None], own[..., None, :])
    return visible if real is None else visible & real


def _in_groups(documents: Documents, visibility: Visibility) -> Attention:
    is_causal = visibility.is_causal  # then the filler, which comes last, needs no mask
    masks = [None if is_causal else group_mask(group, visibility.blocks) for group in documents.groups]

    def attention(index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, masks[index], is_causal=is_causal)

    return partial(documents.in_groups, attention)


# The groups' shapes depend on the data, which would break a compiled graph. An operator hides them from the compiler.


@torch.library.custom_op("lit_loss::attention_by_document", mutates_args=())
def _as_one_operator(
    query: Tensor, key: Tensor, value: Tensor, documents: Tensor, is_causal: bool, blocks: Tensor | None
) -> Tensor:
    attention = _in_groups(Documents(documents), Visibility(documents, is_causal=is_causal, blocks=blocks))
    return attention(query, key, value).contiguous()


@torch.library.custom_op("lit_loss::attention_by_document_backward", mutates_args=())
def _gradients(
    upstream: Tensor, parts: list[Tensor], documents: Tensor, is_causal: bool, blocks: Tensor | None
) -> list[Tensor]:
    attention = _in_groups(Documents(documents), Visibility(documents, is_causal=is_causal, blocks=blocks))
    return [gradient.contiguous() for gradient in torch.func.vjp(attention, *parts)[1](upstream)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *parts, documents, ctx.is_causal, blocks = inputs
    ctx.save_for_backward(*parts, documents, blocks)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    *parts, documents, blocks = ctx.saved_tensors
    return *_gradients(upstream, parts, documents, ctx.is_causal, blocks), None, None, None


_as_one_operator.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:3], value.shape[3]))
_gradients.register_fake(lambda upstream, parts, *_: [part.new_empty(part.shape) for part in parts])
_as_one_operator.register_autograd(_backward, setup_context=_save)
