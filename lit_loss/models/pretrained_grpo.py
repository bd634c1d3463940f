"""A pretrained Hugging Face model as a masked diffusion model that learns from rewards."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_loss.data import TextDataModule
from lit_loss.data.tokenizer import Tokenizer, tokenizer_of
from lit_loss.mixins.grpo import DiffusionGRPOMixin
from lit_loss.models.planner import PlannerHead
from lit_loss.models.pretrained import longest_row_of, text_format_of
from lit_loss.models.pretrained_diffusion import PretrainedDiffusionLM

_PLANNER_FILE = "planner.pt"  # not safetensors, since some programs read every such file as the model's weights


class PretrainedGRPOLM(DiffusionGRPOMixin, PretrainedDiffusionLM):
    """``PretrainedDiffusionLM`` with ``DiffusionGRPOMixin``. With ``rollout_sampler="planner"`` it gets a planner.

    Args:
        model_name: The model's name or folder, which must also hold its tokenizer. It is the reference too. If it is an
            export of this class, the planner starts from the exported one.
    """

    def __init__(self, model_name: str, **kwargs: Any) -> None:
        model_name = str(model_name)
        super().__init__(model_name=model_name, **kwargs)
        self.planner = self._new_planner() if self.rollout_sampler == "planner" else None

    def planner_logits(self, hidden: Tensor, batch: Mapping[str, Any]) -> Tensor:
        if self.planner is None:
            raise ValueError('The module has no planner. Build it with rollout_sampler="planner", and train that.')
        return self.planner(hidden.to(next(self.planner.parameters()).dtype))  # which is float32, as adapters are

    def save_pretrained(
        self, folder: str | Path, *, merge_lora: bool = True, dtype: str | torch.dtype | None = None
    ) -> None:
        """As ``PretrainedDiffusionLM`` does. A planner is written beside the model, where this class finds it again.

        Args:
            folder: The folder to write to.
            merge_lora: Merge any LoRA adapters into the written weights. With False, only the adapters are written.
            dtype: That of the model's written weights. By default, the one that it was loaded in.
        """
        super().save_pretrained(folder, merge_lora=merge_lora, dtype=dtype)
        (path := Path(folder, _PLANNER_FILE)).unlink(missing_ok=True)  # an earlier export's
        if self.planner is not None:
            torch.save({name: values.cpu() for name, values in self.planner.state_dict().items()}, path)

    def _new_planner(self) -> PlannerHead:
        if (head := self.output_head()) is None:
            raise ValueError(
                f"A planner reads the hidden states, which {self.model_name} does not give apart from its logits. "
                'Set rollout_sampler="confidence" and likelihood="one_pass".'
            )
        planner = PlannerHead(head.in_features)  # type: ignore[arg-type]
        if (path := self._source._file(_PLANNER_FILE)) is not None:
            planner.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        return planner

    def _own_tokenizer_and_ends(self) -> tuple[Any, list[int]]:
        tokenizer, end_ids = super()._own_tokenizer_and_ends()
        if tokenizer is not None:
            return tokenizer, end_ids
        text = text_format_of(self)
        return self._trained_tokenizer, sorted(self._trained_tokenizer.stop_ids) if text is None else text.end_ids

    @cached_property
    def _trained_tokenizer(self) -> Tokenizer:
        text = text_format_of(self)
        return tokenizer_of(self.model_name if text is None else text.tokenizer_name, self)

    def _check_length(self, data: TextDataModule | None) -> None:
        longest, new_tokens = longest_row_of(self), self.max_new_tokens or self.canvas_length or 0
        if data is None or longest is None:
            return
        row = data.max_length + new_tokens
        if row + -row % (self.block_size or 1) > longest:  # a last block may be filled up
            raise ValueError(
                f"{self.model_name} takes {longest} positions, but a prompt may have max_length={data.max_length} "
                f"tokens, and gets {new_tokens} new ones. Lower max_length or max_new_tokens."
            )
