"""A tensor whose values are still on the disk."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lit_loss.patches import require

Read = Callable[[], Tensor]  # the result may be mapped from a file, so it is only for copying from

_VALUE_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_WITHOUT_VALUES = {
    *("__hash__", "__len__", "dim", "element_size", "ndimension", "nelement", "numel", "size"),
    *("is_complex", "is_floating_point", "requires_grad_"),
}


class Unread(Tensor):
    """Has a shape and a dtype, and takes no memory. The first operation on it makes it an ordinary tensor, in place.

    So code that knows nothing of it sees the real values, while a strategy can ``read`` it without keeping them.
    """

    read: Read
    _on_use: Literal["keep", "peek", "defer"] = "keep"

    @staticmethod
    def of(read: Read, shape: Iterable[int], dtype: torch.dtype, *, is_deferring: bool = False) -> "Unread":
        """While it ``is_deferring``, an operation on it gives another unread tensor."""
        with torch.inference_mode(False):
            # Extensions and `torch.tensor` pass over `__torch_function__`. They must not find plausible numbers.
            # `__torch_dispatch__` would see more, but a tensor that has had it cannot become an ordinary one.
            filler = torch.tensor(torch.nan if dtype.is_floating_point else 0, device="cpu").to(dtype)
            unread = require(Tensor, "_make_subclass")(Unread, filler.expand(tuple(shape)))
        unread.read, unread._on_use = read, "defer" if is_deferring else "keep"
        return unread

    def as_parameter(self, requires_grad: bool) -> Tensor:
        self._is_param = True  # by which torch tells a parameter of another class than its own
        return self.requires_grad_(requires_grad)

    def stop_deferring(self) -> None:
        self._on_use = "keep"

    def keep(self) -> Tensor:
        """Become an ordinary tensor or parameter."""
        # Inside a transform of `torch.func`, the values would be wrapped for that transform alone.
        with torch.inference_mode(False), torch.no_grad(), require(torch._C, "_DisableFuncTorch")():
            values = self.read()
            is_own = values.untyped_storage().resizable() and values.untyped_storage().nbytes() == values.nbytes
            return self.become(values.contiguous() if is_own else values.clone(memory_format=torch.contiguous_format))

    def become(self, values: Tensor) -> Tensor:
        self.__class__ = nn.Parameter if isinstance(self, nn.Parameter) else Tensor  # type: ignore[assignment]
        for name in ("read", "_on_use", "_is_param"):
            vars(self).pop(name, None)
        self.data = values
        return self

    def detach(self) -> Tensor:
        """``nn.Parameter(weight)`` calls this, and insists on a result of the class that the weight has afterwards."""
        values, frame = Tensor.detach(self), inspect.currentframe()
        is_for_parameter = frame and frame.f_back and frame.f_back.f_code is nn.Parameter.__new__.__code__
        return nn.Parameter(values, False) if is_for_parameter and type(self) is nn.Parameter else values

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unread":
        twin = memo[id(self)] = Unread.of(self.read, self.shape, self.dtype).requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k not in ("read", "_on_use")}, memo))
        return twin  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.keep().__reduce_ex__(protocol)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_attribute = name in ("__get__", "__set__", "__delete__")
        unread = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Unread)]
        if not unread or name in _WITHOUT_VALUES or (is_attribute and _attribute(function) not in _VALUE_ATTRIBUTES):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        uses = {tensor._on_use for tensor in unread}
        changes_it = name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        first = args[0] if args else kwargs.get("tensor")  # as the functions of `nn.init` pass it
        if not (changes_it and isinstance(first, Unread)) and "out" not in kwargs:
            if uses == {"peek"}:
                return _call(function, *tree_map_only(Unread, lambda tensor: _Later(tensor.read), (args, kwargs)))
            if uses == {"defer"} and not changes_it and (result := _deferred(function, args, kwargs)) is not None:
                return result
        for tensor in unread:
            if isinstance(tensor, Unread):  # it may be listed twice
                tensor.keep()
        return function(*args, **kwargs)


@contextmanager
def peeking(tensors: Iterable[Any]) -> Iterator[None]:
    """Inside, each operation reads these anew and keeps nothing. That is only for code that does not change them."""
    unread = [tensor for tensor in tensors if isinstance(tensor, Unread)]
    for tensor in unread:
        tensor._on_use = "peek"
    try:
        yield
    finally:
        for tensor in unread:
            vars(tensor).pop("_on_use", None)


def read_alike(module: nn.Module) -> None:
    """Read on all ranks what any has read, perhaps to change it. Engines broadcast only weights that have been read."""
    unread = {name: parameter for name, parameter in module.named_parameters() if isinstance(parameter, Unread)}
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, set(unread))
    for name in unread.keys() - set.intersection(*by_rank):
        unread[name].keep()


def read_under_transforms(module: nn.Module) -> None:
    """``torch.func`` wraps the weights that it differentiates, and an operation on a wrapper would not read them."""
    if require(torch._C, "_are_functorch_transforms_active")():
        for parameter in module.parameters():
            if isinstance(inner := torch.func.debug_unwrap(parameter), Unread):
                inner.keep()


def values_of(tensor: Tensor) -> Tensor:
    """The values to copy from. An unread tensor stays unread."""
    return tensor.read() if isinstance(tensor, Unread) else tensor


def values_for(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The values to copy into ``dtype``. Where that copy can do the cast, no whole tensor is made for it."""
    if isinstance(tensor, Unread) and isinstance(tensor.read, _Cast) and tensor.dtype == dtype:
        return tensor.read.original()
    return values_of(tensor)


class _Cast:
    def __init__(self, original: Read, dtype: torch.dtype) -> None:
        self.original, self.dtype = original, dtype

    def __call__(self) -> Tensor:
        return self.original().to(self.dtype)


class _Later:
    """An argument that is read when the call is made."""

    def __init__(self, read: Read) -> None:
        self.read = read


def _attribute(accessor: Any) -> str:
    return getattr(accessor.__self__, "__name__", "data")


def _call(function: Any, args: Any, kwargs: Any, part: int | None = None) -> Any:
    args, kwargs = tree_map_only(_Later, lambda later: later.read(), (args, kwargs))
    result = function(*args, **kwargs)
    return result if part is None else result[part]


def _deferred(function: Any, args: Any, kwargs: Any) -> Any:
    """The result as unread tensors, or None if its shape does not follow from those of the arguments."""
    if function is Tensor.to and isinstance(first := args[0], Unread):
        target = torch.empty(0, dtype=first.dtype, device="cpu").to(*args[1:], **kwargs)
        read = first.read if target.dtype == first.dtype else _Cast(first.read, target.dtype)
        return Unread.of(read, first.shape, target.dtype, is_deferring=True) if target.is_cpu else None
    if function is Tensor.detach:  # which making a parameter calls
        return Unread.of(args[0].read, args[0].shape, args[0].dtype, is_deferring=True)
    on_meta = tree_map_only(Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), (args, kwargs))
    try:
        outline = function(*on_meta[0], **on_meta[1])
    except (RuntimeError, TypeError):
        return None
    call = partial(_call, function, *tree_map_only(Unread, lambda tensor: _Later(tensor.read), (args, kwargs)))
    if isinstance(outline, Tensor):
        return Unread.of(call, outline.shape, outline.dtype, is_deferring=True)
    if type(outline) in (tuple, list) and all(isinstance(part, Tensor) for part in outline):
        return type(outline)(
            Unread.of(partial(call, index), part.shape, part.dtype, is_deferring=True)
            for index, part in enumerate(outline)
        )
    return None
