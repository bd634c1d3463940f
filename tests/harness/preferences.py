"""Preferences as a task. A row is a pair of rows of tokens, and the reference scores each answer by itself."""

import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from lit_loss import TokenLossMixin
from lit_loss.data import collate_packed, collate_padded
from lit_loss.mixins.preference import PreferenceMixin
from lit_loss.models.small import SmallModule
from lit_loss.models.transformer import Transformer
from tests.harness.tasks import VOCAB, Task, TaskModule, ragged_row, ragged_shards, row_of

SIDES = ("chosen", "rejected")


def pair_of(rng):
    return {side: ragged_row(rng) for side in SIDES}


def uneven_pairs(ranks, seed=0):
    """Rank 0 has a microbatch without pairs and a pair with nothing to score on one side. Rank 1 runs out."""
    shards = ragged_shards(ranks, [4, 1], seed=seed, make_row=pair_of)
    shards[0][1] = []
    unscored = row_of(0, random.Random(seed), prompt=3)
    shards[0][2].insert(0, {"chosen": shards[0][0][0]["chosen"], "rejected": unscored})
    shards[0][0].append({"chosen": unscored, "rejected": shards[0][0][0]["rejected"]})
    return shards


def collate_pairs(pairs, collate=collate_padded):
    return {side: collate([pair[side] for pair in pairs]) for side in SIDES}


def answer_log_probs(logits_of, row):
    labels = row["labels"][1:]
    return -F.cross_entropy(logits_of(row["input_ids"][None])[0, :-1], labels, reduction="none")[labels != -100]


def plain_values(policy, reference, pairs, *, preference_loss="dpo", beta=0.1, target_margin=0, token_loss_weight=0):
    """All that is reported of these pairs, from two functions that give logits."""
    rewards, chosen_tokens = [], []
    for pair in pairs:
        own = [answer_log_probs(policy, pair[side]) for side in SIDES]
        chosen_tokens.append(own[0])
        if len(own[0]) and len(own[1]):
            if preference_loss != "simpo":
                own = [ours - answer_log_probs(reference, pair[s]).detach() for ours, s in zip(own, SIDES, strict=True)]
            rewards.append(beta * torch.stack([o.sum() if preference_loss == "dpo" else o.mean() for o in own]))
    chosen, rejected = torch.stack(rewards).T
    margins, nats = chosen - rejected, -torch.cat(chosen_tokens).mean()
    losses = ((margins - 0.5) / beta) ** 2 if preference_loss == "ipo" else F.softplus(target_margin - margins)
    return {
        "loss": losses.mean() + token_loss_weight * nats,
        "preference": losses.mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
        "margin": margins.mean(),
        "accuracy": (margins > 0).double().mean(),
        "perplexity": nats.exp(),
    }


class PreferenceLM(PreferenceMixin, TokenLossMixin, TaskModule, SmallModule):
    def __init__(self, task):
        super().__init__(task, shift=True, vocab_size=VOCAB, **task.options)


@dataclass
class Preferences(Task):
    """The shipped transformer, which runs in every layout."""

    options: dict = field(default_factory=lambda: {"beta": 0.5})
    is_packed: bool = False
    learning_rate: float = 0.3
    module_class: type = PreferenceLM

    def build(self):
        return Transformer(vocab_size=VOCAB, width=16, layers=1, heads=4)

    def reference(self):
        return self.network()

    def collate(self, pairs):
        return collate_pairs(pairs, collate_packed if self.is_packed else collate_padded)

    def values(self, net, pairs):
        start = self.reference().double()
        return plain_values(lambda i: net(i)[..., :VOCAB], lambda i: start(i)[..., :VOCAB], pairs, **self.options)

    def objective(self, net, pairs):
        return self.values(net, pairs)["loss"]
