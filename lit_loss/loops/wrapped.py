"""All that lit_loss wraps or uses of Lightning's private API, and why.

An entry is a path of attributes. For a method it ends in the names of the parameters. A run checks every entry first,
and stops rather than train wrongly if one is missing or has changed. Only the objects of that one Trainer are changed,
never a class or a module, and all are put back at its teardown.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn

from lit_loss.loops import callbacks, logs, nodes, optimizers, setup, tuner
from lit_loss.loops.compat.internals import locate
from lit_loss.loops.compat.packages import package_of
from lit_loss.loops.epochs import Epochs
from lit_loss.loops.evaluation import Evaluation
from lit_loss.loops.loaders import set_up_data
from lit_loss.loops.manual import ManualAccumulation, ManualUpdater
from lit_loss.loops.resume import optimizers as saved_optimizers
from lit_loss.loops.resume.bookmark import Bookmark
from lit_loss.loops.resume.plateau import PlateauSteps
from lit_loss.loops.resume.requeued import restore_whole_checkpoint
from lit_loss.loops.run import Run
from lit_loss.loops.saving import Saving, is_spawning
from lit_loss.loops.stops import Signals, Stops, run_spawned
from lit_loss.loops.training import summarize_padding
from lit_loss.loops.update import Updater

Wrapped = tuple[str, Callable[..., Any]]  # a path from the Trainer, and what is called with the original method first

_EPOCH_LOOP = "fit_loop.epoch_loop"
_VALIDATION_LOOP = f"{_EPOCH_LOOP}.val_loop"
_STEP_SCHEDULERS = f"{_EPOCH_LOOP}.update_lr_schedulers(interval, update_plateau_schedulers)"
_UPDATE_METRICS = "_results.update_metrics(key, value, batch_size)"
_MANUAL_STEP = f"{_EPOCH_LOOP}.manual_optimization.run(kwargs)"
_OPTIMIZER_STEP = f"{_EPOCH_LOOP}.automatic_optimization._optimizer_step(batch_idx, train_step_and_backward_closure)"


def methods(run: Run) -> Iterator[Wrapped]:
    """What is wrapped for a whole run. Where a method is listed twice, the later wrapper is called first."""
    # The first call after the user's `setup` hook, up to which options may be changed.
    yield "strategy.setup", partial(setup.set_up, run)
    # Called however a run ends. It undoes all of this table.
    yield "_teardown()", partial(setup.tear_down, run)
    # A run inside this one would do that too.
    yield from ((name, setup.refuse_nested_run) for name in ("fit", "validate", "test", "predict"))
    # The last call of a batch. A filler's changes to the module's torchmetrics are undone here.
    yield "_logger_connector.on_batch_end()", partial(logs.end_batch, run)
    # After an exception, a checkpoint is saved only if it would be whole and no rank would wait for ever.
    saving = Saving(run)
    yield "strategy.setup", saving.set_up
    yield "save_checkpoint(filepath, weights_only, storage_options)", saving.save_checkpoint
    if is_spawning(run.trainer):
        # Lets spawned and forked ranks save on an exception.
        yield "_run_stage()", partial(run_spawned, run.trainer)
    if run.trainer.num_nodes > 1:
        # Nodes with disks of their own may not all have the same checkpoint.
        yield "strategy.setup_environment()", partial(nodes.compare_checkpoints, run.trainer)
        yield "_checkpoint_connector.resume_end()", partial(nodes.compare_steps, run.trainer)
    # Passes over what a broken save has left.
    restore = "_checkpoint_connector._restore_modules_and_callbacks(checkpoint_path, weights_only)"
    yield restore, partial(restore_whole_checkpoint, run)

    if run.trainer.state.fn == TrainerFn.FITTING:
        plateau = PlateauSteps(run)
        stops = Stops(run, plateau)
        yield from _of_training(run, stops)
        yield from _of_evaluation(run, _VALIDATION_LOOP, "val", "validation_step", stops)
        yield from _of_saving(run, saving, plateau)
        yield from _of_stopping(stops)
        return
    signals, is_test = Signals(run), run.trainer.state.fn == TrainerFn.TESTING
    loop, stage, step = ("test_loop", "test", "test_step") if is_test else ("validate_loop", "val", "validation_step")
    yield from _of_evaluation(run, loop, stage, step, signals)
    yield from _of_signals(signals)
    # A signal is obeyed when a window opens, and here. A single process need not wait for more than its batch.
    yield f"{loop}.run", signals.after
    if run.ranks.is_alone:
        yield "_logger_connector.on_batch_end()", signals.after


def _of_training(run: Run, stops: Stops) -> Iterator[Wrapped]:
    bookmark = Bookmark(run)
    epochs = Epochs(run, bookmark, stops)

    # Shards the loaders, gives them one length on all ranks, and puts our reader in the place of Lightning's fetcher.
    yield "fit_loop.setup_data()", epochs.set_up_data
    # An epoch ends when the data does, which may not be where `len()` says.
    yield f"{_EPOCH_LOOP}._num_ready_batches_reached()", epochs.is_over
    # All ranks must validate at the same batch, also by the clock and in an epoch whose length we have changed.
    yield f"{_EPOCH_LOOP}._should_check_val_fx(data_fetcher)", epochs.should_validate
    # Validation must leave training's random state alone.
    yield f"{_VALIDATION_LOOP}.run", epochs.validate
    # The ranks add up the padding that regrouping has saved.
    yield "fit_loop.on_run_end()", partial(summarize_padding, run)
    if setup.has_unused_validation_step(run):
        # Lightning takes a mixin's step for the user's wish to validate: it warns, and its Tuner demands a loader.
        yield "lightning_module.validation_step", package_of(run.trainer).LightningModule.validation_step

    # The first call after `configure_callbacks`. Lightning's own callbacks and finders are adapted or refused here.
    yield "strategy.setup_environment()", partial(callbacks.adapt, run)
    yield "strategy.setup_environment()", partial(tuner.adapt, run)

    yield from (_of_manual_optimization if run.is_manual else _of_automatic_optimization)(run, bookmark)
    if not run.ranks.is_alone:
        # Keeps fillers out of what `self.log` averages over an epoch.
        yield f"{_EPOCH_LOOP}.{_UPDATE_METRICS}", partial(logs.update_value, run, run.trainer.fit_loop.epoch_loop)

    # A checkpoint must show the loaders as of the last update, not as they have been read ahead.
    yield "fit_loop.on_save_checkpoint()", bookmark.save_loop
    # These three move Lightning's counters to the saved position, and note where an epoch ends.
    yield "fit_loop.load_state_dict", bookmark.load_loops
    yield f"{_EPOCH_LOOP}.reset()", bookmark.enter_epoch
    yield "fit_loop.on_advance_end()", bookmark.leave_epoch
    # Lets a shipped module fit its optimizer to a checkpoint that has other groups.
    yield "_checkpoint_connector.restore_optimizers_and_schedulers()", partial(saved_optimizers.restore, run)


def _of_automatic_optimization(run: Run, bookmark: Bookmark) -> Iterator[Wrapped]:
    updater = Updater(run, bookmark)
    # Several optimizers become one, which steps them all.
    yield "strategy.setup_optimizers(trainer)", partial(optimizers.set_up_jointly, run.trainer)
    # The window's forward pass, in which the mixin can reach the scales.
    yield "strategy.training_step", updater.training_step
    # The window's backward pass, which applies its factor.
    yield "strategy.backward", updater.backward
    # Closes the window after its last backward pass, and notes the update afterwards.
    yield _OPTIMIZER_STEP, updater.run_optimizer_hook
    # Leaves out the step of a window that is empty or not finite.
    yield "strategy.optimizer_step", updater.optimizer_step
    # A step scheduler's `frequency` counts updates.
    yield _STEP_SCHEDULERS, partial(optimizers.step_schedulers, run.trainer)


def _of_manual_optimization(run: Run, bookmark: Bookmark) -> Iterator[Wrapped]:
    accumulation, updater = ManualAccumulation(run), ManualUpdater(run, bookmark)
    # These two give the Trainer the mixin's `microbatches_per_window`, before and after the `setup` hooks.
    yield "strategy.setup_environment()", accumulation.before_setup
    yield "strategy.setup", accumulation.after_setup
    # Watches the optimizers and float16's scaler, once they exist.
    yield "strategy.setup", updater.set_up
    # The window's forward pass. After the last one, it closes the window and notes the update.
    yield "strategy.training_step", updater.training_step
    # Applies the window's factor, and in the last microbatch averages the gradients.
    yield "strategy.backward", updater.backward
    # Refuses a step inside a window, and leaves out that of a window that is empty or not finite.
    yield "strategy.optimizer_step", updater.optimizer_step


def _of_saving(run: Run, saving: Saving, plateau: PlateauSteps) -> Iterator[Wrapped]:
    # These three note what ReduceLROnPlateau has yet to do for the last update.
    yield _MANUAL_STEP if run.is_manual else _OPTIMIZER_STEP, plateau.note_update
    yield f"{_VALIDATION_LOOP}._on_evaluation_end", plateau.note_validation
    yield _STEP_SCHEDULERS, plateau.note_steps
    # A resumed run does that first, even one that has nothing left to train.
    yield "fit_loop.run()", plateau.catch_up
    yield "fit_loop.on_run_start()", plateau.catch_up
    # Hides the results of a validation that only a stop has caused, and gives all ranks the same value.
    yield f"{_EPOCH_LOOP}._get_monitor_value(key)", plateau.monitor_value
    # These two mark the start and the end of the stretch in which nothing may be saved.
    if not run.is_manual:  # where another optimizer may have stepped already
        yield "precision_plugin._after_closure(model, optimizer)", saving.before_optimizer_step
    yield _STEP_SCHEDULERS, saving.step_schedulers


def _of_signals(signals: Signals) -> Iterator[Wrapped]:
    # The signal handlers only take a note. Lightning's would save, or start a collective, at any moment.
    yield "_signal_connector._sigterm_notifier_fn(signum, _)", signals.note_sigterm
    yield "_signal_connector._slurm_sigusr_handler_fn(signum, _)", signals.note_requeue


def _of_stopping(stops: Stops) -> Iterator[Wrapped]:
    yield from _of_signals(stops)
    # Lightning's own relay would take a collective for each microbatch.
    yield f"{_EPOCH_LOOP}._broadcast_sigterm_tensor()", lambda original: None
    # The loops obey `should_stop` only if this property allows it, which it does once all ranks know.
    yield "fit_loop._can_stop_early", stops.can_stop_early
    yield f"{_EPOCH_LOOP}._warning_cache.info", stops.report_waiting
    # Wherever Lightning decides on another epoch, the ranks have just compared their requests.
    yield "fit_loop.run()", stops.before
    yield "fit_loop.on_run_start()", stops.after
    yield "fit_loop.on_advance_end()", stops.after
    # These two give a stopped run its last validation.
    yield f"{_EPOCH_LOOP}.run(data_fetcher)", stops.run_epoch
    yield f"{_VALIDATION_LOOP}.run", stops.note_validation
    # Keeps that validation, and the end of an epoch that is cut short, from callbacks that would act on them.
    yield "strategy.setup", stops.hide_from_callbacks


def _of_evaluation(run: Run, path: str, stage: str, step_name: str, signals: Signals) -> Iterator[Wrapped]:
    loop = getattr(*locate(run.trainer, path))
    evaluation = Evaluation(run, loop, stage, step_name, signals)

    # Shards the loaders without padding them, and gives them one length on all ranks.
    yield f"{path}.setup_data()", partial(set_up_data, run, loop)
    # Puts our reader in the place of Lightning's fetcher.
    yield f"{path}.reset()", evaluation.start
    # The window's forward pass, which collects the terms.
    yield f"strategy.{step_name}", evaluation.step
    if not run.ranks.is_alone:
        # Keeps fillers out of what `self.log` averages over the set.
        yield f"{path}.{_UPDATE_METRICS}", partial(logs.update_value, run, loop)


_LOOPS = ("fit_loop", _VALIDATION_LOOP, "validate_loop", "test_loop")

# What is read, set, or replaced for the length of one call.
USED_OF_TRAINER = (
    # `loaders` takes over these steps of `setup_data`, so that an error on one rank reaches all.
    *(
        f"{loop}.{name}"
        for loop in _LOOPS
        for name in ("_combined_loader", "_data_fetcher", "_data_source.dataloader()")
    ),
    "_accelerator_connector.use_distributed_sampler",
    "_data_connector._prepare_dataloader(dataloader, shuffle, mode)",
    # `logs` hands over values that are the same on every rank already.
    "_logger_connector._callback_metrics",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.log_metrics(metrics, step)",
    "_results",
    # `epochs` and `call_order` ask where the loop is.
    "_val_check_time_interval",
    "fit_loop._should_accumulate()",
    "fit_loop._skip_backward",
    "fit_loop.max_batches",
    f"{_EPOCH_LOOP}.batch_progress.is_last_batch",
    "lightning_module._current_fx_name",
    # A loss over the whole window runs its first pass on batches that are transferred and compiled as the steps' are.
    "lightning_module._compiler_ctx",
    "lightning_module._on_before_batch_transfer(batch, dataloader_idx)",
    # `resume` puts the loops at a checkpoint's position.
    "_checkpoint_connector._loaded_checkpoint",
    "_logger_connector._first_loop_iter",
    "_run(model, ckpt_path, weights_only)",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._load_combined_loader_states()",
    "fit_loop.on_iteration_done()",
    f"{_EPOCH_LOOP}._batches_that_stepped",
    # `stops` hands a signal over once all ranks know of it.
    "_accelerator_connector.cluster_environment",
    "_signal_connector.received_sigterm",
    f"{_EPOCH_LOOP}._should_check_val_epoch()",
    # `tuner` keeps a finder's checkpoint from replacing the one that the run resumes.
    "_checkpoint_connector._ckpt_path",
    # `verify` starts its ranks itself.
    "strategy._launcher",
    # The strategies evaluate without `inference_mode`, in which an engine would gather weights that cannot be trained.
    "predict_loop.inference_mode",
)
USED_OF_PACKAGE = (
    # `callbacks` gives all ranks the same masks after it. It also reads two of that object's options.
    "callbacks.ModelPruning._run_pruning(current_epoch)",
    # `requeued` asks whether Lightning chose the path itself. Named by its class, since reading it lists a folder.
    "trainer.connectors.checkpoint_connector._CheckpointConnector._hpc_resume_path",
    # `stops` calls the second in ranks that the first has started.
    "strategies.launchers._MultiProcessingLauncher",
    "trainer.call._interrupt(trainer, exception)",
    # The base class of what a loop stores in a checkpoint.
    "loops.progress._BaseProgress",
    # What the wrappers above pass on. A user's own strategy may name them otherwise.
    "strategies.Strategy.backward(closure_loss, optimizer, args, kwargs)",
    "strategies.Strategy.optimizer_step(optimizer, closure, model, kwargs)",
    "strategies.Strategy.process_dataloader(dataloader)",
    "strategies.Strategy.setup(trainer)",
    # Sharding a loader, and saving and restoring its state.
    "trainer.connectors.data_connector._worker_check(trainer, dataloader, name)",
    "utilities.CombinedLoader._load_state_dicts(states)",
    "utilities.CombinedLoader._state_dicts()",
    "utilities.data._update_dataloader(dataloader, sampler, mode)",
)
USED_OF_TORCH = (
    # `saving` tells by these whether ranks that have raised are still in step.
    "distributed.ProcessGroup._get_sequence_number_for_group",
    "distributed.distributed_c10d._get_default_store()",
    "distributed.distributed_c10d._world.pg_map",
)
# What our strategies override or call of the stock class that each derives from.
USED_OF_STRATEGIES = {
    # To build the wrapper again when parameters are frozen or unfrozen.
    "DDPStrategy": ("configure_ddp()",),
    # To let Lightning own the accumulation, and to settle the user's config with the Trainer.
    "DeepSpeedStrategy": (
        "_format_batch_size_and_grad_accum_config()",
        "_format_config()",
        "_init_config_if_needed()",
        "_load_config(config)",
        "handles_gradient_accumulation",
        "init_deepspeed()",
    ),
    # To check the mesh's sizes before any rank is launched, and to build our own mesh.
    "ModelParallelStrategy": ("_configure_launcher()", "_setup_distributed()"),
}
