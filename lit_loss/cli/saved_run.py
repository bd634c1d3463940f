"""A trained module and its data, rebuilt from a checkpoint without a Trainer."""

import argparse
import contextlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import instantiate_module
from lightning.pytorch.utilities.rank_zero import rank_zero_warn

from lit_loss.cli.checkpoint_files import SECTIONS, read_checkpoint, saved_arguments
from lit_loss.cli.configs import config_text, reading_configs
from lit_loss.cli.named_code import (
    CLASS_KEY,
    TEACHER_OPTIONS,
    TRUST_FLAG,
    TRUST_HELP,
    as_saved,
    as_spec,
    code_given,
    code_in,
    foreign_code,
    is_own,
    refuse_foreign_code,
)
from lit_loss.cli.remote_code import no_remote_code
from lit_loss.data import TextDataModule
from lit_loss.data.files.limits import one_line
from lit_loss.data.text_format import TextFormat
from lit_loss.models.pretrained import PretrainedModule

_TEXT_ARGUMENTS = {"path", "tokenizer_name", "add_end_token", "max_length", "overlong", "global_batch_tokens"}


def add_checkpoint_arguments(parser: argparse.ArgumentParser, *, or_name: bool = False) -> None:
    """Add what :class:`SavedRun` needs. With ``or_name``, ``--model_name`` may also stand alone."""
    parser.add_argument(
        "--ckpt_path", type=Path, required=not or_name, help="a checkpoint file, or the folder of DeepSpeed or FSDP"
    )
    parser.add_argument(TRUST_FLAG, action="store_true", help=TRUST_HELP)
    alone = "an export or a Hugging Face model; beside --ckpt_path, " if or_name else ""
    parser.add_argument("--model_name", help=f"{alone}where a pretrained module's source is now, if it has moved")
    parser.add_argument("--tokenizer_name", help='a Hugging Face tokenizer or "bytes", if it has moved or is not known')
    group = parser.add_argument_group("where the checkpoint does not say, or names code that is not lit_loss's own")
    group.add_argument("--config", type=Path, help="the config.yaml that the run saved")
    group.add_argument("--model", help="the module's class, such as lit_loss.models.DiffusionLM")
    group.add_argument("--data", help="the DataModule's class")


def available_device(name: str) -> torch.device:
    """The type of a ``--device`` flag."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"{name} is not available: {error}") from None


def run_command(parser: argparse.ArgumentParser, args: list[str], command: Callable[[argparse.Namespace], Any]) -> Any:
    """Bad input ends in one line, and what libraries print stays out of the command's output."""
    options = parser.parse_args(args)
    guard = contextlib.nullcontext() if options.trust_checkpoint else no_remote_code(options.ckpt_path)
    try:
        with contextlib.redirect_stdout(sys.stderr), reading_configs(), guard:
            return command(options)
    except (ValueError, OSError, argparse.ArgumentError) as error:
        parser.exit(2, f"error: {error}\n")


class SavedRun:
    """What a checkpoint says of its classes and their arguments. A run's ``config.yaml`` fills the gaps."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._path, self._is_trusted = options.ckpt_path, options.trust_checkpoint
        self._config = {} if options.config is None else _read_config(options.config)
        self._checkpoint = read_checkpoint(self._path, is_trusted=self._is_trusted)
        self._classes = {section: getattr(options, section) for section in SECTIONS}
        self._set_other_model_aside()
        self._model_name, self._tokenizer_name = options.model_name, options.tokenizer_name
        if self._tokenizer_name is not None and (text := self.text_format) is not None:
            replace(text, tokenizer_name=self._tokenizer_name).save_in(self._checkpoint)

    def module(self, **changed: Any) -> LightningModule:
        """The module with its trained weights, on the host. ``changed`` replaces some of its saved arguments."""
        arguments = self._arguments("model") | changed
        if CLASS_KEY not in arguments:
            raise ValueError(
                f"{self._path} does not say what class its model is. Add --config with the config.yaml that its run "
                "saved, or name the class, as in --model lit_loss.models.DiffusionLM."
            )
        if self._model_name is not None:
            if "model_name" not in arguments:
                raise ValueError(f"--model_name is for pretrained modules, but {arguments[CLASS_KEY]} has none.")
            arguments["model_name"] = self._model_name
        if is_own(str(arguments[CLASS_KEY])):  # its teacher is not loaded, so that one's code needs no consent
            arguments.pop(TEACHER_OPTIONS, None)
        module: LightningModule = self._build("model", arguments)
        module.configure_model()
        if isinstance(module, PretrainedModule):  # which reads from them how its text was written
            moved = {} if self._tokenizer_name is None else {"tokenizer_name": self._tokenizer_name}
            self._checkpoint[LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY] = self._arguments("data") | moved
        module.on_load_checkpoint(self._checkpoint)
        try:
            module.load_state_dict(self._checkpoint["state_dict"], strict=module.strict_loading)
        except RuntimeError as error:
            raise ValueError(
                f"{self._path} does not fit {arguments[CLASS_KEY]} with these arguments. {one_line(error)}."
            ) from None
        return module

    def data(self) -> LightningDataModule | None:
        """The DataModule, not set up, or None if nothing says what it was."""
        arguments = self._arguments("data")
        if CLASS_KEY in arguments:
            return self._build("data", arguments)
        # Saved outside the command, they name no class. Ours are told by those that every version has had.
        if not _TEXT_ARGUMENTS <= arguments.keys() <= inspect.signature(TextDataModule).parameters.keys():
            return None
        self._check("data", {CLASS_KEY: "lit_loss.data.TextDataModule"} | arguments)
        return TextDataModule(**arguments)

    @property
    def text_format(self) -> TextFormat | None:
        """What a pretrained module has noted of its data, also where the data's arguments could not be saved."""
        return TextFormat.saved_in(self._checkpoint, self._model_name)

    @property
    def names_tokenizer(self) -> bool:
        return self.text_format is not None or "add_end_token" in self._arguments("data")

    @property
    def has_chat_template(self) -> bool:
        """Whether the data was given one, which is told without building it."""
        return self._arguments("data").get("chat_template") is not None

    def _set_other_model_aside(self) -> None:
        """A config only fills gaps, so another class in it is not used. Names are compared, to import nothing yet."""
        named = as_saved(self._config.get("model")).get(CLASS_KEY)
        saved = saved_arguments(self._path, self._checkpoint, "model").get(CLASS_KEY)
        if not (isinstance(named, str) and isinstance(saved, str)) or self._classes["model"] is not None:
            return
        are_own, short = is_own(named) and is_own(saved), saved.rpartition(".")[2]
        if named in (saved, short) or (are_own and named.endswith(f".{short}")):
            return
        rank_zero_warn(
            f"The config names {named}, but {self._path} was saved by {saved}, which is used. "
            f"For the config's class, add --model {named}."
        )
        if are_own:  # the checkpoint has all of its own arguments, and would not take the other's
            del self._config["model"]

    def _arguments(self, section: str) -> dict[str, Any]:
        """A flag wins over the checkpoint, and that over the config."""
        saved = saved_arguments(self._path, self._checkpoint, section)
        return as_saved(self._config.get(section)) | saved | as_saved(self._classes[section])

    def _build(self, section: str, arguments: dict[str, Any]) -> Any:
        self._check(section, arguments)
        return instantiate_module(SECTIONS[section], arguments)

    def _check(self, section: str, arguments: dict[str, Any]) -> None:
        if self._is_trusted or not foreign_code(arguments):
            return
        given = as_saved(self._config.get(section)) | as_saved(self._classes[section])
        if CLASS_KEY not in given and is_own(str(arguments[CLASS_KEY])):
            given[CLASS_KEY] = arguments[CLASS_KEY]
        names = []
        if CLASS_KEY in given:
            parser = ArgumentParser(exit_on_error=False)
            parser.add_subclass_arguments(SECTIONS[section], section, fail_untyped=False)
            parsed = parser.parse_object({section: as_spec(given)}, _skip_validation=True)
            names = [*code_in(given, lambda name: True), *code_given(parser, parsed, section)]
        refuse_foreign_code(self._path, section, arguments, names)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(config_text(path.read_bytes(), str(path)))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {one_line(error)}.") from None
    if not isinstance(config, dict) or not all(isinstance(config.get(s) or {}, dict | str) for s in SECTIONS):
        raise ValueError(f"{path} is not a run's config: it must have a `model` section, and may have `data`.")
    return config
