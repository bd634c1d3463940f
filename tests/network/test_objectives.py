"""An objective that is written with public names only: the manual's, on every engine."""

import copy
from dataclasses import dataclass

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

from lit_loss import LossTerm, NormalizedLossMixin, TokenLossMixin
from lit_loss.models import DiffusionLM
from lit_loss.network import FrozenReference, run_network
from tests.harness.docs import blocks_in
from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.layouts import DATA_TENSOR, ENGINES, FSDP, ONE_DEVICE, SEQUENCE, TENSOR, ZERO_3, on
from tests.harness.parallel import FusedLM
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import assert_all_raise, evaluate, fit
from tests.harness.tasks import VOCAB, Task, TaskModule, TinyLM, Tokens, pad, ragged_shards, shards_with, weighted_row

MANUAL = blocks_in("python")["objectives#writing-an-objective-over-tokens"]
COLUMNS = 16  # of which the last are padding


class Body(TaskModule):
    vocab_size = VOCAB
    hidden_states, output_head = FusedLM.hidden_states, FusedLM.output_head
    tensor_parallel_plan = FusedLM.tensor_parallel_plan


class WholeLogits(TaskModule):
    vocab_size = VOCAB
    tensor_parallel_plan = FusedLM.tensor_parallel_plan

    def forward(self, input_ids):
        return self.net(input_ids)


def other_network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return TinyLM(COLUMNS).requires_grad_(False)


@dataclass
class Anchored(Task):
    bases: tuple = (Body,)

    def build(self):
        return TinyLM(COLUMNS)

    def module(self):
        options = {"shift": True} if issubclass(self.bases[0], TokenLossMixin) else {}
        module = type("LM", (MANUAL.definitions().AnchoredLossMixin, *self.bases), {})(self, **options)
        module.reference = FrozenReference(other_network())
        return module

    def objective(self, net, rows):
        batch = pad(rows)
        labels = batch["labels"][:, 1:]
        own, other = (
            F.cross_entropy(model(batch["input_ids"])[:, :-1, :VOCAB].mT, labels, reduction="none")
            for model in (net, other_network().double())
        )
        return (own + 0.1 * (own - other).square()).sum() / (labels != -100).sum()


def uneven(layout):
    """With a microbatch that scores nothing, and a rank that runs out."""
    return shards_with([3, 0, 5, 2], [4])[: layout.ranks]


@on(*ENGINES, TENSOR, DATA_TENSOR)
def test_the_manuals_objective_is_exact(layout):
    assert_exact(layout, Anchored(), uneven(layout), 2)
    expected = Anchored().objective(network_at(Anchored()), rows_of(uneven(layout))).item()
    assert evaluate(layout, Anchored(), uneven(layout))[0].result["val_loss"] == pytest.approx(expected)


@on(ONE_DEVICE, ZERO_3, TENSOR)
def test_it_is_exact_on_whole_logits(layout):
    assert_exact(layout, Anchored((WholeLogits,)), uneven(layout), 2)


@on(SEQUENCE)
def test_it_is_exact_on_slices_of_the_rows(layout):
    assert_exact(layout, Anchored((TokenLossMixin, Body)), uneven(layout), 2)


@on(FSDP)
def test_it_is_exact_with_the_head_inside_a_unit_of_the_users(layout):
    class OwnUnit(Body):
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    assert_exact(layout, Anchored((OwnUnit,)), uneven(layout), 2)


@on(ZERO_3, FSDP)
def test_a_reference_that_the_engine_shards_scores_as_a_whole_one(layout):
    class Sharded(Anchored):
        def module(self):
            module = super().module()
            module.frozen = Body(self).requires_grad_(False)
            module.frozen.net = other_network()
            module.reference = FrozenReference(module.frozen)
            return module

    shards = uneven(layout)
    first = fit(layout, Sharded(), shards, accumulate_grad_batches=2)[0].updates[0]
    expected = Anchored().objective(network_at(Anchored()), windows_of(shards, 2)[0]).item()
    assert first["train_loss"] == pytest.approx(expected, rel=1e-5)


def test_the_reference_follows_a_true_precision_and_is_not_saved():
    task, shards = Anchored(), uneven(ONE_DEVICE)
    outcomes = fit(ONE_DEVICE, task, shards, accumulate_grad_batches=2, precision="64-true")
    assert_updates(outcomes, task, windows_of(shards, 2), tolerance=1e-10)
    assert all(name.startswith("net.") for name in task.module().state_dict())


class Weighted(NormalizedLossMixin, Body):
    def loss_counts(self, batch):
        return {"tokens": (batch["loss_weights"] * (batch["labels"] != -100)).sum()}

    def loss_terms(self, batch):
        weights = batch["loss_weights"] * batch["token_scales"]
        total = run_network(self, batch).cross_entropy(batch["labels"], token_weights=weights)
        return {"tokens": LossTerm(total, self.loss_counts(batch)["tokens"])}


@on(ONE_DEVICE, ZERO_3, FSDP, TENSOR)
def test_the_fused_cross_entropy_is_exact(layout):
    shards = ragged_shards(layout.ranks, [3, 1], make_row=weighted_row)
    assert_exact(layout, Tokens(Weighted, shift=False, columns=COLUMNS), shards, 2)


@on(ZERO_3)
def test_one_ranks_target_outside_the_vocabulary_is_raised_on_all(layout):
    shards = shards_with([3], [4])
    shards[1][0][0]["labels"][-1] = VOCAB
    outcomes = fit(layout, Anchored(), shards, may_fail=True)
    assert_all_raise(outcomes, ValueError, "outside the vocabulary")
    assert all(len(outcome.weights) == 1 for outcome in outcomes)


def test_smoothing_is_in_the_cross_entropy_but_not_in_the_log_probs():
    module, ids = Tokens(FusedLM, {"label_smoothing": 0.2}).module(), torch.tensor([[1, 2, 3]])
    output, logits = run_network(module, {"input_ids": ids}), module.net(ids).mT
    torch.testing.assert_close(output.log_probs(ids), -F.cross_entropy(logits, ids, reduction="none"))
    expected = F.cross_entropy(logits, ids, reduction="sum", label_smoothing=0.2)
    torch.testing.assert_close(output.cross_entropy(ids), expected)


def test_a_denoiser_is_run_through_its_denoise_and_never_predicts_the_mask():
    class Uniform(DiffusionLM):
        def denoise(self, noised_ids, mask_rate, batch):
            return torch.zeros(*noised_ids.shape, 8)

    module, ids = Uniform(vocab_size=4, width=8, layers=1), torch.tensor([[1, 2]])
    module.mask_token_id = 3
    output = run_network(module, {"input_ids": ids, "mask_rate": torch.ones(1, 2)})
    torch.testing.assert_close(output.log_probs(ids).exp(), torch.full((1, 2), 1 / 3))
    with pytest.raises(ValueError, match="needs `mask_rate`"):
        run_network(module, {"input_ids": ids})


def test_a_reference_has_no_dropout_in_its_body_or_its_head():
    model, ids = Body(Anchored()).requires_grad_(False), torch.tensor([[1, 2, 3]])
    expected = -F.cross_entropy(model.net(ids)[..., :VOCAB].mT, ids, reduction="none")
    model.net.mix, model.net.head = (nn.Sequential(nn.Dropout(), part) for part in (model.net.mix, model.net.head))
    found = FrozenReference(copy.deepcopy(model)).run({"input_ids": ids}, beside=L.LightningModule()).log_probs(ids)
    torch.testing.assert_close(found, expected)


def test_a_reference_that_would_train_is_refused():
    with pytest.raises(ValueError, match="must be frozen"):
        FrozenReference(TinyLM())


@pytest.mark.parametrize(
    ("targets", "message"),
    [([[1.0, 2.0]], "integers"), ([1, 2], "integers"), ([[1]], "one row of"), ([[1, -1]], "outside the vocabulary")],
)
def test_bad_targets_are_refused(targets, message):
    with pytest.raises(ValueError, match=message):
        run_network(TinyLM(), {"input_ids": torch.tensor([[1, 2]])}).log_probs(torch.tensor(targets))
