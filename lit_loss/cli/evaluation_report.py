"""The results of ``lit-loss evaluate``, as tables and as JSON."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from numbers import Real
from pathlib import Path
from typing import Any

from lit_loss.cli.errors import saving

_PACKAGES = ("lit-loss", "lm-eval", "lightning", "torch", "transformers")


def printed(report: Mapping[str, Any]) -> str:
    """Markdown tables, each with its notes, and then the main settings."""
    settings = report["settings"]
    is_bound = settings["likelihood"] == "bound"
    parts = [
        *(_of_tasks(report["tasks"], is_bound) if "tasks" in report else ()),
        *(_of_text(report["text"], is_bound) if "text" in report else ()),
        *(_of_samples(report["samples"]) if "samples" in report else ()),
    ]
    shown = ("dtype", "max_length", "seed", *(("block_size", "draws", "canvas") if is_bound else ()))
    kind = "Likelihoods are lower bounds, and perplexities upper bounds." if is_bound else "Likelihoods are exact."
    name = settings.get("checkpoint") or settings["model_name"]
    parts.append(
        f"Model: {name} ({settings['module'].rpartition('.')[2]})\nSettings: {_listed(settings, shown)}\n{kind}"
    )
    return "\n\n".join(filter(None, parts))


def check_writable(path: Path) -> None:
    """Before the work starts, which may take hours."""
    with saving(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--output must be a file that can be written, such as results.json, but is {path}.")


def write_json(report: Mapping[str, Any], path: Path) -> None:
    with saving(path):
        text = json.dumps(_plain(report), indent=2, ensure_ascii=False, allow_nan=False)
        path.write_text(text + "\n", "utf-8", errors="backslashreplace")


def versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _of_tasks(results: Mapping[str, Any], is_bound: bool) -> Iterator[str]:
    rows = []
    for name, metrics in results["results"].items():
        for key, value in metrics.items():
            metric, has_filter, filter_name = key.partition(",")
            if has_filter and not metric.endswith("_stderr"):
                label = metric if filter_name == "none" else f"{metric} ({filter_name})"
                errors = [metrics.get(f"{metric}_{kind},{filter_name}") for kind in ("stderr", "sampling_stderr")]
                shots, documents = results["n-shot"].get(name), metrics.get("sample_len")
                rows.append([name, shots, documents, label, value, *errors[: 1 + is_bound]])
    header = ["Task", "Shots", "Documents", "Metric", "Value", "Stderr of documents", "Stderr of masks"]
    yield _table(header[: 6 + is_bound], rows)

    notes = []
    for name, log in results["config"]["requests"].items():
        if log["cut_prompts"]:
            notes.append(
                f"{name}: {log['cut_prompts']} of {log['requests']} prompts did not fit, and lost their start."
            )
        if log.get("unfinished_answers"):
            notes.append(f"{name}: {log['unfinished_answers']} of {log['requests']} answers were cut at their length.")
        notes += [f"{name}: generated with {_listed(arguments)}" for arguments in log.get("generation", ())]
    yield "\n".join(notes)


def _of_text(text: Mapping[str, Any], is_bound: bool) -> Iterator[str]:
    figures = {"Perplexity": "perplexity", "Bits per byte": "bits_per_byte"}
    rows = [[label, text[key], text[f"{key}_stderr"]][: 2 + is_bound] for label, key in figures.items()]
    yield _table(["Text", "Value", "Stderr of masks"][: 2 + is_bound], rows)
    yield (
        f"{text['tokens']:,} tokens in {text['texts']:,} documents, with no end token. "
        f"{text['long_texts']:,} took several rows."
    )


def _of_samples(samples: Mapping[str, Any]) -> Iterator[str]:
    figures = {"Generative perplexity": "perplexity", "Entropy (nats)": "entropy"}
    rows = [[label, samples[key], samples[f"{key}_stderr"]] for label, key in figures.items()]
    yield _table(["Samples", "Value", "Stderr of samples"], rows)
    generation = {name: value for name, value in samples["generation"].items() if name != "until"}
    yield (
        f"{samples['count']} samples of {samples['mean_length']:.1f} tokens on average, judged by {samples['judge']}.\n"
        f"{samples['ended_samples']} were cut at an end token, which is not scored. "
        f"{samples['empty_samples']} were empty, and are left out. "
        f"{samples['long_samples']} took several of the judge's rows.\nGenerated with {_listed(generation)}"
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _cell(value: Any) -> str:
    if value is None or value == "N/A":
        return ""
    if isinstance(value, Real) and not isinstance(value, int):
        return f"{value:.4f}" if abs(float(value)) < 1e6 else f"{value:.4e}"
    return str(value)


def _listed(values: Mapping[str, Any], names: Sequence[str] | None = None) -> str:
    return ", ".join(f"{name}={values[name]}" for name in names or values if values[name] is not None)


def _plain(value: Any) -> Any:
    """With nothing that strict JSON lacks: an infinite or undefined number, or any object, becomes its text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(part) for part in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, str | int) else getattr(value, "__qualname__", str(value))
