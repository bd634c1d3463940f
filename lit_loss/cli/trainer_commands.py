"""``lit-loss fit``, ``validate`` and ``test``."""

import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.data import TextDataModule
from lit_loss.strategies.fsdp.checkpoints import META_FILE, is_sharded_folder

_DEFAULT_MODEL = "lit_loss.models.CausalLM"
_DEFAULT_DATA = "lit_loss.data.TextDataModule"
_DEFAULT_EPOCHS = 2
_DEFAULT_ACCUMULATION = 2


class _LastValidation(Callback):
    global_step: int | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.global_step = trainer.global_step


class TrainerCLI(LightningCLI):
    _has_data = True  # whether the user or a checkpoint has said anything about the data
    _model_flags: Sequence[str] = ()

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name != "predict"}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # The accumulation is left open, so that the default model's is not imposed on a user's own.
        parser.set_defaults({"trainer.devices": 1, "trainer.accumulate_grad_batches": None})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        subcommand, *given = args or [None]
        if subcommand not in self.subcommands():
            self.config = parser.parse_args(args)
            return

        def parse(model: Any, data: Any, **options: Any) -> Any:
            # Not as the parser's defaults, whose values would pass on to a user's own class wherever a name matches.
            model, data = (spec if isinstance(spec, str) else json.dumps(spec) for spec in (model, data))
            return parser.parse_args([subcommand, f"--model={model}", f"--data={data}", *given], **options)

        flags = _joined_flags(given)
        self._model_flags = [flag for flag in flags if flag.startswith("--model.")]
        checkpoints = [flag.partition("=")[2] for flag in flags if flag.startswith("--ckpt_path=")]
        model = _saved_classes(checkpoints[-1] if checkpoints else None)[0] or _DEFAULT_MODEL  # whose flags they are
        self.config = parse(model, _DEFAULT_DATA)
        config = self.config[subcommand]
        self._has_data = (
            config.data is None
            or config.data.class_path != _DEFAULT_DATA
            or any(argument.startswith("--data") for argument in given)
            or bool(parse(model, _DEFAULT_DATA, defaults=False)[subcommand].data.get("init_args"))
        )
        # Lightning restores a checkpoint's model but not its data.
        saved_model, saved_data = _saved_classes(config.ckpt_path)
        if saved_data and self._has_data and saved_data["class_path"] != getattr(config.data, "class_path", None):
            saved_data = None
        if saved_model or saved_data:
            self.config = parse(saved_model or _DEFAULT_MODEL, saved_data or _DEFAULT_DATA)
            self._has_data |= saved_data is not None

    def _parse_ckpt_path(self) -> None:
        # Lightning lets a checkpoint's arguments win, so that `--model.eval_draws` would be dropped without a word.
        super()._parse_ckpt_path()
        if self._model_flags and self.config[self.config.subcommand].ckpt_path is not None:
            self.config = self.parser.parse_args([self.config.subcommand, *self._model_flags], namespace=self.config)

    def before_instantiate_classes(self) -> None:
        config = self.config[str(self.subcommand)]
        trainer = config.trainer
        is_default_model = config.model.class_path == _DEFAULT_MODEL
        if trainer.accumulate_grad_batches is None:
            is_derived = any(config.get(f"data.init_args.global_batch_{unit}") for unit in ("size", "tokens"))
            trainer.accumulate_grad_batches = _DEFAULT_ACCUMULATION if is_default_model and not is_derived else 1
        if is_default_model and trainer.max_epochs is None and trainer.max_steps == -1 and trainer.max_time is None:
            trainer.max_epochs = _DEFAULT_EPOCHS
        if trainer.strategy == "auto" and config.ckpt_path is not None and is_sharded_folder(config.ckpt_path):
            trainer.strategy = "exact_fsdp"
        if trainer.strategy == "auto" and (str(trainer.devices) != "1" or trainer.num_nodes > 1):
            trainer.strategy = "exact_ddp"
        if is_default_model and self.subcommand != "fit" and config.ckpt_path is None:
            rank_zero_warn("There is no --ckpt_path, so the model is untrained.")

    def after_instantiate_classes(self) -> None:
        config = self.config[str(self.subcommand)]
        hooks = ("train_dataloader", "val_dataloader", "test_dataloader")
        if not self._has_data and any(is_overridden(hook, self.model) for hook in hooks):
            self.datamodule = config.data = None
        elif not self._has_data and config.ckpt_path is not None and os.path.exists(config.ckpt_path):
            sys.exit(
                f"{config.ckpt_path} does not say what data it was trained on. "
                "Add --config with the config.yaml that its run saved, or name the data with --data."
            )
        if isinstance(self.datamodule, TextDataModule):
            warnings.filterwarnings("ignore", ".*does not have many workers")  # the rows are tokenized already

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


def _joined_flags(arguments: list[str]) -> list[str]:
    """Each flag as ``--name=value``, also where its value was the next argument."""
    pairs = zip(arguments, [*arguments, ""][1:], strict=True)
    return [flag if "=" in flag else f"{flag}={value}" for flag, value in pairs if flag.startswith("--")]


def _saved_classes(path: Any) -> list[dict[str, Any] | None]:
    """A checkpoint's model and data, each as a class with its arguments, where they were saved."""
    path = os.path.join(path, META_FILE) if path is not None and is_sharded_folder(path) else path
    if path is None or not os.path.isfile(path):
        return [None, None]
    checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    saved = (checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_KEY, {}) for kind in (LightningModule, LightningDataModule))
    return [
        {"class_path": given["_class_path"], "dict_kwargs": {k: v for k, v in given.items() if not k.startswith("_")}}
        if "_class_path" in given
        else None
        for given in saved
    ]


def _print_summary(metrics: dict[str, Any], checkpoint: str) -> None:
    for name, value in metrics.items():
        metric, _, loader = name.partition("/")
        loader = loader.replace("dataloader_idx_", "loader ")
        if metric in ("val_loss", "val_perplexity"):
            error = metrics.get(name.replace(metric, f"{metric}_stderr"))
            label = f"Validation {metric.removeprefix('val_')}{f' of {loader}' if loader else ''}"
            print(f"{label}: {value:.4f}{'' if error is None else f' ± {error:.4f}'}")
    print(f"Checkpoint: {checkpoint or 'none was saved'}")
