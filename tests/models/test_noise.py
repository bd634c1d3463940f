"""With dropout=False, each source of noise is switched off or announced."""

import json
import random
import warnings

import numpy as np
import pytest
import torch
from transformers import AutoConfig, PretrainedConfig

from lit_loss.models import PretrainedCausalLM
from lit_loss.models.hugging_face.noise import restored, silence, silence_layers
from tests.harness.architectures import text_rows
from tests.harness.layouts import ONE_DEVICE
from tests.harness.pretrained import save_decoder
from tests.harness.runs import loader_of, run
from tests.harness.tiny import save_tiny

IDS = text_rows()[0]["input_ids"] % 64


def is_noisy(module):
    return not torch.equal(module(IDS), module(IDS))


def test_nested_dropout_is_off_in_training_and_back_in_the_export(tmp_path):
    folder = save_tiny(tmp_path / "base", "gemma3", text_config={"attention_dropout": 0.5})
    module = PretrainedCausalLM(folder)
    assert is_noisy(PretrainedCausalLM(folder, dropout=True))
    assert not is_noisy(module)
    module.save_pretrained(tmp_path / "exported")
    assert json.loads((tmp_path / "exported/config.json").read_text())["text_config"]["attention_dropout"] == 0.5


def test_rates_of_any_name_and_type_are_silenced_and_other_settings_are_not():
    rates = {"drop_path_rate": 0.1, "layer_dropout": 1, "drop_path_rates": [0.0, 0.2], "router_jitter_noise": 0.3}
    others = {"classifier_dropout": None, "use_dropout": True, "rms_norm_eps": 0.5}
    config = PretrainedConfig(vision_config=PretrainedConfig(**rates, **others))
    silenced, inner = silence(config), vars(config.vision_config)
    assert [inner[name] for name in rates] == [0, 0, [0, 0], 0]
    assert others.items() <= inner.items()
    with restored(config, silenced):
        assert rates.items() <= inner.items()


def test_noise_is_restored_where_only_the_text_part_was_loaded():
    config = AutoConfig.for_model("llama4", text_config={"attention_dropout": 0.5})
    with restored(config.text_config, silence(config)):
        assert config.text_config.attention_dropout == 0.5


def test_dropout_that_is_written_into_the_code_is_switched_off(tmp_path):
    module = PretrainedCausalLM(save_decoder(tmp_path))
    module.net.model.norm = torch.nn.Sequential(module.net.model.norm, torch.nn.Dropout(0.5))
    silence_layers(module.net)
    assert not is_noisy(module)


def test_phi_moes_router_samples_no_experts(tmp_path):
    folder = save_decoder(tmp_path, "phimoe")
    assert is_noisy(PretrainedCausalLM(folder, dropout=True))
    assert not is_noisy(PretrainedCausalLM(folder).eval().train())


def test_lora_dropout_is_switched_off_with_a_warning_unless_dropout_is_kept(tmp_path):
    folder, lora = save_decoder(tmp_path), {"lora_dropout": 0.5, "init_lora_weights": False}
    with pytest.warns(UserWarning, match="lora_dropout is switched off"):
        assert not is_noisy(PretrainedCausalLM(folder, lora=lora))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "lora_dropout")
        assert is_noisy(PretrainedCausalLM(folder, lora=lora, dropout=True))


@pytest.mark.filterwarnings("ignore:lora_dropout")
def test_lora_dropout_stays_off_when_tokens_are_added(tmp_path):
    folder, lora = save_tiny(tmp_path, "llama", vocab_size=50), {"lora_dropout": 0.5, "init_lora_weights": False}
    module = PretrainedCausalLM(folder, lora=lora)
    run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, loader_of([{"input_ids": IDS % 50}])))
    assert module.net.config.vocab_size > 50
    assert torch.equal(module(IDS % 50), module(IDS % 50))


@pytest.mark.parametrize(("has_noise", "dropout"), [(True, False), (True, True), (False, False)])
def test_any_other_noise_is_warned_of_but_not_the_draws_of_a_layerdrop_of_0(has_noise, dropout, tmp_path):
    module = PretrainedCausalLM(save_tiny(tmp_path, "opt"), dropout=dropout)
    if has_noise:
        layer = module.net.model.decoder.layers[0].fc1
        layer.register_forward_hook(lambda layer, _, values: torch.nn.functional.dropout(values, 0.5, layer.training))
    (outcome,) = run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, loader_of(text_rows()[:1])))
    assert outcome.warned("draws random numbers") == (has_noise and not dropout)


@pytest.mark.parametrize("source", [random, np.random], ids=["python", "numpy"])
def test_noise_from_outside_torch_is_warned_of(source, tmp_path):
    module = PretrainedCausalLM(save_decoder(tmp_path))
    module.net.model.norm.register_forward_hook(lambda layer, _, values: values * source.uniform(1, 1 + layer.training))
    (outcome,) = run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, loader_of([{"input_ids": IDS}])))
    assert outcome.warned("draws random numbers")
