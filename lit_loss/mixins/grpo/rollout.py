"""Drawing rollouts, and turning them into a microbatch that can be replayed.

Sharded weights are gathered in every forward pass, so the ranks agree before each whether there is another. An error on
one rank reaches the others in that same collective.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional.diffusion.planner import is_likeliest_alone, unmask_log_prob
from lit_loss.functional.diffusion.progress import Pass
from lit_loss.functional.keys import key_of, uniform
from lit_loss.functional.policy import group_advantages
from lit_loss.loops.attach import trainer_of
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.mixins.diffusion.prediction import has_planner
from lit_loss.mixins.diffusion.sampling import Sample
from lit_loss.mixins.grpo.candidates import candidates_in
from lit_loss.mixins.grpo.columns import Columns
from lit_loss.mixins.grpo.options import GRPOOptions
from lit_loss.mixins.grpo.prompts import PromptRows
from lit_loss.mixins.grpo.replay import Replay
from lit_loss.mixins.grpo.rewards import NEVER_REVEALED, Rollouts, checked_reward
from lit_loss.network.view import Network

MaxOverRanks = Callable[[int], int]

_PROMPT_MASK = -1  # apart from the keys of the sampler's own draws


def model_inputs(module: GRPOOptions, others: dict[str, Any]) -> dict[str, Tensor]:
    """Those of a batch's other entries that the network gets, cast as a step's batch is."""
    tensors = {key: values for key, values in others.items() if isinstance(values, Tensor) and key != "sample_id"}
    inputs = {key: values for key, values in tensors.items() if Network(module).receives(key)}
    trainer = trainer_of(module)
    return inputs if trainer is None else trainer.precision_plugin.convert_input(inputs)


class DrawnRollouts:
    """One rollout for each row of the prompts. Call it without gradients or dropout."""

    def __init__(
        self,
        module: GRPOOptions,
        prompts: PromptRows,
        max_over_ranks: MaxOverRanks,
        *,
        seed: int,
        is_warm_start: bool = False,
    ) -> None:
        self._module, self._prompts, self._is_warm_start = module, prompts, is_warm_start
        self._meet_other_ranks = partial(max_over_ranks, 0)  # where an error on any of them is raised on all
        self._inputs = model_inputs(module, prompts.others)
        new_tokens = (module.max_new_tokens or module.canvas_length or 0) if prompts.count else 0
        self._start = start = module._prompts_to_fill(prompts.ids, prompts.kept, new_tokens, seed, prompts.keys)
        self._sampling = module._sampling(is_warm_start=is_warm_start)
        sample = Sample(module, start, self._inputs, self._sampling, skips_finished=True)
        if prompts.count and not sample.masked.any(1).all():
            raise ValueError("A row has nothing to generate. Set max_new_tokens, or put the mask id in each prompt.")

        self._log_probs: list[Tensor] = []
        self._is_forced: list[Tensor] = []
        self._candidates: dict[str, Tensor] = {}
        row_passes = torch.zeros_like(start.ids[:, :1])
        for done in sample.passes(lambda has_more: max_over_ranks(int(has_more))):
            self._note(done)
            row_passes += done.eligible.any(1, keepdim=True)
        self._passes, self._rows = sample.count, _finished_rows(sample, start.kept, row_passes)

    def _note(self, done: Pass) -> None:
        """Keep what replay needs of a pass."""
        ids, eligible, revealed, proposal = done
        if (logits := proposal.planner_logits) is not None:
            tokens = torch.zeros_like(ids).double().masked_scatter(eligible, proposal.log_probs.double())
            positions = unmask_log_prob(logits.double(), eligible, revealed)
            self._log_probs.append(torch.stack([(tokens * revealed).sum(1), positions]))
            self._is_forced.append(is_likeliest_alone(logits, eligible, revealed))
        if (k := self._sampling.top_k) is not None and k < proposal.logits.shape[1]:
            if not self._candidates:
                self._candidates["candidates"] = torch.zeros(*ids.shape, k, dtype=torch.int32, device="cpu")
            self._candidates["candidates"][revealed] = candidates_in(done, k, self._module.mask_token_id).int()

    def rollouts(self) -> Rollouts:
        prompts, real = self._prompts, slice(self._prompts.count)
        others = Columns({key: values[real] for key, values in prompts.others.items()})
        rows: dict[str, Any] = {key: values[real] for key, values in self._rows.items()}
        tokenizer, end_ids = self._module._tokenizer_and_ends()
        text: dict[str, Any] = {
            "answers": prompts.answers[real],
            "tokenizer": tokenizer,
            "end_ids": end_ids + self._module._stop_ids(),
        }
        return Rollouts(**rows, **text, batch=others, device=self._module.device)

    def judged(self) -> dict[str, Any]:
        """The rows, with each reward and their weighted sum."""
        module, rollouts, rewards = self._module, self.rollouts(), {}
        for name, reward in module.rewards.items():
            values = checked_reward(name, reward, rollouts)
            rewards[name] = values if len(values) else values.new_zeros(1)
            self._meet_other_ranks()  # the next reward may run a sharded model
        total = sum(module.reward_weights.get(name, 1) * values for name, values in rewards.items())
        return self._rows | {"rewards": rewards, "reward": total}

    def microbatch(self) -> dict[str, Any]:
        """All that an update needs, as plain values and tensors on the host, so that a checkpoint can hold it."""
        module, record = self._module, self.judged()
        size = module.group_size if self._prompts.count else 1
        record["group_id"] = self._prompts.keys[::size].repeat_interleave(size)
        record |= {"inputs": self._inputs, "is_warm_start": self._is_warm_start}
        if self._is_warm_start:
            return record
        rewards, scale = record["reward"].view(-1, size), module.scale_advantages and size > 1
        record["advantages"] = group_advantages(rewards, scale=scale, lowest=module.min_advantage).flatten()
        return record | self._candidates | (self._by_step() if module.likelihood == "trajectory" else self._by_token())

    def _by_step(self) -> dict[str, Tensor]:
        rows, passes = len(self._start.ids), max(self._passes, 1)
        old = torch.zeros(2, rows, passes, dtype=torch.float64, device="cpu")
        is_forced = torch.zeros_like(old[0], dtype=torch.bool)
        for step, (log_probs, forced) in enumerate(zip(self._log_probs, self._is_forced, strict=True)):
            old[:, :, step], is_forced[:, step] = log_probs, forced
        found = {"old_log_probs": old.sum(0), "is_forced": is_forced}
        if self._module.kl_coefficient:
            with self._module._reference() as reference:
                steps = self._replay(reference).steps(passes, with_planner=has_planner(reference))
            found["reference_log_probs"] = steps.cpu().double().sum(0)
        return found

    def _by_token(self) -> dict[str, Tensor]:
        is_prompt = self._start.kept & (self._rows["reveal_step"] == -1)
        hidden = is_prompt & (uniform(key_of(self._start.keys, _PROMPT_MASK)) < self._module.prompt_mask_rate)
        found = {"old_log_probs": self._replay(self._module).one_pass(hidden).cpu().double()}
        if self._module.kl_coefficient:
            with self._module._reference() as reference:
                found["reference_log_probs"] = self._replay(reference).one_pass(hidden).cpu().double()
        return found | {"hidden_prompt": hidden}

    def _replay(self, model: DiffusionOptions) -> Replay:
        replay = Replay(self._module, model, self._rows | self._candidates, self._inputs)
        self._meet_other_ranks()  # it may have refused this rank's rows
        return replay


def _finished_rows(sample: Sample, kept: Tensor, row_passes: Tensor) -> dict[str, Tensor]:
    """A token that was revealed to the right of a row's end stays, since the passes after it have seen it."""
    is_left = sample.masked & (sample.reveal_step < 0)
    # The last passes of a user's sampler may have changed nothing. They count all the same.
    is_last = (sample.reveal_step >= 0) & (sample.reveal_step == sample.reveal_step.amax(1, keepdim=True))
    return {
        "input_ids": torch.where(is_left, sample.text(), sample.ids),
        "attention_mask": kept.long(),
        "reveal_step": torch.where(is_last, row_passes - 1, sample.reveal_step).masked_fill(is_left, NEVER_REVEALED),
    }
