"""Deciding whether a diffusion module's key-value cache gives the logits that whole rows would."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lit_loss.functional.diffusion.noise import CLEAN_RATE
from lit_loss.functional.floats import at_least_float32
from lit_loss.mixins.diffusion.generation import Denoising
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.network.cache import CACHE_KEY, CachedRows
from lit_loss.network.inference import Prompts
from lit_loss.network.view import Network, is_ours, overrides
from lit_loss.parallel.hooks import has_users_hooks

_TRIAL_BLOCK, _FEWEST_BLOCKS = 2, 4
_RULED_OUT = 100  # nats below the likeliest token. Networks rule one out with -inf, but also with -1e4 or -1e6.
# The verdicts on shipped modules. A user's network is tried in each call: while its gates are 0, any cache fits it.
_VERDICTS: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()


def why_not_offered(module: DiffusionOptions, *, with_planner: bool) -> str | None:
    """Why the module has no cache to offer, or None if it has one."""
    if module.block_size is None:
        return "it was not trained in blocks, so every token's keys change with each token that is revealed"
    if CACHE_KEY not in Network(module).forward_call.names:
        return f"its `forward` takes no `{CACHE_KEY}`"
    if not is_ours(module.forward):
        return None
    net = module.get_submodule("net")
    methods = ["hidden_states", "token_logits", "denoise"] + ["planner_logits"] * with_planner
    if overrides(module, *methods) or has_users_hooks(module) or has_users_hooks(net):
        return "a hook or a method of yours may expect whole rows. To offer one, name `key_value_cache` in a `forward`"
    return getattr(module, "_why_net_has_no_cache", lambda: None)()


def why_inexact(
    module: DiffusionOptions, inputs: Mapping[str, Any], shape: torch.Size, *, may_fuse: bool, with_planner: bool
) -> str | None:
    """Try the cache in three forward passes. ``inputs`` are the call's own, for rows of this shape.

    A user's network gets rows as long as the call's, since a fault in a sliding window shows only beyond its width.
    """
    if module in _VERDICTS:
        return _VERDICTS[module]
    rows, length = shape
    blocks = max(_FEWEST_BLOCKS, 0 if is_ours(module.forward) else length // _TRIAL_BLOCK)
    two_rows = {k: v[[0, -1]] if isinstance(v, Tensor) and v.shape[:1] == (rows,) else v for k, v in inputs.items()}
    try:
        is_exact = all(_is_close(module, *pair) for pair in _trial(module, two_rows, blocks, may_fuse, with_planner))
        verdict = None if is_exact else "a trial gave other logits with it than without"
    except Exception as error:
        return f"a trial of it raised {type(error).__name__}: {error}"
    if is_ours(module.forward):
        _VERDICTS[module] = verdict
    return verdict


def _trial(
    module: DiffusionOptions, inputs: Mapping[str, Any], count: int, may_fuse: bool, with_planner: bool
) -> list[tuple[Tensor, Tensor]]:
    """Two rows, in the last two of ``count`` blocks. The second cached pass reads only what is not in the cache."""
    mask_id, columns = module.mask_token_id, torch.arange(count * _TRIAL_BLOCK, device="cpu").expand(2, -1)
    tokens = (columns * torch.tensor([[1], [3]], device="cpu") + 4) % min(module.vocab_size or 2, 32)
    blocks, current = columns // _TRIAL_BLOCK, torch.tensor([[count - 1], [count - 2]], device="cpu")
    ids = tokens.masked_fill(tokens == mask_id, int(mask_id == 0)).masked_fill(blocks >= current, mask_id)
    denoising = Denoising(
        module, Prompts(ids, None, 0, mask_id, 0, None), inputs, None, module.device, may_fuse=may_fuse
    )
    denoising.blocks, wanted = blocks, blocks == current
    rates, cached = (0.5 * wanted).clamp(min=CLEAN_RATE), CachedRows(*ids.shape)

    def outputs(cache: CachedRows | None) -> list[Tensor]:
        prediction = denoising.predict(ids, rates, wanted, cache)
        return [prediction.logits(wanted), *([prediction.planner_logits()[wanted][None]] if with_planner else [])]

    expected, _, found = outputs(None), outputs(cached), outputs(cached)
    return list(zip(found, expected, strict=True))


def _is_close(module: DiffusionOptions, found: Tensor, expected: Tensor) -> bool:
    device = module.device.type
    dtypes = {found.dtype, *(weight.dtype for weight in module.parameters() if weight.is_floating_point())}
    dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
    lowest = 1e-4 if device == "cpu" else 4e-3  # a GPU may multiply float32 with 10 bits of mantissa
    eps = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1)
    found, expected = at_least_float32(found), at_least_float32(expected)
    counts = expected > expected.amax(-1, keepdim=True) - _RULED_OUT
    # An offset that all of a position's logits share, such as GPT-2's of about -100, would hide any difference.
    offsets = expected.where(counts, torch.nan).nanmean(-1, keepdim=True)
    rounding = eps / 2 * expected[counts].norm()
    allowed = max(lowest, 8 * eps) * (expected - offsets)[counts].norm() + rounding
    differences = (found - expected).where(counts, 0)
    differences = differences - differences.sum(-1, keepdim=True) / counts.sum(-1, keepdim=True)
    return bool(differences[counts].norm() <= allowed)
