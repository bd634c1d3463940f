"""The options of masked diffusion, and their checks."""

from typing import Any, cast, get_args

import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor

from lit_loss.functional.diffusion.bound import Estimator, EstimatorName
from lit_loss.functional.diffusion.canvas import Canvas, plan_canvas
from lit_loss.functional.diffusion.schedules import (
    Schedule,
    ScheduleName,
    TabulatedSchedule,
    check_schedule,
    has_parameters,
    schedule_of,
)
from lit_loss.functional.diffusion.units import diffusion_targets
from lit_loss.functional.options import check_choice, check_whole_number
from lit_loss.functional.targets import Targets
from lit_loss.mixins.regroup import padded_part
from lit_loss.mixins.token_batch import TokenBatchMixin, mapping_of
from lit_loss.network.inference import Prompts
from lit_loss.network.keywords import keyword_options
from lit_loss.network.view import Network
from lit_loss.window.objective import PaddedPart


@keyword_options
class DiffusionOptions(TokenBatchMixin):
    """Holds the options of ``MaskedDiffusionMixin``.

    Args:
        mask_token_id: The id that hides a token. It may lie inside or beyond ``vocab_size``, and is never predicted.
        seed: The seed of all noise, which also depends on the update's index and on the sample.
        estimator: How training estimates the bound. Evaluation always uses ``"count"``.
        schedule: The masking rate over time: a name, a function of a tensor that rises from 0 to 1, or a list of the
            rates at evenly spaced times.
        schedule_power: The exponent of ``schedule="polynomial"``.
        time_steps: The number of steps of ``estimator="discrete"``.
        block_size: Denoise blocks of this many tokens, each given the clean blocks before it.
        eval_draws: The number of forward passes for each batch in validation and testing. A standard error needs at
            least 2.
        shift_logits: The network predicts each token one position earlier, as an autoregressive model does.
        canvas_length: Pad each answer to this many scored tokens with ``end_token_id``.
        end_token_id: The end-of-text id that pads answers to ``canvas_length``. With ``block_size`` alone, it fills up
            a document's last block.
        biased_rate_range: Train only on masking rates between these two. The loss is then no longer the likelihood
            bound.
        biased_flat_weights: Give each masked token the weight 1 in training. The loss is then no longer the likelihood
            bound.
    """

    mask_token_id: int
    seed: int = 0
    estimator: EstimatorName = "count"
    schedule: ScheduleName | Schedule | list[float] = "linear"
    schedule_power: float = 2.0
    time_steps: int | None = None
    block_size: int | None = None
    eval_draws: int = 2
    shift_logits: bool = False
    canvas_length: int | None = None
    end_token_id: int | None = None
    biased_rate_range: tuple[float, float] | None = None
    biased_flat_weights: bool = False
    _further_end_ids = cast(tuple[int, ...], ())  # other tokens that a document may end in, as a chat's answer does

    def _training_estimator(self) -> Estimator:
        lowest, highest = self.biased_rate_range or (0.0, 1.0)
        schedule = schedule_of(self.schedule, self.schedule_power)
        return Estimator(self.estimator, schedule, self.time_steps, (lowest, highest), self.biased_flat_weights)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if isinstance(self.schedule, TabulatedSchedule):  # it may stand for a module, whose tensors were saved too
            for key in [key for key in state_dict if key.startswith(f"{prefix}schedule.")]:
                del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _unpredicted_id(self) -> int:
        return self.mask_token_id

    def _padded_part(self, given: Any) -> PaddedPart:
        """A row costs what it does on its canvas, or many short prompts together would outgrow the memory."""
        batch, lengths = mapping_of(self, given), None
        targets = diffusion_targets(batch, shift_logits=self.shift_logits)
        if (canvas := self._canvas_for(targets)) is not None:
            lengths = canvas.kept.sum(1)
        return padded_part(given, batch, targets, lengths)

    def _canvas_for(self, targets: Targets) -> Canvas | None:
        if self.end_token_id is None:
            return None
        sizes = {"canvas_length": self.canvas_length, "block_size": self.block_size}
        return plan_canvas(targets, self.end_token_id, further_end_ids=self._further_end_ids, **sizes)

    def _prompts_to_fill(
        self, ids: Tensor, attention_mask: Tensor | None, new_tokens: int, seed: int, sample_id: Tensor | None
    ) -> Prompts:
        # A model whose last blocks were filled up with the end token has never seen a short one, so it gets none.
        is_whole = self.end_token_id is not None and self.canvas_length is None and new_tokens > 0
        multiple = (self.block_size or 1) if is_whole else 1
        return Prompts(ids, attention_mask, new_tokens, self.mask_token_id, seed, sample_id, multiple)

    def _rate_dtype(self) -> torch.dtype:
        return torch.float64 if next(self.parameters(), self).dtype == torch.float64 else torch.float32

    def _check_options(self) -> None:
        super()._check_options()
        for name, lowest in (("mask_token_id", 0), ("seed", 0), ("eval_draws", 1)):
            check_whole_number(name, getattr(self, name), lowest)
        for name, lowest in (("time_steps", 1), ("block_size", 1), ("canvas_length", 1), ("end_token_id", 0)):
            if getattr(self, name) is not None:
                check_whole_number(name, getattr(self, name), lowest)
        self._check_estimator()
        self._check_canvas()
        missing = [key for key in ("attention_mask", "position_ids") if not Network(self).receives(key)]
        if self.block_size is not None and missing:
            raise ValueError(
                f"With block_size the network gets each row noised and clean, side by side, but `forward` takes no "
                f"`{missing[0]}`. It must use the `attention_mask` that hides the answers, and the `position_ids`."
            )

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        if self.trainer.state.fn == "fit":
            self._check_training()

    def _check_training(self) -> None:
        """What matters only to training, so that a checkpoint with such options can still be scored and sampled."""
        if has_parameters(self._training_estimator().schedule):
            raise ValueError(
                "The schedule has parameters, which would never be trained: the masks are drawn before the step, and "
                "the bound is the same under every schedule. Freeze them with `requires_grad_(False)`."
            )
        for option, reason in self._options_without_effect().items():
            rank_zero_warn(f"{option} has no effect {reason}")

    def _options_without_effect(self) -> dict[str, str]:
        """Each option that is set to no purpose, and the end of a sentence that says why."""
        found = {}
        if self.schedule_power != 2 and self.schedule != "polynomial":
            found["schedule_power"] = 'without schedule="polynomial". Set that, or leave it out.'
        if self.schedule != "linear" and self.estimator == "count":
            found["schedule"] = (
                'on training with estimator="count", which needs none. Only the ancestral sampler follows it. To train '
                'by it, set estimator="time" or "discrete".'
            )
        elif self.schedule != "linear" and self.time_steps == 1:
            found["schedule"] = "on training with time_steps=1, which masks everything. Only the sampler follows it."
        if self.block_size == 1 and self.estimator == "count":
            for name in ("biased_rate_range", "biased_flat_weights"):
                if getattr(self, name):
                    found[name] = 'with block_size=1 and estimator="count", which masks each token with the weight 1.'
        return found

    def _check_estimator(self) -> None:
        check_choice("estimator", self.estimator, EstimatorName)
        if (self.estimator == "discrete") != (self.time_steps is not None):
            raise ValueError(
                f'time_steps goes with estimator="discrete", and only with that, but estimator is {self.estimator!r} '
                f"and time_steps is {self.time_steps}."
            )
        schedule = schedule_of(self.schedule, self.schedule_power)
        if self.schedule not in get_args(ScheduleName):
            check_schedule(schedule, needs_slopes=self.estimator == "time")
        rates = self.biased_rate_range
        if rates is not None and not (len(rates) == 2 and 0 <= rates[0] <= rates[1] <= 1 and rates[1] > 0):
            raise ValueError(f"biased_rate_range must be (lowest, highest) between 0 and 1, but is {rates}.")

    def _check_canvas(self) -> None:
        end = self.end_token_id
        if self.canvas_length is not None and end is None:
            raise ValueError("canvas_length needs end_token_id, the token that answers are padded with.")
        if end is not None and self.canvas_length is None and self.block_size is None:
            raise ValueError("end_token_id pads answers, so it goes with canvas_length or block_size.")
        if end is not None and (end == self.mask_token_id or end >= (self.vocab_size or end + 1)):
            raise ValueError(f"end_token_id is {end}, but must be below vocab_size and differ from mask_token_id.")
