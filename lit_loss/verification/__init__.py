"""Checking a user's own set-up against one process on one batch. Start reading at ``comparison``."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lit_loss.functional.options import check_whole_number
from lit_loss.verification.comparison import TIMEOUT_SECONDS, Comparison
from lit_loss.verification.inputs import independent, sampled_rows
from lit_loss.verification.processes import on_new_ranks
from lit_loss.verification.report import Report
from lit_loss.verification.rows import validation_length
from lit_loss.verification.subject import Subject, accumulation_of, devices_of, subject_of


def verify(
    make_module: Callable[[], nn.Module],
    dataset: Any,
    *,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    batch_size: int,
    accumulate_grad_batches: int,
    devices: int | str | list[int] = 1,
    strategy: Any = "auto",
    val_dataset: Any = None,
    metrics: Sequence[str] | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    timeout: float = TIMEOUT_SECONDS,
    **trainer_arguments: Any,
) -> Report:
    """Train on a full window and a short one with these settings, and compare with the same rows as one batch.

    It compares the update that reaches the weights under a large SGD step with dropout off, and the validation values.
    Several devices get processes of their own, so it can be called from a script, a notebook or a test.

    Args:
        make_module: Builds the LightningModule, with or without a mixin. It is called several times.
        dataset: The training rows, of which it takes two windows' worth.
        collate_fn: Makes a batch of rows, as for a DataLoader.
        batch_size: The number of rows in a microbatch.
        accumulate_grad_batches: The number of microbatches in a window on each rank, as for the Trainer. Under manual
            optimization, it becomes the mixin's ``microbatches_per_window``.
        devices: The devices to train on, as for the Trainer.
        strategy: Any strategy's name or object, as for the Trainer.
        val_dataset: The rows to validate on. By default, those of ``dataset``.
        metrics: The validation values to compare. By default, all that are logged.
        tolerance: The largest relative error that passes. By default it follows the precision.
        seed: Decides the weights and the rows.
        timeout: The seconds that the ranks may take.
        **trainer_arguments: Further arguments of the Trainer, such as ``accelerator``, ``precision`` and ``callbacks``.
    """
    check_whole_number("batch_size", batch_size, 1)
    check_whole_number("accumulate_grad_batches", accumulate_grad_batches, 1)
    if isinstance(dataset, DataLoader):
        raise TypeError("verify batches the rows itself. Give it the loader's `dataset` and `collate_fn`.")
    make_own = independent(make_module)
    arguments = trainer_arguments | {"devices": devices, "strategy": strategy}
    arguments["accumulate_grad_batches"] = accumulate_grad_batches
    accumulation, per_round = accumulation_of(arguments), batch_size * len(devices_of(arguments))

    def rows_for(source: Any, whole: int, per_part: int) -> Any:
        """Whole parts and then the dataset's own remainder, so that the epoch ends as the real one does."""
        if isinstance(source, IterableDataset):
            return source
        return sampled_rows(source, whole * per_part + ((sized_len(source) or 0) % per_part or per_part), seed)

    rows = {
        "train_dataloaders": rows_for(dataset, 1, accumulation * per_round),
        "val_dataloaders": rows_for(
            dataset if val_dataset is None else val_dataset, validation_length(accumulation) - 1, per_round
        ),
    }

    def build() -> Subject:
        loaders = {name: DataLoader(given, batch_size, collate_fn=collate_fn) for name, given in rows.items()}
        return subject_of(make_own(), loaders, arguments, overrides_window=False)

    return Comparison(build, seed, tolerance, metrics, timeout).run(on_new_ranks)
