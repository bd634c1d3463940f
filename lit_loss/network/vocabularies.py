"""Whether two models number their tokens alike, as far as can be told without running them."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lit_loss.functional.divergence import check_same_size
from lit_loss.loops.attach import trainer_of
from lit_loss.network.view import Network


def check_same_vocabulary(teacher: nn.Module, student: Any) -> None:
    """The sizes are checked again with the logits. But by then an id that a model lacks has aborted a CUDA kernel."""
    data = getattr(trainer_of(student), "datamodule", None)
    taught, own = _tokens_of(teacher), _tokens_of(data) or _tokens_of(student)
    if taught and own and taught != own:
        token = min(dict(taught.items() ^ own.items()))
        raise ValueError(
            f"The teacher's tokenizer has other tokens than the student's: {token!r} has the id {taught.get(token)} "
            f"there and {own.get(token)} here. Distillation needs one vocabulary, so choose a teacher that shares it."
        )
    if (columns := _columns_of(student)) and (teacher_columns := _columns_of(teacher)):
        size, teacher_size = (getattr(model, "vocab_size", None) for model in (student, teacher))
        check_same_size(size or columns, columns, teacher_size, teacher_columns)


def _tokens_of(owner: Any) -> Mapping[str, int] | None:
    """The ids of a shipped module's tokenizer, or of one of ours or Hugging Face's in the attribute ``tokenizer``."""
    tokenizer = getattr(owner, "tokenizer", None)
    if tokenizer is None and isinstance(owner, nn.Module):
        tokenizer = Network(owner).options._known_tokenizer()
    read = getattr(tokenizer, "get_vocab", None) or getattr(tokenizer, "vocabulary", None)
    return read() if callable(read) else None


def _columns_of(model: Any) -> int | None:
    find_head = getattr(model, "output_head", None) or getattr(model, "get_output_embeddings", None)
    return getattr(find_head(), "out_features", None) if callable(find_head) else None
