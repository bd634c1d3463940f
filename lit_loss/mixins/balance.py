"""The mixin for GFlowNet balance losses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_loss.functional import balance
from lit_loss.functional.terms import Count, LossTerm
from lit_loss.mixins.normalized import NormalizedLossMixin
from lit_loss.network.keywords import keyword_options
from lit_loss.window.batches import tensors_in, tensors_under
from lit_loss.window.objective import step_of
from lit_loss.window.step import attached_zero

_TERM = "balance"
_INPUTS = ("log_pf", "log_pb", "log_flows", "log_z", "log_rewards")
_BAD_REWARD = (
    "`log_rewards` holds NaN or an infinity for a trajectory that is not padding. A reward must be above 0: "
    'clamp its logarithm from below, or set on_nonfinite="skip" to drop such windows.'
)


@keyword_options
class BalanceLossMixin(NormalizedLossMixin):
    """A GFlowNet balance loss, normalized over the whole window. List it before ``LightningModule``.

    Write :meth:`balance_inputs`. A batch holds trajectories and their ``lengths``; draw on-policy ones in
    :meth:`prepare_window`. The term is named ``balance``; add others through ``super()``.

    Args:
        weighting: ``"TB"`` is trajectory balance, ``"DB"`` is detailed balance, and the others are sub-trajectory
            balance: see :func:`lit_loss.functional.subtrajectory_balance`.
        lamda: In the two geometric weightings, a sub-trajectory's weight is multiplied by this for each further
            transition.
    """

    weighting: balance.Weighting = "geometric_within"
    lamda: float = 0.9

    def balance_inputs(self, batch: Any) -> Mapping[str, Tensor | None]:
        """Run the model, and return ``log_pf``, ``log_pb``, ``log_flows`` and ``log_rewards`` by name.

        They are the arguments of :func:`lit_loss.functional.subtrajectory_balance`. With the weighting ``"TB"``,
        ``log_z`` may take the place of ``log_flows``.

        Args:
            batch: One microbatch of trajectories, as a step gets it.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `balance_inputs(batch)`: log_pf, log_pb, log_flows and log_rewards."
        )

    def balance_lengths(self, batch: Any) -> Tensor:
        """The number of transitions in each trajectory, as ``[rows]``. By default, ``batch["lengths"]``.

        It is called both on the host and in the step, so it must neither run the model nor change the batch.

        Args:
            batch: One microbatch of trajectories.
        """
        if not isinstance(batch, Mapping) or "lengths" not in batch:
            found = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
            raise ValueError(
                f"The batch must be a mapping with `lengths`, but {found}. Add them, or override `balance_lengths`. "
                "Evaluation batches skip `prepare_window`, so draw their trajectories in the step."
            )
        return batch["lengths"]

    def loss_counts(self, batch: Any) -> dict[str, Count]:
        lengths = self.balance_lengths(batch)
        return {_TERM: balance.balance_count(lengths, weighting=self.weighting, lamda=self.lamda)}

    def loss_terms(self, batch: Any) -> dict[str, LossTerm]:
        inputs = self.balance_inputs(batch)
        try:
            return {_TERM: self._balance_term(inputs, self.balance_lengths(batch))}
        except (TypeError, ValueError) as error:
            if (step := step_of(self)) is None:
                raise
            # This rank still runs backward through all that it computed, since the others will wait for it there.
            step.errors.append(error)
            outputs = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
            zero = torch.zeros((), device=self.device) + attached_zero(outputs or self.parameters())
            return {_TERM: LossTerm(zero, 0)}

    def _balance_term(self, inputs: Any, lengths: Tensor) -> LossTerm:
        self._check_input_names(inputs)
        if "log_z" in inputs:
            term = balance.trajectory_balance(**inputs, lengths=lengths)
        else:
            term = balance.subtrajectory_balance(**inputs, lengths=lengths, weighting=self.weighting, lamda=self.lamda)
        if (step := step_of(self)) is not None:
            # Values on the device are read when the window closes, which then names the cause of a NaN.
            steps, log_rewards = inputs["log_pf"].shape[1], inputs["log_rewards"]
            step.raise_later_if(balance.has_bad_length(lengths, steps), balance.bad_length_message(steps))
            if self.on_nonfinite == "raise":
                is_bad = ~log_rewards.isfinite() & (lengths.to(log_rewards.device) > 0)
                step.raise_later_if(is_bad.any(), _BAD_REWARD)
        return term

    def _check_input_names(self, inputs: Any) -> None:
        if not isinstance(inputs, Mapping):
            raise TypeError(f"`balance_inputs` must return tensors by name, but gave a {type(inputs).__name__}.")
        flows = "log_z" if self.weighting == "TB" and "log_flows" not in inputs else "log_flows"
        if set(inputs) != {"log_pf", "log_pb", flows, "log_rewards"}:
            raise ValueError(
                f"`balance_inputs` must return log_pf, log_pb, {flows} and log_rewards, but gave {list(inputs)}. "
                'log_pb may be None, and log_z may take the place of log_flows only with weighting="TB".'
            )

    def _set_up_loss(self) -> None:
        super()._set_up_loss()
        balance.check_weighting(self.weighting, self.lamda)

    def _full_precision_tensors(self, batch: Any) -> list[Tensor]:
        return super()._full_precision_tensors(batch) + tensors_under(_INPUTS, batch)
