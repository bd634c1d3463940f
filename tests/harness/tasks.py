"""What is trained. A task pairs a LightningModule with the same objective written in plain PyTorch."""

import random
from dataclasses import dataclass, field

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from lit_loss import TokenLossMixin
from lit_loss.models.transformer import Transformer

VOCAB = 11
REDUCTIONS = [
    {"reduction": "token_mean"},
    {"reduction": "sequence_mean"},
    {"reduction": "sequence_sum"},
    {"reduction": "group_mean"},
    {"reduction": "fixed_length", "fixed_length": 5},
    {"reduction": "sum"},
]
each_reduction = pytest.mark.parametrize("options", REDUCTIONS, ids=lambda options: options["reduction"])
_PADDING = {"labels": -100}


class Task:
    """Subclasses give ``build``, ``objective`` and ``module_class``."""

    learning_rate = 2.0
    has_mixin = True

    def build(self):
        """The network, as an ``nn.Module``."""
        raise NotImplementedError

    def objective(self, net, rows):
        """The loss of all these rows as one batch. It must not call lit_loss."""
        raise NotImplementedError

    def network(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.build()

    def module(self):
        return self.module_class(self)

    def collate(self, rows):
        return pad(rows)

    def result(self, module):
        """What a test wants to know of the trained module."""
        return getattr(module, "seen", None)


class TaskModule(L.LightningModule):
    """Holds a task's network, and trains it by SGD, which hides no scale error."""

    def __init__(self, task):
        super().__init__()
        self.net, self.learning_rate, self.seen = task.network(), task.learning_rate, []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


class TinyLM(nn.Module):
    """Each position sees the mean of the tokens so far, so padding on the right changes nothing."""

    def __init__(self, columns=VOCAB):
        super().__init__()
        self.embedding, self.mix, self.head = nn.Embedding(VOCAB, 6), nn.Linear(6, 8), nn.Linear(8, columns)

    def forward(self, input_ids):
        vectors = self.embedding(input_ids)
        seen = torch.arange(1, input_ids.shape[1] + 1, device=input_ids.device, dtype=vectors.dtype)
        return self.head(self.mix(vectors + vectors.cumsum(1) / seen[:, None]).tanh())


class LM(TokenLossMixin, TaskModule):
    def __init__(self, task):
        super().__init__(task, shift=task.shift, vocab_size=VOCAB, **task.options)

    def forward(self, input_ids):
        return self.net(input_ids)


class StockLM(TaskModule):
    """A language model as people write it without lit_loss."""

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch["input_ids"])[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


@dataclass
class Tokens(Task):
    module_class: type = LM
    options: dict = field(default_factory=dict)
    shift: bool = True
    columns: int = VOCAB
    learning_rate: float = 2.0

    @property
    def has_mixin(self):
        return issubclass(self.module_class, TokenLossMixin)

    def build(self):
        return TinyLM(self.columns)

    def objective(self, net, rows):
        batch = pad(rows)
        logits, scored = self._aligned(net, batch)
        labels = scored["labels"]
        smoothing = self.options.get("label_smoothing", 0.0)
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none", label_smoothing=smoothing)
        losses = losses + self.options.get("z_loss", 0) * logits.logsumexp(-1) ** 2
        weights = (labels != -100).double() * scored.get("loss_weights", 1)
        totals, counts = (losses * weights * scored.get("token_scales", 1)).sum(1), weights.sum(1)
        return reduce_rows(totals, counts, batch.get("group_id", counts), self.options)

    def perplexity(self, net, rows):
        logits, scored = self._aligned(net, pad(rows))
        return F.cross_entropy(logits.transpose(1, 2), scored["labels"]).exp().item()

    def _aligned(self, net, batch):
        logits = net(batch["input_ids"])[..., :VOCAB]
        if not self.shift:
            return logits, batch
        return logits[:, :-1], {key: values[:, 1:] for key, values in batch.items() if values.ndim == 2}


class AttendingLM(LM):
    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return self.net(input_ids, attention_mask, position_ids)


@dataclass
class Attending(Tokens):
    """The shipped transformer, which keeps packed documents apart."""

    module_class: type = AttendingLM
    learning_rate: float = 1.0

    def build(self):
        return Transformer(vocab_size=VOCAB, width=8, layers=1, heads=2)


def reduce_rows(totals, counts, groups, options):
    """The objective, from each row's summed loss, its count and its group."""
    totals, counts, groups = totals[counts > 0], counts[counts > 0], groups[counts > 0]
    return {
        "token_mean": lambda: totals.sum() / counts.sum(),
        "sequence_mean": lambda: (totals / counts).mean(),
        "sequence_sum": lambda: totals.mean(),
        "group_mean": lambda: torch.stack(
            [totals[groups == group].sum() / counts[groups == group].sum() for group in groups.unique()]
        ).mean(),
        "fixed_length": lambda: totals.mean() / options["fixed_length"],
        "sum": lambda: totals.sum(),
    }[options.get("reduction", "token_mean")]()


def pad(rows):
    def stacked(key):
        values = [row[key] for row in rows]
        return pad_sequence(values, True, _PADDING.get(key, 0)) if values[0].ndim else torch.stack(values)

    return {key: stacked(key) for key in rows[0]}


def row_of(targets, rng, *, prompt=1):
    """A row with this many scored tokens, after some that are not."""
    ids = torch.tensor([rng.randrange(VOCAB) for _ in range(prompt + targets)])
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < prompt, -100)}


def shards_with(*counts, seed=0):
    """One row per microbatch: ``shards_with([1, 9], [4])`` gives rank 0 two microbatches and rank 1 one."""
    rng = random.Random(seed)
    return [[[row_of(count, rng, prompt=2)] for count in rank] for rank in counts]


def ragged_row(rng):
    return row_of(rng.choice([1, 1, 2, 3, 7, 12]), rng, prompt=rng.randint(1, 3))


def weighted_row(rng):
    """A ragged row with every optional key. No weight is a bfloat16 number."""
    row = ragged_row(rng)
    weights = [rng.choice([0, 0.3, 1.7, 1.003]) for _ in row["labels"][:-1]] + [0.9]
    scales = [rng.uniform(-0.5, 2) for _ in weights]
    extras = {"loss_weights": weights, "token_scales": scales, "group_id": rng.choice([3, 7, 2**40])}
    return row | {key: torch.tensor(values) for key, values in extras.items()}


def ragged_shards(ranks, microbatches, *, seed=0, make_row=ragged_row):
    """``microbatches`` is each rank's number, or one number for all."""
    rng = random.Random(seed)
    lengths = [microbatches] * ranks if isinstance(microbatches, int) else microbatches[:ranks]
    return [[[make_row(rng) for _ in range(rng.randint(1, 3))] for _ in range(length)] for length in lengths]
