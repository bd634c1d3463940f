"""How the mixins over tokens run the user's network: for logits, or for hidden states and a fused output layer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_loss.functional.linear import Kernel, check_kernel
from lit_loss.functional.softmax import Softmax, capped
from lit_loss.loops.compat.packages import is_lightning_module, package_of
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.mixins.wrapped import is_ours, share_vocab_size
from lit_loss.network.forward_call import ForwardCall
from lit_loss.network.outputs import Outputs, logits_in
from lit_loss.parallel.head import marked_if_split
from lit_loss.parallel.hooks import has_users_hooks
from lit_loss.parallel.sequence import SequenceSlice
from lit_loss.parallel.vocabulary import local_columns

_LOGIT_HOOKS = ("forward", "token_logits", "denoise")


class NetworkMixin(NormalizedLossMixin):
    """Runs the network. A module that defines these two methods gets the fused output layer::

        def hidden_states(self, batch) -> Tensor:     # [rows, length, H]
        def output_head(self) -> nn.Module | None:    # what turns them into logits

    Args:
        vocab_size: Columns of the logits from this one on are padding, and are left out of the softmax.
        label_smoothing: The share of the target's probability that is spread over the vocabulary.
        z_loss: The coefficient of each token's squared log-normalizer.
        fused_head: False scores full logits, even where the module has the two methods.
        head_softcap: The c of a model that turns its head's output x into the logits c · tanh(x / c).
        head_kernel: Takes the place of our fused cross-entropy: the ``kernel`` of ``linear_cross_entropy``.
    """

    vocab_size: int | None

    def __init__(
        self,
        *args: Any,
        vocab_size: int | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        fused_head: bool = True,
        head_softcap: float | None = None,
        head_kernel: Kernel | None = None,
        **kwargs: Any,
    ) -> None:
        given = vocab_size
        # Under its own name, since a wrapped class's `save_hyperparameters` reads this frame too.
        vocab_size, shared = share_vocab_size(type(self), given, args)
        super().__init__(*args, **kwargs, **shared)
        if not hasattr(self, "vocab_size") or given not in (None, self.vocab_size):
            self.vocab_size = given
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.fused_head = fused_head
        self.head_softcap = head_softcap
        self.head_kernel = head_kernel
        self._forward_call = ForwardCall(self.forward)
        self._has_head, self._can_fuse = _has_head(type(self)), _can_fuse(type(self))
        self._has_forward = type(self).forward is not package_of(self).LightningModule.forward or not self._has_head

    def token_logits(self, batch: Mapping[str, Any]) -> Tensor:
        """Run the model on what :meth:`token_batch` gave, and return ``[rows, length, columns]`` logits.

        By default this calls the module with every key of the batch that ``forward`` names. Without a ``forward``, it
        puts ``hidden_states`` through ``output_head``.
        """
        module: Any = self
        if not self._has_forward:
            head = module.output_head()
            return self._capped(marked_if_split(head(module.hidden_states(batch)), head))
        args, kwargs = self._forward_call.arguments(batch)
        output = self(*args, **kwargs)
        logits = logits_in(output)
        if not isinstance(logits, Tensor):
            raise TypeError(
                f"`forward` must return logits or an object with `.logits`, but gave a {type(output).__name__}. "
                "Override `token_logits` to pick them out."
            )
        return marked_if_split(logits, module.output_head()) if self._has_head else logits

    def _capped(self, logits: Tensor) -> Tensor:
        return capped(logits, self.head_softcap)

    def _outputs(
        self,
        batch: Mapping[str, Any],
        logits_of: Callable[[Mapping[str, Any]], Tensor],
        *,
        is_in_step: bool = True,
        may_fuse: bool = True,
    ) -> Outputs:
        """Run the network: on this rank's slice, if the step's rows are shared, and up to the head, if it is fused."""
        mesh = self._loss_step.sequence_mesh if is_in_step and self._loss_step is not None else None
        part = None if mesh is None else SequenceSlice(batch, mesh)
        batch = batch if part is None else part._batch()
        module: Any = self
        head = self._head() if may_fuse else None
        softmax = self._softmax() if head is not None else replace(self._softmax(), softcap=None)
        values = logits_of(batch) if head is None else module.hidden_states(batch)
        if not isinstance(values, Tensor):
            raise TypeError(
                f"The network must return a tensor of {'logits' if head is None else 'hidden states'}, one row for "
                f"each position, but gave a {type(values).__name__}."
            )
        if part is not None:
            part._check_exchanged()
        if isinstance(values, DTensor):
            values, shard = local_columns(values, -1) if head is None else (values.full_tensor(), None)
            softmax = replace(softmax, shard=shard)
        return Outputs(values, softmax, head, self.head_kernel, part)

    def _head(self) -> nn.Module | None:
        """The output layer, if it is fused with the loss."""
        module: Any = self
        head = module.output_head() if self._can_fuse and self.fused_head else None
        # The shipped modules' `hidden_states` would bypass such a hook, or show it something other than logits.
        if head is not None and not self._overrides("hidden_states") and any(map(has_users_hooks, (self, module.net))):
            return None
        if not (head is None or isinstance(head, nn.Module)):
            raise TypeError(f"`output_head` must return a module, such as an nn.Linear, not a {type(head).__name__}.")
        return head

    def _softmax(self) -> Softmax:
        return Softmax(self.vocab_size, None, self.head_softcap, self.label_smoothing, self.z_loss)

    def _overrides(self, *names: str) -> bool:
        """Whether the user has written any of these methods."""
        methods = [getattr(type(self), name) for name in names if hasattr(type(self), name)]
        return not all(map(is_ours, methods))

    def _user_calls_network(self, *, for_loss: bool) -> bool:
        """Whether the user picks the network's inputs from the batch, so that ``forward``'s signature says nothing."""
        is_fused = for_loss and self._can_fuse and self.fused_head and self._overrides("hidden_states")
        return is_fused or not self._has_forward or self._overrides("denoise", "token_logits")

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        self._check_options()
        self._forward_call = ForwardCall(self.forward)

    def _check_options(self) -> None:
        softmax = self._softmax()
        if self.head_kernel is not None:
            check_kernel(softmax)
            if self._head() is None:
                raise ValueError("head_kernel needs the fused output layer: define `hidden_states` and `output_head`.")
        if self.head_softcap is not None and not self._has_head:
            raise ValueError("head_softcap says what follows `output_head`, which is not defined. Cap in `forward`.")


def _has_head(kind: type) -> bool:
    return all(callable(getattr(kind, name, None)) for name in ("hidden_states", "output_head"))


def _can_fuse(kind: type) -> bool:
    """Not where a subclass has changed the logits without changing ``hidden_states``, which would bypass it."""
    if not _has_head(kind):
        return False
    for base in kind.__mro__:
        if "hidden_states" in vars(base):
            return True
        if any(name in vars(base) and not is_ours(vars(base)[name]) for name in _LOGIT_HOOKS):
            return is_lightning_module(base)
    return False
