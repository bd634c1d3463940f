"""The L1 distance of the hypergrid sampler to its target while configs/hypergrid.yaml trains, over several seeds.

Other arguments go to ``lit-loss fit``, such as ``--model.weighting=TB``. It fails unless every seed ends at a quarter
of its start or less.
"""

import argparse
import contextlib
import logging
import sys
import time
from pathlib import Path

import lightning as L
import torch

from lit_loss.cli.trainer_commands import TrainerCLI

CONFIG = Path(__file__).parents[1] / "configs" / "hypergrid.yaml"
QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
MOST = 0.25


class Curve(L.Callback):
    """Notes the distance before the first update and after each epoch."""

    def __init__(self):
        self.by_update = {}

    def on_train_start(self, trainer, module):
        self.by_update[trainer.global_step] = module.l1_distance()

    on_train_epoch_end = on_train_start


def curve_of(seed, arguments):
    curve = Curve()
    flags = [f"--config={CONFIG}", f"--seed_everything={seed}", f"--model.seed={seed}", "--trainer.limit_val_batches=0"]
    flags += [f"--trainer.{name}=false" for name in QUIET]
    with contextlib.redirect_stdout(None):  # its summary would break up the table
        TrainerCLI(args=["fit", *flags, *arguments], trainer_defaults={"callbacks": [curve]}, save_config_callback=None)
    return curve.by_update


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options, arguments = parser.parse_known_args()
    del sys.argv[1:]  # or LightningCLI warns that it ignores them
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    rows, ratios = [], []
    for seed in range(options.seeds):
        started = time.process_time()
        curve = curve_of(seed, arguments)
        distances = list(curve.values())
        ratios.append(distances[-1] / distances[0])
        rows.append(
            [seed, *(f"{value:.3f}" for value in [*distances, ratios[-1]]), round(time.process_time() - started)]
        )
    header = [
        "Seed",
        *(f"Update {update}" if update == 0 else update for update in curve),
        "End / start",
        "CPU seconds",
    ]
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    if max(ratios) > MOST:
        sys.exit(f"A seed ended at {max(ratios):.2f} of its start, which is more than {MOST}.")


if __name__ == "__main__":
    main()
