"""Attention within documents, against plain attention under a mask that is written out pair by pair."""

import random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_mask, flex_attention

from lit_loss.functional.attention import flex, varlen
from lit_loss.functional.attention.ragged import Documents
from lit_loss.functional.attention.trial import TriedKernel
from lit_loss.functional.attention.within import AttentionWithin, by_document
from tests.harness.attention import KINDS, assert_same_attention, plain_attention, random_rows, vectors

needs_varlen = pytest.mark.skipif("window_size" not in varlen._keywords(), reason="needs torch 2.11")


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_plain_attention_for_any_documents_and_padding(kind):
    for seed in range(12):
        visibility, visible = random_rows(kind, random.Random(seed), length=40, longest=seed * 4 + 1)
        assert_same_attention(AttentionWithin(visibility), visible, vectors(visible, dtype=torch.float64), 1e-12)


def test_rows_of_nothing_but_padding_give_finite_gradients():
    visibility, visible = random_rows("both_ways", random.Random(0), length=8, longest=3)
    visibility.documents.fill_(-1)
    parts = vectors(visible)
    assert all(g.isfinite().all() for g in torch.autograd.grad(AttentionWithin(visibility)(*parts).sum(), parts))


@pytest.mark.parametrize("kind", ["causal", "blocks"])
def test_it_compiles_into_one_graph_for_any_documents(kind):
    compiled = torch.compile(lambda seen, *parts: AttentionWithin(seen)(*parts), backend="aot_eager", fullgraph=True)
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        visibility, visible = random_rows(kind, random.Random(seed), length=20, longest=7)
        with torch.compiler.set_stance(stance):
            assert_same_attention(lambda *parts, seen=visibility: compiled(seen, *parts), visible, vectors(visible))


@pytest.mark.parametrize("kind", KINDS)
def test_flexible_attention_is_told_of_every_visible_pair_and_of_few_others(kind):
    """The kernel skips tiles that are not listed, and applies the rule only in those that are listed as partial."""
    for seed, longest in enumerate([5, 60, 700, 700]):
        visibility, visible = random_rows(kind, random.Random(seed), length=900, longest=longest, has_gaps=seed < 3)
        mask, length = flex.tile_mask(visibility), visible.shape[-1]
        partial = listed_pairs(mask.kv_num_blocks, mask.kv_indices, length)
        whole = listed_pairs(mask.full_kv_num_blocks, mask.full_kv_indices, length)
        assert torch.equal(whole | (partial & create_mask(mask.mask_mod, 2, 1, length, length, "cpu")), visible)
        assert not (whole & partial).any()
        assert torch.equal(listed_pairs(mask.q_num_blocks, mask.q_indices, length).mT, partial)
        assert whole.any() if seed == 3 else longest > 60 or partial.float().mean() < 0.45


def listed_pairs(counts, indices, length):
    is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
    tiles = torch.zeros_like(is_listed).scatter(3, indices.long(), is_listed)
    return tiles.repeat_interleave(flex.TILE, 2).repeat_interleave(flex.TILE, 3)[..., :length, :length]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flexible_attention_takes_the_tiles():
    visibility, visible = random_rows("blocks", random.Random(0), length=100, longest=30)
    parts = [part.detach() for part in vectors(visible)]  # it has no backward pass on a CPU
    found = flex_attention(*parts, block_mask=flex.tile_mask(visibility))
    torch.testing.assert_close(found, plain_attention(visible, *parts))


def test_flexible_attention_never_runs_uncompiled_which_would_make_all_scores():
    def counting(graph, _):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    visibility, visible = random_rows("causal", random.Random(0), length=20, longest=9)
    attention, parts, calls = flex.flexible_attention(visibility), [part.detach() for part in vectors(visible)], []
    compiled = torch.compile(flex._attention, fullgraph=True, backend=counting)  # Inductor would take a minute
    with patch.object(flex, "_compiled", lambda: compiled), torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(attention(*parts), plain_attention(visible, *parts))
    assert calls == [1]
    # This is what torch.compile returns under TORCHDYNAMO_DISABLE=1.
    with patch.object(flex, "_compiled", lambda: flex._attention), pytest.raises(RuntimeError, match="switched off"):
        attention(*parts)


@pytest.mark.parametrize("kind", KINDS)
def test_the_tiles_are_found_without_reading_the_device(kind):
    visibility, visible = random_rows(kind, random.Random(0), length=300, longest=30, device="meta")
    mask = flex.tile_mask(visibility)
    assert (mask.shape, mask.kv_indices.device.type) == (visible.shape, "meta")


@needs_varlen
@pytest.mark.parametrize("kind", ["causal", "both_ways"])
def test_variable_length_attention_gets_each_documents_tokens_and_length(kind):
    """torch has the kernel only for CUDA, so a CPU runs what its documentation says that it computes."""

    def as_documented(query, key, value, of_queries, of_keys, longest, _, *, scale, window_size, enable_gqa=False):
        assert (of_queries.dtype, longest, of_queries[-1]) == (torch.int32, of_keys.diff().max(), len(query))
        documents = zip(
            *(part.transpose(0, 1).split(of_keys.diff().tolist(), 1) for part in (query, key, value)), strict=True
        )
        options = {"is_causal": window_size == (-1, 0), "scale": scale, "enable_gqa": enable_gqa}
        return torch.cat([F.scaled_dot_product_attention(*d, **options) for d in documents], 1).transpose(0, 1)

    visibility, visible = random_rows(kind, random.Random(0), length=40, longest=9)
    documents, is_causal = Documents(visibility.documents), kind == "causal"

    def attention(*parts):
        return varlen.varlen_attention(documents, *parts, is_causal=is_causal)

    with patch("torch.nn.attention.varlen.varlen_attn", as_documented):
        assert_same_attention(attention, visible, vectors(visible, key_heads=2))
    # The real function takes these arguments too, forward and backward.
    documents = Documents(visibility.documents)
    documents.device, parts = torch.device("meta"), vectors(visible, key_heads=2, device="meta", dtype=torch.bfloat16)
    assert [g.shape for g in torch.autograd.grad(attention(*parts).sum(), parts)] == [part.shape for part in parts]


def _leaks(visibility):
    return lambda *parts: F.scaled_dot_product_attention(*parts, is_causal=visibility.is_causal)


def _has_wrong_gradient(visibility):
    return lambda query, key, value: by_document(visibility)(query, 2 * key - key.detach(), value)


def _leaks_once_the_length_changes(visibility):
    return (by_document if visibility.documents.shape[1] < 4 * flex.TILE else _leaks)(visibility)


@pytest.mark.parametrize(
    "faulty", [_leaks, _has_wrong_gradient, _leaks_once_the_length_changes, flex.flexible_attention]
)
def test_a_kernel_that_fails_its_trial_is_given_up_with_one_warning(faulty):
    query = torch.zeros(1, 2, 1, 16, dtype=torch.bfloat16)
    with torch.inference_mode():
        assert TriedKernel("kernel", by_document).works_on(query, query, is_causal=True)
    kernel = TriedKernel("kernel", faulty)
    with pytest.warns(UserWarning, match="document by document") as caught:
        assert not any(kernel.works_on(query, query, is_causal=is_causal) for is_causal in (True, False))
    assert sum("document by document" in str(warning.message) for warning in caught) == 1
