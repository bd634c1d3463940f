"""Scoring recorded rollouts: each step on the very rows that it saw, or all tokens in one pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Variable
from torch.utils.checkpoint import checkpoint

from lit_loss.functional.diffusion.planner import draw_log_prob, unmask_log_prob
from lit_loss.functional.diffusion.progress import Frontier
from lit_loss.mixins.diffusion.generation import Denoising
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.mixins.diffusion.prediction import Prediction
from lit_loss.mixins.grpo.candidates import column_of, likeliest_columns, log_probs_among
from lit_loss.mixins.grpo.options import GRPOOptions
from lit_loss.mixins.grpo.rewards import NEVER_REVEALED
from lit_loss.network.inference import Prompts


class Replay:
    """Runs ``module``, the policy or its reference, on a record that is on the host. It reads nothing from the device.

    Each method makes as many passes as it is told, whatever the rows need, so that ranks stay in step. With
    ``top_k``, a token is normalized over the record's ``candidates`` or, without those, over the likeliest now.
    """

    def __init__(
        self, policy: GRPOOptions, module: DiffusionOptions, record: Mapping[str, Any], inputs: Mapping[str, Tensor]
    ) -> None:
        self._module, self._temperature = module, policy.temperature
        self._ids, self._reveal_step = record["input_ids"], record["reveal_step"]
        self._mask_id, self._device = policy.mask_token_id, policy.device
        self._top_k, self._candidates = policy.rollout_top_k, record.get("candidates")
        self._is_left = self._reveal_step == NEVER_REVEALED
        at_first = self._ids.masked_fill((self._reveal_step >= 0) | self._is_left, self._mask_id)
        prompts = Prompts(at_first, record["attention_mask"], 0, self._mask_id, 0, None)
        if not torch.equal(prompts.kept, record["attention_mask"] != 0):
            raise ValueError("Rollouts must be padded on the right, and no further than their longest row.")
        self._denoising = Denoising(
            module, prompts, inputs, policy.rollout_block_size, policy.device, skips_finished=True
        )

    def steps(self, passes: int, *, is_forced: Tensor | None = None, with_planner: bool = True) -> Tensor:
        """``[2, rows, passes]``: each step's log-probability of its tokens, and of its positions. 0 after a row ends.

        ``is_forced``, ``[rows, steps]``, keeps the rollout's forced position where new weights would force another.
        """
        is_forced = None if is_forced is None else padded_to_passes(is_forced, passes)

        def score(step: int) -> Tensor:
            prediction, eligible, revealed = self._predict(step)
            logits = prediction.planner_logits() if with_planner else None
            tokens = self._log_probs(prediction, revealed).sum(1)
            if logits is None:
                return torch.stack([tokens, torch.zeros_like(tokens)])
            sets = prediction.on_device(eligible), prediction.on_device(revealed)
            if is_forced is None:
                return torch.stack([tokens, unmask_log_prob(logits, *sets)])
            return torch.stack([tokens, draw_log_prob(logits, *sets, prediction.on_device(is_forced[:, step]))])

        return self._each(score, passes)

    def imitation(self, passes: int) -> Tensor:
        """``[rows, passes]``: the planner's binary cross-entropy on each step's eligible positions."""

        def score(step: int) -> Tensor:
            prediction, eligible, revealed = self._predict(step)
            logits = prediction.planner_logits(trains_network=False)
            eligible, revealed_there = prediction.on_device(eligible), prediction.on_device(revealed)
            nothing = prediction.log_probs(self._ids, torch.zeros_like(revealed), 1).sum()  # reaches the output head
            return nothing - draw_log_prob(logits, eligible, revealed_there, torch.zeros_like(eligible[:, 0]))

        return self._each(score, passes)

    def one_pass(self, hidden_prompt: Tensor) -> Tensor:
        """``[rows, length]``: each generated token's log-probability when all of them, and these, are masked."""
        generated = self._reveal_step >= 0
        ids = self._ids.masked_fill(generated | self._is_left | hidden_prompt, self._mask_id)
        with _without_dropout(self._module):
            prediction = self._denoising.predict(ids, torch.ones_like(ids), generated)
            log_probs = self._log_probs(prediction, generated)
        return _without_dropout_in_backward(self._module, log_probs)

    def _predict(self, step: int) -> tuple[Prediction, Tensor, Tensor]:
        denoising, is_later = self._denoising, self._reveal_step >= step
        masked = is_later | (self._is_left & is_later.any(1, keepdim=True))  # a row that has stopped takes no step
        frontier = Frontier(masked, denoising.masked, denoising.blocks)
        ids, rates = self._ids.masked_fill(masked, self._mask_id), frontier.rates(denoising.is_block_causal)
        return denoising.predict(ids, rates, frontier.eligible), frontier.eligible, self._reveal_step == step

    def _log_probs(self, prediction: Prediction, wanted: Tensor) -> Tensor:
        """``[rows, length]``: those with which the wanted positions' tokens are drawn, and 0 elsewhere."""
        if self._top_k is None:
            return prediction.log_probs(self._ids, wanted, self._temperature)
        logits, sent = prediction.logits(wanted), prediction.on_device
        if self._candidates is None:
            candidates = likeliest_columns(logits, self._top_k)
        else:
            candidates = sent(self._candidates[wanted].long())
        drawn = sent(column_of(self._ids[wanted], self._mask_id))
        found = log_probs_among(logits, candidates, drawn, self._temperature)
        return (
            found.new_zeros(wanted.numel()).index_put((sent(wanted.flatten().nonzero()[:, 0]),), found).view_as(wanted)
        )

    def _each(self, score: Callable[[int], Tensor], passes: int) -> Tensor:
        def run(step: int, _: Tensor) -> Tensor:
            torch.clear_autocast_cache()  # or the steps' gradients would add up in a weight's half-precision copy
            with _without_dropout(self._module):
                return score(step)

        if torch.is_grad_enabled():
            # Stopping a recomputation early would skip the hooks in which an engine releases gathered weights.
            run = partial(checkpoint, run, use_reentrant=False, early_stop=False)
        anchor = torch.empty(0, device=self._device)  # tells `checkpoint` whose autocast and generator to restore
        scores = torch.stack([run(step, anchor) for step in range(passes)], -1)
        return _without_dropout_in_backward(self._module, scores)


def padded_to_passes(by_step: Tensor, passes: int) -> Tensor:
    """``[rows, steps]`` with zeros added to ``passes`` columns. Only a filler has more, and is cut."""
    return F.pad(by_step, (0, passes))[:, :passes]


def _without_dropout_in_backward(module: nn.Module, result: Tensor) -> Tensor:
    """A network that checkpoints its own layers runs them again in the result's backward pass."""

    def until_backward_ends(_: Tensor) -> None:
        stack = ExitStack()
        stack.enter_context(_without_dropout(module))
        Variable._execution_engine.queue_callback(stack.close)

    if result.requires_grad:
        result.register_hook(until_backward_ends)
    return result


@contextmanager
def _without_dropout(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, as in the rollout, but for Hugging Face layers that checkpoint only in training mode."""
    training = [m for m in module.modules() if m.training and getattr(m, "gradient_checkpointing", None) is not True]
    for child in training:
        child.training = False
    try:
        yield
    finally:
        for child in training:
            child.training = True
