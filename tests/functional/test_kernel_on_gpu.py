"""The output layer's kernel on a card, where it is compiled and its threads run side by side."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lit_loss.functional import kernel_check, linear_cross_entropy, linear_kl_divergence
from tests.harness.devices import IS_REHEARSAL, needs, needs_cuda
from tests.harness.kernel_cases import MIXES, SPECIAL, Launches, any_mix, assert_near, quarters
from tests.harness.pool import on_ranks

# The fall-back would pass every comparison, so its warning is an error.
pytestmark = [pytest.mark.gpu, needs("triton"), pytest.mark.filterwarnings("error:The output layer can't use")]

CASES = dict(list(MIXES.items())[:12]) | SPECIAL  # each mix compiles kernels of its own


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_gives_what_the_plain_path_gives(name, device):
    assert CASES[name](device) or IS_REHEARSAL


@needs_cuda
def test_two_shards_on_one_card(device):
    def on_rank(_):
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        return [any_mix(torch.device("cuda", 0), seed, ranks=2) for seed in (100, 101)]

    assert all(map(all, on_ranks(2, on_rank, accelerator="cuda", backend="gloo")))


def layer(device, rows, columns, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (quarters(generator, size, 8).to(device, dtype).requires_grad_() for size in (rows, columns))
    return hidden, weight, torch.randint(columns, (rows,), generator=generator)


def value_and_gradients(total, *leaves):
    return total, *torch.autograd.grad(total, leaves)


@needs_cuda
def test_many_rows_in_chunks_are_right_and_the_same_each_time(device):
    """A race between a row's reads and its writes would show only where the card is full."""
    hidden, weight, targets = layer(device, 4001, 50_257)
    first, *others = (
        value_and_gradients(linear_cross_entropy(hidden, weight, targets, chunk_size=1500), hidden, weight)
        for _ in range(10)
    )
    assert all(all(map(torch.equal, first, other)) for other in others)
    plain = F.cross_entropy(hidden.float() @ weight.float().T, targets.to(device), reduction="sum")
    for found, expected, tolerance in zip(
        first, value_and_gradients(plain, hidden, weight), (1e-5, 1e-2, 1e-2), strict=True
    ):
        assert_near(found, expected.double(), tolerance)


@needs_cuda
def test_a_chunk_of_more_than_2_to_the_31_logits(device):
    if torch.cuda.mem_get_info(device)[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of free memory")
    hidden, weight, targets = layer(device, 2**14 + 128, 2**17)
    whole, chunked = (
        value_and_gradients(linear_cross_entropy(hidden, weight, targets, chunk_size=size), hidden)
        for size in (len(hidden), None)
    )
    assert_near(whole[0], chunked[0].double(), 1e-5)
    assert_near(whole[1][-128:], chunked[1][-128:].double(), 1e-2)


@needs_cuda
def test_float16_accumulation_may_be_switched_on_after_the_first_use(device, monkeypatch):
    hidden, weight, targets = layer(device, 300, 1000, torch.float16)
    expected = value_and_gradients(linear_cross_entropy(hidden, weight, targets), weight)[1]
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_near(value_and_gradients(linear_cross_entropy(hidden, weight, targets), weight)[1], expected.double(), 1e-2)


@needs_cuda
def test_a_first_use_inside_a_cuda_graph_leaves_the_check_for_later(device, monkeypatch):
    hidden, weight = (part.detach() for part in layer(device, 300, 1000)[:2])
    total = partial(
        linear_kl_divergence, hidden, weight, hidden.flip(0), weight, token_weights=torch.ones(300, device=device)
    )
    expected, graph = total(), torch.cuda.CUDAGraph()
    monkeypatch.setattr(kernel_check, "_verdicts", {})
    with torch.cuda.graph(graph):
        found = total()
    graph.replay()
    assert_near(found, expected.double(), 1e-4)
    with Launches() as launches:
        total()
    assert launches.count


@needs_cuda
def test_a_step_never_waits_for_the_card(device):
    hidden, weight, targets = layer(device, 300, 1000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Launches() as launches:
            total = linear_cross_entropy(hidden, weight, targets, chunk_size=128)
            (total + linear_kl_divergence(hidden, weight, hidden.flip(0), weight)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert launches.count
    assert weight.grad.isfinite().all()
