"""``lit-loss evaluate``."""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
import yaml

from lit_loss import evaluation
from lit_loss.cli.evaluated_model import open_model
from lit_loss.cli.evaluation_report import check_writable, printed, versions, write_json
from lit_loss.cli.saved_run import add_checkpoint_arguments, available_device, run_command
from lit_loss.data.extras import import_extra
from lit_loss.data.files.limits import one_line
from lit_loss.data.notes import Findings, Notes
from lit_loss.data.records import RecordReader, Text
from lit_loss.data.sources import Files
from lit_loss.functional.diffusion.unmasking import SamplerName

_EVALUATOR_FLAGS = ("max_length", "batch_size", "draws", "seed", "chat_template", "canvas")
_GENERATION_FLAGS = ("max_new_tokens", "temperature", "top_p", "top_k", "sampler", "steps", "threshold", "block_size")
# Each flag that needs another, with those of which it needs one.
_NEEDS = {
    **dict.fromkeys(("include_path", "num_fewshot", "limit", "chat", "canvas", "confirm_run_unsafe_code"), ("tasks",)),
    **dict.fromkeys(_GENERATION_FLAGS, ("tasks", "judge")),
    "system_instruction": ("tasks",),
    "chat_template": ("chat",),
    "log_samples": ("output",),
    "columns": ("text",),
    "samples": ("judge",),
}
_DEFAULT_SAMPLES = 64


def main(args: list[str]) -> None:
    """Print the results as tables, and write them with their settings as JSON."""
    report: dict[str, Any] = {}
    try:
        output = run_command(_parser(), args, lambda options: _evaluate_and_save(options, args, report))
    finally:
        if _has_results(report):
            print(printed(report))
    if output is not None:
        print(f"Results: {output}")


def _parser() -> argparse.ArgumentParser:
    about = "Evaluates a causal or diffusion model: on tasks, on a text, or by a judge's view of its samples."
    parser = argparse.ArgumentParser("lit-loss evaluate", description=about)
    add_checkpoint_arguments(parser, or_name=True)
    add = parser.add_argument
    add("--model_args", type=_mapping, default={}, help="arguments of the module, such as dtype=bfloat16")
    add("--output", type=Path, help="a JSON file for the results and their settings")
    add("--log_samples", action="store_true", help="also write each request and answer, and each sample, to it")
    add("--device", type=available_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--batch_size", type=int, help="the most rows in a forward pass; default: 8")
    add("--max_length", type=int, help="default: a pretrained model's positions, or the length of a training row")
    add("--draws", type=_draws, help='the passes that estimate a diffusion likelihood, or "exact"; default: 64')
    add("--seed", type=int, help="of the masks and the samples; default: 0")

    add = parser.add_argument_group("tasks of lm-evaluation-harness").add_argument
    add("--tasks", nargs="+", help="names or YAML files, separated by spaces or commas")
    add("--include_path", type=Path, help="a folder of further tasks")
    add("--num_fewshot", type=int, help="the examples before each question; default: the task's")
    add("--limit", type=_limit, help="only this many documents of each task, or this share of them")
    add("--chat", "--apply_chat_template", action="store_true", help="write the prompts as chats")
    add("--chat_template", help="Jinja text, a file or a tokenizer's name; default: the one that was trained with")
    add("--system_instruction", help="a text before each prompt")
    add("--canvas", action="store_true", help="score each continuation with the end tokens that training adds")
    add("--confirm_run_unsafe_code", action="store_true", help="allow tasks that run the code which the model writes")

    add = parser.add_argument_group("the perplexity of a text").add_argument
    add("--text", nargs="+", help="files, folders or globs, in which each line or record is a document")
    add(
        "--columns",
        type=partial(_mapping, loader=yaml.BaseLoader),
        help="the records' key, if it is not `text`, as in text=body",
    )

    add = parser.add_argument_group("generative perplexity and entropy").add_argument
    add("--judge", help="a causal Hugging Face model, such as openai-community/gpt2-large")
    add("--samples", type=int, help=f"how many to draw; default: {_DEFAULT_SAMPLES}")

    add = parser.add_argument_group("generation, for samples and over a task's own arguments").add_argument
    add("--max_new_tokens", type=int, help="default: the task's, or up to 256")
    add("--temperature", type=float, help="0 takes the likeliest token; default: the task's, and 1 for samples")
    add("--top_p", type=float, help="draw from the likeliest tokens that hold this much probability")
    add("--top_k", type=int, help="draw from this many likeliest tokens")
    add("--sampler", choices=get_args(SamplerName), help="default: confidence at temperature 0, or else ancestral")
    add("--steps", type=int, help="the most forward passes for a block; default: one a token")
    add("--threshold", type=float, help="the probability at which a token is revealed")
    add("--block_size", type=int, help="finish this many tokens before the next")
    return parser


def _evaluate_and_save(options: argparse.Namespace, args: list[str], report: dict[str, Any]) -> Path | None:
    """A part may take hours. So each is saved when it is done, and ``report`` keeps it if anything fails later."""
    _check_flags(options)
    if options.output is not None:
        check_writable(options.output)
    for name, part in _parts(options):
        report[name] = part
        report["settings"] |= {"command": ["lit-loss", "evaluate", *args], "versions": versions()}
        if options.output is not None and _has_results(report):
            write_json(report, options.output)
    return options.output


def _has_results(report: dict[str, Any]) -> bool:
    return bool(report.keys() - {"settings"})


def _check_flags(options: argparse.Namespace) -> None:
    if not (options.tasks or options.text or options.judge):
        raise ValueError("There is nothing to evaluate. Give --tasks, --text or --judge, or several of them.")
    for name, needed in _NEEDS.items():
        if _given(options, name) and not _given(options, *needed):
            raise ValueError(f"--{name} has no effect without {' or '.join(f'--{other}' for other in needed)}.")
    if (options.num_fewshot or 0) < 0:
        raise ValueError(f"--num_fewshot must not be negative, but is {options.num_fewshot}.")
    if options.tasks:
        import_extra("lm_eval", "evaluation")


def _parts(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """The settings, and then each part of the results."""
    texts = _read_texts(options.text, options.columns) if options.text else None
    module, as_trained = open_model(options)
    arguments = as_trained | _given(options, *_EVALUATOR_FLAGS)
    kind = evaluation.HarnessLM if options.tasks else evaluation.Evaluator
    evaluator = kind(module.to(options.device), generation=_given(options, *_GENERATION_FLAGS), **arguments)
    checkpoint = {} if options.ckpt_path is None else {"checkpoint": str(options.ckpt_path)}
    prompts = {"chat": options.chat, "system_instruction": options.system_instruction} if options.tasks else {}
    yield "settings", checkpoint | evaluator.settings | prompts

    if options.tasks:  # first, since their data is the likeliest to be missing
        tasks = [task.strip() for given in options.tasks for task in _split(given) if task.strip()]
        passed = _given(
            options, "include_path", "num_fewshot", "limit", "system_instruction", "confirm_run_unsafe_code"
        )
        results = evaluator.evaluate(  # type: ignore[attr-defined]
            tasks, apply_chat_template=options.chat, log_samples=options.log_samples, warn_of_unused=False, **passed
        )
        yield "tasks", results
    if options.judge:
        count = _DEFAULT_SAMPLES if options.samples is None else options.samples
        judged = asdict(evaluator.generative_perplexity(options.judge, samples=count))
        samples = judged.pop("samples")
        logged = {"texts": samples} if options.log_samples else {}
        yield "samples", {"judge": options.judge, "count": count, **judged, **logged}
    if texts is not None:
        yield "text", {"files": options.text, **asdict(evaluator.perplexity(texts))}
    evaluator.warn_of_unused_options()


def _read_texts(paths: list[str], columns: dict[str, str] | None) -> list[str]:
    reader, notes, texts = RecordReader(columns), Notes(), []
    for place, given in Files(paths, reader.keys).records(progress=False):
        try:
            record = reader.read(given, findings := Findings())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {one_line(error)}.") from None
        if not isinstance(record.body, Text):
            raise ValueError(f"{place}: --text takes plain texts. Score chats and completions with `lit-loss test`.")
        notes.add_all(findings, place)
        texts.append(record.body.text)
    for message in notes.warnings().values():
        warnings.warn(message, stacklevel=1)
    return texts


def _given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None and value is not False}


def _split(tasks: str) -> list[str]:
    return [tasks] if Path(tasks).is_file() else tasks.split(",")


def _mapping(text: str, loader: type = yaml.SafeLoader) -> dict[str, Any]:
    """``a=1,b=true`` as in the harness, or YAML in braces. ``BaseLoader`` keeps each value as text."""
    try:
        if text.lstrip().startswith("{"):
            return dict(yaml.load(text, loader))
        pairs = [part.split("=", 1) for part in text.split(",") if part.strip()]
        return {key.strip(): yaml.load(value, loader) for key, value in pairs}
    except (ValueError, yaml.YAMLError):
        raise argparse.ArgumentTypeError(f"write it as a=1,b=true or as '{{a: 1, b: true}}', not as {text}") from None


def _draws(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _limit(text: str) -> float:
    if not (0 < (limit := float(text)) < 1 or (limit >= 1 and limit.is_integer())):
        raise argparse.ArgumentTypeError(f"it must be a number of documents, or a share between 0 and 1, not {text}")
    return limit if limit < 1 else int(limit)
