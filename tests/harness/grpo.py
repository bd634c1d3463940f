"""GRPO as a task of the harness. The reference takes one unpadded row and one step at a time, in plain PyTorch."""

import copy
import itertools
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from lit_loss import DiffusionGRPOMixin, step_penalty
from lit_loss.models import TeacherReward
from tests.harness.diffusion import MASK, TinyDenoiser, right_padded
from tests.harness.exactness import FLOAT32, assert_updates
from tests.harness.layouts import ONE_DEVICE
from tests.harness.parallel import FusedDenoiser, ShippedDenoiser, ShippedDiffusion
from tests.harness.reference import network_at, windows_of
from tests.harness.runs import fit
from tests.harness.tasks import VOCAB, Task, TinyLM, ragged_shards, reduce_rows

WEIGHTS = {"even": 2.0, "steps": 1.0, "teacher": 0.5}
EVERYTHING = {
    "updates_per_rollout": 2,
    "kl_coefficient": 0.3,
    "temperature": 0.8,
    "clip_low": 0.1,
    "clip_high": 0.3,
    "rollout_block_size": 3,
    "scale_advantages": True,
    "min_advantage": -0.9,
}
_UNSPLIT_RUNS = {}


def share_of_even(rollouts):
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in rollouts.completions]


class Reference(FusedDenoiser):
    def planner_logits(self, hidden, batch):
        return self.net.planner(hidden)[..., 0]


class Policy(DiffusionGRPOMixin, Reference):
    """Its frozen reference and teacher are submodules, so that ZeRO-3 and FSDP shard them too."""

    def __init__(self, task):
        defaults = {"max_new_tokens": 2, "group_size": 3, "reward_weights": dict(WEIGHTS)}
        super().__init__(replace(task, options={}))
        vars(self).update(defaults | task.options)
        teacher = TeacherReward(self.net.teacher.requires_grad_(False))
        self.rewards = {"even": share_of_even, "steps": step_penalty, "teacher": teacher} | self.rewards
        shared = {key: task.options[key] for key in ("block_size", "shift_logits", "vocab_size") if key in task.options}
        self.frozen = [task.reference_class(replace(task, options=shared))]
        self.frozen[0].net = self.net.reference.requires_grad_(False)

    def reference_model(self):
        return self.frozen[0]

    def prepare_window(self, microbatches, window):
        records = super().prepare_window(microbatches, window)
        self.seen.append([record for record, is_filler in zip(records, window.is_filler, strict=True) if not is_filler])
        return records


class PolicyNearItsStart(Policy):
    def reference_model(self):
        return None


@dataclass
class GRPO(Task):
    options: dict = field(default_factory=dict)
    collate: object = right_padded
    module_class: type = Policy
    reference_class: type = Reference
    learning_rate: float = 1.0

    scale = 3  # of the hidden states, between the harness's module and its network

    def denoiser(self):
        return TinyDenoiser(is_timed=True, has_bias=False)

    def build(self):
        net = self.denoiser()
        net.planner = nn.Linear(net.head.in_features, 1)
        net.planner.bias.data.fill_(1.0)
        reference = copy.deepcopy(net)
        for parameter in reference.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        net.reference, net.teacher = reference, TinyLM()
        return net

    def predict(self, net, ids, rates, sampled_by=None):
        """The tokens' log-probabilities and the planner's logits, at each position of one row.

        With ``rollout_top_k``, only the likeliest tokens of the network that they were ``sampled_by`` have any.
        """
        log_probs, planned = self.predict_all(net, ids, rates)
        if k := self.options.get("rollout_top_k"):
            ranked = self.predict_all(sampled_by or net, ids, rates)[0]
            log_probs = log_probs.masked_fill(ranked < ranked.topk(k).values[:, -1:], -torch.inf).log_softmax(-1)
        return log_probs, planned

    def predict_all(self, net, ids, rates):
        positions = torch.arange(len(ids))
        blocks, captured = positions // self.options.get("block_size", 64), []
        with net.head.register_forward_pre_hook(lambda _, inputs: captured.append(self.scale * inputs[0][0])):
            logits = net(ids[None], (blocks <= blocks[:, None])[None, None], positions[None], rates[None])[0]
        logits = logits[:, : self.options.get("vocab_size", VOCAB)] / self.options.get("temperature", 1)
        shift = int(self.options.get("shift_logits", False))
        return logits.log_softmax(-1).roll(shift, 0), net.planner(captured[0])[:, 0].roll(shift, 0)

    def steps(self, net, ids, reveal_step, sampled_by=None):
        """For each step: its tokens' log-probability, the eligible positions' logits, and which are revealed."""
        reveal_step, last = reveal_step.masked_fill(reveal_step == -2, 1000), int(reveal_step.max())  # left by a stop
        generated = (reveal_step >= 0).nonzero()[:, 0].tolist()
        trained, size = self.options.get("block_size"), self.options.get("rollout_block_size", 64)
        block_of = {i: i // trained if trained else place // size for place, i in enumerate(generated)}
        for step in range(last + 1):
            masked = [i for i in generated if reveal_step[i] >= step]
            block = [i for i in generated if block_of[i] == block_of[masked[0]]]
            eligible = [i for i in block if i in masked]
            rates = torch.full((len(ids),), len(masked) / len(generated), dtype=torch.float64)
            if trained:
                rates = (torch.arange(len(ids)) // trained == block_of[masked[0]]).double() * len(eligible) / len(block)
            log_probs, logits = self.predict(net, ids.masked_fill(reveal_step >= step, MASK), rates, sampled_by)
            revealed = reveal_step == step
            yield log_probs[revealed, ids[revealed]].sum(), logits[eligible], revealed[eligible]

    def log_prob(self, net, ids, reveal_step):
        return sum(
            tokens + chance_of(revealed, logits).log() for tokens, logits, revealed in self.steps(net, ids, reveal_step)
        )

    def reward(self, net, ids, reveal_step):
        generated = reveal_step >= 0
        taught = net.teacher(ids[None])[0].log_softmax(-1).roll(1, 0)[generated, ids[generated]].mean()
        values = (ids[generated] % 2 == 0).double().mean(), -(reveal_step.max() + 1).double() / generated.sum(), taught
        return sum(weight * value for weight, value in zip(WEIGHTS.values(), values, strict=True)).detach()

    def objective(self, net, rows):
        """Each row is a rollout, with the ``old`` weights that drew it. A prompt's rollouts are neighbours."""
        options, size, old = self.options, self.options.get("group_size", 3), network_at(self, rows[0]["old"])
        rewards = torch.stack([self.reward(net, row["input_ids"], row["reveal_step"]) for row in rows]).view(-1, size)
        advantages = rewards - rewards.mean(1, keepdim=True)
        if options.get("scale_advantages"):
            advantages = advantages / (rewards.std(1, keepdim=True) + 1e-4)
        advantages = advantages * (advantages >= options.get("min_advantage", -torch.inf))
        losses = [self.losses(net, old, row, a) for row, a in zip(rows, advantages.flatten(), strict=True)]
        totals, counts = torch.stack([part.sum() for part in losses]), torch.tensor([len(part) for part in losses])
        return reduce_rows(totals, counts, torch.arange(len(rows)) // size, options)

    def losses(self, net, old, row, advantage):
        ids, reveal_step, options = row["input_ids"], row["reveal_step"], self.options
        if row["update"] < options.get("warm_start_steps", 0):
            hook = net.planner.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
            with hook:
                steps = list(self.steps(net, ids, reveal_step))
            return torch.stack([-torch.where(shown, z.sigmoid(), 1 - z.sigmoid()).log().sum() for _, z, shown in steps])
        is_near_start = self.module_class is PolicyNearItsStart
        models = net, old, network_at(self, row["start"]) if is_near_start else old.reference
        if options.get("likelihood") == "one_pass":
            generated = reveal_step >= 0
            seen, rates = (
                ids.masked_fill((reveal_step != -1) | row["hidden_prompt"], MASK),
                torch.ones(len(ids)).double(),
            )
            new, before, reference = (self.predict(m, seen, rates)[0][generated, ids[generated]] for m in models)
            reference = reference.detach()
        else:
            found = []
            for steps in zip(*(self.steps(m, ids, reveal_step, old) for m in models), strict=True):
                (tokens, logits, revealed), (old_tokens, old_logits, _), (its_tokens, its_logits, _) = steps
                own = chance_of(revealed, logits, forced=old_logits.argmax()).log()
                its = chance_of(revealed, its_logits).log().detach() if self.reference_class is Reference else own
                before = old_tokens + chance_of(revealed, old_logits).log()
                found.append(torch.stack([tokens + own, before, its_tokens.detach() + its]))
            new, before, reference = torch.stack(found, 1)
        ratio, d = (new - before.detach()).exp(), reference - new
        clipped = ratio.clamp(1 - options.get("clip_low", 0.2), 1 + options.get("clip_high", 0.2))
        loss = torch.where(ratio * advantage <= clipped * advantage, -ratio * advantage, -clipped * advantage)
        return loss + options.get("kl_coefficient", 0) * ratio * (d.exp() - d - 1)


class ShippedPolicy(Policy):
    hidden_states, tensor_parallel_plan = ShippedDenoiser.hidden_states, ShippedDenoiser.tensor_parallel_plan


@dataclass
class ShippedGRPO(GRPO):
    """The shipped transformer, whose blocks FSDP gathers one by one and tensor parallelism splits."""

    module_class: type = ShippedPolicy
    reference_class: type = ShippedDenoiser
    scale = 1

    def denoiser(self):
        return ShippedDiffusion().build()


def chance_of(revealed, logits, forced=None):
    """The sum over the draws that lead to this set: itself, and the empty one if it is the forced position."""
    chances, forced = logits.sigmoid(), logits.argmax() if forced is None else forced
    is_forced = revealed.sum() == 1 and revealed[forced]
    return torch.where(revealed, chances, 1 - chances).prod() + (1 - chances).prod() * is_forced


def trajectories(prompt, length, vocab_size, block_size=64):
    """Every ``input_ids`` and ``reveal_step`` that can follow the prompt."""
    for steps in itertools.product(range(length), repeat=length):
        pairs = itertools.combinations(range(length), 2)
        is_in_order = all(steps[i] < steps[j] for i, j in pairs if i // block_size < j // block_size)
        if is_in_order and set(steps) == set(range(max(steps) + 1)):
            for tokens in itertools.product(range(vocab_size), repeat=length):
                yield torch.tensor([*prompt, *tokens]), torch.tensor([-1] * len(prompt) + [*steps])


def prompt_row(rng):
    """Few enough that windows hold copies. Some have blanks, so that rows and ranks differ much in their steps."""
    ids = rng.choice([[1], [1], [2, 7, 3], [4, MASK, MASK, 5, MASK], [9, 0]])
    return {"input_ids": torch.tensor(ids)}


def left_padded(rows):
    return {
        key: values.flip(1)
        for key, values in right_padded([{"input_ids": r["input_ids"].flip(0)} for r in rows]).items()
    }


def with_answers(rows):
    """A rank's microbatch may hold no prompt at all."""
    answers = [torch.cat([row["input_ids"], torch.tensor([3])]) for row in rows] or [torch.tensor([0])]
    is_prompt = [torch.arange(len(ids)) < len(ids) - bool(rows) for ids in answers]
    return right_padded(
        [{"input_ids": i, "labels": i.masked_fill(p, -100)} for i, p in zip(answers, is_prompt, strict=True)]
    )


def prompt_shards(ranks, microbatches, seed=0):
    return ragged_shards(ranks, microbatches, seed=seed, make_row=prompt_row)


def rollouts_in(record):
    """Its rows without their padding."""
    keys = [key for key in ("input_ids", "reveal_step", "hidden_prompt") if key in record]
    return [{key: record[key][row, kept != 0] for key in keys} for row, kept in enumerate(record["attention_mask"])]


def assert_exact_with_rollouts(layout, task, shards, accumulation, *, clip=None, tolerance=FLOAT32, **arguments):
    """Each update is the reference's, on the rollouts that the window's prompts get when they are not split at all."""
    arguments |= {"gradient_clip_val": clip}
    unsplit = [rows[::-1] for rows in windows_of(shards, accumulation)]
    if (key := repr((task, unsplit, arguments))) not in _UNSPLIT_RUNS:
        (_UNSPLIT_RUNS[key],) = fit(ONE_DEVICE, replace(task, collate=right_padded), [unsplit], **arguments)
    alone = _UNSPLIT_RUNS[key]
    outcomes = fit(layout, task, shards, accumulate_grad_batches=accumulation, **arguments)
    uses = task.options.get("updates_per_rollout", 1)
    start = {"start": outcomes[0].weights[0]}
    windows = [
        [
            row | start | {"old": outcomes[0].weights[index * uses], "update": index * uses}
            for row in rollouts_in(record)
        ]
        for index, (record,) in enumerate(alone.result)
        for _ in range(uses)
    ]
    assert_updates(outcomes, task, windows, clip=clip, tolerance=tolerance)
    for found, expected in zip(outcomes[0].updates, alone.updates, strict=True):
        assert found.keys() == expected.keys()
        assert all(abs(found[name] - value) <= 1e-4 * max(abs(value), 1) for name, value in expected.items())
    return outcomes
