"""Tasks whose networks see every token of a row, so that any padding that gets through changes the update."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from tests.harness.diffusion import TinyDenoiser, right_padded
from tests.harness.tasks import LM, VOCAB, Tokens, reduce_rows

ON = {"regroup": True}


class NotingLM(LM):
    """Notes the shape of each real microbatch."""

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        if self.training and not self.is_filler:
            self.seen.append(tuple(input_ids.shape))
        return self.net(input_ids, attention_mask, position_ids)


class ShiftsByItself(NotingLM):
    """Each row's last target is the padding after it, as with a padding id that is the end token."""

    def token_batch(self, batch):
        following = F.pad(batch["input_ids"][:, 1:], (0, 1), value=-100)
        return batch | {"labels": following.masked_fill(batch["attention_mask"] == 0, -100)}


@dataclass
class BothWays(Tokens):
    """The reference runs each row by itself, without padding."""

    module_class: type = NotingLM
    options: dict = field(default_factory=ON.copy)
    collate: object = right_padded
    learning_rate: float = 0.5

    def build(self):
        return TinyDenoiser()

    def objective(self, net, rows):
        totals, counts = [], []
        for row in rows:
            logits, start = net(row["input_ids"][None])[0, :, :VOCAB], int(self.shift)
            labels, ones = row["labels"][start:], torch.ones(len(row["labels"]))
            losses = F.cross_entropy(logits[: len(labels)], labels, reduction="none")
            weights = (labels != -100).double() * row.get("loss_weights", ones)[start:]
            totals.append((losses * weights * row.get("token_scales", ones)[start:]).sum())
            counts.append(weights.sum())
        groups = torch.tensor([int(row.get("group_id", 0)) for row in rows])
        return reduce_rows(torch.stack(totals), torch.stack(counts), groups, self.options)


def on_left(rows):
    """Padded on the left, with the label -100 there."""
    batch = right_padded([{key: v.flip(0) if v.ndim else v for key, v in row.items()} for row in rows])
    return {key: values.flip(1) if values.ndim == 2 else values for key, values in batch.items()}


def tokens_in(shapes):
    return sum(rows * width for rows, width in shapes)
