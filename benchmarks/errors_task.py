"""What every trainer is given in ``benchmarks.errors``: the model, the rows and the layout, and what is noted of it."""

import random
from dataclasses import dataclass, field

import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence

from tests.harness.runs import flat_weights

VOCABULARY, MAX_LENGTH, MICROBATCH, LEARNING_RATE = 64, 128, 4, 1.0
# Rows. A full window is whole microbatches on 1, 2 or 3 ranks, and neither 2 nor 3 divides the other two.
FULL, SHORT, VALIDATION = 48, 19, 37
# The defaults take gigabytes a rank.
ZERO_BUCKETS = {"allgather_bucket_size": 100_000, "reduce_bucket_size": 100_000}


@dataclass(frozen=True)
class Layout:
    name: str
    ranks: int
    stage: int | None = None  # ZeRO's
    is_fsdp: bool = False

    @property
    def accumulation(self):
        return FULL // (MICROBATCH * self.ranks)


ONE_DEVICE = Layout("One device", 1)
LAYOUTS = (
    ONE_DEVICE,
    *(Layout(f"DDP, {ranks} ranks", ranks) for ranks in (2, 3)),
    *(Layout(f"ZeRO-{stage}, 2 ranks", 2, stage) for stage in range(4)),
    Layout("FSDP2, 2 ranks", 2, is_fsdp=True),
)


class CannotRun(Exception):
    """A trainer refuses a layout."""


def network():
    """GPT-NeoX, because Llama's norms are float32 even in the reference, and Trainer miscounts GPT-2's labels."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": MAX_LENGTH}
    config = transformers.GPTNeoXConfig(**sizes, initializer_range=0.2, use_cache=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.GPTNeoXForCausalLM(config)


def ragged_rows(seed=0, validation=VALIDATION):
    """The training and the validation rows: distinct tuples of random tokens, with log-normal lengths."""
    rng, rows = random.Random(seed), {}
    while len(rows) < FULL + SHORT + validation:
        length = min(max(round(16 * rng.lognormvariate(0, 1)), 2), MAX_LENGTH)
        rows[tuple(rng.choices(range(VOCABULARY), k=length))] = None
    return list(rows)[: FULL + SHORT], list(rows)[FULL + SHORT :]


def dataset_of(rows):
    return [{"input_ids": list(row)} for row in rows]


def collate(records):
    labels = pad_sequence([torch.tensor(record["input_ids"]) for record in records], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def engine_of(model):
    """The ZeRO stage and whether FSDP2 holds the weights, since a trainer may quietly fall back to DDP."""
    stage = model.zero_optimization_stage() if hasattr(model, "zero_optimization_stage") else None
    return stage, all(isinstance(parameter, DTensor) for parameter in model.parameters())


@dataclass
class Record:
    """What one rank's network was given, and what came of it."""

    weights: list = field(default_factory=list)  # flat: at the start, and after each update
    windows: list = field(default_factory=list)  # [window][microbatch][row]
    validation: list = field(default_factory=list)  # [microbatch][row]
    perplexity: float | None = None
    engine: tuple = ()  # see `engine_of`

    def watch(self, net, is_filler=lambda: False):
        def note_rows(net, _, inputs):
            pairs = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
            rows = [] if is_filler() else [tuple(ids[mask.bool()].tolist()) for ids, mask in pairs]
            (self.windows[-1] if net.training else self.validation).append(rows)

        net.register_forward_pre_hook(note_rows, with_kwargs=True)

    def note_weights(self, net):
        self.weights.append(flat_weights(net))
        self.windows.append([])
