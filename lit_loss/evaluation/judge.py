"""A causal Hugging Face model, only to score text."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_loss.data.extras import import_extra
from lit_loss.mixins import TokenLossMixin
from lit_loss.models.hugging_face.denoiser_settings import DenoiserSettings
from lit_loss.models.hugging_face.source import Source
from lit_loss.network.inference import evaluating


class Judge(TokenLossMixin, LightningModule):
    """Loaded by transformers itself, so it also works with the older version that some diffusion checkpoints need."""

    def __init__(self, model_name: str) -> None:
        super().__init__(shift=True)
        self.model_name, transformers = model_name, import_extra("transformers")
        refusal = f"A judge must be a causal model, such as openai-community/gpt2, but {model_name} is not."
        source = Source.find(model_name, None, False, None)
        config = transformers.AutoConfig.from_pretrained(source.model.name, trust_remote_code=False)
        if (
            DenoiserSettings.saved_in(source) is not None
            or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        ):
            raise ValueError(refusal)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.net = load(model_name, dtype=torch.float32, trust_remote_code=False)
        with evaluating(self):  # transformers also loads an encoder under that class, which would see its answers
            first, second = self(torch.tensor([[4, 5, 6], [4, 7, 8]]))[:, 0]
        if not torch.allclose(first, second, rtol=1e-3, atol=1e-3):
            raise ValueError(refusal)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.net(input_ids=input_ids, use_cache=False).logits
