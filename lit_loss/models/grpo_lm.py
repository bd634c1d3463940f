"""The shipped diffusion model with a planner, for reinforcement learning."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor, nn

from lit_loss.data.tokenizer import BYTE_VOCAB_SIZE, Tokenizer
from lit_loss.mixins.grpo import DiffusionGRPOMixin
from lit_loss.models.diffusion_lm import DiffusionLM
from lit_loss.models.planner import PlannerHead

_ARCHITECTURE = ("vocab_size", "width", "layers", "heads", "block_size", "shift_logits")


class DiffusionGRPOLM(DiffusionGRPOMixin, DiffusionLM):
    """``DiffusionLM`` with a ``PlannerHead``, trained on rewards.

    Args:
        denoiser_path: A checkpoint file of a ``DiffusionLM`` with the same sizes. Training starts from its weights, and
            it is the reference of ``kl_coefficient``. Without it, the reference is the starting weights.
    """

    def __init__(self, *, denoiser_path: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters()
        self.denoiser_path = denoiser_path
        self.planner = PlannerHead(self.net.head.in_features)
        self._frozen: list[DiffusionLM] = []  # in a list, so that it stays out of checkpoints and optimizers
        self._is_restored = False

    def planner_logits(self, hidden: Tensor, batch: Mapping[str, Any]) -> Tensor:
        return self.planner(hidden)

    def reference_model(self) -> nn.Module | None:
        return self._frozen[0] if self._frozen else None

    @property
    def _has_own_reference(self) -> bool:
        return type(self).reference_model is not DiffusionGRPOLM.reference_model

    def setup(self, stage: str) -> None:
        """Load the denoiser before the first run. A run that has a checkpoint then loads that over it."""
        if self.denoiser_path is None or self._frozen:
            return
        if stage != "fit" and not os.path.exists(self.denoiser_path):
            if not self._is_restored:
                rank_zero_warn(f"{self.denoiser_path} does not exist, so without a ckpt_path the model is untrained.")
            return
        self._frozen.append(self._read_denoiser(self.denoiser_path))
        if not self._is_restored:
            self.net.load_state_dict(self._frozen[0].net.state_dict())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._is_restored = True  # as by `load_from_checkpoint`, whose weights a later fit must keep

    def _own_tokenizer_and_ends(self) -> tuple[Any, list[int]]:
        tokenizer, end_ids = super()._own_tokenizer_and_ends()
        has_bytes = tokenizer is None and self.vocab_size == BYTE_VOCAB_SIZE
        return (Tokenizer(), [Tokenizer.end_id]) if has_bytes else (tokenizer, end_ids)

    def _read_denoiser(self, path: str) -> DiffusionLM:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        with torch.random.fork_rng(devices=[]):
            denoiser = DiffusionLM(**{key: self.hparams[key] for key in _ARCHITECTURE if key in self.hparams})
        for key, value in saved.get("hyper_parameters", {}).items():
            if key in _ARCHITECTURE and value != (own := getattr(denoiser, key, denoiser.hparams.get(key))):
                raise ValueError(f"{path} has {key}={value}, but this model has {key}={own}. Give it the same.")
        denoiser.load_state_dict(saved["state_dict"])
        return denoiser.to(self.net.head.weight.dtype).requires_grad_(False)
