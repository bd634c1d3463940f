"""The fused cross-entropy against a linear layer and torch's own cross-entropy on whole logits."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_loss.functional import linear_cross_entropy, linear_log_probs, padded_vocab_size
from tests.harness.exactness import FLOAT32, FLOAT64, relative_error
from tests.harness.heads import per_token_kernel, random_case, reference_total


def assert_close(found, expected, leaves, tolerance):
    assert relative_error(found.double(), expected) <= tolerance
    for ours, theirs in zip(*(torch.autograd.grad(3 * v, leaves) for v in (found, expected)), strict=True):
        assert relative_error(ours.double(), theirs.double()) <= tolerance


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_options_gives_the_plain_value_and_gradients(seed):
    rng = random.Random(seed)
    hidden, weight, bias, targets, weights = random_case(seed)
    choices = {"bias": bias, "token_weights": weights, "softcap": 2.0, "label_smoothing": 0.2, "z_loss": 0.1}
    options = {name: value for name, value in choices.items() if rng.random() < 0.6} | {"vocab_size": 10}
    leaves = [hidden, weight] + [bias] * ("bias" in options)
    leaves += [weights.requires_grad_()] if "token_weights" in options and seed % 3 == 0 else []
    found = linear_cross_entropy(hidden, weight, targets, chunk_size=rng.choice([1, 4, 7, None]), **options)
    assert_close(found, reference_total(hidden, weight, targets, **options), leaves, FLOAT64)


def test_token_weights_reach_both_gradients():
    hidden, weight, *_ = random_case(0, shape=(4,))
    targets, weights = torch.tensor([3, 1, 4, 1]), torch.tensor([0, 1, 2, 4])
    expected = (F.cross_entropy(hidden @ weight.T, targets, reduction="none") * weights).sum()
    found = linear_cross_entropy(hidden, weight, targets, token_weights=weights, chunk_size=3)
    assert_close(found, expected, [hidden, weight], FLOAT64)


def test_padding_has_no_probability_and_no_gradient():
    hidden, weight = torch.ones(2, 4), torch.zeros(16, 4, requires_grad=True)
    total = linear_cross_entropy(hidden, weight, torch.tensor([0, 9]), vocab_size=10, label_smoothing=0.1)
    total.backward()
    assert total.item() == pytest.approx(2 * math.log(10))
    assert weight.grad[:10].all()
    assert not weight.grad[10:].any()


@pytest.mark.parametrize("kernel", [None, per_token_kernel])
def test_log_probabilities_serve_a_loss_that_is_not_linear_in_them(kernel):
    hidden, weight, bias, targets, _ = random_case(1)
    found = linear_log_probs(
        hidden, weight, targets, vocab_size=10, bias=bias, softcap=3.0, chunk_size=4, kernel=kernel
    )
    logits = 3 * (F.linear(hidden, weight, bias)[..., :10] / 3).tanh()
    expected = -F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    assert not found[targets == -100].any()
    assert_close(found.sum(1).square().sum(), expected.sum(1).square().sum(), [hidden, weight, bias], FLOAT64)


def test_a_graph_can_be_used_twice():
    hidden, weight, _, targets, _ = random_case(2)
    total = linear_cross_entropy(hidden, weight, targets)
    (first,), (second,) = (torch.autograd.grad(n * total, weight, retain_graph=True) for n in (2, 6))
    torch.testing.assert_close(3 * first, second)


@pytest.mark.parametrize("function", [linear_cross_entropy, linear_log_probs])
def test_with_nothing_scored_the_gradients_are_zeros(function):
    hidden, weight, bias, targets, _ = random_case(3)
    hidden = (hidden.detach() * math.nan).requires_grad_()
    total = function(hidden, weight, torch.full_like(targets, -100), bias=bias).sum()
    assert total == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(total, [hidden, weight, bias]))


def test_huge_logits_stay_finite_in_float32():
    hidden, weight, _, targets, _ = random_case(4, dtype=torch.float32)
    found = linear_cross_entropy(1e4 * hidden, weight, targets)
    assert_close(found, reference_total(1e4 * hidden, weight, targets), [hidden, weight], FLOAT32)


@pytest.mark.parametrize("is_autocast", [True, False])
def test_bfloat16_is_summed_in_float32(is_autocast):
    dtype = torch.float32 if is_autocast else torch.bfloat16
    hidden, weight, bias, targets, _ = random_case(5, shape=(2000,), dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
        found = linear_cross_entropy(hidden, weight, targets, bias=bias, chunk_size=2)
    assert found.dtype == torch.float32
    assert_close(found, reference_total(hidden, weight, targets, bias=bias), [hidden, weight, bias], 1e-2)


def test_the_loss_scale_saves_small_float16_gradients():
    hidden, weight, _, targets, _ = random_case(6, dtype=torch.float32)
    weights = torch.full(targets.shape, 1e-8)  # times any probability, that is 0 in float16
    with torch.autocast("cpu", torch.float16):
        found = linear_cross_entropy(hidden, weight, targets, token_weights=weights)
    expected = reference_total(hidden, weight, targets, token_weights=weights)
    assert_close(2**26 * found, 2**26 * expected, [hidden, weight], 4e-3)


class Work(TorchDispatchMode):
    """The multiplications in matrix products, and the largest tensor that is made."""

    multiplications = largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        self.largest = max([self.largest, *(r.numel() for r in tree_leaves(result) if isinstance(r, torch.Tensor))])
        return result


@pytest.mark.parametrize(
    ("function", "is_frozen", "is_training", "products"),
    [
        (linear_cross_entropy, False, True, 3),
        (linear_cross_entropy, True, True, 2),
        (linear_cross_entropy, False, False, 1),
        (linear_log_probs, False, True, 4),
    ],
)
def test_only_scored_rows_are_multiplied_a_chunk_at_a_time(function, is_frozen, is_training, products):
    hidden, weight = torch.ones(300, 2, requires_grad=True), torch.ones(100, 2, requires_grad=not is_frozen)
    targets = torch.where(torch.arange(300) % 3 == 0, 7, -100)
    with Work() as work, torch.set_grad_enabled(is_training):
        total = function(hidden, weight, targets, chunk_size=10).sum()
        if is_training:
            total.backward()
    assert (work.multiplications, work.largest) == (products * 100 * weight.numel(), 10 * 100)


def test_targets_on_the_host_spare_the_device_any_read():
    hidden, weight, bias, targets, weights = random_case(7)
    hidden, weight, bias = (part.detach().to("meta").requires_grad_() for part in (hidden, weight, bias))
    linear_cross_entropy(hidden, weight, targets, bias=bias, token_weights=weights, softcap=5.0).backward()
    assert weight.grad.is_meta


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.tensor([10, 1])}, "hold 10, which is outside the vocabulary of 10"),
        ({"targets": torch.tensor([-1, 1])}, "hold -1"),
        ({"targets": torch.tensor([1.0, 1.0])}, "integer token ids"),
        ({"targets": torch.tensor([1])}, r"but have \(2, 4\), \(16, 4\) and \(1,\)"),
        ({"weight": torch.ones(0)}, "ZeRO-3"),
        ({"bias": torch.ones(10)}, r"bias must have shape \[16\]"),
        ({"token_weights": torch.ones(3)}, "token_weights has shape"),
        ({"vocab_size": 17}, "only 16 columns"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"chunk_size": 0}, "chunk_size must be"),
        ({"kernel": per_token_kernel, "z_loss": 0.1}, "does not go with"),
        ({"kernel": lambda *args: per_token_kernel(*args).mean()}, 'reduction="none"'),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"hidden": torch.ones(2, 4), "weight": torch.ones(16, 4), "targets": torch.tensor([0, 1])}
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**arguments | {"vocab_size": 10} | change)


def test_the_padded_size_gives_each_shard_a_whole_multiple():
    assert [padded_vocab_size(size, shards=2, multiple=8) for size in (1, 10, 16, 17)] == [16, 16, 16, 32]
    with pytest.raises(ValueError, match="shards must be"):
        padded_vocab_size(10, shards=0)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_rows_get_as_precise_a_gradient_as_many(rows):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(rows, 64, generator=generator), torch.randn(50_000, 64, generator=generator) / 2 + 2
    targets, wide = torch.arange(rows), hidden.double().requires_grad_()
    F.cross_entropy(wide @ weight.double().T, targets, reduction="sum").backward()
    linear_cross_entropy(hidden.requires_grad_(), weight, targets).sum().backward()
    assert (hidden.grad - wide.grad).norm() <= 1e-5 * wide.grad.norm()
