"""What a reward is given, and what it must return."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from lit_loss.mixins.grpo.columns import Columns

NEVER_REVEALED = -2  # in `reveal_step`


@dataclass(frozen=True, eq=False)
class Rollouts:
    """The n finished rows that a reward function scores, on the host. The rollouts of one prompt are adjacent.

    Attributes:
        input_ids: ``[n, length]``: each prompt, then its new tokens, then padding.
        attention_mask: ``[n, length]``, 0 at padding.
        reveal_step: ``[n, length]``: the index of the forward pass that revealed each position, or -1 in the prompt
            and the padding. It is -2 where a row had stopped before revealing a position, which holds an end token.
        answers: The tokens that the batch's ``labels`` marked in each row, which the model has not seen.
        batch: The batch's other tensors and lists, with an entry for each of the n rows. From ``TextDataModule``, these
            are the columns of each prompt's record, with None where a record lacks one.
        device: Where the module is, for a reward that runs a model.
        tokenizer: What decodes the texts: the DataModule's ``tokenizer``, or else the module's.
        end_ids: The tokens that end a text.
    """

    input_ids: Tensor
    attention_mask: Tensor
    reveal_step: Tensor
    answers: list[list[int]]
    batch: Mapping[str, Any]
    device: torch.device
    tokenizer: Any = field(default=None, kw_only=True, repr=False)
    end_ids: Collection[int] = field(default=(), kw_only=True)

    @property
    def completions(self) -> list[list[int]]:
        """Each row's generated tokens, with any that were revealed to the right of its end token."""
        return [ids[steps >= 0].tolist() for ids, steps in zip(self.input_ids, self.reveal_step, strict=True)]

    @property
    def passes(self) -> Tensor:
        """The number of forward passes that each row took, as ``[n]``."""
        return self.reveal_step.amax(1) + 1

    @property
    def completion_texts(self) -> list[str]:
        """Each row's generated text, up to its first end token."""
        return [self._decoded(self._before_end(ids)) for ids in self.completions]

    @property
    def prompt_texts(self) -> list[str]:
        """Each row's prompt as the model saw it, with what a chat template has added."""
        is_prompt = (self.attention_mask != 0) & (self.reveal_step == -1)
        return [self._decoded(ids[chosen].tolist()) for ids, chosen in zip(self.input_ids, is_prompt, strict=True)]

    @property
    def answer_texts(self) -> list[str]:
        """Each row's whole reference answer, without its end token. It is empty where there is none."""
        return [self._decoded(self._before_end(ids)) for ids in self.answers]

    def _before_end(self, ids: list[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self.end_ids, ids))

    def _decoded(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            raise ValueError(
                "There is no tokenizer to decode the rollouts with. Give the Trainer a TextDataModule, or set the "
                "module's `tokenizer` to an object with `decode(ids)`."
            )
        return self.tokenizer.decode(ids)


Reward = Callable[[Rollouts], Any]


def step_penalty(rollouts: Rollouts) -> Tensor:
    """A reward for speed: minus the forward passes per token, so -1 for one token a pass and near 0 for all at once.

    Args:
        rollouts: The rollouts to score.
    """
    return -rollouts.passes.double() / (rollouts.reveal_step >= 0).sum(1)


def checked_reward(name: str, reward: Reward, rollouts: Rollouts) -> Tensor:
    """``[n]`` in float64, on the host."""
    rows, given = len(rollouts.input_ids), _own_copy(rollouts)
    try:
        result = reward(given)
    except Exception as error:
        raise RuntimeError(f"The reward {name!r} raised {type(error).__name__} on {rows} rows: {error}") from error
    wanted = f"The reward {name!r} must return one number for each of the {rows} rollouts"
    try:
        values = torch.as_tensor(result, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{wanted}, but its {type(result).__name__} cannot be read as numbers: {error}") from None
    if values.shape != (rows,):
        raise ValueError(f"{wanted}, but gave shape {tuple(values.shape)}.")
    if not values.isfinite().all():
        row = int((~values.isfinite()).nonzero()[0])
        raise ValueError(
            f"The reward {name!r} gave {values[row]} for the completion {rollouts.completions[row]}. "
            "Return a finite number for every rollout, such as 0 for one that cannot be judged."
        )
    return values


def _own_copy(rollouts: Rollouts) -> Rollouts:
    """A reward that edits a row must edit neither the record nor the prompt's other copies."""

    def copied(values: Any) -> Any:
        return values.clone() if isinstance(values, Tensor) else [_copied(value) for value in values]

    fields = {
        name: copied(getattr(rollouts, name)) for name in ("input_ids", "attention_mask", "reveal_step", "answers")
    }
    return replace(rollouts, **fields, batch=Columns({key: copied(values) for key, values in rollouts.batch.items()}))


def _copied(value: Any) -> Any:
    """Lists and dicts at any depth. Any other object may hold what can't be copied, such as an open file."""
    if type(value) is dict:
        return {key: _copied(part) for key, part in value.items()}
    return [_copied(part) for part in value] if type(value) is list else copy.copy(value)
