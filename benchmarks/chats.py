"""The time to build the token cache for chats, against `datasets.map` with `apply_chat_template`.

All three take turns on the same chats, and a ratio is the median over the rounds. Ours reads a JSON Lines file and
finds the scored tokens. The others start from a dataset in memory, and only tokenize.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import tempfile
import time
import warnings
from datetime import datetime
from pathlib import Path

import datasets
from transformers import AutoTokenizer

from benchmarks.containers import FACTOR, peak_megabytes
from lit_loss.data import TextDataModule
from lit_loss.data.chats.template import Template
from lit_loss.data.files import read_records
from lit_loss.data.notes import Findings
from lit_loss.data.records import RecordReader


def chats_of(path, count, template):
    """As transformers takes them. A number in each text keeps the repeats of a short file apart."""
    reader, writer = RecordReader(), Template(template, {}, datetime.now())
    chats = [reader.read(record, Findings()).body for _, record in read_records(path)]
    for number in range(count):
        chat = chats[number % len(chats)]
        messages = [m | {"content": m["content"] and f"{m['content']} {number}"} for m in writer.written(chat.messages)]
        yield {"messages": messages, "tools": chat.tools or None}


def build(path, model, template):
    """The seconds of the build, and the process's peak memory."""
    cache = path.with_name("cache")
    options = {"tokenizer_name": model, "chat_template": template, "max_length": 8192, "cache_dir": cache}
    data = TextDataModule(path, **options)
    data.tokenizer.encode("loaded")
    started = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        data.setup("fit")
    seconds = time.perf_counter() - started
    shutil.rmtree(cache)
    return seconds, peak_megabytes()


def mapped(dataset, tokenizer, *, batched):
    def render(line, **options):
        chat = json.loads(line)  # not as Arrow's structs, which would add nulls to the tools
        return tokenizer.apply_chat_template(chat["messages"], tools=chat["tools"], **options)

    def one(row):
        return {"input_ids": render(row["line"], return_dict=False)}

    def many(rows):
        texts = [render(line, tokenize=False) for line in rows["line"]]
        return {"input_ids": tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]}

    started = time.perf_counter()
    dataset.map(many if batched else one, batched=batched, remove_columns=["line"], new_fingerprint="unused")
    return time.perf_counter() - started


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="a file of chats, in any format that TextDataModule reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-template", type=Path, help="a Jinja file; default: the model's own")
    parser.add_argument("--chats", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.chat_template:
        tokenizer.chat_template = options.chat_template.read_text("utf-8")
    lines = [json.dumps(chat) for chat in chats_of(options.path, options.chats * FACTOR, tokenizer.chat_template)]
    dataset = datasets.Dataset.from_dict({"line": lines[: options.chats]})
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        small.write_text("\n".join(lines[: options.chats]), "utf-8")
        large.write_text("\n".join(lines), "utf-8")
        settings = options.model, tokenizer.chat_template
        ways = {
            "ours": lambda: build(small, *settings)[0],
            "map": lambda: mapped(dataset, tokenizer, batched=False),
            "batched map": lambda: mapped(dataset, tokenizer, batched=True),
        }
        rounds = [{way: ways[way]() for way in sorted(ways, reverse=n % 2 == 0)} for n in range(options.rounds)]
        print(f"Chats a second: {options.chats / statistics.median(seconds['ours'] for seconds in rounds):,.0f}")
        for way in ("map", "batched map"):
            print(f"Speed over {way}: {spread([seconds[way] / seconds['ours'] for seconds in rounds])}")
        # A process inherits its parent's peak, so these builds come from one that has only done the imports.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["lit_loss.data", "transformers"])
        with context.Pool(1, maxtasksperchild=1) as pool:
            pairs = [[pool.apply(build, [p, *settings]) for p in (small, large)] for _ in range(min(options.rounds, 3))]
    for index, measure in enumerate(["Time", "Peak memory"]):
        print(f"{measure} at {FACTOR} times the chats: {spread([many[index] / few[index] for few, many in pairs])}")


if __name__ == "__main__":
    main()
