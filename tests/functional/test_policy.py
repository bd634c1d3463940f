"""The planner's probabilities and GRPO's losses, by enumeration in float64."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from lit_loss.functional import unmask_log_prob
from lit_loss.functional.diffusion.planner import draw_log_prob
from lit_loss.functional.policy import clipped_loss, group_advantages, kl_estimate
from tests.harness.grpo import chance_of

SETS = torch.tensor(list(itertools.product([False, True], repeat=4)))[1:]
ALL = torch.ones_like(SETS)


def logits_at(seed, size=4):
    return (2 * torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))).requires_grad_()


def log_probs_of(logits):
    return unmask_log_prob(logits.expand(len(SETS), -1), ALL, SETS)


def gradient(value, logits):
    return torch.autograd.grad(value, logits, retain_graph=True)[0]


@pytest.mark.parametrize("seed", range(3))
def test_the_sets_have_the_probabilities_of_drawing_and_forcing_which_add_up_to_1(seed):
    logits = logits_at(seed)
    found, expected = log_probs_of(logits), torch.stack([chance_of(revealed, logits) for revealed in SETS]).log()
    assert_close(found, expected)
    assert_close(*(torch.stack([gradient(value, logits) for value in values]) for values in (found, expected)))
    assert found.exp().sum().item() == pytest.approx(1, abs=1e-12)
    assert gradient((found.exp().detach() * found).sum(), logits).abs().max() < 1e-12


def test_scoring_the_forced_step_as_a_plain_draw_loses_the_empty_draws_probability():
    logits = logits_at(0)
    plain = draw_log_prob(logits.expand(len(SETS), -1), ALL, SETS, torch.zeros(len(SETS), dtype=torch.bool))
    assert_close(1 - plain.exp().sum(), (1 - logits.sigmoid()).prod())


@pytest.mark.parametrize("forced", range(4))
def test_with_the_rollouts_forced_position_the_probabilities_still_add_up_to_1(forced):
    is_forced = (torch.arange(4) == forced).eq(SETS).all(1)
    total = draw_log_prob(logits_at(1).expand(len(SETS), -1), ALL, SETS, is_forced).exp().sum()
    assert total.item() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_nothing_is_clamped(dtype):
    logits = torch.tensor([-1e4, 1e4, 1e4, -1e4], dtype=dtype).repeat(len(SETS), 1).requires_grad_()
    log_probs, is_high = unmask_log_prob(logits, ALL, SETS), logits.detach() > 0
    is_drawn = ~(SETS & (torch.arange(4) == 1).eq(SETS).all(1, keepdim=True))  # the first of the two that tie
    assert log_probs.tolist() == (-logits[0, 1].item() * ((is_high != SETS) & is_drawn).sum(1).double()).tolist()
    assert torch.equal(gradient(log_probs.sum(), logits), (SETS.to(dtype) - is_high.to(dtype)) * is_drawn)


def test_logits_outside_the_eligible_set_touch_nothing_and_no_choice_is_certain():
    logits = torch.tensor([[0.3, torch.nan, -1, torch.inf]]).repeat(3, 1).requires_grad_()
    eligible = torch.tensor([[1, 0, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]]).bool()
    log_probs = unmask_log_prob(logits, eligible, eligible)
    chances = torch.tensor([0.3, -1]).sigmoid()
    assert_close(log_probs, torch.tensor([chances.prod().log(), 0, 0]))
    expected = torch.zeros(3, 4).masked_scatter(eligible & (torch.arange(3) == 0)[:, None], 1 - chances)
    assert_close(gradient(log_probs.sum(), logits), expected)
    assert unmask_log_prob(logits, eligible, eligible & False).tolist() == [-torch.inf, -torch.inf, 0]


def test_other_shapes_and_types_are_refused():
    with pytest.raises(ValueError, match="share one shape"):
        unmask_log_prob(torch.zeros(4), ALL, SETS)
    with pytest.raises(TypeError, match="boolean"):
        unmask_log_prob(SETS.float(), ALL.long(), SETS)


def test_a_group_of_3_gives_two_thirds_of_the_expected_rewards_gradient():
    logits, rewards = logits_at(2), logits_at(3, len(SETS)).detach()
    log_probs = log_probs_of(logits)
    wanted = gradient(sum(chance_of(s, logits) * reward for s, reward in zip(SETS, rewards, strict=True)), logits)
    assert_close(gradient((log_probs.exp().detach() * rewards * log_probs).sum(), logits), wanted)

    groups = torch.cartesian_prod(*[torch.arange(len(SETS))] * 3)
    drawn = log_probs[groups]
    losses, _ = clipped_loss(drawn - drawn.detach(), group_advantages(rewards[groups]), 0.2, 0.2)
    assert_close(gradient(-(drawn.detach().sum(1).exp() * losses.mean(1)).sum(), logits), wanted * 2 / 3)


def test_advantages_are_centred_scaled_and_gated():
    rewards = torch.tensor([[1.0, 3, 8], [0.1, 0.1, 0.1]], dtype=torch.float64)
    assert group_advantages(rewards).tolist() == [[-3, -1, 4], [0, 0, 0]]
    assert group_advantages(rewards, lowest=0).tolist() == [[0, 0, 4], [0, 0, 0]]
    assert_close(group_advantages(rewards, scale=True), group_advantages(rewards) / (13**0.5 + 1e-4))


def test_clipping_is_asymmetric_and_survives_a_ratio_that_overflows():
    log_ratios = torch.tensor([0.5, 0.85, 0.95, 1.25, 1.35, 3.0]).double().log().repeat(2, 1).requires_grad_()
    advantages, ratios = torch.tensor([[2.0], [-2.0]]), log_ratios.exp()
    expected = -torch.minimum(ratios * advantages, ratios.clamp(0.9, 1.3) * advantages)
    found, is_clipped = clipped_loss(log_ratios, advantages, 0.1, 0.3)
    assert_close(found, expected)
    assert_close(gradient(found.sum(), log_ratios), gradient(expected.sum(), log_ratios))
    assert is_clipped.int().tolist() == [[0, 0, 0, 0, 1, 1], [1, 1, 0, 0, 0, 0]]
    huge = torch.full((2,), 1e4, requires_grad=True)
    assert gradient(clipped_loss(huge, torch.tensor([1.0, 0]), 0.2, 0.2)[0].sum(), huge).tolist() == [0, 0]


def test_the_kl_estimate_has_the_divergences_value_and_gradient_under_any_old_policy():
    logits = logits_at(4)
    own, old, reference = log_probs_of(logits), *(log_probs_of(logits_at(seed)).detach() for seed in (5, 6))
    found, wanted = (old.exp() * kl_estimate(own, old, reference)).sum(), (own.exp() * (own - reference)).sum()
    assert_close(found, wanted)
    assert_close(gradient(found, logits), gradient(wanted, logits))
    without_ratio = (own.exp().detach() * kl_estimate(own, own, reference)).sum()
    assert_close(gradient(without_ratio, logits), gradient((reference.exp() * (reference - own)).sum(), logits))
