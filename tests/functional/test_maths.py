"""The maths, on cases small enough to work out by hand."""

import math

import pytest
import torch
import torch.nn.functional as F

from lit_loss import KeyedCount, LossTerm
from lit_loss.functional import token_cross_entropy
from lit_loss.functional.reductions import group_totals, reduction_count, reduction_factors
from lit_loss.functional.targets import token_targets

X = -100


@pytest.mark.parametrize(
    ("reduction", "weight"),
    [
        ("token_mean", 1 / 20),
        ("sequence_mean", 1 / 4),
        ("sequence_sum", 1 / 4),
        ("group_mean", 1 / 8),
        ("fixed_length", 1 / 64),
        ("sum", 1),
    ],
)
def test_the_weight_of_a_lone_token(reduction, weight):
    lengths = torch.tensor([1, 3, 6, 10, 0])  # the empty sequence, and its group, don't count
    batch = {
        "labels": torch.where(torch.arange(10) < lengths[:, None], 0, X),
        "group_id": torch.tensor([0, 0, 1, 1, 2]),
    }
    targets, losses = token_targets(batch, shift=False), torch.ones(5, 10, dtype=torch.float64, requires_grad=True)
    weighted = losses * reduction_factors(targets, reduction)
    total = group_totals(weighted, targets) if reduction == "group_mean" else weighted.sum()
    LossTerm(total, reduction_count(targets, reduction, 16)).local_value().backward()
    assert losses.grad[0, 0].item() == pytest.approx(weight, rel=1e-12)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.3}])
def test_equal_logits_give_the_log_of_the_real_vocabulary(options):
    loss, nll = token_cross_entropy(torch.zeros(1, 16), torch.tensor([9]), vocab_size=10, **options)
    assert [loss.item(), nll.item()] == pytest.approx([math.log(10)] * 2)


@pytest.mark.parametrize("padding", [5.0, -math.inf, math.nan])
def test_leaving_columns_out_equals_slicing_them_off(padding):
    real = torch.randn(4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    targets = torch.tensor([0, 2, X, 1])
    expected = F.cross_entropy(real, targets, reduction="none", label_smoothing=0.1)
    expected = expected + 0.01 * real.logsumexp(-1) ** 2 * (targets != X)
    padded = F.pad(real, (0, 5), value=padding).detach().requires_grad_()
    loss, nll = token_cross_entropy(padded, targets, vocab_size=3, label_smoothing=0.1, z_loss=0.01)
    (loss.sum() + expected.sum()).backward()
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=0)
    torch.testing.assert_close(nll, F.cross_entropy(real, targets, reduction="none"), rtol=1e-12, atol=0)
    torch.testing.assert_close(padded.grad, F.pad(real.grad, (0, 5)), rtol=1e-10, atol=0)


@pytest.mark.parametrize(
    ("dtype", "wide"), [(torch.float16, torch.float32), (torch.bfloat16, torch.float32), (torch.float64,) * 2]
)
def test_losses_are_float32_or_wider(dtype, wide):
    assert {part.dtype for part in token_cross_entropy(torch.zeros(1, 3, dtype=dtype), torch.tensor([0]))} == {wide}


@pytest.mark.parametrize(
    ("batch", "shift", "expected"),
    [
        ({"labels": [X, 2, 3, X]}, True, [2, 3, X, X]),
        ({"labels": [X, 2, 3, X]}, False, [X, 2, 3, X]),
        ({"input_ids": [1, 2, 3, 0], "attention_mask": [1, 1, 1, 0]}, True, [2, 3, X, X]),
        ({"input_ids": [1, 2, 3, 0], "attention_mask": [1, 1, 1, 0]}, False, [1, 2, 3, X]),
        ({"labels": [X, 1, 2, 3], "attention_mask": [0, 1, 1, 1]}, True, [X, 2, 3, X]),
        ({"labels": [1, 2, 3, 4], "attention_mask": [1, 1, 0, 0]}, False, [1, 2, 3, 4]),
        ({"labels": [1, 2, 3, 4], "shift_labels": [7, X, 8, 9]}, True, [7, X, 8, 9]),
        ({"labels": [*range(8)], "position_ids": [0, 1, 2, 0, 1, 2, 3, 4]}, True, [1, 2, X, 4, 5, 6, 7, X]),
        ({"labels": [X, X, 5, 6], "position_ids": [1, 1, 0, 1], "attention_mask": [0, 0, 1, 1]}, True, [X, X, 6, X]),
    ],
    ids=[
        "shifted",
        "aligned",
        "from_inputs",
        "from_inputs_aligned",
        "left_padding",
        "encoders_mask",
        "shift_labels",
        "two_documents",
        "left_padding_with_positions",
    ],
)
def test_what_each_position_is_scored_against(batch, shift, expected):
    targets = token_targets({key: torch.tensor([values]) for key, values in batch.items()}, shift=shift)
    assert targets.ids.tolist() == [expected]


def test_a_weight_moves_with_its_label():
    batch = {"labels": torch.tensor([[1, 2, X, 4]]), "loss_weights": torch.tensor([[10.0, 20.0, 30.0, 40.0]])}
    assert token_targets(batch, shift=True).weights.tolist() == [[20, 0, 40, 0]]


@pytest.mark.parametrize("count", [0, torch.tensor(0)], ids=["number", "tensor"])
@pytest.mark.parametrize(
    "mean_of",
    [
        lambda logits: F.cross_entropy(logits, torch.tensor([X, X])),
        lambda logits: F.cross_entropy(logits, torch.tensor([X, X]), label_smoothing=0.1),
        lambda logits: logits[:0].mean(),
        lambda logits: (logits * 0).sum() / torch.tensor(0),
    ],
    ids=["cross_entropy", "smoothed", "empty_mean", "masked_sum"],
)
def test_a_mean_of_nothing_has_zero_value_and_gradient(mean_of, count):
    logits = torch.ones(2, 3, requires_grad=True)
    term = LossTerm.from_mean(mean_of(logits), count)
    term.total.backward()
    assert term.total == 0
    assert torch.equal(logits.grad, torch.zeros(2, 3))


def test_a_keyed_term_is_the_weighted_mean_of_its_non_empty_keys():
    count = KeyedCount(torch.tensor([5, 2, 5, 9]), torch.tensor([1, 2, 3, 0]), torch.tensor([3.0, 1.0, 3.0, 7.0]))
    value = LossTerm(torch.tensor([2.0, 10.0, 6.0, 0.0]), count).local_value()
    assert value.item() == pytest.approx((3 * 8 / 4 + 1 * 10 / 2) / 4)
