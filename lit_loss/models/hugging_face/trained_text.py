"""A module's memory of how its training text was written, which outlasts the Trainer and travels in checkpoints."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from lit_loss.data.text import TextDataModule
from lit_loss.data.text_format import TextFormat
from lit_loss.loops.attach import trainer_of


class TrainedText:
    """The module calls one method from each of its hooks. Validating on other data changes nothing here."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._format: TextFormat | None = None
        self._data_arguments: Any = None  # a checkpoint's; read late, since the weights load without a tokenizer

    def format(self, module: LightningModule) -> TextFormat | None:
        """That of the last fit on a ``TextDataModule`` or, if there was none, of the Trainer's data."""
        self._format = self._format or TextFormat.from_data_arguments(self._data_arguments, self._model_name)
        return self._format or TextFormat.of(getattr(trainer_of(module), "datamodule", None))

    def format_if_available(self, module: LightningModule) -> TextFormat | None:
        """Also None if it would take a tokenizer that is gone. Only an export can't do without that."""
        with suppress(OSError):
            return self.format(module)
        return None

    def on_setup(self, module: LightningModule) -> None:
        self._format = _being_fitted(module) or self._format

    def on_save(self, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (text := self.format_if_available(module)) is not None:
            text.save_in(checkpoint, self._model_name)

    def on_load(self, module: LightningModule, checkpoint: Mapping[str, Any]) -> None:
        saved = TextFormat.saved_in(checkpoint, self._model_name)
        data = getattr(trainer_of(module), "datamodule", None)
        if saved is not None and isinstance(data, TextDataModule) and str(data.tokenizer_name) == saved.tokenizer_name:
            saved.check_vocabulary(data.tokenizer.vocabulary())
        self._format = _being_fitted(module) or saved
        self._data_arguments = checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY)


def _being_fitted(module: LightningModule) -> TextFormat | None:
    trainer = trainer_of(module)
    is_fitting = trainer is not None and trainer.state.fn == "fit"
    return TextFormat.of(getattr(trainer, "datamodule", None)) if is_fitting else None
