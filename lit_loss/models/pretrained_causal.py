"""A pretrained Hugging Face causal model, with the routers' auxiliary loss if it is a mixture of experts."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lit_loss.functional.documents import document_offsets, moved_back, padding_last
from lit_loss.functional.routing import expert_loads, router_loss_total
from lit_loss.functional.targets import label_key
from lit_loss.functional.terms import Count, LossTerm
from lit_loss.mixins import TokenLossMixin
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.models.pretrained import PretrainedModule
from lit_loss.window.objective import step_of
from lit_loss.window.prepare import Window

_ROUTER_TERM = "router"
_ROUTER_SETTINGS = ("output_router_logits", "num_experts_per_tok")


class PretrainedCausalLM(TokenLossMixin, PretrainedModule):
    """Fine-tunes any model that ``AutoModelForCausalLM`` loads, on padded or packed rows.

    Args:
        model_name: The model's name or folder, which must also hold its tokenizer.
        router_loss_weight: For a mixture of experts, the weight of the load-balancing loss. By default, the model's.
    """

    _auto_class = "AutoModelForCausalLM"

    def __init__(self, model_name: str, *, router_loss_weight: float | None = None, **kwargs: Any) -> None:
        model_name = str(model_name)
        super().__init__(model_name=model_name, shift=True, **kwargs)
        self.save_hyperparameters(ignore="head_kernel")  # a function would keep the checkpoint from loading
        self._take_softcap()
        base = self.net.get_base_model() if hasattr(self.net, "get_base_model") else self.net
        self._takes_positions = "position_ids" in inspect.signature(base.forward).parameters
        config = self.net.config
        own_weight = getattr(config, "router_aux_loss_coef", 0.0)
        self.router_loss_weight = own_weight if router_loss_weight is None else router_loss_weight
        if self.router_loss_weight and not all(hasattr(config, name) for name in _ROUTER_SETTINGS):
            raise ValueError(f"{model_name} has no routers of the usual kind. Set router_loss_weight to 0.")
        self._router_logits: list[Tensor] | None = None  # while they are being collected
        self._expert_loads: Tensor | None = None

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        inputs, order = {"input_ids": input_ids, "attention_mask": attention_mask}, None
        if attention_mask is not None and attention_mask.ndim == 2 and position_ids is None:
            position_ids = document_offsets(attention_mask != 0, None)  # so that padding on the left moves nothing
        elif attention_mask is not None and attention_mask.ndim == 2 and position_ids is not None:
            # A mask would stop transformers from keeping documents apart. Padding at the end needs none.
            order = padding_last(attention_mask)
            inputs = {"input_ids": input_ids.gather(1, order)}
            position_ids = (position_ids * (attention_mask != 0)).gather(1, order)
        if position_ids is not None and self._takes_positions:
            inputs["position_ids"] = position_ids.expand_as(input_ids) + self._first_position
        is_collecting = self._router_logits is not None
        routers = {"output_router_logits": is_collecting} if hasattr(self.net.config, "output_router_logits") else {}
        output = self.net(**inputs, **routers, use_cache=False)  # a cache would stop it too

        def as_given(values: Tensor) -> Tensor:
            return values if order is None else moved_back(values, order)

        if self._router_logits is not None:
            layers = [as_given(layer.view(*input_ids.shape, -1)) for layer in output.router_logits]
            self._router_logits.append(torch.stack(layers))
        return as_given(output.logits)

    def prepare_window(self, microbatches: list[Any], window: Window) -> list[Any]:
        """For the router's loss, find each expert's load over the whole window. That takes an extra forward pass."""
        if not self.router_loss_weight:
            return microbatches
        loads = []
        for microbatch, is_filler in zip(microbatches, window.is_filler, strict=True):
            batch = move_data_to_device(mapping_of(self, microbatch), self.device)
            _, routers = self._with_routers(partial(self.token_logits, batch))
            loads.append(expert_loads(routers, _routed(batch), self.net.config.num_experts_per_tok) * (not is_filler))
        self._expert_loads = window.sum(torch.stack(loads).sum(0))
        return microbatches

    def loss_counts(self, batch: Any) -> dict[str, Count]:
        counts = super().loss_counts(batch)
        self._warn_of_changing_positions(batch)
        if self.router_loss_weight and self._expert_loads is None:
            raise RuntimeError(
                "The router's loss needs `super().prepare_window(...)`. Call it, or set its weight to 0."
            )
        return counts | {_ROUTER_TERM: _routed(mapping_of(self, batch)).sum()} if self.router_loss_weight else counts

    def loss_terms(self, batch: Any) -> dict[str, LossTerm]:
        is_in_window = (step := step_of(self)) is not None and step.is_training
        if not (self.router_loss_weight and is_in_window) or self._expert_loads is None:
            return super().loss_terms(batch)
        terms, routers = self._with_routers(partial(super().loss_terms, batch))
        routed = _routed(mapping_of(self, batch))
        total = router_loss_total(routers, routed, self._expert_loads, self.net.config.num_experts_per_tok)
        return terms | {_ROUTER_TERM: LossTerm(total, routed.sum(), self.router_loss_weight)}

    def _check_evaluation_batch(self, batch: Any, step_name: str) -> None:
        super()._check_evaluation_batch(batch, step_name)
        with suppress(TypeError, ValueError):  # a step of the user's may take batches of any other kind
            self._warn_of_changing_positions(batch)

    def _warn_of_changing_positions(self, batch: Any) -> None:
        rope = getattr(self.net.config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("longrope", "dynamic"):
            limit = rope.get("original_max_position_embeddings") or self.net.config.max_position_embeddings
            batch = mapping_of(self, batch)
            positions = batch.get("position_ids")
            if (batch[label_key(batch)].shape[-1] if positions is None else positions.max() + 1) > limit:
                warnings.warn(
                    f"Beyond {limit} tokens {self.model_name} changes its rotary positions for the whole microbatch, "
                    "so a row's loss depends on its batch mates. Shorten the rows, or take one at a time.",
                    stacklevel=1,
                )

    def _with_routers(self, call: Callable[[], Any]) -> tuple[Any, Tensor]:
        """What ``call`` returns, and the routers' logits of its first forward pass."""
        self._router_logits = []
        try:
            return call(), self._router_logits[0]
        finally:
            self._router_logits = None


def _routed(batch: Mapping[str, Any]) -> Tensor:
    """The tokens that count, prompts included.

    A row of one token is a placeholder on a rank that has no documents, so it is not counted.
    """
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    return (torch.ones_like(ids) if mask is None or mask.ndim > 2 else mask).bool() & (ids.shape[1] > 1)
