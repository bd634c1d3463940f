"""A typed view of a user's module, which runs it for logits, or for hidden states and a fused output layer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_loss.functional.linear import check_kernel
from lit_loss.functional.softmax import Softmax, capped
from lit_loss.loops.compat.packages import is_lightning_module, package_of
from lit_loss.network.forward_call import ForwardCall
from lit_loss.network.options import HeadOptions
from lit_loss.network.outputs import Outputs, logits_in
from lit_loss.parallel.head import marked_if_split
from lit_loss.parallel.hooks import has_users_hooks
from lit_loss.parallel.sequence import SequenceSlice, check_attended_across, sliced_batch
from lit_loss.parallel.vocabulary import local_columns
from lit_loss.window.step import Step

LogitsOf = Callable[[Mapping[str, Any]], Tensor]
_DEFAULT_OPTIONS = HeadOptions()


class HasHead(Protocol):
    def hidden_states(self, batch: Mapping[str, Any]) -> Tensor: ...
    def output_head(self) -> nn.Module | None: ...


class Methods:
    """What a module defines. It is kept on the module, since reading signatures in a step breaks ``torch.compile``."""

    def __init__(self, module: nn.Module) -> None:
        kind, unwritten = type(module), (nn.Module.forward, package_of(module).LightningModule.forward)
        further = module._further_inputs() if isinstance(module, HeadOptions) and is_ours(module.forward) else None
        self.forward_call, self.has_head = ForwardCall(module.forward, further), has_head_methods(kind)
        self.has_forward = kind.forward not in unwritten or not self.has_head
        self.can_fuse = self.has_head and _can_fuse(kind)


class Network:
    """The module's network as an objective calls it. The view has no state, so make one wherever it is needed."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._with_head = module, cast(HasHead, module)
        self.options = module if isinstance(module, HeadOptions) else _DEFAULT_OPTIONS
        self.methods: Methods = getattr(module, "_network_methods", None) or read_methods(module)
        self.forward_call = self.methods.forward_call

    def run(
        self, batch: Mapping[str, Any], step: Step | None, logits_of: LogitsOf | None = None, *, may_fuse: bool = True
    ) -> Outputs:
        """Run the network: on this rank's slice, if the step's rows are shared, and up to the head, if it is fused."""
        part = None if step is None or step.sequence_mesh is None else SequenceSlice(batch, step.sequence_mesh)
        batch, head = batch if part is None else sliced_batch(part), self.fused_head() if may_fuse else None
        softmax = self.softmax() if head is not None else replace(self.softmax(), softcap=None)  # capped already
        logits_of = logits_of or self.whole_logits
        values = logits_of(batch) if head is None else self._with_head.hidden_states(batch)
        if not isinstance(values, Tensor):
            raise TypeError(
                f"The network must return a tensor of {'logits' if head is None else 'hidden states'}, one row for "
                f"each position, but gave a {type(values).__name__}."
            )
        if part is not None:
            check_attended_across(part)
        if isinstance(values, DTensor):
            values, shard = local_columns(values, -1) if head is None else (values.full_tensor(), None)
            softmax = replace(softmax, shard=shard)
        return Outputs(values, softmax, head, self.options.head_kernel, part)

    def whole_logits(self, batch: Mapping[str, Any]) -> Tensor:
        """Through whichever of a mixin's methods the user may have overridden."""
        return self.logits(batch) if self.options is _DEFAULT_OPTIONS else self.options._network_logits(batch)

    def logits(self, batch: Mapping[str, Any]) -> Tensor:
        """Call ``forward`` with the keys that it takes or, without one, put the hidden states through the head."""
        if not self.methods.has_forward:
            head, hidden = cast(nn.Module, self._with_head.output_head()), self._with_head.hidden_states(batch)
            return capped(marked_if_split(head(hidden), head), self.options.head_softcap)
        args, kwargs = self.forward_call.arguments(batch)
        output = self.module(*args, **kwargs)
        if not isinstance(logits := logits_in(output), Tensor):
            raise TypeError(
                f"`forward` must return logits or an object with `.logits`, but gave a {type(output).__name__}. "
                "Override `token_logits` to pick them out."
            )
        return marked_if_split(logits, self._with_head.output_head()) if self.methods.has_head else logits

    def fused_head(self) -> nn.Module | None:
        """The output layer, if it is fused with the loss."""
        module = self.module
        head = self._with_head.output_head() if self.methods.can_fuse and self.options.fused_head else None
        # The shipped modules' `hidden_states` would bypass such a hook, or show it something other than logits.
        is_shipped = head is not None and not overrides(module, "hidden_states")
        if is_shipped and (has_users_hooks(module) or has_users_hooks(module.get_submodule("net"))):
            return None
        if not (head is None or isinstance(head, nn.Module)):
            raise TypeError(f"`output_head` must return a module, such as an nn.Linear, not a {type(head).__name__}.")
        return head

    def softmax(self) -> Softmax:
        options, size = self.options, getattr(self.module, "vocab_size", None)
        return Softmax(size, options._unpredicted_id(), options.head_softcap, options.label_smoothing, options.z_loss)

    def is_called_by_user(self, *, may_fuse: bool = True) -> bool:
        """Whether the user picks the network's inputs from the batch, so that ``forward``'s signature says nothing."""
        is_fused = may_fuse and self.methods.can_fuse and self.options.fused_head
        names = ["denoise", "token_logits"] + ["hidden_states"] * bool(is_fused)
        return not self.methods.has_forward or overrides(self.module, *names)

    def receives(self, key: str, *, may_fuse: bool = True) -> bool:
        """Whether this key of a batch may reach the network."""
        return self.forward_call.takes(key) or self.is_called_by_user(may_fuse=may_fuse)

    def takes_visibility(self) -> bool:
        """Whether ``attention_mask`` may be a ``Visibility``. Any code of the user's on its way expects a tensor."""
        module = self.module
        if not hasattr(type(module), "_reads_visibility") or not module._reads_visibility():  # type: ignore[operator]
            return False
        is_users = overrides(module, "forward", "hidden_states", "token_logits", "denoise")
        return not (is_users or has_users_hooks(module) or has_users_hooks(module.get_submodule("net")))

    def check_inputs(self, keys: Collection[str], *, may_fuse: bool = True) -> None:
        """Refuse a keyword that would be dropped, such as a misspelt option."""
        if dropped := [key for key in keys if not self.receives(key, may_fuse=may_fuse)]:
            raise ValueError(f"`{dropped[0]}` is neither an option of this method nor an argument of `forward`.")

    def options_and_inputs(self, **given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split the newer options of ``generate``. One that ``forward`` names stays its input, as it was released."""
        inputs = {key: value for key, value in given.items() if key in self.forward_call.names and value is not None}
        return given | dict.fromkeys(inputs), inputs

    def check_options(self) -> None:
        softmax = self.softmax()
        if self.options.head_kernel is not None:
            check_kernel(softmax)
            if self.fused_head() is None:
                raise ValueError("head_kernel needs the fused output layer: define `hidden_states` and `output_head`.")
        if self.options.head_softcap is not None and not self.methods.has_head:
            raise ValueError("head_softcap says what follows `output_head`, which is not defined. Cap in `forward`.")


@torch.compiler.disable
def read_methods(module: nn.Module) -> Methods:
    methods = vars(module)["_network_methods"] = Methods(module)
    return methods


def has_head_methods(kind: type) -> bool:
    return all(callable(getattr(kind, name, None)) for name in ("hidden_states", "output_head"))


def is_ours(part: object) -> bool:
    """Whether a class or method is lit_loss's own."""
    return str(getattr(part, "__module__", None)).startswith("lit_loss.")


def overrides(module: nn.Module, *names: str) -> bool:
    """Whether the user has written any of these methods."""
    return not all(is_ours(getattr(type(module), name)) for name in names if hasattr(type(module), name))


def _can_fuse(kind: type) -> bool:
    """False if a subclass changes the logits but not ``hidden_states``, since fusing would bypass its change."""
    for base in kind.__mro__:
        if "hidden_states" in vars(base):
            return True
        if any(name in vars(base) and not is_ours(vars(base)[name]) for name in ("forward", "token_logits", "denoise")):
            return is_lightning_module(base)
    return False
