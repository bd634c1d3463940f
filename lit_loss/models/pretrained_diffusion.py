"""A pretrained Hugging Face model as a masked diffusion model: an encoder as it is, or a causal model converted."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from lit_loss.functional.options import check_whole_number
from lit_loss.functional.targets import Targets
from lit_loss.mixins import MaskedDiffusionMixin
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.models.hugging_face.adapters import has_adapters
from lit_loss.models.hugging_face.added_tokens import embedded_ids, without_trained_row
from lit_loss.models.hugging_face.batch_checks import check_no_media, warn_of_later_turns, warn_of_rows_too_long
from lit_loss.models.hugging_face.block_cache import why_no_cache
from lit_loss.models.hugging_face.conversion import (
    call_options,
    check_is_decoder,
    check_takes_masks,
    tried_reach,
    warn_of_router_loss,
    widest_row,
)
from lit_loss.models.hugging_face.decoding import end_ids_of, longest_cached_row
from lit_loss.models.hugging_face.denoiser_settings import DenoiserSettings
from lit_loss.models.hugging_face.noise import warning_of_noise
from lit_loss.models.hugging_face.own_code import own_options
from lit_loss.models.hugging_face.pack_attention import Pack
from lit_loss.models.hugging_face.whole_model import auto_class_for, inputs_of_whole_model
from lit_loss.models.pretrained_both_ways import ENCODERS, BothWaysModule, source_of
from lit_loss.parallel.sequence import SequenceSlice
from lit_loss.window.objective import step_of


class PretrainedDiffusionLM(MaskedDiffusionMixin, BothWaysModule):
    """Fine-tunes a Hugging Face model as a denoiser. A causal model is made to look both ways, or by blocks.

    Args:
        model_name: The name or folder of a causal model, of a BERT, DistilBERT, ModernBERT, RoBERTa or XLM-RoBERTa
            model, or of a denoiser with its own code, such as LLaDA or Dream. It must also hold the tokenizer.
        mask_token_id: The id that hides a token. By default the model's own mask token, or else a new one.
        as_exported: If ``model_name`` is an export of this module, options that are left at their defaults, such as
            ``block_size`` and ``shift_logits``, get the values that it was trained with. False keeps only its mask.
        router_loss_weight: A mixture of experts is trained without its load-balancing loss, with a warning. Set this
            to 0 to accept that. Other weights are refused.
    """

    _is_mask_trained = _has_watched_noise = _may_omit_router_loss = False
    _media_inputs: frozenset[str] = frozenset()

    def __init__(
        self,
        model_name: str,
        *,
        mask_token_id: int | None = None,
        as_exported: bool = True,
        router_loss_weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        model_name, self._may_omit_router_loss = str(model_name), router_loss_weight == 0
        if router_loss_weight:
            raise ValueError(
                "The routers' loss needs the experts' loads over a whole window before its masks are drawn, so "
                "diffusion can't have it. Set router_loss_weight to 0."
            )
        source = source_of(model_name, kwargs)
        config, tokenizer, saved = source.config(), source.tokenizer(), DenoiserSettings.saved_in(source)
        given: dict[str, Any] = kwargs | ({} if mask_token_id is None else {"mask_token_id": mask_token_id})
        is_encoder = config.model_type in ENCODERS and not getattr(config, "is_decoder", False)
        has_own_code = source.is_own_denoiser()
        self._is_causal = not (is_encoder or has_own_code)
        if self._is_causal:
            check_is_decoder(config, model_name, ENCODERS)
            check_takes_masks(given.get("attn_implementation") or "sdpa", model_name)
        if mask_token_id is not None:
            check_whole_number("mask_token_id", mask_token_id, 0)

        inherited = saved if as_exported else None
        taken = {} if inherited is None else inherited.taken_over(given, model_name)
        options = {"mask_token_id": None if saved is None else saved.mask_token_id} | given | taken
        if has_own_code:
            shift = {} if saved is None else {"shift_logits": saved.shift_logits}
            options |= own_options(model_name, config, tokenizer, shift | options)
        # An export that needed an end token has settled it, also if it went without.
        if not is_encoder and (inherited is None or not _is_filled_up(asdict(inherited))):
            options |= _end_token_option(options, tokenizer)
        own_ids = (options["mask_token_id"], tokenizer.mask_token_id, getattr(config, "mask_token_id", None))
        self._appends_mask = all(i is None for i in own_ids)
        mask_id = next(i for i in (*own_ids, _id_after(tokenizer.get_vocab())) if i is not None)

        # The command line finds the options of the base classes only if `kwargs` itself is passed on.
        kwargs.update({name: value for name, value in options.items() if name != "mask_token_id"})
        super().__init__(model_name=model_name, mask_token_id=mask_id, vocab_size=len(tokenizer), **kwargs)
        self.save_hyperparameters(ignore="head_kernel")  # a function would keep the checkpoint from loading
        self.hparams.update({name: value for name, value in taken.items() if name in given})  # also the command line's
        self._take_softcap()
        if self._is_causal:
            self._convert()
        self._note_end_ids()
        # A decoder has never read a mask, even if its tokenizer has one.
        is_published = not self._is_causal and mask_token_id in (None, *own_ids[1:])
        self._add_mask_row(is_learnt=is_published if saved is None else saved.mask_token_id == self.mask_token_id)

    def output_head(self) -> nn.Module | None:
        """The output layer, or None if the model changes its logits after it in a way that we can't reproduce."""
        return without_trained_row(super().output_head(), self.mask_token_id)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._note_end_ids()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._is_mask_trained = True
        self._note_end_ids()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self._is_mask_trained = True
        return super().load_state_dict(state_dict, *args, **kwargs)

    @property
    def _is_encoder(self) -> bool:
        return not self._is_causal and self._own_code is None

    # Converting and calling a causal model.

    def _convert(self) -> None:
        self._reach = tried_reach(self.net, self.model_name, self._first_position)
        self.vocab_size = min(self.vocab_size or 0, embedded_ids(self.net))  # a tokenizer may list an image's ids too

    def _auto_class_for(self, config: Any) -> str:
        if not self._is_causal:
            return self._auto_class
        self._media_inputs = inputs_of_whole_model(config)
        return auto_class_for(config, self.model_name, multimodal=False)

    def _call_net(self, inputs: dict[str, Any], pack: Pack | None, part: SequenceSlice | None) -> Any:
        if not self._is_causal:
            return super()._call_net(inputs, pack, part)
        if (widest := widest_row(self.net)) is not None and inputs["input_ids"].shape[1] > widest:
            self._refuse_if(
                torch.tensor(True),
                f"Beyond {widest} columns {self.model_name} scales its attention by the column and not the position. "
                "Keep rows and packs to that length, or to half of it with block_size.",
            )
        is_training = (step := step_of(self)) is not None and step.is_training and self.net.training
        is_watched = is_training and not (self._has_watched_noise or self._keeps_noise or torch.compiler.is_compiling())
        if is_watched:
            self._has_watched_noise = True
        with warning_of_noise(self.net, self.device, self.model_name) if is_watched else nullcontext():
            return super()._call_net(inputs | call_options(self.net), pack, part)

    def _checked_targets(self, batch: Any) -> Targets:
        targets, batch = super()._checked_targets(batch), mapping_of(self, batch)
        if self._is_causal:
            check_no_media(batch, self.model_name, self._media_inputs)
            warn_of_rows_too_long(batch, self.model_name, self.net.config.get_text_config())
        if self.block_size != 1:
            warn_of_later_turns(targets, [i for i in (self.end_token_id, *self._further_end_ids) if i is not None])
        return targets

    def _why_net_has_no_cache(self) -> str | None:
        return why_no_cache(self.net) if self._is_causal else "only a converted causal model has one"

    @property
    def _longest_cached_row(self) -> float:
        return min(longest_cached_row(self.net), widest_row(self.net) or torch.inf)

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        self._meet_engine()
        if self.trainer.state.fn == "fit":
            self._is_mask_trained = True
            if not self._may_omit_router_loss:
                warn_of_router_loss(self.net, self.model_name)

    # The mask token and the end tokens.

    def _add_mask_row(self, *, is_learnt: bool) -> None:
        """Under LoRA the embedding is frozen, so a row that is not learnt yet must be trained like a new one."""
        has_row = self.mask_token_id < embedded_ids(self.net)
        is_in_tokenizer = self.mask_token_id < (self.vocab_size or 0)
        if not has_row or not (is_learnt or (is_in_tokenizer and not has_adapters(self.net))):
            self._add_tokens([self.mask_token_id])

    def _make_room_for(self, vocabulary: Mapping[str, int], ids: Sequence[int]) -> None:
        if self._appends_mask and (after_all := _id_after(vocabulary)) > self.mask_token_id:
            if self._is_mask_trained:
                raise ValueError(
                    f"The data's tokenizer has a token with id {self.mask_token_id}, which this module has learnt as "
                    "its mask. Export the module, add your tokens to the export's tokenizer, and name that folder as "
                    "model_name."
                )
            ids = [*ids, after_all]
        super()._make_room_for(vocabulary, ids)

    def _add_tokens(self, ids: Sequence[int]) -> None:
        if self._appends_mask:
            self.mask_token_id = max([self.mask_token_id, *ids])
        super()._add_tokens(ids)

    def _note_end_ids(self) -> None:
        """A chat's answer may end in another token than a document does. A last block is filled up after either."""
        if not self._is_encoder:
            self._further_end_ids = tuple(end_ids_of(self.net, self._text.format_if_available(self)))

    def _default_end_ids(self) -> Sequence[int]:
        if self._is_encoder or self.block_size is None:
            return ()
        return tuple(dict.fromkeys(i for i in (self.end_token_id, *self._further_end_ids) if i is not None))

    @property
    def _draws_in_stages(self) -> bool:
        """So that rounding seldom changes a token. An encoder's seeds keep the texts of the first release."""
        return not self._is_encoder

    def _denoiser_settings(self) -> DenoiserSettings:
        return DenoiserSettings.of(self)


def _id_after(vocabulary: Mapping[str, int]) -> int:
    return max(vocabulary.values(), default=0) + 1


def _is_filled_up(options: Mapping[str, Any]) -> bool:
    """Without an end token to fill it up, a short last block would give the end of a document away."""
    return options.get("canvas_length") is not None or options.get("block_size") not in (None, 1)


def _end_token_option(options: Mapping[str, Any], tokenizer: Any) -> dict[str, int]:
    ends = [i for i in (tokenizer.eos_token_id, tokenizer.sep_token_id) if i is not None]
    is_missing = _is_filled_up(options) and options.get("end_token_id") is None
    return {"end_token_id": ends[0]} if is_missing and ends else {}
