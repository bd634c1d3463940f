"""Hugging Face models under tensor and sequence parallelism, against transformers' own loss on one batch."""

import random

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from lit_loss.data import collate_packed, collate_padded
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM, PretrainedMaskedLM
from tests.harness.command import lit_loss
from tests.harness.diffusion import left_padded, packed, right_padded
from tests.harness.exactness import assert_exact, relative_error
from tests.harness.layouts import DATA_SEQUENCE, ONE_DEVICE, SEQUENCE, TENSOR, TENSOR_SEQUENCE, on
from tests.harness.pretrained import save_decoder, save_encoder
from tests.harness.runs import assert_all_raise, evaluate, fit, flat_weights, loader_of, run
from tests.harness.tasks import ragged_row, ragged_shards, row_of
from tests.models.test_pretrained import LORA, Pretrained

GATHERS = "every rank holds all the activations"
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 4, "intermediate_size": 8, "initializer_range": 0.3}
# The ranks do not divide the vocabulary, and rows hold the padding token, whose embedding is not trained.
_TOKENS = {"vocab_size": 21, "pad_token_id": 8, "bos_token_id": 2, "eos_token_id": 3}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "one_key_head": ("mistral", {"num_key_value_heads": 1, "sliding_window": 3}),
    "three_heads": ("llama", {"hidden_size": 12, "num_attention_heads": 3, "num_key_value_heads": 3}),
    "soft_caps": ("gemma2", {"sliding_window": 3, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "sinks": ("gpt_oss", _EXPERTS | {"sliding_window": 3}),
    "head_norms": ("qwen3", {}),
    "fused_qkv": ("phi3", {}),
    "experts": ("mixtral", _EXPERTS),
    "convolutions": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "by_column": ("llama4_text", {"intermediate_size_mlp": 8, "num_local_experts": 2}),
    "dynamic_rope": (
        "llama",
        {"max_position_embeddings": 4, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}},
    ),
}


def saved(folder, kind):
    architecture, settings = MODELS[kind]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **_SIZES | _TOKENS | settings)
        net = AutoModelForCausalLM.from_config(config)
        for parameter in net.parameters():  # biases and norms too
            parameter += 0.1 * torch.randn_like(parameter)
    net.save_pretrained(folder)
    return str(folder)


def assert_same_update(layout, task, shards):
    """As on one device, where other tests compare with transformers."""
    (alone,) = fit(ONE_DEVICE, task, [[batch for shard in shards for batch in shard]], accumulate_grad_batches=9)
    old, new = fit(layout, task, shards, accumulate_grad_batches=9)[0].weights
    assert relative_error(new - old, alone.weights[1] - alone.weights[0]) < 1e-5


@pytest.mark.fsdp
@pytest.mark.parametrize(
    ("layout", "collate", "options"),
    [
        (TENSOR, collate_packed, {"gradient_checkpointing": True}),
        (SEQUENCE, left_padded, {"fused_head": False}),
        (TENSOR_SEQUENCE, packed, {"fused_head": False}),
    ],
    ids=["tensor", "sequence", "both"],
)
def test_a_decoder_is_exact(layout, collate, options, tmp_path):
    task, shards = Pretrained(saved(tmp_path, "tied"), collate, options), ragged_shards(1, 2)
    outcome = assert_exact(layout, task, shards, 2, validation=shards)[0]
    assert not outcome.warned(GATHERS)
    net = task.network().double()
    torch.nn.utils.vector_to_parameters(outcome.weights[-1], net.parameters())
    expected = task.objective(net, [row for batch in shards[0] for row in batch]).item()
    assert outcome.validations[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


@on(TENSOR)
@pytest.mark.parametrize("kind", ["three_heads", "soft_caps", "fused_qkv"])
def test_each_kind_of_layer_is_split_exactly(layout, kind, tmp_path):
    outcome = assert_exact(layout, Pretrained(saved(tmp_path, kind)), ragged_shards(1, 2), 2)[0]
    assert outcome.warned(GATHERS) == (kind == "three_heads")


@on(SEQUENCE)
@pytest.mark.parametrize("kind", ["one_key_head", "soft_caps", "sinks"])
def test_each_kind_of_attention_is_exact_across_slices(layout, kind, tmp_path):
    task = Pretrained(saved(tmp_path, kind), packed, {"gradient_checkpointing": True})
    assert_exact(layout, task, ragged_shards(1, 2), 2)


@on(DATA_SEQUENCE)
def test_experts_and_their_routers_loss_are_exact_on_uneven_ranks(layout, tmp_path):
    outcomes = assert_exact(layout, Pretrained(saved(tmp_path, "experts"), left_padded), ragged_shards(2, [2, 1]), 2)
    assert "train_router" in outcomes[0].updates[0]


@on(SEQUENCE)
def test_rotary_frequencies_that_follow_the_length_follow_that_of_the_whole_row(layout, tmp_path):
    shards = [[[row_of(12, random.Random(0), prompt=1)]]]
    assert_exact(layout, Pretrained(saved(tmp_path, "dynamic_rope"), collate_padded), shards, 1)


@pytest.mark.fsdp
@pytest.mark.parametrize(
    ("layout", "kind", "lora"),
    [
        (TENSOR, "head_norms", LORA),
        (TENSOR, "one_key_head", LORA | {"target_modules": ["k_proj", "o_proj", "embed_tokens", "lm_head"]}),
    ],
    ids=["every_layer", "gathered_and_vocabulary"],
)
def test_lora_is_exact(layout, kind, lora, tmp_path):
    assert_same_update(layout, Pretrained(saved(tmp_path, kind), options={"lora": lora}), ragged_shards(1, 2))


@on(TENSOR_SEQUENCE)
def test_a_split_model_generates_and_its_checkpoint_resumes_and_exports(layout, tmp_path):
    task, (batches,) = Pretrained(save_decoder(tmp_path / "source", "mixtral")), ragged_shards(1, 2)
    checkpoint, prompt = tmp_path / "one.ckpt", torch.tensor([[5, 6, 7]])

    def train(trainer, _):
        module = task.module()
        trainer.fit(module, loader_of(map(task.collate, batches)))
        trainer.save_checkpoint(checkpoint)
        return module.generate(prompt, max_new_tokens=4, temperature=0)

    def resume(trainer, _):
        trainer.fit(task.module(), loader_of(map(task.collate, batches)), ckpt_path=checkpoint)

    stopped = run(layout, train, use_distributed_sampler=False, max_steps=1)[0]
    resumed = run(layout, resume, use_distributed_sampler=False)[0]
    (unbroken,) = fit(ONE_DEVICE, task, [batches])
    assert relative_error(resumed.weights[-1], unbroken.weights[-1]) < 1e-5
    lit_loss(
        "export",
        "--model=lit_loss.models.PretrainedCausalLM",
        f"--ckpt_path={checkpoint}",
        f"--output={tmp_path / 'export'}",
    )
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert torch.equal(flat_weights(exported), stopped.weights[-1])
    expected = exported.generate(prompt, max_new_tokens=4, do_sample=False)
    assert torch.equal(stopped.result[:, : expected.shape[1]], expected)


@on(SEQUENCE)
@pytest.mark.parametrize(("architecture", "collate"), [("roberta", collate_padded), ("modernbert", collate_packed)])
def test_an_encoder_is_exact_across_slices(layout, architecture, collate, tmp_path):
    folder = save_encoder(tmp_path, architecture)
    task = Pretrained(folder, collate)
    task.build = lambda: AutoModelForMaskedLM.from_pretrained(folder).eval()
    task.objective = lambda net, rows: net(**right_padded(rows)).loss
    task.module = lambda: with_sgd(PretrainedMaskedLM(folder), task.learning_rate)

    def without_padding_token(rng):
        row = ragged_row(rng)
        return row | {"input_ids": row["input_ids"] + 2}

    assert_exact(layout, task, ragged_shards(1, 2, make_row=without_padding_token), 2)


@on(SEQUENCE)
def test_a_denoiser_gives_the_same_loss_across_slices(layout, tmp_path):
    folder, shards = save_encoder(tmp_path), ragged_shards(1, 2)
    task = Pretrained(folder)
    task.module = lambda: PretrainedDiffusionLM(folder)
    shards = [[[{"input_ids": row["input_ids"] + 5} for row in batch] for batch in shards[0]]]
    found, expected = (evaluate(each, task, shards)[0].result["val_loss"] for each in (layout, ONE_DEVICE))
    assert found == pytest.approx(expected, rel=1e-5)


def with_sgd(module, learning_rate):
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), learning_rate)
    return module


@pytest.mark.fsdp
@pytest.mark.parametrize(
    ("layout", "kind", "options", "cause"),
    [
        (TENSOR, "gpt2", {}, "no `tp_plan`"),
        (TENSOR, "tied", {"lora": LORA | {"use_dora": True}}, "DoRA"),
        (SEQUENCE, "three_heads", {}, "Choose one of 1, 3."),
        (SEQUENCE, "convolutions", {}, "the logits changed"),
        (SEQUENCE, "bloom", {}, "reads the attention mask itself"),
        (SEQUENCE, "by_column", {}, "by their column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_split_is_refused_on_a_skeleton(layout, kind, options, cause, tmp_path):
    folder = saved(tmp_path, kind) if kind in MODELS else save_decoder(tmp_path, kind)

    def script(trainer, _):
        trainer.fit(PretrainedCausalLM(folder, **options).to("meta"), loader_of([]))

    assert_all_raise(run(layout, script, may_fail=True), ValueError, cause)


@on(TENSOR)
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_norm_over_each_head_is_exact_even_if_the_plan_forgets_it(layout, is_wrong, tmp_path):
    task = Pretrained(saved(tmp_path, "head_norms"))
    build = task.module

    def with_wrong_plan():
        module = build()
        del module.net.tp_plan["model.layers.*.self_attn.q_norm"]
        return module

    task.module = with_wrong_plan if is_wrong else build
    assert assert_exact(layout, task, ragged_shards(1, 1), 1)[0].warned(GATHERS) == is_wrong


@on(DATA_SEQUENCE)
def test_other_inputs_than_text_on_one_rank_are_refused_on_all(layout, tmp_path):
    folder = save_decoder(tmp_path, "gpt2")

    def script(trainer, rank):
        batch = collate_padded([[5, 6, 7]])
        others = {"token_type_ids": torch.ones_like(batch["input_ids"])} if rank else {}
        trainer.fit(PretrainedCausalLM(folder), loader_of([batch | others]))

    outcomes = run(layout, script, may_fail=True, use_distributed_sampler=False)
    assert_all_raise(outcomes, ValueError, "`token_type_ids`", "sequence_parallel_size")


@on(TENSOR, SEQUENCE)
def test_a_loss_with_a_further_term_is_refused(layout, tmp_path):
    folder = saved(tmp_path, "tied")

    def script(trainer, _):
        module = PretrainedCausalLM(folder)
        stock = module.net.loss_function
        module.net.loss_function = lambda logits, **rest: stock(logits, **rest) + logits.logsumexp(-1).square().mean()
        trainer.fit(module, loader_of([collate_padded([[5, 6, 7]])]))

    assert_all_raise(run(layout, script, may_fail=True), ValueError, "loss of its own")


@on(TENSOR)
def test_split_layers_are_compiled_for_fixed_shapes(layout, tmp_path):
    """Tracing them for shapes that vary ends in a RecursionError, after half a minute."""
    folder = saved(tmp_path, "tied")

    def script(trainer, _):
        asked = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "compile", lambda function, **options: asked.append(options) or function)
            trainer.fit(PretrainedCausalLM(folder, compile=True), loader_of([collate_padded([[5, 6, 7]])]))
        return asked

    assert run(layout, script)[0].result == [{"dynamic": False}] * 2
