"""Tiny Hugging Face encoders with random weights, saved to a folder so that no test needs a download."""

import string

import torch

SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL, "the", *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
_SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
_OPTIONS = {"distilbert": {"hidden_dim": 8}, "modernbert": {"local_attention": 4}}


def save_encoder(folder, architecture="distilbert"):
    import transformers

    ids = {"pad_token_id": 1, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    options = _SIZES | ids | _OPTIONS.get(architecture, {}) | {"vocab_size": 64, "initializer_range": 0.5}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **options)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)
