"""Loading pretrained models: transformers' arguments, weights that are read late, and what stays in float32."""

import copy
import json
import pickle
import shutil
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_loss.cli.named_code import foreign_code
from lit_loss.data import TextDataModule, collate_padded
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM, PretrainedMaskedLM
from lit_loss.strategies.weights.unread import Unread
from tests.harness.exactness import relative_error
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.pretrained import save_decoder, save_encoder
from tests.harness.runs import assert_all_raise, flat_weights, loader_of, run
from tests.harness.tiny import save_tiny

IDS = torch.arange(5, 15)[None]
BATCHES = [collate_padded([[5, 6, 7, 8], [9, 10, 11]]), collate_padded([[12, 13, 14]])]
LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
OWN_CODE = """
import transformers
class Config(transformers.LlamaConfig): model_type = "own"
class Model(transformers.LlamaForCausalLM): config_class = Config
class Words(transformers.BertTokenizer): pass
"""


def assert_same_tensors(found, expected):
    tensors = [dict(net.named_parameters()) | dict(net.named_buffers()) for net in (found, expected)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


def unread_names(module):
    return [name for name, parameter in module.named_parameters() if isinstance(parameter, Unread)]


def resave(folder, form):
    net = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if form == "half" else None)
    Path(folder, "model.safetensors").unlink()
    if form in ("bin", "old_bin"):
        torch.save(net.state_dict(), Path(folder, "pytorch_model.bin"), _use_new_zipfile_serialization=form == "bin")
    elif form == "headless":
        net.base_model.save_pretrained(folder)
    else:
        net.save_pretrained(folder, max_shard_size="2KB")


@pytest.mark.parametrize(
    ("architecture", "form", "dtype"),
    [
        ("mixtral", "shards", "bfloat16"),
        ("qwen3_moe", "half", None),
        ("llama", "half", "auto"),
        ("gpt2", "bin", None),
        ("llama", "old_bin", None),
        ("llama", "headless", None),
    ],
)
def test_the_weights_are_those_that_transformers_loads(architecture, form, dtype, tmp_path):
    resave(folder := save_decoder(tmp_path, architecture), form)
    torch.manual_seed(0)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype or torch.float32)
    torch.manual_seed(0)
    module = PretrainedCausalLM(folder, dtype=dtype)
    assert len(unread_names(module)) >= (0 if form == "old_bin" else len(list(expected.parameters())) - 1)
    assert_same_tensors(module.net, expected)
    assert {type(parameter) for parameter in module.parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_a_seed_gives_the_adapters_that_peft_draws(options, tmp_path):
    from peft import LoraConfig, get_peft_model

    folder = save_decoder(tmp_path)
    torch.manual_seed(0)
    expected = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(**LORA | options))
    torch.manual_seed(0)
    module = PretrainedCausalLM(folder, lora=LORA | options)
    assert any("q_proj" in name for name in unread_names(module)) == ("init_lora_weights" not in options)
    assert_same_tensors(module.net, expected)


def test_a_new_module_can_be_copied_changed_and_trained_after_its_folder_is_gone(tmp_path):
    folder = save_decoder(tmp_path / "model")
    expected = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits.detach()
    module, other = PretrainedCausalLM(folder), PretrainedCausalLM(folder)
    shutil.rmtree(folder)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(other))]
    module.net.lm_head.weight.data.mul_(2)
    with torch.inference_mode():
        torch.testing.assert_close([net(IDS) for net in (module, *copies)], [2 * expected, expected, expected])
    module(IDS).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


def gradient_by_transform(net, logits_of):
    def loss(weights):
        return logits_of(torch.func.functional_call(net, weights, IDS)).square().mean()

    return list(torch.func.grad(loss)(dict(net.named_parameters())).values())


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: torch.nn.init.normal_(layer.weight),
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.half().weight,
        lambda layer: torch.nn.Parameter(layer.weight).data.mul_(2),
        lambda layer: torch.func.grad(lambda values: layer(values).sum())(torch.ones(3)),
        lambda layer: torch.as_tensor(layer.cpu().weight, dtype=torch.float64),
    ],
    ids=["normal_", "reset", "half", "parameter", "transform", "cpu"],
)
def test_an_unread_weight_is_used_and_changed_like_any_other(use):
    values, results = torch.arange(6.0).view(2, 3), []
    for weight in (
        Unread.of(values.clone, (2, 3), values.dtype).as_parameter(True),
        torch.nn.Parameter(values.clone()),
    ):
        layer = torch.nn.Linear(3, 2, bias=False)
        layer.weight = weight
        torch.manual_seed(0)
        results.append((use(layer), layer.weight.detach()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_torch_func_differentiates_a_new_module(tmp_path):
    folder = save_decoder(tmp_path)
    expected = gradient_by_transform(AutoModelForCausalLM.from_pretrained(folder), lambda output: output.logits)
    torch.testing.assert_close(gradient_by_transform(PretrainedCausalLM(folder), lambda logits: logits), expected)


@on(FSDP, ZERO_3)
def test_weights_that_only_some_ranks_have_read_start_as_on_the_first(layout, tmp_path):
    folder = save_decoder(tmp_path)

    def script(trainer, rank):
        module = PretrainedCausalLM(folder)
        module.net.model.norm.weight.sum() if rank else module.net.lm_head.weight.data.mul_(2)
        trainer.fit(module, loader_of(BATCHES))

    expected = AutoModelForCausalLM.from_pretrained(folder)
    expected.lm_head.weight.data.mul_(2)
    assert all(torch.equal(outcome.weights[0], flat_weights(expected)) for outcome in run(layout, script))


@on(FSDP)
def test_an_optimizer_from_before_the_sharding_is_refused(layout, tmp_path):
    folder = save_decoder(tmp_path)

    def script(trainer, _):
        module = PretrainedCausalLM(folder)
        optimizer = torch.optim.SGD(module.parameters(), 1)
        module.configure_optimizers = lambda: optimizer
        trainer.fit(module, loader_of(BATCHES))

    assert_all_raise(run(layout, script, may_fail=True), ValueError, "in `configure_optimizers`")


def test_options_hold_in_a_subclass_that_replaces_setup(tmp_path):
    class OwnSetup(PretrainedCausalLM):
        def setup(self, stage):
            pass

    module = OwnSetup(save_decoder(tmp_path), dtype="bfloat16")
    assert run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, loader_of(BATCHES[:1])))[0].warned("round away")


def test_an_adapter_that_cannot_run_is_refused_and_the_advice_works(tmp_path):
    folder, lora = save_tiny(tmp_path, "llama4_text"), {"target_modules": "all-linear"}
    with pytest.raises(ValueError, match=r'exclude_modules=\["router"\]'):
        PretrainedCausalLM(folder, lora=lora)
    adapted = PretrainedCausalLM(folder, lora=lora | {"exclude_modules": ["router"]})
    torch.testing.assert_close(adapted(IDS), AutoModelForCausalLM.from_pretrained(folder)(IDS).logits)


def test_a_model_that_rebuilds_its_layers_as_it_runs_survives_the_probe(tmp_path):
    folder = save_tiny(tmp_path, "big_bird", attention_type="block_sparse")
    expected = AutoModelForCausalLM.from_pretrained(folder)(IDS, use_cache=False).logits
    torch.testing.assert_close(PretrainedCausalLM(folder)(IDS), expected)


def test_a_file_that_is_overwritten_before_it_is_read_is_an_error(tmp_path):
    module = PretrainedCausalLM(save_decoder(tmp_path))
    with (tmp_path / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(OSError, match="has changed"):
        module(IDS)


@on(FSDP, ZERO_3)
def test_a_sharding_strategy_keeps_no_whole_weight(layout, tmp_path):
    folder = save_decoder(tmp_path, "mixtral")

    def script(trainer, _):
        kept, keep = [], Unread.keep
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Unread, "keep", lambda tensor: (kept.append(tensor.shape), keep(tensor))[1])
            trainer.fit(PretrainedCausalLM(folder), loader_of(BATCHES))
        return kept

    for outcome in run(layout, script):
        assert outcome.result == []
        assert torch.equal(outcome.weights[0], flat_weights(AutoModelForCausalLM.from_pretrained(folder)))


@pytest.mark.parametrize("kind", [PretrainedCausalLM, PretrainedMaskedLM, PretrainedDiffusionLM])
def test_the_arguments_reach_transformers(kind, tmp_path):
    (save_decoder if kind is PretrainedCausalLM else save_encoder)(tmp_path / "inside")
    given = {"subfolder": "inside", "initializer_range": 0.25}
    net = kind(tmp_path, dtype="bfloat16", attn_implementation="eager", from_pretrained_kwargs=given).net
    assert (net.dtype, net.config._attn_implementation, net.config.initializer_range) == (torch.bfloat16, "eager", 0.25)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"attn_implementation": "quick"}, "quick"),
        ({"from_pretrained_kwargs": {"nonsense": 1}}, "nonsense"),
        ({"from_pretrained_kwargs": {"device_map": "auto"}}, "one device"),
        ({"from_pretrained_kwargs": {"quantization_config": {"load_in_4bit": True}}}, "Set lora"),
        ({"from_pretrained_kwargs": {"quantization_config": {"load_in_8bit": True}}, "lora": LORA}, "batch mates"),
        (
            {"from_pretrained_kwargs": {"quantization_config": {"load_in_8bit": True}}, "lora": {"use_dora": True}},
            "DoRA",
        ),
        ({"from_pretrained_kwargs": {"token": "secret"}}, "HF_TOKEN"),
        ({"from_pretrained_kwargs": {"trust_remote_code": True}}, "the module itself"),
        ({"from_pretrained_kwargs": {"load_in_4bit": True}}, "under quantization_config"),
        ({"lora": {"lora_rank": 8}}, "lora_rank.*such as r,"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(options, text, tmp_path):
    with pytest.raises((ValueError, TypeError), match=text):
        PretrainedCausalLM(save_decoder(tmp_path), **options)


def test_a_revision_reaches_the_model_and_its_tokenizer(tmp_path):
    """In a folder with the layout of the hub's cache, where only that revision exists."""
    repository, commit = tmp_path / "models--org--tiny", "a" * 40
    save_decoder(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "second").write_text(commit)
    offline = {"cache_dir": str(tmp_path), "local_files_only": True}
    assert PretrainedDiffusionLM("org/tiny", revision="second", from_pretrained_kwargs=offline).mask_token_id == 4
    module = PretrainedCausalLM("org/tiny", revision="second", from_pretrained_kwargs=offline)
    data = TextDataModule(dataset=["a b"], tokenizer_name="org/tiny", val_fraction=0, test_fraction=0)
    run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, data))
    module.save_pretrained("exported")
    assert json.loads(Path("exported/tokenizer_config.json").read_text())["mask_token"] == "[MASK]"
    with pytest.raises((OSError, ValueError)):
        PretrainedCausalLM("org/tiny", from_pretrained_kwargs=offline)


def test_code_that_comes_with_a_model_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", [*sys.path])
    folder = Path(save_decoder(tmp_path / "remote"))
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    for name, changes in {
        "config.json": {"model_type": "own", "auto_map": classes},
        "tokenizer_config.json": {"tokenizer_class": "Words", "auto_map": {"AutoTokenizer": [None, "own.Words"]}},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    with pytest.raises(ValueError, match="trust_remote_code"):
        PretrainedCausalLM(folder)
    module = PretrainedCausalLM(folder, trust_remote_code=True)
    data = TextDataModule(dataset=["a b"], tokenizer_name=str(folder), val_fraction=0, test_fraction=0)
    run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, data))
    assert (type(module.net).__name__, type(data.tokenizer._tokenizer).__name__) == ("Model", "Words")


@pytest.mark.parametrize(
    ("arguments", "is_code"),
    [
        ({"trust_remote_code": True}, True),
        ({"attn_implementation": "someone/kernel"}, True),
        ({"from_pretrained_kwargs": {"weights_only": False}}, True),
        ({"from_pretrained_kwargs": {"_attn_implementation": "someone/kernel"}}, True),
        ({"from_pretrained_kwargs": "{use_kernels: true}"}, True),
        ({"attn_implementation": "sdpa", "dtype": "bfloat16", "revision": "main"}, False),
        ({"dtype": torch.bfloat16, "from_pretrained_kwargs": {"quantization_config": {"load_in_4bit": True}}}, False),
    ],
)
def test_saved_arguments_that_reach_code_need_the_users_consent(arguments, is_code):
    saved = {"_class_path": "lit_loss.models.PretrainedCausalLM", "model_name": "org/tiny"}
    assert bool(foreign_code(saved | arguments)) == is_code


@on(ONE_DEVICE, DDP, ZERO_2, ZERO_3, FSDP)
def test_half_precision_leaves_in_float32_what_transformers_does(layout, tmp_path):
    folder = save_decoder(tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).model.rotary_emb.inv_freq

    def script(trainer, _):
        from transformers import LlamaForCausalLM, LlamaPreTrainedModel

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LlamaPreTrainedModel, "_keep_in_fp32_modules_strict", ["input_layernorm"])
            norm = type(LlamaForCausalLM.from_pretrained(folder).model.norm)
            patch.setattr(norm, "forward", lambda self, x, stock=norm.forward: stock(self, x).to(x.dtype))
            trainer.fit(module := PretrainedCausalLM(folder), loader_of(BATCHES))
        model = module.net.model
        return model.rotary_emb.inv_freq, model.layers[0].input_layernorm.weight.dtype, model.norm.weight.dtype

    outcomes = run(layout, script, precision="bf16-true")
    assert outcomes[0].warned("round away") != layout.is_deepspeed
    for outcome in outcomes:
        frequencies, kept, other = outcome.result
        torch.testing.assert_close(frequencies, expected, rtol=0, atol=0)
        # ZeRO-2 holds all parameters in one flat tensor, and says so.
        assert (kept, other) == (torch.bfloat16 if layout is ZERO_2 else torch.float32, torch.bfloat16)


@on(ZERO_3)
def test_deepspeed_refuses_a_dtype_that_it_would_not_keep(layout, tmp_path):
    folder = save_decoder(tmp_path)

    def script(trainer, _):
        trainer.fit(PretrainedCausalLM(folder, dtype="bfloat16", lora=LORA), loader_of(BATCHES))

    assert_all_raise(run(layout, script, may_fail=True), ValueError, "bf16-mixed")
    old, new = run(layout, script, precision="bf16-mixed")[0].weights
    assert not torch.equal(old, new)


@on(FSDP)
def test_adapters_on_a_half_base_are_trained_in_float32_without_a_warning(layout, tmp_path):
    folder = save_decoder(tmp_path)

    def script(trainer, _):
        torch.manual_seed(0)
        module = PretrainedCausalLM(folder, dtype="bfloat16", lora=LORA)
        module.configure_optimizers = lambda: torch.optim.SGD([p for p in module.parameters() if p.requires_grad], 1)
        trainer.fit(module, loader_of(BATCHES[:1]))
        return {(parameter.requires_grad, parameter.dtype) for parameter in module.parameters()}

    outcome, alone = (run(where, script, use_distributed_sampler=False)[0] for where in (layout, ONE_DEVICE))
    assert outcome.result == {(True, torch.float32), (False, torch.bfloat16)}
    assert not outcome.warned("round away")
    assert relative_error(outcome.weights[1] - outcome.weights[0], alone.weights[1] - alone.weights[0]) < 1e-5


@on(FSDP)
def test_compiled_layers_keep_their_names_and_their_update(layout, tmp_path):
    folder = save_decoder(tmp_path)

    def script(trainer, _, compile):
        graphs, stock = [], torch.compile
        module = PretrainedCausalLM(folder, compile=compile)
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
        with pytest.MonkeyPatch.context() as patch:  # Inductor would take a minute
            patch.setattr(torch, "compile", lambda f: stock(f, backend=lambda graph, _: graphs.append(1) or graph))
            trainer.fit(module, loader_of(BATCHES[:1]))
        torch.compiler.reset()
        return list(module.state_dict()), bool(graphs)

    compiled, plain = (run(layout, lambda t, r, c=c: script(t, r, c))[0] for c in (True, False))
    assert (compiled.result, plain.result[1]) == ((plain.result[0], True), False)
    assert relative_error(compiled.weights[1] - compiled.weights[0], plain.weights[1] - plain.weights[0]) < 1e-5


class Mixed(L.LightningModule):
    """Notes the dtype in which each of its layers gets its weight."""

    def __init__(self):
        super().__init__()
        self.log_z, self.seen = torch.nn.Parameter(torch.tensor([100.1])), {}
        norms = torch.nn.LayerNorm(4), torch.nn.BatchNorm1d(4)
        self.blocks = torch.nn.ModuleList(torch.nn.Sequential(norm, torch.nn.Linear(4, 1)) for norm in norms)
        for index, block in enumerate(self.blocks):
            block[1].register_forward_pre_hook(lambda layer, _, i=index: self.seen.update({i: layer.weight.dtype}))

    def training_step(self, batch):
        self.seen["log_z"] = self.log_z.dtype
        return self.log_z.sum() + sum((block(batch) * batch[0, 0]).float().sum() for block in self.blocks)

    def on_before_optimizer_step(self, optimizer):
        self.seen["gradient"] = self.blocks[0][1].bias.grad.full_tensor().item()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@on(FSDP)
def test_fsdp_gathers_in_half_what_may_be_rounded_and_reduces_in_float32(layout):
    def script(trainer, rank):
        trainer.fit(module := Mixed(), loader_of([torch.full((2, 4), [1.0, 2.0**-12][rank])]))
        return module.seen

    outcome, _ = run(layout, script, precision="bf16-mixed", use_distributed_sampler=False)
    assert outcome.result == {0: torch.bfloat16, 1: torch.float32, "log_z": torch.float32, "gradient": 1 + 2.0**-12}
