"""A trained module and its data, rebuilt from a checkpoint without a Trainer."""

import argparse
import contextlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import instantiate_module
from lightning.pytorch.utilities.deepspeed import ds_checkpoint_dir

from lit_loss.data import TextDataModule
from lit_loss.strategies.fsdp.checkpoints import is_sharded_folder, read_folder

_CLASS = "_class_path"
_TEXT_ARGUMENTS = {"path", "tokenizer_name", "add_end_token", "max_length", "overlong", "global_batch_tokens"}


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> Any:
    """Add what :class:`SavedRun` needs, and return the group of the arguments that fill a checkpoint's gaps."""
    parser.add_argument(
        "--ckpt_path", type=Path, required=True, help="a checkpoint file, or the folder of DeepSpeed or FSDP"
    )
    group = parser.add_argument_group("where the checkpoint does not say")
    group.add_argument("--config", type=Path, help="the config.yaml that the run saved")
    group.add_argument("--model", help="the module's class, such as lit_loss.models.DiffusionLM")
    return group


def run_command(parser: argparse.ArgumentParser, args: list[str], command: Callable[[argparse.Namespace], Any]) -> Any:
    """Bad input ends in one line, and what libraries print stays out of the command's output."""
    options = parser.parse_args(args)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return command(options)
    except (ValueError, OSError, argparse.ArgumentError) as error:
        parser.exit(2, f"error: {error}\n")


class SavedRun:
    """What a checkpoint says of its classes and their arguments. A run's ``config.yaml`` fills the gaps."""

    def __init__(self, checkpoint_path: Path, config_path: Path | None) -> None:
        self._path = checkpoint_path
        self._checkpoint = _read_checkpoint(checkpoint_path)
        self._config = {} if config_path is None else _read_config(config_path)

    def module(self, class_path: str | None) -> LightningModule:
        """The module with its trained weights, on the host."""
        arguments = self._arguments("model", LightningModule) | ({_CLASS: class_path} if class_path else {})
        if _CLASS not in arguments:
            raise ValueError(
                f"{self._path} does not say what class its model is. Add --config with the config.yaml that its run "
                "saved, or name the class, as in --model lit_loss.models.DiffusionLM."
            )
        module = instantiate_module(LightningModule, arguments)
        module.configure_model()
        module.on_load_checkpoint(self._checkpoint)
        try:
            module.load_state_dict(self._checkpoint["state_dict"], strict=module.strict_loading)
        except RuntimeError as error:
            raise ValueError(f"{self._path} does not fit {arguments[_CLASS]} with these arguments. {error}") from None
        return module

    def data(self) -> LightningDataModule | None:
        """The DataModule, not set up, or None if nothing says what it was."""
        arguments = self._arguments("data", LightningDataModule)
        if _CLASS in arguments:
            return instantiate_module(LightningDataModule, arguments)
        # Saved outside the command, they name no class. Ours are told by those that every version has had.
        is_ours = _TEXT_ARGUMENTS <= arguments.keys() <= inspect.signature(TextDataModule).parameters.keys()
        return TextDataModule(**arguments) if is_ours else None

    @property
    def has_chat_template(self) -> bool:
        """Whether the data was given one, which is told without building it."""
        return self._arguments("data", LightningDataModule).get("chat_template") is not None

    def _arguments(self, section: str, kind: type[LightningModule | LightningDataModule]) -> dict[str, Any]:
        given = self._config.get(section) or {}
        given = {"class_path": given} if isinstance(given, str) else given
        if "class_path" in given:
            given = {_CLASS: given["class_path"]} | (given.get("init_args") or {}) | (given.get("dict_kwargs") or {})
        saved = self._checkpoint.get(kind.CHECKPOINT_HYPER_PARAMS_KEY, {})
        return {name: value for name, value in {**given, **saved}.items() if name != "_instantiator"}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(config, dict) or not all(isinstance(config.get(s) or {}, dict | str) for s in ("model", "data")):
        raise ValueError(f"{path} is not a run's config: it must have a `model` section, and may have `data`.")
    return config


def _read_checkpoint(path: Path) -> dict[str, Any]:
    if is_sharded_folder(path):
        return read_folder(path, None, with_optimizers=False, weights_only=True)
    if path.is_dir():
        return _read_deepspeed_folder(path)
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # what a damaged file raises depends on where it is damaged
            raise ValueError(f"{path} is damaged, or is no checkpoint of plain values and tensors: {error}") from None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ValueError(f"{path} is not a Lightning checkpoint: it has no state_dict.")
    return checkpoint


def _read_deepspeed_folder(path: Path) -> dict[str, Any]:
    files = sorted(Path(ds_checkpoint_dir(path)).glob("*model_states.pt")) if (path / "latest").is_file() else []
    if not files:
        raise ValueError(f"{path} is a folder, but not a DeepSpeed checkpoint, nor one of FSDP. Name a .ckpt in it.")
    checkpoint = torch.load(files[0], map_location="cpu", weights_only=False)  # DeepSpeed pickles its own classes
    if not files[0].name.startswith("zero_pp"):
        return checkpoint | {"state_dict": checkpoint["module"]}
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return checkpoint | {"state_dict": get_fp32_state_dict_from_zero_checkpoint(str(path))}  # ZeRO-3 holds shards
