"""Converting a causal model to diffusion: that nothing is lost at the start, and that training lowers the bound.

With blocks of 1 and shifted logits, the converted model must have the log-likelihood that transformers gives the
causal one, here on the first validation documents. Then a config's run is made, and its validation bound is measured
before and after, on the same documents under the same masks.
"""

import argparse
import logging
import math
import time
import warnings
from pathlib import Path

import lightning as L
import torch
import transformers
import yaml

from lit_loss.data import TextDataModule, collate_padded
from lit_loss.models import PretrainedDiffusionLM

CONFIG = Path(__file__).parents[1] / "configs" / "convert.yaml"
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@torch.no_grad()
def likelihoods(model_name, rows):
    """Each row's, from the causal model on that row alone, and from the converted one on a padded batch."""
    net, own = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32), []
    for ids in rows:
        log_probs = net(ids[None]).logits[0, :-1].double().log_softmax(-1)
        own.append(log_probs.gather(1, ids[1:, None]).sum())
    module = PretrainedDiffusionLM(model_name, block_size=1, shift_logits=True)
    converted = module.log_likelihood(**collate_padded([ids.tolist() for ids in rows]), draws=1).value
    return torch.stack(own), converted.double()


def print_likelihoods(model_name, data, count):
    data.setup("validate")
    dataset = data.val_dataloader().dataset
    rows = [dataset[index]["input_ids"].long() for index in range(min(count, len(dataset)))]
    own, converted = likelihoods(model_name, rows)
    errors, tokens = (converted - own).abs(), sum(len(ids) - 1 for ids in rows)
    print("| Rows | Tokens | Causal | Blocks of 1 | Largest difference of a row, in nats | The same, relative |")
    print("| --- | --- | --- | --- | --- | --- |")
    sums = f"{own.sum():.4f} | {converted.sum():.4f}"
    print(f"| {len(rows)} | {tokens} | {sums} | {errors.max():.1e} | {(errors / own.abs()).max():.1e} |\n")


def print_bounds(config):
    L.seed_everything(config["seed_everything"])
    module, data = PretrainedDiffusionLM(**config["model"]["init_args"]), TextDataModule(**config["data"]["init_args"])

    def print_bound(updates, seconds):
        (found,) = L.Trainer(devices=1, **QUIET).validate(module, data, verbose=False)
        perplexity, error = found["val_perplexity"], found["val_perplexity_stderr"]
        nats = f"{math.log(perplexity):.3f} ± {error / perplexity:.3f}"
        print(f"| {updates} | {seconds:.0f} | {nats} | {perplexity:.1f} |", flush=True)

    print(
        "| Updates | Seconds of training | Validation bound, in nats a token | Perplexity |\n| --- | --- | --- | --- |"
    )
    print_bound(0, 0)
    trainer, start = L.Trainer(**config["trainer"], limit_val_batches=0, **QUIET), time.perf_counter()
    trainer.fit(module, data)
    print_bound(trainer.global_step, time.perf_counter() - start)


def run(config_path=CONFIG, model_name=None, path=None, steps=None, rows=8):
    config = yaml.safe_load(config_path.read_bytes())
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    if model_name:
        model["model_name"] = data["tokenizer_name"] = model_name
    if path:
        data["path"] = path
    if steps:
        config["trainer"]["max_steps"] = steps
    print_likelihoods(model["model_name"], TextDataModule(**data), rows)
    print_bounds(config)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--model", help="default: the config's")
    parser.add_argument("--path", help="the text; default: the config's")
    parser.add_argument("--steps", type=int, help="default: the config's")
    parser.add_argument("--rows", type=int, default=8, help="whose likelihoods are compared")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    run(options.config, options.model, options.path, options.steps, options.rows)


if __name__ == "__main__":
    main()
