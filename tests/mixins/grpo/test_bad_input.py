"""What GRPO cannot do exactly is refused by name, on every rank."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from tests.harness.diffusion import Diffusion
from tests.harness.grpo import GRPO, Policy, prompt_shards
from tests.harness.layouts import ONE_DEVICE, SEQUENCE, ZERO_3
from tests.harness.runs import assert_all_raise, evaluate, fit

IDS = torch.tensor([[1, 2, 3]])


def on_rank_1(fault):
    """It comes before the teacher, whose pass the other rank must not begin."""
    return {"rewards": {"even": lambda r: fault(r) if dist.get_rank() else torch.zeros(len(r.input_ids))}}


@pytest.mark.parametrize(
    ("stage", "fault", "kind", "text"),
    [
        (fit, lambda r: r.passes * torch.nan, ValueError, "gave nan"),
        (fit, lambda r: r.passes[:, None], ValueError, "gave shape"),
        (fit, lambda r: [None] * len(r.passes), TypeError, "cannot be read as numbers"),
        (evaluate, lambda r: r.batch["answer"], RuntimeError, "raised KeyError"),
    ],
    ids=["nan", "shape", "none", "raises_in_evaluation"],
)
def test_a_bad_reward_on_one_rank_is_named_on_all(stage, fault, kind, text):
    assert_all_raise(stage(ZERO_3, GRPO(on_rank_1(fault)), prompt_shards(2, 1), may_fail=True), kind, "'even'", text)


def test_a_bad_prompt_or_nan_in_one_ranks_rollout_raises_on_all():
    class Diverges(Policy):
        def planner_logits(self, hidden, batch):
            return super().planner_logits(hidden, batch) * (torch.nan if self.global_rank else 1)

    shards = prompt_shards(2, 1)
    assert_all_raise(fit(ZERO_3, GRPO(module_class=Diverges), shards, may_fail=True), FloatingPointError, "planner")
    shards[1][0].append({"input_ids": torch.tensor([99])})
    assert_all_raise(fit(ZERO_3, GRPO(), shards, may_fail=True), ValueError, "id 99")


def test_sequence_parallelism_is_refused():
    assert_all_raise(fit(SEQUENCE, GRPO(), prompt_shards(1, 1), may_fail=True), ValueError, "sequence_parallel_size")


def with_method(name, method):
    return type("Changed", (Policy,), {name: method})


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (GRPO({"group_size": 1}), "group_size must be"),
        (GRPO({"temperature": 0}), "temperature must be above 0"),
        (GRPO({"clip_low": -0.1}), "clip_low must lie"),
        (GRPO({"likelihood": "elbo"}), "likelihood must be"),
        (GRPO({"rollout_sampler": "confidence"}), 'need rollout_sampler="planner"'),
        (GRPO({"rollout_sampler": lambda step: step.tokens}), 'set likelihood="one_pass"'),
        (GRPO({"rollout_steps": 2}), "Leave rollout_steps out"),
        (GRPO({"rollout_threshold": 0.5}), "rollout_threshold goes with"),
        (GRPO({"rollout_top_k": 1}), "rollout_top_k must be at least 2"),
        (GRPO({"rollout_stop": True}), "List their ids"),
        (GRPO({"rollout_stop": 2}), "a list of token ids"),
        (GRPO({"label_smoothing": 0.1}), "label_smoothing"),
        (GRPO({"max_new_tokens": None}), "nothing to generate"),
        (GRPO({"warm_start_steps": 3, "updates_per_rollout": 2}), "multiple of updates_per_rollout"),
        (GRPO({"reward_weights": {"odd": 1}}), "odd=1"),
        (GRPO({"rewards": {"even": 1}}), "names to callables"),
        (GRPO({"fused_head": False}), "A planner reads the hidden states"),
        (GRPO(module_class=with_method("planner_logits", lambda self, hidden, batch: hidden)), "[rows, length]"),
        (GRPO(module_class=with_method("on_after_batch_transfer", lambda self, batch, _: batch)), "transfer hooks"),
        (GRPO(module_class=with_method("prepare_window", lambda self, batches, _: batches)), "no rollouts"),
        (GRPO({"kl_coefficient": 1}, module_class=with_method("reference_model", lambda self: self)), "second module"),
        (
            GRPO({"kl_coefficient": 1}, module_class=with_method("reference_model", lambda _: Diffusion().module())),
            "must be frozen",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_set_up_is_refused(task, text):
    assert_all_raise(fit(ONE_DEVICE, task, prompt_shards(1, 2), may_fail=True), ValueError, text)


def test_options_without_effect_are_warned_of():
    idle = {"estimator": "time", "eval_draws": 4, "schedule": "cosine", "prompt_mask_rate": 0.3, "clip_high": 0.3}
    idle |= {"warm_start_threshold": 0.5}
    for options in (idle, {}):
        (outcome,) = fit(ONE_DEVICE, GRPO(options), prompt_shards(1, 1))
        assert {text.split()[0] for text in outcome.warnings if "has no effect" in text} == {
            *options,
            "reference_model",
        }


def test_reuse_refuses_an_accumulation_that_changes():
    callbacks = [GradientAccumulationScheduler({0: 2})]
    outcomes = fit(
        ONE_DEVICE, GRPO({"updates_per_rollout": 2}), prompt_shards(1, 2), callbacks=callbacks, may_fail=True
    )
    assert_all_raise(outcomes, ValueError, "GradientAccumulationScheduler")


@pytest.mark.parametrize(
    ("entries", "text"),
    [
        ({"labels": IDS}, "leaves no prompt"),
        ({"position_ids": torch.tensor([[0, 1, 0]])}, "packed"),
        ({"loss_weights": torch.ones(1)}, "loss_weights"),
        ({"token_type_ids": IDS}, "token_type_ids"),
        ({"sample_id": torch.ones(1)}, "integers"),
        ({"source": "a"}, "`source` must be a tensor or a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_batch_that_would_be_misread_is_refused(entries, text):
    with pytest.raises(ValueError, match=text):
        GRPO().module().rollout({"input_ids": IDS} | entries)


def test_the_planners_sampler_needs_a_planner():
    with pytest.raises(ValueError, match="needs `planner_logits"):
        Diffusion().module().generate(IDS, max_new_tokens=2, sampler="planner")
