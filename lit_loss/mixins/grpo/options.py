"""The options of GRPO, and their checks."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field, replace
from typing import Any, Literal, cast, get_args

import torch
from torch import nn

from lit_loss.functional.diffusion.own_sampler import Sampler
from lit_loss.functional.diffusion.unmasking import SamplerName
from lit_loss.functional.options import check_choice, check_whole_number
from lit_loss.loops.attach import trainer_of
from lit_loss.mixins.diffusion import MaskedDiffusionMixin
from lit_loss.mixins.diffusion.hooks import HOOKS
from lit_loss.mixins.diffusion.prediction import check_planner, has_planner
from lit_loss.mixins.diffusion.sampling import Sampling
from lit_loss.mixins.grpo.rewards import Reward
from lit_loss.network.keywords import keyword_options
from lit_loss.network.reference import check_frozen, place_beside
from lit_loss.network.starting_weights import StartingWeights
from lit_loss.network.view import overrides

Likelihood = Literal["trajectory", "one_pass"]

# The defaults of the options that only say how the bound's noise is drawn.
_OF_THE_BOUND = {"estimator": "count", "eval_draws": 2, "biased_rate_range": None, "biased_flat_weights": False}


@keyword_options
class GRPOOptions(MaskedDiffusionMixin):
    """Holds the options of ``DiffusionGRPOMixin``.

    Args:
        rewards: The reward functions by name, of which there must be at least one. Each takes ``Rollouts``, and returns
            a number for each row.
        reward_weights: Each reward's weight in their sum, by name. A reward that is not named has the weight 1.
        max_new_tokens: How many tokens to generate after each prompt. By default ``canvas_length``. Mask ids in a
            prompt are filled in too.
        group_size: The number of rollouts of each prompt.
        rollout_sampler: Chooses the positions that each forward pass reveals, as ``sampler`` does in ``generate``.
        rollout_steps: The most forward passes for a block, as ``steps`` in ``generate``. By default, one a token.
        rollout_threshold: The probability at which ``rollout_sampler="threshold"`` reveals a draw. By default 0.9.
        rollout_top_k: Draw each token from this many likeliest. The loss normalizes over those same tokens.
        rollout_stop: End a rollout at its first end token. True takes the data's end tokens, and a list names them.
        rollout_cache: Whether a block model keeps its keys and values, as ``cache`` in ``generate``.
        rollout_block_size: Finish this many positions before the next. By default ``block_size``, or all at once.
        temperature: The temperature for sampling tokens, and for their log-probabilities in the loss.
        likelihood: ``"trajectory"`` is the exact probability of a rollout, with a policy ratio for each step.
            ``"one_pass"`` is diffu-GRPO's surrogate, with a ratio for each token.
        prompt_mask_rate: The share of the prompt that ``"one_pass"`` hides.
        scale_advantages: Divide each group's advantages by their standard deviation.
        min_advantage: Advantages below this become 0. Their rollouts still count in the denominator.
        clip_low: The policy ratio is clipped from below at 1 - ``clip_low``.
        clip_high: The policy ratio is clipped from above at 1 + ``clip_high``.
        kl_coefficient: The weight of the KL divergence from the starting weights, or from ``reference_model()``.
        updates_per_rollout: The number of optimizer steps on each window's rollouts.
        warm_start_steps: For this many updates at the start, the planner only learns to imitate the threshold sampler.
        warm_start_threshold: The threshold of the sampler that the planner imitates during the warm start.
    """

    rewards: dict[str, Reward] = field(default_factory=dict)
    reward_weights: dict[str, float] = field(default_factory=dict)
    max_new_tokens: int | None = None
    group_size: int = 8
    rollout_sampler: SamplerName | Sampler = "planner"
    rollout_steps: int | None = None
    rollout_threshold: float | None = None
    rollout_top_k: int | None = None
    rollout_stop: bool | list[int] = False
    rollout_cache: bool | None = None
    rollout_block_size: int | None = None
    temperature: float = 1.0
    likelihood: Likelihood = "trajectory"
    prompt_mask_rate: float = 0.15
    scale_advantages: bool = False
    min_advantage: float | None = None
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coefficient: float = 0.0
    updates_per_rollout: int = 1
    warm_start_steps: int = 0
    warm_start_threshold: float = 0.9

    def reference_model(self) -> nn.Module | None:
        """A frozen module with ``MaskedDiffusionMixin`` to stay near, in place of the starting weights.

        If it has no ``planner_logits``, only the tokens are compared.
        """
        return None

    @property
    @torch.jit.unused
    def starting_weights(self) -> StartingWeights:
        """The reference, unless :meth:`reference_model` gives one. Call its ``reset`` before a new round."""
        return vars(self)["_starting_weights"]

    @contextmanager
    def _reference(self) -> Iterator[MaskedDiffusionMixin]:
        """The model to stay near. Enter equally often on every rank."""
        if (model := self.reference_model()) is None:
            with self.starting_weights.in_place():
                yield self
        else:
            place_beside(model, self)
            yield cast(MaskedDiffusionMixin, model)

    def _compares_with_start(self) -> bool:
        """Only after the warm start, or the KL term would pull the planner back to its random start."""
        return (
            bool(self.kl_coefficient) and self.reference_model() is None and self.global_step >= self.warm_start_steps
        )

    @property
    def _has_own_reference(self) -> bool:
        """Without a call of the hook, which may load a model, or expect one that only a KL term makes it build."""
        return overrides(self, "reference_model")

    @property
    def _window_uses(self) -> int:
        return self.updates_per_rollout

    def _tokenizer_and_ends(self) -> tuple[Any, list[int]]:
        """What decodes the rollouts, if anything does, and the tokens that end a text."""
        tokenizer, end_ids = _tokenizer_and_ends_of(getattr(trainer_of(self), "datamodule", None))
        if tokenizer is None:
            tokenizer, end_ids = self._own_tokenizer_and_ends()
        return tokenizer, end_ids + ([] if self.end_token_id is None else [self.end_token_id])

    def _own_tokenizer_and_ends(self) -> tuple[Any, list[int]]:
        return _tokenizer_and_ends_of(self)

    def _stop_ids(self) -> list[int]:
        return self._tokenizer_and_ends()[1] if self.rollout_stop is True else list(self.rollout_stop or ())

    def _sampling(self, *, is_warm_start: bool = False) -> Sampling:
        sampling = Sampling(
            sampler=self.rollout_sampler,
            steps=self.rollout_steps,
            threshold=self.rollout_threshold,
            block_size=self.rollout_block_size,
            temperature=self.temperature,
            top_k=self.rollout_top_k,
            end_token_id=self._stop_ids(),
            cache=self.rollout_cache,
        )
        return (
            replace(sampling, sampler="threshold", threshold=self.warm_start_threshold) if is_warm_start else sampling
        )

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        self._check_rewards()
        if self.kl_coefficient and self.trainer.state.fn == "fit" and (reference := self.reference_model()) is not None:
            self._check_reference(reference)
        self._check_ends()
        if self._has_transfer_hooks:
            raise ValueError(
                "Rollouts are drawn before Lightning's batch-transfer hooks, which would then change only their "
                "replay. Do the hooks' work in the collator or in `token_batch`."
            )
        if getattr(self.trainer.strategy, "sequence_parallel_size", 1) > 1:
            raise ValueError("GRPO decodes whole rows, so it cannot slice them. Leave sequence_parallel_size at 1.")

    def _check_options(self) -> None:
        super()._check_options()
        for name, lowest in (("group_size", 2), ("updates_per_rollout", 1), ("warm_start_steps", 0)):
            check_whole_number(name, getattr(self, name), lowest)
        for name in ("max_new_tokens", "rollout_block_size", "rollout_steps", "rollout_top_k"):
            if getattr(self, name) is not None:
                check_whole_number(name, getattr(self, name), 1)
        ranges = {"prompt_mask_rate": 1, "warm_start_threshold": 1, "clip_low": 1, "clip_high": math.inf}
        for name, highest in (ranges | {"kl_coefficient": math.inf}).items():
            if not 0 <= getattr(self, name) <= highest:
                raise ValueError(f"{name} must lie between 0 and {highest}, but is {getattr(self, name)}.")
        if self.rollout_top_k == 1:
            raise ValueError("Rollouts must differ, so rollout_top_k must be at least 2.")
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"Rollouts must differ, so temperature must be above 0, but it is {self.temperature}.")
        if self.min_advantage is not None and math.isnan(self.min_advantage):
            raise ValueError("min_advantage must be a number or None, but is NaN.")
        if self.label_smoothing or self.z_loss:
            raise ValueError("GRPO scores tokens as they were drawn, so leave label_smoothing and z_loss at 0.")
        self._check_sampler()

    def _check_regrouping(self) -> None:
        raise ValueError(
            "regroup=True sizes microbatches by their rows' lengths, and GRPO's rows are only known once their "
            "rollouts are drawn. Many short prompts together could run out of memory, so leave regroup off."
        )

    def _check_sampler(self) -> None:
        check_choice("likelihood", self.likelihood, Likelihood)
        if not callable(self.rollout_sampler) and self.rollout_sampler not in get_args(SamplerName):
            raise ValueError(
                f"rollout_sampler must be a function or one of {get_args(SamplerName)}, but is "
                f"{self.rollout_sampler!r}. A checkpoint can't hold a function. Give it again when you load one."
            )
        if not isinstance(self.rollout_stop, bool | list | tuple):
            raise ValueError(f"rollout_stop must be True, False or a list of token ids, but is {self.rollout_stop!r}.")
        if self.rollout_steps is not None and self.rollout_sampler in ("planner", "threshold"):
            raise ValueError(
                f"rollout_sampler={self.rollout_sampler!r} decides itself how many passes it takes. Leave "
                'rollout_steps out, or set rollout_sampler="confidence" and likelihood="one_pass".'
            )
        if self.rollout_threshold is not None and self.rollout_sampler != "threshold":
            raise ValueError('rollout_threshold goes with rollout_sampler="threshold", and only with that.')
        self._sampling().checked(self)
        if self.rollout_sampler != "planner" and (self.likelihood == "trajectory" or self.warm_start_steps):
            raise ValueError(
                f'likelihood="trajectory" and warm_start_steps need rollout_sampler="planner", but it is '
                f'{self.rollout_sampler!r}. Without a planner, set likelihood="one_pass".'
            )
        if self.warm_start_steps % self.updates_per_rollout:
            raise ValueError(
                f"warm_start_steps={self.warm_start_steps} would end between two updates on the same rollouts. "
                f"Make it a multiple of updates_per_rollout={self.updates_per_rollout}."
            )

    def _check_ends(self) -> None:
        if self.rollout_stop is True and not self._stop_ids():
            raise ValueError(
                "rollout_stop=True takes the end tokens from a TextDataModule or from the module's `tokenizer`, but "
                "there is neither. List their ids, as in rollout_stop=[2]."
            )

    def _options_without_effect(self) -> dict[str, str]:
        idle = [name for name, default in _OF_THE_BOUND.items() if getattr(self, name) != default]
        idle += [name for name in HOOKS if overrides(self, name)]
        found = super()._options_without_effect() | dict.fromkeys(idle, "under GRPO, which draws no noise to train on.")
        found.pop("schedule", None)
        follows_schedule = self.rollout_steps and (
            self.rollout_sampler == "ancestral" or callable(self.rollout_sampler)
        )
        if self.schedule != "linear" and not follows_schedule:
            found["schedule"] = 'under GRPO, unless rollout_steps is set for "ancestral" or for a sampler of your own.'
        if self.prompt_mask_rate != 0.15 and self.likelihood != "one_pass":
            found["prompt_mask_rate"] = 'without likelihood="one_pass".'
        if self.warm_start_threshold != 0.9 and not self.warm_start_steps:
            found["warm_start_threshold"] = "without warm_start_steps."
        for name in ("clip_low", "clip_high"):
            if getattr(self, name) != 0.2 and self.updates_per_rollout == 1:
                found[name] = "with updates_per_rollout=1, where every policy ratio is 1."
        if self.rollout_stop and not (self.max_new_tokens or self.canvas_length):
            found["rollout_stop"] = "without max_new_tokens."
        if self.rollout_top_k is not None and self.rollout_top_k >= (self.vocab_size or math.inf):
            found["rollout_top_k"] = f"on a vocabulary of {self.vocab_size} tokens."
        if not self.kl_coefficient and self._has_own_reference:
            found["reference_model"] = "without kl_coefficient."
        return found

    def _check_rewards(self) -> None:
        rewards = self.rewards
        if not isinstance(rewards, Mapping) or not rewards or not all(map(callable, rewards.values())):
            raise ValueError(f'rewards must map names to callables, such as {{"right": is_right}}, not {rewards!r}.')
        for name, weight in self.reward_weights.items():
            if name not in rewards or not math.isfinite(weight):
                raise ValueError(f"reward_weights must hold finite numbers for {list(rewards)}, not {name}={weight}.")

    def _check_reference(self, reference: nn.Module) -> None:
        if not isinstance(reference, MaskedDiffusionMixin) or reference is self:
            raise ValueError(
                "`reference_model` must return a second module that has MaskedDiffusionMixin. To stay near the "
                "starting weights, return None."
            )
        check_frozen(reference)
        for name in ("mask_token_id", "vocab_size", "block_size", "label_smoothing", "z_loss"):
            if getattr(reference, name) != getattr(self, name):
                raise ValueError(
                    f"The reference has {name}={getattr(reference, name)}, but the policy {getattr(self, name)}. "
                    "Give both the same."
                )
        if has_planner(reference):
            check_planner(reference)


def _tokenizer_and_ends_of(owner: Any) -> tuple[Any, list[int]]:
    """Of a DataModule or a module, whose ``tokenizer`` may be ours or one of Hugging Face's."""
    tokenizer = getattr(owner, "tokenizer", None)
    if not callable(getattr(tokenizer, "decode", None)):
        return None, []
    own = [getattr(tokenizer, name, None) for name in ("end_id", "eos_token_id")]
    return tokenizer, list(getattr(owner, "end_ids", [token for token in own if token is not None]))
