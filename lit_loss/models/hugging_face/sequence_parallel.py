"""Running a Hugging Face model on one slice of the rows, with attention across the slices.

The model gets an attention implementation of ours, which exchanges the slices and then calls the one that it had, with
the mask of the whole rows or, on long rows, document by document. What that needs is among the call's arguments, so
gradient checkpointing keeps it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.data.extras import import_extra
from lit_loss.functional.attention.visibility import PADDING, Visibility, is_worth_taking_apart
from lit_loss.models.hugging_face.attention_interface import (
    DeferredMask,
    attention_of,
    configs_of,
    own_attention,
    registered,
    set_attention,
)
from lit_loss.models.hugging_face.by_document import implementation_of, takes_whole_masks
from lit_loss.models.hugging_face.inputs import ROW_KEYS
from lit_loss.models.hugging_face.pack_attention import Pack, attend_in_pack, is_flash, with_padding_as
from lit_loss.parallel.sequence import SequenceSlice
from lit_loss.patches import Patches

_SUFFIX = "_across_slices"  # after the name of the model's own implementation
_SINKS = "s_aux"  # transformers' keyword for attention sinks, one for each head


def attend_across_slices(net: nn.Module) -> None:
    """From now on the model can be given to :func:`call_on_slice`. Other calls give what they gave before."""
    for config in configs_of(net):
        if not (own := attention_of(config)).endswith(_SUFFIX):
            set_attention(config, registered(own, _SUFFIX, _attention, _deferred_mask))


def attends_across_slices(net: Any) -> bool:
    return str(net.config._attn_implementation).endswith(_SUFFIX)


def whole_inputs(part: SequenceSlice) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The ids, the mask and the positions of the rows that this is a slice of."""
    return part.whole["input_ids"], part.whole.get("attention_mask"), part.whole.get("position_ids")


def check_only_text(inputs: Mapping[str, Any]) -> None:
    """An image's tokens may lie in several slices, and a model may build its masks from other inputs."""
    if others := [name for name in inputs if name not in ROW_KEYS]:
        raise ValueError(
            f"The batch has `{others[0]}`, but sequence parallelism gives the model only {', '.join(ROW_KEYS)}. "
            "Leave it out of the batch, or leave sequence_parallel_size at 1."
        )


@torch.compiler.disable
def causal_pack(net: Any, positions: Tensor, given_mask: Tensor | None) -> Pack | None:
    """The documents of a causal model's whole rows, if its attention should go by them."""
    own = implementation_of(net)
    if not (is_flash(own) or (takes_whole_masks(own) and is_worth_taking_apart(positions))):
        return None
    documents = import_extra("transformers").masking_utils.find_packed_sequence_indices(positions)
    return None if documents is None else Pack(Visibility(with_padding_as(PADDING, documents, given_mask)), positions)


def call_on_slice(
    net: nn.Module, part: SequenceSlice, order: Tensor | None = None, pack: Pack | None = None, /, **inputs: Any
) -> Any:
    """This rank's slice of what the model would give for the whole rows.

    ``position_ids`` and any ``attention_mask`` are those of the whole rows, and may have the batch's columns in another
    ``order``. So is the ``pack``, which takes the mask's place. The other inputs are the slice's.
    """
    mask = inputs.get("attention_mask")
    is_ready = isinstance(mask, Mapping) or (mask is not None and mask.ndim == 4)
    rows = _WholeRows(part, inputs["position_ids"], None if is_ready else mask, order, pack)
    inputs["position_ids"] = part.take(rows.positions if order is None else rows.positions.gather(1, order.argsort(1)))
    if not is_ready:  # without a mask, transformers would look for packed documents in the slice's positions
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    with Patches() as patches:
        for module in filter(_scales_with_length, net.modules()):
            patches.wrap(module, "forward", partial(_rotary_angles, rows.positions))
        return net(**inputs, whole_rows=rows)


def over_whole_rows(values: Tensor, part: SequenceSlice) -> Tensor:
    """``[rows, length, n]``, from every rank's ``[rows, width, n]``. Every rank must use the result alike."""
    after = max(part.length - part.start - part.width, 0)
    return part.sum(F.pad(values, (0, 0, part.start, after))[:, : part.length])


@dataclass(frozen=True, eq=False)
class _WholeRows:
    part: SequenceSlice
    positions: Tensor
    kept: Tensor | None  # the 2-D mask
    order: Tensor | None  # the batch's columns, in the order of `positions`
    pack: Pack | None


def _whole_mask(mask: DeferredMask, rows: _WholeRows | None) -> Any:
    return mask.build(**mask.arguments | ({} if rows is None else _changes_for(rows, mask.arguments)))


def _changes_for(rows: _WholeRows, arguments: Mapping[str, Any]) -> dict[str, Any]:
    length, positions = rows.part.length, rows.positions
    changes: dict[str, Any] = {"q_length": length, "kv_length": length, "attention_mask": None}
    if "cache_position" in arguments:  # early releases of transformers 5 give the queries' columns instead
        changes["cache_position"] = torch.arange(length, device=positions.device)
    if rows.kept is not None:
        return changes | {"attention_mask": rows.kept.bool()}
    documents = import_extra("transformers").masking_utils.find_packed_sequence_indices(positions)
    if documents is None:
        return changes
    in_one_document = arguments["mask_function"]

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_near = in_one_document(row, head, positions[row, query], positions[row, key])
        return is_near & (documents[row, query] == documents[row, key])

    skips = {name: False for name in arguments if name.startswith("allow_is_")}
    return changes | skips | {"mask_function": is_visible}


def _deferred_mask(own: str, /, **arguments: Any) -> DeferredMask | None:
    mask = DeferredMask(own, arguments)
    return None if mask.build is None else mask


@torch.compiler.disable
def _attention(
    own: str,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    whole_rows: _WholeRows | None = None,
    **options: Any,
) -> tuple[Tensor, Any]:
    mask, pack = attention_mask, None if whole_rows is None else whole_rows.pack
    if not isinstance(mask, DeferredMask):
        pack = None
    elif pack is None:
        mask = mask.once(partial(_whole_mask, mask, whole_rows))
    if whole_rows is None:
        return own_attention(own, layer)(query, key, value, mask, **options)

    known = (_SINKS, "position_ids")
    if others := [name for name, given in options.items() if isinstance(given, Tensor) and name not in known]:
        raise ValueError(f"its attention takes `{others[0]}`, which was computed from one slice")
    part, order = whole_rows.part, whole_rows.order
    ranks, rank = part.group.size(), part.group.rank()
    if (copies := ranks // math.gcd(key.shape[1], ranks)) > 1:  # so that every rank has the key heads of its queries
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    replaced = {"num_key_value_groups": query.shape[1] // key.shape[1]}
    if (sinks := options.get(_SINKS)) is not None:
        options[_SINKS] = sinks.tensor_split(ranks)[rank]
        replaced |= {name: options[_SINKS] for name in layer._parameters if getattr(layer, name) is sinks}
    if "position_ids" in options:  # where flash attention finds packed documents
        options["position_ids"] = whole_rows.positions
    attend = own_attention(own, layer, **replaced)

    def on_whole_rows(*parts: Tensor) -> Tensor:
        if order is not None:
            parts = tuple(values.take_along_dim(order[:, None, :, None], 2) for values in parts)
        if pack is None:
            attended = attend(*parts, mask, **options)[0].transpose(1, 2)
        else:
            attended = attend_in_pack(own, attend, mask, pack, options, *parts)
        return attended if order is None else attended.take_along_dim(order.argsort(1)[:, None, :, None], 2)

    return part.attend(on_whole_rows, query, key, value).transpose(1, 2).contiguous(), None


def _scales_with_length(module: nn.Module) -> bool:
    """Whether this is a rotary embedding whose frequencies depend on the highest position that it is given."""
    kinds = str(vars(module).get("rope_type"))  # one name, or one for each kind of layer
    return "dynamic" in kinds or "longrope" in kinds


def _rotary_angles(
    whole_positions: Tensor,
    forward: Callable[..., Any],
    hidden: Tensor,
    position_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The slice's cosines and sines, at the frequencies of the whole rows."""
    highest = whole_positions.max().expand(*position_ids.shape[:-1], 1)
    angles = forward(hidden, torch.cat([position_ids, highest], -1), *args, **kwargs)
    return angles[..., :-1, :] if isinstance(angles, Tensor) else tuple(values[..., :-1, :] for values in angles)
