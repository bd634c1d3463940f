"""The module that ``lit-loss evaluate`` is given: a checkpoint, an export or a model's name."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import instantiate_module

from lit_loss.cli.errors import unwrapping
from lit_loss.cli.named_code import CLASS_KEY
from lit_loss.cli.saved_run import SavedRun
from lit_loss.data.tokenizer import Tokenizer, tokenizer_of
from lit_loss.evaluation.prompting import template_of, tokenizer_in
from lit_loss.models.hugging_face.denoiser_settings import DenoiserSettings
from lit_loss.models.pretrained import PretrainedModule
from lit_loss.models.pretrained_both_ways import ENCODERS, source_of

_FOR_CHECKPOINTS = ("config", "data", "trust_checkpoint")


def open_model(options: argparse.Namespace) -> tuple[LightningModule, dict[str, Any]]:
    """The module, and those arguments of ``Evaluator`` that its run's data decides."""
    try:
        return _from_name(options) if options.ckpt_path is None else _from_checkpoint(options)
    except TypeError as error:
        unknown = [name for name in options.model_args if f"unexpected keyword argument {name!r}" in str(error)]
        if not unknown:
            raise
        advice = " Name the model by --model_name." * (unknown[0] == "pretrained")  # as the harness's command has it
        raise ValueError(f"--model_args has `{unknown[0]}`, which the module does not take.{advice}") from None


def _from_name(options: argparse.Namespace) -> tuple[LightningModule, dict[str, Any]]:
    if options.model_name is None:
        raise ValueError("Give --ckpt_path with a checkpoint, or --model_name with an export or a Hugging Face model.")
    if Path(options.model_name).is_file():
        raise ValueError(
            f"--model_name takes a folder or a name. If {options.model_name} is a checkpoint, use --ckpt_path."
        )
    for name in (name for name in _FOR_CHECKPOINTS if getattr(options, name)):
        raise ValueError(f"--{name} goes with --ckpt_path. A --model_name takes its arguments from --model_args.")
    try:
        arguments = (
            {CLASS_KEY: options.model} if options.model else _own_arguments(options.model_name, options.model_args)
        )
        with unwrapping():
            module = instantiate_module(
                LightningModule, arguments | options.model_args | {"model_name": options.model_name}
            )
    except ValueError as error:
        if "trust_remote_code=True" not in str(error):
            raise
        raise ValueError(
            f"{options.model_name} comes with code of its own. If you trust it, add "
            "--model_args trust_remote_code=true."
        ) from None
    module.configure_model()
    return module, {"tokenizer": options.tokenizer_name}


def _own_arguments(model_name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The class and an export's settings. A causal model is not converted unasked, as it is a poor denoiser."""
    source = source_of(model_name, given)
    saved = DenoiserSettings.saved_in(source)
    is_denoiser = saved is not None or source.is_own_denoiser() or source.config().model_type in ENCODERS
    if not is_denoiser and (options := given.keys() & {"block_size", "shift_logits", "mask_token_id"}):
        raise ValueError(
            f"{min(options)} is for diffusion, but {model_name} is a causal model. To convert it, add "
            "--model lit_loss.models.PretrainedDiffusionLM."
        )
    # The parser fills in every default, and the module would warn that the export's settings overrule those.
    settings = asdict(saved) if saved is not None and given.get("as_exported", True) else {}
    return {CLASS_KEY: f"lit_loss.models.{'PretrainedDiffusionLM' if is_denoiser else 'PretrainedCausalLM'}"} | settings


def _from_checkpoint(options: argparse.Namespace) -> tuple[LightningModule, dict[str, Any]]:
    if any((options.ckpt_path / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise ValueError(f"{options.ckpt_path} is an export or a Hugging Face model. Give it as --model_name.")
    run = SavedRun(options)
    with unwrapping():
        module = run.module(**options.model_args)
    if run.text_format is not None:  # the module has taken its tokenizer and template from that
        return module, {}
    data, is_pretrained = run.data(), isinstance(module, PretrainedModule)
    tokenizer = options.tokenizer_name or tokenizer_in(data)
    if tokenizer is None and not is_pretrained:
        raise ValueError(
            "The checkpoint does not say how its text was tokenized. "
            'Add --tokenizer_name with a Hugging Face tokenizer, or with "bytes".'
        )
    as_trained = {"tokenizer": tokenizer, "max_length": None if is_pretrained else getattr(data, "max_length", None)}
    if options.chat and tokenizer is not None:
        loaded = tokenizer if isinstance(tokenizer, Tokenizer) else tokenizer_of(tokenizer, module)
        as_trained["chat_template"] = template_of(data, loaded)
    return module, as_trained
