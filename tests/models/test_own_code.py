"""Denoisers that come with their own code. LLaDA's and Dream's kind need transformers 4.57, and so fresh processes."""

import json
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.own_code import batches, own_model, relative, shrink
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM
from lit_loss.patches import Patches
from lit_loss.verification.controls import switch_dropout_off
from tests.harness.exactness import FLOAT32
from tests.harness.launch import launch
from tests.harness.own_code import MASK, save_code

UNDER_VERSION_4 = """
import os, sys

sys.path.insert(0, os.path.join(sys.prefix, "transformers-4.57"))
os.environ.update(OWN_CODE_RANK=sys.argv[1], HF_MODULES_CACHE=os.path.abspath(f"modules-{sys.argv[1]}"))
from tests.scripts.own_code import check_all

check_all()
"""


@pytest.fixture
def ported(tmp_path, monkeypatch):
    """Saves a model of an unknown type, whose code is for transformers 5."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", [*sys.path])
    modules = set(sys.modules)

    def save(**settings):
        code = save_code(tmp_path / "code", "unknown", transformers_version="5.0.0", **settings)
        return shrink(code, tmp_path / "tiny")

    yield save
    for name in [name for name in sys.modules.keys() - modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.mark.fsdp
def test_llada_and_dream_are_exact_under_transformers_4():
    commands = [["-c", UNDER_VERSION_4, rank] for rank in range(2)]
    assert all("All cases passed." in output for output in launch(*commands))


@pytest.mark.parametrize("kind", ["llada", "Dream", "unknown"])
@pytest.mark.parametrize("module", [PretrainedDiffusionLM, PretrainedCausalLM])
def test_code_for_transformers_4_is_refused_before_it_runs(kind, module, tmp_path):
    folder = save_code(tmp_path / "code", kind)
    (folder / "modeling.py").write_text("raise SystemExit")
    with pytest.raises(ImportError, match=r'pip install "transformers==4\.57\.\*"'):
        module(folder, trust_remote_code=True)


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        *((kind, "LightningModule of your own") for kind in ("mdlm", "bd3lm", "llada2_moe")),
        ("sdar", '"model_type": "qwen3"'),
        ("Fast_dLLM_Qwen", '"model_type": "qwen2"'),
    ],
)
@pytest.mark.parametrize("module", [PretrainedDiffusionLM, PretrainedCausalLM])
def test_a_denoiser_that_no_version_helps_is_refused_with_the_cause(kind, advice, module, tmp_path):
    settings = {"model_type": kind, "auto_map": {"AutoModelForCausalLM": "absent.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=f"a diffusion model whose own code.*{advice}"):
        module(str(tmp_path), trust_remote_code=True)


def test_a_decoders_code_that_fails_on_transformers_5_is_named(ported):
    path = Path(ported(), "config.json")
    settings = json.loads(path.read_bytes()) | {"trait": "unported", "transformers_version": "4.53.1"}
    settings["auto_map"]["AutoModelForCausalLM"] = "modeling.Denoiser"
    path.write_text(json.dumps(settings))
    with pytest.raises(ImportError, match=r"fails on 5 \(KeyError: 'default'\).*rename AutoModelForCausalLM"):
        PretrainedDiffusionLM(path.parent, trust_remote_code=True)


def test_an_unknown_model_must_be_told_what_its_files_omit(ported):
    folder = ported(mask_token_id=None)
    with pytest.raises(ValueError, match="Set mask_token_id"):
        PretrainedDiffusionLM(folder, trust_remote_code=True)
    with pytest.warns(UserWarning, match="until you set shift_logits=True"):
        PretrainedDiffusionLM(folder, trust_remote_code=True, mask_token_id=MASK)
    module = PretrainedDiffusionLM(folder, trust_remote_code=True, mask_token_id=MASK, shift_logits=True)
    assert (module.mask_token_id, module.shift_logits) == (MASK, True)


@pytest.mark.filterwarnings("error:.*shift_logits")
@pytest.mark.parametrize("longest", [9, 300])
@pytest.mark.parametrize("trait", ["grouped", "idle_mask"])
def test_a_scale_shared_keys_and_a_mask_that_hides_nothing_hold_in_any_layout(trait, longest, ported):
    folder = ported(trait=trait, shift_logits=False)
    module, net = PretrainedDiffusionLM(folder, trust_remote_code=True), own_model(folder)
    rows = [torch.randint(5, 50, (n,), generator=torch.Generator().manual_seed(n)) for n in (4, longest, 7)]
    expected = torch.cat([net(row[None]).logits[0] for row in rows])
    with Patches() as patches:
        switch_dropout_off(module, patches)  # as `verify` does, which wraps torch's attention function
        for batch in batches(rows, 2).values():
            assert relative(module.token_logits(batch)[batch["attention_mask"] == 1], expected) <= FLOAT32


@pytest.mark.parametrize("recomputes", [False, True])
def test_gradient_checkpointing_runs_each_layer_again(recomputes, ported):
    folder, calls = ported(shift_logits=False), []
    module = PretrainedDiffusionLM(folder, trust_remote_code=True, gradient_checkpointing=recomputes)
    for layer in module.net.layers:
        layer.q_proj.register_forward_hook(lambda *_: calls.append(None))
    module(torch.arange(5, 9)[None]).sum().backward()
    assert len(calls) == (4 if recomputes else 2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("trait", "text"),
    [
        ("no_positions", "ignores `position_ids`"),
        ("convolution", "mixes tokens outside its attention"),
        ("own_kernel", "do not call torch's scaled_dot_product_attention"),
        ("causal", "a rule of its own"),
        ("own_mask", "a rule of its own"),
        ("needs_gpu", r"fails on input_ids alone, on cpu \(AssertionError: CUDA only"),
    ],
)
def test_code_that_padding_would_reach_is_refused(trait, text, dtype, ported):
    with pytest.raises(ValueError, match=text):
        PretrainedDiffusionLM(ported(trait=trait, shift_logits=False), trust_remote_code=True, dtype=dtype)
