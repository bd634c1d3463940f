"""Whether a chat's answers may share a row, which depends on the module that is trained."""

from lit_loss.mixins import MaskedDiffusionMixin
from lit_loss.mixins.grpo import DiffusionGRPOMixin


def needs_row_per_answer(module_class: type, block_size: int | None) -> bool:
    """Whether an answer would see what follows it in its row. Blocks of 1 are causal, and GRPO scores no answers."""
    looks_right = issubclass(module_class, MaskedDiffusionMixin) and block_size != 1
    return looks_right and not issubclass(module_class, DiffusionGRPOMixin)
