"""The ``prepare_window`` hook."""

import pytest
import torch

from tests.harness.exactness import assert_exact
from tests.harness.layouts import DDP, ENGINES, FSDP, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.linear import Linear, LinearLoss
from tests.harness.runs import assert_all_raise, evaluate, fit
from tests.harness.tasks import LM, Tokens, ragged_shards


class AboveTheMean(LinearLoss):
    """Keeps the rows whose loss, by the current weights, is at least the window's mean."""

    def prepare_window(self, microbatches, window):
        losses = [self.net(batch["slots"])[:, 0] * batch["values"] for batch in microbatches]
        real = [loss for loss, is_filler in zip(losses, window.is_filler, strict=True) if not is_filler]
        mean = window.sum(sum((loss.sum() for loss in real), torch.zeros(()))) / window.sum(sum(map(len, real)))
        return [{k: v[loss >= mean - 1e-4] for k, v in b.items()} for b, loss in zip(microbatches, losses, strict=True)]


class Filtered(Linear):
    def objective(self, net, rows):
        mean = super().objective(net, rows)
        return super().objective(net, [row for row in rows if net.weight[row[0], 0] * row[1] >= mean - 1e-4])


@on(*ENGINES)
def test_it_may_run_the_model_and_change_what_is_counted(layout):
    shards = ragged_shards(layout.ranks, [7, 3], make_row=lambda rng: (rng.randrange(9), rng.uniform(0.5, 1)))
    assert_exact(layout, Filtered(9, AboveTheMean), shards, 2)


def test_the_window_gives_its_index_fillers_and_collectives():
    class Looking(LM):
        def prepare_window(self, microbatches, window):
            own = torch.tensor([window.rank, 5 - 3 * window.rank])
            collected = (
                window.max(own).tolist(),
                window.sum(2**53 + window.rank),
                window.gather("x" * 2000 * window.rank),
            )
            self.seen.append((window.index, window.is_filler, torch.is_grad_enabled(), *collected))
            return microbatches

    first, second = (o.result for o in assert_exact(DDP, Tokens(Looking), ragged_shards(2, [3, 1]), 2))
    shared = (False, [1, 5], 2**54 + 1, ["", "x" * 2000])
    assert first == [(0, (False, False), *shared), (1, (False,), *shared)]
    assert second == [(0, (False, True), *shared), (1, (True,), *shared)]


@on(ONE_DEVICE, DDP, ZERO_2)
def test_it_runs_under_the_steps_precision(layout):
    class Looking(LM):
        def prepare_window(self, microbatches, window):
            self.seen.append(self(microbatches[0]["input_ids"]).dtype)
            return microbatches

    outcome = fit(layout, Tokens(Looking), ragged_shards(layout.ranks, 1), precision="bf16-mixed")[0]
    assert outcome.result == [torch.bfloat16]


@on(ONE_DEVICE, DDP, ZERO_3, FSDP)
@pytest.mark.parametrize("opts_in", [True, False])
def test_evaluation_batches_are_prepared_only_on_request(layout, opts_in):
    class Doubling(LinearLoss):
        prepares_evaluation_batches = opts_in

        def prepare_window(self, microbatches, window):
            assert not window.is_training
            return [
                batch | {"values": batch["values"] * 2 + 0 * self.net(batch["slots"])[:, 0]} for batch in microbatches
            ]

    task = Linear(9, Doubling)
    shards = ragged_shards(layout.ranks, [20, 3], make_row=lambda rng: (rng.randrange(9), rng.uniform(0.5, 1)))
    expected = task.objective(task.network().double(), [row for shard in shards for rows in shard for row in rows])
    for outcome in evaluate(layout, task, shards):
        assert outcome.result["val_loss"] == pytest.approx(expected.item() * (2 if opts_in else 1))


def fails_on_rank_1(microbatches, window):
    if window.rank == 1:
        raise KeyError("reward")
    return [window.sum(1) and batch for batch in microbatches]


@on(DDP, ZERO_2)
@pytest.mark.parametrize(
    ("prepare", "kind", "text"),
    [
        (fails_on_rank_1, KeyError, "reward"),
        (lambda batches, window: batches[window.rank :], ValueError, "must return as many"),
        (lambda batches, window: (window.rank and window.sum(1), batches)[1], RuntimeError, "out of step"),
    ],
    ids=["raises", "drops_a_microbatch", "skips_a_collective"],
)
def test_a_fault_on_one_rank_raises_on_all(layout, prepare, kind, text):
    class Faulty(LM):
        prepare_window = staticmethod(prepare)

    assert_all_raise(fit(layout, Tokens(Faulty), ragged_shards(2, 2), may_fail=True), kind, text)
