"""Sampling with a function of the user's, which may also mask a revealed token again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from lit_loss.functional.diffusion.progress import Frontier, Pass, Progress, Proposal, Propose
from lit_loss.functional.diffusion.schedules import Schedule, rate_grid
from lit_loss.functional.floats import at_least_float32
from lit_loss.functional.keys import key_of, uniform

_TOKEN, _USERS = 3, 4  # apart from the keys of the named samplers


@dataclass(frozen=True, eq=False)
class SamplingStep:
    """What a sampler of your own gets after each forward pass. It returns the next ``ids``.

    Tensors are ``[rows, length]`` on the host, with each row's padding on the right, unless their entry says otherwise.

    Attributes:
        ids: The rows as the network saw them.
        editable: True at the positions to fill in each row's current block, whether they are masked or revealed by now.
            What the sampler returns elsewhere is ignored.
        tokens: A token drawn at each editable position, with the call's ``temperature``, ``top_k`` and ``top_p``.
        confidence: The probability of each drawn token at temperature 1, and 0 where none was drawn.
        index: ``[rows, 1]``: the number of earlier passes on the row's current block.
        mask_token_id: The id that hides a token. Return it at a revealed position to mask that again.
    """

    ids: Tensor
    editable: Tensor
    tokens: Tensor
    confidence: Tensor
    index: Tensor
    mask_token_id: int
    _logits: Tensor = field(repr=False)
    _keys: Tensor = field(repr=False)
    _rates: Tensor | None = field(repr=False)  # [steps + 1], falling from 1 to 0

    @property
    def masked(self) -> Tensor:
        """True at the editable positions that are masked now."""
        return self.editable & (self.ids == self.mask_token_id)

    @property
    def rate(self) -> Tensor:
        """``[rows, 1]``: the schedule's masking rate before this step. It needs ``steps``, and is 1 at the first."""
        return self._rate_after(self.index)

    @property
    def next_rate(self) -> Tensor:
        """``[rows, 1]``: the schedule's masking rate after this step. It needs ``steps``, and is 0 at the last."""
        return self._rate_after(self.index + 1)

    @cached_property
    def logits(self) -> Tensor:
        """``[n, vocabulary]`` on the model's device, in the order of ``ids[editable]``. The mask's column is -inf."""
        logits, mask = at_least_float32(self._logits), self.mask_token_id
        if mask >= logits.shape[1]:
            return logits
        return torch.cat([logits[:, :mask], torch.full_like(logits[:, :1], -torch.inf), logits[:, mask:]], 1)

    def uniform(self, stream: int = 0) -> Tensor:
        """Uniform numbers in float64 that depend only on the seed, the ``sample_id``, the position and the step.

        Args:
            stream: Each integer gives other, independent numbers.
        """
        return uniform(key_of(self._keys, _USERS, self.index, stream))

    def _rate_after(self, steps: Tensor) -> Tensor:
        if self._rates is None:
            raise ValueError("The sampler reads the schedule's rate, which needs a number of `steps`. Give one.")
        return self._rates[steps]


Sampler = Callable[[SamplingStep], Tensor]


class OwnSampler:
    """Each block takes exactly ``steps`` passes or, without that, as many as it takes to reveal all its tokens."""

    def __init__(self, sampler: Sampler, schedule: Schedule, steps: int | None, mask_token_id: int) -> None:
        self._sampler, self._steps, self._mask_id = sampler, steps, mask_token_id
        self._rates = None
        if steps is not None:  # a schedule may miss its ends by a rounding error, which would leave masks
            inner = rate_grid(schedule, steps).flip(0)[1:-1]
            self._rates = torch.cat([inner.new_ones(1), inner, inner.new_zeros(1)])
        self._index = torch.zeros(1, 1, dtype=torch.long, device="cpu")

    def advance(self, progress: Progress, propose: Propose) -> Pass:
        """Make one pass. A block's positions stay pending until it is finished, since any may be masked again."""
        ids, index = progress.ids, self._index.expand(len(progress.ids), 1)
        frontier = Frontier(progress.pending, progress.at_first, progress.blocks)
        editable = frontier.eligible
        masked = editable & (ids == self._mask_id)
        share = masked.sum(1, keepdim=True).double() / frontier.size.clamp(min=1)
        rates = frontier.rates(progress.is_block_causal, share if self._rates is None else self._rates[index])
        uniforms = uniform(key_of(progress.keys[editable], _TOKEN, index.expand_as(ids)[editable]))
        proposal = propose(ids, rates, editable, uniforms)

        step = self._step(progress, editable, index, proposal)
        progress.ids = torch.where(editable, self._checked(self._sampler(step), step), ids)
        left = editable & (progress.ids == self._mask_id)
        is_finished = self._finished(masked, left, index) | ~editable.any(1, keepdim=True)
        progress.pending = progress.pending & ~(editable & is_finished)
        self._index = (index + 1) * ~is_finished
        return Pass(progress.ids, editable, (progress.ids != ids) & ~left, proposal)

    def _step(self, progress: Progress, editable: Tensor, index: Tensor, proposal: Proposal) -> SamplingStep:
        """With copies, which the sampler may change in place."""
        ids = progress.ids
        confidence = torch.zeros_like(ids).double().masked_scatter(editable, proposal.probabilities.double())
        public = ids.clone(), editable.clone(), ids.masked_scatter(editable, proposal.tokens), confidence, index.clone()
        return SamplingStep(*public, self._mask_id, proposal.logits, progress.keys, self._rates)

    def _checked(self, ids: object, step: SamplingStep) -> Tensor:
        if not isinstance(ids, Tensor) or ids.shape != step.ids.shape or ids.dtype not in (torch.int64, torch.int32):
            got = f"{ids.dtype} of shape {tuple(ids.shape)}" if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
            raise ValueError(f"A sampler must return the next ids, of shape {tuple(step.ids.shape)}, but gave {got}.")
        ids, columns = ids.cpu().long(), step._logits.shape[1]
        vocab_size = columns + (self._mask_id < columns)
        is_outside = step.editable & (ids != self._mask_id) & ((ids < 0) | (ids >= vocab_size))
        if is_outside.any():
            raise ValueError(f"The sampler returned the id {ids[is_outside][0]}, which is outside the vocabulary.")
        return ids

    def _finished(self, masked: Tensor, left: Tensor, index: Tensor) -> Tensor:
        before, after = masked.sum(1, keepdim=True), left.sum(1, keepdim=True)
        if self._steps is None:
            if ((after >= before) & (after > 0)).any():
                raise ValueError(
                    "The sampler left a block with as many masks as before, so it might never finish. Reveal at least "
                    "one position of each row in each pass, or give a number of `steps`."
                )
            return after == 0
        is_last = index + 1 == self._steps
        if (is_last & (after > 0)).any():
            raise ValueError(
                f"The sampler left masks after the last of {self._steps} steps. Reveal them where `next_rate` is 0."
            )
        return is_last
