"""Preferences over diffusion as a task. The reference scores each answer by itself, under masks that it is given."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from lit_loss import MaskedDiffusionMixin, PreferenceMixin
from tests.harness.diffusion import Denoiser, Diffusion, NotesNoise, right_padded
from tests.harness.exactness import assert_updates
from tests.harness.layouts import ONE_DEVICE
from tests.harness.preferences import SIDES, collate_pairs
from tests.harness.reference import windows_of
from tests.harness.runs import fit
from tests.harness.tasks import Task


class VRPO(Denoiser, PreferenceMixin, MaskedDiffusionMixin):
    pass


class NotesPairNoise(NotesNoise, VRPO):
    pass


@dataclass
class DiffusionPreferences(Task):
    options: dict = field(default_factory=dict)
    collate_side: object = right_padded
    module_class: type = VRPO
    learning_rate: float = 1.0

    def build(self):
        return Diffusion(is_timed=True).build()

    def reference(self):
        return self.network()

    def collate(self, pairs):
        return collate_pairs(pairs, self.collate_side) if pairs else collate_pairs([])

    def objective(self, net, pairs):
        """Each side of a pair is a list of its row under each draw, which the model and the reference both score."""
        plain, start = Diffusion(self.options), self.reference().double().requires_grad_(False)
        losses, nats, tokens = [], 0, 0
        for pair in pairs:
            own, counts = zip(*(plain.totals_and_counts(net, pair[side]) for side in SIDES), strict=True)
            at_start = [plain.totals_and_counts(start, pair[side])[0] for side in SIDES]
            nats, tokens = nats + own[0].mean(), tokens + counts[0][0]
            if counts[0][0] and counts[1][0]:
                chosen, rejected = (theirs.mean() - ours.mean() for ours, theirs in zip(own, at_start, strict=True))
                losses.append(F.softplus(-self.options.get("beta", 0.1) * (chosen - rejected)))
        return torch.stack(losses).mean() + self.options.get("token_loss_weight", 0) * nats / tokens


def pairs_with_noise(task, windows):
    """Each window's pairs, with the noise that the model gets for them as one batch on one device."""
    one_batch = DiffusionPreferences(task.options, module_class=NotesPairNoise)
    (outcome,) = fit(ONE_DEVICE, one_batch, [windows])
    draws = task.options.get("train_draws", 1)
    assert len(outcome.result) == 4 * draws * len(windows)  # two sides, for the model and for the reference

    def drawn(window, side, place):
        first = (4 * window + SIDES.index(side)) * draws
        noises = outcome.result[first : first + draws]
        return [windows[window][place][side] | {"masked": m[place], "rates": r[place]} for m, r in noises]

    return [
        [{side: drawn(window, side, place) for side in SIDES} for place in range(len(pairs))]
        for window, pairs in enumerate(windows)
    ]


def assert_exact_on_pairs(layout, task, shards, accumulation, **arguments):
    windows = pairs_with_noise(task, [pairs[::-1] for pairs in windows_of(shards, accumulation)])
    outcomes = fit(layout, task, shards, accumulate_grad_batches=accumulation, **arguments)
    assert_updates(outcomes, task, windows)
    return outcomes
