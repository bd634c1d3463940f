"""What the modules around Hugging Face models share: loading, LoRA, the optimizer and export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from lit_loss.data import TextDataModule
from lit_loss.data.extras import import_extra
from lit_loss.loops.attach import trainer_of
from lit_loss.models.hugging_face.export import export
from lit_loss.models.hugging_face.head import is_head_separable, softcap_of, without_head
from lit_loss.models.hugging_face.noise import silence
from lit_loss.models.hugging_face.source import Source
from lit_loss.models.optimizer import OptimizedModule


class PretrainedModule(OptimizedModule):
    """Holds a Hugging Face model as ``net``.

    Args:
        model_name: The model's name or folder, which must also hold its tokenizer.
        lora: Train LoRA adapters alone, with these arguments of PEFT's ``LoraConfig``, such as ``{"r": 8}``.
        dropout: Keep the model's own dropout. It is off by default, because its noise depends on the split.
        gradient_checkpointing: Recompute activations in the backward pass, to save memory.
        learning_rate: The peak learning rate.
        weight_decay: AdamW's decay, for matrices only.
        warmup_steps: The number of updates over which the learning rate rises.
    """

    _auto_class: ClassVar[str]

    def __init__(
        self,
        *,
        model_name: str,
        lora: dict[str, Any] | None = None,
        dropout: bool = False,
        gradient_checkpointing: bool = False,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.01,
        warmup_steps: int = 20,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model_name = str(model_name)
        self.learning_rate, self.weight_decay, self.warmup_steps = learning_rate, weight_decay, warmup_steps
        transformers = import_extra("transformers")
        self._source = Source(self.model_name)
        config = self._source.config()
        self._silenced = {} if dropout else silence(config)
        auto_class = getattr(transformers, self._auto_class)
        self.net: Any = auto_class.from_pretrained(model_name, config=config, dtype=torch.get_default_dtype())
        if gradient_checkpointing:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})
        if lora is not None:
            peft = import_extra("peft")
            self.net = peft.get_peft_model(self.net, peft.LoraConfig(**lora))
        self.net.train()
        self._is_head_separable = is_head_separable(self.net)

    def hidden_states(self, batch: Mapping[str, Any]) -> torch.Tensor:
        with without_head(self.net):
            return self.token_logits(batch)  # type: ignore[operator]

    def output_head(self) -> torch.nn.Module | None:
        """The output layer, or None if the model changes its logits after it in a way that we can't reproduce."""
        return self.net.get_output_embeddings() if self._is_head_separable else None

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, TextDataModule):
            return
        is_own = data.tokenizer_name == self.model_name
        if not is_own and data.tokenizer.vocabulary() != self._source.tokenizer().get_vocab():
            raise ValueError(
                f"The data's tokenizer has other tokens than {self.model_name}. Set the data's tokenizer_name to that."
            )
        longest = getattr(self.net.config, "max_position_embeddings", None)
        longest = None if longest is None else longest - self._first_position
        if longest is not None and data.max_length > longest:
            raise ValueError(
                f"{self.model_name} takes {longest} positions, but the data has max_length={data.max_length}."
            )

    def save_pretrained(self, folder: str | Path, *, merge_lora: bool = True) -> None:
        """Write the model and its tokenizer for ``from_pretrained``, with the dropout that the model came with.

        Call it on one rank.

        Args:
            folder: The folder to write to.
            merge_lora: Merge any LoRA adapters into the written weights. With False, only the adapters are written, for
                PEFT.
        """
        data = getattr(trainer_of(self), "datamodule", None)
        export(self.net, folder, source=self._source, silenced=self._silenced, data=data, merge_lora=merge_lora)

    def _take_softcap(self) -> None:
        """Set ``head_softcap`` to the model's own cap. Call it after the mixin's ``__init__``."""
        if getattr(self, "head_softcap", None) not in (None, softcap_of(self.net)):
            raise ValueError(f"head_softcap is the model's own, {softcap_of(self.net)}. Leave it out.")
        self.head_softcap = softcap_of(self.net)

    @property
    def _first_position(self) -> int:
        return self.net.config.pad_token_id + 1 if "roberta" in self.net.config.model_type else 0
