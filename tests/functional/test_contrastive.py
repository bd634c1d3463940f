"""The contrastive loss against torch's cross-entropy on the whole matrix of similarities."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

from lit_loss.functional import contrastive_loss
from tests.harness.exactness import FLOAT32, FLOAT64, relative_error


def plain_loss(queries, keys, scale, *, symmetric):
    similarities, targets = scale.double() * queries.double() @ keys.double().T, torch.arange(len(queries))
    directions = [similarities, similarities.T[: len(queries)]] if symmetric else [similarities]
    return sum(F.cross_entropy(logits, targets) for logits in directions) / len(directions)


def random_case(seed, rows=11, negatives=4, scale=3.0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    queries, keys = (F.normalize(torch.randn(n, 6, generator=generator)) for n in (rows, rows + negatives))
    return [tensor.to(dtype).requires_grad_() for tensor in (queries, keys, torch.tensor(scale))]


def assert_plain(found, leaves, tolerance, *, symmetric):
    expected = plain_loss(*leaves, symmetric=symmetric)
    assert relative_error(found.double(), expected) <= min(tolerance, FLOAT32)
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    for ours, theirs in zip(*(torch.autograd.grad(3 * loss, trained) for loss in (found, expected)), strict=True):
        assert relative_error(ours.double(), theirs.double()) <= tolerance


@pytest.mark.parametrize("seed", range(16))
def test_it_has_the_plain_value_and_gradients(seed):
    rng, symmetric = random.Random(seed), seed % 2 == 0
    queries, keys, scale = leaves = random_case(seed, rng.randint(2, 20), rng.choice([0, 1, 9]))
    rng.choice([queries, keys, scale, torch.ones(())]).requires_grad_(False)
    given = scale.view(rng.choice([(), (1,), (1, 1, 1)])) if scale.requires_grad else scale.item()
    found = contrastive_loss(queries, keys, scale=given, symmetric=symmetric, chunk_size=rng.choice([1, 3, None]))
    assert_plain(found, leaves, FLOAT64, symmetric=symmetric)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, FLOAT32), (torch.bfloat16, 2**-8)])
def test_a_large_scale_is_precise_under_autocast(dtype, tolerance):
    queries, keys, scale = leaves = random_case(0, rows=50, scale=100.0, dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16):
        found = contrastive_loss(queries, keys, scale=scale, symmetric=True, chunk_size=8)
    assert found.dtype == torch.float32
    assert_plain(found, leaves, tolerance, symmetric=True)  # a gradient is rounded once, to its tensor's dtype


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_needs_no_graph(mode):
    queries, keys, scale = leaves = random_case(1)
    with mode():
        found = contrastive_loss(queries.clone(), keys.clone(), scale=scale, symmetric=True, chunk_size=4)
    assert not found.requires_grad
    assert found.item() == pytest.approx(plain_loss(*leaves, symmetric=True).item(), rel=FLOAT64)


def test_it_runs_in_a_compiled_function():
    compiled = torch.compile(contrastive_loss, backend="aot_eager")
    for rows in (5, 12):
        queries, keys, scale = leaves = random_case(2, rows)
        found = compiled(queries, keys, scale=scale, symmetric=True, chunk_size=4)
        assert_plain(found, leaves, FLOAT64, symmetric=True)


def test_it_reads_no_value_on_the_host():
    queries, keys, scale = (leaf.detach().to("meta").requires_grad_() for leaf in random_case(3))
    contrastive_loss(queries, keys, scale=scale, symmetric=True).backward()
    assert scale.grad.is_meta


@pytest.mark.parametrize(("rows", "negatives"), [(0, 0), (0, 3), (1, 0)])
def test_with_nothing_to_choose_the_loss_and_gradients_are_zeros(rows, negatives):
    queries, keys, scale = leaves = random_case(4, rows, negatives)
    loss = contrastive_loss(queries, keys, scale=scale, symmetric=True)
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, leaves))


def test_the_memory_of_both_passes_is_linear_in_the_rows():
    def peak_bytes(rows):
        queries, keys, scale = random_case(5, rows, negatives=0)
        with profile(profile_memory=True) as run:
            contrastive_loss(queries, keys, scale=scale, symmetric=True, chunk_size=64).backward()
        events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()

    small, large = peak_bytes(256), peak_bytes(1024)
    assert 64 * 1024 * 8 <= large <= 4 * small
    assert large < 1024 * 1024 * 8 / 4  # the matrix has 1024² numbers of 8 bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": torch.ones(2, 4)}, "3 queries and 2 keys"),
        ({"keys": torch.ones(3, 5)}, r"but have \(3, 4\) and \(3, 5\)"),
        ({"keys": torch.ones(3, 2, 4)}, "Hard negatives are further rows"),
        ({"scale": torch.ones(3)}, r"scale must be one number, but has shape \(3,\)"),
        ({"chunk_size": 0}, "chunk_size must be"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        contrastive_loss(**{"queries": torch.ones(3, 4), "keys": torch.ones(3, 4)} | change)
