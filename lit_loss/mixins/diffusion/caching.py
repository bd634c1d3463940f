"""Deciding whether a diffusion module's key-value cache gives the logits that whole rows would."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lit_loss.functional.diffusion.noise import CLEAN_RATE
from lit_loss.mixins.diffusion.generation import Denoising
from lit_loss.mixins.diffusion.options import DiffusionOptions
from lit_loss.network.cache import CACHE_KEY, CachedRows
from lit_loss.network.inference import Prompts
from lit_loss.network.view import Network, is_ours, overrides
from lit_loss.parallel.hooks import has_users_hooks

_TRIAL_BLOCK = 2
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
    module: DiffusionOptions, inputs: Mapping[str, Any], rows: int, *, may_fuse: bool, with_planner: bool
) -> str | None:
    """Try the cache on a few tokens, in three forward passes. ``inputs`` are the call's own, for this many rows."""
    if module in _VERDICTS:
        return _VERDICTS[module]
    two_rows = {k: v[[0, -1]] if isinstance(v, Tensor) and v.shape[:1] == (rows,) else v for k, v in inputs.items()}
    try:
        is_exact = all(_is_close(module, *pair) for pair in _trial(module, two_rows, may_fuse, with_planner))
        verdict = None if is_exact else "a trial on a few tokens gave other logits with it than without"
    except Exception as error:
        return f"a trial of it raised {type(error).__name__}: {error}"
    if is_ours(module.forward):
        _VERDICTS[module] = verdict
    return verdict


def _trial(
    module: DiffusionOptions, inputs: Mapping[str, Any], may_fuse: bool, with_planner: bool
) -> list[tuple[Tensor, Tensor]]:
    """Two rows, in different blocks. The second cached pass reads only what is not in the cache."""
    mask_id, columns = module.mask_token_id, torch.arange(4 * _TRIAL_BLOCK, device="cpu").expand(2, -1)
    tokens = (columns * torch.tensor([[1], [3]], device="cpu") + 4) % min(module.vocab_size or 2, 32)
    blocks, current = columns // _TRIAL_BLOCK, torch.tensor([[3], [2]], device="cpu")
    ids = tokens.masked_fill(tokens == mask_id, int(mask_id == 0)).masked_fill(blocks >= current, mask_id)
    denoising = Denoising(
        module, Prompts(ids, None, 0, mask_id, 0, None), inputs, None, module.device, may_fuse=may_fuse
    )
    denoising.blocks, wanted = blocks, blocks == current
    rates, cached = (0.5 * wanted).clamp(min=CLEAN_RATE), CachedRows(*ids.shape)

    def outputs(cache: CachedRows | None) -> list[Tensor]:
        prediction = denoising.predict(ids, rates, wanted, cache)
        return [prediction.logits(wanted), *([prediction.planner_logits()[wanted]] if with_planner else [])]

    expected, _, found = outputs(None), outputs(cached), outputs(cached)
    return list(zip(found, expected, strict=True))


def _is_close(module: DiffusionOptions, found: Tensor, expected: Tensor) -> bool:
    device = module.device.type
    dtypes = {found.dtype, *(weight.dtype for weight in module.parameters() if weight.is_floating_point())}
    dtypes |= {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
    lowest = 1e-4 if device == "cpu" else 4e-3  # a GPU may multiply float32 with 10 bits of mantissa
    tolerance = max(lowest, *(8 * torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1))
    is_finite = expected.isfinite()  # a network may rule tokens out with -inf
    found, expected = found[is_finite].float(), expected[is_finite].float()
    return bool((found - expected).norm() <= tolerance * expected.norm())
