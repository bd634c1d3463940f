"""``log_likelihood`` and validation: the true bound, with an error bar that can be trusted."""

import math
import random
from dataclasses import replace

import pytest
import torch

from lit_loss.models import DiffusionLM
from tests.harness.diffusion import Denoiser, Diffusion, Oracle, left_padded, packed, right_padded
from tests.harness.layouts import DDP, DDP_3, ENGINES, FSDP, ONE_DEVICE, ZERO_3, on
from tests.harness.reference import network_at, rows_of
from tests.harness.runs import evaluate, fit, loader_of, run
from tests.harness.tasks import VOCAB, each_reduction, ragged_shards, reduce_rows, row_of, shards_with, weighted_row

LAYOUTS = {
    "plain": {},
    "blocks": {"block_size": 3},
    "shift": {"shift_logits": True},
    "blocks_and_shift": {"block_size": 2, "shift_logits": True},
    "canvas": {"canvas_length": 5, "end_token_id": 1},
}
each_layout = pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)


def short_rows(lengths=(5, 1, 0, 3, 4), seed=0):
    rng = random.Random(seed)
    return [row_of(length, rng, prompt=rng.randint(0 if length > 1 else 1, 3)) for length in lengths]


def bounds(task, rows):
    return torch.tensor([float(task.nelbo(network_at(task).requires_grad_(False), row)) for row in rows], dtype=float)


@each_layout
@pytest.mark.parametrize("collate", [right_padded, left_padded])
def test_enumeration_gives_each_rows_bound_given_its_prompt(options, collate):
    task, rows = Diffusion(options), short_rows()
    result = task.module().double().log_likelihood(**collate(rows), draws="exact")
    torch.testing.assert_close(result.value, -bounds(task, rows), rtol=1e-10, atol=0)
    assert result.stderr.tolist() == [0] * len(rows)


def test_a_row_is_enumerated_as_soon_as_the_draws_allow_whatever_its_batch_mates():
    task, rows = Diffusion(), short_rows([3, 4, 2])
    result = task.module().double().log_likelihood(**right_padded(rows), draws=15)
    torch.testing.assert_close(result.value[[0, 2]], -bounds(task, rows)[[0, 2]], rtol=1e-10, atol=0)
    assert (result.stderr > 1e-12).tolist() == [False, True, False]


class CountsPasses(Denoiser):
    def denoise(self, noised_ids, mask_rate, batch):
        if not self.is_filler:
            self.seen.append(len(noised_ids))
        return super().denoise(noised_ids, mask_rate, batch)


@pytest.mark.parametrize(
    ("options", "lengths", "passes"), [({}, [1], 2), ({}, [1, 3, 0, 2], 8), ({"block_size": 2}, [7, 1], 4)]
)
@pytest.mark.parametrize("draws", [128, 15])
def test_the_passes_stop_once_every_row_is_exact_and_the_values_stay(options, lengths, passes, draws):
    task, rows = Diffusion(options, module_class=CountsPasses), short_rows(lengths)
    module = task.module().double()
    result = module.log_likelihood(**right_padded(rows), draws=draws)
    assert len(module.seen) == passes
    torch.testing.assert_close(result.value, -bounds(task, rows), rtol=1e-10, atol=0)
    assert result.stderr.max() < 1e-12


def test_a_network_that_bins_the_rate_gets_all_its_draws_alone_as_beside_a_long_row():
    class Binned(Denoiser):
        def denoise(self, noised_ids, mask_rate, batch):
            return super().denoise(noised_ids, (mask_rate > 0.9).float(), batch)

    module, rows = Diffusion(module_class=Binned, is_timed=True).module().double(), short_rows([1, 9])
    alone, beside = (module.log_likelihood(**right_padded(part), draws=45) for part in (rows[:1], rows))
    torch.testing.assert_close((alone.value, alone.stderr), (beside.value[:1], beside.stderr[:1]))
    assert alone.stderr > 0


@on(ZERO_3, FSDP)
def test_with_sharded_weights_the_ranks_stop_when_the_last_is_exact(layout):
    batches = [right_padded([row]) for row in short_rows([1, 2])]

    def build():
        torch.manual_seed(0)
        return DiffusionLM(vocab_size=VOCAB, width=8, heads=2, learning_rate=0, probe_denoiser=False)

    def script(trainer, rank):
        trainer.fit(module := build(), loader_of(batches[:1]))
        passes = []
        next(m for m in module.modules() if isinstance(m, torch.nn.Embedding)).register_forward_hook(
            lambda *_: passes.append(1)
        )
        return module.log_likelihood(**batches[rank], draws=128).value.item(), len(passes)

    for outcome, batch in zip(run(layout, script, use_distributed_sampler=False), batches, strict=True):
        assert outcome.result == (pytest.approx(build().log_likelihood(**batch, draws=128).value.item(), rel=1e-5), 4)


@on(ZERO_3)
def test_with_sharded_weights_bad_input_on_one_rank_is_raised_on_all(layout):
    def script(trainer, rank):
        trainer.fit(module := Diffusion().module(), loader_of([right_padded(short_rows())]))
        module.log_likelihood(torch.tensor([[1, VOCAB if rank else 2]]), draws=2)

    first, second = (str(o.error) for o in run(layout, script, use_distributed_sampler=False, may_fail=True))
    assert "failed on another rank" in first
    assert "is among the targets" in second


def test_without_labels_every_kept_token_is_scored():
    (row,), module = short_rows([4]), Diffusion().module()
    ids = row["input_ids"][None]
    assert module.log_likelihood(ids, draws=4) == module.log_likelihood(ids, ids, draws=4)
    padded = module.log_likelihood(ids.repeat(1, 2), attention_mask=torch.cat([0 * ids, 0 * ids + 1], 1), draws=4)
    torch.testing.assert_close(padded, module.log_likelihood(ids, draws=4))


def test_blocks_of_one_give_the_autoregressive_loss_and_one_block_gives_the_plain_bound():
    ids, net = torch.tensor([[3, 1, 4, 1, 5]]), network_at(Diffusion())
    steps = [torch.cat([ids[:, :i], torch.tensor([[VOCAB]])], 1) for i in range(5)]
    logits = [net(x, torch.ones(1, 1, x.numel(), x.numel()).tril(), torch.arange(x.numel())) for x in steps]
    autoregressive = sum(x[0, -1, :VOCAB].log_softmax(0)[token] for x, token in zip(logits, ids[0], strict=True))

    def value(draws, **options):
        return Diffusion(options).module().double().log_likelihood(ids, draws=draws).value.item()

    assert value(1, block_size=1) == pytest.approx(autoregressive.item(), rel=1e-10)
    assert value(6, block_size=5) == pytest.approx(value(6), rel=1e-10)


def test_true_conditionals_make_the_bound_tight():
    oracle = Oracle()
    torch.testing.assert_close(oracle.log_likelihood(oracle.sequences, draws="exact").value, oracle.joint.log())
    answers = oracle.sequences.masked_fill(torch.tensor([True, False, True, False]), -100)
    joint = oracle.joint.view(3, 3, 3, 3)
    given_prompt = (joint / joint.sum((1, 3), keepdim=True)).flatten().log()
    torch.testing.assert_close(oracle.log_likelihood(oracle.sequences, answers, draws="exact").value, given_prompt)


@pytest.mark.parametrize("draws", [2, 3, 8, 13])
@pytest.mark.parametrize("options", [{}, {"block_size": 5}], ids=["plain", "blocks"])
def test_over_many_seeds_the_value_is_unbiased_and_the_standard_error_is_its_spread(draws, options):
    task, row, seeds = Diffusion(options), row_of(8, random.Random(0), prompt=2), 4000
    batch = right_padded([row] * seeds) | {"sample_id": torch.arange(seeds)}
    value, stderr = task.module().log_likelihood(**batch, draws=draws)
    assert value.mean().item() == pytest.approx(-bounds(task, [row]).item(), abs=4 * value.std().item() / seeds**0.5)
    assert stderr.square().mean().sqrt().item() == pytest.approx(value.std().item(), rel=0.06)


def test_the_standard_error_knows_what_stratification_has_removed():
    class HarderWhenMoreIsMasked(Denoiser):
        def forward(self, input_ids):
            share = (input_ids == VOCAB).double().mean(1)[:, None, None]
            return (9 * share * torch.arange(VOCAB)).expand(*input_ids.shape, -1)

    module, ids = Diffusion(module_class=HarderWhenMoreIsMasked).module(), torch.zeros(1, 50, dtype=torch.long)
    results = {draws: [module.log_likelihood(ids, draws=draws, seed=s) for s in range(150)] for draws in (2, 16)}
    (few, _), (many, stderr) = (map(torch.cat, zip(*r, strict=True)) for r in results.values())
    assert many.std() < few.std() / 15  # independent draws would give a factor of 2.8
    assert stderr.square().mean().sqrt().item() == pytest.approx(many.std().item(), rel=0.15)


def test_a_time_conditioned_network_gets_its_bound_and_is_never_called_exact():
    task, row, seeds = Diffusion(is_timed=True), row_of(2, random.Random(1)), 4000
    net = network_at(task).requires_grad_(False)
    bound = sum(
        rate ** (len(masked) - 1) * (1 - rate) ** (2 - len(masked)) * task.losses(net, row, masked, rate).sum() / 200
        for rate in ((i + 0.5) / 200 for i in range(200))
        for masked in ([1], [2], [1, 2])
    )
    for draws in (2, "exact"):
        batch = right_padded([row] * seeds) | {"sample_id": torch.arange(seeds)}
        value, stderr = task.module().log_likelihood(**batch, draws=draws)
        assert value.mean().item() == pytest.approx(-bound.item(), abs=4 * value.std().item() / seeds**0.5)
        assert stderr.square().mean().sqrt().item() == pytest.approx(value.std().item(), rel=0.06)


def test_one_draw_has_no_standard_error():
    assert Diffusion().module().log_likelihood(torch.tensor([[1, 2, 3]]), draws=1).stderr.isnan().all()
    (outcome,) = evaluate(ONE_DEVICE, Diffusion({"eval_draws": 1}), ragged_shards(1, 1))
    assert set(outcome.result) == {"val_loss", "val_tokens", "val_perplexity"}


def test_it_scores_without_dropout_and_leaves_each_layers_mode_alone():
    module, ids = Diffusion().module(), torch.tensor([[1, 2, 3]])
    expected = module.log_likelihood(ids, draws=2)
    module.net.head = torch.nn.Sequential(torch.nn.Dropout(), module.net.head.eval())
    assert module.log_likelihood(ids, draws=2) == expected
    assert [layer.training for layer in module.net.head] == [True, False]


@on(*ENGINES, DDP_3)
@pytest.mark.parametrize("options", [{}, {"block_size": 3, "eval_draws": 5}], ids=["plain", "blocks"])
def test_validation_is_the_same_at_any_batch_size_padding_and_number_of_ranks(layout, options):
    task, shards = Diffusion(options), ragged_shards(layout.ranks, [11, 2, 0])
    rows = rows_of(shards)
    tokens = sum((row["labels"] != -100).sum() for row in rows)
    alone = [task.module().log_likelihood(**right_padded([r]), draws=options.get("eval_draws", 2)) for r in rows]
    (whole,) = evaluate(ONE_DEVICE, task, [[rows]])
    assert whole.result["val_loss"] == pytest.approx(-sum(value for value, _ in alone).item() / tokens.item())
    assert whole.result["val_perplexity"] == pytest.approx(math.exp(whole.result["val_loss"]))
    for collate in (left_padded, packed):
        for outcome in evaluate(layout, replace(task, collate=collate), shards):
            assert outcome.result == pytest.approx(whole.result, rel=1e-5)


def test_a_canvas_adds_to_the_perplexitys_nats_but_not_to_its_tokens():
    result = evaluate(ONE_DEVICE, Diffusion({"canvas_length": 8, "end_token_id": 0}), shards_with([2, 6]))[0].result
    assert result["val_perplexity"] == pytest.approx(math.exp(result["val_loss"] * 16 / 8))


@pytest.mark.parametrize(("last", "added"), [(0, 3), (1, 0)])
def test_only_a_document_that_has_ended_gets_its_last_block_filled(last, added):
    ids, blocks = [5, 4, 3, 2, last], {"block_size": 4}
    found = Diffusion(blocks | {"end_token_id": 0}).module().log_likelihood(torch.tensor([ids]), draws=4)
    assert found == Diffusion(blocks).module().log_likelihood(torch.tensor([ids + [0] * added]), draws=4)


def test_validation_does_not_change_with_the_update_and_testing_agrees():
    task, shards = Diffusion(learning_rate=0), ragged_shards(1, 3)
    (outcome,) = fit(ONE_DEVICE, task, shards, validation=shards, max_epochs=2)
    first, second = ((v["val_perplexity"], v["val_perplexity_stderr"]) for v in outcome.validations)
    tested = evaluate(ONE_DEVICE, task, shards, stage="test")[0].result
    assert first == second == (tested["test_perplexity"], tested["test_perplexity_stderr"])


@each_reduction
def test_validation_reports_the_true_bound_whatever_the_training_objective(options):
    biased = {"estimator": "discrete", "time_steps": 2, "biased_rate_range": (0.4, 0.6), "biased_flat_weights": True}
    task = Diffusion(options | biased | {"block_size": 3, "eval_draws": 14})
    shards = ragged_shards(1, 2, make_row=weighted_row)
    rows = [{key: row[key] for key in ("input_ids", "labels", "group_id")} for row in rows_of(shards)]
    totals, counts = bounds(task, rows), torch.tensor([(row["labels"] != -100).sum() for row in rows])
    result = evaluate(ONE_DEVICE, task, [[rows]])[0].result
    expected = reduce_rows(totals, counts, torch.stack([row["group_id"] for row in rows]), options)
    assert (result["val_loss"], result["val_perplexity_stderr"]) == (pytest.approx(expected.item()), 0)
    weighted = evaluate(ONE_DEVICE, replace(task, options=task.options | {"label_smoothing": 0.2}), shards)[0].result
    assert weighted["val_perplexity"] == pytest.approx((totals.sum() / counts.sum()).exp().item(), rel=1e-5)


@pytest.mark.parametrize("copies", [1, 6])
def test_the_perplexitys_standard_error_is_its_spread_over_seeds_even_with_copies_of_rows(copies):
    rng = random.Random(0)
    batches = [right_padded([row_of(9, rng) for _ in range(24 // copies)] * copies)]

    def script(trainer, _):
        modules = (Diffusion({"seed": seed}).module() for seed in range(120))
        return [trainer.validate(module, loader_of(batches), verbose=False)[0] for module in modules]

    results = run(ONE_DEVICE, script, logger=False)[0].result
    values, errors = (torch.tensor([r[name] for r in results]) for name in ("val_perplexity", "val_perplexity_stderr"))
    assert errors.square().mean().sqrt().item() == pytest.approx(values.std().item(), rel=0.2)


@on(ONE_DEVICE, DDP, ZERO_3)
def test_a_validation_step_of_the_users_can_score_and_sample(layout):
    class Samples(Denoiser):
        def validation_step(self, batch):
            prompt = torch.tensor([[1, 2]])
            self.seen = self.generate(prompt, max_new_tokens=5).tolist(), self.log_likelihood(prompt, draws=2).value
            return self.normalized_loss(self.loss_terms(batch))

    task, shards = Diffusion(module_class=Samples, learning_rate=0), ragged_shards(layout.ranks, [3, 1])
    expected, module = evaluate(ONE_DEVICE, Diffusion(), [[rows_of(shards)]])[0].result, task.module()
    module.validation_step(right_padded(shards[0][0]))
    for outcome in fit(layout, task, shards, validation=shards, max_epochs=2):
        assert {name: outcome.validations[-1][name] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert outcome.result == (module.seen[0], pytest.approx(module.seen[1]))
