"""How ``lit-loss fit`` ends: with a checkpoint of its last update, also after SIGTERM, and a summary."""

import json
import math
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_loss.loops.attach import current_run
from lit_loss.loops.saving import is_spawning, save_as_last
from lit_loss.loops.stops import sigterm_exit_code
from lit_loss.patches import Patches

Figures = dict[str, float]

_KEY = "lit_loss_summary"  # in a checkpoint
_SHOWN = ("val_loss", "val_perplexity")


@dataclass
class Saved:
    """A checkpoint, and what validating its own weights gave."""

    path: str = ""
    step: int | None = 0  # None if a run that kept no note of it has saved it
    figures: Figures | None = None
    monitor: str = ""  # by which it is the best
    mode: str = "min"

    def is_beaten_by(self, other: "Saved") -> bool:
        own, others = ((saved.figures or {}).get(self.monitor, math.nan) for saved in (self, other))
        return others < own if self.mode == "min" else others > own


@dataclass
class Summary:
    last: Saved = field(default_factory=Saved)
    best: list[Saved] = field(default_factory=list)
    padding: str = ""  # what regrouping has saved

    def print(self) -> None:
        last = self.last
        if self.padding:
            print(f"Padding: {self.padding}")
        for best in self.best:
            if last.path and best.is_beaten_by(last):  # ModelCheckpoint does not see a validation after the fit
                best = Saved(last.path, last.step, last.figures, best.monitor)
            print(f"Best by {best.monitor}: {'an earlier run' if best.step is None else f'update {best.step}'}")
            for label, text in _lines(best.figures or {}, best.monitor):
                print(f"Best {label[0].lower()}{label[1:]}: {text}")
            print(f"Best checkpoint: {best.path}")
        if self.best:
            print(f"Last: update {last.step}")
        for label, text in _lines(last.figures or {}, *(best.monitor for best in self.best)):
            print(f"{label}: {text}")
        print(f"Checkpoint: {last.path or 'none was saved'}")


class Ending(Callback):
    """``note`` is a file through which spawned ranks hand the summary to the process that has started them."""

    def __init__(self, note: Path) -> None:
        self._note, self._summary = note, Summary()
        self._steps: dict[str, int] = {}  # of the saved checkpoints, by path
        self._figures: dict[int, Figures] = {}  # of the validations, by step
        self._last_path = self._padding = ""

    def summary(self) -> Summary:
        if not self._note.exists():
            return self._summary
        noted = json.loads(self._note.read_text())
        return Summary(Saved(**noted["last"]), [Saved(**best) for best in noted["best"]], noted["padding"])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # no hook is told a checkpoint's path
            run = current_run(trainer)
            (Patches() if run is None else run.patches).wrap(trainer, "save_checkpoint", partial(self._save, trainer))
            if run is not None:
                run.padding.is_summary_shown = True

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            kept = set(self._steps.values())
            self._figures = {step: figures for step, figures in self._figures.items() if step in kept}
            self._figures[trainer.global_step] = figures_of(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """A resumed run's best checkpoint may be one of these."""
        ranked = {str(path) for saver in _savers_of(trainer) for path in saver.best_k_models}
        steps = {path: step for path, step in self._steps.items() if path in ranked}
        figures = {step: self._figures[step] for step in steps.values() if step in self._figures}
        checkpoint[_KEY] = {"steps": steps, "figures": figures}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if _KEY in checkpoint:
            self._steps, self._figures = dict(checkpoint[_KEY]["steps"]), dict(checkpoint[_KEY]["figures"])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning saves at intervals, or only what is best, so it may have left the last update out."""
        savers, step, run = _savers_of(trainer), trainer.global_step, current_run(trainer)
        self._padding = "" if run is None else run.padding.summary
        if not savers or not step:
            return
        for saver in savers:
            if saver.save_last is True and self._steps.get(saver.last_model_path) != step:
                save_as_last(trainer, saver)
        paths = [
            path for saver in savers for path in (saver.best_model_path, *saver.best_k_models, saver.last_model_path)
        ]
        found = [path for path in paths if self._steps.get(path) == step and get_filesystem(path).exists(path)]
        path = trainer.strategy.broadcast(found[0] if found else None) or _save(trainer, savers[0], "end")
        for saver in savers:
            if saver.save_last == "link":
                save_as_last(trainer, saver, path)
            if saver.save_top_k and saver.monitor is None:  # the user wants the latest, not the best
                saver.best_model_path = path
        self._last_path = path

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, savers = trainer.global_step, _savers_of(trainer)
        # A run that was resumed at its end has had no `on_train_end`, and its last update is the checkpoint's.
        path = self._last_path or (str(trainer.ckpt_path or "") if savers else "")
        self._summary = Summary(Saved(path, step, self._figures.get(step)), padding=self._padding)
        for saver in savers:
            if saver.monitor is not None and saver.best_model_path:
                best = self._steps.get(saver.best_model_path)
                figures = None if best is None else self._figures.get(best)
                self._summary.best.append(Saved(saver.best_model_path, best, figures, saver.monitor, saver.mode))
        if is_spawning(trainer) and trainer.local_rank == 0:
            self._note.write_text(json.dumps(asdict(self._summary)))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not isinstance(exception, SIGTERMException) or trainer.state.fn != "fit":
            return
        savers = _savers_of(trainer)
        path = _save(trainer, savers[0], "sigterm") if savers else None
        if trainer.is_global_zero:
            print(f"Checkpoint: {path or 'none was saved'}")
            if path is not None:
                print(f"To resume, run the same command with --ckpt_path {shlex.quote(path)}")

    def _save(self, trainer: Trainer, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        self._steps[str(filepath)] = trainer.global_step
        original(filepath, *args, **kwargs)


@contextmanager
def failing_on_sigterm(trainer: Trainer) -> Iterator[None]:
    """Lightning would exit with 0, as if the run had finished."""
    try:
        yield
    except SIGTERMException as exception:
        exception.code = sigterm_exit_code(trainer)
        raise


def figures_of(trainer: Trainer) -> Figures:
    """The latest values that a summary may show."""
    monitors = [saver.monitor for saver in _savers_of(trainer)]
    metrics = trainer.callback_metrics
    return {name: float(value) for name, value in metrics.items() if name.startswith(_SHOWN) or name in monitors}


def _savers_of(trainer: Any) -> list[ModelCheckpoint]:
    """Those that are not switched off."""
    savers = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint)]
    return [saver for saver in savers if (saver.save_top_k or saver.save_last) and not trainer.fast_dev_run]


def _save(trainer: Trainer, saver: ModelCheckpoint, reason: str) -> str:
    path = os.path.join(str(saver.dirpath), f"{reason}-step={trainer.global_step}{saver.FILE_EXTENSION}")
    trainer.save_checkpoint(path)
    return path


def _lines(figures: Figures, *monitors: str) -> Iterator[tuple[str, str]]:
    for name, value in figures.items():
        metric, _, loader = name.partition("/")
        loader = loader.replace("dataloader_idx_", "loader ")
        if metric in _SHOWN:
            error = figures.get(name.replace(metric, f"{metric}_stderr"))
            label = f"Validation {metric.removeprefix('val_')}{f' of {loader}' if loader else ''}"
            yield label, f"{value:.4f}{'' if error is None else f' ± {error:.4f}'}"
        elif name in monitors:
            yield name, f"{value:.4f}"
