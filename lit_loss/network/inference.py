"""Running a module outside the Trainer's steps: to score text, or to continue prompts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.functional.keys import key_of
from lit_loss.network.view import Network


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """No gradients and no dropout. Afterwards each submodule is in the mode that it had."""
    modes = [(child, child.training) for child in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()  # weights that were cast without gradients must not be reused with them
        for child, mode in modes:
            child.training = mode


class Prompts:
    """Prompts on the host, each followed directly by placeholders for its new tokens, and then by padding.

    So a row has the positions that it would have alone, whatever the model makes of padding on the left. The
    placeholders are ``fill``, and more are added until the row's length is a multiple of ``multiple``.
    """

    def __init__(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        new_tokens: int,
        fill: int,
        seed: int,
        sample_id: Tensor | None,
        multiple: int = 1,
    ) -> None:
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
            raise ValueError("input_ids must be an integer tensor of shape [rows, length].")
        ids = input_ids.cpu().long()
        kept = (torch.ones_like(ids) if attention_mask is None else attention_mask.cpu()) != 0
        sample_id = torch.arange(len(ids), device="cpu") if sample_id is None else sample_id.cpu()
        if kept.shape != ids.shape or sample_id.shape != ids.shape[:1]:
            raise ValueError(
                f"input_ids has shape {tuple(ids.shape)}, so attention_mask must too, and sample_id must hold "
                f"one integer a row. They have shapes {tuple(kept.shape)} and {tuple(sample_id.shape)}."
            )
        if new_tokens < 0:
            raise ValueError(f"max_new_tokens must not be negative, but is {new_tokens}.")
        self._device = input_ids.device
        self._given, self._is_token = F.pad(ids, (0, new_tokens), value=fill), F.pad(kept, (0, new_tokens), value=True)
        self.lengths, self.new_tokens = kept.sum(1), new_tokens
        totals = self.lengths[:, None] + new_tokens
        rounded = totals + -totals % multiple
        self.columns = torch.arange(max([0, *rounded.flatten().tolist()]), device="cpu").expand(len(ids), -1)
        self.kept, self._is_asked_for = self.columns < rounded, self.columns < totals
        self.ids = (self.kept * fill).masked_scatter(self._is_asked_for, self._given[self._is_token])
        self.keys = key_of(seed, sample_id[:, None], self.columns)

    def as_given(self, ids: Tensor) -> Tensor:
        """In the caller's columns and on the caller's device, with the new tokens last."""
        return self._given.masked_scatter(self._is_token, ids[self._is_asked_for]).to(self._device)

    def batcher(
        self, network: Network, inputs: Mapping[str, Any], device: torch.device, *, sees_padding: bool, may_fuse: bool
    ) -> Callable[..., dict[str, Any]]:
        """A function that makes the network's batch from the ids so far, for all rows or for a list of them.

        It adds a mask and positions only where they are needed, and does not wait for the device.
        """
        call, needs_mask = network.forward_call, sees_padding and not self.kept.all()
        network.check_inputs(inputs, may_fuse=may_fuse)
        if needs_mask and not network.receives("attention_mask", may_fuse=may_fuse):
            raise ValueError("The prompts differ in length, but `forward` takes no `attention_mask`. Add it there.")
        added = {"position_ids": self.columns} if "position_ids" in call.required else {}
        if needs_mask or network.is_called_by_user(may_fuse=may_fuse) or "attention_mask" in call.names:
            added["attention_mask"] = self.kept.long()
        inputs = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in inputs.items()}

        def batch_of(ids: Tensor, rows: Tensor | None = None) -> dict[str, Any]:
            tokens, chosen = {"input_ids": ids} | added, slice(None) if rows is None else rows
            batch = {key: v[chosen, : ids.shape[1]].to(device, non_blocking=True) for key, v in tokens.items()}
            if rows is None or not inputs:
                return batch | inputs
            rows = rows.to(device, non_blocking=True)
            return batch | {key: values[rows] for key, values in inputs.items()}

        return batch_of
