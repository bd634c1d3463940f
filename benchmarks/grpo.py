"""Forward passes and accuracy of the planner that configs/grpo.yaml trains, beside tuned threshold decoding."""

import argparse
import contextlib
import csv
import itertools
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from lit_loss.cli import main as lit_loss
from lit_loss.data.sums import DIGITS, Sums, is_right
from lit_loss.models import DiffusionGRPOLM, DiffusionLM

CONFIGS = Path(__file__).parents[1] / "configs"
THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.9)
BLOCK_SIZES = (None, 3, 4, 5, 6)
SAMPLES = 4
SLACK = 0.01  # the baseline may be this much less accurate


class Result(NamedTuple):
    accuracy: float
    passes: float
    distinct: float  # right answers among a prompt's samples


def measure(model, prompts, samples=1, **options):
    rows, unfinished = prompts.repeat_interleave(samples, 0), []
    ids = model.generate(
        rows,
        max_new_tokens=2 * DIGITS + 1,
        on_step=lambda ids: unfinished.append((ids == model.mask_token_id).any(1).sum().item()),
        **options,
    )
    right = [tuple(row) for row in ids.tolist() if is_right(row)]
    return Result(len(right) / len(rows), 1 + sum(unfinished) / len(rows), len(set(right)) / len(prompts))


def tuned(model, prompts, accuracy, temperature, block_sizes):
    """The options with the fewest passes that reach this accuracy, or else the best that any reach."""
    grid = [
        {"sampler": "threshold", "threshold": threshold, "block_size": size, "temperature": temperature}
        for size, threshold in itertools.product(block_sizes, THRESHOLDS)
    ]
    results = [(measure(model, prompts, **options), options) for options in grid]
    needed = min(accuracy, max(result.accuracy for result, _ in results)) - SLACK
    return min((pair for pair in results if pair[0].accuracy >= needed), key=lambda pair: pair[0].passes)[1]


def train(seed, folder, arguments):
    """Run both configs in the folder. Returns the two models, and the validations of the second."""
    shared = [f"--seed_everything={seed}", f"--model.seed={seed}", "--trainer.enable_progress_bar=false", *arguments]
    logs = Path(folder, "lightning_logs")
    logger = ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=.", "--trainer.logger.version=grpo"]
    with contextlib.chdir(folder), contextlib.redirect_stdout(sys.stderr):
        lit_loss(["fit", "--config", str(CONFIGS / "grpo_denoiser.yaml"), *shared])
        lit_loss(["fit", "--config", str(CONFIGS / "grpo.yaml"), *shared, *logger])
    with (logs / "grpo/metrics.csv").open() as file:
        curve = [row for row in csv.DictReader(file) if row["val_passes"]]
    denoiser = DiffusionLM.load_from_checkpoint(logs / "grpo_denoiser.ckpt")
    return denoiser, DiffusionGRPOLM.load_from_checkpoint(next(logs.glob("grpo/checkpoints/*"))), curve


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to both runs of `lit-loss fit`.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--prompts", type=int, default=500, help="for tuning, and as many others for the results")
    options, arguments = parser.parse_known_args()
    del sys.argv[1:]  # or Lightning warns that it is given two sets of arguments
    data = Sums(batch_size=options.prompts)
    loaders = data.val_dataloader(), data.test_dataloader()
    for_tuning, for_results = (next(iter(loader))["input_ids"][:, : DIGITS + 2] for loader in loaders)

    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            denoiser, policy, curve = train(seed, folder, arguments)
        print(f"Seed {seed}. Update: accuracy / passes")
        for row in curve:
            print(f"  {int(row['step']) + 1}: {float(row['val_reward_right']):.3f} / {float(row['val_passes']):.2f}")
        decodings = {
            "planner after GRPO": (policy, {}),
            "denoiser, one token a pass": (denoiser, {"sampler": "confidence"}),
        }
        accuracy = measure(policy, for_tuning).accuracy
        for name, model, temperature, block_sizes in (
            ("denoiser", denoiser, 1, [None]),
            ("denoiser, in blocks", denoiser, 1, BLOCK_SIZES),
            ("denoiser, in blocks, greedy", denoiser, 0, BLOCK_SIZES),
            ("after GRPO", policy, 1, [None]),
        ):
            found = tuned(model, for_tuning, accuracy, temperature, block_sizes)
            decodings[f"{name}, tuned threshold {found['threshold']}, block_size {found['block_size']}"] = model, found
        print(f"| Decoding | Accuracy | Passes | Distinct right answers in {SAMPLES} |")
        for name, (model, found) in decodings.items():
            result = measure(model, for_results, SAMPLES, **found)
            print(f"| {name} | {result.accuracy:.3f} | {result.passes:.2f} | {result.distinct:.2f} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
