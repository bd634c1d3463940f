"""Cross-entropy over a vocabulary that is split over ranks."""

import math

import pytest
import torch
from torch.distributed.tensor.parallel import ColwiseParallel

from lit_loss import VocabShard
from lit_loss.functional import linear_cross_entropy, linear_log_probs, token_cross_entropy
from tests.harness.costs import CountsCollectives
from tests.harness.exactness import assert_exact
from tests.harness.heads import random_case, reference_total
from tests.harness.layouts import DATA_TENSOR, ONE_DEVICE, TENSOR, on
from tests.harness.parallel import Fused, FusedLM
from tests.harness.pool import on_ranks
from tests.harness.runs import evaluate, fit, loader_of, run
from tests.harness.tasks import pad, shards_with


def in_group(ranks, function):
    def on_rank(rank):
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        return function(rank)

    return on_ranks(ranks, on_rank)


@pytest.mark.parametrize(("ranks", "columns"), [(2, 16), (2, 32), (4, 14), (4, 40)])
def test_each_function_gives_the_whole_vocabularys_value_and_its_own_gradients(ranks, columns):
    options = {"vocab_size": 10, "label_smoothing": 0.2, "z_loss": 0.1}

    def check(rank):
        hidden, weight, bias, targets, weights = random_case(0, columns=columns)
        shard, own_weight, own_bias = VocabShard(columns), weight.chunk(ranks)[rank], bias.chunk(ranks)[rank]
        own = torch.zeros(columns, 1).index_fill(0, torch.arange(columns).chunk(ranks)[rank], 1)
        head = {"bias": own_bias, "shard": shard, "chunk_size": 4, "softcap": 3.0}
        whole = {"bias": bias, "token_weights": weights}
        logits = hidden.detach() @ own_weight.T + own_bias
        pairs = [
            (
                linear_cross_entropy(hidden, own_weight, targets, token_weights=weights, **head, **options),
                reference_total(hidden, weight, targets, softcap=3.0, **whole, **options),
            ),
            (
                -(linear_log_probs(hidden, own_weight, targets, vocab_size=10, **head) * weights).sum(),
                reference_total(hidden, weight, targets, softcap=3.0, vocab_size=10, **whole),
            ),
            (
                sum((part * weights).sum() for part in token_cross_entropy(logits, targets, shard=shard, **options)),
                sum(
                    reference_total(hidden.detach(), weight, targets, **whole, **o)
                    for o in (options, {"vocab_size": 10})
                ),
            ),
        ]
        for pair in pairs:
            found, expected = (
                (value, *torch.autograd.grad(value, [hidden, weight], retain_graph=True, materialize_grads=True))
                for value in pair
            )
            torch.testing.assert_close(found, (*expected[:2], expected[2] * own), rtol=1e-10, atol=1e-12)

    in_group(ranks, check)


def test_ten_ids_padded_to_sixteen_give_ln_10_and_a_bad_target_gives_nan():
    def losses(_):
        return token_cross_entropy(torch.zeros(3, 4), torch.tensor([9, -100, 10]), vocab_size=10, shard=VocabShard(16))

    for loss, _ in in_group(4, losses):
        assert loss.tolist() == pytest.approx([math.log(10), 0, math.nan], nan_ok=True)


def test_a_rank_without_columns_is_refused():
    def build(_):
        with pytest.raises(ValueError, match=r"padded_vocab_size\(vocab_size, shards=4\)"):
            VocabShard(5)

    in_group(4, build)


class GetsOwnColumns(FusedLM):
    def tensor_parallel_plan(self, ranks):
        return {"net.head": ColwiseParallel()}

    def on_train_start(self):
        if self.fused_head:  # a hook keeps the head from being fused
            self.net.head.register_forward_hook(lambda *_: None)
        self.seen.append(self.generate(torch.tensor([[1, 2]]), max_new_tokens=8).tolist())


@pytest.mark.parametrize("fused_head", [True, False])
def test_a_head_that_returns_its_own_columns_is_not_taken_for_the_whole(fused_head):
    task, shards = Fused(GetsOwnColumns, {"fused_head": fused_head}, columns=13), shards_with([7])
    (expected,) = fit(ONE_DEVICE, task, shards)
    assert [outcome.result for outcome in assert_exact(TENSOR, task, shards, 1)] == [expected.result] * 2


@on(TENSOR, DATA_TENSOR)
def test_replicas_count_their_tokens_once(layout):
    shards = shards_with([10], [0])[: layout.ranks]
    for outcome in assert_exact(layout, Fused(), shards, 1):
        assert outcome.updates[0]["train_tokens_seen"] == 10
    task = Fused(options={"reduction": "sum"})
    expected = task.objective(task.network(), shards[0][0]).item()
    assert [o.result["val_loss"] for o in evaluate(layout, task, shards)] == [
        pytest.approx(expected)
    ] * 2 * layout.ranks


@pytest.mark.parametrize("fused_head", [True, False])
def test_what_the_ranks_send_does_not_grow_with_the_vocabulary(fused_head):
    class Sizes(CountsCollectives):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "c10d" in op.namespace:
                leaves = torch.utils._pytree.tree_leaves(args)
                self.counts["numbers"] += sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))
            return op(*args, **(kwargs or {}))

    class Watched(FusedLM):
        def training_step(self, batch):
            with Sizes() as mode:
                loss = super().training_step(batch)
            self.seen.append(mode.counts["numbers"])
            return loss

    def sent(columns):
        def script(trainer, _):
            module = Fused(Watched, {"fused_head": fused_head}, columns=columns).module()
            trainer.fit(module, loader_of(map(pad, shards_with([5])[0])))
            return module.seen

        return run(TENSOR, script)[0].result

    assert [0] < sent(16) == sent(1024)
