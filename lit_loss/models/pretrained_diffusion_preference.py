"""A pretrained Hugging Face denoiser that learns from preferences."""

from typing import Any

from lit_loss.mixins.preference import PreferenceMixin
from lit_loss.models.pretrained_diffusion import PretrainedDiffusionLM


# To the type checker, PreferenceMixin is always over TokenLossMixin.
class PretrainedDiffusionPreferenceLM(PreferenceMixin, PretrainedDiffusionLM):  # type: ignore[misc]
    """``PretrainedDiffusionLM`` with ``PreferenceMixin``: VRPO, which is DPO on the ELBO, on padded or packed pairs.

    Args:
        model_name: The model's name or folder, which must also hold its tokenizer. It is the reference too.
    """

    def __init__(self, model_name: str, **kwargs: Any) -> None:
        model_name = str(model_name)
        super().__init__(model_name=model_name, **kwargs)
