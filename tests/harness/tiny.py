"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import dataclasses
import re
from contextlib import suppress

import torch
import transformers

from tests.harness.pretrained import save_tokenizer

VOCABULARY, WIDTH, HEADS = 128, 32, 2
FIRST_SPECIAL_ID = 100  # ids of images and the like start here, and rows of text stay below it
_MOST_PARAMETERS = 20_000_000
_DEPTH = re.compile(r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|depth|num_blocks")
# The first pattern that matches a setting's whole name gives its size. Windows are shorter than the rows.
_SIZES = {
    r"(unpadded_|decoder_|output_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r".*vocab.*|index_pool_size": 64,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|d_head|dim_head|kv_channels|mamba_(headdim|d_head)": WIDTH // HEADS,
    r"mamba_(n|num)_heads": 4,
    r"(?!.*per_ngram).*heads?|num_query_groups": HEADS,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_shared_experts|n_groups?|topk_group|num_expert_group|o_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(sliding|attention)_window(_size)?|window_size|keep_window_size|local_attention|(mamba_)?chunk_size": 4,
    r"attention_chunk_size|floor_scale|log_scaling_n_floor": 16,
    r".*rank|.*state_size|mamba_d_state": 16,
    r".*(hidden|intermediate|embed|ffn|proj|feed_forward|mlp).*_(size|dim|mlp|input)|intermediate_size.*": WIDTH,
    r"d_model|n_embd|emb_dim|d_inner|dff|dim_ff|lru_width|hidden_size|embed_dim|dim": WIDTH,
    r"hidden_size_global|codebook_dim|(latent|base)_channels|embedding_size": WIDTH,
    r"image_size": 16,
    r"patch_size": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# Published configs set these, and some defaults leave them out.
_NEEDED = re.compile(
    r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed_experts|shared_experts|group)|topk_group"
)
_IDS = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 2}
# What the patterns cannot know, by model type: mostly sizes that must agree with each other.
_SETTINGS = {
    "apertus1p5": {"image_token_offset": 110, "audio_token_offset": 119},
    "apertus1p5_vision_tokenizer": {"codebook_size": 8},
    "wavtokenizer_encoder": {"codebook_size": 8},
    "chameleon": {"vocabulary_map": {"<image>": 100, "IMGIMGAZ": 101}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]},
    "emu3": {"vocabulary_map": {"<image>": 100, "<|extra_200|>": 101, "<|visual token 000000|>": 102}},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [WIDTH, WIDTH]},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5, "intermediate_size": WIDTH},
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/2", "spatial_target_layers": [1]},
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "muse_spark_audio": {"hidden_sizes": [WIDTH] * 4},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 120},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 120},
    "radio": {"video_temporal_patch_size": 2},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "local"], "axial_pos_embds": False},
    "step3p5": {"sliding_window": 4},
    "udop": {"decoder_start_token_id": 2},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH},
}


def auto_class_of(config):
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText


def save_tiny(folder, architecture, **settings):
    """Save the shallowest model that has every kind of layer of the published one. ``settings`` replace ours."""
    kind, built = transformers.CONFIG_MAPPING[architecture], {}
    for depth in (None, 2, 4, 6, 8):
        try:
            config = kind(**_merged(_shrunk(kind, depth), settings))
            with torch.device("meta"):
                skeleton = _built(config)
        except Exception:
            if depth == 8 and not built:
                raise
            continue
        built[depth] = config, _kinds_of_layers(skeleton), skeleton.num_parameters()
        if depth is not None and (None not in built or built[depth][1] >= built[None][1]):
            break
    else:
        depth = None
    config, _, size = built[depth]
    if size > _MOST_PARAMETERS:
        raise MemoryError(f"it still has {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        net = _built(config)
        for parameter in net.parameters():  # so that no part hides behind weights that start at or near 0
            is_scale = parameter.ndim < 2 and parameter.any()
            parameter += 0.1 * torch.randn_like(parameter) * (parameter if is_scale else 1)
    net.save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def _built(config):
    """With all its parts, as it would be published."""
    is_whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    return auto_class.from_config(config, dtype=torch.float32)


def _kinds_of_layers(net):
    names = {re.sub(r"\d+", "", name) for name, _ in net.named_parameters()}
    return names | set(map(str, getattr(net.config.get_text_config(), "layer_types", None) or ()))


def _shrunk(kind, depth, default=None):
    """Arguments for a config class. ``default`` is the instance that an outer config has made of it."""
    with suppress(Exception):
        default = default or kind()
    arguments, special = {}, iter(range(FIRST_SPECIAL_ID, VOCABULARY))
    for field in dataclasses.fields(kind):
        name, value = field.name, vars(default).get(field.name, field.default) if default else field.default
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PretrainedConfig):
            arguments[name] = _shrunk(type(value), depth, value) | {"model_type": value.model_type}
        elif name in _IDS and value is not None:
            arguments[name] = _IDS[name]
        elif name == "is_decoder":  # as in a checkpoint that was trained on the next token
            arguments[name] = True
        elif name == "rope_parameters" and "mrope_section" in (kind.ignore_keys_at_rope_validation or ()):
            arguments[name] = value | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
        elif type(value) is int and re.search(r"token_(id|index)$", name):
            arguments[name] = next(special)
        elif type(value) is int and _DEPTH.fullmatch(name):
            arguments[name] = min(value, depth or value)
        elif type(value) is int and size is not None:
            arguments[name] = min(value, size)
        elif value is None and (_NEEDED.fullmatch(name)):
            arguments[name] = size
        elif isinstance(value, bool | int | float | str) and field.default not in (value, None) and field.init:
            arguments[name] = value
    return _merged(arguments, _SETTINGS.get(kind.model_type, {}))


def _merged(settings, changes):
    nested = {name for name, value in changes.items() if isinstance(value, dict) and name in settings}
    return settings | changes | {name: _merged(settings[name], changes[name]) for name in nested}
