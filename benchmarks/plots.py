"""Draws the training curves of docs/benchmarks.md from the figures in benchmarks/curves. It measures nothing.

Those figures are what ``benchmarks.grpo`` and ``benchmarks.hypergrid`` printed. This needs the ``notebooks`` extra.
"""

import argparse
import csv
from pathlib import Path

from matplotlib.figure import Figure

CURVES = Path(__file__).parent / "curves"
DOCS = Path(__file__).parents[1] / "docs"


def draw_seeds(axes, name, column, label):
    """One line for each seed, over the updates."""
    with (CURVES / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    for seed in sorted({int(row["seed"]) for row in rows}):
        points = [(int(row["update"]), float(row[column])) for row in rows if int(row["seed"]) == seed]
        updates, values = zip(*points, strict=True)
        axes.plot(updates, values, marker="os^"[seed % 3], markersize=4, label=f"Seed {seed}")
    axes.set(xlabel="Update", ylabel=label, xticks=updates)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def grpo():
    figure = Figure(figsize=(8, 3), layout="constrained")
    accuracy, passes = figure.subplots(1, 2)
    draw_seeds(accuracy, "grpo", "accuracy", "Accuracy")
    draw_seeds(passes, "grpo", "passes", "Forward passes a sample")
    passes.set_ylim(bottom=0)
    accuracy.legend()
    return figure


def hypergrid():
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    draw_seeds(axes, "hypergrid", "l1_distance", "L1 distance (log scale)")
    axes.set_yscale("log")
    ticks = (0.03, 0.1, 0.3, 1)
    axes.set_yticks(ticks, map(str, ticks))
    axes.legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=DOCS, help="where the pictures go")
    folder = parser.parse_args().folder
    for name, draw in {"grpo": grpo, "hypergrid": hypergrid}.items():
        draw().savefig(folder / f"{name}.png", dpi=110, facecolor="white")
        print(f"Wrote {folder / name}.png")


if __name__ == "__main__":
    main()
