"""How the time and the memory of building the token cache grow with a file's size, for each container.

Each build runs in a fresh process. The two sizes take turns, and a ratio is the median over the pairs.
"""

import argparse
import csv
import gzip
import json
import multiprocessing
import random
import resource
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from lit_loss.data import TextDataModule
from lit_loss.data.files import python_manual

FACTOR = 10
ROWS_PER_BATCH = 1000  # of an Arrow file, as `datasets` writes them


def write_text(path, texts):
    path.write_text("\n".join(texts), "utf-8")


def write_lines(path, texts):
    write_text(path, (json.dumps({"text": text}) for text in texts))


def write_array(path, texts):
    path.write_text(json.dumps([{"text": text} for text in texts]), "utf-8")


def write_table(path, texts):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writerows([("id", "text"), *enumerate(texts)])


def write_parquet(path, texts):
    parquet.write_table(pa.table({"text": texts}), path)


def write_arrow(path, texts):
    table = pa.table({"text": texts})
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, ROWS_PER_BATCH)


def write_compressed(path, texts):
    write_lines(path, texts)
    data = path.read_bytes()
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else pa.compress(data, "zstd", asbytes=True))


def write_folder(path, texts):
    path.mkdir()
    for first in range(0, len(texts), ROWS_PER_BATCH):
        write_lines(path / f"{first:09}.jsonl", texts[first : first + ROWS_PER_BATCH])


CONTAINERS = {
    "Text": ("data.txt", write_text),
    "JSON Lines": ("data.jsonl", write_lines),
    "JSON array": ("data.json", write_array),
    "CSV": ("data.csv", write_table),
    "TSV": ("data.tsv", write_table),
    "Parquet": ("data.parquet", write_parquet),
    "Arrow": ("data.arrow", write_arrow),
    "gzip": ("data.jsonl.gz", write_compressed),
    "zstd": ("data.jsonl.zst", write_compressed),
    "Folder": ("data", write_folder),
}


def texts_of(megabytes):
    """Of 500 characters on average. They all differ, since a format could store repeats once."""
    words, chance = " ".join(python_manual()).split(), random.Random(0)
    return [" ".join(chance.choices(words, k=chance.randrange(10, 150))) for _ in range(round(megabytes * 2000))]


def build(path):
    """The seconds of the build, and the peak of the process's resident memory in MB."""
    cache = path.with_name("cache")
    started = time.perf_counter()
    TextDataModule(path, cache_dir=cache, max_length=4096).setup("fit")
    seconds = time.perf_counter() - started
    shutil.rmtree(cache)
    return seconds, peak_megabytes()


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=20, help="of text in the smaller file")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTAINERS, default=CONTAINERS)
    options = parser.parse_args()
    # A process inherits its parent's peak, so the builds come from one that has only done the imports.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lit_loss.data", "pyarrow.parquet"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        larger = texts_of(options.megabytes * FACTOR)
        print(f"{options.megabytes:g} and {options.megabytes * FACTOR:g} MB of text, {options.pairs} pairs")
        print("| Container | Seconds | Ratio | Peak MB | Ratio |\n|---|---|---|---|---|")
        for container in options.only:
            name, write = CONTAINERS[container]
            with tempfile.TemporaryDirectory() as folder:
                paths = [Path(folder, f"{size} {name}") for size in ("small", "large")]
                write(paths[0], larger[: len(larger) // FACTOR])
                write(paths[1], larger)
                pairs = [[pool.apply(build, [path]) for path in paths] for _ in range(options.pairs)]
            cells = []
            for index, digits in ((0, 2), (1, 0)):
                sizes = [statistics.median(pair[size][index] for pair in pairs) for size in (0, 1)]
                ratio = statistics.median(large[index] / small[index] for small, large in pairs)
                cells += [" and ".join(f"{value:.{digits}f}" for value in sizes), f"{ratio:.2f}"]
            print(f"| {container} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
