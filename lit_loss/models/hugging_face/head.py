"""Running a Hugging Face model up to its output layer, and finding out whether that layer alone makes its logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lit_loss.functional.softmax import capped
from lit_loss.network.inference import evaluating
from lit_loss.patches import Patches

_SOFTCAP = "final_logit_softcapping"
_STRETCH = 100.0  # of the probe's logits, so that any cap shows


def softcap_of(net: Any) -> float | None:
    return getattr(net.config.get_text_config(), _SOFTCAP, None)


@contextmanager
def without_head(net: Any) -> Iterator[None]:
    """Inside, the model returns as ``logits`` what its head would be given, times any factor that it puts on logits."""
    head = net.get_output_embeddings()
    with Patches() as patches:
        for parent in [module for module in net.modules() if head in module._modules.values()]:
            children = {name: nn.Identity() if child is head else child for name, child in parent._modules.items()}
            patches.set(parent, "_modules", children)
        if softcap_of(net) is not None:
            patches.set(net.config.get_text_config(), _SOFTCAP, None)
        yield


def is_head_separable(net: Any) -> bool:
    """Whether the model's logits are just its head and its cap, applied to what it returns :func:`without_head`.

    Architectures scale, cap, shift and mask their logits in many ways, so this is tried rather than looked up.
    """
    head, cap = net.get_output_embeddings(), softcap_of(net)
    if not isinstance(head, nn.Module):
        return False
    has_bias = getattr(head, "bias", None) is not None

    def stretched(logits: Tensor) -> Tensor:
        logits = logits * spread
        return logits + _STRETCH if has_bias else logits  # a bias may still be 0, and a factor would scale it

    try:
        with evaluating(net):
            inputs = {"input_ids": torch.arange(4, 8, device=net.device)[None]}
            with without_head(net):
                hidden = net(**inputs).logits
            plain = head(hidden.to(net.dtype))
            spread = _STRETCH / plain.float().std().clamp(min=1e-6)
            with head.register_forward_hook(lambda _, __, logits: stretched(logits)):
                expected = net(**inputs).logits.double()
    except Exception:  # any model that needs its head for more, or cannot run here, keeps its full logits
        return False
    found = capped(stretched(plain).double(), cap)
    tolerance = max(4 * torch.finfo(plain.dtype).eps, 1e-5)
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())
