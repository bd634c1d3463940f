"""Making a model with its own code obey our masks and positions.

No argument does that for all of them. Some of LLaDA's files ignore ``attention_mask``, others turn causal when they get
one, and none takes ``position_ids``. Dream hands its mask to torch as it is, whatever its shape. But all call torch's
``scaled_dot_product_attention``. So the model gets no mask, and for the length of a call that function is ours.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lit_loss.functional.attention.visibility import Visibility, is_worth_taking_apart
from lit_loss.functional.attention.within import AttentionWithin
from lit_loss.functional.documents import attention_mask_of, document_offsets
from lit_loss.models.hugging_face.inputs import unwrapped
from lit_loss.models.hugging_face.loading import one_layer_of_each_kind, stacks_of
from lit_loss.models.hugging_face.own_code import OWN_MODULE
from lit_loss.network.probing import differ, probing
from lit_loss.patches import Patches, require
from lit_loss.strategies.weights.unread import peeking

_ROTARY_TABLE = "get_rotary_embedding"  # LLaDA's method for the sines and cosines of the first n columns
_OTHER_KERNEL = (
    'Switch off any other attention kernel in its config, as with from_pretrained_kwargs={"flash_attention": False} '
    f"for LLaDA. Or else: {OWN_MODULE}"
)
_TRIED_LENGTH = 6


@dataclass(frozen=True)
class OwnCodeCall:
    """Gives the logits of such a model.

    Attributes:
        name: The model's, for messages.
        recomputes: Whether each layer is run again in the backward pass, to save memory.
        keeps_noise: Whether attention may have dropout, which only a mask over the whole row allows.
    """

    name: str
    recomputes: bool = False
    keeps_noise: bool = False

    @torch.compiler.disable
    def __call__(self, net: Any, ids: Tensor, mask: Tensor | Visibility | None, positions: Tensor | None) -> Tensor:
        visible = self._visible(ids, mask, positions)
        if positions is None:
            kept = mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else torch.ones_like(ids, dtype=torch.bool)
            positions = document_offsets(kept, None)  # so that padding on the left moves nothing
        positions, named = positions.expand_as(ids), inspect.signature(type(unwrapped(net)).forward).parameters
        attention = _Attention(self.name, visible)
        run = partial(self._run_layer, attention, None if "position_ids" in named else positions, _recording())
        with Patches() as patches:
            for layer in (layer for stack in stacks_of(net) for layer in stack):
                patches.wrap(layer, "forward", partial(run, layer))
            further = {"position_ids": positions, "use_cache": False}
            output = net(input_ids=ids, **{key: value for key, value in further.items() if key in named})
        if not attention.was_called:
            raise ValueError(
                f"The layers of {self.name} do not call torch's scaled_dot_product_attention, so lit_loss can't hide "
                f"padding from them. {_OTHER_KERNEL}"
            )
        if getattr(output, "logits", None) is None:
            raise ValueError(f"{self.name} returns no `logits`, so it is no denoiser that lit_loss knows. {OWN_MODULE}")
        return output.logits

    def check(self, net: Any) -> None:
        """Refuse a model unless a document, backwards and mixed with another, gets the logits that it has alone."""
        own = torch.arange(_TRIED_LENGTH, device=net.device)
        is_own = torch.arange(2 * _TRIED_LENGTH, device=net.device) % 2 == 0
        mixed = own.flip(0).repeat_interleave(2)
        ids = torch.where(is_own, mixed, _TRIED_LENGTH).add(4).repeat(2, 1)
        mask = (is_own[:, None] == is_own).expand(2, 1, -1, -1)
        with peeking(net.parameters()), probing(net), one_layer_of_each_kind(net):
            try:
                alone = net(input_ids=own[None] + 4)
            except Exception as error:
                raise ValueError(
                    f"{self.name} fails on input_ids alone, on {net.device} ({type(error).__name__}: {error}). "
                    + _OTHER_KERNEL
                ) from error
            found, elsewhere = self(net, ids, mask, torch.stack([mixed, 2 * mixed]))[:, is_own]
        # Other positions must change something, which shows also where rounding would hide a small difference.
        if torch.equal(found, elsewhere) or differ(net, found.flip(0), alone.logits[0], is_same_shape=False):
            raise ValueError(
                f"{self.name} ignores `position_ids`, or mixes tokens outside its attention, so a row's logits would "
                f"depend on the padding and the documents beside it. {OWN_MODULE}"
            )

    def _visible(self, ids: Tensor, mask: Any, positions: Tensor | None) -> Tensor | AttentionWithin | None:
        if isinstance(mask, Visibility):
            return AttentionWithin(mask)
        if mask is not None and mask.ndim > 2:
            return mask if mask.is_floating_point() else mask != 0
        if (mask is not None or positions is not None) and is_worth_taking_apart(ids) and not self.keeps_noise:
            return AttentionWithin(Visibility.of(ids, mask, positions, is_causal=False))
        return attention_mask_of(ids, mask, positions, is_causal=False)

    def _run_layer(
        self,
        attention: "_Attention",
        positions: Tensor | None,
        recording: Any,
        layer: nn.Module,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """``positions`` are for a model that takes none. A recomputation comes after the call, so it sets all again."""

        def run(*args: Any) -> Any:
            with Patches() as patches, _Replacing(attention):
                for part in layer.modules():
                    if positions is not None and hasattr(part, _ROTARY_TABLE):
                        patches.wrap(part, _ROTARY_TABLE, partial(_table_at, positions, part.config))
                return forward(*args, **kwargs)

        _refuse_other_checkpointing(self.name, recording)
        if self.recomputes and layer.training and torch.is_grad_enabled():
            return checkpoint(run, *args, use_reentrant=False)
        return run(*args)


@dataclass
class _Attention:
    """Stands in for ``scaled_dot_product_attention``, and has its arguments."""

    name: str
    visible: Tensor | AttentionWithin | None
    was_called: bool = field(default=False, init=False)
    _idle_masks: list[Tensor] = field(default_factory=list, init=False)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        self.was_called = True
        if is_causal or not (attn_mask is None or self._hides_nothing(attn_mask)):
            raise ValueError(
                f"{self.name} limits its attention by a rule of its own, which lit_loss can't apply to padded or "
                f"packed rows. {OWN_MODULE}"
            )
        if not isinstance(self.visible, AttentionWithin):
            options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
            return F.scaled_dot_product_attention(query, key, value, self.visible, dropout_p, **options)
        if scale is not None:
            query = query * (scale * query.shape[-1] ** 0.5)
        if (copies := query.shape[1] // key.shape[1]) > 1:
            key, value = (part.repeat_interleave(copies, dim=1) for part in (key, value))
        # Under autocast, rotary embeddings leave these two in float32.
        return self.visible(query.to(value.dtype), key.to(value.dtype), value)

    def _hides_nothing(self, mask: Tensor) -> bool:
        """Some models make such a mask when they get none. Reading it waits for the device, so layers share that."""
        if not any(map(mask.is_set_to, self._idle_masks)):
            if mask.any() if mask.is_floating_point() else not mask.all():
                return False
            self._idle_masks.append(mask)
        return True


class _Replacing(TorchFunctionMode):
    def __init__(self, attention: _Attention) -> None:
        super().__init__()
        self._attention, self._recording = attention, _recording()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # By name, since `F` may hold a wrapper of it, as it does under `verify`.
        if getattr(function, "__name__", None) != "scaled_dot_product_attention":
            return function(*args, **kwargs or {})
        _refuse_other_checkpointing(self._attention.name, self._recording)
        return self._attention(*args, **kwargs or {})


def _table_at(positions: Tensor, config: Any, table_of: Callable[..., Any], length: int, *args: Any) -> Any:
    """``[rows, 1, length, head_width]`` sines and cosines at these positions, in place of those of the columns."""
    tables = table_of(max(length, config.max_sequence_length), *args)
    return tuple(table[0, 0][positions].unsqueeze(1) for table in tables)


def _recording() -> tuple[bool, Any]:
    """How autograd keeps activations just now. Either kind of checkpointing changes that."""
    hooks = require(torch._C._autograd, "_top_saved_tensors_default_hooks")(True)
    is_checkpointing = hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__module__
    return torch.is_grad_enabled(), hooks[0] if is_checkpointing else None


def _refuse_other_checkpointing(name: str, recording: Any) -> None:
    if _recording() != recording:
        raise ValueError(
            f"A layer of {name} is checkpointed by other code, which would recompute it without the masks and "
            "positions. Take that off, and give the module gradient_checkpointing=True."
        )
