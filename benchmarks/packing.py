"""The fill of ``PackedBatchSampler``, and its time for one rank's first epoch, on log-normal lengths."""

import argparse
import time

import numpy as np

from lit_loss.data import PackedBatchSampler

MAX_TOKENS, RANKS = 4096, 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=1_000_000)
    most = parser.parse_args().documents
    print("| Documents | Median length | Fill | Seconds |\n|---|---|---|---|")
    for documents, median in ((most // 10, 400), (most, 400), (most, 100), (most, 1600)):
        lengths = np.random.RandomState(0).lognormal(np.log(median), 1, documents).astype(int).clip(1, MAX_TOKENS)
        started = time.perf_counter()
        packs = sum(1 for _ in PackedBatchSampler(lengths, MAX_TOKENS, num_replicas=RANKS, rank=0))
        seconds = time.perf_counter() - started
        print(f"| {documents:,} | {median} | {lengths.sum() / (packs * RANKS * MAX_TOKENS):.2%} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
