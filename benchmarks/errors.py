"""Errors of the update and of the validation perplexity: lit_loss, stock Lightning and Hugging Face's Trainer.

Each trains one model on the same ragged rows, for a full window and a short one, and is compared with plain PyTorch in
float64 on one batch. Run it from the root of the checkout, with the test dependencies: python -m benchmarks.errors
"""

import argparse
import logging
import platform
import warnings
from dataclasses import dataclass
from importlib.metadata import version
from itertools import zip_longest

import torch

from benchmarks.errors_hugging_face import run_trainer
from benchmarks.errors_lightning import run_ours, run_stock
from benchmarks.errors_reference import EXACT, Fault, Figure, perplexity_figure, rows_of, update_figure
from benchmarks.errors_task import FULL, LAYOUTS, LEARNING_RATE, VALIDATION, CannotRun, network, ragged_rows
from tests.harness.pool import close_pools, on_ranks
from tests.harness.runs import flat_weights

TRAINERS = {"lit_loss": run_ours, "Stock Lightning": run_stock, "Hugging Face's Trainer": run_trainer}
PACKAGES = "lit-loss", "torch", "lightning", "transformers", "accelerate", "deepspeed"
MARKS = dict(zip(Fault, "abcde", strict=True))


@dataclass(frozen=True)
class Result:
    full: Figure
    short: Figure
    perplexity: Figure
    repeats: tuple[int, int]  # rows, in the short window and in validation

    @property
    def figures(self):
        return self.full, self.short, self.perplexity


def records_of(run, layout, *arguments):
    """Each rank's record of one run."""

    def on_rank(_):
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            try:
                return run(layout, *arguments)
            except CannotRun as refusal:  # returned, so that the ranks live on
                return refusal

    records = on_ranks(layout.ranks, on_rank) if layout.ranks > 1 else [on_rank(0)]
    if isinstance(records[0], CannotRun):
        raise records[0]
    return records


def steps_of(shards):
    """``[rank][step][row]`` as ``[step][rank][row]``."""
    return list(zip_longest(*shards, fillvalue=[]))


def windows_of(records):
    return [steps_of(shards) for shards in zip(*(record.windows[:-1] for record in records), strict=True)]


def measure(run, layout, training, validation):
    start = flat_weights(network())
    # Every sampler shuffles in its own way. So a run at rate 0 finds its order, and the rows are then placed where it
    # will meet them in ours. That run also validates, at weights that are the same for all.
    still = records_of(run, layout, training, validation, 0.0)
    placed = dict(zip(dict.fromkeys(rows_of(*windows_of(still))), training, strict=True))
    records = records_of(run, layout, [placed[row] for row in training], validation, LEARNING_RATE)

    weights, (full, short) = records[0].weights, windows_of(records)
    validated = steps_of(record.validation for record in still)
    assert records[0].engine == (layout.stage, layout.is_fsdp), "Another engine has run."
    assert all(torch.equal(start, values) for values in (weights[0], still[0].weights[-1])), "The weights differ."
    assert all(all(map(torch.equal, weights, record.weights)) for record in records), "The ranks have drifted apart."
    assert rows_of(full) == training[:FULL], "The full window has other rows."
    assert list(dict.fromkeys(rows_of(full, short))) == training, "The short window has other rows."
    assert set(rows_of(validated)) == set(validation), "Validation has other rows."
    return Result(
        update_figure(*weights[:2], training[:FULL], full, accumulation=layout.accumulation),
        update_figure(*weights[1:], training[FULL:], short, accumulation=layout.accumulation, earlier=training[:FULL]),
        perplexity_figure(start, still[0].perplexity, validation, validated),
        (len(rows_of(full, short)) - len(training), len(rows_of(validated)) - len(validation)),
    )


def cell(figure):
    if figure.faults == ():
        return f"{figure.error:.1e}".replace("e-0", "e-")
    return f"**{figure.error:#.2g}** ({', '.join(map(MARKS.get, figure.faults)) if figure.faults else 'unexplained'})"


def print_table(layouts, training, validation):
    print("| Trainer | Layout | Full window | Short window | Perplexity | Repeated rows |\n" + "|---" * 6 + "|")
    explained, refusals = [], {}
    for name, run in TRAINERS.items():
        for layout in layouts:
            try:
                result = measure(run, layout, training, validation)
            except CannotRun as refusal:
                refusals.setdefault((name, str(refusal)), []).append(layout.name)
                continue
            explained += [figure for figure in result.figures if figure.faults]
            cells = name, layout.name, *map(cell, result.figures), "{} and {}".format(*result.repeats)
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nRelative errors, bold above {EXACT:.0e}. Repeated rows are those of the short window and of validation.")
    if explained:
        residual = max(figure.residual for figure in explained)
        print(f"Under the marked faults, the reference gives each marked update or perplexity to {residual:.1e}:\n")
    for fault in Fault:
        if any(fault in figure.faults for figure in explained):
            print(f"- ({MARKS[fault]}) {fault.value}")
    for (name, reason), names in refusals.items():
        print(f"\n{name} does not run under {'; '.join(names)}: {reason}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the rows")
    parser.add_argument("--max-ranks", type=int, choices=(1, 2, 3), default=3, help="leaves out the larger layouts")
    parser.add_argument("--validation-rows", type=int, default=VALIDATION)
    options = parser.parse_args()
    if options.validation_rows < 1:
        parser.error("A perplexity needs at least one validation row.")
    torch.set_num_threads(1)  # as on the ranks, so that rounding does not depend on the number of cores
    layouts = [layout for layout in LAYOUTS if layout.ranks <= options.max_ranks]
    print_table(layouts, *ragged_rows(options.seed, options.validation_rows))
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    print(f"\nSeed {options.seed}, {options.validation_rows} validation rows, float32, on the CPU.")
    print(f"Python {platform.python_version()}, {versions}.")


if __name__ == "__main__":
    try:
        main()
    finally:
        close_pools()
