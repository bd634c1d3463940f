"""Rollouts follow the probabilities that replay gives them."""

import weakref
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from lit_loss import Rollouts, step_penalty
from lit_loss.models import TeacherReward
from lit_loss.window.prepare import Window
from lit_loss.window.ranks import Ranks
from tests.harness.diffusion import MASK, right_padded
from tests.harness.grpo import GRPO, Policy, left_padded, prompt_shards, rollouts_in, trajectories
from tests.harness.meta import step_on_meta
from tests.harness.pool import on_ranks
from tests.harness.reference import network_at, rows_of
from tests.harness.tasks import TinyLM

PROMPTS = rows_of(prompt_shards(1, 4))
ALONE = Window(0, [False], Ranks(SimpleNamespace(world_size=1, global_rank=0, root_device=torch.device("cpu"))))
DECODINGS = [{"temperature": 0.7}, {"rollout_block_size": 2}, {"block_size": 3, "shift_logits": True}]


def as_rollouts(ids, reveal_step, attention_mask=None):
    attention_mask = torch.ones_like(ids) if attention_mask is None else attention_mask
    return Rollouts(ids, attention_mask, reveal_step, [], {}, torch.device("cpu"))


@pytest.mark.parametrize("options", DECODINGS, ids=str)
def test_trajectories_add_up_to_1_and_come_as_often_as_they_are_likely(options):
    task = GRPO(options | {"vocab_size": 2, "max_new_tokens": 3})
    module, net, draws = task.module().double(), network_at(task), 20_000
    every = list(trajectories([1], 3, 2, 2 if "temperature" not in options else 64))
    found = module.trajectory_log_prob(as_rollouts(*map(torch.stack, zip(*every, strict=True))))
    expected = torch.stack([task.log_prob(net, *trajectory) for trajectory in every])
    assert_close(found, expected, rtol=1e-10, atol=1e-10)
    assert found.exp().sum().item() == pytest.approx(1, abs=1e-10)

    rewards = torch.linspace(-1, 1, len(every), dtype=torch.float64).sin()
    (found.exp().detach() * rewards * found).sum().backward()
    (expected.exp() * rewards).sum().backward()
    assert_close(*({n: p.grad for n, p in m.named_parameters() if p.grad is not None} for m in (module.net, net)))

    drawn = module.rollout({"input_ids": torch.tensor([[1]])}, copies=draws)
    counts = Counter(map(tuple, torch.cat([drawn.input_ids, drawn.reveal_step], 1).tolist()))
    seen = torch.tensor([counts[tuple(torch.cat(trajectory).tolist())] for trajectory in every])
    assert seen.sum() == draws
    due = draws * expected.exp()
    assert ((seen - due).square() / due).sum() < len(every) + 4 * (2 * len(every)) ** 0.5  # chi-squared


def test_with_top_k_and_a_stop_rollouts_come_as_often_as_replay_says():
    options = {"vocab_size": 3, "max_new_tokens": 3, "rollout_top_k": 2, "rollout_stop": [0, 2], "temperature": 2.0}
    task, draws = GRPO(options), 10_000
    module = task.module().double()
    drawn = module.rollout({"input_ids": torch.tensor([[1]])}, copies=draws)
    distinct, seen = torch.cat([drawn.input_ids, drawn.reveal_step], 1).unique(dim=0, return_counts=True)
    ids, reveal_step = distinct.chunk(2, 1)
    assert (reveal_step == -2).any()
    found = module.trajectory_log_prob(as_rollouts(ids, reveal_step))
    assert_close(
        found, torch.stack([task.log_prob(network_at(task), *row) for row in zip(ids, reveal_step, strict=True)])
    )
    due = draws * found.exp()
    assert 0.995 * draws < due.sum() < draws + 1e-6  # the rest is too rare to have come
    assert ((seen - due).square() / due).sum() < len(ids) + 4 * (2 * len(ids)) ** 0.5  # chi-squared


@pytest.mark.parametrize("sampler", ["ancestral", "confidence", "entropy", "margin"])
def test_rollouts_are_what_generate_gives_and_take_at_most_their_steps(sampler):
    options = {"rollout_sampler": sampler, "rollout_steps": 2, "rollout_top_k": 3, "max_new_tokens": 6}
    module = GRPO(options | {"likelihood": "one_pass", "temperature": 1e-6}).module().double()
    batch = {"input_ids": torch.tensor([[1, 2]])}
    drawn, passes = module.rollout(batch), []
    generated = module.generate(batch["input_ids"], on_step=passes.append)
    assert int(drawn.passes) <= 2 >= len(passes)
    assert sampler == "ancestral" or torch.equal(drawn.input_ids, generated)  # whose order is random


def test_a_sampler_of_your_own_is_charged_all_its_passes_and_must_keep_to_top_k():
    def rollout(sampler, **options):
        options |= {"rollout_sampler": sampler, "rollout_steps": 3, "likelihood": "one_pass"}
        return GRPO(options).module().rollout(right_padded(PROMPTS))

    assert set(rollout(lambda step: torch.where(step.masked, step.tokens, step.ids)).passes.tolist()) == {3}
    with pytest.raises(ValueError, match="not among the 2 likeliest"):
        rollout(lambda step: step.ids.masked_scatter(step.editable, step.logits[:, :5].argmin(1)), rollout_top_k=2)


def test_the_surrogate_normalizes_over_the_tokens_that_each_draw_was_made_among():
    options = {"rollout_sampler": "margin", "rollout_steps": 1, "rollout_top_k": 3, "prompt_mask_rate": 0}
    task = GRPO(options | {"likelihood": "one_pass", "temperature": 0.7})
    (record,) = task.module().double().prepare_window([{"input_ids": torch.tensor([[1, 2]])}], ALONE)
    # In a single step, the surrogate sees the very row that the tokens were drawn from.
    log_probs, _ = task.predict(network_at(task), torch.tensor([1, 2, MASK, MASK]), torch.ones(4).double())
    assert_close(record["old_log_probs"][:, 2:], log_probs[[2, 3], record["input_ids"][:, 2:]])


@pytest.mark.parametrize("options", DECODINGS, ids=str)
def test_replay_equals_rollout_whatever_the_dropout(options):
    class Noisy(Policy):
        def hidden_states(self, batch):
            return torch.dropout(super().hidden_states(batch), 0.5, self.training)

    task = GRPO(options, module_class=Noisy)
    module = task.module().double()
    (record,) = module.prepare_window([left_padded(PROMPTS)], ALONE)
    expected = torch.stack([task.log_prob(network_at(task), *row.values()) for row in rollouts_in(record)])
    replayed = module.trajectory_log_prob(
        as_rollouts(record["input_ids"], record["reveal_step"], record["attention_mask"])
    )
    assert_close(record["old_log_probs"].sum(1), expected, rtol=1e-10, atol=1e-10)
    assert_close(replayed, expected, rtol=1e-10, atol=1e-10)
    assert module.training


def test_a_rollout_is_keyed_by_its_sample_and_copy():
    module = GRPO({"max_new_tokens": 6}).module()
    batch = right_padded(PROMPTS)
    together = module.rollout(batch, copies=2).completions
    assert together[2:4] == module.rollout(right_padded(PROMPTS[1:2]), copies=2).completions
    assert together[0] != together[1]
    assert together != module.rollout(batch, copies=2, seed=1).completions
    named = module.rollout({"input_ids": torch.ones(3, 1).long(), "sample_id": torch.tensor([5, 6, 5])}).completions
    assert named[0] == named[2] != named[1]
    (record,) = module.prepare_window([{"input_ids": torch.ones(2, 1).long()}], ALONE)
    assert len(record["input_ids"].unique(dim=0)) == 6
    assert len(record["group_id"].unique()) == 2


def test_labels_mark_an_answer_that_the_rewards_see_and_the_model_does_not():
    ids = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, 0, 0], [9, 9, 9, 9, 9]])
    labels = ids.masked_fill(torch.tensor([[1, 0, 1, 0, 0], [1, 1, 0, 1, 1], [1] * 5]).bool(), -100)
    batch = {"input_ids": ids, "labels": labels, "attention_mask": ids != 0, "name": ["a", "b", "c"]}
    rollouts = GRPO().module().rollout(batch, copies=2)
    assert rollouts.answers == [[4, 5], [4, 5], [8], [8]]
    assert rollouts.batch == {"name": ["a", "a", "b", "b"]}
    prompts = rollouts.input_ids.masked_fill(rollouts.reveal_step >= 0, -1)[::2]
    assert prompts.tolist() == [[1, 2, 3, -1, -1], [6, 7, -1, -1, 0]]


def test_a_further_input_follows_its_row_through_rollout_and_replay():
    class Told(Policy):
        def hidden_states(self, batch):
            return super().hidden_states(batch) + batch["hint"][:, None]

    module, hints = GRPO({"max_new_tokens": 5}, module_class=Told).module(), torch.linspace(-2, 2, 18).view(3, 6)
    batch = {"input_ids": torch.ones(3, 1).long(), "hint": hints}
    together = module.rollout(batch, copies=2)
    alone = [module.rollout({key: values[row, None] for key, values in batch.items()}, copies=2) for row in range(3)]
    assert len(together.passes.unique()) > 1
    assert_close(module.trajectory_log_prob(together), torch.cat([module.trajectory_log_prob(r) for r in alone]))


def test_with_a_threshold_the_planner_reveals_what_reaches_it_or_else_the_likeliest():
    task, counts = GRPO(), set()
    for threshold in (0.3, 0.4, 0.5, 0.6):
        seen = [torch.tensor([[1, *[MASK] * 6]])]
        task.module().generate(seen[0][:, :1], max_new_tokens=6, threshold=threshold, on_step=seen.append)
        reveal_step = sum((ids[0] == MASK).long() for ids in seen) - 1
        for _, logits, revealed in task.steps(network_at(task), seen[-1][0], reveal_step):
            assert torch.equal(revealed, (logits.sigmoid() >= threshold) | (logits == logits.max()))
            counts.add(int((logits.sigmoid() >= threshold).sum()))
    assert min(counts) == 0 < 1 < max(counts)


def test_the_warm_start_imitates_the_threshold_sampler():
    task = GRPO({"warm_start_steps": 1, "warm_start_threshold": 0.3, "max_new_tokens": 5})
    (record,) = task.module().prepare_window([right_padded(PROMPTS[:1])], ALONE)
    for row in rollouts_in(record):
        for tokens, _, revealed in task.steps(network_at(task), *row.values()):
            assert revealed.sum() == 1 or tokens.exp() >= 0.3 ** revealed.sum()
    assert 1 < record["reveal_step"].amax(1).float().mean() + 1 < 5


def test_the_surrogate_hides_its_share_of_the_prompt():
    module = GRPO({"likelihood": "one_pass", "group_size": 100}).module()
    (record,) = module.prepare_window([{"input_ids": torch.ones(1, 40).long()}], ALONE)
    assert record["hidden_prompt"][:, :40].float().mean().item() == pytest.approx(0.15, abs=0.02)
    assert not record["hidden_prompt"][:, 40:].any()


def test_one_steps_activations_are_alive_at_a_time():
    module, activations, most = GRPO({"max_new_tokens": 8, "rollout_block_size": 1}).module(), [], []

    def note(layer, inputs):
        activations.append(weakref.ref(inputs[0].untyped_storage()))
        most.append(sum(activation() is not None for activation in activations))

    (record,) = module.prepare_window([{"input_ids": torch.ones(1, 1).long()}], ALONE)
    module.net.layers[0].register_forward_pre_hook(note)
    module.training_step(record).backward()
    assert most == [1] * 16


def test_under_autocast_the_steps_gradients_add_up_in_float32():
    module = GRPO({"max_new_tokens": 8, "rollout_block_size": 1}).module()
    with torch.autocast("cpu", torch.bfloat16):
        (record,) = module.prepare_window([{"input_ids": torch.ones(1, 1).long()}], ALONE)
        loss = module.training_step(record)
    loss.backward()
    gradient = module.net.layers[0].weight.grad
    assert (gradient != gradient.bfloat16()).float().mean() > 0.5


@pytest.mark.parametrize(
    "options",
    [
        *DECODINGS,
        {"likelihood": "one_pass"},
        {"warm_start_steps": 1},
        {"reduction": "group_mean"},
        {"rollout_top_k": 3},
    ],
    ids=str,
)
def test_the_step_reads_no_value_from_the_device(options):
    def passes_on(rank):
        module = GRPO(options | {"kl_coefficient": 0.1, "max_new_tokens": 24 if rank else 2}).module()
        module.net.planner.requires_grad_(module.likelihood == "trajectory")  # the surrogate does not use it
        record = step_on_meta(module, right_padded(PROMPTS), is_training=True, rank=rank, ranks=2)
        assert module.net.head.weight.grad.is_meta
        return int(record["reveal_step"].max())

    fewer, more = on_ranks(2, passes_on)
    assert fewer < more, "The first rank should have to make idle passes."


def test_the_included_rewards():
    ids, reveal_step = torch.tensor([[1, 2, 3, 4], [1, 5, 3, 0]]), torch.tensor([[-1, 1, 0, 1], [-1, -1, 0, -1]])
    rollouts, teacher = as_rollouts(ids, reveal_step, ids != 0), TinyLM()
    assert step_penalty(rollouts).tolist() == [-2 / 3, -1]
    log_probs = teacher(ids)[:, :-1, :9].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].double()
    found = TeacherReward(teacher, vocab_size=9, end_token_id=3)(rollouts)
    assert_close(found, torch.stack([log_probs[0, :2].mean(), log_probs[1, 1]]), rtol=1e-6, atol=1e-6)
    with pytest.raises(ValueError, match="one tokenizer"):
        TeacherReward(teacher, vocab_size=4)(rollouts)
