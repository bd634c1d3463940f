"""Which keys of a batch a Hugging Face model reads, and how its rows are laid out for the model."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.documents import padding_last
from lit_loss.functional.targets import LOSS_KEYS

ROW_KEYS = ("input_ids", "attention_mask", "position_ids")
# Arguments that say what the model returns or keeps. They are ours to set.
_CONTROLS = ("self", "cache", "past_key_values", "cache_position", "use_cache", "return_dict", "logits_to_keep")


def unwrapped(net: Any) -> Any:
    """The transformers model inside PEFT's."""
    return net.get_base_model() if hasattr(net, "get_base_model") else net


def arguments_of(model_class: type[torch.nn.Module]) -> set[str]:
    """The names that a model's ``forward`` has for its inputs."""
    parameters = inspect.signature(model_class.forward).parameters.values()
    names = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return {name for name in names - {*_CONTROLS, *LOSS_KEYS} if not name.startswith("output_")}


def inputs_of(net: Any) -> frozenset[str]:
    """The inputs that a model reads, with those that its ``**kwargs`` hand on to the model under its head."""
    model = unwrapped(net)
    hands_on = inspect.getfullargspec(inspect.unwrap(type(model).forward)).varkw is not None
    return frozenset(arguments_of(type(model)) | (arguments_of(type(model.base_model)) if hands_on else set()))


def is_given(value: Any) -> bool:
    """A collator may stand for "no images" with None, or with an empty tensor or list."""
    if isinstance(value, Tensor):
        return bool(value.numel())
    return bool(value) if isinstance(value, list | tuple) else value is not None


def is_per_token(name: str, value: Any, input_ids: Tensor) -> bool:
    """Whether an input has an entry for each token. The name decides too, since an image's shape may fit by chance."""
    is_named_so = name.endswith(("_ids", "_mask", "_indices"))
    return is_named_so and isinstance(value, Tensor) and value.shape[:2] == input_ids.shape


@torch.compiler.disable
def laid_out(inputs: Mapping[str, Any]) -> tuple[dict[str, Any], Tensor | None]:
    """The inputs in the layout that transformers gets right, and the order that their columns were taken in, if new.

    Padding goes last, so each row starts in column 0 as it would alone. That also suits models that ignore positions
    or carry a state along the row. Positions are passed only if they say more than that, since many models number
    their tokens in a way of their own. This waits for the device once, just before transformers' masks do.
    """
    inputs, order = dict(inputs), None
    ids, mask, positions = (inputs.get(key) for key in ROW_KEYS)
    assert ids is not None
    if ids.is_meta or any(part is not None and part.ndim > 2 for part in (mask, positions)):
        return inputs, None  # the user has taken charge of what attends to what
    if mask is None and positions is None:
        return inputs, None
    inputs |= {key: inputs[key].expand_as(ids) for key in ROW_KEYS[1:] if key in inputs}
    kept = torch.ones_like(ids, dtype=torch.bool) if mask is None else inputs["attention_mask"] != 0
    own_positions = inputs.pop("position_ids", None)
    has_gaps = (kept[:, 1:] > kept[:, :-1]).any()
    says_more = has_gaps & False if own_positions is None else (kept & (own_positions != kept.cumsum(1) - 1)).any()
    must_reorder, needs_positions = torch.stack([has_gaps, says_more]).tolist()
    if needs_positions:
        # A mask would stop transformers from keeping documents apart. Padding at the end needs none.
        inputs.pop("attention_mask", None)
        inputs["position_ids"] = own_positions * kept
    if must_reorder:
        order = padding_last(kept)
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        inputs |= {name: value[rows, order] for name, value in inputs.items() if is_per_token(name, value, ids)}
    return inputs, order
