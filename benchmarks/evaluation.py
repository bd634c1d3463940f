"""One multiple-choice task through the harness's own class, and through ours as a causal and as a converted model."""

import argparse
import json
import logging
import os
import random
import tempfile
import time
from pathlib import Path

os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # `datasets` would report even the loading of a local file

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from lit_loss.evaluation import HarnessLM
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
TOLERANCE = 1e-3  # nats, for a continuation in float32


def question(rng):
    """A sum or a day of the week. Answers have one token or several."""
    if rng.random() < 0.5:
        a, b = rng.randrange(2, 30), rng.randrange(2, 30)
        text, right = f"What is {a} plus {b}?", f"It is {a + b}."
        wrong = [f"It is {a + b + step}." for step in rng.sample([-10, -2, -1, 1, 2, 10], 3)]
    else:
        day, (word, step) = rng.randrange(7), rng.choice([("after", 1), ("before", -1)])
        text, right = f"Which day comes {word} {DAYS[day]}?", DAYS[(day + step) % 7]
        wrong = rng.sample([other for other in DAYS if other != right], 3)
    choices = rng.sample([right, *wrong], 4)
    return {"question": text, "choices": choices, "answer": choices.index(right)}


def generated_task(folder, count):
    rng, files = random.Random(0), {split: str(Path(folder, f"{split}.jsonl")) for split in ("train", "test")}
    for path in files.values():
        Path(path).write_text("".join(json.dumps(question(rng)) + "\n" for _ in range(count)))
    task = {
        "task": "generated",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": folder},
        "training_split": "train",
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (path := Path(folder, "task.yaml")).write_text(json.dumps(task))
    return str(path)


def timed(model):
    """Adds the time of the model's likelihoods to the list that it returns."""
    seconds, stock = [], model.loglikelihood

    def loglikelihood(requests):
        start = time.perf_counter()
        results = stock(requests)
        seconds.append(time.perf_counter() - start)
        return results

    model.loglikelihood = loglikelihood
    return seconds


def run(model, task, options):
    """The task's metrics, each request's likelihood and `is_greedy`, and the seconds that those took."""
    shared = {"limit": options.documents, "num_fewshot": options.shots, "apply_chat_template": options.chat}
    seconds, manager = timed(model), TaskManager(include_defaults=not Path(task).is_file())
    results = simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0, **shared)
    ((name, samples),) = results["samples"].items()
    metrics = {
        key.split(",")[0]: v for key, v in results["results"][name].items() if "," in key and "stderr" not in key
    }
    return metrics, [response for sample in samples for response in sample["filtered_resps"]], sum(seconds)


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task", help="a multiple-choice task's name or YAML file; default: one that is generated")
    parser.add_argument("--documents", type=int, default=24)
    parser.add_argument("--shots", type=int, default=1)
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(args)
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    name, size = options.model, {"batch_size": options.batch_size}
    models = {
        "HFLM": lambda: HFLM(name, device=options.device, dtype="float32", **size),
        "HarnessLM, causal": lambda: HarnessLM(PretrainedCausalLM(name).to(options.device), **size),
        "HarnessLM, blocks of 1": lambda: HarnessLM(
            PretrainedDiffusionLM(name, block_size=1, shift_logits=True).to(options.device), **size
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        task = options.task or generated_task(folder, options.documents)
        runs = {label: run(load(), task, options) for label, load in models.items()}

    expected_metrics, expected, baseline = runs["HFLM"]
    print(f"{len(expected)} requests, of which {sum(is_greedy for _, is_greedy in expected)} are greedy\n")
    columns = ["Class", *expected_metrics, "Largest difference (nats)", "Other is_greedy", "Time against HFLM"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    agree = True
    for label, (metrics, responses, seconds) in runs.items():
        gap = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(responses, expected, strict=True))
        flags = sum(ours[1] != theirs[1] for ours, theirs in zip(responses, expected, strict=True))
        cells = [
            label,
            *(f"{value:.4f}" for value in metrics.values()),
            f"{gap:.1e}",
            flags,
            f"{seconds / baseline:.2f}",
        ]
        print(f"| {' | '.join(map(str, cells))} |")
        agree &= metrics == expected_metrics and gap <= TOLERANCE and not flags
    if not agree:
        raise SystemExit("The classes disagree.")


if __name__ == "__main__":
    main()
