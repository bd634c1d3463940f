"""Running a Hugging Face model on one slice of the rows, with attention across the slices.

The model gets an attention implementation of ours, which exchanges the slices and then calls the one that it had, with
the mask of the whole rows. What that needs is among the call's arguments, so gradient checkpointing keeps it.
"""

import copy
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.data.extras import import_extra
from lit_loss.models.hugging_face.inputs import ROW_KEYS
from lit_loss.parallel.sequence import SequenceSlice
from lit_loss.patches import Patches

_SUFFIX = "_across_slices"  # after the name of the model's own implementation
_SINKS = "s_aux"  # transformers' keyword for attention sinks, one for each head


def attend_across_slices(net: nn.Module) -> None:
    """From now on the model can be given to :func:`call_on_slice`. Other calls give what they gave before."""
    transformers = import_extra("transformers")
    for config in configs_of(net):
        own = config._attn_implementation or "eager"
        if not own.endswith(_SUFFIX):
            transformers.AttentionInterface.register(own + _SUFFIX, partial(_attention, own))
            transformers.AttentionMaskInterface.register(own + _SUFFIX, partial(_deferred_mask, own))
            set_attention(config, own + _SUFFIX)


def attends_across_slices(net: Any) -> bool:
    return str(net.config._attn_implementation).endswith(_SUFFIX)


def configs_of(net: nn.Module) -> list[Any]:
    """The configs that the model's layers read their attention implementation from."""
    configs = (vars(module).get("config") for module in net.modules())
    return list({id(config): config for config in configs if hasattr(config, "_attn_implementation")}.values())


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = {"": name}  # a plain name would reach the nested configs too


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


def call_on_slice(net: nn.Module, part: SequenceSlice, order: Tensor | None = None, /, **inputs: Any) -> Any:
    """This rank's slice of what the model would give for the whole rows.

    ``position_ids`` and any ``attention_mask`` are those of the whole rows, and may have the batch's columns in another
    ``order``. The other inputs are the slice's.
    """
    mask = inputs.get("attention_mask")
    is_ready = isinstance(mask, Mapping) or (mask is not None and mask.ndim == 4)
    rows = _WholeRows(part, inputs["position_ids"], None if is_ready else mask, order)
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


class DeferredMask:
    """What the model asked of the mask interface. The mask is built by the first layer that attends with it.

    It is no dataclass, since FSDP2 would read all that one holds, and some of a config's settings raise when read.
    """

    def __init__(self, build: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.build, self.arguments = build, arguments
        self._built: list[Any] = []

    def for_rows(self, rows: _WholeRows | None) -> Any:
        if not self._built:
            self._built.append(self.build(**self.arguments | ({} if rows is None else self._changes_for(rows))))
        return self._built[0]

    def _changes_for(self, rows: _WholeRows) -> dict[str, Any]:
        length, positions = rows.part.length, rows.positions
        changes: dict[str, Any] = {"q_length": length, "kv_length": length, "attention_mask": None}
        if "cache_position" in self.arguments:  # early releases of transformers 5 give the queries' columns instead
            changes["cache_position"] = torch.arange(length, device=positions.device)
        if rows.kept is not None:
            return changes | {"attention_mask": rows.kept.bool()}
        documents = import_extra("transformers").masking_utils.find_packed_sequence_indices(positions)
        if documents is None:
            return changes
        in_one_document = self.arguments["mask_function"]

        def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_near = in_one_document(row, head, positions[row, query], positions[row, key])
            return is_near & (documents[row, query] == documents[row, key])

        skips = {name: False for name in self.arguments if name.startswith("allow_is_")}
        return changes | skips | {"mask_function": is_visible}


def _deferred_mask(own: str, /, **arguments: Any) -> DeferredMask | None:
    build = import_extra("transformers").AttentionMaskInterface().get(own)
    return None if build is None else DeferredMask(build, arguments)


class _LayerView:
    """An attention layer with some attributes replaced, since transformers' attention functions read them there."""

    def __init__(self, layer: nn.Module, **replaced: Any) -> None:
        vars(self).update(replaced, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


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
    attend = import_extra("transformers").AttentionInterface().get(own)
    attend = attend or sys.modules[type(layer).__module__].eager_attention_forward  # each architecture has its own
    mask = attention_mask.for_rows(whole_rows) if isinstance(attention_mask, DeferredMask) else attention_mask
    replaced = {"config": copy.copy(layer.config)}
    set_attention(replaced["config"], own)  # flash attention finds its kernel by this name
    if whole_rows is None:
        return attend(_LayerView(layer, **replaced), query, key, value, mask, **options)

    known = (_SINKS, "position_ids")
    if others := [name for name, given in options.items() if isinstance(given, Tensor) and name not in known]:
        raise ValueError(f"its attention takes `{others[0]}`, which was computed from one slice")
    part, order = whole_rows.part, whole_rows.order
    ranks, rank = part.group.size(), part.group.rank()
    if (copies := ranks // math.gcd(key.shape[1], ranks)) > 1:  # so that every rank has the key heads of its queries
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    replaced["num_key_value_groups"] = query.shape[1] // key.shape[1]
    if (sinks := options.get(_SINKS)) is not None:
        options[_SINKS] = sinks.tensor_split(ranks)[rank]
        replaced |= {name: options[_SINKS] for name in layer._parameters if getattr(layer, name) is sinks}
    if "position_ids" in options:  # where flash attention finds packed documents
        options["position_ids"] = whole_rows.positions

    def on_whole_rows(*parts: Tensor) -> Tensor:
        if order is not None:
            parts = tuple(values.take_along_dim(order[:, None, :, None], 2) for values in parts)
        attended = attend(_LayerView(layer, **replaced), *parts, mask, **options)[0].transpose(1, 2)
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
