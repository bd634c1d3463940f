"""``ExactModelParallelStrategy``: how it shards a module, clips, and keeps replicas alike."""

import random

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lit_loss import ExactModelParallelStrategy
from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.layouts import DATA_SEQUENCE, DATA_TENSOR, FSDP, ONE_DEVICE, SEQUENCE, TENSOR, Layout, on
from tests.harness.linear import Linear, gradients
from tests.harness.parallel import Fused, FusedLM, ShippedDiffusion, ShippedLM, ShippedTokens, Tied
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
    trainer = L.Trainer(accelerator="cpu", devices=3, strategy=ExactModelParallelStrategy(**sizes))
    with pytest.raises(ValueError, match="must multiply to the number of ranks, which is 3"):
        trainer.fit(Fused().module())


def test_the_stock_strategy_points_to_ours():
    outcomes = fit(Layout("stock", 2, ModelParallelStrategy), Tokens(), ragged_shards(2, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, 'strategy="exact_fsdp"')
