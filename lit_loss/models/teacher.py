"""A reward from a causal language model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_loss.data.extras import import_extra
from lit_loss.functional.cross_entropy import token_cross_entropy
from lit_loss.mixins.grpo.rewards import Rollouts
from lit_loss.network.inference import evaluating
from lit_loss.network.outputs import logits_in
from lit_loss.parallel.placement import move_to
from lit_loss.parallel.vocabulary import all_columns


class TeacherReward:
    """A reward: the mean log-probability of a row's generated tokens under a causal model with the same token ids.

    Args:
        model: A Hugging Face model's name or folder, which is loaded at first use. Or a module from ``input_ids`` to
            logits; engines shard it if it is part of your LightningModule.
        vocab_size: The teacher's columns from this one on are padding. By default its own ``vocab_size``, or none.
        end_token_id: The end-of-text id. Tokens after the first one that a row generated are not scored.
    """

    def __init__(self, model: str | nn.Module, *, vocab_size: int | None = None, end_token_id: int | None = None):
        self.model, self.vocab_size, self.end_token_id = model, vocab_size, end_token_id

    def __call__(self, rollouts: Rollouts) -> Tensor:
        if isinstance(self.model, str):
            self.model = import_extra("transformers").AutoModelForCausalLM.from_pretrained(self.model)
        teacher: Any = self.model
        ids, scored = rollouts.input_ids, rollouts.reveal_step >= 0
        vocab_size = self.vocab_size or getattr(getattr(teacher, "config", teacher), "vocab_size", None)
        # It runs even on no rows or on bad ones, since the other ranks may gather its weights.
        seen = (ids if len(ids) else ids.new_zeros(1, 1)).clamp(0, None if vocab_size is None else vocab_size - 1)
        move_to(teacher, rollouts.device)
        with evaluating(teacher):
            output = teacher(seen.to(rollouts.device))  # padding follows the tokens, so no mask is needed
        logits = all_columns(logits_in(output))
        vocab_size = vocab_size or logits.shape[-1]

        if scored[:, 0].any():
            raise ValueError("The teacher cannot score a row's first token. Start each prompt with a start token.")
        if (ids >= vocab_size).any():
            raise ValueError(
                f"The teacher has {vocab_size} ids, but a row holds {ids.max()}. Use one tokenizer for both."
            )
        if self.end_token_id is not None:
            scored = scored & (F.pad(scored & (ids == self.end_token_id), (1, 0))[:, :-1].cumsum(1) == 0)
        totals = torch.zeros(len(ids), dtype=torch.float64, device=logits.device if not logits.is_mps else "cpu")
        for row, chosen in enumerate(scored):  # one at a time, since the float32 copy of the logits is large
            places, targets = (part.to(logits.device) for part in (chosen.nonzero()[:, 0] - 1, ids[row, chosen]))
            totals[row] = token_cross_entropy(logits[row, places], targets, vocab_size=vocab_size)[1].sum()
        return -totals.cpu() / scored.sum(1)
