"""The contrastive loss (InfoNCE), a chunk of rows at a time, so that the similarities never exist whole."""

from contextlib import nullcontext

import torch
from torch import Tensor

from lit_loss.functional.chunks import chunked_cross_entropy
from lit_loss.functional.softmax import Softmax


def contrastive_loss(
    queries: Tensor,
    keys: Tensor,
    *,
    scale: float | Tensor = 1.0,
    symmetric: bool = False,
    chunk_size: int | None = None,
) -> Tensor:
    """The mean over the queries of the cross-entropy of ``softmax_j(scale · queries[i] · keys[j])`` against key i.

    It is computed in float32 or wider, also under autocast. Its memory is linear in the rows, in the backward pass too.
    It does not normalize: for cosine similarities, pass unit vectors. There are no second derivatives, and
    ``torch.compile`` breaks its graph here.

    Args:
        queries: ``[n, width]``. With no queries, the loss is 0.
        keys: ``[m, width]``, with m ≥ n. Key i belongs to query i, and is a negative for every other query. Keys after
            the first n are hard negatives for all queries.
        scale: The inverse of the temperature, as a number or as a tensor of one element, which may be learnt.
        symmetric: Take the mean of both directions, as CLIP does. In the second, each of the first n keys picks its
            query.
        chunk_size: The most rows whose similarities exist at once. By default it is chosen so that they take at most
            128 MB in float32 on a CPU, and 512 MB elsewhere.

    >>> contrastive_loss(torch.ones(3, 8), torch.ones(5, 8)).exp().round().item()
    5.0
    """
    _check(queries, keys, scale)
    dtype = torch.promote_types(torch.promote_types(queries.dtype, keys.dtype), torch.float32)
    if isinstance(scale, Tensor):
        scale = scale.reshape(()).to(dtype)
    queries, keys = queries.to(dtype) * scale, keys.to(dtype)
    if not len(queries):
        return queries.sum() + keys[:0].sum()  # with a graph, so that the gradients are zeros
    loss = _picking_loss(queries, keys, chunk_size)
    return (loss + _picking_loss(keys[: len(queries)], queries, chunk_size)) / 2 if symmetric else loss


@torch.compiler.disable  # tracing would unroll the chunks, and compile again for each number of them
def _picking_loss(rows: Tensor, candidates: Tensor, chunk_size: int | None) -> Tensor:
    """The candidates act as an output layer whose vocabulary they are, and row i has the target i."""
    targets, weights = torch.arange(len(rows), device=rows.device), rows.new_full((len(rows),), 1 / len(rows))
    products = [(rows, candidates)]
    # At CLIP's scale of 100, bfloat16 would round a similarity by up to 0.25.
    with nullcontext() if rows.is_meta else torch.autocast(rows.device.type, enabled=False):
        return chunked_cross_entropy(products, targets, Softmax(), weights=weights, chunk_size=chunk_size)[0]


def _check(queries: Tensor, keys: Tensor, scale: float | Tensor) -> None:
    if queries.ndim != 2 or keys.ndim != 2 or queries.shape[1] != keys.shape[1]:
        raise ValueError(
            f"queries and keys must have shapes [n, width] and [m, width], but have {tuple(queries.shape)} and "
            f"{tuple(keys.shape)}. Hard negatives are further rows: torch.cat([keys, negatives.flatten(0, -2)])."
        )
    if len(keys) < len(queries):
        raise ValueError(f"Each query needs its own key, but there are {len(queries)} queries and {len(keys)} keys.")
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise ValueError(
            f"scale must be one number, but has shape {tuple(scale.shape)}. For a scale for each query, multiply the "
            "queries by it. Under ZeRO-3, a parameter is empty until it is gathered."
        )
