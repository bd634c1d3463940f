"""A causal Hugging Face model as a diffusion model. The reference runs transformers' own on one block at a time."""

import copy
import operator
from dataclasses import dataclass, field

import peft
import torch
import transformers
from torch import nn

from lit_loss.models import PretrainedDiffusionLM
from tests.harness.diffusion import Diffusion, NotesNoise
from tests.harness.pretrained import CHAT_TEMPLATE, WORDS

NEW_MASK, END = len(WORDS), WORDS.index("[SEP]")
LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
_SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
_SIZES |= {"intermediate_size": 8, "vocab_size": 64, "initializer_range": 0.4, "bos_token_id": 2, "eos_token_id": END}
# One layer sees 2 positions to each side, and the other sees all.
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}


def save_maskless(folder, architecture="qwen3", **settings):
    """A decoder whose tokenizer has no mask token. Its embedding has rows to spare, unless ``vocab_size`` is given."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **_SIZES | settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_maskless_tokenizer(folder)
    return str(folder)


def save_maskless_tokenizer(folder, *added, chat_template=CHAT_TEMPLATE):
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, mask_token=None, chat_template=chat_template)
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Reference(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    @property
    def head(self):
        return self.net.get_output_embeddings()

    def forward(self, ids, visible, positions, _rates=None):
        masks, plain = visible, {"use_cache": False, "output_router_logits": False}
        if "sliding_attention" in getattr(self.net.config, "layer_types", ()):
            is_near = (positions[0, :, None] - positions[0]).abs() < self.net.config.sliding_window
            masks = {"full_attention": visible, "sliding_attention": visible & is_near}
        return self.net(input_ids=ids, attention_mask=masks, position_ids=positions, **plain).logits


_loaded = {}


def _copy_of(load, folder, **arguments):
    if (key := (load, folder, repr(arguments))) not in _loaded:
        _loaded[key] = load(folder, **arguments)
    return copy.deepcopy(_loaded[key])


@dataclass
class Converted(Diffusion):
    """``options`` are the mixin's, and ``arguments`` the module's others.

    Loading takes longer than these runs, so a process copies the module that it has loaded before if ``is_copied``.
    """

    folder: str = ""
    arguments: dict = field(default_factory=dict)
    learning_rate: float = 0.5
    is_copied: bool = False

    def __post_init__(self):
        self.options = self.options | {"mask_token_id": NEW_MASK, "vocab_size": NEW_MASK + 1}

    def build(self):
        net = _copy_of(transformers.AutoModelForCausalLM.from_pretrained, self.folder, experts_implementation="eager")
        if "lora" in self.arguments:
            net = peft.get_peft_model(
                net, peft.LoraConfig(**self.arguments["lora"], trainable_token_indices=[NEW_MASK])
            )
        return Reference(net).eval()

    def module(self):
        options = {name: value for name, value in self.options.items() if name not in ("mask_token_id", "vocab_size")}
        if self.module_class is NotesNoise:  # the noise depends on the rows alone, so any network will do
            return Diffusion(options, module_class=NotesNoise).module()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            load = _copy_of if self.is_copied else operator.call
            module = load(PretrainedDiffusionLM, self.folder, **options, **self.arguments)
        trained = lambda: [parameter for parameter in module.parameters() if parameter.requires_grad]  # noqa: E731
        module.configure_optimizers = lambda: torch.optim.SGD(trained(), self.learning_rate)
        return module
