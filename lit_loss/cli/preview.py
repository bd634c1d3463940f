"""``lit-loss preview``."""

import argparse
import contextlib
import pkgutil
import sys
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from lit_loss.cli.errors import caching
from lit_loss.cli.trainer_commands import TrainerCLI
from lit_loss.data import TextDataModule
from lit_loss.data.chats.sharing import needs_row_per_answer
from lit_loss.mixins.grpo import DiffusionGRPOMixin

_ABOUT = """Prints the summary of a run's training data, and a few rows as the model will see them, with the scored
tokens marked. It takes all of fit's arguments, builds the token cache, and loads no weights."""
_DECIDE_THE_STEPS = ("accumulate_grad_batches", "max_epochs", "max_steps", "limit_train_batches", "num_nodes")


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-loss preview", description=_ABOUT, allow_abbrev=False)
    parser.usage = "%(prog)s [--config FILE] [arguments of fit] [--rows N]"
    parser.add_argument("--rows", type=int, default=3, help="how many rows of each source to show; default: 3")
    options, fit_arguments = parser.parse_known_args(args)
    if options.rows < 0:
        parser.error("--rows must not be negative")
    with contextlib.redirect_stdout(sys.stderr):
        data = _DataCLI(
            args=["fit", *fit_arguments], seed_everything_default=0, parser_kwargs={"prog": "lit-loss"}
        ).data
        if not isinstance(data, TextDataModule):
            parser.exit(2, "error: preview needs a run whose data is a lit_loss.data.TextDataModule.\n")
        with caching(data):
            text = data.preview(options.rows)
    print(text)


class _DataCLI(TrainerCLI):
    """Builds the data, with a Trainer on the CPU that has the run's ranks and steps, and no model."""

    data: Any

    def instantiate_classes(self) -> None:
        config = self.config.clone()
        trainer, model = config.fit.trainer, config.fit.model
        config.fit.model = trainer.logger = trainer.profiler = trainer.plugins = None
        callbacks = trainer.callbacks if isinstance(trainer.callbacks, list) else [trainer.callbacks]
        trainer.callbacks = [c for c in callbacks if c and "AccumulationScheduler" in c.class_path]
        built = self.parser.instantiate(config).fit
        self.data = built.data
        if isinstance(self.data, TextDataModule) and model is not None:
            _answer_for_module(self.data, model)
        if self.data is not None:
            options = {name: built.trainer[name] for name in (*_DECIDE_THE_STEPS, "callbacks")}
            # Of a strategy, only the number of ranks that share rows matters here.
            strategy = built.trainer.strategy if hasattr(built.trainer.strategy, "sequence_parallel_size") else "auto"
            options |= {"devices": _count(trainer.devices), "strategy": strategy, "plugins": LightningEnvironment()}
            self.data.trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **options)

    def after_instantiate_classes(self) -> None:
        pass

    def _run_subcommand(self, subcommand: str) -> None:
        pass


def _answer_for_module(data: TextDataModule, model: Any) -> None:
    """In a run, the data asks the module for these options. Here there is only its config."""
    if not isinstance(kind := pkgutil.resolve_name(model.class_path), type):
        return
    data._is_for_grpo = issubclass(kind, DiffusionGRPOMixin)
    if data.row_per_answer is None:
        data.row_per_answer = needs_row_per_answer(kind, model.get("init_args.block_size"))


def _count(devices: Any) -> int:
    if str(devices) in ("auto", "-1"):
        return max(torch.cuda.device_count(), 1)
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(", ").split(",")
    return len(devices) if isinstance(devices, list) else int(devices)
