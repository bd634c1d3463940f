"""One architecture of each kind that the sweep finds, against its own loss on single rows."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from lit_loss.data import collate_packed
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM
from lit_loss.network import isolation
from tests.harness.architectures import (
    EXACT,
    REFUSED,
    collated,
    finding_of,
    findings_of,
    own_loss_and_gradient,
    text_rows,
)
from tests.harness.layouts import FSDP, ONE_DEVICE, ZERO_3, on
from tests.harness.pretrained import save_encoder
from tests.harness.runs import assert_all_raise, loader_of, run
from tests.harness.tiny import save_tiny


def assert_finding(finding, cause):
    """It is exact if there is no cause, and otherwise refused with it."""
    assert finding.outcome == (EXACT if cause is None else REFUSED), finding
    assert cause is None or cause in finding.detail


@pytest.mark.parametrize(
    ("architecture", "settings", "if_padded", "if_packed"),
    [
        ("mamba", {}, None, "don't pack"),  # carries a state through padding
        ("bart", {}, None, "don't pack"),  # ignores positions, and its own loss does not shift
        ("roberta", {}, None, None),  # counts positions from its padding's id
        ("jetmoe", {}, None, None),  # has another name for the routers' weight
        ("llama4_text", {}, None, "at most 15 tokens"),  # has a weight for the routers that it does not use
        ("bert", {"is_decoder": False}, "is not causal", "is not causal"),
        ("bamba", {"z_loss_coefficient": 0.1}, "loss of its own", "loss of its own"),
    ],
)
def test_each_kind_is_exact_or_refused_with_its_cause(architecture, settings, if_padded, if_packed, tmp_path):
    folder, rows = save_tiny(tmp_path, architecture, **settings), text_rows()
    found = findings_of(folder, rows, own_loss_and_gradient(folder, rows), ("left", "packed"))
    assert_finding(found["left"], if_padded)
    assert_finding(found["packed"], if_packed)


def test_experts_with_a_capacity_are_refused_unless_each_row_is_alone(tmp_path, monkeypatch):
    def with_capacity(block, hidden):
        tokens = hidden.flatten(0, 1)
        _, weights, chosen = block.gate(tokens)
        place_in_queue = torch.nn.functional.one_hot(chosen).sum(1).cumsum(0).gather(1, chosen)
        return block.experts(tokens, chosen, weights * (place_in_queue <= 6)).view_as(hidden)

    monkeypatch.setattr(MixtralSparseMoeBlock, "forward", with_capacity)
    folder, rows = save_tiny(tmp_path, "mixtral", router_aux_loss_coef=0.0), text_rows()
    expected = own_loss_and_gradient(folder, rows)
    assert_finding(finding_of(folder, [collated(rows, "right")], expected), "one row in each microbatch")
    assert_finding(finding_of(folder, rows, expected), None)


def test_the_routers_and_the_soft_cap_are_found_in_a_nested_config(tmp_path):
    capped = save_tiny(tmp_path / "capped", "gemma4", text_config={"final_logit_softcapping": 2.0})
    routed = save_tiny(tmp_path / "routed", "qwen3_vl_moe", text_config={"router_aux_loss_coef": 0.5})
    module, rows = PretrainedCausalLM(capped), text_rows()
    assert (module.head_softcap, module.output_head()) == (2.0, module.net.lm_head)
    assert PretrainedCausalLM(routed).router_loss_weight == 0.5
    for folder in (capped, routed):
        assert_finding(findings_of(folder, rows, own_loss_and_gradient(folder, rows), ["left"])["left"], None)


def test_changing_rotary_positions_are_found_in_a_nested_config_by_layer_type(tmp_path):
    module = PretrainedCausalLM(save_tiny(tmp_path, "gemma3"))
    rope = module.net.config.text_config.rope_parameters["full_attention"]
    rope |= {"rope_type": "longrope", "original_max_position_embeddings": 4}
    with pytest.warns(UserWarning, match="batch mates"):
        module.loss_counts(text_rows()[0])


def test_a_model_that_drops_keys_is_exact_up_to_its_window_and_warns_beyond(tmp_path, recwarn):
    module = PretrainedCausalLM(save_tiny(tmp_path, "doge", keep_window_size=6), router_loss_weight=0.0)
    ids = torch.tensor([[3, 4] * 5])
    pack = {"input_ids": ids, "position_ids": torch.tensor([[*range(4), *range(6)]])}
    module.loss_counts(pack)
    assert not [warning for warning in recwarn if "batch mates" in str(warning.message)]
    torch.testing.assert_close(module(**pack)[:, 4:], module.net(ids[:, 4:]).logits)
    with pytest.warns(UserWarning, match="Beyond 6 tokens .* drops keys"):
        module.loss_counts({"input_ids": ids})


def test_experts_under_autocast_compute_as_in_transformers(tmp_path):
    """Its grouped matrix product is not autocast, so experts keep their weights' float32. Its eager loop is."""
    folder, ids = save_tiny(tmp_path, "mixtral"), text_rows()[0]["input_ids"]
    usual, eager = (
        AutoModelForCausalLM.from_pretrained(folder, **options) for options in ({}, {"experts_implementation": "eager"})
    )
    module = PretrainedCausalLM(folder)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(module(ids), usual(ids).logits)
        assert not torch.equal(module(ids), eager(ids).logits)


def packs_of(*lengths):
    """For each length, a pack of documents of 10 tokens."""
    return [collated(text_rows([10] * (length // 10)), "packed") for length in lengths]


def test_llama_4_is_refused_in_a_pack_of_10000_tokens_also_in_half_precision(tmp_path):
    folder = save_tiny(tmp_path, "llama4_text", floor_scale=8192, attention_chunk_size=8192)
    validate = lambda trainer, _: trainer.validate(PretrainedCausalLM(folder), loader_of(packs_of(10_000)))  # noqa: E731
    outcomes = run(ONE_DEVICE, validate, precision="bf16-mixed", may_fail=True)
    assert_all_raise(outcomes, ValueError, "at most 8191 tokens")


@on(ZERO_3, FSDP)
@pytest.mark.parametrize("longest", [30, 60])
def test_the_probe_finds_what_depends_on_the_column_when_one_rank_meets_a_longer_pack(layout, longest, tmp_path):
    folder = save_tiny(tmp_path, "llama4_text", floor_scale=40, attention_chunk_size=64)
    # The second rank has no positions at first, and never the longest pack.
    batches = [packs_of(20, longest), [collated(text_rows(), "right"), *packs_of(20)]]

    def script(trainer, rank):
        with pytest.MonkeyPatch.context() as patch:  # as for a model whose config says nothing of it
            patch.setattr(isolation, "_declared_column_limit", lambda _: None)
            trainer.fit(PretrainedCausalLM(folder), loader_of(batches[rank]))

    outcomes = run(layout, script, use_distributed_sampler=False, may_fail=longest > 40)
    assert [outcome.global_step for outcome in outcomes] == [1 if longest > 40 else 2] * 2, outcomes[0].traceback
    if longest > 40:
        assert_all_raise(outcomes, ValueError, "at most 35 tokens")


@pytest.mark.parametrize("block_size", [None, 2])
def test_a_denoiser_that_depends_on_the_column_is_refused(block_size, tmp_path):
    module = PretrainedDiffusionLM(save_encoder(tmp_path), block_size=block_size)

    def shifted_from_column_14(_, __, vectors):
        return vectors + (torch.arange(vectors.shape[1]) % 30 >= 14)[:, None] * torch.arange(vectors.shape[2])

    module.net.get_input_embeddings().register_forward_hook(shifted_from_column_14)
    loader = loader_of([collate_packed([list(range(7, 17))] * 3)])
    outcomes = run(ONE_DEVICE, lambda trainer, _: trainer.fit(module, loader), may_fail=True)
    assert_all_raise(outcomes, ValueError, "at most 14 tokens")
