"""A whole verification: run the layout, run the references, and report."""

import textwrap
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lit_loss.verification.checks import Judge
from lit_loss.verification.controls import undisturbed
from lit_loss.verification.layout import FULL, SHORT, LayoutResult, run_layout
from lit_loss.verification.processes import group_of_one
from lit_loss.verification.references import References
from lit_loss.verification.report import Check, Report
from lit_loss.verification.subject import Builder, devices_of

TIMEOUT_SECONDS = 900.0

Launcher = Callable[[Callable[[], Any], int, bool, float], list[Any]]  # a function, the ranks, on a CPU?, a timeout


@dataclass(frozen=True)
class Comparison:
    build: Builder
    seed: int = 0
    tolerance: float | None = None
    metrics: Sequence[str] | None = None
    timeout: float = TIMEOUT_SECONDS
    objective: Callable[[Any, Any], Tensor] | None = None  # a second opinion on the update of one batch

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise ValueError(f"tolerance must lie between 0 and 1, but is {self.tolerance!r}.")
        if not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, but is {self.timeout!r}.")
        if isinstance(self.metrics, str):
            raise ValueError(f"metrics must be a list of names, such as [{self.metrics!r}].")

    def run(self, launch: Launcher) -> Report:
        with undisturbed():
            subject = self.build()
            devices, arguments = devices_of(subject.trainer_arguments), subject.trainer_arguments
            strategy, plain = arguments.get("strategy", "auto"), subject.part("strategies").SingleDeviceStrategy
            del subject
        on_cpu = devices[0].type == "cpu"
        needs_group = len(devices) > 1 or not (strategy == "auto" or isinstance(strategy, plain))

        def call(function: Callable[[], Any], ranks: int, *, needs_group: bool) -> list[Any]:
            # A group that this process is in would take part in the module's own collectives.
            if needs_group or dist.is_initialized():
                return launch(function, ranks, on_cpu, self.timeout)
            return [function()]

        by_rank = call(partial(run_layout, self.build, self.seed), len(devices), needs_group=needs_group)
        results = {name: LayoutResult([trials[name] for trials in by_rank]) for name in by_rank[0]}

        def judge() -> list[Check]:
            with group_of_one(on_cpu=on_cpu) if needs_group and not results[FULL].first.needs_mesh else nullcontext():
                return self._checks(results)

        (checks,) = call(judge, 1, needs_group=results[FULL].first.needs_mesh)
        full = results[FULL]
        layout = (
            f"{full.first.strategy} on {len(devices)} {devices[0].type} device{'s' * (len(devices) > 1)}, "
            f"W = {full.ranks}, K = {full.first.accumulation}, {str(full.first.dtype).removeprefix('torch.')}"
        )
        return Report(layout, tuple(checks), tuple(_notes(results, checks, arguments.get("num_nodes", 1))))

    def _checks(self, results: dict[str, LayoutResult]) -> list[Check]:
        updates, values = [], []
        full_scale = None
        for name, result in results.items():
            references = References(self.build, result)
            judge = Judge(
                result, references, self.tolerance, accumulates_manually=results[SHORT].first.accumulates_manually
            )
            updates.append(judge.update(name, full_scale=full_scale))
            if name == FULL:
                full_scale = judge.scale
            if name == FULL and self.objective is not None:
                updates.append(judge.objective(references.intended_update(self.objective), rows=updates[0].rows))
            if name == SHORT:
                logged = list(references.one_batch.validation | result.first.validation)
                if missing := [metric for metric in self.metrics or () if metric not in logged]:
                    raise ValueError(f"Validation does not log {missing}. It logs {logged}.")
                values = [judge.validation(metric) for metric in (logged if self.metrics is None else self.metrics)]
        return updates + values


def _notes(results: dict[str, LayoutResult], checks: list[Check], nodes: int) -> list[str]:
    full, short = results[FULL].first, results[SHORT].first
    unmoved = [name for name, change in full.update.items() if not change.any()]
    zeros = [name for name, value in short.validation.items() if value == 0]
    updates = [check for check in checks if check.name in (FULL, SHORT)]
    notes = {
        "No known fault explains the update. Check that padding is neither scored nor seen by the network, and that "
        "every part of the loss is a term with its own count.": (
            any(check.verdict == "failed" and not check.diagnoses for check in updates)
        ),
        "With one rank and no accumulation, the Trainer does not split a window.": (
            full.accumulation * len(results[FULL].validations) == 1
        ),
        "With this data an epoch ends on a full window, so the short one was cut for the check.": (
            full.ends_on_full_window
        ),
        f"These did not move, so they are not checked: {textwrap.shorten(', '.join(unmoved), 200)}.": unmoved,
        f"These are 0, so they are hardly checked: {', '.join(zeros)}.": zeros,
        "No validation value was logged, so only updates were compared.": not short.validation,
        "Validation has drop_last=True, so which rows it scores depends on the split.": short.drops_validation_rows,
        "Half precision hides errors of a few percent. Check in float32 too.": full.dtype.itemsize < 4,
        f"It ran on this machine alone, not on {nodes} nodes.": nodes > 1,
    }
    return [note for note, applies in notes.items() if applies]
