"""The ``lit-loss`` command."""

import os
import sys
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_loss.data import TextDataModule

_DEFAULT_MODEL = "lit_loss.models.CausalLM"
_DEFAULT_DATA = "lit_loss.data.TextDataModule"
_DEFAULT_EPOCHS = 2
_DEFAULT_ACCUMULATION = 2
_NOT_THE_USERS_DOING = (".*`tensorboardX` has been removed", r".*`isinstance\(treespec, LeafSpec\)` is deprecated")


class _LastValidation(Callback):
    global_step: int | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.global_step = trainer.global_step


class _CLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name != "predict"}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model": {"class_path": _DEFAULT_MODEL}, "data": {"class_path": _DEFAULT_DATA}})
        # The accumulation is left open, so that the default model's is not imposed on a user's own.
        parser.set_defaults({"trainer.devices": 1, "trainer.accumulate_grad_batches": None})

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        # Lightning restores a checkpoint's model but not its data, so it would be evaluated on the default text.
        subcommand = self.config.subcommand
        saved_data = _data_of_checkpoint(self.config[subcommand].ckpt_path)
        if saved_data is not None:
            self._parser(subcommand).set_defaults({"data": saved_data})
            super().parse_arguments(parser, args)

    def before_instantiate_classes(self) -> None:
        config = self.config[str(self.subcommand)]
        trainer = config.trainer
        is_default_model = config.model.class_path == _DEFAULT_MODEL
        if trainer.accumulate_grad_batches is None:
            trainer.accumulate_grad_batches = _DEFAULT_ACCUMULATION if is_default_model else 1
        if is_default_model and trainer.max_epochs is None and trainer.max_steps == -1 and trainer.max_time is None:
            trainer.max_epochs = _DEFAULT_EPOCHS
        if trainer.strategy == "auto" and (str(trainer.devices) != "1" or trainer.num_nodes > 1):
            trainer.strategy = "exact_ddp"

    def after_instantiate_classes(self) -> None:
        if not isinstance(self.datamodule, TextDataModule):
            return
        hooks = ("train_dataloader", "val_dataloader", "test_dataloader")
        if self.datamodule.path is None and any(is_overridden(hook, self.model) for hook in hooks):
            self.datamodule = None  # nobody asked for the default text, and the module has data of its own
        else:
            warnings.filterwarnings("ignore", ".*does not have many workers")  # the rows are in memory

    def fit(self, **kwargs: Any) -> None:
        last_validation = _LastValidation()
        trainer: Any = self.trainer
        trainer.callbacks.insert(0, last_validation)
        trainer.fit(**kwargs)
        checkpoint = getattr(trainer.checkpoint_callback, "best_model_path", "")
        metrics = dict(trainer.callback_metrics)
        if trainer.enable_validation and last_validation.global_step != trainer.global_step and trainer.global_step:
            trainer.validate(self.model, datamodule=self.datamodule, verbose=False)  # it stopped between validations
            metrics = dict(trainer.callback_metrics)
        if trainer.is_global_zero:
            _print_summary(metrics, checkpoint)


def _data_of_checkpoint(path: Any) -> dict[str, Any] | None:
    if path is None or not os.path.isfile(path):
        return None
    checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    saved = checkpoint.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {})
    if "_class_path" not in saved:
        return None
    return {"class_path": saved["_class_path"], "init_args": {k: v for k, v in saved.items() if not k.startswith("_")}}


def _print_summary(metrics: dict[str, Any], checkpoint: str) -> None:
    for name, value in metrics.items():
        metric, _, loader = name.partition("/dataloader_idx_")
        if metric in ("val_loss", "val_perplexity"):
            print(f"Validation {metric.removeprefix('val_')}{f' of loader {loader}' if loader else ''}: {value:.4f}")
    print(f"Checkpoint: {checkpoint or 'none was saved'}")


def main(args: ArgsType = None) -> None:
    """Run ``fit``, ``validate`` or ``test`` with the command line's arguments, or with ``args``."""
    if os.getcwd() not in sys.path:  # so that `class_path` finds the user's own files, as under `python -m`
        sys.path.append(os.getcwd())
    for message in _NOT_THE_USERS_DOING:
        warnings.filterwarnings("ignore", message)
    _CLI(args=args, seed_everything_default=0, parser_kwargs={"prog": "lit-loss"})
