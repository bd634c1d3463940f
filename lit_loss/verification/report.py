"""The result of a verification, as data and as a table."""

import json
import math
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Literal

from lightning_utilities.core.apply_func import apply_to_collection

Verdict = Literal["ok", "failed", "void"]

_WIDTH = 110


@dataclass(frozen=True)
class ParameterError:
    """One parameter's update against its own reference."""

    name: str
    relative_error: float
    norm_ratio: float


@dataclass(frozen=True)
class Check:
    """The comparison of one update or validation value with that of the same rows as one batch.

    Attributes:
        name: ``"full window"``, ``"short window"``, ``"clipped window"``, or the name of a logged value.
        verdict: The outcome. It is ``"void"`` if one batch is no valid reference for the module, so that nothing is
            proven.
        rows: The number of distinct rows, over all ranks.
        relative_error: ‖layout - one batch‖ / ‖one batch‖.
        norm_ratio: ‖layout‖ / ‖one batch‖.
        tolerance: The largest relative error that passes.
        diagnoses: What the numbers show: an explanation by name, such as ``"mean of means"``.
        worst_parameters: The parameters that add most to the error.
    """

    name: str
    verdict: Verdict
    rows: int
    relative_error: float
    norm_ratio: float
    tolerance: float
    diagnoses: dict[str, str] = field(default_factory=dict)
    worst_parameters: tuple[ParameterError, ...] = ()


@dataclass(frozen=True, repr=False)
class Report:
    """What :func:`lit_loss.verify` found. It prints as a table, and is true if :attr:`ok`.

    Attributes:
        layout: The strategy, the ranks, the accumulation and the precision.
        checks: The checks of the updates, then those of the validation values.
        notes: What was not checked.
    """

    layout: str
    checks: tuple[Check, ...]
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether every check passed. A void check does not count as passed."""
        return all(check.verdict == "ok" for check in self.checks)

    @property
    def relative_error(self) -> float:
        """The largest relative error of any check."""
        return max(check.relative_error for check in self.checks)

    @property
    def diagnoses(self) -> dict[str, str]:
        """The diagnoses of all checks by name, each with the explanation from the first check that has it."""
        found: dict[str, str] = {}
        for check in self.checks:
            found = found | check.diagnoses | found
        return found

    def to_json(self) -> str:
        """Every field and property, as JSON. A number that is not finite becomes null."""
        summary = {"ok": self.ok, "relative_error": self.relative_error, "diagnoses": self.diagnoses}
        values = apply_to_collection(summary | asdict(self), float, lambda x: x if math.isfinite(x) else None)
        return json.dumps(values, indent=2)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        failures = [check for check in self.checks if check.verdict == "failed"]
        worst = max((c for c in failures if c.worst_parameters), key=lambda c: c.relative_error, default=None)
        header = ["", "rows", "relative error", "norm ratio", "tolerance", ""]
        parts = [self.layout, _table(header, [_cells(check) for check in self.checks])]
        if worst is not None:
            cells = [[p.name, f"{p.relative_error:.1e}", f"{p.norm_ratio:.4f}", ""] for p in worst.worst_parameters]
            parts.append(_table([f"worst parameters, {worst.name}", "relative error", "norm ratio", ""], cells))
        remarks = [f"{name}: {text}" for name, text in self.diagnoses.items()] + [f"note: {n}" for n in self.notes]
        parts.append("\n".join(textwrap.fill(remark, _WIDTH, subsequent_indent="  ") for remark in remarks))
        if self.ok:
            parts.append("OK: this layout gives the results of one batch.")
        elif failures:
            parts.append(f"FAILED: {', '.join(check.name for check in failures)}.")
        else:
            parts.append("VOID: one batch is no valid reference for this module, so nothing is proven.")
        return "\n\n".join(filter(None, parts))


def _cells(check: Check) -> list[str]:
    numbers = f"{check.relative_error:.1e}", f"{check.norm_ratio:.4f}", f"{check.tolerance:.0e}"
    outcome = f"{check.verdict}: {', '.join(check.diagnoses)}" if check.diagnoses else check.verdict
    return [check.name, str(check.rows), *numbers, outcome]


def _table(header: list[str], rows: list[list[str]]) -> str:
    """The first column is on the left and numbers on the right. The last is free text."""
    first, *widths, _ = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    lines = [[name.ljust(first), *map(str.rjust, numbers, widths), text] for name, *numbers, text in (header, *rows)]
    return "\n".join("  ".join(line).rstrip() for line in lines)
