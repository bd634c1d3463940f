"""Denoisers that come with their own code, as LLaDA and Dream do: telling them apart, and what their files omit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from lit_loss.data.extras import import_extra

# Whether each predicts a token one position earlier. Only their authors' sampling code says so.
_SHIFTS_LOGITS = {"llada": False, "Dream": True}
_AUTO_CLASSES = ("AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModel")
_OF_DECODERS = {"AutoModelForCausalLM", "AutoModelForImageTextToText"}


def is_own_denoiser(published: Mapping[str, Any]) -> bool:
    """By its ``config.json``: LLaDA, Dream, or any model whose code transformers lacks and that is no decoder."""
    kind, classes = published.get("model_type"), set(published.get("auto_map") or ())
    if not classes.intersection(_AUTO_CLASSES):
        return False
    is_built_in = kind in import_extra("transformers.models.auto.configuration_auto").CONFIG_MAPPING_NAMES
    return kind in _SHIFTS_LOGITS or not (is_built_in or classes & _OF_DECODERS)


def own_auto_class(config: Any) -> str:
    return next(name for name in _AUTO_CLASSES if name in config.auto_map)


def own_options(name: str, config: Any, tokenizer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The ``mask_token_id`` and ``shift_logits`` that the model was trained with. Others would be silently wrong."""
    mask_ids = (getattr(config, "mask_token_id", None), tokenizer.mask_token_id)
    options = {
        "mask_token_id": next((i for i in mask_ids if i is not None), None),
        "shift_logits": _SHIFTS_LOGITS.get(config.model_type, getattr(config, "shift_logits", None)),
    }
    meanings = {
        "mask_token_id": "which id hides a token. Set mask_token_id",
        "shift_logits": "whether it predicts each token one position earlier, as Dream does. Set shift_logits to True "
        "if it does, and to False if not",
    }
    for option, own in options.items():
        value = given.get(option)
        if own is None and value is None:
            raise ValueError(f"{name} comes with its own code, and its files don't say {meanings[option]}.")
        if own is not None and value not in (None, own):
            raise ValueError(f"{name} was trained with {option}={own}, but is given {value}. Leave {option} out.")
        options[option] = value if own is None else own
    if given.get("compile"):
        raise ValueError(
            f"lit_loss replaces the attention of {name} in each call, which can't be compiled. Leave compile out."
        )
    if given.get("attn_implementation") not in (None, "sdpa"):
        raise ValueError(f"lit_loss runs the attention of {name} itself. Leave attn_implementation out.")
    return options


@contextmanager
def keeping_attention_kernels() -> Iterator[None]:
    """Building LLaDA switches off the memory-efficient kernel for the whole process, and masks need that."""
    is_enabled = torch.backends.cuda.mem_efficient_sdp_enabled()
    try:
        yield
    finally:
        torch.backends.cuda.enable_mem_efficient_sdp(is_enabled)
