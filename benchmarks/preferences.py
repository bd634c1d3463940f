"""The loss and gradient of DPO, IPO and SimPO beside TRL's, on one batch in float32.

TRL is no dependency of lit_loss, so install it first. It gets the pairs as one padded batch. lit_loss gets the same
tokens as two packed microbatches. Each records the gradient in one step of SGD.

At the start a model equals its reference, and every margin is 0. So lit_loss first makes one update, and TRL starts
from the result, with the pretrained model as its `ref_model`. lit_loss goes on against its own starting weights.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import datasets
import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

from lit_loss.data import TextDataModule, collate_packed
from lit_loss.models import PretrainedPreferenceLM

PAIRS = Path(__file__).parents[1] / "configs" / "dpo_example.jsonl"
SIDES = ("chosen", "rejected")
DEFAULTS = {"preference_loss": "dpo", "beta": 0.1, "target_margin": 0.0, "token_loss_weight": 0.0, "learning_rate": 0.0}
# Our options, and TRL's for the same loss.
LOSSES = {
    "DPO": ({"beta": 0.1}, {"beta": 0.1}),
    "DPO and tokens": ({"token_loss_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    "IPO": ({"preference_loss": "ipo", "beta": 0.1}, {"loss_type": ["ipo"], "beta": 0.1}),
    "SimPO": (
        {"preference_loss": "simpo", "beta": 2.0, "target_margin": 0.5},
        {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.5, "cpo_alpha": 0.0},
    ),
}


def gradient_of(net):
    return [parameter.grad.clone() for parameter in net.parameters()]


def relative_error(found, expected):
    pairs = zip(found, expected, strict=True)
    squares = sum(torch.stack([(one - other).double().norm(), other.double().norm()]) ** 2 for one, other in pairs)
    return (squares[0] / squares[1]).sqrt().item()


def pairs_of(model):
    data = TextDataModule(PAIRS, tokenizer_name=model, val_fraction=0, test_fraction=0, max_length=256)
    data.setup("fit")
    return [data.train_dataloader().dataset[index] for index in range(4)]


class Recording(PretrainedPreferenceLM):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)

    def on_before_optimizer_step(self, optimizer):
        self.gradient = gradient_of(self.net)


def fit_ours(module, microbatches, **options):
    """The loss and the gradient of one update."""
    for name, value in (DEFAULTS | options).items():
        setattr(module, name, value)
    batches = [{side: collate_packed([pair[side] for pair in pairs]) for side in SIDES} for pairs in microbatches]
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = L.Trainer(devices=1, max_epochs=1, accumulate_grad_batches=len(batches), gradient_clip_val=1, **quiet)
    trainer.fit(module, DataLoader(batches, None))
    return float(trainer.callback_metrics["train_loss"]), module.gradient


def fit_trl(model, pairs, weights, options):
    import trl
    from trl.experimental import cpo

    load = partial(transformers.AutoModelForCausalLM.from_pretrained, model, dtype=torch.float32)
    (net := load()).load_state_dict(weights)
    found, tokenizer = {}, transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token

    class Recording(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found["gradient"] = gradient_of(net)

    usual = {"per_device_train_batch_size": len(pairs), "max_steps": 1, "max_grad_norm": 0, "optim": "sgd"}
    usual |= {"bf16": False, "gradient_checkpointing": False, "use_cpu": not torch.cuda.is_available()}
    usual |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none", "remove_unused_columns": False}
    with tempfile.TemporaryDirectory() as folder:
        texts = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}] * len(pairs))
        given = {"train_dataset": texts, "processing_class": tokenizer, "callbacks": [Recording()]}
        if options.get("loss_type") == "simpo":
            trainer, rows = cpo.CPOTrainer(net, cpo.CPOConfig(folder, **usual | options), **given), map(for_cpo, pairs)
        else:
            trainer = trl.DPOTrainer(net, load(), trl.DPOConfig(folder, **usual | options), **given)
            rows = map(for_dpo, pairs)
        trainer.train_dataset = datasets.Dataset.from_list(list(rows))  # our tokens, in place of TRL's own
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer.train().training_loss, found["gradient"]


def dpo_in_float64(model, pairs, weights):
    """The gradient from one answer at a time. It shows how much of the two trainers' difference is rounding."""
    net = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64)

    def lead(pair):
        logits = [net(pair[side]["input_ids"][None].long()).logits[0, :-1] for side in SIDES]
        labels = [pair[side]["labels"][1:].long() for side in SIDES]
        chosen, rejected = map(partial(torch.nn.functional.cross_entropy, reduction="sum"), logits, labels)
        return rejected - chosen

    with torch.no_grad():
        at_start = [lead(pair) for pair in pairs]
    net.load_state_dict(weights)
    for pair, start in zip(pairs, at_start, strict=True):
        (-torch.nn.functional.logsigmoid(DEFAULTS["beta"] * (lead(pair) - start)) / len(pairs)).backward()
    return [parameter.grad for parameter in net.parameters()]


def for_dpo(pair):
    """Every token after the prompt is scored, up to the one that ends the answer."""
    answers = {f"{side}_ids": pair[side]["labels"][pair[side]["labels"] != -100].tolist() for side in SIDES}
    start = int((pair["chosen"]["labels"] != -100).nonzero()[0])
    return {"prompt_ids": pair["chosen"]["input_ids"][:start].tolist()} | answers


def for_cpo(pair):
    masked = {side: {**pair[side], "attention_mask": torch.ones_like(pair[side]["labels"])} for side in SIDES}
    return {f"{side}_{key}": values.tolist() for side in SIDES for key, values in masked[side].items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--first", type=int, choices=(1, 2, 3), default=2, help="pairs in the first microbatch")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    pairs, module = pairs_of(options.model), Recording(options.model)
    fit_ours(module, [pairs[:1]], learning_rate=0.01)
    weights = module.net.state_dict()
    print("| Loss | lit_loss | TRL | Relative L2 error of the gradient |\n|---|---|---|---|")
    for name in options.losses:
        ours, theirs = LOSSES[name]
        loss, gradient = fit_ours(module, [pairs[: options.first], pairs[options.first :]], **ours)
        expected_loss, expected = fit_trl(options.model, pairs, weights, theirs)
        print(f"| {name} | {loss:.6f} | {expected_loss:.6f} | {relative_error(gradient, expected):.1e} |", flush=True)
        if name == "DPO":
            precise = dpo_in_float64(options.model, pairs, weights)
            errors = relative_error(gradient, precise), relative_error(expected, precise)
    if "DPO" in options.losses:
        print("DPO's gradient against plain PyTorch in float64: lit_loss {:.1e}, TRL {:.1e}".format(*errors))


if __name__ == "__main__":
    main()
