"""Denoisers that come with their own code, as LLaDA and Dream do: telling them apart, and what their files omit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn

from lit_loss.data.extras import import_extra

# Whether each predicts a token one position earlier. Only their authors' sampling code says so.
_SHIFTS_LOGITS = {"llada": False, "lladamoe": False, "Dream": True}
_AUTO_CLASSES = ("AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel")
_OF_DECODERS = {"AutoModelForCausalLM", "AutoModelForImageTextToText"}

OWN_MODULE = "Give it a LightningModule of your own, with MaskedDiffusionMixin."
_AS_BUILT_IN = (
    'Its weights are those of a built-in type. In a copy of its config.json, set "model_type": "{}" and remove '
    "auto_map. Then give that folder to PretrainedDiffusionLM under transformers 5, with {}."
)
_TAKES_NO_LAYOUT = f"takes a time and no positions, so padded or packed rows can't be exact. {OWN_MODULE}"
# Why the code of each can't be used. Otherwise it would be taken for a decoder's, or fail without naming the cause.
_UNFIT = {
    "mdlm": _TAKES_NO_LAYOUT,
    "bd3lm": _TAKES_NO_LAYOUT,
    "llada2_moe": f"makes its own attention mask, and leaves its experts without gradients in evaluation. {OWN_MODULE}",
    "sdar": "needs the kernels of flash-attn. "
    + _AS_BUILT_IN.format("qwen3", "the block_size that it was trained with"),
    "Fast_dLLM_Qwen": "draws its own noise and makes its own attention mask. "
    + _AS_BUILT_IN.format("qwen2", "block_size=32, shift_logits=True and mask_token_id=151665"),
}


def is_own_denoiser(published: Mapping[str, Any]) -> bool:
    """By its ``config.json``: LLaDA, Dream, or any model whose code transformers lacks and that is no decoder."""
    kind, classes = published.get("model_type"), set(published.get("auto_map") or ())
    if not classes.intersection(_AUTO_CLASSES):
        return False
    is_built_in = kind in import_extra("transformers.models.auto.configuration_auto").CONFIG_MAPPING_NAMES
    return kind in _SHIFTS_LOGITS or not (is_built_in or classes & _OF_DECODERS)


def check_is_fit(name: str, published: Mapping[str, Any]) -> None:
    """Refuse a known denoiser that no version of transformers would help with, before any advice to change that."""
    if published.get("auto_map") and (cause := _UNFIT.get(published.get("model_type", ""))):
        raise ValueError(f"{name} is a diffusion model whose own code {cause}")


def own_auto_class(config: Any) -> str:
    return next(name for name in _AUTO_CLASSES if name in config.auto_map)


def own_options(name: str, config: Any, tokenizer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The ``mask_token_id`` and ``shift_logits`` that the model was trained with. Others would be silently wrong."""
    if given.get("compile"):
        raise ValueError(
            f"lit_loss replaces the attention of {name} in each call, which can't be compiled. Leave compile out."
        )
    if given.get("attn_implementation") not in (None, "sdpa"):
        raise ValueError(f"lit_loss runs the attention of {name} itself. Leave attn_implementation out.")
    return {
        "mask_token_id": _mask_id(name, config, tokenizer, given.get("mask_token_id")),
        "shift_logits": _shifts_logits(name, config, bool(given.get("shift_logits"))),
    }


def _mask_id(name: str, config: Any, tokenizer: Any, given: int | None) -> int:
    ids = [i for i in (getattr(config, "mask_token_id", None), tokenizer.mask_token_id, given) if i is not None]
    if not ids:
        raise ValueError(f"{name} has its own code, and its files don't say which id hides a token. Set mask_token_id.")
    if given not in (None, ids[0]):
        raise ValueError(f"{name} was trained with mask_token_id={ids[0]}, but is given {given}. Leave it out.")
    return ids[0]


def _shifts_logits(name: str, config: Any, is_asked_for: bool) -> bool:
    """False is no choice: it is the default, which the command passes whether or not the user wrote it."""
    own = _SHIFTS_LOGITS.get(config.model_type, getattr(config, "shift_logits", None))
    if own is None and not is_asked_for:
        rank_zero_warn(
            f"{name} has its own code, and its files don't say whether it predicts each token one position earlier, as "
            "Dream does. It is taken not to. If it does, every result is wrong until you set shift_logits=True. If it "
            'does not, "shift_logits": false in its config.json ends this warning.'
        )
    if own and not is_asked_for:
        rank_zero_info(f"{name} predicts each token one position earlier, so shift_logits is set to True.")
    if own is False and is_asked_for:
        raise ValueError(f"{name} was trained with shift_logits=False, but is given True. Leave it out.")
    return bool(own) or is_asked_for


@contextmanager
def keeping_attention_kernels() -> Iterator[None]:
    """Building LLaDA switches off the memory-efficient kernel for the whole process, and masks need that."""
    is_enabled = torch.backends.cuda.mem_efficient_sdp_enabled()
    try:
        yield
    finally:
        torch.backends.cuda.enable_mem_efficient_sdp(is_enabled)
