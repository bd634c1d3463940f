"""An export is the model that was trained: its logits, dtype, tokenizer, template and end tokens."""

import copy
import json
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, GenerationConfig

from lit_loss.data import TextDataModule
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM
from tests.cli.refusals import refusal
from tests.harness.chats import TEMPLATES, assistant, save_tokenizer, user
from tests.harness.command import lit_loss
from tests.harness.layouts import FSDP, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.pretrained import save_decoder, save_encoder
from tests.harness.runs import QUIET, loader_of, run

IDS = torch.arange(5, 30)[None]
CHAT = [user("ok?"), assistant("yes")]
MODEL = "--model=lit_loss.models.PretrainedCausalLM"


def changed(module):
    """As training would leave it."""
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for weight in module.parameters() if weight.requires_grad):
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return module.eval()


def adapted(folder, lora=None, **options):
    return changed(PretrainedCausalLM(folder, lora={"r": 2, "target_modules": "all-linear"} | (lora or {}), **options))


def tied_llama(folder):
    net = AutoModelForCausalLM.from_pretrained(save_decoder(folder))
    net.config.tie_word_embeddings, net.lm_head.weight = True, net.model.embed_tokens.weight
    net.save_pretrained(folder)
    return str(folder)


def written(folder, name="model"):
    return load_file(Path(folder, f"{name}.safetensors"))


@pytest.mark.parametrize(
    ("lora", "stays_tied"),
    [
        ({}, True),
        ({"use_dora": True}, True),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head", "norm"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": [6, 9]}, True),
    ],
    ids=str,
)
def test_merged_or_alone_the_adapters_give_the_trained_logits_and_the_module_stays_as_it_was(lora, stays_tied):
    module = adapted(tied_llama("base"), lora)
    expected, weights = module(IDS), copy.deepcopy(module.state_dict())
    module.save_pretrained("merged")
    module.save_pretrained("alone", merge_lora=False)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    alone = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "alone")
    torch.testing.assert_close([merged(IDS).logits, alone(IDS).logits], [expected] * 2, atol=1e-4, rtol=1e-4)
    assert merged.config.tie_word_embeddings == stays_tied
    torch.testing.assert_close((module.state_dict(), module(IDS)), (weights, expected), atol=0, rtol=0)
    assert module.net.config.tie_word_embeddings
    assert not [path for path in Path("merged").iterdir() if path.is_dir()]


@on(ONE_DEVICE, ZERO_2, ZERO_3, FSDP)
def test_tied_adapters_are_exported_as_each_engine_has_trained_them(layout, tmp_path):
    folder, lora = tied_llama(tmp_path / "base"), {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}

    def script(trainer, _):
        module = PretrainedCausalLM(folder, lora=lora, learning_rate=0.1, warmup_steps=1)
        trainer.fit(module, loader_of([{"input_ids": IDS}] * 3))
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        return module.token_logits({"input_ids": IDS}).detach()

    outcome = run(layout, script, use_distributed_sampler=False)[0]
    lit_loss("export", "--ckpt_path=run.ckpt", MODEL, "--output=merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(IDS).logits, outcome.result, atol=1e-4, rtol=1e-4)
    assert merged.config.tie_word_embeddings != any("trained apart" in text for text in outcome.warnings)


def test_adapters_on_experts_are_merged():
    module = adapted(save_decoder("base", "qwen3_moe"), {"target_parameters": ["gate_up_proj", "down_proj"]})
    module.save_pretrained("merged")
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, module(IDS), atol=1e-4, rtol=0
    )


def test_an_encoder_whose_head_is_untied_keeps_its_tied_bias():
    module = PretrainedDiffusionLM(save_encoder("base", "bert"), lora={"r": 2, "target_modules": ["word_embeddings"]})
    nn.init.normal_(module.net.get_output_embeddings().bias)
    changed(module).save_pretrained("merged")
    torch.testing.assert_close(AutoModelForMaskedLM.from_pretrained("merged")(IDS).logits, module(IDS))


@pytest.mark.parametrize(
    ("loaded", "asked", "dtype"),
    [
        (None, None, torch.float32),
        (None, "bfloat16", torch.bfloat16),
        ("bfloat16", None, torch.bfloat16),
        ("bfloat16", torch.float32, torch.float32),
    ],
)
def test_the_sum_is_made_in_float32_and_rounded_once_to_the_loaded_dtype_or_the_one_asked_for(loaded, asked, dtype):
    module = adapted(save_decoder("base"), {"lora_alpha": 2}, dtype=loaded)
    module.save_pretrained("merged", dtype=asked)
    layer = module.net.get_base_model().model.layers[0].mlp.up_proj
    expected = (
        layer.base_layer.weight.float() + layer.lora_B.default.weight.float() @ layer.lora_A.default.weight.float()
    )
    assert torch.equal(written("merged")["model.layers.0.mlp.up_proj.weight"], expected.to(dtype))
    assert {weight.dtype for weight in written("merged").values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained("merged").dtype == dtype


def test_the_trainers_precision_does_not_decide_the_dtype_and_adapters_are_cast_only_when_asked():
    module = adapted(save_decoder("base"))
    module.save_pretrained("alone", merge_lora=False, dtype="bfloat16")
    module.bfloat16().save_pretrained("merged")
    assert {weight.dtype for weight in written("alone", "adapter_model").values()} == {torch.bfloat16}
    assert {weight.dtype for weight in written("merged").values()} == {torch.float32}


class Int8Linear(nn.Linear):
    """Like bitsandbytes' layers, an ``nn.Linear`` whose weight is not the matrix that it multiplies by."""

    def forward(self, inputs):
        return F.linear(inputs, self.weight / 32, self.bias)


def test_a_quantized_base_is_expanded_and_never_quantized_again():
    module = adapted(save_decoder("base", "phi"))
    for layer in (layer.base_layer for layer in module.modules() if hasattr(layer, "lora_A")):
        layer.__class__, layer.weight = Int8Linear, nn.Parameter((layer.weight * 32).to(torch.int8), False)
        layer.bias.data.normal_()
    module.save_pretrained("merged")
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, module(IDS), atol=1e-4, rtol=0
    )


def test_a_layer_that_merging_would_change_is_refused_and_nothing_is_written():
    module = adapted(save_decoder("base"))
    layer = module.net.get_base_model().model.layers[1].mlp.up_proj
    layer.lora_A.default.register_forward_hook(lambda _, __, output: output.tanh() * 9)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj no longer gives .* merge_lora=False"):
        module.save_pretrained("merged")
    assert not Path("merged").exists()


def test_an_adapter_that_the_model_bypasses_stays_without_effect_and_a_wrong_model_is_never_written():
    module = adapted(save_decoder("base"))
    mlp = module.net.get_base_model().model.layers[0].mlp

    class Bypassing(type(mlp)):
        def forward(self, states):
            return self.down_proj(self.act_fn(self.gate_proj(states)) * (states @ self.up_proj.weight.T))

    class HalfBypassing(Bypassing):
        def forward(self, states):
            return super().forward(states) + self.up_proj(states)

    mlp.__class__ = Bypassing
    module.save_pretrained("merged")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(IDS).logits, module(IDS), atol=1e-4, rtol=0)
    mlp.__class__ = HalfBypassing
    with pytest.raises(ValueError, match="no longer gives the logits"):
        module.save_pretrained("wrong")


def test_what_a_folder_could_not_hold_is_refused():
    module = adapted(save_decoder("base"))
    with pytest.raises(ValueError, match="dtype must be one of"):
        module.save_pretrained("out", dtype="int8")
    module.save_pretrained("alone", merge_lora=False)
    with pytest.raises(FileExistsError, match="would add the adapters"):
        module.save_pretrained("alone")
    module.net.get_base_model().model.norm.weight.requires_grad_().data[0] = 1e5
    with pytest.raises(ValueError, match=r"norm\.weight is trained, but is no part of the adapters"):
        module.save_pretrained("out", merge_lora=False)
    with pytest.raises(ValueError, match=r"too large for torch\.float16"):
        module.save_pretrained("out", dtype="float16")
    with pytest.raises(ValueError, match="has changed the frozen weights"):
        adapted("base", {"init_lora_weights": "pissa_niter_2"}).save_pretrained("out", merge_lora=False)
    assert not Path("out").exists()


def save_base(folder="base", **settings):
    """A model that stops on <|eos|> alone, with a template of its own."""
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(folder, TEMPLATES["no_markers"], stops=["<|eos|>"]))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes | settings
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def fitted(steps, dataset=None, options=None, is_tied=False, **data):
    Path("chats.json").write_text(json.dumps([{"messages": CHAT}]))
    module = PretrainedCausalLM(
        save_base(tie_word_embeddings=is_tied), learning_rate=0.05, warmup_steps=1, **options or {}
    )
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, logger=False, **QUIET)
    source = {"path": "chats.json"} if dataset is None else {"dataset": dataset}
    trainer.fit(module, TextDataModule(**source, val_fraction=0, test_fraction=0, **data))
    trainer.save_checkpoint("run.ckpt")
    Path("chats.json").unlink()
    return module


def end_tokens(folder):
    ids = GenerationConfig.from_pretrained(folder).eos_token_id
    return AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ids)


@pytest.mark.parametrize("is_object", [False, True], ids=["file", "dataset"])
def test_every_way_to_export_has_the_datas_tokenizer_template_and_end_token(is_object):
    import datasets

    own = save_tokenizer("own", TEMPLATES["plain"], stops=["<|end|>"])
    module = fitted(1, datasets.Dataset.from_list([{"messages": CHAT}]) if is_object else None, tokenizer_name=own)
    other = TextDataModule(dataset=["a"], val_dataset=["b"], test_fraction=0, tokenizer_name="base")
    L.Trainer(accelerator="cpu", logger=False, **QUIET).validate(module, other, verbose=False)
    module.trainer = None
    module.save_pretrained("0")
    PretrainedCausalLM.load_from_checkpoint("run.ckpt").save_pretrained("1")
    lit_loss("export", "--ckpt_path=run.ckpt", MODEL, "--output=2", "--dtype=bfloat16")
    folders = ["0", "1", "2"]
    if not is_object:  # as version 0.1 saved it
        checkpoint = torch.load("run.ckpt")
        del checkpoint["lit_loss_text_format"]
        torch.save(checkpoint, "old.ckpt")
        lit_loss("export", "--ckpt_path=old.ckpt", MODEL, "--output=3")
        folders.append("3")
    for folder in folders:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.chat_template, tokenizer.eos_token) == (TEMPLATES["plain"], "<|end|>")
        assert end_tokens(folder) == ["<|end|>", "<|eos|>"]
        assert transformers.AutoConfig.from_pretrained(folder).eos_token_id == tokenizer.eos_token_id
    assert AutoModelForCausalLM.from_pretrained("2").dtype == torch.bfloat16
    shutil.rmtree(own)
    with pytest.raises(OSError, match="needs the tokenizer that was trained with"):
        module.save_pretrained("4")


def test_an_answer_stops_at_its_turns_end_in_the_command_the_module_and_transformers():
    Path("own.jinja").write_text(TEMPLATES["own_endings"])
    with pytest.warns(UserWarning, match="does not stop"):
        module = fitted(25, tokenizer_name="base", chat_template="own.jinja")
    Path("own.jinja").unlink()
    asked = ["--chat", "--prompt=ok?", "--temperature=0", "--device=cpu"]
    assert lit_loss("generate", "--ckpt_path=run.ckpt", MODEL, *asked) == "yes\n"
    lit_loss("export", "--ckpt_path=run.ckpt", MODEL, "--output=out")
    assert end_tokens("out") == ["<|eos|>", "<|done|>", "<|call|>"]
    tokenizer = AutoTokenizer.from_pretrained("out")
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt").input_ids
    theirs = AutoModelForCausalLM.from_pretrained("out").generate(prompt, max_new_tokens=20)
    assert tokenizer.decode(theirs[0, prompt.shape[1] :]) == "yes<|done|>"
    assert torch.equal(module.generate(prompt, max_new_tokens=20, temperature=0), theirs)


def test_the_templates_variables_become_its_defaults():
    template = "  {% if brief %}{{ tone['of'] }}{% endif %}" + TEMPLATES["plain"]
    variables = {"brief": True, "tone": {"of": 'it\'s "dry"\n\u00e9'}}
    own = save_tokenizer("own", template)
    fitted(1, tokenizer_name=own, chat_template_kwargs=variables).save_pretrained("out")
    trained, exported = (AutoTokenizer.from_pretrained(folder).apply_chat_template for folder in (own, "out"))
    assert exported(CHAT) == trained(CHAT, **variables) != trained(CHAT)
    assert exported(CHAT, brief=False) == trained(CHAT)


@pytest.mark.filterwarnings("error:.*unexpected adapter keys")
@pytest.mark.parametrize("is_tied", [False, True])
def test_added_tokens_are_exported_with_their_trained_rows_also_without_frozen_weights_and_from_an_adapter(is_tied):
    tokenizer = AutoTokenizer.from_pretrained(save_base())
    tokenizer.add_special_tokens({"eos_token": "<|new|>"})
    tokenizer.chat_template = TEMPLATES["plain"].replace("<|end|>", "<|new|>")
    tokenizer.save_pretrained("own")
    module = fitted(
        2,
        tokenizer_name="own",
        options={"lora": {"r": 2, "task_type": "CAUSAL_LM"}, "save_frozen": False},
        is_tied=is_tied,
    ).eval()
    lit_loss("export", "--ckpt_path=run.ckpt", MODEL, "--output=merged")
    lit_loss("export", "--ckpt_path=run.ckpt", MODEL, "--output=alone", "--adapter")
    PretrainedCausalLM("alone").save_pretrained("again")
    ids = tokenizer.apply_chat_template(CHAT, return_tensors="pt").input_ids
    for folder in ("merged", "again"):
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, module(ids))
        assert end_tokens(folder) == ["<|new|>", "<|eos|>"]
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained("alone")(ids).logits, module(ids))


def save_with_tokens(folder, *tokens):
    tokenizer = AutoTokenizer.from_pretrained(save_base())
    tokenizer.add_tokens(list(tokens))
    tokenizer.save_pretrained(folder)


def test_a_tokenizer_that_was_replaced_is_refused_until_the_trained_one_is_named():
    save_with_tokens("own", "<a>", "<b>")
    fitted(1, tokenizer_name="own")
    Path("own").rename("kept")
    save_with_tokens("own", "<b>", "<a>")
    Path("chats.json").write_text(json.dumps([{"messages": CHAT}]))
    data = ["--data.path=chats.json", "--data.val_path=chats.json", "--data.tokenizer_name=own"]
    for command in (["export", "--output=merged"], ["generate"], ["validate", "--model.model_name=base", *data]):
        assert "other ids" in refusal(command[0], "--ckpt_path=run.ckpt", MODEL, *command[1:])
    lit_loss("export", "--ckpt_path=run.ckpt", MODEL, "--output=merged", "--tokenizer_name=kept")
    assert AutoTokenizer.from_pretrained("merged").get_vocab() == AutoTokenizer.from_pretrained("kept").get_vocab()


def test_a_source_that_has_moved_takes_its_tokenizer_along():
    module = fitted(2, tokenizer_name="base", options={"lora": {"r": 2}, "save_frozen": False}).eval()
    expected, command = module(IDS), ["--ckpt_path=run.ckpt", MODEL]
    answer = lit_loss("generate", *command, "--max_new_tokens=3")
    Path("base").rename("moved")
    assert lit_loss("generate", *command, "--max_new_tokens=3", "--model_name=moved") == answer
    lit_loss("export", *command, "--output=merged", "--model_name=moved")
    PretrainedCausalLM.load_from_checkpoint("run.ckpt", model_name="moved").save_pretrained("by_method")
    for folder in ("merged", "by_method"):
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, expected)
