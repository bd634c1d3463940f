"""``lit-loss fit``, ``validate`` and ``test``."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.cli import optimizers
from lit_loss.cli.configs import Utf8Parser, reading_configs
from lit_loss.cli.ending import Ending, failing_on_sigterm, figures_of
from lit_loss.cli.errors import caching, unwrapping
from lit_loss.cli.given_checkpoint import GivenCheckpoint
from lit_loss.cli.named_code import (
    CLASS_KEY,
    TRUST_FLAG,
    TRUST_HELP,
    as_spec,
    code_given,
    foreign_code,
    is_own,
    refuse_foreign_code,
)
from lit_loss.cli.other_class import arguments_for, check_resumable
from lit_loss.cli.quantized import check_quantized_model
from lit_loss.cli.remote_code import no_remote_code
from lit_loss.data import TextDataModule
from lit_loss.data.text import has_split
from lit_loss.patches import Patches
from lit_loss.strategies.fsdp.checkpoints import is_sharded_folder

_DEFAULT_MODEL = "lit_loss.models.CausalLM"
_DEFAULT_DATA = "lit_loss.data.TextDataModule"
_DEFAULT_EPOCHS = 2
_DEFAULT_ACCUMULATION = 2


class _Parser(Utf8Parser):
    def error(self, message: str, *args: Any, **kwargs: Any) -> NoReturn:
        super().error(optimizers.with_advice(message), *args, **kwargs)


class TrainerCLI(LightningCLI):
    _has_data = True  # whether the user or a checkpoint has said anything about the data
    _model_flags: Sequence[str] = ()
    _has_trust_flag = False
    _checkpoint: GivenCheckpoint
    _parse_given: Callable[[], Namespace]  # the config without any defaults

    def __init__(self, **options: Any) -> None:
        with Patches() as self._patches:
            super().__init__(parser_class=_Parser, auto_configure_optimizers=False, **options)

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name != "predict"}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # The accumulation is left open, so that the default model's is not imposed on a user's own.
        parser.set_defaults({"trainer.devices": 1, "trainer.accumulate_grad_batches": None})
        optimizers.add_arguments(parser)
        parser.usage = "%(prog)s [--config FILE] [--ckpt_path PATH] [options]"  # in full, it would bury each error
        parser.epilog = f"{TRUST_FLAG}: {TRUST_HELP}."

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        # The flag is kept from the parser, or the run's config.yaml would trust every later checkpoint.
        self._has_trust_flag = TRUST_FLAG in args
        args = [argument for argument in args if argument != TRUST_FLAG]
        subcommand, *given = args or [None]
        if any(argument.startswith("--print_config") for argument in given):
            # Parsing may import DeepSpeed, which logs to stdout, into the printed config.
            self._patches.set(logging.getLogger("DeepSpeed"), "disabled", True)
        with reading_configs():
            if subcommand in self.subcommands():
                self._parse_subcommand(subcommand, given)
            else:  # a config may hold the subcommand
                self.config = parser.parse_args(args)
                subcommand = self.config.subcommand
                self._parse_given = partial(parser.parse_args, args, defaults=False)
                path = self.config[subcommand].ckpt_path
                self._checkpoint = GivenCheckpoint(path, subcommand, is_trusted=self._has_trust_flag)
            self._restore_model_arguments(subcommand)
            if self.config[subcommand].optimizer is not None:
                optimizers.drop_defaults(self.config[subcommand], self._parse_given()[subcommand])
        if not self._checkpoint.is_trusted:
            self._patches.enter_context(no_remote_code(self._checkpoint.path))

    def _parse_subcommand(self, subcommand: str, given: list[str]) -> None:
        flags = _joined_flags(given)
        self._model_flags = [flag for flag in flags if flag.startswith("--model.")]
        paths = [None, *(flag.partition("=")[2] for flag in flags if flag.startswith("--ckpt_path="))]
        self._checkpoint = GivenCheckpoint(paths[-1], subcommand, is_trusted=self._has_trust_flag)
        model = self._saved_spec("model", subcommand, flags) or _DEFAULT_MODEL  # whose flags they are
        self.config = self._parse(subcommand, model, _DEFAULT_DATA, given)
        config = self.config[subcommand]
        self._has_data = (
            config.data is None
            or config.data.class_path != _DEFAULT_DATA
            or any(argument.startswith("--data") for argument in given)
            or bool(
                self._parse(subcommand, model, _DEFAULT_DATA, given, defaults=False)[subcommand].data.get("init_args")
            )
        )
        if config.ckpt_path is None or str(config.ckpt_path) != paths[-1]:  # a config has named it
            self._checkpoint = GivenCheckpoint(config.ckpt_path, subcommand, is_trusted=self._has_trust_flag)
            model = self._saved_spec("model", subcommand, flags) or _DEFAULT_MODEL
        # Lightning restores a checkpoint's model but not its data.
        saved_class = self._checkpoint.arguments["data"].get(CLASS_KEY)
        has_other_data = self._has_data and saved_class != getattr(config.data, "class_path", None)
        data = None if has_other_data else self._saved_spec("data", subcommand, flags)
        if model != _DEFAULT_MODEL or data:
            self.config = self._parse(subcommand, model, data or _DEFAULT_DATA, given)
            self._has_data |= data is not None
        if isinstance(model, dict) and (chosen := self.config[subcommand].model.class_path) != model["class_path"]:
            # The parser has passed on every saved argument whose name matches one of the user's class.
            model = as_spec(arguments_for(chosen, self._checkpoint.arguments["model"]))
            self.config = self._parse(subcommand, model, data or _DEFAULT_DATA, given)
        self._parse_given = partial(self._parse, subcommand, model, data or _DEFAULT_DATA, given, defaults=False)

    def _parse(
        self, subcommand: str, model: str | dict, data: str | dict, given: list[str], **options: Any
    ) -> Namespace:
        # Not as the parser's defaults, whose values would pass on to a user's own class wherever a name matches.
        model, data = (spec if isinstance(spec, str) else _as_flag_value(spec) for spec in (model, data))
        return self.parser.parse_args([subcommand, f"--model={model}", f"--data={data}", *given], **options)

    def _saved_spec(self, section: str, subcommand: str, flags: list[str]) -> dict[str, Any] | None:
        """The checkpoint's class with its arguments, if it has one. Other code than ours must be in ``flags`` too."""
        arguments = self._checkpoint.arguments[section]
        if CLASS_KEY not in arguments:
            return None
        if not self._checkpoint.is_trusted and foreign_code(arguments):
            classes = {"model": _DEFAULT_MODEL, "data": _DEFAULT_DATA}
            saved_classes = {name: str(self._checkpoint.arguments[name].get(CLASS_KEY)) for name in classes}
            classes |= {name: saved for name, saved in saved_classes.items() if is_own(saved)}

            def code_of(*prefixes: str) -> list[str]:
                chosen = [flag for flag in flags if flag.startswith(("--config=", "-c=", *prefixes))]
                config = self._parse(subcommand, classes["model"], classes["data"], chosen, _skip_validation=True)
                return code_given(self._parser(subcommand), config[subcommand], section)

            # The class comes first, since the flags for its arguments cannot be parsed without it.
            if not is_own(saved_classes[section]):
                named = code_of(*(f"--{name}{end}" for name in classes for end in ("=", ".class_path=")))
                refuse_foreign_code(self._checkpoint.path, section, {CLASS_KEY: arguments[CLASS_KEY]}, named)
            refuse_foreign_code(self._checkpoint.path, section, arguments, code_of("--model", "--data"))
        return as_spec(arguments)

    def _restore_model_arguments(self, subcommand: str) -> None:
        """A file's arguments win over a config, as in Lightning, but not over flags such as `--model.eval_draws`.

        Its class never wins: the config has it already, unless the user has named another.
        """
        checkpoint, config = self._checkpoint, self.config[subcommand]
        if not (saved := checkpoint.arguments["model"]):
            return
        chosen = config.model.class_path
        # Of a folder only the class is used from here on.
        arguments = {CLASS_KEY: saved.get(CLASS_KEY, chosen)} | (saved if checkpoint.is_file else {})
        if not checkpoint.is_trusted and foreign_code(arguments):
            named = code_given(self._parser(subcommand), config, "model")
            refuse_foreign_code(checkpoint.path, "model", arguments, named)
        if not checkpoint.is_file:
            return
        spec = as_spec(optimizers.without_tuples(arguments_for(chosen, arguments)))
        if CLASS_KEY not in saved:  # they may be another class's, so the parser checks them
            spec["init_args"] = spec.pop("dict_kwargs")
        self.config = self.parser.parse_object({subcommand: {"model": spec}}, self.config)
        if self._model_flags:
            self.config = self.parser.parse_args([subcommand, *self._model_flags], namespace=self.config)

    def _parse_ckpt_path(self) -> None:
        """Nothing: Lightning's would import whatever the checkpoint names."""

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
        check_quantized_model(config)
        if is_default_model and self.subcommand != "fit" and config.ckpt_path is None:
            rank_zero_warn("There is no --ckpt_path, so the model is untrained.")

    def instantiate_classes(self) -> None:
        config, parser = self.config[str(self.subcommand)], self._parser(self.subcommand)
        saved = self._checkpoint.arguments["model"]
        if self.subcommand == "fit" and CLASS_KEY in saved:
            check_resumable(self._checkpoint.path, config.model.class_path, saved[CLASS_KEY])
        recipes = optimizers.read_recipes(parser, config, saved)
        with unwrapping():
            super().instantiate_classes()
        if self.subcommand == "fit":
            optimizers.use_recipes(self.model, *recipes)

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
        if TorchElasticEnvironment.detect() and self.trainer.world_size == 1:
            _warn_of_separate_runs()

    def _run_subcommand(self, subcommand: str) -> None:
        self._checkpoint.guard(self.trainer.strategy, self._patches)
        with caching(self.datamodule), failing_on_sigterm(self.trainer):
            super()._run_subcommand(subcommand)

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        kwargs = super()._prepare_subcommand_kwargs(subcommand)
        if self._checkpoint.weights_only is not None:  # for spawned ranks, which get the strategy without our guard
            kwargs["weights_only"] = self._checkpoint.weights_only
        return kwargs

    def fit(self, **kwargs: Any) -> None:
        if self._checkpoint.has_only_weights:
            raise ValueError(
                f"{self._checkpoint.path} holds only weights, so training cannot resume from it. "
                "Name a checkpoint that was saved without `save_weights_only`."
            )
        trainer: Any = self.trainer
        with tempfile.TemporaryDirectory() as folder:
            trainer.callbacks.insert(0, ending := Ending(Path(folder, "summary.json")))
            trainer.fit(**kwargs)
            summary = ending.summary()
        has_data = not isinstance(self.datamodule, TextDataModule) or has_split(self.datamodule, "val")
        if trainer.enable_validation and has_data and summary.last.step and summary.last.figures is None:
            trainer.validate(self.model, datamodule=self.datamodule, verbose=False)  # it stopped between validations
            summary.last.figures = figures_of(trainer)
        if trainer.is_global_zero:
            summary.print()


def _warn_of_separate_runs() -> None:
    """Lightning compares torchrun's numbers with the Trainer's only if that has several devices, and ours has one."""
    started, devices = (int(os.getenv(name, "1")) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if started > 1:
        rank_zero_warn(
            f"torchrun has started {started} processes, but the Trainer has one device, so each does the whole run by "
            f"itself. To share the work, add --trainer.num_nodes {started // devices} --trainer.devices {devices}."
        )


def _joined_flags(arguments: list[str]) -> list[str]:
    """Each flag as ``--name=value``, also where its value was the next argument."""
    pairs = zip(arguments, [*arguments, ""][1:], strict=True)
    return [flag if "=" in flag else f"{flag}={value}" for flag, value in pairs if flag.startswith(("--", "-c"))]


def _as_flag_value(spec: dict[str, Any]) -> str:
    """Not JSON, whose escapes for characters such as emoji the parser's YAML reader refuses."""
    return yaml.safe_dump(spec, default_style='"', default_flow_style=True, sort_keys=False)
