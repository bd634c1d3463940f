"""PyTorch's flexible attention, told which tiles to skip by a table that is made without reading the device."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from lit_loss.functional.attention.trial import Attention, TriedKernel
from lit_loss.functional.attention.visibility import PADDING, Visibility, sees_block

TILE = 128
_MOST_KERNELS = 64
_NARROWEST_HEAD, _WIDEST_HEAD = 16, 256


def tile_mask(visibility: Visibility) -> BlockMask:
    """``create_block_mask`` would evaluate every pair of tokens. This looks only at each tile's extreme values."""
    length = visibility.documents.shape[1]
    documents = F.pad(visibility.documents, (0, -length % TILE), value=PADDING)
    # One rule serves all kinds, so that one kernel is compiled. Causal attention has clean blocks of one token.
    if visibility.blocks is not None:
        blocks = F.pad(visibility.blocks, (0, -length % TILE))
    elif visibility.is_causal:
        blocks = torch.ones_like(documents).cumsum(1) * 2 + 1
    else:
        blocks = torch.zeros_like(documents)

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_document = (documents[row, query] == documents[row, key]) & (documents[row, key] != PADDING)
        return in_document & sees_block(blocks[row, query], blocks[row, key])

    kept, is_clean = documents != PADDING, blocks % 2 == 1
    # Each of these is [rows, tiles, 1] for the queries, and is transposed for the keys.
    first_document, last_document = _range_in_tiles(documents, kept)
    first_block, last_block = _range_in_tiles(blocks, kept)
    first_clean_block = _range_in_tiles(blocks, kept & is_clean)[0]
    share_document = (first_document <= last_document.mT) & (first_document.mT <= last_document)
    share_block = (first_block <= last_block.mT) & (first_block.mT <= last_block)
    sees_some = share_document & (share_block | (first_clean_block.mT < last_block))

    is_one_document = _tiles(kept).all(2, keepdim=True) & (first_document == last_document)
    are_one_block = (first_block == last_block.mT) & (first_block.mT == last_block)
    are_earlier = _tiles(is_clean).all(2, keepdim=True).mT & (last_block.mT <= first_block)
    sees_all = sees_some & is_one_document & is_one_document.mT & (are_one_block | are_earlier)
    partly, wholly = _listed(sees_some & ~sees_all), _listed(sees_all)
    return BlockMask.from_kv_blocks(*partly, *wholly, TILE, is_visible, seq_lengths=(length, length))


def flexible_attention(visibility: Visibility) -> Attention:
    return partial(_run, block_mask=tile_mask(visibility))


def can_use_flex(query: Tensor) -> bool:
    width = query.shape[3]
    if not query.is_cuda or query.dtype == torch.float64 or not _NARROWEST_HEAD <= width <= _WIDEST_HEAD:
        return False
    if torch.compiler.is_compiling():  # the kernel joins the caller's graph, where no trial can run
        return not KERNEL.has_failed
    return KERNEL.works_on(query, query, is_causal=True)


def _run(query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask) -> Tensor:
    """Decided for each call, since some layers of a pass may be compiled and others not."""
    return (_attention if torch.compiler.is_compiling() else _run_compiled)(query, key, value, block_mask)


@torch.compiler.disable
def _run_compiled(query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask) -> Tensor:
    """Also where the caller has switched compiling off for the model's layers, as the pass of a reference does."""
    # Training and evaluation, one row and several, and each model's heads need a kernel each. torch allows only 8.
    with torch._dynamo.config.patch(recompile_limit=_MOST_KERNELS), torch.compiler.set_stance("default"):
        return _compiled()(query, key, value, block_mask)


@cache
def _compiled() -> Callable[..., Tensor]:
    """Uncompiled, it makes all the scores. With ``fullgraph``, torch raises rather than fall back to that."""
    return torch.compile(_attention, fullgraph=True)


def _attention(query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask) -> Tensor:
    """A function of our own, since torch counts recompilations by function and others compile its one too."""
    if not torch.compiler.is_compiling():
        raise torch._dynamo.exc.TorchDynamoException("torch.compile is switched off")
    return flex_attention(query, key, value, block_mask=block_mask)


def _tiles(values: Tensor) -> Tensor:
    return values.unflatten(1, (-1, TILE))


def _range_in_tiles(values: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and the highest counted value. Where none is counted, the range is empty."""
    lowest = _tiles(values.masked_fill(~counted, torch.iinfo(torch.int32).max)).amin(2, keepdim=True)
    return lowest, _tiles(values.masked_fill(~counted, -1)).amax(2, keepdim=True)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each tile of queries: how many tiles of keys are chosen, and all tiles with the chosen ones first."""
    chosen = chosen[:, None].int()
    return chosen.sum(3).int(), chosen.argsort(dim=3, descending=True, stable=True).int().contiguous()


KERNEL = TriedKernel("flexible attention", flexible_attention)
