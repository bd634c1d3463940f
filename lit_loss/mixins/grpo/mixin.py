"""The mixin for group relative policy optimization of masked diffusion."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lit_loss.functional.diffusion.strata import window_strata
from lit_loss.functional.options import check_whole_number
from lit_loss.functional.terms import Count, LossTerm
from lit_loss.loops.attach import current_run, trainer_of
from lit_loss.mixins.diffusion.prediction import check_planner
from lit_loss.mixins.grpo.objective import EqualPasses, StepRecord, passes_of, statistics
from lit_loss.mixins.grpo.options import GRPOOptions
from lit_loss.mixins.grpo.prompts import PromptRows, read_prompts
from lit_loss.mixins.grpo.replay import Replay
from lit_loss.mixins.grpo.rewards import Rollouts
from lit_loss.mixins.grpo.rollout import DrawnRollouts, MaxOverRanks, model_inputs
from lit_loss.mixins.token_batch import mapping_of
from lit_loss.network.inference import evaluating
from lit_loss.network.starting_weights import StartingWeights
from lit_loss.window.batches import tensors_under
from lit_loss.window.numbers import Keys
from lit_loss.window.objective import runs_network, step_of
from lit_loss.window.prepare import Window, ranks_of

_RECORDED_FLOATS = ("old_log_probs", "reference_log_probs", "advantages", "reward", "rewards")
# For a module that version 0.1.0 has pickled.
_ADDED_SINCE_RELEASE = {"rollout_stop": False} | dict.fromkeys(
    ["rollout_steps", "rollout_threshold", "rollout_top_k", "rollout_cache"]
)


class DiffusionGRPOMixin(GRPOOptions):
    """Trains a masked diffusion model on rewards, for any split. List it before ``LightningModule``.

    A batch holds prompts. For the planner, which chooses what each pass reveals, the module defines::

        def hidden_states(self, batch) -> Tensor:            # [rows, length, H]
        def output_head(self) -> nn.Module:                  # from those to the tokens' logits
        def planner_logits(self, hidden, batch) -> Tensor:   # from those to [rows, length]

    ``GRPOOptions`` describes the options, beside those of ``MaskedDiffusionMixin``.
    """

    _scores_its_batches = False  # so the denoiser is probed on the first rollouts

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._starting_weights = StartingWeights(self, is_needed=self._compares_with_start)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_ADDED_SINCE_RELEASE | state)
        if "_starting_weights" not in state:
            self._starting_weights = StartingWeights(self, is_needed=self._compares_with_start)

    def prepare_window(self, microbatches: list[Any], window: Window) -> list[Any]:
        """Replace each microbatch of prompts by its rollouts, with their rewards and ``advantages``."""
        prompts = [self._prompts(batch) for batch in microbatches]
        is_real = [rows.count > 0 and not is_filler for rows, is_filler in zip(prompts, window.is_filler, strict=True)]
        own = [torch.stack([rows.keys, rows.tiebreaks]) for rows, real in zip(prompts, is_real, strict=True) if real]
        keys = Keys(torch.cat([prompts[0].keys.new_zeros(2, 0), *own], 1).T.cpu().numpy())
        keys = ranks_of(window).reduce("naming the prompts", lambda: {"keys": keys})["keys"]
        # Over the whole window, so that a prompt that comes twice gets two groups, wherever they are.
        names = window_strata(*torch.from_numpy(keys.rows).T, seed=self.seed, step=window.index)[0]
        names, start, records = names[keys.own].to(prompts[0].keys.device), 0, []
        is_warm_start = window.index < self.warm_start_steps
        with evaluating(self):
            for rows, real in zip(prompts, is_real, strict=True):
                copies = rows.repeated(names[start : start + rows.count] if real else rows.keys, self.group_size)
                start += rows.count * real
                drawn = DrawnRollouts(self, copies, window.max, seed=self.seed, is_warm_start=is_warm_start)
                records.append(drawn.microbatch())
        return records

    def loss_counts(self, batch: Any) -> dict[str, Count]:
        if not _is_record(batch):
            raise ValueError("The batch holds no rollouts. Call `super().prepare_window` in yours, and keep its keys.")
        return StepRecord(batch, passes_of(batch)).counts(self)

    def loss_terms(self, batch: Any) -> dict[str, LossTerm]:
        """The loss terms of rollouts. Prompts, as in evaluation, get one rollout each, whose loss is minus its reward.

        Args:
            batch: A microbatch of rollouts from :meth:`prepare_window`, or of prompts.
        """
        prepared = None if (step := step_of(self)) is None else step.precomputed
        if not _is_record(batch):
            return self._evaluation_terms(batch, prepared if isinstance(prepared, PromptRows) else None)
        if prepared is None:
            record = apply_to_collection(batch, Tensor, Tensor.cpu)
            prepared = StepRecord(record, passes_of(record))
        return prepared.terms(self, batch["inputs"])

    @runs_network
    def rollout(self, batch: Any, *, copies: int = 1, seed: int | None = None) -> Rollouts:
        """Sample as training does. A row's rollouts depend only on ``seed`` and on its ``sample_id`` or its tokens.

        Args:
            batch: A batch of prompts.
            copies: The number of rollouts of each prompt.
            seed: The seed of the random draws. By default, the module's.
        """
        self._check_options()
        self._check_ends()
        check_whole_number("copies", copies, 1)
        prompts, seed = self._prompts(batch), self.seed if seed is None else seed
        with evaluating(self):
            return DrawnRollouts(self, prompts.repeated(prompts.keys, copies), int, seed=seed).rollouts()

    @runs_network
    def trajectory_log_prob(self, rollouts: Rollouts) -> Tensor:
        """The log-probability of each rollout's revealed positions and tokens, as ``[n]``, with its gradient.

        Args:
            rollouts: The n rollouts to score, as :meth:`rollout` returns them.
        """
        check_planner(self)
        if self.rollout_sampler != "planner":
            raise ValueError(
                f"Only a planner's steps have a known probability, but rollout_sampler is {self.rollout_sampler!r}."
            )
        record = {key: getattr(rollouts, key).cpu() for key in ("input_ids", "attention_mask", "reveal_step")}
        replay = Replay(self, self, record, model_inputs(self, dict(rollouts.batch)))
        return replay.steps(passes_of(record)).sum((0, 2))

    def generate(self, input_ids: Tensor, **options: Any) -> Tensor:
        """``MaskedDiffusionMixin.generate``, by default with all of the rollouts' options.

        Args:
            **options: The keyword arguments of ``MaskedDiffusionMixin.generate``.
        """
        self._check_options()
        own = {name: value for name, value in vars(self._sampling()).items() if value not in (None, [])}
        unfit = ["steps", "threshold"] * (options.get("sampler", self.rollout_sampler) != self.rollout_sampler)
        unfit += ["top_k"] * (options.get("temperature") == 0) + ["end_token_id"] * (options.get("max_new_tokens") == 0)
        own = {name: value for name, value in own.items() if name not in unfit}
        options = {**own, "max_new_tokens": self.max_new_tokens, **options}
        return super().generate(input_ids, **options)

    def _evaluation_terms(self, batch: Any, prompts: PromptRows | None) -> dict[str, LossTerm]:
        def judge(max_over_ranks: MaxOverRanks) -> dict[str, Any]:
            rows = self._prompts(batch) if prompts is None else prompts
            with evaluating(self):
                return DrawnRollouts(self, rows.repeated(rows.keys, 1), max_over_ranks, seed=self.seed).judged()

        run = current_run(trainer_of(self))
        if run is None or step_of(self) is None:
            self._check_options()
            self._check_rewards()
            self._check_ends()
            record = judge(int)
        else:
            window = Window(run.trainer.global_step, [self.is_filler], run.ranks)
            record = run.ranks.each("evaluating rollouts", lambda: judge(window.max))
        return statistics(record, self._rate_dtype(), is_objective=True)

    def _prompts(self, batch: Any) -> PromptRows:
        return read_prompts(mapping_of(self, batch), self.mask_token_id, self.vocab_size)

    def _precompute_for_window(self, batches: list[Any]) -> Any:
        return EqualPasses(batches)

    def _check_evaluation_batch(self, batch: Any, step_name: str) -> None:
        if self._is_token_step(step_name):
            self._prompts(batch)

    def _precompute_for_evaluation(self, batch: Any, step_name: str) -> Any:
        """Read on the host, before a precision plugin can round what the rewards get."""
        return self._prompts(batch) if self._is_token_step(step_name) else None

    def _full_precision_tensors(self, batch: Any) -> list[Tensor]:
        return super()._full_precision_tensors(batch) + tensors_under(_RECORDED_FLOATS, batch)


def _is_record(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "reveal_step" in batch
