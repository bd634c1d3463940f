"""Masked diffusion as a task. The reference takes one unpadded row and one block at a time."""

import itertools
import math
from dataclasses import dataclass, field, replace

import lightning as L
import torch
from torch import nn

from lit_loss import MaskedDiffusionMixin
from tests.harness.exactness import FLOAT32, assert_updates
from tests.harness.layouts import ONE_DEVICE
from tests.harness.reference import windows_of
from tests.harness.runs import fit
from tests.harness.tasks import VOCAB, Task, TaskModule, pad, reduce_rows

MASK = VOCAB
# m'(t) as a function of m(t).
SLOPES = {
    "linear": lambda m: 1,
    "cosine": lambda m: math.pi / 2 * math.sqrt(1 - m**2),
    "polynomial": lambda m: 2 * m**0.5,
}


class TinyDenoiser(nn.Module):
    """Two layers that each mix in the mean of what a position may see, so any leak changes the logits."""

    def __init__(self, columns=16, *, is_timed=False, has_bias=True):
        super().__init__()
        self.embedding, self.position = nn.Embedding(16, 6), nn.Embedding(64, 6)
        self.layers = nn.ModuleList([nn.Linear(12, 6), nn.Linear(12, 6)])
        self.head, self.is_timed = nn.Linear(6, columns, has_bias), is_timed

    def forward(self, input_ids, attention_mask=None, position_ids=None, mask_rate=None):
        shares, position_ids = self.layout(input_ids, attention_mask, position_ids)
        hidden = self.embedded(input_ids, position_ids, mask_rate)
        for layer in self.layers:
            hidden = (2 * layer(torch.cat([hidden, shares.to(hidden.dtype) @ hidden], -1))).tanh()
        return 3 * self.head(hidden)

    def layout(self, input_ids, attention_mask, position_ids):
        """The share that each position takes of each other, and the positions."""
        visible = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if visible.ndim == 2:
            position_ids = (visible.cumsum(1) - 1).clamp(min=0) if position_ids is None else position_ids
            documents = ((position_ids == 0) & (visible != 0)).cumsum(1)
            visible = ((documents[:, :, None] == documents[:, None, :]) & (visible != 0)[:, None, :])[:, None]
        shares = visible[:, 0].double()
        return shares / shares.sum(-1, keepdim=True).clamp(min=1), position_ids

    def embedded(self, input_ids, position_ids, mask_rate):
        hidden = self.embedding(input_ids) * (1 + self.position(position_ids))
        return hidden + 4 * mask_rate[..., None].to(hidden.dtype) ** 2 if self.is_timed else hidden


class Denoiser(MaskedDiffusionMixin, TaskModule):
    def __init__(self, task):
        super().__init__(task, **{"mask_token_id": MASK, "vocab_size": VOCAB} | task.options)

    def forward(self, input_ids, attention_mask=None, position_ids=None, mask_rate=None):
        return self.net(input_ids, attention_mask, position_ids, mask_rate)


class NotesNoise(Denoiser):
    def denoise(self, noised_ids, mask_rate, batch):
        if not self.is_filler:
            self.seen.append(((noised_ids == self.mask_token_id).cpu(), mask_rate.cpu()))
        return super().denoise(noised_ids, mask_rate, batch)


class Oracle(MaskedDiffusionMixin, L.LightningModule):
    """Gives the true conditionals of a joint distribution over 4 tokens of 3 kinds."""

    def __init__(self):
        super().__init__(mask_token_id=3)
        self.sequences = torch.tensor(list(itertools.product(range(3), repeat=4)))
        logits = 2 * torch.randn(81, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        self.joint = logits.softmax(0)

    def forward(self, input_ids):
        agrees = ((input_ids[:, None] == self.sequences) | (input_ids[:, None] == 3)).all(-1)
        return torch.einsum("rs,slv->rlv", agrees * self.joint, torch.eye(3).double()[self.sequences]).log()


def right_padded(rows):
    return pad([row | {"attention_mask": torch.ones_like(row["input_ids"])} for row in rows])


def left_padded(rows):
    flipped = right_padded(
        [{key: values.flip(0) if values.ndim else values for key, values in row.items()} for row in rows]
    )
    batch = {key: values.flip(1) if values.ndim == 2 else values for key, values in flipped.items()}
    # Labels that a collator copied from the padded ids must not be scored.
    return batch | {key: batch[key].masked_fill(batch["attention_mask"] == 0, 3) for key in ("input_ids", "labels")}


def packed(rows):
    """Two documents a row."""
    rows = [row | {"position_ids": torch.arange(len(row["input_ids"]))} for row in rows]
    pairs = [rows[start : start + 2] for start in range(0, len(rows), 2)]
    return right_padded(
        [{k: torch.cat([r[k].expand(len(r["labels"])) for r in pair]) for k in pair[0]} for pair in pairs]
    )


@dataclass
class Diffusion(Task):
    options: dict = field(default_factory=dict)
    collate: object = right_padded
    module_class: type = Denoiser
    is_timed: bool = False
    learning_rate: float = 1.0

    def build(self):
        return TinyDenoiser(is_timed=self.is_timed)

    def objective(self, net, rows):
        """Each row also holds the ``masked`` positions and the ``rates`` that it was drawn."""
        totals, counts = self.totals_and_counts(net, rows)
        groups = torch.tensor([int(row.get("group_id", 0)) for row in rows])
        return reduce_rows(totals, counts, groups, self.options)

    def totals_and_counts(self, net, rows):
        totals, counts = [], []
        for row in map(self.on_canvas, rows):
            ones = torch.ones(len(row["labels"]), dtype=torch.float64)
            weights, losses = ones * row.get("loss_weights", 1), []
            for block in self.blocks(row):
                masked, rate = [i for i in block if row["masked"][i]], row["rates"][block[0]].item()
                factors = (weights * row.get("token_scales", 1))[masked]
                if masked:
                    weight = self._weight(len(block), len(masked), rate)
                    losses.append(weight * (self.losses(net, row, masked, rate) * factors).sum())
            totals.append(sum(losses, 0 * net.head.weight.sum()))
            counts.append(weights[[i for block in self.blocks(row) for i in block]].sum())
        return torch.stack(totals), torch.stack(counts)

    def nelbo(self, net, row):
        """By enumeration: the mean over sizes k and subsets of (L / k) times the subset's losses, for each block."""
        row = self.on_canvas(row)
        return sum(
            self.losses(net, row, list(subset), None).sum() / (k * math.comb(len(block), k))
            for block in self.blocks(row)
            for k in range(1, len(block) + 1)
            for subset in itertools.combinations(block, k)
        )

    def losses(self, net, row, masked, rate):
        """The losses at these positions of one block, from a pass over the row as far as that block goes."""
        mask_id, size = self.options.get("mask_token_id", MASK), self.options.get("block_size", 64)
        ids = row["input_ids"][: (masked[0] // size + 1) * size].clone()
        ids[masked] = mask_id
        positions = torch.arange(len(ids))
        blocks = positions // size
        rates = (blocks == blocks[-1]).double() * (rate or 0)
        logits = net(ids[None], (blocks <= blocks[:, None])[None, None], positions[None], rates[None])[0]
        vocabulary = [i for i in range(self.options.get("vocab_size", VOCAB)) if i != mask_id]
        logits = logits[torch.tensor(masked) - self.options.get("shift_logits", False) * 1][:, vocabulary]
        targets = torch.tensor([vocabulary.index(token) for token in row["input_ids"][masked].tolist()])
        smoothing = self.options.get("label_smoothing", 0.0)
        losses = nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return losses + self.options.get("z_loss", 0) * logits.logsumexp(-1) ** 2

    def blocks(self, row):
        """The positions that may be masked, by block."""
        first, size = int(self.options.get("shift_logits", False)), self.options.get("block_size", 64)
        positions = [i for i, label in enumerate(row["labels"].tolist()) if label != -100 and i >= first]
        return [list(block) for _, block in itertools.groupby(positions, lambda i: i // size)]

    def on_canvas(self, row):
        scored = [i for block in self.blocks(row) for i in block]
        if "end_token_id" not in self.options or not scored:
            return row
        last, missing = scored[-1], 0
        if "canvas_length" in self.options:
            missing = self.options["canvas_length"] - len(scored)
        elif row["labels"][last] == self.options["end_token_id"]:
            missing = -(last + 1) % self.options["block_size"]

        def extended(key, values):
            value = self.options["end_token_id"] if key in ("input_ids", "labels") else values[last]
            return torch.cat([values[: last + 1], values.new_full((missing,), value), values[last + 1 :]])

        return {k: extended(k, v) if v.ndim and k not in ("masked", "rates") else v for k, v in row.items()}

    def _weight(self, length, masked, rate):
        if self.options.get("biased_flat_weights"):
            return 1
        if self.options.get("estimator", "count") == "count":
            return length / masked
        return SLOPES[self.options.get("schedule", "linear")](rate) / rate


def with_noise(task, windows, **arguments):
    """Each window's rows, with the noise that they get as one batch on one device."""
    one_batch = replace(task, module_class=NotesNoise, collate=right_padded)
    (outcome,) = fit(ONE_DEVICE, one_batch, [windows], **arguments)
    return [
        [row | {"masked": masked, "rates": rates} for row, masked, rates in zip(rows, *noise, strict=True)]
        for rows, noise in zip(windows, outcome.result, strict=True)
    ]


def assert_exact_with_noise(layout, task, shards, accumulation, *, epochs=1, clip=None, tolerance=FLOAT32, **arguments):
    """Each update is the reference's, under the masks that the window's rows get when they are not split at all."""
    windows = with_noise(task, [rows[::-1] for rows in windows_of(shards, accumulation)] * epochs, **arguments)
    arguments |= {"accumulate_grad_batches": accumulation, "max_epochs": epochs, "gradient_clip_val": clip}
    outcomes = fit(layout, task, shards, **arguments)
    assert_updates(outcomes, task, windows, clip=clip, tolerance=tolerance)
    return outcomes
