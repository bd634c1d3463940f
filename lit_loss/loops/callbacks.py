"""Lightning's own callbacks, which were written for one batch an update and for whole weights.

Each is adapted for the length of a fit, or refused before it starts. ``docs/callbacks.md`` lists them all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor

from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.joint import JointOptimizer
from lit_loss.loops.resume.progress import progress_of
from lit_loss.loops.run import Run
from lit_loss.loops.training import window_of
from lit_loss.loops.validation import UpdateInterval
from lit_loss.patches import Patches, require
from lit_loss.window.numbers import Message, Sums

Hook = Callable[..., Any]

_AVERAGE_KEY = "average_model_state"  # in DeepSpeed's checkpoints
_TRAINABLE_KEY = "trainable_parameters"


def adapt(run: Run, original: Callable[[], None]) -> None:
    """Wraps a call that comes after ``configure_callbacks``, and before the callbacks' own ``setup``."""
    patches, stock = run.patches, package_of(run.trainer).callbacks
    for callback in run.trainer.callbacks:
        if reason := _refusal(run, callback):
            raise ValueError(f"{type(callback).__name__} {reason}")
        if isinstance(callback, UpdateInterval):
            callback._attach(run.trainer, patches)
        if isinstance(callback, stock.SpikeDetection):
            show_updates(run, callback, patches)
        if isinstance(callback, stock.LearningRateMonitor):
            patches.wrap(callback, "on_train_batch_start", _start_update)
            patches.wrap(callback, "on_train_start", _with_torch_optimizers)
            for hook in ("on_train_start", "on_train_epoch_start", "on_train_batch_start"):
                patches.wrap(callback, hook, _with_separate_optimizers)
        if isinstance(callback, stock.StochasticWeightAveraging):
            patches.wrap(callback, "on_fit_start", _with_first_scheduler)
            patches.wrap(callback, "on_train_epoch_start", _replace_all_schedulers)
        if isinstance(callback, stock.ModelPruning):
            patches.wrap(callback, "apply_pruning", partial(_only_between_updates, run))
            if require(callback, "_make_pruning_permanent"):
                patches.wrap(callback, "on_load_checkpoint", _warn_of_lost_masks)
            if not run.ranks.is_alone:
                patches.wrap(callback, "_run_pruning", partial(_prune_alike, run))
        if isinstance(callback, stock.BaseFinetuning):
            patches.wrap(callback, "on_save_checkpoint", _save_trainable)
            patches.wrap(callback, "on_load_checkpoint", _load_trainable)
            patches.wrap(callback, "load_state_dict", partial(_load_groups, run, callback))
        if isinstance(callback, stock.WeightAveraging):
            patches.wrap(callback, "on_validation_epoch_start", partial(_swap_average, is_swapped_in=True))
            patches.wrap(callback, "on_validation_epoch_end", partial(_swap_average, is_swapped_in=False))
            patches.wrap(callback, "on_load_checkpoint", _warn_of_lost_weights)
        if isinstance(callback, stock.WeightAveraging) and _zero_stage(run) is not None:
            patches.wrap(callback, "on_save_checkpoint", _save_average)
            patches.wrap(callback, "on_load_checkpoint", _load_average)
    original()


def _refusal(run: Run, callback: Callback) -> str | None:
    """Why this callback cannot be exact in this run, and what to do."""
    trainer, package, stage = run.trainer, package_of(run.trainer), _zero_stage(run)
    stock = package.callbacks
    is_sharded = stage == 3 or isinstance(trainer.strategy, package.strategies.ModelParallelStrategy)
    is_distributed = isinstance(trainer.strategy, package.strategies.ParallelStrategy)
    if isinstance(callback, stock.BatchSizeFinder) and is_distributed:
        return (
            "cannot run under a distributed strategy, where a rank that is out of memory leaves the others waiting. "
            'Find the batch size with strategy="auto" and devices=1, and then set it yourself.'
        )
    if isinstance(callback, stock.StochasticWeightAveraging) and (is_sharded or stage is not None):
        return 'works under neither DeepSpeed nor FSDP. Select strategy="exact_ddp".'
    if isinstance(callback, stock.WeightAveraging | stock.ModelPruning) and is_sharded:
        return (
            "needs whole weights, but under ZeRO-3 and FSDP each rank holds only a shard. "
            'Select strategy="exact_ddp" or "exact_deepspeed_stage_2".'
        )
    has_master_weights = stage is not None and (stage > 0 or trainer.precision != "32-true")
    is_pruning = isinstance(callback, stock.ModelPruning)
    if is_pruning and has_master_weights and require(callback, "_use_lottery_ticket_hypothesis"):
        return (
            "resets the weights after pruning, and DeepSpeed's optimizer would overwrite them with its own copy. "
            'Set use_lottery_ticket_hypothesis=False, or select strategy="exact_ddp".'
        )
    return None


def _zero_stage(run: Run) -> int | None:
    """None without DeepSpeed."""
    strategy = run.trainer.strategy
    if not isinstance(strategy, package_of(run.trainer).strategies.DeepSpeedStrategy):
        return None
    return int((strategy.config or {}).get("zero_optimization", {}).get("stage", 0))


# Callbacks that take each batch for an update.


def show_updates(run: Run, callback: Callback, patches: Patches) -> None:
    """Call a callback's batch hooks as if each update were one batch on one device, with that batch's loss.

    Lightning would give it the loss of one rank's microbatch, which depends on the split.
    """
    losses: list[Tensor] = []  # of this rank's real microbatches in the window

    def end(original: Hook, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int) -> None:
        window = window_of(run)
        assert window is not None
        if window.position == 0:
            losses.clear()
        if not window.on_filler and outputs.get("loss") is not None:
            losses.append(outputs["loss"])
        if not window.on_last:
            return

        def own() -> Message:
            return {"losses": Sums({"total": (sum(loss.item() for loss in losses),)} if losses else {})}

        if added := run.ranks.reduce("averaging the loss", own)["losses"]:  # a plain module's may all have been None
            # Lightning has divided each loss by the accumulation.
            mean = added["total"][0] * window.accumulation / window.global_real
            outputs = outputs | {"loss": torch.tensor(mean, device=run.ranks.device)}
        _call_unaccumulated(original, trainer, module, outputs, batch, index // window.accumulation)

    patches.wrap(callback, "on_train_batch_start", _start_update)
    patches.wrap(callback, "on_train_batch_end", end)


def _start_update(original: Hook, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
    if not trainer.fit_loop._should_accumulate():
        _call_unaccumulated(original, trainer, module, batch, index // trainer.accumulate_grad_batches)


def _call_unaccumulated(hook: Hook, trainer: Trainer, *args: Any) -> None:
    """The learning-rate finder looks for updates at multiples of the accumulation, and would miss a short window."""
    with Patches() as patches:
        patches.set(trainer, "accumulate_grad_batches", 1)
        hook(trainer, *args)


# Pruning.


def _only_between_updates(run: Run, original: Hook, amount: float) -> None:
    window = window_of(run)
    if run.trainer.validating and window is not None and window.position >= 0 and not window.on_last:
        raise ValueError(
            "ModelPruning would change the weights inside a window, so one update would mix the gradients of two "
            "networks. Make val_check_interval a multiple of accumulate_grad_batches, or set "
            "prune_on_train_epoch_end=True."
        )
    original(amount)


def _prune_alike(run: Run, original: Hook, epoch: int) -> None:
    """Random masks and redrawn weights differ between ranks, and no engine would bring those together again."""
    original(epoch)
    for values in run.module.state_dict().values():
        if isinstance(values, Tensor):
            torch.distributed.broadcast(values, 0)


def _warn_of_lost_masks(original: Hook, *args: Any) -> None:
    rank_zero_warn(
        "ModelPruning saves no masks under make_pruning_permanent, so the weights that it had pruned are trained "
        "again from here on. For exact pruning, train in one unbroken run."
    )
    original(*args)


# Averaging.


def _swap_average(original: Hook, trainer: Trainer, module: LightningModule, *, is_swapped_in: bool) -> None:
    """The module holds the average during a validation, and a checkpoint would take that for the trained weights."""
    original(trainer, module)
    progress_of(trainer).is_inside_update = is_swapped_in


def _warn_of_lost_weights(original: Hook, trainer: Trainer, module: LightningModule, saved: dict[str, Any]) -> None:
    trained, count = saved.get("current_model_state"), saved.get("averaging_state", {}).get("n_averaged", 0)
    pairs = [(values, saved["state_dict"][name]) for name, values in (trained or {}).items()]
    if pairs and count > 1 and all(torch.equal(*pair) for pair in pairs if isinstance(pair[0], Tensor)):
        rank_zero_warn(
            "This checkpoint is from after a fit, when WeightAveraging had replaced the trained weights, so training "
            "goes on from their average. To carry on exactly, resume from one that was saved during the fit."
        )
    original(trainer, module, saved)


# Fine-tuning.


def _save_trainable(original: Hook, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
    original(trainer, module, checkpoint)
    checkpoint[_TRAINABLE_KEY] = {name: parameter.requires_grad for name, parameter in module.named_parameters()}


def _load_trainable(original: Hook, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """The callback freezes in ``setup``, also on a resume, and would never again unfreeze what it had by then."""
    original(trainer, module, checkpoint)
    saved = checkpoint.get(_TRAINABLE_KEY, {})
    if not saved and checkpoint.get("global_step"):
        rank_zero_warn(
            "This checkpoint does not say which parameters the fine-tuning callback had unfrozen, so they are frozen "
            "again. To carry on exactly, resume from one that was saved during the fit."
        )
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(saved.get(name, parameter.requires_grad))


def _load_groups(run: Run, callback: Callback, original: Hook, state: dict[str, Any]) -> None:
    """The callback puts the optimizer's added groups back in ``on_fit_start``, which FSDP calls before it loads."""
    original(state)
    if run.trainer.strategy.restore_checkpoint_after_setup:
        package_of(run.trainer).callbacks.BaseFinetuning.on_fit_start(callback, run.trainer, run.module)


# Callbacks that do not expect several optimizers.


def _with_separate_optimizers(original: Hook, trainer: Trainer, *args: Any) -> None:
    """The monitor names each rate after its optimizer's class."""
    joint = getattr(trainer.optimizers[0], "optimizer", trainer.optimizers[0])  # inside ZeRO's
    with Patches() as patches:
        if isinstance(joint, JointOptimizer):
            patches.set(trainer.strategy, "_optimizers", list(joint.optimizers))
        original(trainer, *args)


def _with_first_scheduler(original: Hook, trainer: Trainer, module: LightningModule) -> None:
    """SWA accepts only one, which it removes if it resumes with a schedule of its own."""
    configs = trainer.lr_scheduler_configs
    others, configs[1:] = configs[1:], []
    original(trainer, module)
    configs.extend(others if configs else ())


def _replace_all_schedulers(original: Hook, trainer: Trainer, module: LightningModule) -> None:
    """SWA puts its schedule, which is for all groups, in the place of the first."""
    configs = trainer.lr_scheduler_configs
    before = list(configs)
    original(trainer, module)
    if before and configs[0] is not before[0]:
        del configs[1:]


# Callbacks that do not expect DeepSpeed.


def _save_average(original: Hook, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """DeepSpeed drops ``state_dict``, where the callback puts the average, and saves the engine's weights instead."""
    original(trainer, module, checkpoint)
    checkpoint[_AVERAGE_KEY] = checkpoint["state_dict"]
    rank_zero_warn(
        "DeepSpeed saves the weights that are being trained, so testing or exporting this checkpoint does not use "
        'their average. Resuming keeps it. For checkpoints of the average, select strategy="exact_ddp".'
    )


def _load_average(original: Hook, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
    if _AVERAGE_KEY in checkpoint:
        original(trainer, module, checkpoint | {"state_dict": checkpoint[_AVERAGE_KEY]})
    else:  # the callback warns, and starts the average at the weights that the engine has loaded
        original(trainer, module, {"state_dict": module.state_dict()})


def _with_torch_optimizers(original: Hook, trainer: Trainer, module: LightningModule) -> None:
    """For ``log_momentum`` the monitor reads ``defaults``, which only the optimizer inside ZeRO's has."""
    with Patches() as patches:
        patches.set(trainer.strategy, "_optimizers", [getattr(each, "optimizer", each) for each in trainer.optimizers])
        original(trainer, module)
