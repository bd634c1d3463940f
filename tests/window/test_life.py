"""A window in a plain loop, with no Trainer."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from lit_loss.window.engine import Engine
from lit_loss.window.life import OpenWindow, Share
from lit_loss.window.ranks import Ranks
from lit_loss.window.worker import Worker
from tests.harness.pool import on_ranks
from tests.harness.runs import flatten
from tests.harness.tasks import Tokens, pad, ragged_shards

ACCUMULATION = 3


class Averaging(Engine):
    def backward(self, backward, loss, *, is_last):
        backward(loss)
        for parameter in self.module.parameters() if is_last and self.is_shared else ():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)


def window_on(rank, size):
    if size > 1 and not dist.is_initialized():
        dist.init_process_group("gloo")
    engine, processes = Averaging(), SimpleNamespace(world_size=size, global_rank=rank, root_device=torch.device("cpu"))
    module = Tokens().module()
    engine.module, engine.is_shared = module, size > 1
    return module, OpenWindow(Worker(module, engine, Ranks(processes)), index=0, accumulation=ACCUMULATION)


@pytest.mark.parametrize("lengths", [[3], [2], [3, 3], [3, 1], [0, 2]], ids=str)
def test_a_plain_loop_gets_the_gradient_of_one_batch(lengths):
    shards, size = ragged_shards(len(lengths), lengths), len(lengths)

    def train(rank):
        module, window = window_on(rank, size)
        assert window.open(lambda: Share([pad(rows) for rows in shards[rank]], has_more=False))
        while window.waiting:
            loss = window.forward(module.training_step, window.next_microbatch())
            window.backward(loss / ACCUMULATION, torch.Tensor.backward)
        window.close()
        assert window.should_step()
        return flatten(parameter.grad for parameter in module.parameters()), window.values["loss"].item(), window.length

    network = Tokens().network().double()
    expected = Tokens().objective(network, [row for shard in shards for rows in shard for row in rows])
    expected.backward()
    whole = flatten(parameter.grad for parameter in network.parameters())
    for gradient, loss, passes in on_ranks(size, train) if size > 1 else [train(0)]:
        assert (gradient - whole).norm() <= 1e-5 * whole.norm()
        assert (loss, passes) == (pytest.approx(expected.item()), max(lengths))


def test_every_rank_hears_the_requests_of_all():
    def open_window(rank):
        heard, share = [], Share([], has_more=False, requests=frozenset([f"of {rank}"]))
        return window_on(rank, 2)[1].open(lambda: share, obey=heard.append), heard

    assert on_ranks(2, open_window) == [(False, [{"of 0", "of 1"}])] * 2
