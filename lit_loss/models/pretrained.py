"""What the modules around Hugging Face models share: loading, LoRA, checkpoints and export."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from lit_loss.data import TextDataModule
from lit_loss.data.extras import import_extra
from lit_loss.data.text_format import TextFormat
from lit_loss.loops.coming_checkpoint import coming_checkpoint
from lit_loss.models.hugging_face.adapters import adapted, check_adapters_run, with_saved_adapter
from lit_loss.models.hugging_face.added_tokens import added_ids, extends, grow, with_tokens
from lit_loss.models.hugging_face.by_document import can_attend_by_document
from lit_loss.models.hugging_face.decoding import take_generation_config
from lit_loss.models.hugging_face.denoiser_settings import DenoiserSettings
from lit_loss.models.hugging_face.export import export
from lit_loss.models.hugging_face.frozen import FrozenWeights
from lit_loss.models.hugging_face.head import is_head_separable, softcap_of, without_head
from lit_loss.models.hugging_face.loading import load, probed, stacks_of
from lit_loss.models.hugging_face.noise import silence, silence_layers
from lit_loss.models.hugging_face.own_code import own_auto_class
from lit_loss.models.hugging_face.own_code_attention import OwnCodeCall
from lit_loss.models.hugging_face.precision import (
    check_engine,
    check_quantization,
    mark_float32,
    sparing_float32,
    warn_of_half_precision,
)
from lit_loss.models.hugging_face.source import Source, dtype_of, plain_arguments
from lit_loss.models.hugging_face.splittable import Splittable
from lit_loss.models.hugging_face.tied_adapters import load_untied_adapters_apart, untie_if_tie_cannot_hold
from lit_loss.models.hugging_face.trained_text import TrainedText
from lit_loss.models.optimizer import OptimizedModule
from lit_loss.parallel.placement import is_sharded
from lit_loss.strategies.weights.files import saved_entries

_ADDED_TOKENS = "added_token_ids"  # a buffer, so that a state dict alone says how its model has grown
_ADDED_TOKENS_KEY = "lit_loss_added_tokens"  # the same in a checkpoint, where it is found without reading any shards


class PretrainedModule(Splittable, OptimizedModule):
    """Holds a Hugging Face model as ``net``. Each weight is read when it is first used, or by the rank that shards it.

    Args:
        model_name: The name or folder of a model with its tokenizer, or of an adapter to train further.
        dtype: The dtype to load in, such as "bfloat16", or "auto" for the source's. By default, float32.
        attn_implementation: As in transformers, such as "sdpa" or "flash_attention_2".
        revision: The branch, tag or commit of the model and its tokenizer.
        trust_remote_code: Run the code that the model or its tokenizer comes with.
        from_pretrained_kwargs: Any other arguments of ``from_pretrained``, such as ``quantization_config``.
        compile: Have the Trainer's run compile each layer with ``torch.compile``.
        save_frozen: With False, checkpoints leave out the frozen weights that can be read from ``model_name`` again.
        lora: Train LoRA adapters alone, with these arguments of PEFT's ``LoraConfig``, such as ``{"r": 8}``.
        dropout: Keep the model's own dropout. It is off by default, because its noise depends on the split.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory.
        learning_rate: The peak learning rate.
        weight_decay: AdamW's decay, for matrices only.
        warmup_steps: The number of updates over which the learning rate rises.
    """

    _auto_class: ClassVar[str]
    _is_causal = True  # the model as it was published
    # For a module that was pickled before these existed.
    _frozen: FrozenWeights | None = None
    _own_code: OwnCodeCall | None = None  # for a denoiser that comes with its own code
    _compiles = _keeps_noise = _attends_by_document = False
    _appends_mask = False  # whether it has added a mask token, which comes after all the tokens of its text
    save_frozen = True

    def __init__(
        self,
        *,
        model_name: str,
        dtype: str | torch.dtype | None = None,
        attn_implementation: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        from_pretrained_kwargs: dict[str, Any] | None = None,
        compile: bool = False,
        save_frozen: bool = True,
        lora: dict[str, Any] | None = None,
        dropout: bool = False,
        gradient_checkpointing: bool = False,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 20,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model_name, self.save_frozen, self._compiles = str(model_name), save_frozen, compile
        self.learning_rate, self.weight_decay, self.warmup_steps = learning_rate, weight_decay, warmup_steps
        source = Source.find(self.model_name, revision, trust_remote_code, from_pretrained_kwargs)
        adapters = _adapter_config(source, lora)
        config, arguments = source.config_and_arguments()
        check_quantization(config, arguments, adapters)
        self._keeps_noise = dropout
        self._silenced = {} if dropout else silence(config)
        arguments["dtype"] = dtype_of(dtype)
        if attn_implementation is not None:
            arguments["attn_implementation"] = attn_implementation

        # A causal module goes on to `_auto_class_for`, which refuses such a denoiser.
        if not self._is_causal and source.is_own_denoiser():
            self._own_code = OwnCodeCall(self.model_name, gradient_checkpointing, dropout)
            gradient_checkpointing = False  # that call does it, since it must set the masks again
        auto_class = own_auto_class(config) if self._own_code else self._auto_class_for(config)
        net, stored = load(auto_class, source, config, arguments)
        self._source = replace(source, dtype=net.config.dtype)
        self._frozen = FrozenWeights(net, stored, source.model.name)
        mark_float32(net)
        if gradient_checkpointing:
            net.gradient_checkpointing_enable({"use_reentrant": False})
            net.disable_input_require_grads()  # only the reentrant kind needs these hooks, and they can't be pickled
        if source.base is not None:
            if ids := added_ids(net, source.base.tokenizer(), source.tokenizer().get_vocab()):
                grow(net, max(ids) + 1, stored)
            take_generation_config(net, source)
            net = with_saved_adapter(net, source, adapters)
        elif adapters is not None:
            net = adapted(net, adapters)
        if gradient_checkpointing:  # PEFT has added them again
            net.disable_input_require_grads()
        self.net: Any = net.train()
        if not dropout:
            silence_layers(self.net)
        self._is_head_separable = probed(self.net, is_head_separable)
        if adapters is not None and not self._is_head_separable:  # otherwise the probe has just run them
            check_adapters_run(self.net)
        if self._own_code is not None:
            self._own_code.check(self.net)
        else:
            self._attends_by_document = can_attend_by_document(self.net, is_causal=self._is_causal)

    def hidden_states(self, batch: Mapping[str, Any]) -> torch.Tensor:
        with without_head(self.net):
            return self.token_logits(batch)  # type: ignore[operator]

    def output_head(self) -> torch.nn.Module | None:
        """The output layer, or None if the model changes its logits after it in a way that we can't reproduce."""
        return self.net.get_output_embeddings() if self._is_head_separable else None

    def tokenizer_options(self, tokenizer_name: str | None) -> dict[str, Any]:
        """The arguments with which the data loads a tokenizer: the model's own, if it names the same source.

        Args:
            tokenizer_name: The name or folder of the data's tokenizer.
        """
        return self._source.tokenizer_options if tokenizer_name == self.model_name else {}

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        data = data if isinstance(data, TextDataModule) else None
        self._check_length(data)
        self._fit_vocabulary(data)
        self._text.on_setup(self)
        if stage == "fit":
            untie_if_tie_cannot_hold(self.net, self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        self._text.on_save(self, checkpoint)
        if self._added_tokens:
            checkpoint[_ADDED_TOKENS_KEY] = self._added_tokens
        if self._frozen is not None:
            self._frozen.leave_out(self, checkpoint, save_frozen=self.save_frozen)
        saved = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        if given := saved.get("from_pretrained_kwargs"):  # a config object would keep the checkpoint from loading
            saved["from_pretrained_kwargs"] = plain_arguments(given)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._text.on_load(self, checkpoint)
        self._add_tokens(checkpoint.get(_ADDED_TOKENS_KEY, ()))
        if self._frozen is not None:
            self._frozen.put_back(self, checkpoint)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if _ADDED_TOKENS in state_dict:
            self._add_tokens(state_dict[_ADDED_TOKENS].tolist())
        if self._frozen is not None:
            state_dict = self._frozen.with_own_quantized(self, state_dict)
        load_untied_adapters_apart(self, state_dict)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def save_pretrained(
        self, folder: str | Path, *, merge_lora: bool = True, dtype: str | torch.dtype | None = None
    ) -> None:
        """Write the model for ``from_pretrained``, with the tokenizer, template and end tokens of its training data.

        Call it on one rank.

        Args:
            folder: The folder to write to.
            merge_lora: Merge any LoRA adapters into the written weights. With False, only the adapters are written, for
                PEFT.
            dtype: That of the written weights, such as "bfloat16". By default, the one that the model was loaded in.
        """
        export(
            self.net,
            folder,
            source=self._source,
            silenced=self._silenced,
            text=self._text.format(self),
            denoiser=self._denoiser_settings(),
            merge_lora=merge_lora,
            dtype=dtype,
        )

    def _denoiser_settings(self) -> DenoiserSettings | None:
        return None

    @cached_property
    def _text(self) -> TrainedText:
        return TrainedText(self.model_name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Every cast passes through here, such as that of ``precision="bf16-true"``."""
        return super()._apply(sparing_float32(self, fn), recurse)

    def _meet_engine(self) -> None:
        """Called just before the engine takes the model, also if a subclass has replaced ``setup``."""
        check_engine(self.net, self.trainer)
        if self.trainer.state.fn == "fit":
            warn_of_half_precision(self, self.trainer)
        if self._compiles:  # in place, so that no name changes, and by layer, so that engines can gather in between
            # torch recurses without end when it traces tensor-parallel layers for shapes that vary.
            options = {"dynamic": False} if getattr(self.trainer.strategy, "tensor_parallel_size", 1) > 1 else {}
            for layer in [layer for stack in stacks_of(self.net) for layer in stack] or [self.net]:
                layer.compile(**options)

    def _auto_class_for(self, config: Any) -> str:
        return self._auto_class

    def _check_length(self, data: TextDataModule | None) -> None:
        longest = longest_row_of(self)
        if data is not None and longest is not None and data.max_length > longest:
            raise ValueError(
                f"{self.model_name} takes {longest} positions, but the data has max_length={data.max_length}."
            )

    def _fit_vocabulary(self, data: TextDataModule | None) -> None:
        """Add the tokens that the data's tokenizer, or else the source's, has over the model."""
        tokenizer = None
        with suppress(*([Exception] if data is None else [])):  # a user's own loader needs none
            tokenizer = self._source.tokenizer()
        own = {} if tokenizer is None else tokenizer.get_vocab()
        vocabulary = own if data is None else data.tokenizer.vocabulary()
        if not extends(vocabulary, own):
            raise ValueError(
                f"The data's tokenizer has other tokens than {self.model_name}. Set the data's tokenizer_name to that."
            )
        if data is not None:
            wanted = self.tokenizer_options(data.tokenizer_name).get("revision")
            if wanted is not None and getattr(data.tokenizer, "revision", None) != wanted:
                raise ValueError(
                    f"The data had loaded its tokenizer before it met the model, so not at revision {wanted}. "
                    "Give the Trainer a new TextDataModule."
                )
        # An engine shards the model before it loads the checkpoint, so by then the model must have that one's size.
        if (saved := saved_entries(path := coming_checkpoint(self.trainer))) is None:
            self._make_room_for(vocabulary, [] if tokenizer is None else added_ids(self.net, tokenizer, vocabulary))
            return
        ids = saved.get(_ADDED_TOKENS_KEY, [])
        of_text = sorted(ids)[:-1] if self._appends_mask else ids
        if lacking := [token for token, i in vocabulary.items() if token not in own and i not in of_text]:
            raise ValueError(
                f"The data's tokenizer adds {lacking[0]!r}, which {path} was trained without. "
                "Export that checkpoint, and name the folder as model_name."
            )
        self._add_tokens(ids)

    def _make_room_for(self, vocabulary: Mapping[str, int], ids: Sequence[int]) -> None:
        """``ids`` are those of the data's ``vocabulary`` that the source lacks."""
        self._add_tokens(ids)

    def _add_tokens(self, ids: Sequence[int]) -> None:
        if not (new := [i for i in ids if i not in self._added_tokens]):
            return
        if is_sharded(self) or self._frozen is None:
            raise ValueError("There are added tokens, but this module can no longer grow. Build a new one.")
        mask_id = getattr(self, "mask_token_id", None)
        self.net = with_tokens(self.net, [*self._added_tokens, *new], self._frozen.stored, unpredicted_id=mask_id)
        if not self._keeps_noise:  # the adapters are new
            silence_layers(self.net)
        self.register_buffer(_ADDED_TOKENS, torch.tensor([*self._added_tokens, *new]))
        if getattr(self, "vocab_size", None) is not None:
            self.vocab_size: int | None = max(self.vocab_size or 0, max(new) + 1)
        self._is_head_separable = probed(self.net, is_head_separable)

    @property
    def _added_tokens(self) -> list[int]:
        return self.get_buffer(_ADDED_TOKENS).tolist() if hasattr(self, _ADDED_TOKENS) else []

    def _take_softcap(self) -> None:
        """Set ``head_softcap`` to the model's own cap. Call it after the mixin's ``__init__``."""
        if getattr(self, "head_softcap", None) not in (None, softcap_of(self.net)):
            raise ValueError(f"head_softcap is the model's own, {softcap_of(self.net)}. Leave it out.")
        self.head_softcap = softcap_of(self.net)

    @property
    def _first_position(self) -> int:
        return self.net.config.pad_token_id + 1 if "roberta" in self.net.config.model_type else 0


def longest_row_of(module: PretrainedModule) -> int | None:
    """The most tokens that the model has positions for, if its config says."""
    longest = getattr(module.net.config.get_text_config(), "max_position_embeddings", None)
    return None if longest is None else longest - module._first_position


def text_format_of(module: PretrainedModule) -> TextFormat | None:
    """How its training text became tokens, if it was trained on a ``TextDataModule``."""
    return module._text.format_if_available(module)


def _adapter_config(source: Source, lora: dict[str, Any] | None) -> Any:
    """PEFT's config of the adapters that are to be trained, or None."""
    if lora is None:
        return None if source.base is None else source.adapter_config()
    if source.base is not None:
        raise ValueError(f"{source.name} is an adapter, which has its own settings. Set lora to None.")
    try:
        return import_extra("peft").LoraConfig(**{"revision": source.revision} | lora)
    except TypeError as error:
        advice = "It takes the arguments of PEFT's LoraConfig, such as r, lora_alpha and target_modules."
        raise ValueError(f"lora: {error}. {advice}") from error
