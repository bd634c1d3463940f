"""Which tokens of a row see which, in memory that is linear in the row's length."""

import torch
from torch import Tensor

from lit_loss.functional.documents import number_documents

PADDING = -1
# Up to this length, one call with a mask over the whole row costs less than taking the row apart.
LONGEST_MASKED_ROW = 256


class Visibility:
    """A token sees only tokens of its own document. Padding sees nothing, and nothing sees it.

    It is no dataclass, since engines rebuild those when they find them among a layer's arguments.

    Attributes:
        documents: ``[rows, length]``, each token's document within its row, or ``PADDING``.
        is_causal: Whether a token sees no later column.
        blocks: For block diffusion, ``[rows, length]``: see :func:`sees_block`.
    """

    def __init__(self, documents: Tensor, *, is_causal: bool = False, blocks: Tensor | None = None) -> None:
        self.documents, self.is_causal, self.blocks = documents, is_causal, blocks

    @classmethod
    def of(
        cls, input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, *, is_causal: bool
    ) -> "Visibility":
        """That of padded or packed rows."""
        kept = None if attention_mask is None else attention_mask.expand_as(input_ids) != 0
        if position_ids is None:
            documents = torch.zeros_like(input_ids, dtype=torch.long)
        else:
            documents = number_documents(position_ids.expand_as(input_ids), kept)
        return cls(documents if kept is None else documents.masked_fill(~kept, PADDING), is_causal=is_causal)


def sees_block(of_query: Tensor, of_key: Tensor) -> Tensor:
    """A token sees its own block and the clean blocks before it. Block n is numbered 2n if noised, 2n + 1 if clean."""
    return (of_key == of_query) | ((of_key < of_query) & (of_key % 2 == 1))


def is_worth_taking_apart(input_ids: Tensor) -> bool:
    """Whether the rows are long, and the code may depend on their values, which an export or ``vmap`` forbids."""
    if _is_exporting() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return input_ids.shape[1] > LONGEST_MASKED_ROW


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Called rather than traced, since torch 2.11's compiler takes the answer to be always True."""
    return torch.compiler.is_exporting()
