"""The documents of a padded or packed row."""

import torch
import torch.nn.functional as F
from torch import Tensor


def number_documents(positions: Tensor, kept: Tensor | None) -> Tensor:
    """``[rows, length]``: each position's document in its row. A new one starts wherever the position fails to rise."""
    if kept is None:
        starts = positions[:, 1:] <= positions[:, :-1]
    else:
        # Padding holds arbitrary positions, so each token is compared with the last kept one.
        columns = torch.arange(positions.shape[1], device=positions.device)
        last_kept = torch.where(kept, columns, -1).cummax(1).values[:, :-1]
        restarts = positions[:, 1:] <= positions.gather(1, last_kept.clamp(min=0))
        starts = restarts & kept[:, 1:] & (last_kept >= 0)
    return F.pad(starts.cumsum(1), (1, 0))[:, : positions.shape[1]]


def document_offsets(kept: Tensor, documents: Tensor | None) -> Tensor:
    """``[rows, length]``: each token's place among its document's kept tokens. Padding repeats the place before it."""
    so_far = kept.cumsum(1)
    if documents is not None:
        starts = documents != F.pad(documents, (1, 0))[:, :-1]
        so_far = so_far - torch.where(starts, so_far - kept.long(), 0).cummax(1).values
    return (so_far - 1).clamp(min=0)


def padding_last(attention_mask: Tensor) -> Tensor:
    """``[rows, length]``: each row's columns, with the kept ones first and in their order."""
    return (attention_mask == 0).int().argsort(dim=1, stable=True)


def moved_back(values: Tensor, order: Tensor) -> Tensor:
    """``[rows, length, width]`` values of tokens that were taken in this order, in the columns that they came from."""
    return values.take_along_dim(order.argsort(dim=1)[..., None], dim=1)


def visible_tokens(kept: Tensor, documents: Tensor | None, allowed: Tensor | None = None) -> Tensor:
    """``[rows, 1, length, length]``: True where a query may attend to a key, which is a kept token of its document.

    ``allowed``, ``[..., length, length]``, narrows that. Padding sees itself, or its softmax would be NaN.
    """
    visible = kept[:, None, :] if allowed is None else kept[:, None, :] & allowed
    if documents is not None:
        visible = visible & (documents[:, :, None] == documents[:, None, :])
    return (visible | torch.eye(kept.shape[1], dtype=torch.bool, device=kept.device)).unsqueeze(1)


def attention_mask_of(
    input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, *, is_causal: bool
) -> Tensor | None:
    """``[rows, 1, length, length]``: the kept tokens of each token's document. None if there is nothing to hide."""
    if attention_mask is not None and attention_mask.ndim == 4:
        return attention_mask
    if attention_mask is None and position_ids is None:
        return None
    kept = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask != 0
    documents = None if position_ids is None else number_documents(position_ids.expand_as(input_ids), kept)
    columns = torch.arange(input_ids.shape[1], device=input_ids.device)
    return visible_tokens(kept, documents, columns < columns[:, None] if is_causal else None)
