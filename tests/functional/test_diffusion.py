"""The identities behind the bound, by enumeration in float64, for values and gradients."""

import itertools
import math

import numpy as np
import pytest
import torch

from lit_loss.functional.diffusion.bound import Estimator, Levels
from lit_loss.functional.diffusion.schedules import schedule_of
from lit_loss.functional.diffusion.strata import evaluation_draw, window_strata
from lit_loss.functional.keys import key_of, uniform

LENGTH, VOCABULARY = 4, 3
SUBSETS = torch.tensor(list(itertools.product([False, True], repeat=LENGTH)))
SCHEDULES = ["linear", "cosine", "polynomial", lambda t: (t + t**3) / 2]
NODES, NODE_WEIGHTS = (torch.tensor(part) for part in np.polynomial.legendre.leggauss(48))
TIMES, TIME_WEIGHTS = (NODES + 1) / 2, NODE_WEIGHTS / 2


class Table:
    """The most general denoiser of one sequence: its own logits for every set of masked positions."""

    def __init__(self, *, is_timed=False):
        shape = (2, 2**LENGTH, LENGTH, VOCABULARY)
        self.logits = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        self.logits.requires_grad_()
        self.is_timed = is_timed

    def losses(self, masked, rates=None):
        """``[n, LENGTH]`` masks, to each position's loss. The true token is 0."""
        logits = self.logits[:, (masked * 2 ** torch.arange(LENGTH)).sum(-1)]
        by_rate = 3 * logits[1] * rates[:, None, None] ** 2 if self.is_timed else 0
        return -(logits[0] + by_rate).log_softmax(-1)[..., 0] * masked

    def mean_over_orders(self):
        orders = torch.tensor(list(itertools.permutations(range(LENGTH))))
        return sum((self.losses(orders >= step) * (orders == step)).sum(1) for step in range(LENGTH)).mean()

    def at_rate(self, rate):
        """The expected summed loss when each position is masked with this probability."""
        probabilities = torch.where(SUBSETS, rate, 1 - rate).prod(1)
        return probabilities @ self.losses(SUBSETS, rate.expand(len(SUBSETS))).sum(1)

    def assert_same(self, found, expected):
        torch.testing.assert_close(found, expected, rtol=1e-10, atol=0)
        gradients = [torch.autograd.grad(value, self.logits, retain_graph=True) for value in (found, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-13)


def estimator(name, schedule="linear", **options):
    return Estimator(name, schedule_of(schedule, 2.0), **options)


def levels_of(units, length=LENGTH):
    return Levels(torch.full((units,), length), torch.arange(units))


def cells(number):
    return (torch.arange(number, dtype=torch.float64) + 0.5) / number


def mean_estimate(table, estimator, uniforms, probabilities):
    """Over the given uniform numbers, and over every mask at the rate that each stands for."""
    draw = estimator.draw(levels_of(len(uniforms)), uniforms)
    return sum(p * w * table.at_rate(rate) for p, w, rate in zip(probabilities, draw.weights, draw.rates, strict=True))


def test_the_count_form_is_the_mean_over_all_orders_of_the_autoregressive_loss():
    orders = torch.tensor(list(itertools.permutations(cells(LENGTH).tolist())), dtype=torch.float64)
    table, levels = Table(), levels_of(LENGTH * len(orders))
    levels.values = orders.repeat(LENGTH, 1).flatten()
    draw = estimator("count").draw(levels, cells(LENGTH).repeat_interleave(len(orders)))
    estimates = draw.weights * table.losses(draw.masked.view(-1, LENGTH)).sum(1)
    table.assert_same(estimates.mean(), table.mean_over_orders())


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_time_form_gives_the_same_bound_under_any_schedule(schedule):
    table = Table()
    table.assert_same(mean_estimate(table, estimator("time", schedule), TIMES, TIME_WEIGHTS), table.mean_over_orders())


def test_the_time_form_masks_each_position_independently_at_its_rate():
    draw = estimator("time", "polynomial").draw(levels_of(40_000), torch.full((40_000,), 0.6, dtype=torch.float64))
    frequencies = (draw.masked.view(-1, 1, LENGTH) == SUBSETS).all(-1).double().mean(0)
    assert frequencies.tolist() == pytest.approx(torch.where(SUBSETS, 0.36, 0.64).prod(1).tolist(), abs=0.006)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_discrete_time_weighs_each_step_and_tends_to_the_continuous_bound(schedule):
    table, rate = Table(), schedule_of(schedule, 2.0)

    def discrete(steps):
        return mean_estimate(
            table, estimator("discrete", schedule, time_steps=steps), cells(steps), [1 / steps] * steps
        )

    grid = rate(torch.linspace(0, 1, 4, dtype=torch.float64))
    table.assert_same(discrete(3), sum((t - s) / t * table.at_rate(t) for s, t in itertools.pairwise(grid)))
    gaps = [abs(discrete(steps) - table.mean_over_orders()).item() for steps in (4, 40, 400)]
    assert gaps[2] < gaps[1] / 8 < gaps[0] / 40


def test_a_time_conditioned_network_needs_beta_rates_and_is_biased_by_k_over_l():
    table, masks = Table(is_timed=True), SUBSETS[1:]
    k = masks.sum(1)
    subset_weights = 1 / torch.tensor([size * math.comb(LENGTH, size) for size in k.tolist()], dtype=torch.float64)
    bound = mean_estimate(table, estimator("time", "cosine"), TIMES, TIME_WEIGHTS)
    beta = torch.distributions.Beta(k.double(), (LENGTH - k + 1).double())
    by_rate = [(subset_weights * beta.log_prob(t).exp()) @ table.losses(masks, t.expand(len(k))).sum(1) for t in TIMES]
    table.assert_same(TIME_WEIGHTS @ torch.stack(by_rate), bound)
    assert abs(subset_weights @ table.losses(masks, k / LENGTH).sum(1) - bound) > 0.01 * bound


@pytest.mark.parametrize("k", range(1, LENGTH + 1))
def test_the_count_form_draws_beta_rates_whatever_the_subset(k):
    draw = estimator("count").draw(levels_of(20_000), cells(LENGTH)[k - 1].expand(20_000))
    masks = draw.masked.view(-1, LENGTH)
    for subset in SUBSETS[SUBSETS.sum(1) == k]:
        rates = draw.rates[(masks == subset).all(1)].sort().values
        assert len(rates) == pytest.approx(20_000 / math.comb(LENGTH, k), rel=0.05)
        cdf = sum(math.comb(LENGTH, j) * rates**j * (1 - rates) ** (LENGTH - j) for j in range(k, LENGTH + 1))
        assert (cdf - cells(len(rates))).abs().max() < 1.95 / len(rates) ** 0.5  # Kolmogorov-Smirnov at 0.1%


@pytest.mark.parametrize("length", [1, 2, 5, 64])
def test_every_k_is_equally_likely_and_each_draw_weighs_l_tokens(length):
    uniforms = torch.cat([cells(6 * length), torch.tensor([0.0, 1.0])])
    draw = estimator("count").draw(levels_of(len(uniforms), length), uniforms)
    k = draw.masked.view(-1, length).sum(1)
    assert k.tolist() == [*sorted(list(range(1, length + 1)) * 6), 1, length]
    assert (k * draw.weights).tolist() == pytest.approx([length] * len(k), rel=1e-15)


def test_stopping_the_schedule_short_or_cutting_small_times_would_bias_the_bound():
    uniform_model, other = Table(), Table()
    uniform_model.logits = torch.zeros_like(other.logits)
    other.logits = torch.zeros_like(other.logits)
    other.logits[0, [1, 2, 4, 8], :, 0] = 20  # like any real model, it finds a lone masked token easy

    def per_token(table, estimator):
        return mean_estimate(table, estimator, TIMES, TIME_WEIGHTS).item() / LENGTH

    stopped, cut = estimator("time", lambda t: 0.999 * t), estimator("time", rate_range=(0.001, 1))
    assert per_token(uniform_model, stopped) == pytest.approx(0.999 * math.log(VOCABULARY), rel=1e-12)
    for unharmed in (estimator("time"), cut):
        assert per_token(uniform_model, unharmed) == pytest.approx(math.log(VOCABULARY), rel=1e-12)
    assert per_token(other, cut) / per_token(other, estimator("time")) == pytest.approx(1.001, abs=1e-5)


def test_the_time_form_is_never_clamped_so_its_variance_has_no_limit():
    times = 10.0 ** -torch.arange(1, 16, dtype=torch.float64)
    draw = estimator("time").draw(levels_of(len(times), 1), times)
    assert torch.equal(draw.rates, times)
    torch.testing.assert_close(draw.rates * draw.weights**2, 1 / times)  # the second moment, whose integral diverges


@pytest.mark.parametrize("draws", [30, 31, 44, 61, 90])
def test_evaluation_enumerates_the_subsets_once_there_are_draws_enough(draws):
    table, arguments = Table(), (torch.tensor([5]), torch.tensor([LENGTH]))
    drawn = [evaluation_draw(*arguments, seed=0, index=index, draws=draws) for index in range(draws)]
    estimates = torch.cat([draw.weights * table.losses(draw.masked[None]).sum() for draw in drawn])
    table.assert_same(estimates.mean(), table.mean_over_orders())


def test_a_window_has_one_draw_in_each_stratum_and_each_unit_is_uniform():
    keys, tiebreaks = torch.tensor([7, 7, 7, -2, 2**62]), torch.tensor([0, 0, 1, 0, 0])
    uniforms = torch.stack([window_strata(keys, tiebreaks, seed=3, step=step)[1] for step in range(3000)])
    assert ((5 * uniforms).long().sort(1).values == torch.arange(5)).all()
    # This would fail if a unit's place within its stratum went with the hash that picks the stratum.
    assert (uniforms.sort(0).values - cells(3000)[:, None]).abs().max() < 1.95 / 3000**0.5
    first = (5 * uniforms).frac()[uniforms < 0.2]
    assert first.mean().item() == pytest.approx(0.5, abs=0.02)


def test_strata_go_with_the_units_whatever_their_order():
    keys, tiebreaks, order = torch.tensor([7, 7, 3, 7, 9]), torch.tensor([4, 1, 0, 2, 0]), torch.tensor([3, 0, 4, 1, 2])
    seeds, uniforms = window_strata(keys, tiebreaks, seed=0, step=0)
    moved_seeds, moved_uniforms = window_strata(keys[order], tiebreaks[order], seed=0, step=0)
    assert torch.equal(moved_seeds, seeds[order])
    assert torch.equal(moved_uniforms, uniforms[order])
    assert len(seeds.unique()) == 5


@pytest.mark.parametrize(("units", "distinct"), [(0, 1), (1, 1), (9, 1), (200, 20), (40_000, 10**5), (500, 2**62)])
@pytest.mark.parametrize("kinds", [1, 3], ids=["copies", "tiebreaks"])
def test_strata_are_those_of_their_plain_definition(units, distinct, kinds):
    """Released runs have drawn these, so they must never change."""
    generator = torch.Generator().manual_seed(units)
    keys, tiebreaks = (torch.randint(top, (units,), generator=generator) for top in (distinct, kinds))
    occurrences, seen = [0] * units, {}
    for _, unit, key in sorted(zip(tiebreaks.tolist(), range(units), keys.tolist(), strict=True)):
        occurrences[unit] = seen[key] = seen.get(key, -1) + 1
    names = key_of(0, 5, 7, keys, torch.tensor(occurrences))
    expected = key_of(names, 4), (key_of(names, 2).argsort().argsort() + uniform(key_of(names, 3))) / units
    torch.testing.assert_close(window_strata(keys, tiebreaks, seed=5, step=7), expected, rtol=0, atol=0)


def test_keys_are_splitmix64_and_their_numbers_stay_inside_0_and_1():
    assert key_of(torch.tensor(0)).item() % 2**64 == 0xE220A8397B1DCDAF  # the generator's first output from seed 0
    assert key_of(torch.tensor(1), 2) != key_of(torch.tensor(2), 1)
    assert uniform(torch.tensor([0, -1])).tolist() == [2**-53, 1 - 2**-53]
