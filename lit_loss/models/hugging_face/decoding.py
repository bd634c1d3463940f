"""Generating with a Hugging Face model: its key-value cache, and the tokens on which it stops."""

import inspect
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lit_loss.data.extras import import_extra
from lit_loss.data.text_format import TextFormat
from lit_loss.models.hugging_face.source import Source
from lit_loss.network.inference import evaluating
from lit_loss.network.view import overrides
from lit_loss.parallel.hooks import has_users_hooks

# Today's name, and those that attention, Mamba and RWKV had in earlier versions of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_HAS_EXACT_CACHE: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class CachedLogits:
    """Gives the ``[rows, columns]`` logits after unpadded rows of ids. Each call must extend the last one's rows."""

    def __init__(self, net: Any) -> None:
        model = net.get_base_model() if hasattr(net, "get_base_model") else net
        can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._run = partial(net, use_cache=True, **({"logits_to_keep": 1} if can_skip_logits else {}))
        self._cache: dict[str, Any] = {}
        self._length = 0  # of the rows in the cache

    def __call__(self, ids: Tensor) -> Tensor:
        # With a cache each compiled layer needs a graph of its own, which would use up torch's limit on recompiling.
        with torch.compiler.set_stance("force_eager"):
            output = self._run(input_ids=ids[:, self._length :], **self._cache)
        self._cache = {name: value for name, value in output.items() if name in _CACHE_NAMES and value is not None}
        self._length = ids.shape[1] if self._cache else 0
        return output.logits[:, -1]


def cached_logits(module: LightningModule, net: Any, length: int) -> CachedLogits | None:
    """For rows of up to ``length`` tokens, if the module's logits are those that ``net`` gives with its cache."""
    is_changed = overrides(module, "forward", "token_logits") or "forward" in vars(module)
    if is_changed or has_users_hooks(module) or has_users_hooks(net):
        return None
    if net not in _HAS_EXACT_CACHE:  # before the length is looked at, which may differ between the ranks
        _HAS_EXACT_CACHE[net] = _has_exact_cache(net, module.device)
    return CachedLogits(net) if _HAS_EXACT_CACHE[net] and length <= longest_cached_row(net) else None


def _has_exact_cache(net: Any, device: torch.device) -> bool:
    """Whether the model gives the same logits with its cache as without. That is tried rather than looked up."""
    if getattr(getattr(net, "active_peft_config", None), "alora_invocation_tokens", None):
        return False  # these adapters look for their tokens in the whole row
    ids, cached = torch.arange(4, 16, device=device).view(2, 6), CachedLogits(net)
    try:
        with evaluating(net):
            expected = CachedLogits(net)(ids)
            *_, found = (cached(ids[:, :length]) for length in (4, 5, 6))
    except Exception:  # such as a model with its own code, written for the caches of older versions
        return False
    tolerance = max(8 * torch.finfo(found.dtype).eps, 8 * torch.finfo(net.dtype).eps, 1e-3)
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def longest_cached_row(net: Any) -> float:
    """Beyond this many tokens, some rotary embeddings change for the whole row, which the cached keys would miss."""
    config = net.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(of_layers for of_layers in rope.values() if isinstance(of_layers, dict))]
    changing = [kind for kind in kinds if kind.get("rope_type") in ("longrope", "dynamic")]
    limits = [kind.get("original_max_position_embeddings") or config.max_position_embeddings for kind in changing]
    return min(limits, default=torch.inf)


def end_ids_of(net: Any, text: TextFormat | None) -> list[int]:
    """Those that the training data ended in, and then the others of the model's generation config."""
    own = getattr(getattr(net, "generation_config", None), "eos_token_id", None)
    own = [] if own is None else [own] if isinstance(own, int) else own
    return list(dict.fromkeys([*(text.end_ids if text else ()), *own]))


def take_generation_config(net: Any, adapter: Source) -> None:
    """That of an exported adapter, which may end its answers in other tokens than its base."""
    with suppress(OSError):  # PEFT itself writes none
        load = import_extra("transformers").GenerationConfig.from_pretrained
        net.generation_config = load(adapter.name, **adapter.file_options)
