"""Tiny Hugging Face models with random weights, saved to a folder so that no test needs a download."""

import string

import torch

SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL, "the", *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
# A turn ends in a stop token, and then in a letter that only joins it to the next.
CHAT_TEMPLATE = (
    "{% for m in messages %}[CLS] {{ m.role[0] }} {{ m.content }} [SEP] n {% endfor %}"
    "{% if add_generation_prompt %}[CLS] a {% endif %}"
)
_SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
_EXPERTS = {"num_key_value_heads": 2, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_OPTIONS = {
    "distilbert": {"hidden_dim": 8},
    "modernbert": {"local_attention": 4},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 3},
    "gemma2": {"num_key_value_heads": 1, "head_dim": 4, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.5},
    "phi": {"partial_rotary_factor": 1.0},
    "recurrent_gemma": {"lru_width": 8, "block_types": ["attention"], "logits_soft_cap": 30.0},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "phimoe": _EXPERTS | {"num_local_experts": 4, "router_jitter_noise": 0.5},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8},
}


def save_encoder(folder, architecture="distilbert"):
    return _save(folder, architecture, "AutoModelForMaskedLM")


def save_decoder(folder, architecture="llama"):
    return _save(folder, architecture, "AutoModelForCausalLM")


def _save(folder, architecture, auto_class):
    import transformers

    ids = {"pad_token_id": 1, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    options = _SIZES | ids | _OPTIONS.get(architecture, {}) | {"vocab_size": 64, "initializer_range": 0.5}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **options)
        getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def save_tokenizer(folder):
    from transformers import BertTokenizer

    BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}, chat_template=CHAT_TEMPLATE).save_pretrained(folder)
