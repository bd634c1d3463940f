"""lit_loss's likelihood bounds beside those from the code of MDLM, BD3-LM and LLaDA, on one network and the same rows.

The network is the shipped transformer, trained here on the bytes of a text, both over whole rows and in blocks. Give
the folder of a clone of each paper's repository. A paper whose clone is not given gets lit_loss's line alone.
"""

import argparse
import itertools
import statistics
import warnings
from pathlib import Path

import torch

from benchmarks import papers_code
from lit_loss.models import DiffusionLM

MASK_ID = 256
LENGTH, PROMPT_LENGTH, BLOCK_SIZE = 32, 16, 4
ROWS, DRAWS = 32, 16


def trained_modules(rows, updates):
    """Two modules around one network: for whole rows, and for blocks."""
    whole, by_blocks = (DiffusionLM(vocab_size=MASK_ID, width=64, block_size=size) for size in (None, BLOCK_SIZE))
    by_blocks.net = whole.net
    optimizer = torch.optim.AdamW(whole.parameters(), lr=3e-3)
    for module in itertools.islice(itertools.cycle([whole, by_blocks]), updates):
        term = module.loss_terms({"input_ids": rows[torch.randint(len(rows), (ROWS,))]})["tokens"]
        optimizer.zero_grad()
        (term.total / term.count).backward()
        optimizer.step()
    return whole.eval(), by_blocks.eval()


class Ours:
    """Scores each row after its first ``given`` tokens, with a new seed at each call."""

    def __init__(self, module, given):
        self.module, self.given, self.seeds = module, given, itertools.count()

    def __call__(self, rows, draws):
        labels = rows.clone()
        labels[:, : self.given] = -100
        value, _ = self.module.log_likelihood(rows, labels, draws=draws, seed=next(self.seeds))
        return -value.sum().item() / labels[:, self.given :].numel()


def estimators(whole, by_blocks, args):
    """What is scored, whose code scores it, and that code."""
    net = whole.net
    yield "Whole rows", "lit_loss", Ours(whole, 0)
    if args.mdlm:
        yield "Whole rows", "MDLM", papers_code.MDLM(args.mdlm, net, MASK_ID, LENGTH)
    blocks = f"Blocks of {BLOCK_SIZE}"
    yield blocks, "lit_loss", Ours(by_blocks, 1)  # BD3-LM never masks a row's first token
    if args.bd3lms:
        yield blocks, "BD3-LM", papers_code.BD3LM(args.bd3lms, net, MASK_ID, LENGTH, BLOCK_SIZE)
    yield "After a prompt", "lit_loss", Ours(whole, PROMPT_LENGTH)
    if args.llada:
        yield "After a prompt", "LLaDA", papers_code.LLaDA(args.llada, net, MASK_ID, PROMPT_LENGTH)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, such as WikiText-2's validation set")
    parser.add_argument("--mdlm", type=Path, help="a clone of github.com/kuleshov-group/mdlm")
    parser.add_argument("--bd3lms", type=Path, help="a clone of github.com/kuleshov-group/bd3lms")
    parser.add_argument("--llada", type=Path, help="a clone of github.com/ML-GSAI/LLaDA")
    parser.add_argument("--updates", type=int, default=1000, help="updates that train the network")
    parser.add_argument("--repeats", type=int, default=200, help=f"estimates by each code, each of {DRAWS} draws a row")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*autocast")  # their code asks for CUDA's

    torch.manual_seed(0)
    text = torch.tensor(list(args.text.read_bytes()))
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows))]
    held_out = rows[:ROWS]
    whole, by_blocks = trained_modules(rows[ROWS:], args.updates)

    print("| Scored | Code | Nats a token | Standard error | Deviation of one estimate |\n|---|---|---|---|---|")
    with torch.no_grad():
        for scored, code, estimate in estimators(whole, by_blocks, args):
            values = [estimate(held_out, DRAWS) for _ in range(args.repeats)]
            mean, deviation = statistics.fmean(values), statistics.stdev(values)
            print(f"| {scored} | {code} | {mean:.4f} | {deviation / len(values) ** 0.5:.4f} | {deviation:.4f} |")
    print(f"\nBlocks of {BLOCK_SIZE}, over every mask: {Ours(by_blocks, 1)(held_out, 'exact'):.4f}")


if __name__ == "__main__":
    main()
