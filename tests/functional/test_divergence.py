"""``linear_kl_divergence`` against whole logits in plain PyTorch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from lit_loss.functional import divergence, linear_kl_divergence
from tests.harness.exactness import relative_error
from tests.harness.heads import random_case

both_directions = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


def teacher_of(seed, *, shape=(3, 7), columns=12, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1000 + seed)
    return [torch.randn(size, generator=generator).to(dtype) for size in ((*shape, 4), (columns, 4), (columns,))]


def reference(hidden, weight, teacher_hidden, teacher_weight, *, token_weights=1, reverse=False, **options):
    def log_probs(hidden, weight, prefix):
        bias, cap = options.get(f"{prefix}bias"), options.get(f"{prefix}softcap")
        logits = F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())
        logits = (logits if cap is None else cap * (logits / cap).tanh())[..., : options.get("vocab_size")]
        return (logits / options.get("temperature", 1)).log_softmax(-1)

    q, p = log_probs(hidden, weight, ""), log_probs(teacher_hidden, teacher_weight, "teacher_")
    each = F.kl_div(*((p, q) if reverse else (q, p)), log_target=True, reduction="none").sum(-1)
    return (each * token_weights).sum()


def assert_alike(found, expected, leaves, tolerance):
    assert relative_error(found, expected) <= tolerance
    for own, other in zip(*(torch.autograd.grad(0.7 * total, leaves) for total in (found, expected)), strict=True):
        assert relative_error(own.double(), other.double()) <= tolerance


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_options_gives_the_loss_and_gradients_of_whole_logits(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setitem(divergence._LOGITS_PER_BLOCK, "cpu", rng.choice([1, 50, 2**19]))
    hidden, weight, bias, targets, signed = random_case(seed)
    teacher_hidden, teacher_weight, teacher_bias = teacher_of(seed, columns=rng.choice([10, 12, 16, 20]))
    weights = rng.choice([signed, signed * (targets != -100), targets != -100, signed[:, :1]]).double().clone()
    optional = {"bias": bias, "teacher_bias": teacher_bias, "softcap": 2.0, "teacher_softcap": 3.0, "reverse": True}
    optional |= {"temperature": rng.choice([0.5, 3.0]), "token_weights": weights.requires_grad_(seed % 3 == 0)}
    options = {"vocab_size": 10} | {name: value for name, value in optional.items() if rng.random() < 0.6}
    tensors = hidden, weight, teacher_hidden, teacher_weight
    leaves = [part for part in (*tensors, *options.values()) if getattr(part, "requires_grad", False)]
    found = linear_kl_divergence(*tensors, chunk_size=rng.choice([1, 4, None]), **options)
    assert_alike(found, reference(*tensors, **options), leaves, 1e-12)


@both_directions
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast", "half teacher"])
def test_half_precision_sums_in_float32(precision, reverse):
    dtype = getattr(torch, precision) if "16" in precision else torch.float32
    hidden, weight, *_ = random_case(0, shape=(400,), dtype=dtype)
    teacher = teacher_of(0, shape=(400,), columns=16, dtype=torch.bfloat16 if precision == "half teacher" else dtype)[
        :2
    ]
    with torch.autocast("cpu", enabled=precision == "autocast"):
        found = linear_kl_divergence(hidden, weight, *teacher, reverse=reverse, chunk_size=4)
    assert found.dtype == torch.float32
    assert_alike(found, reference(hidden, weight, *teacher, reverse=reverse), [hidden, weight], 1e-2)


@both_directions
def test_a_student_that_equals_its_teacher_has_no_loss_and_no_gradient(reverse):
    hidden, weight, *_ = random_case(0, dtype=torch.float32)
    teacher = [part.detach().clone().requires_grad_() for part in (hidden, weight)]
    total = linear_kl_divergence(hidden, weight, *teacher, reverse=reverse, temperature=0.7)
    total.backward()
    assert not any(part.any() for part in (total, hidden.grad, weight.grad))
    assert all(part.grad is None for part in teacher)


@both_directions
def test_an_id_that_both_rule_out_adds_nothing_but_a_nan_shows(reverse):
    hidden, weight, bias, *_ = random_case(0)
    teacher_hidden, teacher_weight, teacher_bias = teacher_of(0, columns=16)
    tensors, last = (hidden, weight, teacher_hidden, teacher_weight), torch.arange(16) == 15

    def total(value, teacher_value):
        biases = {"bias": bias.masked_fill(last, value), "teacher_bias": teacher_bias.masked_fill(last, teacher_value)}
        return linear_kl_divergence(*tensors, reverse=reverse, **biases)

    expected = reference(*tensors, reverse=reverse, vocab_size=15, bias=bias, teacher_bias=teacher_bias)
    assert_alike(total(-math.inf, -math.inf), expected, [hidden, weight], 1e-12)
    assert total(*((0, -math.inf) if reverse else (-math.inf, 0))) == math.inf
    assert total(0, math.nan).isnan()
    assert total(math.nan, 0).isnan()


def test_no_positions_give_a_zero_with_a_graph():
    hidden, weight, *_ = random_case(0)
    total = linear_kl_divergence(hidden, weight, *teacher_of(0, columns=16)[:2], token_weights=torch.zeros(3, 7))
    assert total == 0
    assert not torch.autograd.grad(total, weight)[0].any()


@pytest.mark.parametrize(
    ("teacher", "options", "message"),
    [
        ({}, {}, "teacher has 12 token ids and the student 16"),
        ({}, {"vocab_size": 14}, "only 12 columns"),
        ({"shape": (7, 3)}, {"vocab_size": 10}, "teacher_weight and the positions must"),
        ({}, {"vocab_size": 10, "temperature": 0}, "temperature must"),
        ({}, {"vocab_size": 10, "teacher_softcap": -1}, "softcap must"),
        ({}, {"vocab_size": 10, "teacher_bias": torch.ones(16)}, "bias must have shape .12"),
        ({}, {"vocab_size": 10, "token_weights": torch.ones(3)}, "token_weights has shape"),
    ],
)
def test_bad_input_is_refused(teacher, options, message):
    with pytest.raises(ValueError, match=message):
        linear_kl_divergence(*random_case(0)[:2], *teacher_of(0, **teacher)[:2], **options)
