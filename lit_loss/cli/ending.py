"""How ``lit-loss fit`` ends: with a checkpoint, also after SIGTERM, and a summary."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_loss.loops.stops import sigterm_exit_code


class Ending(Callback):
    validated_at: int | None = None  # the count of updates
    _saved_at: int | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.validated_at = trainer.global_step

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved_at = trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning may be set to save after each validation, in a run that has none after its last update."""
        saver = _saver_of(trainer)
        if (
            saver is None
            or not trainer.global_step
            or (saver.best_model_path and self._saved_at == trainer.global_step)
        ):
            return
        if saver.save_top_k and saver.monitor is None:  # the user wants the latest, not the best
            saver.best_model_path = _save(trainer, saver, "end")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not isinstance(exception, SIGTERMException) or trainer.state.fn != "fit":
            return
        saver = _saver_of(trainer)
        path = None if saver is None else _save(trainer, saver, "sigterm")
        if trainer.is_global_zero:
            print(f"Checkpoint: {path or 'none was saved'}")
            if path is not None:
                print(f"To resume, run the same command with --ckpt_path {shlex.quote(path)}")


@contextmanager
def failing_on_sigterm(trainer: Trainer) -> Iterator[None]:
    """Lightning would exit with 0, as if the run had finished."""
    try:
        yield
    except SIGTERMException as exception:
        exception.code = sigterm_exit_code(trainer)
        raise


def _saver_of(trainer: Any) -> ModelCheckpoint | None:
    saver = trainer.checkpoint_callback
    if not isinstance(saver, ModelCheckpoint) or trainer.fast_dev_run:
        return None
    return saver if saver.save_top_k or saver.save_last else None


def _save(trainer: Trainer, saver: ModelCheckpoint, reason: str) -> str:
    path = os.path.join(str(saver.dirpath), f"{reason}-step={trainer.global_step}{saver.FILE_EXTENSION}")
    trainer.save_checkpoint(path)
    return path


def print_summary(metrics: dict[str, Any], checkpoint: str) -> None:
    for name, value in metrics.items():
        metric, _, loader = name.partition("/")
        loader = loader.replace("dataloader_idx_", "loader ")
        if metric in ("val_loss", "val_perplexity"):
            error = metrics.get(name.replace(metric, f"{metric}_stderr"))
            label = f"Validation {metric.removeprefix('val_')}{f' of {loader}' if loader else ''}"
            print(f"{label}: {value:.4f}{'' if error is None else f' ± {error:.4f}'}")
    print(f"Checkpoint: {checkpoint or 'none was saved'}")
