"""A pretrained Hugging Face causal model, with the routers' auxiliary loss if it is a mixture of experts."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, cast

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lit_loss.functional.attention.visibility import is_worth_taking_apart
from lit_loss.functional.documents import moved_back
from lit_loss.functional.routing import expert_loads, router_loss_total
from lit_loss.functional.targets import Targets
from lit_loss.functional.terms import Count, LossTerm
from lit_loss.loops.attach import current_run
from lit_loss.mixins import TokenLossMixin
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.models.hugging_face.batch_checks import (
    check_dropped_inputs,
    check_only_text_is_packed,
    warn_of_rows_too_long,
)
from lit_loss.models.hugging_face.by_document import call_causal_model
from lit_loss.models.hugging_face.decoding import cached_logits, end_ids_of
from lit_loss.models.hugging_face.denoiser_settings import warn_if_denoiser
from lit_loss.models.hugging_face.faults import Faults, faults_of
from lit_loss.models.hugging_face.inputs import ROW_KEYS, inputs_of, is_given, laid_out
from lit_loss.models.hugging_face.media import (
    WindowMedia,
    agree_on_media,
    comparing_calls,
    media_in,
    with_borrowed_rows,
)
from lit_loss.models.hugging_face.noise import warning_of_noise
from lit_loss.models.hugging_face.routers import Routers, reports_routers, routers_of
from lit_loss.models.hugging_face.sequence_parallel import call_on_slice, causal_pack, check_only_text, over_whole_rows
from lit_loss.models.hugging_face.whole_model import auto_class_for, inputs_of_whole_model
from lit_loss.models.pretrained import PretrainedModule
from lit_loss.network.view import Network
from lit_loss.parallel.sequence import SequenceSlice
from lit_loss.strategies.deepspeed.strategy import ExactDeepSpeed
from lit_loss.strategies.fsdp.strategy import ExactModelParallel
from lit_loss.strategies.weights.unread import read_under_transforms
from lit_loss.window.objective import step_of
from lit_loss.window.prepare import Window
from lit_loss.window.ranks import Ranks

_ROUTER_TERM = "router"


class PretrainedCausalLM(TokenLossMixin, PretrainedModule):
    """Fine-tunes a causal language or vision-language model of transformers, on padded or packed rows.

    Args:
        model_name: The model's name or folder, which must also hold its tokenizer.
        router_loss_weight: For a mixture of experts, the weight of the load-balancing loss. By default, the model's.
        multimodal: Load the whole of a model of which ``AutoModelForCausalLM`` loads only the text part, such as
            Llama 4 or Qwen3.5.
    """

    _auto_class = "AutoModelForCausalLM"
    _has_own_router_weight = False
    _media = WindowMedia()  # of the current window, under DeepSpeed or FSDP2
    _faults: Faults | None = None
    _inputs_of_whole_model: frozenset[str] = frozenset()
    _watched_inputs: frozenset[frozenset[str]] = frozenset()

    def __init__(
        self, model_name: str, *, router_loss_weight: float | None = None, multimodal: bool = False, **kwargs: Any
    ) -> None:
        model_name, self._wants_whole_model = str(model_name), multimodal
        super().__init__(model_name=model_name, shift=True, **kwargs)
        self.save_hyperparameters(ignore="head_kernel")  # a function would keep the checkpoint from loading
        self._take_softcap()
        warn_if_denoiser(self._source)
        self._has_own_router_weight = router_loss_weight is None
        own_weight = 0.0 if self._routers is None else self._routers.weight
        self.router_loss_weight = own_weight if router_loss_weight is None else router_loss_weight
        if self.router_loss_weight and self._routers is None:
            raise ValueError(f"{model_name} has no routers of the usual kind. Set router_loss_weight to 0.")
        self._router_logits: list[Tensor] | None = None  # while they are being collected
        self._expert_loads: Tensor | None = None

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        sequence_slice: SequenceSlice | None = None,
        **inputs: Any,
    ) -> Tensor:
        """The logits. ``inputs`` are any others that the model reads, such as ``pixel_values``."""
        read_under_transforms(self)
        if unknown := [name for name in inputs if name not in self._model_inputs]:
            raise TypeError(f"{self.model_name} has no input named `{unknown[0]}`.")
        inputs = self._given(inputs | dict(zip(ROW_KEYS, (input_ids, attention_mask, position_ids), strict=True)))
        if sequence_slice is not None:
            return self._logits_of_slice(inputs, sequence_slice)
        is_collecting = self._router_logits is not None
        media = self._media if is_collecting or step_of(self) else WindowMedia()
        if media.borrowed_rows is not None and not media_in(inputs):
            borrowed = self.trainer.precision_plugin.convert_input(media.borrowed_rows)
            inputs = with_borrowed_rows(inputs, move_data_to_device(borrowed, input_ids.device))
        given_mask = inputs.get("attention_mask")
        inputs, order = self._laid_out(inputs)
        with self._comparing_calls() if media.has_any else nullcontext():
            output, shape = self._run(inputs, given_mask, with_routers=is_collecting), inputs["input_ids"].shape

        def as_given(values: Tensor) -> Tensor:
            if values.shape[:-1] != shape:
                return values  # for the loss to refuse, on all ranks
            values = values if order is None else moved_back(values, order)
            return values if shape == input_ids.shape else values[: len(input_ids), : input_ids.shape[1]]

        if self._router_logits is not None and self._routers is not None:
            layers = self._routers.logits_in(output, inputs["input_ids"])
            self._router_logits.append(torch.stack([as_given(layer) for layer in layers]))
        return as_given(output.logits)

    def prepare_window(self, microbatches: list[Any], window: Window) -> list[Any]:
        """For the router's loss, find each expert's load over the whole window. That takes an extra forward pass."""
        if self.router_loss_weight:
            self._tried_faults()  # which may find that there are no routers
        if not self.router_loss_weight or self._routers is None:
            return microbatches
        if len(self.token_batches(microbatches[0])) > 1:
            raise ValueError("The routers' loss takes one token batch in a microbatch. Set router_loss_weight to 0.")
        self._agree_on_media(microbatches, window)
        loads = []
        for microbatch, is_filler in zip(microbatches, window.is_filler, strict=True):
            batch = move_data_to_device(mapping_of(self, microbatch), self.device)
            _, routers = self._with_routers(partial(self.token_logits, self._own_slice(batch)))
            loads.append(expert_loads(routers, _routed(batch), self._routers.top_k) * (not is_filler))
        self._expert_loads = window.sum(torch.stack(loads).sum(0))
        return microbatches

    def loss_counts(self, batch: Any) -> dict[str, Count]:
        counts = super().loss_counts(batch)
        if self.router_loss_weight and self._expert_loads is None:
            raise RuntimeError(
                "The router's loss needs `super().prepare_window(...)`. Call it, or set its weight to 0."
            )
        return counts | {_ROUTER_TERM: _routed(mapping_of(self, batch)).sum()} if self.router_loss_weight else counts

    def loss_terms(self, batch: Any) -> dict[str, LossTerm]:
        is_in_window = (step := step_of(self)) is not None and step.is_training
        if not (self.router_loss_weight and is_in_window) or self._expert_loads is None or self._routers is None:
            return super().loss_terms(batch)
        terms, routers = self._with_routers(partial(super().loss_terms, batch))
        routed = _routed(mapping_of(self, batch))
        total = router_loss_total(routers, routed, self._expert_loads, self._routers.top_k)
        return terms | {_ROUTER_TERM: LossTerm(total, routed.sum(), self.router_loss_weight)}

    # Loading and calling the model.

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        self._meet_engine()

    def _auto_class_for(self, config: Any) -> str:
        self._inputs_of_whole_model = inputs_of_whole_model(config)
        return auto_class_for(config, self.model_name, multimodal=self._wants_whole_model)

    @cached_property
    def _routers(self) -> Routers | None:
        return routers_of(self.net)

    @cached_property
    def _model_inputs(self) -> frozenset[str]:
        return inputs_of(self.net)

    def _known_tokenizer(self) -> Any:
        with suppress(Exception):  # a user's own loader needs none
            return self._source.tokenizer()
        return None

    def _further_inputs(self) -> Collection[str]:
        return self._model_inputs

    def _given(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of a batch that are for the model."""
        return {
            key: batch[key] for key in batch if (key in ROW_KEYS or key in self._model_inputs) and is_given(batch[key])
        }

    def _laid_out(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], Tensor | None]:
        """No token of a causal model sees the padding after it. Told of it, transformers would mask the whole rows."""
        inputs, order = laid_out(given)
        is_plainly_causal = self._attends_by_document and self._faults == Faults()
        is_padded_text = inputs.keys() == {"input_ids", "attention_mask"} and inputs["attention_mask"].ndim == 2
        if is_plainly_causal and is_padded_text and is_worth_taking_apart(inputs["input_ids"]):
            inputs["attention_mask"] = torch.ones_like(inputs["attention_mask"])
        return inputs, order

    def _run(self, inputs: dict[str, Any], given_mask: Tensor | None = None, *, with_routers: bool = False) -> Any:
        if (positions := inputs.pop("position_ids", None)) is not None and "position_ids" in self._model_inputs:
            inputs["position_ids"] = positions + self._first_position
        routers = {} if self._routers is None else {"output_router_logits": with_routers}
        options = routers | {"use_cache": False}  # a cache would let packed documents see each other
        return call_causal_model(
            self.net, self.model_name, inputs, given_mask=given_mask, is_tried=self._attends_by_document, **options
        )

    def _logits_of_slice(self, inputs: Mapping[str, Any], part: SequenceSlice) -> Tensor:
        check_only_text(inputs)
        given = {key: value for key, value in self._given(part.whole).items() if key in ROW_KEYS}
        given_mask = given.get("attention_mask")
        whole, order = self._laid_out(given)
        columns = torch.arange(part.length, device=whole["input_ids"].device).expand_as(whole["input_ids"])
        whole |= {
            "input_ids": inputs["input_ids"],
            "position_ids": whole.get("position_ids", columns) + self._first_position,
        }
        routers = {} if self._routers is None else {"output_router_logits": self._router_logits is not None}
        pack = None if "attention_mask" in whole else causal_pack(self.net, whole["position_ids"], given_mask)
        output = call_on_slice(self.net, part, order, pack, **whole, **routers, use_cache=False)
        if self._router_logits is not None and self._routers is not None:
            layers = self._routers.logits_in(output, inputs["input_ids"])
            self._router_logits.append(torch.stack([over_whole_rows(layer, part) for layer in layers]))
        return output.logits

    def _cached_logits(self, length: int) -> Callable[[Tensor], Tensor] | None:
        return cached_logits(self, self.net, length)

    def _default_end_ids(self) -> list[int]:
        return end_ids_of(self.net, self._text.format_if_available(self))

    def _agree_on_window(self, survey: Any, batches: list[Any], window: Window) -> None:
        super()._agree_on_window(survey, batches, window)
        self._agree_on_media(batches, window)

    def _agree_on_media(self, batches: list[Any], window: Window) -> None:
        is_multimodal = self.net.config.get_text_config() is not self.net.config or "pixel_values" in self._model_inputs
        strategy, self._media = self.trainer.strategy, WindowMedia()
        if is_multimodal and self.trainer.world_size > 1 and isinstance(strategy, ExactDeepSpeed | ExactModelParallel):
            inputs = [self._given(batch) for batch in self._readable(batches) if "input_ids" in batch]
            self._media = agree_on_media(inputs, window)

    def _comparing_calls(self) -> AbstractContextManager[None]:
        run = current_run(self.trainer)  # whose ranks know the message's slots already
        return comparing_calls(self.net, run.ranks if run else Ranks(cast(Any, self.trainer.strategy)))

    # What is refused or warned of.

    def _checked_targets(self, batch: Any) -> Targets:
        targets, batch = super()._checked_targets(batch), mapping_of(self, batch)
        name, read, given = self.model_name, self._model_inputs, self._given(batch)
        if self._slices is not None:
            check_only_text(given)
        unloaded = self._inputs_of_whole_model - read
        check_dropped_inputs(batch, name, read=read, unloaded=unloaded, is_passed=Network(self).receives)
        check_only_text_is_packed(given, name)
        warn_of_rows_too_long(batch, name, self.net.config.get_text_config())
        return targets

    def _check_evaluation_batch(self, batch: Any, step_name: str) -> None:
        super()._check_evaluation_batch(batch, step_name)
        for mapping in () if self._is_token_step(step_name) else self._readable([batch]):
            if "input_ids" in mapping:
                warn_of_rows_too_long(mapping, self.model_name, self.net.config.get_text_config())

    def _checking_pass(self, batch: Mapping[str, Any]) -> AbstractContextManager[None]:
        if fault := self._tried_faults().of_batch(batch):
            self._refuse_if(torch.tensor(True), f"{self.model_name} {fault}")
        is_in_window = (step := step_of(self)) is not None and step.is_training
        return self._watching_noise(batch) if is_in_window else nullcontext()

    def _tried_faults(self) -> Faults:
        """The first step tries the model, since only then are its weights sure to be there."""
        if self._faults is None:
            if self.router_loss_weight and self._has_own_router_weight and not reports_routers(self.net, self.device):
                self.router_loss_weight = 0.0  # a dense model of a family that also has mixtures of experts
            routers = self._routers if self.router_loss_weight else None
            self._faults = faults_of(self, self.model_name, lambda **inputs: self._run(inputs).logits, routers)
        return self._faults

    def _watching_noise(self, batch: Mapping[str, Any]) -> AbstractContextManager[None]:
        """Watch the first training pass with each set of inputs, since a vision tower runs only on images."""
        if self._keeps_noise or torch.compiler.is_compiling():
            return nullcontext()
        if (inputs := frozenset(self._given(batch))) in self._watched_inputs:
            return nullcontext()
        self._watched_inputs |= {inputs}
        return warning_of_noise(self.net, self.device, self.model_name)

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
