"""What the modules around Hugging Face models share: loading, LoRA, the optimizer and export."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from lit_loss.data import TextDataModule
from lit_loss.data.chats.choice import save_chosen_template
from lit_loss.data.extras import import_extra
from lit_loss.loops.attach import trainer_of
from lit_loss.models.hugging_face_head import is_head_separable, softcap_of, without_head
from lit_loss.models.optimizer import adamw_with_cosine
from lit_loss.parallel.placement import is_sharded

_NOISE = re.compile("dropout|pdrop$|layerdrop$|jitter_noise$")


class PretrainedModule(LightningModule):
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
    ) -> None:
        super().__init__()
        self.model_name = str(model_name)
        self.learning_rate, self.weight_decay, self.warmup_steps = learning_rate, weight_decay, warmup_steps
        transformers = import_extra("transformers")
        config = transformers.AutoConfig.from_pretrained(model_name)
        self._silenced = {} if dropout else _noise_settings(config)
        config.update(dict.fromkeys(self._silenced, 0.0))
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
        if data.tokenizer_name != self.model_name and data.tokenizer.vocabulary() != self._tokenizer().get_vocab():
            raise ValueError(
                f"The data's tokenizer has other tokens than {self.model_name}. Set the data's tokenizer_name to that."
            )
        longest = getattr(self.net.config, "max_position_embeddings", None)
        longest = None if longest is None else longest - self._first_position
        if longest is not None and data.max_length > longest:
            raise ValueError(
                f"{self.model_name} takes {longest} positions, but the data has max_length={data.max_length}."
            )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_with_cosine(self, self.learning_rate, self.weight_decay, self.warmup_steps)

    def save_pretrained(self, folder: str | Path, *, merge_lora: bool = True) -> None:
        """Write the model and its tokenizer for ``from_pretrained``, with the dropout that the model came with.

        Call it on one rank.

        Args:
            folder: The folder to write to.
            merge_lora: Merge any LoRA adapters into the written weights. With False, only the adapters are written, for
                PEFT.
        """
        if is_sharded(self):
            raise RuntimeError(
                "Under ZeRO-3 or FSDP no rank has the weights. Save a checkpoint, and run `lit-loss export`."
            )
        if Path(folder).is_file():
            raise FileExistsError(f"{folder} is a file. Name a folder.")
        has_lora = hasattr(self.net, "merge_and_unload")
        if not (merge_lora or has_lora):
            raise ValueError("The module has no LoRA adapters to write alone.")
        net = _merged(self.net) if merge_lora and has_lora else self.net
        net.config.update(self._silenced)
        try:
            net.save_pretrained(folder)
        finally:
            net.config.update(dict.fromkeys(self._silenced, 0.0))
        self._tokenizer().save_pretrained(folder)
        save_chosen_template(getattr(trainer_of(self), "datamodule", None), folder)

    def _take_softcap(self) -> None:
        """Set ``head_softcap`` to the model's own cap. Call it after the mixin's ``__init__``."""
        if getattr(self, "head_softcap", None) not in (None, softcap_of(self.net)):
            raise ValueError(f"head_softcap is the model's own, {softcap_of(self.net)}. Leave it out.")
        self.head_softcap = softcap_of(self.net)

    @property
    def _first_position(self) -> int:
        return self.net.config.pad_token_id + 1 if "roberta" in self.net.config.model_type else 0

    def _tokenizer(self) -> Any:
        return import_extra("transformers").AutoTokenizer.from_pretrained(self.model_name)


def _noise_settings(config: Any) -> dict[str, float]:
    settings = {name: value for name, value in vars(config).items() if _NOISE.search(name) and isinstance(value, float)}
    if config.model_type == "phimoe":  # whose router also takes this as a threshold, in evaluation too
        settings.pop("router_jitter_noise", None)
    return settings


def _merged(adapted: Any) -> Any:
    """A copy with the adapters in its weights. Where one sits on a tied matrix, the other end must not get it too."""
    adapted = copy.deepcopy(adapted)
    layers = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if (embedding, head) != layers and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        adapted.config.tie_word_embeddings = False
    return adapted.merge_and_unload()
