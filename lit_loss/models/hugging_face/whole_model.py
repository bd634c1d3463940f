"""Vision-language models, of which ``AutoModelForCausalLM`` loads all, only the text part, or nothing."""

from typing import Any

from lit_loss.data.extras import import_extra
from lit_loss.models.hugging_face.inputs import arguments_of
from lit_loss.models.hugging_face.own_code import is_own_denoiser

_TEXT, _WHOLE = "AutoModelForCausalLM", "AutoModelForImageTextToText"


def auto_class_for(config: Any, name: str, *, multimodal: bool) -> str:
    """The class of transformers to load a causal model with. With ``multimodal``, never just its text part."""
    if is_own_denoiser(config.to_dict()):
        raise ValueError(f"{name} is a diffusion model or an encoder, not a causal model. Use PretrainedDiffusionLM.")
    transformers, remote = import_extra("transformers"), getattr(config, "auto_map", None) or ()
    loads_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _TEXT in remote
    loads_whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or _WHOLE in remote
    if multimodal and not loads_whole:
        raise ValueError(f"{name} is not a model that {_WHOLE} loads. Leave multimodal out.")
    if not loads_whole or (loads_text and not multimodal):
        return _TEXT
    if config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder, not a causal model. Give it a LightningModule of your own.")
    return _WHOLE


def inputs_of_whole_model(config: Any) -> frozenset[str]:
    """What the model of this published config would read with all its parts loaded, if it has more than text."""
    classes = import_extra("transformers").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return frozenset(arguments_of(classes[type(config)]) if type(config) in classes else ())
