"""The hooks that change the noise, each row's bound, and options that would have no effect."""

import itertools
import random
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from lit_loss.functional.diffusion.bound import Draw, Levels
from lit_loss.mixins.diffusion.noise import HostBatch
from lit_loss.models import DiffusionGRPOLM, DiffusionLM
from tests.harness.diffusion import MASK, Denoiser, Diffusion, left_padded, packed, right_padded
from tests.harness.exactness import relative_error
from tests.harness.layouts import DDP, ONE_DEVICE, ZERO_3, on
from tests.harness.meta import step_on_meta
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import assert_all_raise, evaluate, fit, loader_of, run
from tests.harness.tasks import VOCAB, each_reduction, ragged_shards, row_of, shards_with, weighted_row

TIME = {"estimator": "time"}


def with_hooks(options=(), **hooks):
    methods = {name: staticmethod(hook) for name, hook in hooks.items()}
    return Diffusion(dict(options), module_class=type("Hooked", (Denoiser,), methods), is_timed=True)


def by_position(mask_rate, batch):
    return mask_rate ** (1 / (1 + batch["position_ids"]))


def falling(mask_rate, batch, is_masked):
    return 3 * mask_rate * (1 - mask_rate)


def swapped(noised_ids, mask_rate, batch, random):
    is_swapped = random.token_uniform("where") < mask_rate * random.row_uniform("share")
    return torch.where(is_swapped, (VOCAB * random.token_uniform("by")).long(), noised_ids)


ALL_HOOKS = {"token_mask_rates": by_position, "mask_rate_weight": falling, "corrupt_tokens": swapped}


def expected_loss(task, row, powers, factor):
    """Over every mask, and over time by quadrature or step by step. Target i is masked at the rate t ** powers[i]."""
    net, steps, total = network_at(task).requires_grad_(False), task.options.get("time_steps"), 0
    nodes, weights = np.polynomial.legendre.leggauss(20)
    times = (
        [(i / steps, 1 / steps) for i in range(1, steps + 1)]
        if steps
        else zip((nodes + 1) / 2, weights / 2, strict=True)
    )
    for (time, share), masked in itertools.product(times, ([True, False], [False, True], [True, True])):
        masked, rates = torch.tensor(masked), time**powers
        slopes = steps * (rates - (time - 1 / steps) ** powers) if steps else powers * rates / time
        losses = task.losses(net, row, (masked.nonzero()[:, 0] + 1).tolist(), time)
        chance = torch.where(masked, rates, 1 - rates).prod()
        total += share * factor(time) * chance * ((slopes / rates)[masked] * losses).sum()
    return total.item()


@pytest.mark.parametrize(
    ("options", "has_rates"),
    [({}, False), (TIME, True), ({"estimator": "discrete", "time_steps": 3}, True)],
    ids=["count", "time", "discrete"],
)
def test_the_loss_is_unbiased_for_the_weighted_bound_of_each_tokens_own_schedule(options, has_rates):
    hooks = {"token_mask_rates": lambda rate, batch: rate ** (3 * batch["position_ids"] - 2).abs()} if has_rates else {}
    task, row = with_hooks(options, mask_rate_weight=falling, **hooks), row_of(2, random.Random(1), prompt=1)
    batch = {key: values.repeat(20_000, 1) for key, values in row.items()}
    found = -task.module().score_rows(batch).by_row
    expected = expected_loss(task, row, torch.tensor([1.0, 4.0 if has_rates else 1.0]), lambda t: 3 * t * (1 - t))
    assert found.mean().item() == pytest.approx(expected, abs=4 * found.std().item() / len(found) ** 0.5)
    assert found.std() / len(found) ** 0.5 < 0.02 * expected


@on(ONE_DEVICE, ZERO_3)
@pytest.mark.parametrize(
    ("options", "collate"), [({"regroup": True}, left_padded), ({"block_size": 3, "end_token_id": 1}, packed)]
)
def test_hooked_noise_does_not_depend_on_the_layout(layout, options, collate):
    task, shards = with_hooks(TIME | options, **ALL_HOOKS), ragged_shards(layout.ranks, [4, 1])
    shards[-1][0] += shards[0][1]  # copies
    expected = fit(ONE_DEVICE, task, [[rows[::-1] for rows in windows_of(shards, 2)]])[0].weights
    found = fit(layout, replace(task, collate=collate), shards, accumulate_grad_batches=2)[0].weights
    assert relative_error(found[-1] - found[0], expected[-1] - expected[0]) <= 1e-5


def test_a_weight_may_depend_on_the_mask():
    task = with_hooks({"biased_flat_weights": True}, mask_rate_weight=lambda _, __, masked: masked.cumsum(1))
    batch = left_padded([row_of(n, random.Random(n), prompt=1) for n in range(3, 8)])
    flat = with_hooks({"biased_flat_weights": True}).module().score_rows(batch).by_token
    torch.testing.assert_close(task.module().score_rows(batch).by_token, flat * (flat != 0).cumsum(1))


@pytest.mark.parametrize("collate", [left_padded, packed])
@pytest.mark.parametrize("options", [{"block_size": 4}, {"canvas_length": 4}], ids=["blocks", "canvas"])
def test_a_hook_finds_a_users_values_at_their_tokens_on_a_canvas(collate, options):
    def weight(mask_rate, batch, is_masked):
        kept = batch["attention_mask"] == 1
        assert torch.equal(batch["own"][kept], batch["input_ids"][kept, None].expand(-1, 2))
        return mask_rate

    batch = collate([{"input_ids": ids, "labels": ids} for ids in map(torch.tensor, ([2, 3, 4, 1], [5, 1]))])
    batch["own"] = batch["input_ids"][..., None].repeat(1, 1, 2)
    assert with_hooks(options | {"end_token_id": 1}, mask_rate_weight=weight).module().score_rows(batch).by_row.all()


def test_rows_that_differ_only_in_what_a_hook_reads_keep_their_noise_in_any_order():
    task = with_hooks(mask_rate_weight=lambda _, batch, __: batch["own"][:, None])
    ids, own = torch.arange(5).repeat(4, 1), torch.tensor([1.0, 2, 3, 4])
    first, second = (task.module().score_rows({"input_ids": ids, "own": v}).by_row for v in (own, own.flip(0)))
    torch.testing.assert_close(first, second.flip(0))


def test_evaluation_reports_the_plain_bound():
    shards = ragged_shards(1, 2)
    hooked, plain = (evaluate(ONE_DEVICE, with_hooks(TIME, **h), shards)[0].result for h in (ALL_HOOKS, {}))
    assert hooked == plain


def test_a_corruption_reaches_the_noised_half_alone_and_the_masked_positions_are_scored():
    task, seen = with_hooks({"block_size": 2}, corrupt_tokens=lambda ids, *_: 0 * ids), []
    module, batch = task.module(), left_padded([row_of(n, random.Random(n), prompt=1) for n in (2, 5)])
    module.net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    scored = module.score_rows(batch).by_token != 0
    assert torch.equal(seen[-1], torch.cat([batch["input_ids"] * (1 - batch["attention_mask"]), batch["input_ids"]], 1))
    plain = with_hooks({"block_size": 2}).module()
    plain.net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    plain.loss_terms(batch)
    assert torch.equal(scored, seen[-1][:, :6] == MASK)


def test_a_hooked_step_reads_nothing_from_the_device():
    task = with_hooks(TIME, **ALL_HOOKS)
    step_on_meta(task.module(), task.collate(ragged_shards(1, 1)[0][0]), is_training=True)


def test_a_mask_rate_in_the_batch_is_refused_and_the_advice_works():
    ids = torch.ones(2, 4000, dtype=torch.long)
    rates = torch.tensor([[0.1], [0.7]])
    with pytest.raises(ValueError, match="give it another name, and read it in `token_mask_rates`"):
        Diffusion().module().loss_terms({"input_ids": ids[:, :3], "mask_rate": rates})
    task = with_hooks(TIME | {"biased_flat_weights": True}, token_mask_rates=lambda _, batch: batch["rate"])
    module = task.module()
    module.net.forward = lambda ids, *_: torch.zeros(*ids.shape, VOCAB)
    shares = (module.score_rows({"input_ids": ids, "rate": rates}).by_token != 0).double().mean(1)
    assert shares.tolist() == pytest.approx([0.1, 0.7], abs=0.03)


@pytest.mark.parametrize(
    ("options", "hook", "function", "text"),
    [
        ({}, "token_mask_rates", by_position, 'Set estimator="time"'),
        (TIME | {"biased_rate_range": (0.2, 0.8)}, "token_mask_rates", by_position, "mask_rate_weight"),
        (TIME, "token_mask_rates", lambda rate, _: rate / 2, "gives 0.5 at 1"),
        (TIME, "token_mask_rates", lambda rate, _: rate + 1, "above 1"),
        (TIME, "token_mask_rates", lambda rate, _: rate.detach(), "autograd cannot follow"),
        (TIME, "token_mask_rates", lambda rate, _: (rate + (rate > 0.3)) / 2, "jumps at a mask_rate of 0.3"),
        (TIME, "token_mask_rates", lambda rate, _: rate * (4 * rate - 3) ** 2, "falls on the way"),
        ({}, "mask_rate_weight", lambda rate, *_: rate[:, 0], "must return a tensor of shape"),
        ({}, "mask_rate_weight", lambda rate, *_: rate.log(), "at least 0"),
        ({}, "mask_rate_weight", lambda rate, *_: rate * torch.ones((), requires_grad=True), "never be trained"),
        ({}, "corrupt_tokens", lambda ids, *_: ids / 2, "integer ids"),
        ({}, "corrupt_tokens", lambda ids, _, batch, __: batch["labels"], "negative id"),
    ],
)
def test_a_bad_hook_is_refused(options, hook, function, text):
    batch = right_padded([row_of(3, random.Random(0), prompt=1)] * 8)
    with pytest.raises(ValueError, match=text):
        with_hooks(options, **{hook: function}).module().loss_terms(batch)


@on(DDP)
def test_an_error_in_one_ranks_hook_reaches_all(layout):
    task = with_hooks(mask_rate_weight=lambda rate, *_: rate * (1 / (len(rate) - 1)))
    rng = random.Random(0)
    shards = [[[row_of(3, rng) for _ in range(rows)]] for rows in (2, 1)]
    assert_all_raise(fit(layout, task, shards, may_fail=True), ZeroDivisionError)


@each_reduction
def test_the_term_of_each_rows_bound_is_the_usual_loss(options):
    task = Diffusion(options | {"block_size": 3, "end_token_id": 1})
    batch = packed(rows_of(ragged_shards(1, 2, make_row=weighted_row)))
    modules = task.module().double(), task.module().double()
    terms = modules[0].loss_terms(batch)["tokens"], modules[1].score_rows(batch).term()
    values = [term.local_value() for term in terms]
    found, expected = (torch.autograd.grad(v, m.net.head.weight) for v, m in zip(values, modules, strict=True))
    torch.testing.assert_close((values[0], found), (values[1], expected))


def test_a_rows_bound_has_the_gradient_of_the_enumerated_one():
    task = Diffusion({"canvas_length": 3, "end_token_id": 1, "eval_draws": 14})
    rows, module, net = (
        [row_of(n, random.Random(n), prompt=2) for n in (1, 3)],
        task.module().double(),
        network_at(task),
    )
    found = module.eval().score_rows(left_padded(rows)).by_row
    expected = -torch.stack([task.nelbo(net, row) for row in rows])
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(v[0] * v[1], n.head.weight) for v, n in ((found, module.net), (expected, net)))
    torch.testing.assert_close(*gradients)


def test_more_draws_are_unbiased_and_stratified():
    task, row = Diffusion(), row_of(4, random.Random(0), prompt=1)
    batch, bound = right_padded([row] * 3000), task.nelbo(network_at(task), row).item()
    one, four = (-task.module().score_rows(batch, draws=draws).by_row for draws in (1, 4))
    assert four.mean().item() == pytest.approx(bound, abs=4 * four.std().item() / 3000**0.5)
    assert four.std() < one.std() / 2


@pytest.mark.parametrize("options", [{"estimator": "discrete", "time_steps": 2}, {"biased_rate_range": (1, 1)} | TIME])
def test_a_network_may_take_the_logarithm_of_the_share_that_is_kept(options):
    def denoise(self, noised_ids, mask_rate, batch):
        assert (mask_rate < 1).all()
        return Denoiser.denoise(self, noised_ids, -torch.log1p(-mask_rate) / 20, batch)

    task = Diffusion(options, module_class=type("Sigma", (Denoiser,), {"denoise": denoise}), is_timed=True)
    (outcome,) = fit(ONE_DEVICE, task, ragged_shards(1, 2), accumulate_grad_batches=2)
    assert outcome.weights[-1].isfinite().all()
    assert not torch.equal(outcome.weights[-1], outcome.weights[0])
    assert task.module()._clean_logits(right_padded([row_of(3, random.Random(0))])).isfinite().all()


def test_rounding_never_makes_a_rate_1():
    source = HostBatch({"input_ids": torch.ones(2, 1, dtype=torch.long)}, Diffusion().module()).source
    rates = torch.tensor([1 - 1e-9, 1], dtype=torch.float64)
    noise = source.place(Draw(torch.ones(2, dtype=torch.bool), rates, rates)).to(torch.device("cpu"), torch.float32)
    assert noise.rates.flatten().tolist() == [1 - 2**-24] * 2


class Learned(torch.nn.Module):
    def __init__(self, power=2.0):
        super().__init__()
        self.power = torch.nn.Parameter(torch.tensor(power))

    def forward(self, times):
        return times**self.power


@pytest.mark.parametrize("is_closure", [False, True])
def test_a_schedule_with_parameters_is_refused_until_they_are_frozen(is_closure):
    learned = Learned()
    task = Diffusion(TIME | {"schedule": learned.forward if is_closure else learned})
    assert_all_raise(fit(ONE_DEVICE, task, shards_with([3]), may_fail=True), ValueError, "never be trained")
    learned.requires_grad_(False)
    assert len(fit(ONE_DEVICE, task, shards_with([3]))[0].updates) == 1


@pytest.mark.parametrize(
    ("options", "unused"),
    [
        ({"schedule_power": 3}, "schedule_power"),
        ({"schedule": "cosine"}, "schedule"),
        ({"schedule": "cosine", "estimator": "discrete", "time_steps": 1}, "schedule"),
        ({"block_size": 1, "biased_flat_weights": True}, "biased_flat_weights"),
        ({"block_size": 1, "biased_rate_range": (0.2, 0.5)}, "biased_rate_range"),
        (TIME | {"schedule": "polynomial", "schedule_power": 3, "block_size": 1, "biased_flat_weights": True}, None),
    ],
)
def test_an_option_without_effect_gets_a_warning_and_training_goes_on(options, unused):
    (outcome,) = fit(ONE_DEVICE, Diffusion(options), shards_with([3]))
    assert [text.split()[0] for text in outcome.warnings if "has no effect" in text] == [unused] * bool(unused)
    assert len(outcome.updates) == 1


def cubed(times):
    return times**3


@pytest.mark.parametrize(
    "schedule",
    [cubed, lambda t: t**3, partial(torch.pow, exponent=3), Learned(3.0).requires_grad_(False)],
    ids=["named", "lambda", "partial", "module"],
)
def test_a_shipped_models_schedule_reloads(schedule, tmp_path):
    module = DiffusionLM(vocab_size=VOCAB, width=8, layers=1, schedule=schedule, **TIME)

    def script(trainer, _):
        trainer.fit(module, loader_of([{"input_ids": torch.tensor([[1, 2, 3]])}]))
        trainer.save_checkpoint(tmp_path / "saved.ckpt")

    ids, times = torch.tensor([[1]]), torch.rand(50, dtype=torch.float64)
    for _ in range(2):  # the reloaded module trains, and is saved again
        run(ONE_DEVICE, script)
        expected = module.generate(ids, max_new_tokens=20, steps=4)
        module = DiffusionLM.load_from_checkpoint(tmp_path / "saved.ckpt", weights_only=True)
        assert torch.equal(module.generate(ids, max_new_tokens=20, steps=4), expected)
        torch.testing.assert_close(module.schedule(times), times**3, rtol=0, atol=0 if schedule is cubed else 1e-6)


def test_a_table_that_misses_a_steep_schedule_gets_a_warning_and_still_gives_the_bound():
    build = partial(DiffusionLM, vocab_size=VOCAB, width=8, layers=1, **TIME)
    with pytest.warns(UserWarning, match="misses its rates by up to 0.0079"):
        table = build(schedule=lambda t: t.sqrt()).hparams["schedule"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        build(schedule=lambda t: t**3)
    # A token is masked with the chance m(t), so its weight must make that m'(t), whose mean is 1.
    times = (torch.arange(10_000, dtype=torch.float64) + 0.5) / 10_000
    draw = build(schedule=table)._training_estimator().draw(Levels(*torch.ones(2, len(times), dtype=torch.long)), times)
    assert (draw.weights * draw.rates).mean().item() == pytest.approx(1, abs=1e-9)


def test_any_other_function_must_be_given_again_and_is_never_replaced_by_a_default(tmp_path):
    functions = {"rewards": {"one": lambda rollouts: 1}, "rollout_sampler": cubed}
    module = DiffusionGRPOLM(vocab_size=VOCAB, width=8, layers=1, likelihood="one_pass", **functions)
    saved = {"state_dict": module.state_dict(), "hyper_parameters": dict(module.hparams)}
    torch.save(saved | {"pytorch-lightning_version": "2.5.0"}, tmp_path / "saved.ckpt")
    load = partial(DiffusionGRPOLM.load_from_checkpoint, tmp_path / "saved.ckpt", weights_only=True)
    ids = torch.tensor([[1, 2]])
    with pytest.raises(ValueError, match="give it to load_from_checkpoint again"):
        load().rollout({"input_ids": ids})
    with pytest.raises(ValueError, match="rewards must map"):
        run(ONE_DEVICE, lambda trainer, _: trainer.fit(load(rollout_sampler=cubed), loader_of([{"input_ids": ids}])))
    torch.testing.assert_close(load(**functions).log_likelihood(ids, draws=2), module.log_likelihood(ids, draws=2))
