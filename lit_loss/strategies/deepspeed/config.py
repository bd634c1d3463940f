"""A user's DeepSpeed config: reading it, and settling it with the Trainer's settings."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lit_loss.strategies.deepspeed.flat_partitions import ADVICE, needs_shapes

_HALF_SECTIONS = {"16-mixed": "fp16", "16-true": "fp16", "bf16-mixed": "bf16", "bf16-true": "bf16"}


def read_config(config: str | Path | dict[str, Any]) -> dict[str, Any]:
    """A private copy of the config, without the ``"auto"`` values that Hugging Face configs leave to the trainer."""
    if not isinstance(config, dict):
        path = Path(config)
        try:
            config = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)  # bytes: any UTF, BOM or not
        except ValueError as error:
            raise ValueError(f"The DeepSpeed config {path} is not valid JSON: {error}") from error
        if not isinstance(config, dict):
            raise ValueError(f"The DeepSpeed config {path} must hold a JSON object, not a {type(config).__name__}.")
    for section in ("optimizer", "scheduler"):
        if config.get(section) and _without_auto(config[section]) != config[section]:
            raise ValueError(
                f'The DeepSpeed config has "auto" in its "{section}", which Lightning cannot fill in. '
                "Give the values, or remove the section and use `configure_optimizers`."
            )
    config = _without_auto(copy.deepcopy(config))
    _check_numbers(config)
    return config


def settle_config(config: dict[str, Any], trainer: Trainer) -> None:
    """Give the config and the Trainer the same accumulation, clipping and precision, or refuse."""
    _refuse_other_layouts(config)
    _refuse_second_optimizer(config, trainer)
    _refuse_named_optimizer(config, trainer)
    _settle_accumulation(config, trainer)
    _settle_clipping(config, trainer)
    _settle_precision(config, trainer)
    # Without these, DeepSpeed rejects most torch optimizers.
    config.setdefault("zero_allow_untested_optimizer", True)
    config.setdefault("zero_force_ds_cpu_optimizer", False)


def zero_stage(config: dict[str, Any]) -> int:
    return int(config.get("zero_optimization", {}).get("stage", 0))


def _check_numbers(config: dict[str, Any]) -> None:
    """For the settings that are compared with the Trainer's. DeepSpeed checks the rest."""
    for key in ("gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu"):
        value = config.get(key, 1)
        if type(value) is not int or value < 1:
            raise ValueError(f'The DeepSpeed config\'s "{key}" is {value!r}; it must be an integer of 1 or more.')
    value = config.get("gradient_clipping", 0)
    if type(value) not in (int, float) or not value >= 0:
        raise ValueError(f'The DeepSpeed config\'s "gradient_clipping" is {value!r}; it must be a number, 0 for none.')


def _settle_accumulation(config: dict[str, Any], trainer: Trainer) -> None:
    given, key = config.get("gradient_accumulation_steps"), "gradient_accumulation_steps"
    global_rows, rows = config.get("train_batch_size"), config.get("train_micro_batch_size_per_gpu")
    if given is None and global_rows and rows:
        given, key = max(global_rows // (rows * trainer.world_size), 1), "train_batch_size"
    if given is not None:
        if trainer.accumulate_grad_batches not in (1, given):
            raise ValueError(
                f"Trainer(accumulate_grad_batches={trainer.accumulate_grad_batches}) conflicts with the DeepSpeed "
                f'config, whose "{key}" gives an accumulation of {given}. Set it in one place only.'
            )
        trainer.accumulate_grad_batches = given
    config["gradient_accumulation_steps"] = trainer.accumulate_grad_batches

    microbatches = trainer.accumulate_grad_batches * trainer.world_size
    # DeepSpeed needs a microbatch size only for its own throughput figures. Lightning's guess builds the loader.
    rows = config.setdefault("train_micro_batch_size_per_gpu", max((global_rows or 0) // microbatches, 1))
    if global_rows not in (None, rows * microbatches):
        raise ValueError(
            f'The DeepSpeed config\'s "train_batch_size" of {global_rows} is not {rows} rows times '
            f"{trainer.accumulate_grad_batches} accumulation steps times {trainer.world_size} ranks. Remove it."
        )


def _settle_clipping(config: dict[str, Any], trainer: Trainer) -> None:
    given = config.setdefault("gradient_clipping", trainer.gradient_clip_val or 0.0)  # DeepSpeed's default is 1
    if trainer.gradient_clip_val not in (None, given):
        raise ValueError(
            f"Trainer(gradient_clip_val={trainer.gradient_clip_val}) conflicts with the DeepSpeed config's "
            f'"gradient_clipping": {given}. Set it in one place only.'
        )


def _settle_precision(config: dict[str, Any], trainer: Trainer) -> None:
    wanted = _HALF_SECTIONS.get(trainer.precision)
    for section in ("fp16", "bf16"):
        if section in config:
            is_enabled = config[section].setdefault("enabled", section == wanted)
            if wanted is not None and is_enabled != (section == wanted):
                raise ValueError(
                    f"Trainer(precision={trainer.precision!r}) conflicts with the DeepSpeed config's "
                    f'"{section}": {{"enabled": {json.dumps(is_enabled)}}}. Set it in one place only.'
                )
    if wanted == "fp16" and "fp16" in config:
        config["fp16"]["auto_cast"] = False  # Lightning has cast the batch; a second cast would reach its weights


def _refuse_second_optimizer(config: dict[str, Any], trainer: Trainer) -> None:
    """Lightning does not call ``configure_optimizers`` if the config has an optimizer, and prefers its scheduler."""
    sections = [section for section in ("optimizer", "scheduler") if section in config]
    for key, attribute in (("optimizer", "optimizer_recipe"), ("lr_scheduler", "scheduler_recipe")):
        clashes = "optimizer" in config or ("scheduler" in config and key == "lr_scheduler")
        if clashes and trainer.training and getattr(trainer.lightning_module, attribute, None) is not None:
            raise ValueError(f'`{key}` conflicts with the DeepSpeed config\'s "{sections[0]}". Remove one of them.')


def _refuse_named_optimizer(config: dict[str, Any], trainer: Trainer) -> None:
    """Those that ``flat_partitions`` cannot try: DeepSpeed builds them, or ZeRO-3 has emptied their matrices."""
    stage, recipe = zero_stage(config), getattr(trainer.lightning_module, "optimizer_recipe", None)
    if not (trainer.training and stage):
        return
    if recipe is not None and recipe.is_a(torch.optim.Muon):
        raise needs_shapes(recipe.name, stage)
    name = str((config.get("optimizer") or {}).get("type"))
    if name.lower() in ("adafactor", "lamb"):
        raise needs_shapes(name, stage)
    if name.lower() == "muon":
        raise ValueError(
            f"Under ZeRO-{stage}, DeepSpeed's Muon puts its update in the place of the gradient, so clipping and the "
            f"logged norm would be wrong. Use torch.optim.Muon in place of the config's optimizer. {ADVICE}"
        )


def _refuse_other_layouts(config: dict[str, Any]) -> None:
    zero = config.get("zero_optimization", {})
    if not isinstance(zero, dict):
        raise ValueError('The DeepSpeed config\'s "zero_optimization" must be an object, such as {"stage": 2}.')
    refused = {
        "tensor_parallel": config.get("tensor_parallel", {}).get("autotp_size", 1) > 1,
        "sequence_parallel_size": config.get("sequence_parallel_size", 1) > 1,
        "managed_gradient_accumulation": not config.get("managed_gradient_accumulation", True),
        "zenflow": bool(zero.get("zenflow")),
    }
    for key, is_set in refused.items():
        if is_set:
            raise ValueError(
                f'The DeepSpeed config\'s "{key}" changes which ranks are replicas or when the engine steps, '
                "so the update would not be exact. Remove it."
            )


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in section.items() if v != "auto"}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := sorted({key for key in keys if keys.count(key) > 1}):
        raise ValueError(f"it repeats the keys {repeated}")
    return dict(pairs)
