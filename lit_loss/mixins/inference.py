"""Running a module outside the Trainer's steps: to score text, or to continue prompts."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.functional.documents import document_offsets
from lit_loss.functional.keys import key_of
from lit_loss.mixins.forward_call import ForwardCall


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """No gradients and no dropout. Afterwards each submodule is in the mode that it had."""
    modes = [(child, child.training) for child in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for child, mode in modes:
            child.training = mode


def check_inputs(call: ForwardCall, inputs: Collection[str]) -> None:
    """Refuse a keyword that would be dropped, such as a misspelt option."""
    for name in inputs:
        if not call.takes(name):
            raise ValueError(f"`{name}` is neither an option of this method nor an argument of `forward`.")


class Prompts:
    """Prompts on the host, with room for the new tokens. Every attribute is ``[rows, length + new tokens]``."""

    def __init__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        new_tokens: int,
        *,
        fill: int,
        seed: int,
        sample_id: Tensor | None,
    ) -> None:
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
            raise ValueError("input_ids must be an integer tensor of shape [rows, length].")
        kept = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).cpu() != 0
        sample_id = torch.arange(len(kept), device="cpu") if sample_id is None else sample_id.cpu()
        if kept.shape != input_ids.shape or sample_id.shape != kept.shape[:1]:
            raise ValueError(
                f"input_ids has shape {tuple(input_ids.shape)}, so attention_mask must too, and sample_id must hold "
                f"one integer a row. They have shapes {tuple(kept.shape)} and {tuple(sample_id.shape)}."
            )
        if new_tokens < 0:
            raise ValueError(f"max_new_tokens must not be negative, but is {new_tokens}.")
        self.ids = F.pad(input_ids.cpu().long(), (0, new_tokens), value=fill)
        self.kept = F.pad(kept, (0, new_tokens), value=True)
        if new_tokens and (self.kept[:, :-1] & ~self.kept[:, 1:]).any():
            raise ValueError('New tokens follow the last column, so pad the prompts on the left: padding_side="left".')
        self.offsets = document_offsets(self.kept, None)
        self.keys = key_of(seed, sample_id[:, None], self.offsets)

    def check_reach(self, call: ForwardCall, inputs: Collection[str], *, is_called_by_user: bool) -> None:
        """Refuse padding that the model would take for text, and inputs that it would never get."""
        if is_called_by_user:
            return
        if not (self.kept.all() or call.takes("attention_mask")):
            raise ValueError(
                "The prompts are padded, but `forward` takes no `attention_mask`. Add it, or give one row at a time."
            )
        check_inputs(call, inputs)

    def batch(self, ids: Tensor, call: ForwardCall, device: torch.device) -> dict[str, Any]:
        """The model's inputs for the first columns. ``**kwargs`` gets a mask and positions only if there is padding."""
        optional = {"attention_mask": self.kept.long(), "position_ids": self.offsets}
        is_unasked = {key: call.takes(key) and not call.names(key) and self.kept.all() for key in optional}
        wanted = {key: values for key, values in optional.items() if not is_unasked[key]}
        return {key: values[:, : ids.shape[1]].to(device) for key, values in ({"input_ids": ids} | wanted).items()}
