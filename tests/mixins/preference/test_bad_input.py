"""What preferences refuse, on every rank and before the update."""

import lightning as L
import pytest

from lit_loss import DiffusionGRPOMixin, DistillationMixin, MaskedDiffusionMixin, PreferenceMixin, TokenLossMixin
from tests.harness.layouts import ONE_DEVICE, ZERO_3, on
from tests.harness.preferences import PreferenceLM, Preferences, uneven_pairs
from tests.harness.runs import assert_all_raise, evaluate, fit
from tests.harness.tasks import VOCAB, weighted_row
from tests.harness.tasks import ragged_shards as shards_of


class Unpaired(Preferences):
    def collate(self, pairs):
        kept = [pair for pair in pairs if not pair.get("has_no_rejected")]
        return super().collate(pairs) | {"rejected": super().collate(kept)["rejected"]}


class OwnStep(PreferenceLM):
    def validation_step(self, batch):
        return self.normalized_loss(self.loss_terms(batch))


@on(ONE_DEVICE, ZERO_3)
@pytest.mark.parametrize(("start", "kind"), [(fit, PreferenceLM), (evaluate, PreferenceLM), (evaluate, OwnStep)])
def test_sides_with_different_numbers_of_documents_are_refused(layout, start, kind):
    shards = uneven_pairs(layout.ranks)
    shards[0][0][0]["has_no_rejected"] = True
    task = Unpaired(is_packed=layout is ZERO_3, module_class=kind)
    assert_all_raise(start(layout, task, shards, may_fail=True), ValueError, "equally many")


@on(ZERO_3)
def test_a_rejected_label_outside_the_vocabulary_is_raised_on_all_ranks(layout):
    shards = uneven_pairs(2)
    shards[1][0][0]["rejected"]["labels"][-1] = VOCAB
    assert_all_raise(fit(layout, Preferences(), shards, may_fail=True), ValueError, "outside the vocabulary")


def test_a_window_without_a_whole_pair_changes_nothing():
    (outcome,) = fit(ONE_DEVICE, Preferences(), [[uneven_pairs(1)[0][2][:1]]])
    assert outcome.warned("is empty")
    assert outcome.weights[-1].equal(outcome.weights[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preference_loss": "kto"}, "must be one of"),
        ({"beta": 0}, "above 0"),
        ({"token_loss_weight": -1}, "not negative"),
        ({"target_margin": 0.5}, "simpo"),
        ({"label_smoothing": 0.1}, "label_smoothing"),
        ({"reduction": "sequence_mean"}, "token loss alone"),
    ],
)
def test_bad_options_are_refused(options, message):
    assert_all_raise(fit(ONE_DEVICE, Preferences(options), uneven_pairs(1), may_fail=True), ValueError, message)


def test_batches_that_would_be_misread_are_refused():
    pairs = shards_of(1, 1, make_row=lambda rng: {"chosen": weighted_row(rng), "rejected": weighted_row(rng)})
    assert_all_raise(fit(ONE_DEVICE, Preferences(), pairs, may_fail=True), ValueError, "token loss alone")
    task = Preferences()
    task.collate = lambda pairs: Preferences().collate(pairs)["chosen"]
    assert_all_raise(fit(ONE_DEVICE, task, pairs, may_fail=True), ValueError, "pairs=True")


@pytest.mark.parametrize(
    ("mixins", "options"),
    [
        ((TokenLossMixin, PreferenceMixin), {"shift": True}),
        ((MaskedDiffusionMixin, PreferenceMixin), {"mask_token_id": 0}),
        ((PreferenceMixin, DiffusionGRPOMixin), {"mask_token_id": 0}),
    ],
)
def test_it_must_come_before_a_mixin_that_scores_answers(mixins, options):
    with pytest.raises(TypeError, match=r"\(PreferenceMixin, TokenLossMixin, LightningModule\)"):
        type("DPO", (*mixins, L.LightningModule), {})(**options)


def test_a_teacher_that_would_be_ignored_is_refused():
    with pytest.raises(TypeError, match="token_terms"):
        type("DPO", (PreferenceMixin, DistillationMixin, L.LightningModule), {})(shift=True)


def test_a_reference_with_another_vocabulary_is_refused():
    class Wider(PreferenceLM):
        def reference_model(self):
            reference = PreferenceLM(Preferences()).requires_grad_(False)
            reference.vocab_size = VOCAB + 1
            return reference

    outcomes = fit(ONE_DEVICE, Preferences(module_class=Wider), uneven_pairs(1), may_fail=True)
    assert_all_raise(outcomes, ValueError, "vocabulary")
