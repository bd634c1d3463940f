"""Rows in slices: what each rank holds, fractional microbatches, and what is refused."""

import random

import pytest
import torch
import torch.nn.functional as F

from lit_loss import LossTerm
from lit_loss.data import TextDataModule
from tests.harness.exactness import assert_exact
from tests.harness.layouts import DATA_SEQUENCE, DATA_TENSOR, FSDP, ONE_DEVICE, SEQUENCE, model_parallel, on
from tests.harness.linear import Linear
from tests.harness.parallel import Fused, FusedLM, ShippedTokens
from tests.harness.runs import assert_all_raise, evaluate, fit, flat_weights, run
from tests.harness.tasks import Tokens, pad, ragged_row, ragged_shards, row_of, shards_with

_rng = random.Random(0)
ROWS = [ragged_row(_rng) for _ in range(7)]


class NotesSlices(FusedLM):
    def hidden_states(self, batch):
        self.seen.append({key: batch[key].tolist() for key in ("input_ids", "position_ids") if key in batch})
        return super().hidden_states(batch)


def test_a_slice_with_no_targets_beside_one_with_all_eight():
    shards = [[[row_of(8, random.Random(0), prompt=10)]]]
    ids, task = shards[0][0][0]["input_ids"].tolist(), Fused(NotesSlices)
    first, second = assert_exact(SEQUENCE, task, shards, 1)
    assert first.result == [{"input_ids": [ids[:9]], "position_ids": [list(range(9))]}]
    assert second.result == [{"input_ids": [ids[9:]], "position_ids": [list(range(9, 18))]}]
    assert first.updates[0]["train_tokens_seen"] == 8
    (expected,) = evaluate(ONE_DEVICE, task, shards)
    assert [outcome.result for outcome in evaluate(SEQUENCE, task, shards)] == [pytest.approx(expected.result)] * 2


def test_deepspeeds_ulysses_can_be_the_attention():
    class Ulysses(ShippedTokens.module_class):
        def hidden_states(self, batch):
            import deepspeed
            from deepspeed.sequence.layer import DistributedAttention

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            deepspeed.init_distributed("gloo")

            def causal(*parts):  # its layout is [rows, length, heads, head_width]
                return F.scaled_dot_product_attention(*(p.transpose(1, 2) for p in parts), is_causal=True).transpose(
                    1, 2
                )

            def attention(*parts):
                engine = DistributedAttention(causal, batch["sequence_slice"].group, gather_idx=1)
                return engine(*(part.transpose(1, 2).contiguous() for part in parts), 0).transpose(1, 2)

            return self.net._hidden(batch["input_ids"], batch["position_ids"], attention)

    assert_exact(SEQUENCE, ShippedTokens(Ulysses), ragged_shards(1, 2), 2)


class WithPenalty(FusedLM):
    is_summed = True

    def hidden_states(self, batch):
        hidden, part = super().hidden_states(batch), batch["sequence_slice"]
        total = (hidden.square().sum(-1) * part.take(part.whole["labels"] >= 0)).sum()
        self.penalty = part.sum(total) if self.is_summed else total
        return hidden

    def loss_counts(self, batch):
        return super().loss_counts(batch) | {"size": (batch["labels"] >= 0).sum()}

    def loss_terms(self, batch):
        return super().loss_terms(batch) | {"size": LossTerm(self.penalty, (batch["labels"] >= 0).sum())}


class Penalized(Fused):
    def objective(self, net, rows):
        batch, seen = pad(rows), []
        with net.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return super().objective(net, rows) + seen[0].square().sum(-1)[batch["labels"] >= 0].mean()


def test_a_term_of_a_slices_activations_is_exact_when_summed_and_refused_when_not():
    shards, unsummed = shards_with([7, 2]), Fused(type("Unsummed", (WithPenalty,), {"is_summed": False}))
    assert_exact(SEQUENCE, Penalized(WithPenalty), shards, 2)
    for stage in (fit, evaluate):
        assert_all_raise(stage(SEQUENCE, unsummed, shards, may_fail=True), ValueError, "'size'", "sequence_slice.sum")


def test_a_lone_row_may_carry_a_strided_value():
    class Strided(Fused):
        def collate(self, rows):
            return (batch := pad(rows)) | {"sample_id": batch["input_ids"][:, 0]}

    assert_exact(SEQUENCE, Strided(), shards_with([3]), 1)


def train_on_text(layout, *, may_fail=False, **options):
    def script(trainer, _):
        module = Fused(NotesSlices, learning_rate=0.5).module()
        data = TextDataModule(dataset=ROWS, val_dataset=ROWS[:3], test_fraction=0, **options)
        trainer.fit(module, data)
        return flat_weights(module), [len(seen["input_ids"]) for seen in module.seen], trainer.accumulate_grad_batches

    return run(layout, script, may_fail=may_fail)


@pytest.mark.parametrize(
    ("layout", "batch_size", "rows", "accumulation"),
    [(SEQUENCE, 0.5, 1, 4), (SEQUENCE, 1, 2, 2), (DATA_SEQUENCE, 0.5, 1, 2), (DATA_TENSOR, 1.0, 1, 2)],
    ids=["half", "whole", "half_on_four", "replicas"],
)
def test_half_a_row_is_one_over_two_ranks_and_the_global_batch_stays_whole(layout, batch_size, rows, accumulation):
    (expected,) = train_on_text(ONE_DEVICE, batch_size=4, global_batch_size=4)
    for outcome in train_on_text(layout, batch_size=batch_size, global_batch_size=4):
        torch.testing.assert_close(outcome.result[0], expected.result[0], rtol=0, atol=1e-6)
        assert (max(outcome.result[1]), outcome.result[2]) == (rows, accumulation)
        assert outcome.updates[-1]["train_tokens_seen"] == expected.updates[-1]["train_tokens_seen"]
        assert outcome.validations[-1]["val_loss"] == pytest.approx(expected.validations[-1]["val_loss"])


@pytest.mark.parametrize(
    ("layout", "batch_size", "valid"),
    [
        (ONE_DEVICE, 0.5, "are 1, 2, 3"),
        (FSDP, 0.5, "are 1, 2, 3"),
        (SEQUENCE, 0.25, "are 0.5, which"),
        (SEQUENCE, 1.5, "are 0.5, which"),
        (model_parallel("four", sequence=4), 0.5, "are 0.25, which"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_fraction_that_does_not_fit_is_refused_before_training(layout, batch_size, valid):
    outcomes = train_on_text(layout, batch_size=batch_size, may_fail=True)
    assert_all_raise(outcomes, ValueError, f"batch_size={batch_size}", valid)
    assert not any(outcome.weights for outcome in outcomes)


@on(SEQUENCE)
@pytest.mark.parametrize(
    ("task", "shards", "message"),
    [
        (Tokens(), ragged_shards(1, 1), "did not attend across the slices"),
        (Linear(), [[[(0, 1.0)]]], "Only TokenLossMixin and MaskedDiffusionMixin"),
    ],
    ids=["network", "mixin"],
)
def test_a_module_that_knows_nothing_of_slices_is_refused(layout, task, shards, message):
    assert_all_raise(fit(layout, task, shards, may_fail=True), ValueError, message)


def test_heads_that_the_ranks_cannot_share_are_refused():
    outcomes = fit(model_parallel("four", sequence=4), Fused(), ragged_shards(1, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, "6 heads", "sequence_parallel_size=4")
