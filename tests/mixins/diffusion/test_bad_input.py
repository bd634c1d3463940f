"""What masked diffusion refuses, on every rank and with the fix, and what it warns of."""

import math

import pytest
import torch

from lit_loss.models import DiffusionLM
from tests.harness.diffusion import MASK, Denoiser, Diffusion, packed, right_padded
from tests.harness.layouts import DDP, ONE_DEVICE, ZERO_3, on
from tests.harness.runs import assert_all_raise, evaluate, fit, loader_of, run
from tests.harness.tasks import shards_with

IDS = torch.tensor([[1, 2, 3, 4]])


class OwnStep(Denoiser):
    def validation_step(self, batch):
        return super().validation_step(batch)


@on(ONE_DEVICE, DDP, ZERO_3)
@pytest.mark.parametrize("call", [fit, evaluate])
@pytest.mark.parametrize("module_class", [Denoiser, OwnStep])
def test_a_literal_mask_id_among_one_ranks_targets_stops_every_rank(layout, call, module_class):
    shards = shards_with([4, 4], [4, 4])[: layout.ranks]
    for values in shards[-1][1][0].values():
        values[3] = MASK
    outcomes = call(layout, Diffusion({"block_size": 2}, module_class=module_class), shards, may_fail=True)
    assert_all_raise(outcomes, ValueError, f"mask id {MASK} is among the targets, at position 3 of row 0")


def test_a_mask_id_in_the_prompt_or_the_padding_is_fine():
    ids, mask = torch.tensor([[MASK, 1, 2, MASK]]), torch.tensor([[1, 1, 1, 0]])
    result = Diffusion().module().log_likelihood(ids, torch.tensor([[-100, 1, 2, MASK]]), attention_mask=mask, draws=2)
    assert result.value.isfinite().all()


@pytest.mark.parametrize(
    ("options", "batch", "text"),
    [
        ({}, {"input_ids": IDS, "labels": IDS + 1}, "don't shift or mask"),
        ({}, {"input_ids": IDS.masked_fill(IDS == 2, MASK), "labels": IDS}, "without a masking collator"),
        ({}, {"input_ids": IDS, "shift_labels": IDS}, "set shift_logits"),
        ({}, {"labels": IDS}, "needs the clean `input_ids`"),
        ({}, {"input_ids": IDS, "labels": IDS[:, :2]}, "prompt and answer in one row"),
        ({}, {"input_ids": IDS + 11}, "outside the vocabulary of 11"),
        (
            {"vocab_size": None, "mask_token_id": 0},
            {"input_ids": IDS, "sample_id": torch.ones(1)},
            "must hold integers",
        ),
        ({}, {"input_ids": IDS, "sample_id": torch.arange(3)}, "one per row"),
        ({"canvas_length": 3, "end_token_id": 0}, {"input_ids": IDS}, "4 tokens, more than canvas_length=3"),
        (
            {"block_size": 2},
            {"input_ids": IDS, "labels": IDS, "attention_mask": torch.ones(1, 1, 4, 4)},
            "position_ids",
        ),
    ],
)
def test_a_batch_that_cannot_be_scored_is_refused(options, batch, text):
    outcomes = run(ONE_DEVICE, lambda t, _: t.fit(Diffusion(options).module(), loader_of([batch])), may_fail=True)
    assert_all_raise(outcomes, ValueError, text)
    with pytest.raises(ValueError, match=text):
        Diffusion(options).module().loss_terms(batch)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int16])
def test_compact_ids_are_not_mistaken_for_the_mask(dtype):
    module = DiffusionLM(width=8)  # whose mask id, 257, is 1 as a byte
    assert module.log_likelihood(IDS.to(dtype), draws=2) == module.log_likelihood(IDS, draws=2)


def test_a_target_beyond_the_logits_is_refused_without_a_vocab_size():
    class Narrow(Denoiser):
        def forward(self, input_ids):
            return self.net(input_ids)[..., :4]

    task = Diffusion({"vocab_size": None}, module_class=Narrow)
    outcomes = run(ONE_DEVICE, lambda t, _: t.fit(task.module(), loader_of([{"input_ids": IDS}])), may_fail=True)
    assert_all_raise(outcomes, ValueError, "outside the vocabulary of 4")
    with pytest.raises(ValueError, match="outside the vocabulary of 4"):
        task.module().log_likelihood(IDS, draws=2)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"mask_token_id": None}, "mask_token_id must be an integer"),
        ({"eval_draws": 0}, "eval_draws must be an integer of at least 1"),
        ({"block_size": 2.5}, "block_size must be an integer"),
        ({"estimator": "continuous"}, "('count', 'time', 'discrete')"),
        ({"estimator": "discrete"}, "time_steps goes with"),
        ({"time_steps": 8}, "time_steps goes with"),
        ({"schedule": "log"}, "('linear', 'cosine', 'polynomial')"),
        ({"schedule": "polynomial", "schedule_power": 0}, "schedule_power must be above 0"),
        ({"schedule": lambda t: 0.999 * t}, "goes from 0 to 0.999"),
        ({"schedule": lambda t: 1 - t}, "not the share that is kept"),
        ({"schedule": lambda t: t + (4 * math.pi * t).sin()}, "falls on the way"),
        ({"schedule": lambda t: math.sin(t)}, "by torch operations"),
        ({"schedule": lambda t: t.detach() ** 2, "estimator": "time"}, "autograd cannot follow"),
        ({"schedule": lambda t: (4 * t).floor() / 4, "estimator": "time"}, "jumps"),
        ({"biased_rate_range": (0.8, 0.3)}, "(lowest, highest)"),
        ({"canvas_length": 8}, "needs end_token_id"),
        ({"end_token_id": 0}, "goes with canvas_length or block_size"),
        ({"schedule": lambda t: (t > 0) * (0.3 + 0.7 * t), "estimator": "time"}, "jumps"),
        ({"schedule": lambda t: 0.99 * t + 0.01 * (t > 0.5), "estimator": "time"}, "jumps"),
        ({"canvas_length": 8, "end_token_id": MASK}, "differ from mask_token_id"),
        ({"reduction": "mean"}, "token_mean"),
    ],
)
def test_a_bad_option_is_named_before_the_first_step(options, text):
    (outcome,) = outcomes = fit(ONE_DEVICE, Diffusion(options), shards_with([3]), may_fail=True)
    assert_all_raise(outcomes, ValueError, text)
    assert not outcome.weights


@pytest.mark.parametrize("schedule", [torch.sqrt, lambda t: t**9, lambda t: torch.maximum(t / 2, 2 * t - 1)])
def test_a_users_schedule_may_be_steep_or_bent(schedule):
    (outcome,) = fit(ONE_DEVICE, Diffusion({"schedule": schedule, "estimator": "time"}), shards_with([9, 9, 9]))
    assert len(outcome.updates) == 3


@pytest.mark.parametrize(("draws", "text"), [(0, "at least 1"), ("all", "must be an integer"), ("exact", "one has 17")])
def test_draws_that_cannot_be_made_are_refused(draws, text):
    with pytest.raises(ValueError, match=text):
        Diffusion().module().log_likelihood(torch.ones(1, 17, dtype=torch.long), draws=draws)


class Blind(Denoiser):
    def forward(self, input_ids):
        return self.net(input_ids)


def test_blocks_refuse_a_network_that_would_see_its_answers():
    outcomes = fit(ONE_DEVICE, Diffusion({"block_size": 2}, module_class=Blind), shards_with([3]), may_fail=True)
    assert_all_raise(outcomes, ValueError, "`forward` takes no `attention_mask`")


@pytest.mark.parametrize(("collate", "key"), [(right_padded, "attention_mask"), (packed, "position_ids")])
def test_a_network_that_would_see_padding_or_other_documents_is_warned_of(collate, key):
    shards = [[[batch[0] for batch in shards_with([3, 5])[0]]]]
    assert fit(ONE_DEVICE, Diffusion({}, collate, Blind), shards)[0].warned(f"takes no `{key}`")
    assert not fit(ONE_DEVICE, Diffusion({}, collate), shards)[0].warned("looks both ways")


@on(ONE_DEVICE, ZERO_3)
@pytest.mark.parametrize("change", [lambda values: values.flip(1), lambda values: values[:, 1:]], ids=["moved", "cut"])
def test_rows_that_change_after_their_noise_was_drawn_are_refused(layout, change):
    class Changes(Denoiser):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {key: change(values) for key, values in batch.items()} if self.global_rank == 0 else batch

    outcomes = fit(layout, Diffusion(module_class=Changes), shards_with([4], [4]), may_fail=True)
    assert_all_raise(outcomes, ValueError, "before Lightning's transfer hooks")


def test_logits_of_another_length_are_refused():
    class Short(Denoiser):
        def denoise(self, noised_ids, mask_rate, batch):
            return super().denoise(noised_ids, mask_rate, batch)[:, :4]

    with pytest.raises(ValueError, match=r"got ids of shape \(1, 8\)"):
        Diffusion({"block_size": 2, "shift_logits": True}, module_class=Short).module().log_likelihood(IDS, draws=2)
    whole, half = (Diffusion({"block_size": 2}, module_class=c).module() for c in (Denoiser, Short))
    assert half.log_likelihood(IDS, draws=2) == whole.log_likelihood(IDS, draws=2)  # the clean half needs none


@pytest.mark.parametrize("options", [{}, {"block_size": 2, "canvas_length": 4, "end_token_id": 0}], ids=str)
@pytest.mark.parametrize("rows", [0, 2])
def test_a_window_with_nothing_to_mask_changes_nothing(options, rows):
    batch = {"input_ids": IDS.repeat(rows, 1), "labels": torch.full((rows, 4), -100)}
    (outcome,) = run(ONE_DEVICE, lambda t, _: t.fit(Diffusion(options).module(), *[loader_of([batch])] * 2))
    assert torch.equal(*outcome.weights)
    assert outcome.warned("window of update 0 is empty")
    assert outcome.warned("val set of loader 0 is empty")
