"""Stand-ins for denoisers with their own code. None has ``generate``, or any model of transformers inside."""

import torch
from torch import nn
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput

from .layers import Layer


class Config(PretrainedConfig):
    model_type = "unknown"


class LLaDAConfig(Config):
    model_type = "llada"


class DreamConfig(Config):
    model_type = "Dream"


class Denoiser(PreTrainedModel):
    """It takes positions, and hands a mask to torch as it is: a 2-D one fails, or hides the wrong tokens."""

    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        if getattr(config, "trait", None) == "unported":
            raise KeyError("default")
        is_llada = config.model_type == "llada"
        rows, width = config.embedding_size if is_llada else config.vocab_size, config.hidden_size
        self.embedding = nn.Embedding(rows, width, device="cpu")
        self.layers = nn.ModuleList(Layer(config, has_table=is_llada) for _ in range(config.num_hidden_layers))
        self.head = nn.Linear(width, rows, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        assert getattr(self.config, "trait", None) != "needs_gpu", "CUDA only"
        if position_ids is None or getattr(self.config, "trait", None) == "no_positions":
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden, _ = layer(hidden, attention_mask, position_ids)
        return MaskedLMOutput(logits=self.head(hidden))

    def get_input_embeddings(self):
        return self.embedding

    def get_output_embeddings(self):
        return self.head


class OldGenerationConfig(GenerationConfig):
    def __init__(self, **settings):
        vars(self).update({"transformers_version": "4.46.3", "_from_model_config": False} | settings)

    def validate(self, is_init=False):
        """It lacks an argument that transformers 4.57 passes."""


class LikeDream(Denoiser):
    config_class = DreamConfig
    _tied_weights_keys = ("head.weight",)  # although the config unties them

    @classmethod
    def from_pretrained(cls, name, *args, **kwargs):
        model = super().from_pretrained(name, *args, **kwargs)
        model.generation_config = OldGenerationConfig.from_pretrained(name)
        return model

    def can_generate(self):
        return True


class LikeLLaDA(Denoiser):
    """It ignores ``attention_mask``, takes no positions, scales its logits in place, and has no checkpointing."""

    config_class = LLaDAConfig

    def __init__(self, config):
        super().__init__(config)
        torch.backends.cuda.enable_mem_efficient_sdp(False)

    def forward(self, input_ids, attention_mask=None, attention_bias=None, use_cache=None):
        assert not use_cache
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden, _ = layer(hidden, mask=attention_bias)
        is_tied = getattr(self.config, "weight_tying", False)
        logits = nn.functional.linear(hidden, self.embedding.weight) if is_tied else self.head(hidden * 1)
        return MaskedLMOutput(logits=logits.mul_(0.5))

    def get_output_embeddings(self):
        return self.embedding if getattr(self.config, "weight_tying", False) else self.head

    def tie_weights(self):
        if getattr(self.config, "weight_tying", False):
            self.head = self.embedding
