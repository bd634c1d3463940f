"""The time and memory of a training step on one pack, and on a pack of ten times as many of the same documents.

A step is the module's loss and its backward pass. Each round times the short pack ten times and the long one once, so
that a busy machine slows both alike, and the result is the median of the rounds' ratios. Memory is the peak of the
tensors that the step allocates, without the weights and their gradients.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from unittest.mock import patch

import torch

from lit_loss.data import collate_packed
from lit_loss.models import CausalLM, DiffusionLM, PretrainedCausalLM, PretrainedDiffusionLM

TIMES, VOCAB_SIZE, HEADS, BLOCK_SIZE = 10, 256, 4, 4
SHORTEST_DOCUMENT, LONGEST_DOCUMENT = 16, 256


def shipped(kind, options, **arguments):
    return kind(vocab_size=VOCAB_SIZE, width=options.width, layers=options.layers, heads=HEADS, **arguments)


def pretrained(kind, architecture, settings, options, **arguments):
    """With random weights, so that nothing is downloaded."""
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": options.width, "intermediate_size": 4 * options.width, "vocab_size": VOCAB_SIZE}
    sizes |= {"num_hidden_layers": options.layers, "num_attention_heads": HEADS}
    config, folder = (
        transformers.AutoConfig.for_model(architecture, **sizes, **settings),
        tempfile.mkdtemp(dir=options.folder),
    )
    auto = transformers.AutoModelForCausalLM if kind is PretrainedCausalLM else transformers.AutoModelForMaskedLM
    auto.from_config(config).save_pretrained(folder)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, VOCAB_SIZE))]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return kind(folder, **arguments)


MODELS = {
    "Our transformer, causal": partial(shipped, CausalLM),
    "Our transformer, both ways": partial(shipped, DiffusionLM),
    "Our transformer, in blocks": partial(shipped, DiffusionLM, block_size=BLOCK_SIZE),
}
HUGGING_FACE_MODELS = {
    "Llama": partial(pretrained, PretrainedCausalLM, "llama", {"num_key_value_heads": 2}),
    "Mistral, window of 64": partial(
        pretrained, PretrainedCausalLM, "mistral", {"num_key_value_heads": 2, "sliding_window": 64}
    ),
    "BERT, both ways": partial(pretrained, PretrainedDiffusionLM, "bert", {}),
    "BERT, in blocks": partial(pretrained, PretrainedDiffusionLM, "bert", {}, block_size=BLOCK_SIZE),
}


def documents_of(tokens):
    generator, documents = torch.Generator().manual_seed(0), []
    while left := tokens - sum(map(len, documents)):
        length = int(torch.randint(SHORTEST_DOCUMENT, LONGEST_DOCUMENT + 1, (), generator=generator))
        documents.append(torch.randint(5, VOCAB_SIZE, (min(length, left),), generator=generator))
    return documents


def step(module, batch):
    device = batch["input_ids"].device
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        term = module.loss_terms(batch)["tokens"]
    (term.total / term.count).backward()


def seconds_of(run, device, repeats):
    """On a CPU, the time for which the one thread ran."""
    is_cuda = device.type == "cuda"
    clock, wait = (time.perf_counter, torch.cuda.synchronize) if is_cuda else (time.process_time, lambda: None)
    wait()
    start = clock()
    for _ in range(repeats):
        run()
    wait()
    return (clock() - start) / repeats


def peak_bytes_of(run, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def measure(module, options):
    """The short pack's seconds and bytes, and how many times as much the long pack takes."""
    device, documents = torch.device(options.device), documents_of(options.tokens)
    packs = ({key: v.to(device) for key, v in collate_packed(documents * times).items()} for times in (1, TIMES))
    short, long = (partial(step, module.to(device), pack) for pack in packs)
    for run in (short, long, short):  # which probes and compiles, and allocates the gradients
        run()
    rounds = [(seconds_of(short, device, TIMES), seconds_of(long, device, 1)) for _ in range(options.rounds)]
    seconds, longer = statistics.median(a for a, _ in rounds), statistics.median(b / a for a, b in rounds)
    peak = peak_bytes_of(short, device)
    return seconds, longer, peak, peak_bytes_of(long, device) / peak


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu (float32, one thread) or cuda (bfloat16 autocast)")
    parser.add_argument("--tokens", type=int, default=1024, help="in the short pack")
    parser.add_argument("--width", type=int, default=128, help="of the models")
    parser.add_argument("--layers", type=int, default=2, help="of the models")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds for each model")
    parser.add_argument("--only", default="", help="measure only the models with this in their name")
    parser.add_argument("--masked", action="store_true", help="attend under one mask of the whole pack, to compare")
    return parser.parse_args()


def main():
    options = parse_options()
    warnings.filterwarnings("ignore", message="(?!.*document by document)")
    torch.set_num_threads(1)
    models = MODELS | (HUGGING_FACE_MODELS if find_spec("transformers") else {})
    tokens = f"{options.tokens:,} tokens"
    lines = [f"| Model | Time, {tokens} | {TIMES} times the pack | Memory, {tokens} | {TIMES} times the pack |"]
    lines.append("|---|---|---|---|---|")
    masked = patch("lit_loss.functional.attention.visibility.LONGEST_MASKED_ROW", torch.inf)
    with tempfile.TemporaryDirectory() as options.folder, masked if options.masked else nullcontext():
        for name in (name for name in models if options.only in name):
            torch.manual_seed(0)
            seconds, longer, peak, larger = measure(models[name](options), options)
            row = f"{1000 * seconds:.1f} ms | {longer:.1f} times | {peak / 2**20:.1f} MiB | {larger:.1f} times"
            lines.append(f"| {name} | {row} |")
    print("", *lines, sep="\n")  # at once, since loading a model may print too
    if not find_spec("transformers"):
        print(f"\nLeft out, since transformers is not installed: {'; '.join(HUGGING_FACE_MODELS)}.")


if __name__ == "__main__":
    main()
