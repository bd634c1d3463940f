"""Updates and reports equal those of one batch, rollouts included."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.harness.diffusion import right_padded
from tests.harness.exactness import FLOAT64
from tests.harness.grpo import (
    EVERYTHING,
    GRPO,
    Policy,
    PolicyNearItsStart,
    ShippedGRPO,
    assert_exact_with_rollouts,
    left_padded,
    prompt_shards,
    with_answers,
)
from tests.harness.layouts import DDP, ENGINES, FSDP, ONE_DEVICE, TENSOR, ZERO_2, ZERO_3, on
from tests.harness.parallel import FusedDenoiser
from tests.harness.reference import network_at, rows_of
from tests.harness.runs import evaluate, fit
from tests.harness.tasks import REDUCTIONS

SURROGATE = {"likelihood": "one_pass", "prompt_mask_rate": 0.5, "kl_coefficient": 0.3, "updates_per_rollout": 2}


@on(*ENGINES, TENSOR)
def test_it_is_exact_on_uneven_ranks_with_reuse_a_reference_and_a_teacher(layout):
    task = GRPO(EVERYTHING, collate=left_padded, learning_rate=0.3)
    shards = prompt_shards(2, [3, 1])
    shards = shards if layout.ranks == 2 else [[*shards[0][:2], *shards[1], shards[0][2]]]
    outcomes = assert_exact_with_rollouts(layout, task, shards, 4 - layout.ranks)
    first = outcomes[0]
    assert first.global_step == first.hooks["on_before_optimizer_step"] == 4
    assert first.engine_steps in (None, 4)
    assert len(first.result) == 2
    assert [update["train_clipped"] > 0 for update in first.updates] == [False, True] * 2
    if layout.ranks > 1:
        assert len({int(outcome.result[0][0]["reveal_step"].max()) for outcome in outcomes}) == 2


@on(ZERO_3, FSDP, TENSOR)
def test_it_is_exact_with_top_k_stops_and_the_starting_weights_as_the_reference(layout):
    options = {"rollout_top_k": 4, "rollout_stop": [0, 2, 4, 6, 8], "max_new_tokens": 5, "temperature": 0.8}
    options |= {"kl_coefficient": 0.5, "updates_per_rollout": 2}
    task = GRPO(options, module_class=PolicyNearItsStart)
    outcomes = assert_exact_with_rollouts(layout, task, prompt_shards(layout.ranks, [2, 1]), 2)
    assert any((record["reveal_step"] == -2).any() for outcome in outcomes for record in outcome.result[0])
    assert [update["train_kl"] > 1e-6 for update in outcomes[0].updates] == [False, True]


def test_the_starting_weights_are_those_after_the_warm_start():
    task = GRPO({"kl_coefficient": 0.5, "warm_start_steps": 1}, module_class=PolicyNearItsStart)
    (outcome,) = fit(ONE_DEVICE, task, prompt_shards(1, 3))
    assert not torch.equal(*outcome.weights[:2])
    assert [update["train_kl"] > 1e-6 for update in outcome.updates[1:]] == [False, True]


def remasking(step):
    """Draws every mask, and before the last step hides half of the block again."""
    ids = torch.where(step.masked, step.tokens, step.ids)
    return ids.masked_fill((step.uniform() < 0.5) & (step.next_rate > 0), step.mask_token_id)


@on(DDP)
@pytest.mark.parametrize("sampler", ["entropy", remasking], ids=["entropy", "own"])
def test_the_surrogate_is_exact_for_other_samplers_with_steps_and_stops(layout, sampler):
    options = {"rollout_sampler": sampler, "rollout_steps": 2, "rollout_block_size": 3, "max_new_tokens": 6}
    task = GRPO(SURROGATE | options | {"rollout_stop": [0, 3, 6]}, module_class=PolicyNearItsStart, learning_rate=2.0)
    (record,) = assert_exact_with_rollouts(layout, task, prompt_shards(2, 1), 1)[0].result[0]
    assert (record["reveal_step"] == -2).any()


@on(FSDP, TENSOR)
def test_the_shipped_transformer_is_exact_with_its_blocks_sharded(layout):
    task = ShippedGRPO({"kl_coefficient": 0.3, "temperature": 1.2})
    assert_exact_with_rollouts(layout, task, prompt_shards(layout.ranks, [2, 1]), 2)


@on(TENSOR)
def test_the_surrogate_needs_only_logits(layout):
    options = {"likelihood": "one_pass", "rollout_sampler": "ancestral", "fused_head": False, "temperature": 0.8}
    assert_exact_with_rollouts(layout, GRPO(options), prompt_shards(1, 2), 2)


@on(DDP, ZERO_2, ZERO_3)
@pytest.mark.parametrize(
    "options", [SURROGATE | {"rollout_sampler": "confidence"}, {"warm_start_steps": 1}], ids=["one_pass", "warm_start"]
)
def test_the_surrogate_and_the_warm_start_are_exact(layout, options):
    assert_exact_with_rollouts(layout, GRPO(options, learning_rate=7.0), prompt_shards(2, [2, 1]), 1, clip=0.05)


@pytest.mark.parametrize("options", [*REDUCTIONS, *(o | {"likelihood": "one_pass"} for o in REDUCTIONS[::3])], ids=str)
def test_each_reduction_counts_steps_or_tokens(options):
    task = GRPO(options | {"kl_coefficient": 0.5}, reference_class=FusedDenoiser)
    assert_exact_with_rollouts(ONE_DEVICE, task, prompt_shards(1, 2), 2, tolerance=FLOAT64, precision="64-true")


@on(TENSOR)
def test_a_block_model_is_exact_with_a_fused_head(layout):
    task = GRPO({"block_size": 2, "shift_logits": True, "kl_coefficient": 0.3})
    assert_exact_with_rollouts(layout, task, prompt_shards(layout.ranks, 1), 1)


@on(ZERO_3)
def test_a_microbatch_without_prompts_adds_nothing(layout):
    rows = rows_of(prompt_shards(1, 2))
    task = GRPO({"kl_coefficient": 0.3, "scale_advantages": True}, collate=with_answers)
    assert_exact_with_rollouts(layout, task, [[rows, []], [[], []]], 2)


def test_a_window_without_prompts_is_empty_even_as_a_plain_sum():
    (outcome,) = fit(ONE_DEVICE, GRPO({"reduction": "sum"}, collate=with_answers), [[[]]])
    assert outcome.warned("is empty")


@on(ZERO_3, FSDP)
def test_evaluation_reports_the_same_in_any_layout(layout):
    task, shards = GRPO({"max_new_tokens": 4}), prompt_shards(2, [3, 1])
    rollouts, net = task.module().rollout(right_padded(rows_of(shards))), network_at(task)
    rows = zip(rollouts.input_ids, rollouts.reveal_step, rollouts.attention_mask != 0, strict=True)
    reward = torch.stack([task.reward(net, ids[kept], steps[kept]) for ids, steps, kept in rows]).mean().item()
    passes, tokens = (rollouts.reveal_step.amax(1) + 1).double(), (rollouts.reveal_step >= 0).sum()
    expected = {"val_loss": -reward, "val_reward": reward, "val_passes": passes.mean().item()}
    expected["val_tokens_per_pass"] = (tokens / passes.sum()).item()
    for outcome in evaluate(layout, task, shards):
        assert {name: outcome.result[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("likelihood", ["trajectory", "one_pass"])
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_layer_that_checkpoints_itself_is_run_again_without_dropout(likelihood, is_reentrant):
    class Drops(Policy):
        def hidden_states(self, batch):
            hidden = super().hidden_states(batch)
            return checkpoint(lambda x: torch.dropout(x, 0.5, self.training), hidden, use_reentrant=is_reentrant)

        def on_train_batch_end(self, *_):
            assert self.training

    assert_exact_with_rollouts(ONE_DEVICE, GRPO({"likelihood": likelihood}, module_class=Drops), prompt_shards(1, 2), 2)


@pytest.mark.parametrize("targets", [torch.eye(4), list("abcd")], ids=["tensor", "strings"])
def test_rows_that_differ_only_in_another_entry_keep_their_rollouts_in_any_order(targets):
    def drawn(order):
        chosen = targets[order] if isinstance(targets, torch.Tensor) else [targets[row] for row in order]
        task = GRPO({"max_new_tokens": 4}, collate=lambda _: {"input_ids": torch.ones(4, 1).long(), "target": chosen})
        ((record,),) = fit(ONE_DEVICE, task, [[[]]])[0].result
        return dict(zip(order, record["input_ids"].view(4, -1).tolist(), strict=True))

    assert drawn([0, 1, 2, 3]) == drawn([3, 0, 2, 1])


def test_a_reward_that_edits_an_answer_edits_only_its_own():
    def longer(rollouts):
        for answer in rollouts.answers:
            answer.append(0)
        return [len(answer) for answer in rollouts.answers]

    task = GRPO({"rewards": {"first": longer, "second": longer}}, collate=with_answers)
    (update,) = fit(ONE_DEVICE, task, prompt_shards(1, 1))[0].updates
    assert update["train_reward_first"] == update["train_reward_second"] == 2


def test_a_reference_outside_the_module_takes_its_precision():
    class Apart(Policy):
        def setup(self, stage):
            self.frozen[0].net = copy.deepcopy(self.frozen[0].net)

        def on_train_end(self):
            self.seen.append(self.frozen[0].net.head.weight.dtype)

    task = GRPO({"kl_coefficient": 0.1}, module_class=Apart)
    assert fit(ONE_DEVICE, task, prompt_shards(1, 1), precision="bf16-true")[0].result[-1] == torch.bfloat16


def test_another_samplers_rollouts_have_no_trajectory_probability():
    module = GRPO({"rollout_sampler": "confidence", "likelihood": "one_pass"}).module()
    with pytest.raises(ValueError, match="rollout_sampler is 'confidence'"):
        module.trajectory_log_prob(module.rollout({"input_ids": torch.tensor([[1]])}))


class NotesRecord(Policy):
    def loss_terms(self, batch):
        self.seen.append((batch["old_log_probs"].dtype, batch["advantages"].dtype))
        return super().loss_terms(batch)


@pytest.mark.parametrize(("layout", "precision"), [(ONE_DEVICE, "bf16-mixed"), (ZERO_2, "bf16-true")])
def test_old_log_probabilities_escape_half_precision(layout, precision):
    task = GRPO({"clip_low": 1e-4, "clip_high": 1e-4, "max_new_tokens": 6}, module_class=NotesRecord)
    outcome = fit(layout, task, prompt_shards(layout.ranks, 1), precision=precision)[0]
    assert outcome.result[-1] == (torch.float64, torch.float64)
    assert outcome.updates[0]["train_clipped"] == 0  # in bfloat16 they would be up to 0.03 off


@pytest.mark.parametrize(
    ("arguments", "updates", "validated_after"),
    [
        ({}, 9, [9]),
        ({"limit_train_batches": 3}, 6, [6]),
        ({"val_check_interval": 1 / 3}, 9, [3, 6, 9]),
        ({"val_check_interval": 8}, 9, [4, 8]),
    ],
    ids=str,
)
def test_with_reuse_the_step_plan_holds(arguments, updates, validated_after):
    class Plans(Policy):
        def on_validation_start(self):
            self.seen.append((self.global_step, self.trainer.estimated_stepping_batches))

    task, shards = GRPO({"updates_per_rollout": 3}, module_class=Plans, learning_rate=0.01), prompt_shards(1, 5)
    (outcome,) = fit(ONE_DEVICE, task, shards, validation=[shards[0][:1]], accumulate_grad_batches=2, **arguments)
    assert outcome.global_step == updates
    assert [note for note in outcome.result if isinstance(note, tuple)] == [(s, updates) for s in validated_after]


def test_with_reuse_workers_are_not_read_ever_further_ahead():
    class Counting(DataLoader):
        def __iter__(self):
            for self.fetched, batch in enumerate(self.dataset, start=1):  # noqa: B020
                yield batch

    loader = Counting([right_padded(rows) for rows in prompt_shards(1, 30)[0]], None, num_workers=1)
    task = GRPO({"updates_per_rollout": 4}, learning_rate=0.01)
    fit(ONE_DEVICE, task, [[]], as_loader=lambda _: loader, accumulate_grad_batches=2, max_steps=8)
    assert 4 < loader.fetched <= 6
