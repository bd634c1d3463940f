"""Bad input names its cause. Only the last rank gets it, and every rank must raise before any update."""

import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy

from lit_loss import ExactDeepSpeedStrategy, KeyedCount, LossTerm, NormalizedLossMixin, TokenLossMixin
from tests.harness.layouts import DDP, ONE_DEVICE, SMALL_BUCKETS, STOCK_DDP, ZERO_2, ZERO_3, Layout, on
from tests.harness.linear import Linear, LinearLoss
from tests.harness.runs import assert_all_raise, evaluate, fit, loader_of, run
from tests.harness.tasks import LM, VOCAB, StockLM, Tokens, pad, ragged_shards

SOME = (ONE_DEVICE, DDP, ZERO_2, ZERO_3)


def without(*keys):
    return lambda batch: {key: value for key, value in batch.items() if key not in keys}


def with_label(value):
    return lambda batch: batch | {"labels": batch["labels"].index_fill(1, torch.tensor([1]), value)}


def with_key(key, make):
    return lambda batch: batch | {key: make(batch["labels"])}


BAD_BATCHES = {
    "no_inputs": (without("input_ids"), ValueError, "no `input_ids`"),
    "no_targets": (lambda batch: {"text": batch["input_ids"]}, ValueError, "its keys are ['text']"),
    "tuple": (lambda batch: tuple(batch.values()), TypeError, "`token_batch`"),
    "label_too_high": (with_label(VOCAB), ValueError, "hold 11, which is outside the vocabulary of 11"),
    "label_negative": (with_label(-1), ValueError, "hold -1, which is outside the vocabulary"),
    "labels_longer": (
        with_key("labels", lambda labels: labels.repeat(1, 2)),
        ValueError,
        "one row of logits per label",
    ),
    "labels_flat": (with_key("labels", torch.flatten), ValueError, "[rows, length]"),
    "labels_float": (with_key("labels", torch.Tensor.float), ValueError, "integer token ids"),
    "labels_list": (with_key("labels", torch.Tensor.tolist), TypeError, "must be a tensor"),
    "mask_shape": (with_key("attention_mask", lambda labels: labels.repeat(1, 2)), ValueError, "`attention_mask` has"),
    "weights_shape": (with_key("loss_weights", lambda _: torch.ones(9, 99)), ValueError, "`loss_weights` has shape"),
    "weights_negative": (
        with_key("loss_weights", lambda labels: -torch.ones(labels.shape)),
        ValueError,
        "token_scales",
    ),
}


def run_with_a_bad_batch(layout, spoil, stage, task=None):
    task, shards = task or Tokens(), ragged_shards(layout.ranks, 2)

    def script(trainer, rank):
        batches = [pad(rows) for rows in shards[rank]]
        if rank == layout.ranks - 1:
            batches[0] = spoil(batches[0])
        getattr(trainer, stage)(task.module(), loader_of(batches))

    outcomes = run(layout, script, may_fail=True, accumulate_grad_batches=2, use_distributed_sampler=False)
    assert not any(outcome.updates for outcome in outcomes)
    return outcomes


@on(*SOME)
@pytest.mark.parametrize("stage", ["fit", "validate"])
@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_a_bad_batch_raises_on_every_rank(layout, stage, fault):
    spoil, kind, text = BAD_BATCHES[fault]
    assert_all_raise(run_with_a_bad_batch(layout, spoil, stage), kind, text)


@on(*SOME)
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_without_vocab_size_labels_are_checked_against_the_logits(layout, stage):
    class Unstated(LM):
        def setup(self, stage):
            self.vocab_size = None

    outcomes = run_with_a_bad_batch(layout, with_label(VOCAB), stage, Tokens(Unstated))
    assert_all_raise(outcomes, ValueError, "outside the vocabulary of 11")


def fit_with_counts(layout, announced, found):
    """The last rank's first microbatch announces and finds these counts. All others are in order."""

    class Miscounts(LinearLoss):
        def loss_counts(self, batch):
            return announced if batch["slots"][0] == 1 else {"items": 1}

        def loss_terms(self, batch):
            count = found if batch["slots"][0] == 1 else 1
            return {"items": LossTerm(self.net(batch["slots"]).sum(), count)}

    shards = [[[(0, 1.0)], [(0, 1.0)]]] * (layout.ranks - 1) + [[[(1, 1.0)], [(0, 1.0)]]]
    outcomes = fit(layout, Linear(module_class=Miscounts), shards, accumulate_grad_batches=2, may_fail=True)
    assert not any(outcome.updates for outcome in outcomes)
    return outcomes


@on(*SOME)
@pytest.mark.parametrize(
    ("announced", "found", "kind", "text"),
    [
        ({"items": 3}, 4, ValueError, "Term 'items' has count 4, but `loss_counts` announced 3"),
        ({"items": 2**30}, 2**30 + 1, ValueError, "has count 1073741825, but `loss_counts` announced 1073741824"),
        ({"item": 1}, 1, ValueError, "Term 'item' has count 0, but `loss_counts` announced 1"),
        ({}, 1, ValueError, "Term 'items' has count 1, but `loss_counts` announced 0"),
        ({"items": -2}, -2, ValueError, "Term 'items' has count -2"),
        ({"items": 1}, -2, ValueError, "Term 'items' has count -2"),
        ({"items": float("nan")}, 1, ValueError, "must be finite"),
        ({"items": None}, None, ValueError, "a plain sum"),
        ({"items": torch.ones(2)}, 2, ValueError, "must be a scalar"),
        (3, 3, TypeError, "must map each term's name"),
    ],
)
def test_a_bad_count_raises_on_every_rank(layout, announced, found, kind, text):
    assert_all_raise(fit_with_counts(layout, announced, found), kind, text)


def assert_training_step_is_refused(layout, module_class):
    outcomes = fit(layout, Tokens(module_class), ragged_shards(layout.ranks, 2), may_fail=True)
    assert_all_raise(outcomes, RuntimeError, f"{module_class.__name__}.training_step", "normalized_loss")
    assert not any(outcome.updates for outcome in outcomes)


@on(*SOME)
def test_a_training_step_that_never_calls_normalized_loss_is_refused(layout):
    class OwnMean(LM):
        training_step = StockLM.training_step

    assert_training_step_is_refused(layout, OwnMean)


@on(*SOME)
def test_a_training_step_that_returns_none_on_one_rank_is_refused(layout):
    class Skips(LM):
        def training_step(self, batch):
            loss = super().training_step(batch)
            return None if self.global_rank == layout.ranks - 1 else loss

    assert_training_step_is_refused(layout, Skips)


@on(*SOME)
def test_a_training_step_that_calls_normalized_loss_but_returns_its_own_mean_is_refused(layout):
    class KeepsItsMean(LM):
        def training_step(self, batch):
            terms = self.loss_terms(batch)
            loss = self.normalized_loss(terms)
            return terms["tokens"].local_value() if self.global_rank == layout.ranks - 1 else {"loss": loss + 0}

    assert_training_step_is_refused(layout, KeepsItsMean)


@pytest.mark.parametrize(
    ("shift", "key", "is_warned"), [(False, "tags", True), (True, "targets", True), (True, "other", False)]
)
def test_labels_under_another_name_are_warned_of(shift, key, is_warned):
    def rename(batch):
        return {"input_ids": batch["input_ids"], key: batch["labels"]}

    def script(trainer, rank):
        trainer.fit(Tokens(shift=shift).module(), loader_of([rename(pad(ragged_shards(1, 1)[0][0]))]))

    assert run(ONE_DEVICE, script)[0].warned("has no `labels`") == is_warned


def test_a_step_that_takes_the_iterator_is_refused():
    class Iterates(LM):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    with pytest.raises(ValueError, match="prepare_window"):
        fit(ONE_DEVICE, Tokens(Iterates), ragged_shards(1, 1))


@pytest.mark.parametrize("train_or_evaluate", [fit, evaluate])
@pytest.mark.parametrize(
    ("layout", "advice"),
    [(STOCK_DDP, '"exact_ddp"'), (Layout("stock", 2, DeepSpeedStrategy, SMALL_BUCKETS), '"exact_deepspeed_stage_2"')],
    ids=["ddp", "deepspeed"],
)
def test_a_stock_strategy_is_refused_with_the_name_of_ours(layout, advice, train_or_evaluate):
    outcomes = train_or_evaluate(layout, Tokens(), ragged_shards(2, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, "stock", advice)


def test_a_missing_deepspeed_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ModuleNotFoundError, match=r"not installed.*\[deepspeed\]"):
        ExactDeepSpeedStrategy()
    with pytest.raises(ModuleNotFoundError, match=r"not installed.*\[deepspeed\]"):
        L.Trainer(strategy="exact_deepspeed_stage_2", accelerator="cpu")


def test_shift_has_no_default():
    class Unshifted(TokenLossMixin, L.LightningModule):
        pass

    with pytest.raises(TypeError, match="shift"):
        Unshifted()


@pytest.mark.parametrize("mixin", [TokenLossMixin, NormalizedLossMixin])
def test_a_mixin_listed_after_the_lightning_module_is_refused(mixin):
    with pytest.raises(TypeError, match=rf"class Late\({mixin.__name__}, LightningModule\)"):
        type("Late", (L.LightningModule, mixin), {})


def test_a_module_with_a_mixin_inside_one_without_is_refused():
    class Outer(StockLM):
        def __init__(self, task):
            super().__init__(task)
            self.inner = LM(task)

        def training_step(self, batch):
            return self.inner.training_step(batch)

    with pytest.raises(RuntimeError, match="Give the outer module the mixin"):
        fit(ONE_DEVICE, Tokens(Outer), ragged_shards(1, 1))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"reduction": "mean"}, "reduction must be one of"),
        ({"reduction": "fixed_length"}, "fixed_length is None"),
        ({"fixed_length": 8}, "reduction is 'token_mean'"),
        ({"reduction": "fixed_length", "fixed_length": 0}, "at least 1"),
        ({"reduction": "group_mean"}, "needs `group_id`"),
        ({"label_smoothing": 1.5}, "between 0 and 1"),
        ({"z_loss": -1.0}, "must not be negative"),
        ({"on_nonfinite": "ignore"}, '"raise" or "skip"'),
        ({"full_precision_keys": "weights"}, "a list of keys"),
    ],
)
def test_a_bad_option_is_refused_before_the_first_update(options, text):
    (outcome,) = outcomes = fit(ONE_DEVICE, Tokens(options=options), ragged_shards(1, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, text)
    assert not outcome.updates


def test_a_vocabulary_wider_than_the_logits_is_refused():
    with pytest.raises(ValueError, match="vocab_size is 11, but the logits have only 8 columns"):
        fit(ONE_DEVICE, Tokens(columns=8), ragged_shards(1, 1))


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (lambda: LossTerm(1.0, 1), TypeError, "must be a tensor"),
        (lambda: LossTerm(torch.ones(3), 3), ValueError, "Sum the loss"),
        (lambda: LossTerm(torch.ones(()), "3"), TypeError, "must be a number"),
        (lambda: KeyedCount(torch.arange(2), torch.ones(3)), ValueError, "one shape"),
        (lambda: KeyedCount(torch.ones(2), torch.ones(2)), ValueError, "must be integers"),
        (lambda: Linear().module().normalized_loss(torch.ones(())), TypeError, "LossTerms by name"),
    ],
)
def test_a_malformed_term_is_refused(make, kind, text):
    with pytest.raises(kind, match=text):
        make()
