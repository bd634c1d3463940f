"""PyTorch's flexible and variable-length attention on a card. In a rehearsal, the CPU's way takes their place."""

import random

import pytest
import torch

from lit_loss.data import collate_packed
from lit_loss.functional.attention import flex, varlen
from lit_loss.functional.attention.within import AttentionWithin, by_document
from lit_loss.models import CausalLM, PretrainedCausalLM
from tests.harness.attention import KINDS, assert_same_attention, random_rows, vectors
from tests.harness.devices import IS_REHEARSAL, needs, needs_cuda

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*attention goes document by document")]
BFLOAT16 = 2e-2


def documents_on(device):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(5, 64, (length,), generator=generator).to(device) for length in (150, 1, 33, 90, 7)]


def pack_of(documents):
    batch = collate_packed([document.cpu() for document in documents])
    return [batch[key].to(documents[0].device) for key in ("input_ids", "position_ids")]


def test_flexible_attention_equals_plain_attention_as_kinds_and_lengths_change(device):
    for kind, length in zip(KINDS, (60, 70, 40) if IS_REHEARSAL else (700, 1024, 450), strict=True):
        visibility, visible = random_rows(kind, random.Random(0), length=length, longest=length // 2, device=device)
        parts = vectors(visible, width=32, device=device, dtype=torch.bfloat16)
        assert_same_attention(AttentionWithin(visibility), visible, parts, BFLOAT16)
        assert flex.can_use_flex(parts[0]) == (device.type == "cuda")


@pytest.mark.parametrize("kind", ["causal", "both_ways"])
def test_variable_length_attention_equals_plain_attention(kind, device):
    visibility, visible = random_rows(kind, random.Random(0), length=100, longest=40, device=device)
    parts = vectors(visible, width=32, device=device, dtype=torch.bfloat16)
    assert_same_attention(by_document(visibility), visible, parts, BFLOAT16)
    has_kernel = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    assert varlen.can_use_varlen(*parts, is_causal=kind == "causal") == has_kernel


@needs_cuda
def test_the_shipped_transformer_never_waits_for_the_card(device):
    net, documents = CausalLM(vocab_size=64, width=128, layers=1, heads=4).net.to(device), documents_on(device)
    ids, positions = pack_of(documents)
    with torch.autocast(device.type, torch.bfloat16):
        expected = torch.cat([net(document[None]) for document in documents], 1)
        net(ids, position_ids=positions).sum().backward()  # which tries the kernel and compiles it
        torch.cuda.set_sync_debug_mode("error")
        try:
            (found := net(ids, position_ids=positions)).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert (found - expected).norm() < BFLOAT16 * expected.norm()


@needs("transformers")
@pytest.mark.parametrize("window", [None, 16])
def test_a_checkpointed_decoder_with_grouped_queries_trains_on_a_pack_as_on_its_documents(window, device, tmp_path):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    config = transformers.MistralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, sliding_window=window)
    torch.manual_seed(0)
    transformers.MistralForCausalLM(config).save_pretrained(tmp_path)
    module, documents = PretrainedCausalLM(tmp_path, gradient_checkpointing=True).to(device), documents_on(device)
    ids, positions = pack_of(documents)
    with torch.autocast(device.type, torch.bfloat16):
        both = module(ids, position_ids=positions), torch.cat([module(document[None]) for document in documents], 1)
    upstream, layer = torch.randn_like(both[0]), module.net.model.layers[0].self_attn
    weights = [layer.q_proj.weight, layer.k_proj.weight, layer.v_proj.weight]
    for found, expected in zip(*([out, *torch.autograd.grad(out, weights, upstream)] for out in both), strict=True):
        assert (found - expected).norm() < 2 * BFLOAT16 * expected.norm()
