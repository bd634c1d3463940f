"""Keeping weights out of the cast to half precision that DeepSpeed and the ``*-true`` plugins apply to a batch."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lit_loss.window.step import Objective


class _Shielded:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def convert_input(objective: Objective, convert: Callable[[Any], Any], batch: Any) -> Any:
    """The precision plugin's conversion, except for the tensors that the objective wants whole."""
    # By storage, so that a view taken in `token_batch` protects the tensor it came from.
    protected = {_storage(tensor) for tensor in objective._full_precision_tensors(batch) if tensor.is_floating_point()}
    if not protected:
        return convert(batch)
    batch = apply_to_collection(batch, Tensor, lambda t: _Shielded(t) if _storage(t) in protected else t)
    return apply_to_collection(convert(batch), _Shielded, lambda shielded: shielded.tensor)


def tensors_under(keys: Collection[Any], batch: Any, *, is_wanted: bool = False) -> list[Tensor]:
    """The tensors stored under any of the keys, field names or positions, at any depth of a batch."""
    if isinstance(batch, Tensor):
        return [batch] if is_wanted else []
    if is_dataclass(batch):
        batch = {field.name: getattr(batch, field.name) for field in fields(batch)}
    elif hasattr(batch, "_asdict"):
        batch = batch._asdict()
    if not isinstance(batch, Mapping | list | tuple):
        return []
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    return [t for key, value in items for t in tensors_under(keys, value, is_wanted=is_wanted or key in keys)]


def _storage(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()
