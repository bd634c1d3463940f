"""Trying one of PyTorch's attention kernels against plain attention, before it is first used on a device."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_loss.functional.attention.visibility import PADDING, Visibility

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

_LENGTHS = (3, 300, 1, 70)  # one document fills whole tiles, and others share one
_PADDED = (11, 150)  # a second length makes a compiler build the kernel that serves all lengths
_TOLERANCE = 0.03  # above bfloat16's rounding, and far below what one wrongly seen document changes


class TriedKernel:
    """A kernel that is used only where it has given plain attention's result and gradients.

    Args:
        name: For the warning.
        attention_for: Makes the kernel's attention for a visibility.
    """

    def __init__(self, name: str, attention_for: Callable[[Visibility], Attention]) -> None:
        self._name, self._attention_for = name, attention_for
        self._tried: set[tuple[object, ...]] = set()
        self.has_failed = False

    def works_on(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        """The first call for each kind of input runs the trial."""
        kind = (query.device, query.dtype, query.shape[1], key.shape[1], query.shape[3], is_causal)
        if not self.has_failed and kind not in self._tried:
            try:
                for padded in _PADDED:
                    self._try(padded, *kind)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.give_up(error)
            self._tried.add(kind)
        return not self.has_failed

    def give_up(self, error: Exception) -> None:
        self.has_failed, cause = True, str(error).strip().partition("\n")[0]
        warnings.warn(
            f"PyTorch's {self._name} does not work here ({type(error).__name__}: {cause}), so attention goes document "
            "by document instead. That gives the same results, but may be slower.",
            stacklevel=1,
        )

    def _try(
        self,
        padded: int,
        device: torch.device,
        dtype: torch.dtype,
        heads: int,
        key_heads: int,
        width: int,
        is_causal: bool,
    ) -> None:
        # The caller may be evaluating, or inside a checkpointed layer, which must not count what is saved here.
        own_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False), own_saving:
            numbers = [number for number, length in enumerate(_LENGTHS) for _ in range(length)] + [PADDING] * padded
            documents, generator = torch.tensor([numbers], device=device), torch.Generator(device).manual_seed(0)
            *parts, upstream = (
                torch.randn(1, len(numbers), count, width, generator=generator, device=device).to(dtype).transpose(1, 2)
                for count in (heads, key_heads, key_heads, heads)
            )
            visible = documents[0, :, None] == documents[0]
            query, key, value = (part.requires_grad_().float() for part in parts)
            key, value = (part.repeat_interleave(heads // key_heads, 1) for part in (key, value))
            plain = F.scaled_dot_product_attention(query, key, value, visible.tril() if is_causal else visible)
            plain = plain * (documents[0, :, None] != PADDING)
            own = self._attention_for(Visibility(documents, is_causal=is_causal))(*parts)
            results = ([out, *torch.autograd.grad(out, parts, upstream.to(out.dtype))] for out in (own, plain))
            for found, expected in zip(*results, strict=True):
                if not (found.float() - expected.float()).norm() <= _TOLERANCE * expected.float().norm():
                    raise ArithmeticError("it differs from plain attention")
