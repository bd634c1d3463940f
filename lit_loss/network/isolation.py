"""Testing whether a Hugging Face model, called as the module calls it, keeps packed documents apart."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lit_loss.functional.targets import per_token_entries
from lit_loss.network.inference import evaluating
from lit_loss.network.view import LogitsOf
from lit_loss.parallel.vocabulary import all_columns

PACKING_ADVICE = (
    "The rows are packed, but the model lets one document change another's logits. A causal Hugging Face model needs "
    "`position_ids`, use_cache=False and no 2-D `attention_mask`; an encoder needs a 4-D mask. Some architectures "
    "cannot keep documents apart at all. Pass those arguments, use one of `lit_loss.models`, or don't pack."
)
BLOCK_ADVICE = (
    "The network does not obey the `attention_mask` and `position_ids` of block diffusion, so it sees its answers. "
    'Pass both on, and load the model with attn_implementation="sdpa": eager attention needs an additive mask.'
)

_LENGTH = 4
_FLOAT32_TOLERANCE = 3e-3  # allows for TF32


def has_hugging_face_model(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return any(isinstance(child, base) for child in module.modules())


@torch.compiler.disable
def leaks_between_documents(module: nn.Module, batch: Mapping[str, Any], logits_of: LogitsOf) -> bool:
    """Whether a made-up document gets other logits after one neighbour than before another.

    The rows have the keys of ``batch``. Every rank makes the same two passes, whatever its batch holds.
    """
    if not has_hugging_face_model(module) or not isinstance(batch.get("input_ids"), Tensor):
        return False
    entries = per_token_entries(batch)
    if any(batch.get(key) is not None and key not in entries for key in ("attention_mask", "position_ids")):
        return False  # the user has taken charge of what attends to what
    rows, columns = len(batch["input_ids"]), torch.arange(2 * _LENGTH, device=batch["input_ids"].device)
    made_up = {key: values.new_zeros(rows, len(columns)) for key, values in entries.items()}
    made_up["position_ids"] = (columns % _LENGTH).repeat(rows, 1)
    if "attention_mask" in made_up:
        made_up["attention_mask"] += True
    own, neighbour = columns[:_LENGTH] + 2, columns[_LENGTH:] - 1
    with evaluating(module):
        after, before = (
            all_columns(logits_of({**batch, **made_up, "input_ids": torch.cat(parts).repeat(rows, 1)}))
            for parts in ((neighbour.flip(0), own), (own, neighbour))
        )
    rounding = torch.finfo(after.dtype).eps
    if torch.is_autocast_enabled(after.device.type):
        rounding = max(rounding, torch.finfo(torch.get_autocast_dtype(after.device.type)).eps)
    first, second = (
        part.float().nan_to_num(neginf=0) for part in (after[:, _LENGTH : 2 * _LENGTH], before[:, :_LENGTH])
    )
    tolerance = max(4 * rounding, _FLOAT32_TOLERANCE if after.is_cuda else 1e-4)
    return bool((first - second).norm() > tolerance * second.norm())
