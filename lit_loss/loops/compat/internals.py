"""What lit_loss expects of Lightning's private API. A run checks it first, and stops rather than train wrongly.

An entry is a path of attributes. For a method, it ends with the names of the parameters.
"""

import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from lit_loss.patches import label, require, unexpected

_EVALUATION_LOOPS = ("fit_loop.epoch_loop.val_loop", "validate_loop", "test_loop")
_OF_A_LOOP = ("_combined_loader", "_data_fetcher", "_data_source.dataloader()", "setup_data()", "reset()")
_UPDATE_METRICS = "_results.update_metrics(key, value, batch_size)"

OF_PACKAGE = (
    "loops.progress._BaseProgress",
    "strategies.Strategy.backward(closure_loss, optimizer, args, kwargs)",
    "strategies.Strategy.optimizer_step(optimizer, closure, model, kwargs)",
    "strategies.Strategy.process_dataloader(dataloader)",
    "strategies.Strategy.setup(trainer)",
    "trainer.connectors.data_connector._worker_check(trainer, dataloader, name)",
    "utilities.CombinedLoader._load_state_dicts(states)",
    "utilities.CombinedLoader._state_dicts()",
    "utilities.data._update_dataloader(dataloader, sampler, mode)",
)
OF_TRAINER = (
    *(f"{loop}.{name}" for loop in ("fit_loop", *_EVALUATION_LOOPS) for name in _OF_A_LOOP),
    *(f"{loop}.{_UPDATE_METRICS}" for loop in ("fit_loop.epoch_loop", *_EVALUATION_LOOPS)),
    "_accelerator_connector.use_distributed_sampler",
    "_checkpoint_connector._loaded_checkpoint",
    "_data_connector._prepare_dataloader(dataloader, shuffle, mode)",
    "_logger_connector._callback_metrics",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.log_metrics(metrics, step)",
    "_logger_connector.on_batch_end()",
    "_signal_connector._sigterm_notifier_fn(signum, _)",
    "_signal_connector.received_sigterm",
    "_results",
    "_teardown()",
    "_val_check_time_interval",
    "fit_loop._combined_loader_states_to_load",
    "fit_loop._load_combined_loader_states()",
    "fit_loop._should_accumulate()",
    "fit_loop._skip_backward",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._broadcast_sigterm_tensor()",
    "fit_loop.epoch_loop._num_ready_batches_reached()",
    "fit_loop.epoch_loop._should_check_val_fx(data_fetcher)",
    "fit_loop.epoch_loop.automatic_optimization._optimizer_step(batch_idx, train_step_and_backward_closure)",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    "fit_loop.epoch_loop.reset()",
    "fit_loop.epoch_loop.update_lr_schedulers(interval, update_plateau_schedulers)",
    "fit_loop.max_batches",
    "fit_loop.on_advance_end()",
    "fit_loop.on_iteration_done()",
    "fit_loop.on_save_checkpoint()",
    "lightning_module._current_fx_name",
    "predict_loop.inference_mode",
)


def expect(root: Any, entries: Iterable[str]) -> None:
    """Raise unless ``root`` has all these entries."""
    for entry in entries:
        path, is_method, parameters = entry.partition("(")
        value = root
        for name in path.split("."):
            owner, value = value, require(value, name)
        if is_method:
            _check_parameters(owner, name, parameters.removesuffix(")"))


def _check_parameters(owner: Any, name: str, expected: str) -> None:
    # The class's method, since a tool may have wrapped the instance's as we do. A proxy's class has none.
    holder = owner if isinstance(owner, type | ModuleType) or not hasattr(type(owner), name) else type(owner)
    parameters = list(inspect.signature(require(holder, name)).parameters.values())
    if isinstance(holder, type) and parameters and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:
        parameters = parameters[1:]
    passes_all_on = [p.kind for p in parameters] == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    if (found := ", ".join(p.name for p in parameters)) != expected and not passes_all_on:
        raise unexpected(f"`{label(owner, name)}` takes ({found}) instead of ({expected})")
