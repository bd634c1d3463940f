"""A causal model as a diffusion model, against transformers' own on one row and one block at a time."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_loss.data import collate_packed, collate_padded
from lit_loss.models import PretrainedDiffusionLM
from tests.harness.converted import END, LORA, NEW_MASK, WINDOWS, Converted, Reference, save_maskless
from tests.harness.diffusion import assert_exact_with_noise, left_padded, packed, right_padded
from tests.harness.layouts import DDP, ENGINES, FSDP, ONE_DEVICE, SEQUENCE, TENSOR, ZERO_3, on
from tests.harness.pretrained import save_encoder
from tests.harness.runs import assert_all_raise, fit, loader_of, run
from tests.harness.tasks import ragged_shards, row_of
from tests.harness.tiny import save_tiny

BLOCKS = {"block_size": 3, "shift_logits": True, "end_token_id": END}
UNPROBED = {"probe_denoiser": False}  # the probe takes many passes, so it runs once for each way to hold the weights
both_ways_and_by_blocks = pytest.mark.parametrize("options", [{}, BLOCKS], ids=["both_ways", "blocks"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_maskless(tmp_path_factory.mktemp("decoder"), tie_word_embeddings=True, **WINDOWS)


@on(*ENGINES)
@both_ways_and_by_blocks
def test_packs_are_exact_on_every_engine(layout, options, folder):
    reads_files = options and layout in (ZERO_3, FSDP)  # each rank its own shards
    arguments = {} if reads_files or layout is ONE_DEVICE else UNPROBED
    task = Converted(options, packed, folder=folder, arguments=arguments, is_copied=not reads_files)
    assert_exact_with_noise(layout, task, ragged_shards(layout.ranks, [2, 1]), 2)


@pytest.mark.parametrize(
    ("options", "collate", "arguments"),
    [
        ({"shift_logits": True}, left_padded, {}),
        ({"block_size": 2, "end_token_id": END}, left_padded, {"fused_head": False}),
        ({"canvas_length": 12, "end_token_id": END}, right_padded, {"attn_implementation": "eager"}),
    ],
    ids=["shifted", "unshifted_blocks", "canvas"],
)
def test_padded_rows_are_exact(options, collate, arguments, folder):
    task = Converted(options, collate, folder=folder, arguments=arguments)
    assert_exact_with_noise(ONE_DEVICE, task, ragged_shards(1, 2), 2)


@on(DDP, ZERO_3, FSDP)
def test_lora_trains_the_masks_row_exactly(layout, folder):
    lora = LORA | {"target_modules": ["q_proj", "down_proj"]}
    task = Converted(BLOCKS, packed, folder=folder, arguments={"lora": lora, "gradient_checkpointing": True} | UNPROBED)
    assert_exact_with_noise(layout, task, ragged_shards(2, [2, 1]), 2)


@on(TENSOR, SEQUENCE)
@both_ways_and_by_blocks
def test_split_layers_and_rows_are_exact(layout, options, folder):
    collate, arguments = packed if options else left_padded, {} if options and layout is TENSOR else UNPROBED
    task = Converted(options, collate, folder=folder, arguments=arguments, is_copied=not options or layout is SEQUENCE)
    assert_exact_with_noise(layout, task, ragged_shards(1, 2), 2)


@on(ONE_DEVICE, SEQUENCE)
@both_ways_and_by_blocks
def test_long_packs_go_by_document_and_are_exact(layout, options, folder):
    rng, options = random.Random(0), options and options | {"block_size": 16}
    rows = [row_of(length, rng) for length in (50, 47, 9, 60, 1, 33, 58)]
    arguments = {"gradient_checkpointing": True} | UNPROBED
    task = Converted(options, collate_packed, folder=folder, arguments=arguments, is_copied=True)
    assert task.module()._reads_visibility()
    assert_exact_with_noise(layout, task, [[rows]], 1)


@pytest.mark.parametrize("length", [9, 300])
def test_a_row_without_a_mask_is_read_both_ways(length, folder):
    ids, positions = torch.arange(length)[None] % 50, torch.arange(length)[None]
    reference = Reference(AutoModelForCausalLM.from_pretrained(folder))
    expected = reference(ids, torch.ones(1, 1, length, length, dtype=torch.bool), positions)
    torch.testing.assert_close(PretrainedDiffusionLM(folder)(ids), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {}),  # learned positions
        ("llama", {"sliding_window": 3}),  # a window that it ignores
        ("mistral", {}),  # a window in every layer
        ("gpt_oss", {}),  # windows in some, sinks and experts
        ("gptj", {}),  # attention of its own
        ("llama4_text", {"attention_chunk_size": 4, "floor_scale": 64}),
    ],
)
def test_blocks_of_one_with_shifted_logits_give_the_causal_likelihood(architecture, settings, tmp_path):
    folder = save_tiny(tmp_path, architecture, **settings)
    own = AutoModelForCausalLM.from_pretrained(folder)
    module = PretrainedDiffusionLM(folder, block_size=1, shift_logits=True, mask_token_id=NEW_MASK, **UNPROBED)
    rows = [torch.randint(5, 50, (length,), generator=torch.Generator().manual_seed(0)) for length in (14, 6)]
    found = module.log_likelihood(**left_padded([{"input_ids": ids, "labels": ids} for ids in rows]), draws=1).value
    for ids, value in zip(rows, found, strict=True):
        log_probs = own(ids[None]).logits[0, :-1, :NEW_MASK].log_softmax(-1)
        assert value.item() == pytest.approx(log_probs.gather(1, ids[1:, None]).sum().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "arguments", "cause"),
    [
        ("mamba", {}, "carry a state from left to right"),
        ("bloom", {}, "as ALiBi"),
        ("gpt_neo", {"dtype": "bfloat16"}, "a built-in causal mask"),
        ("llama", {"attn_implementation": "flex_attention"}, 'set it to "sdpa"'),
    ],
)
def test_a_model_that_cannot_look_right_is_refused_with_the_cause(architecture, arguments, cause, tmp_path):
    shallow = {"num_layers": 2, "attention_types": [[["global", "local"], 1]]} if architecture == "gpt_neo" else {}
    with pytest.raises(ValueError, match=cause):
        PretrainedDiffusionLM(save_tiny(tmp_path, architecture, **shallow), **arguments)


def test_an_unknown_encoder_is_not_taken_for_a_decoder(tmp_path):
    with pytest.raises(ValueError, match="no causal model"):
        PretrainedDiffusionLM(save_encoder(tmp_path, "electra"))


def test_rows_beyond_the_column_at_which_llama_4_scales_are_refused(tmp_path):
    module = PretrainedDiffusionLM(save_tiny(tmp_path, "llama4_text", floor_scale=101), block_size=2)
    assert module.log_likelihood(torch.full((1, 50), 7), draws=1).value.isfinite()
    with pytest.raises(ValueError, match="Beyond 100 columns"):
        module.log_likelihood(torch.full((1, 51), 7), draws=1)


def test_experts_are_exact_and_their_missing_loss_is_warned_of(tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    task = Converted(BLOCKS, packed, folder=save_maskless(tmp_path, "mixtral", **experts))
    (outcome,) = assert_exact_with_noise(ONE_DEVICE, task, ragged_shards(1, 2), 2)
    assert outcome.warned("set router_loss_weight=0")
    task.arguments = {"router_loss_weight": 0} | UNPROBED
    assert not fit(ONE_DEVICE, task, ragged_shards(1, 1))[0].warned("load-balancing")
    with pytest.raises(ValueError, match="Set router_loss_weight to 0"):
        PretrainedDiffusionLM(task.folder, router_loss_weight=0.01)


def test_images_are_refused_and_not_dropped(tmp_path):
    module = PretrainedDiffusionLM(save_tiny(tmp_path, "llava"))
    loader = loader_of([collate_padded([[7, 8, 9]]) | {"pixel_values": torch.zeros(1, 3, 16, 16)}])
    outcomes = run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, loader), may_fail=True)
    assert_all_raise(outcomes, ValueError, "reads only text")
