"""Keeping weights out of the cast to half precision that DeepSpeed and the ``*-true`` plugins apply to a batch."""

from collections.abc import Callable
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lit_loss.window.worker import Worker


class _Shielded:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def convert_input(worker: Worker, convert: Callable[[Any], Any], batch: Any) -> Any:
    """The precision plugin's conversion, except for the tensors that the objective wants whole."""
    # By storage, so that a view taken in `token_batch` protects the tensor it came from.
    protected = {_storage(tensor) for tensor in worker.full_precision_tensors(batch) if tensor.is_floating_point()}
    if not protected:
        return convert(batch)
    batch = apply_to_collection(batch, Tensor, lambda t: _Shielded(t) if _storage(t) in protected else t)
    return apply_to_collection(convert(batch), _Shielded, lambda shielded: shielded.tensor)


def _storage(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()
