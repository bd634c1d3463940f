"""What the modules around Hugging Face models share: loading, LoRA, the optimizer and export."""

import copy
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from lit_loss.data import TextDataModule
from lit_loss.data.tokenizer import import_extra
from lit_loss.models.optimizer import adamw_with_cosine

_NOISE_SETTINGS = ("dropout", "pdrop", "layerdrop", "jitter_noise")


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
        noise = {
            name: value for name, value in vars(config).items() if name.endswith(_NOISE_SETTINGS) or "dropout" in name
        }
        self._silenced = {name: value for name, value in noise.items() if isinstance(value, float) and not dropout}
        config.update(dict.fromkeys(self._silenced, 0.0))
        auto_class = getattr(transformers, self._auto_class)
        self.net: Any = auto_class.from_pretrained(model_name, config=config, dtype=torch.get_default_dtype())
        if gradient_checkpointing:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})
        if lora is not None:
            peft = import_extra("peft")
            self.net = peft.get_peft_model(self.net, peft.LoraConfig(**lora))
        self.net.train()

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, TextDataModule):
            return
        if data.tokenizer_name != self.model_name and data.tokenizer.vocab_size != len(self._tokenizer()):
            raise ValueError(
                f"{self.model_name} has {len(self._tokenizer())} token ids, but the data's tokenizer has "
                f"{data.tokenizer.vocab_size}. Set the data's tokenizer_name to {self.model_name}."
            )
        longest = getattr(self.net.config, "max_position_embeddings", None)
        if longest is not None and data.max_length > longest:
            raise ValueError(
                f"{self.model_name} takes {longest} positions, but the data has max_length={data.max_length}."
            )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return adamw_with_cosine(self, self.learning_rate, self.weight_decay, self.warmup_steps)

    def save_pretrained(self, folder: str | Path, *, merge_lora: bool = True) -> None:
        """Write the model and its tokenizer for ``from_pretrained``, with the dropout that the model came with.

        Call it on one rank. With ``merge_lora=False``, only the adapters are written, for PEFT.
        """
        if any(hasattr(parameter, "ds_id") for parameter in self.parameters()):
            raise RuntimeError("Under ZeRO-3 no rank has the weights. Save a checkpoint, and run `lit-loss export`.")
        if Path(folder).is_file():
            raise FileExistsError(f"{folder} is a file. Name a folder.")
        net = (
            copy.deepcopy(self.net).merge_and_unload()
            if merge_lora and hasattr(self.net, "merge_and_unload")
            else self.net
        )
        net.config.update(self._silenced)
        try:
            net.save_pretrained(folder)
        finally:
            net.config.update(dict.fromkeys(self._silenced, 0.0))
        self._tokenizer().save_pretrained(folder)

    def _tokenizer(self) -> Any:
        return import_extra("transformers").AutoTokenizer.from_pretrained(self.model_name)
