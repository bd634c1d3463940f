"""Tasks whose rows depend on each other."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

from lit_loss import LossTerm, WindowLossMixin
from tests.harness.tasks import Task, TaskModule


def pair_row(rng):
    values = {name: [rng.gauss(0, 1) for _ in range(4)] for name in ("image", "text")}
    return {name: torch.tensor(row) for name, row in values.items()} | {"has_caption": torch.tensor(rng.random() < 0.6)}


class Towers(nn.Module):
    """Two encoders. The temperature and the layer `mix` are used only inside the loss."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)) for _ in range(2))
        self.mix, self.caption = nn.Linear(3, 3), nn.Linear(3, 4)
        self.log_scale = nn.Parameter(torch.tensor([0.5]))

    def embed(self, batch):
        dtype = self.log_scale.dtype
        return {name: tower(batch[name].to(dtype)) for name, tower in zip(("image", "text"), self.towers, strict=True)}

    def clip(self, features):
        logits = self.log_scale.exp() * self.mix(features["image"]) @ features["text"].T
        places = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, places) + F.cross_entropy(logits.T, places)) / 2

    def caption_errors(self, batch):
        predicted = self.caption(self.towers[0](batch["image"].to(self.log_scale.dtype)))
        return (predicted - batch["text"]).square().mean(1) * batch["has_caption"]


class CLIP(WindowLossMixin, TaskModule):
    def __init__(self, task):
        super().__init__(task, **task.options)

    def row_features(self, batch):
        return self.net.embed(batch)

    def window_loss(self, features):
        return self.net.clip(features)


class CaptioningCLIP(CLIP):
    def loss_counts(self, batch):
        return {"caption": batch["has_caption"].sum()}

    def loss_terms(self, batch):
        return {"caption": LossTerm(self.net.caption_errors(batch).sum(), batch["has_caption"].sum(), coefficient=0.5)}


@dataclass
class Contrastive(Task):
    module_class: type = CLIP
    options: dict = field(default_factory=dict)
    learning_rate: float = 2.0

    def build(self):
        net = Towers()
        if not issubclass(self.module_class, CaptioningCLIP):
            del net.caption
        return net

    def objective(self, net, rows):
        batch = self.collate(rows)
        loss = net.clip(net.embed(batch))
        if hasattr(net, "caption"):
            loss = loss + 0.5 * net.caption_errors(batch).sum() / batch["has_caption"].sum().clamp(min=1)
        return loss
