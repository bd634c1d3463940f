"""The recipe of docs/fine-tuning.md beside TRL's SFTTrainer: the losses of each update, and scored tokens a second.

TRL is no dependency of lit_loss, so install it first. Both trainers get the same tokens and labels in the same updates,
start from the same adapters, and use the same AdamW, clipping and learning rates.

Losses are compared in float32, and speed in each precision. Every setting of TRL first makes one update, and the
fastest go on. Then, in each round, they and lit_loss make one update on the same rows, in the opposite order to the
round before. A result is the median of the ratios.
"""

import argparse
import copy
import logging
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import datasets
import lightning as L
import peft
import torch
import transformers
import yaml
from torch.utils.data import DataLoader

from benchmarks.step_time import median_and_interval
from lit_loss.data import TextDataModule, collate_packed
from lit_loss.models import PretrainedCausalLM

RECIPE = Path(__file__).parents[1] / "configs" / "tool_calls.yaml"
OURS = "lit_loss"
PRECISIONS = ("32-true", "bf16-mixed")
# Each differs from TRL's defaults by these arguments, and has no gradient checkpointing unless it says so.
SETTINGS = {
    "one row at a time": {"per_device_train_batch_size": 1},
    "packed": {"per_device_train_batch_size": 1, "packing": True},
    "padded, 2 rows grouped by length": {
        "per_device_train_batch_size": 2,
        "train_sampling_strategy": "group_by_length",
    },
    "padded, 8 rows": {},
    "padding-free": {"padding_free": True, "max_length": None},
    "gradient checkpointing": {"per_device_train_batch_size": 1, "gradient_checkpointing": True},
}


class Recipe:
    """The config's model and its first updates, each a list of microbatches that are lists of rows."""

    def __init__(self, options, updates):
        config = yaml.safe_load(RECIPE.read_text())
        model, data, self.seed = config["model"]["init_args"], config["data"]["init_args"], config["seed_everything"]
        model["model_name"] = data["tokenizer_name"] = options.model or model["model_name"]
        self.trainer_arguments, self.max_length, self.clock = config["trainer"], data["max_length"], options.clock
        L.seed_everything(self.seed)
        self.module = PretrainedCausalLM(**model)
        self.start = copy.deepcopy(peft.get_peft_model_state_dict(self.module.net))
        self.net = peft.get_peft_model(
            transformers.AutoModelForCausalLM.from_pretrained(model["model_name"], dtype=torch.float32),
            peft.LoraConfig(**model["lora"]),
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model["model_name"])
        (text := TextDataModule(**data | {"path": options.path})).setup("fit")
        loader, packs = text.train_dataloader(), data["global_batch_tokens"] // data["max_length"]
        microbatches = [[loader.dataset[index] for index in pack] for pack in loader.batch_sampler]
        self.updates = [microbatches[start : start + packs] for start in range(0, packs * updates, packs)]


def rows_of(update):
    return [{key: row[key].tolist() for key in ("input_ids", "labels")} for pack in update for row in pack]


def scored_tokens(update):
    return sum(label != -100 for row in rows_of(update) for label in row["labels"][1:])


class Watch:
    """What a fit did: the seconds from its first batch to its last update, and each update's loss and rate."""

    def __init__(self, clock):
        self.clock, self.losses, self.rates = clock, [], []

    def now(self):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return self.clock()

    def start(self):
        self.started = self.now()

    def stop(self):
        self.seconds = self.now() - self.started


def fit_ours(recipe, updates, precision="32-true"):
    watch = Watch(recipe.clock)

    class Watching(L.Callback):
        def on_train_start(self, *_):
            watch.start()

        def on_before_optimizer_step(self, trainer, module, optimizer):
            watch.rates.append(optimizer.param_groups[0]["lr"])

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step > len(watch.losses):
                watch.losses.append(float(trainer.callback_metrics["train_loss"]))
                watch.stop()

    peft.set_peft_model_state_dict(recipe.module.net, recipe.start)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    once = {"max_epochs": 1, "accumulate_grad_batches": len(updates[0]), "callbacks": Watching()}
    trainer = L.Trainer(**recipe.trainer_arguments | quiet | once, precision=precision)
    trainer.fit(recipe.module, DataLoader([pack for u in updates for pack in u], None, collate_fn=collate_packed))
    return watch


def fit_trl(recipe, rows, rates, **setting):
    """One update for each rate. Without ``gradient_accumulation_steps``, one update takes all the rows."""
    import trl

    watch = Watch(recipe.clock)

    class Watching(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            watch.start()

        def on_step_end(self, *_, **__):
            watch.stop()

        def on_log(self, *_, logs, **__):
            watch.losses += [logs["loss"]] if "loss" in logs else []

    class Trainer(trl.SFTTrainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, [*rates, 0].__getitem__)
            return self.lr_scheduler

    peft.set_peft_model_state_dict(recipe.net, recipe.start)
    optimizer = {"learning_rate": 1.0, "adam_beta2": 0.95, "weight_decay": recipe.module.weight_decay}
    optimizer["max_grad_norm"] = recipe.trainer_arguments["gradient_clip_val"]
    quiet = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": "none"}
    usual = {"bf16": False, "gradient_checkpointing": False, "use_cpu": not torch.cuda.is_available()}
    usual |= {"max_length": recipe.max_length, "gradient_accumulation_steps": len(rows), "num_train_epochs": 1}
    # A copy with the same weights, since a trainer patches the model that it gets.
    net = copy.deepcopy(recipe.net, {id(weight): weight for weight in recipe.net.parameters()})
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(folder, seed=recipe.seed, **optimizer | quiet | usual | setting)
        dataset = datasets.Dataset.from_list(rows)
        trainer = Trainer(net, arguments, None, dataset, processing_class=recipe.tokenizer, callbacks=[Watching()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return watch


def compare_losses(recipe, updates):
    """TRL counts an update in rows, and ours in tokens. So rows with nothing to score fill its shorter updates."""
    ours, by_update = fit_ours(recipe, updates), [rows_of(update) for update in updates]
    size, blank = max(map(len, by_update)), {"input_ids": [0, 0], "labels": [-100, -100]}
    rows = [row for own in by_update for row in own + [blank] * (size - len(own))]
    setting = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": size}
    setting |= {"train_sampling_strategy": "sequential", "dataset_kwargs": {"skip_prepare_dataset": True}}
    theirs = fit_trl(recipe, rows, ours.rates, **setting)
    differences = [abs(own - other) for own, other in zip(ours.losses, theirs.losses, strict=True)]
    print("| Update | lit_loss | TRL | Difference |")
    for number, values in enumerate(zip(ours.losses, theirs.losses, differences, strict=True), start=1):
        print("| {} | {:.6f} | {:.6f} | {:.1e} |".format(number, *values))
    print(f"Largest difference: {max(differences):.1e}", flush=True)


def compare_speed(recipe, updates, settings, finalists, precision):
    def seconds(name, update):
        if name == OURS:
            watch = fit_ours(recipe, [update], precision)
        else:
            watch = fit_trl(recipe, rows_of(update), [1e-4], **SETTINGS[name], bf16=precision == "bf16-mixed")
        if len(watch.losses) != 1:
            raise RuntimeError(f"{name} made {len(watch.losses)} updates instead of one.")
        return watch.seconds

    for name in (OURS, settings[0]):  # to warm up
        seconds(name, [updates[0][0][-1:]])
    trials = {}
    print(f"| TRL's setting, on one update in {precision} | Scored tokens a second |")
    for name in settings:
        trials[name] = seconds(name, updates[0])
        print(f"| {name} | {scored_tokens(updates[0]) / trials[name]:.1f} |", flush=True)
    names = [OURS, *sorted(trials, key=trials.get)[:finalists]]
    rounds = [{name: seconds(name, update) for name in names[:: (-1) ** n]} for n, update in enumerate(updates)]
    print("| Trainer | Scored tokens a second | lit_loss over it (95% interval) |")
    for name in names:
        speed = sum(map(scored_tokens, updates)) / sum(times[name] for times in rounds)
        ratios = [times[name] / times[OURS] for times in rounds]
        interval = " ({:.2f} to {:.2f})".format(*median_and_interval(ratios)[1:]) if len(ratios) >= 6 else ""
        print(
            f"| {name if name == OURS else f'TRL, {name}'} | {speed:.1f} | {statistics.median(ratios):.2f}{interval} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the recipe's chats, glaive_toolcall_en_demo.json")
    parser.add_argument("--model", help="in place of the recipe's")
    parser.add_argument("--updates", type=int, default=30, help="those whose losses are compared; 0 skips that")
    parser.add_argument("--rounds", type=int, default=6, help="an interval needs 6; 0 skips the speed")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="those of TRL to try")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="for both trainers")
    parser.add_argument("--finalists", type=int, default=2, help="how many of the fastest are timed in the rounds")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="count the process's CPU time, for a busy machine; use one thread",
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    recipe = Recipe(options, max(options.updates, options.rounds))
    if options.updates:
        compare_losses(recipe, recipe.updates[: options.updates])
    for precision in options.precisions if options.rounds else ():
        compare_speed(recipe, recipe.updates[: options.rounds], options.settings, options.finalists, precision)


if __name__ == "__main__":
    main()
