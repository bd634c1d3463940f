"""Tokens through the network and time of a block model's `generate`, with its key-value cache and without."""

import argparse
import statistics
import time
from typing import NamedTuple

import torch

from lit_loss.data.files import python_manual
from lit_loss.data.tokenizer import tokenizer_of
from lit_loss.models import PretrainedDiffusionLM


class Run(NamedTuple):
    ids: torch.Tensor
    passes: int
    tokens: int  # that the network has read
    seconds: float


def measured(module, prompt, **options):
    read = []
    with module.net.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel())):
        start = time.perf_counter()
        ids = module.generate(prompt, end_token_id=[], **options)  # on the host, so the device has finished
        return Run(ids, len(read), sum(read), time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--block_size", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=256, help="its number of tokens")
    parser.add_argument("--new_tokens", type=int, default=128)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    module = PretrainedDiffusionLM(options.model, block_size=options.block_size, shift_logits=True).to(options.device)
    text = "\n".join(python_manual())[: 20 * options.prompt]
    prompt = torch.tensor([tokenizer_of(options.model, module).encode(text)[: options.prompt]])
    for cache in (False, True):  # reads the weights, and tries the cache once
        measured(module, prompt, max_new_tokens=2, cache=cache)
    # The cached runs are short, so one on each side of the other evens out a drift in the machine's speed.
    before, whole, after = (
        measured(module, prompt, max_new_tokens=options.new_tokens, cache=cache) for cache in (True, False, True)
    )
    cached = before._replace(seconds=statistics.mean([before.seconds, after.seconds]))

    print(f"{prompt.shape[1]} prompt and {options.new_tokens} new tokens, {torch.get_num_threads()} threads")
    print("| Cache | Forward passes | Tokens through the network | Seconds |\n|---|---|---|---|")
    for name, run in (("Off", whole), ("On", cached)):
        print(f"| {name} | {run.passes} | {run.tokens} | {run.seconds:.2f} |")
    print(f"Same tokens: {torch.equal(whole.ids, before.ids) and torch.equal(whole.ids, after.ids)}")
    print(f"Times fewer tokens: {whole.tokens / cached.tokens:.1f}")
    print(f"Times less time: {whole.seconds / cached.seconds:.1f}")


if __name__ == "__main__":
    main()
