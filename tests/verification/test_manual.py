"""Modules that run their own optimizers."""

import random

import pytest

import lit_loss
from lit_loss.testing import assert_exact
from tests.harness.layouts import DDP, ONE_DEVICE
from tests.harness.tasks import pad
from tests.loops.test_manual import GAN, AlternatingGAN, ClippingLM, Game, ManualLM, every, gan_row
from tests.verification.subjects import verify

pytestmark = pytest.mark.usefixtures("pooled")

_rng = random.Random(0)
ROWS = [gan_row(_rng) for _ in range(47)]


def verify_game(module_class=GAN, options=None, *, layout=ONE_DEVICE, **arguments):
    arguments = {"batch_size": 2, "accumulate_grad_batches": 3} | arguments | layout.trainer_arguments()
    return lit_loss.verify(Game(module_class, options or {}).module, ROWS, collate_fn=pad, **arguments)


def test_one_optimizer_passes_with_its_own_clipping():
    report = verify(ClippingLM)
    assert report.ok, report
    rows = {check.name: check.rows for check in report.checks}
    assert rows["full window"] == rows["clipped window"] == 6
    assert "val_loss" in rows


@pytest.mark.parametrize(("module_class", "accumulation"), [(GAN, 3), (AlternatingGAN, 1)])
def test_a_gan_passes_on_two_ranks(module_class, accumulation):
    report = verify_game(module_class, every(accumulation), layout=DDP, accumulate_grad_batches=accumulation)
    assert report.ok, report
    assert f"W = 2, K = {accumulation}" in report.layout
    assert not any("did not move" in note for note in report.notes)


def test_the_harness_chooses_the_accumulation():
    assert_exact(Game(GAN, every(7)).module, ROWS, collate_fn=pad)


def test_a_fault_in_one_of_two_losses_is_found_in_its_parameters():
    class DividesTheCritics(GAN):
        def normalized_loss(self, terms):
            return super().normalized_loss(terms) / (self.microbatches_per_window if "critic" in terms else 1)

    check = verify_game(DividesTheCritics).checks[0]
    assert check.verdict == "failed"
    assert [(p.name.split(".")[1], round(p.norm_ratio, 3)) for p in check.worst_parameters] == [("critic", 0.333)] * 3


def test_a_bare_optimizer_is_no_accumulation_but_a_count_of_ones_own_is():
    class Bare(ManualLM):
        def update(self, optimizer):
            super().update(optimizer.optimizer)

    class Counts(ManualLM):
        def update(self, optimizer):
            if self.trainer.is_last_batch:
                super().update(optimizer)

    assert verify(Bare).ok
    assert "`if self.ends_window`" in verify(Counts).diagnoses["manual accumulation"]


def test_two_different_accumulations_are_refused():
    with pytest.raises(ValueError, match="microbatches_per_window=4, so give verify that"):
        verify_game(GAN, every(4), accumulate_grad_batches=1)
