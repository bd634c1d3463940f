"""``ExactModelParallelStrategy``: how it shards a module, clips, and keeps replicas alike."""

import random
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, SequenceParallel, parallelize_module
from torch.utils.data import DataLoader

from lit_loss import ExactModelParallelStrategy
from tests.harness.exactness import SKIPPED, assert_exact, assert_updates
from tests.harness.layouts import DATA_SEQUENCE, DATA_TENSOR, FSDP, ONE_DEVICE, SEQUENCE, TENSOR, Layout, on
from tests.harness.linear import Linear, gradients
from tests.harness.parallel import Fused, FusedLM, ShippedDiffusion, ShippedLM, ShippedTokens, Tied, TiedLM
from tests.harness.reference import rows_of
from tests.harness.runs import assert_all_raise, fit, flat_weights, loader_of, run
from tests.harness.tasks import Tokens, pad, ragged_row, ragged_shards


def test_shards_with_norms_3_and_4_are_both_scaled_by_a_fifth():
    for outcome in fit(FSDP, Linear(slots=2), [[[(0, 6.0)]], [[(1, 8.0)]]], gradient_clip_val=1.0):
        assert gradients(outcome) == [pytest.approx([3 / 5, 4 / 5], rel=1e-5)]
        assert outcome.updates[0]["train_grad_norm"] == pytest.approx(5)


@on(TENSOR)
def test_clipping_by_value_reaches_every_shard(layout):
    arguments = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
    found, expected = (fit(where, Fused(), ragged_shards(1, 1), **arguments)[0] for where in (layout, ONE_DEVICE))
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-6)


def test_the_name_shards_each_block_and_the_rest_over_all_ranks():
    def script(trainer, _):
        trainer.validate(module := ShippedTokens().module(), loader_of([pad(rows_of(ragged_shards(1, 1)))]))
        units = [name for name, child in module.named_modules() if isinstance(child, FSDPModule)]
        return units, {p.to_local().numel() / p.numel() for p in module.net.blocks.parameters()}

    for outcome in run(FSDP, script, strategy="exact_fsdp"):
        assert outcome.result == (["", "net.blocks.0", "net.blocks.1"], {0.5})


@on(FSDP, DATA_TENSOR, DATA_SEQUENCE)
@pytest.mark.parametrize("units", [["blocks.0"], ["blocks.0", "blocks.1", ""], ["blocks.1", "head", ""]], ids=str)
def test_what_configure_model_has_sharded_is_kept_and_the_rest_is_added(layout, units):
    class Shards(ShippedLM):
        def configure_model(self):
            if (mesh := self.device_mesh["tensor_parallel"]).size() > 1:
                parallelize_module(self.net.head, mesh, ColwiseParallel())
            for name in units:
                fully_shard(self.net.get_submodule(name), mesh=self.device_mesh["data_parallel"])

    assert_exact(layout, ShippedTokens(Shards), ragged_shards(2, [2, 1]), 2, clip=0.2)


@on(DATA_TENSOR)
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_the_optimizers_that_a_gpu_defaults_to_take_split_and_whole_layers(layout, kind):
    class Adam(ShippedLM):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3, **{kind: True})

    shards = ragged_shards(2, 2)
    (expected,) = fit(
        ONE_DEVICE, ShippedTokens(Adam), [[first + second for first, second in zip(*shards, strict=True)]]
    )
    torch.testing.assert_close(fit(layout, ShippedTokens(Adam), shards)[0].weights, expected.weights, rtol=0, atol=1e-5)


@on(TENSOR, DATA_SEQUENCE)
def test_ranks_without_a_common_seed_start_alike_and_replicas_shuffle_alike(layout):
    rows = [ragged_row(random.Random(seed)) for seed in range(5)]

    def script(trainer, _):
        module = Fused().module()
        torch.manual_seed(trainer.global_rank)
        if trainer.global_rank:
            torch.nn.init.normal_(module.net.mix.weight)
        trainer.fit(module, DataLoader(rows, 2, shuffle=True, collate_fn=pad))

    outcomes = run(layout, script, accumulate_grad_batches=3)
    torch.testing.assert_close(outcomes[0].weights[0], flat_weights(Fused().network()))
    assert_updates(outcomes, Fused(), [rows])


@on(TENSOR, SEQUENCE)
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_replicas_with_different_batches_are_refused(layout, stage):
    def script(trainer, _):
        rows = rows_of(ragged_shards(1, 1, seed=trainer.global_rank))
        getattr(trainer, stage)(Fused().module(), loader_of([pad(rows)]))

    assert_all_raise(run(layout, script, may_fail=True), ValueError, "Ranks 0 and 1", "same batches")


@on(FSDP, TENSOR, SEQUENCE)
def test_a_sharded_module_predicts_samples_and_scores_as_a_whole_one(layout):
    ids = torch.tensor([[1, 2, 3]])

    def script(trainer, _):
        module = ShippedDiffusion().module()
        (logits,) = trainer.predict(module, loader_of([ids]))
        return logits, module(ids), module.generate(ids, max_new_tokens=3), module.log_likelihood(ids, draws=2)

    (expected,) = run(ONE_DEVICE, script)
    for outcome in run(layout, script, use_distributed_sampler=False):
        torch.testing.assert_close(outcome.result, expected.result)


def test_a_forward_pass_just_before_the_step_leaves_no_old_weights_behind():
    class Peeks(FusedLM):
        @torch.no_grad()
        def on_before_optimizer_step(self, optimizer):
            self(torch.tensor([[1, 2]]))

    assert_exact(FSDP, Fused(Peeks), ragged_shards(2, 2), 1)


def test_sampling_leaves_the_parameters_that_the_optimizer_has():
    class Samples(FusedLM):
        def on_train_batch_end(self, *_):
            self.generate(torch.tensor([[1, 2]]), max_new_tokens=1)
            self.seen.append({*map(id, self.parameters())} == {*map(id, self.optimizers().param_groups[0]["params"])})

    assert fit(FSDP, Fused(Samples), ragged_shards(2, 1))[0].result == [True]


@on(FSDP, TENSOR)
def test_training_survives_prediction_where_lightning_would_choose_inference_mode(layout):
    shards = ragged_shards(layout.ranks, 1)

    def script(trainer, rank):
        with patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):
            trainer.predict(module := ShippedTokens().module(), loader_of([torch.tensor([[1, 2]])]))
        trainer.fit(module, loader_of(map(pad, shards[rank])))

    assert_updates(run(layout, script, use_distributed_sampler=False), ShippedTokens(), [rows_of(shards)])


def test_an_overflow_in_one_ranks_columns_is_skipped_by_all():
    class Overflows(FusedLM):
        def on_after_backward(self):
            if self.global_rank == 1 and self.global_step == 0:
                self.net.head.weight.grad.to_local()[0, 0] = torch.inf

    shards = ragged_shards(1, 2)
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024.0))
    outcomes = fit(TENSOR, Fused(Overflows), shards, plugins=[scaler])
    assert_updates(outcomes, Fused(), [SKIPPED, shards[0][1]], tolerance=4e-3)


class SplitsItself(TiedLM):
    def configure_model(self):
        parallelize_module(self, self.device_mesh["tensor_parallel"], self.tensor_parallel_plan(2))


def test_parameters_that_configure_model_has_untied_are_tied_again():
    assert_exact(TENSOR, Tied(SplitsItself), ragged_shards(1, 2), 1)


@pytest.mark.parametrize(("base", "message"), [(SplitsItself, "has untied"), (TiedLM, "before any `fully_shard`")])
def test_sharding_too_early_is_refused(base, message):
    class Shards(base):
        def configure_model(self):
            super().configure_model()
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    assert_all_raise(fit(TENSOR, Tied(Shards), ragged_shards(1, 1), may_fail=True), ValueError, message)


class NormedQueries(ShippedTokens):
    def build(self):
        net = super().build()
        net.head_norm = torch.nn.RMSNorm(4)

        def normalize(module, inputs, queries):
            return net.head_norm(queries.unflatten(-1, (-1, 4))).flatten(2)

        net.blocks[0].query = torch.nn.Sequential(net.blocks[0].query)
        net.blocks[0].query.register_forward_hook(normalize)
        return net


@pytest.mark.parametrize("has_style", [True, False])
def test_a_norm_over_split_heads_is_exact_with_a_style_and_refused_without(has_style):
    class Plans(ShippedLM):
        def tensor_parallel_plan(self, ranks):
            plan = super().tensor_parallel_plan(ranks)
            style = plan.pop("net.blocks.*.query")
            plan |= {"net.blocks.0.query.0": style, "net.blocks.1.query": style}
            return plan | (
                {"net.head_norm": SequenceParallel(sequence_dim=2, use_local_output=True)} if has_style else {}
            )

    if has_style:
        assert_exact(TENSOR, NormedQueries(Plans), ragged_shards(1, 1), 1)
    else:
        outcomes = fit(TENSOR, NormedQueries(Plans), ragged_shards(1, 1), may_fail=True)
        assert_all_raise(outcomes, ValueError, "net.head_norm.weight is not split")


def test_ranks_may_use_different_parameters_of_one_unit():
    class OneRankUsesMore(FusedLM):
        def hidden_states(self, batch):
            return super().hidden_states(batch) + (self.net.spare.sum() * 0 if self.global_rank else 0)

    class WithSpare(Fused):
        def build(self):
            net = super().build()
            net.register_parameter("spare", torch.nn.Parameter(torch.ones(3)))
            return net

    assert_exact(FSDP, WithSpare(OneRankUsesMore), ragged_shards(2, 2), 2)


def test_a_gradient_that_some_ranks_would_not_share_is_refused():
    class Ignores(FusedLM):
        def configure_model(self):
            fully_shard(self, mesh=self.device_mesh["data_parallel"], ignored_params={self.net.mix.bias})

    assert_all_raise(fit(FSDP, Fused(Ignores), ragged_shards(2, 1), may_fail=True), ValueError, "net.mix.bias")


@pytest.mark.parametrize(
    ("task", "message"), [(Tokens(), "Define `tensor_parallel_plan`"), (Tied(), "are tied")], ids=["no_plan", "untied"]
)
def test_tensor_parallelism_needs_a_plan_that_keeps_ties(task, message):
    assert_all_raise(fit(TENSOR, task, ragged_shards(1, 1), may_fail=True), ValueError, message)


@pytest.mark.parametrize(
    "sizes", [{"tensor_parallel_size": 2}, {"data_parallel_size": 2}, {"sequence_parallel_size": 2}]
)
def test_sizes_that_do_not_fill_the_ranks_are_refused_before_any_is_launched(sizes):
    with pytest.raises(ValueError, match="must multiply to the number of ranks, which is 3"):
        L.Trainer(accelerator="cpu", devices=3, strategy=ExactModelParallelStrategy(**sizes))


def test_the_stock_strategy_points_to_ours():
    outcomes = fit(Layout("stock", 2, ModelParallelStrategy), Tokens(), ragged_shards(2, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, 'strategy="exact_fsdp"')
