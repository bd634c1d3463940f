"""Rows that are long enough for attention to go document by document, against each document alone."""

import copy
import gc
import json
import pickle
import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from benchmarks import long_packs
from lit_loss.data import collate_packed, collate_padded
from lit_loss.functional.attention.ragged import Documents
from lit_loss.functional.attention.visibility import LONGEST_MASKED_ROW
from lit_loss.models import CausalLM, DiffusionLM, PretrainedCausalLM, PretrainedDiffusionLM, PretrainedMaskedLM
from lit_loss.network import FrozenReference
from tests.harness.attention import LargestTensor, random_pack
from tests.harness.diffusion import packed
from tests.harness.exactness import assert_exact, relative_error
from tests.harness.layouts import ONE_DEVICE, SEQUENCE, TENSOR, on
from tests.harness.meta import step_on_meta
from tests.harness.pretrained import save_decoder, save_encoder
from tests.harness.runs import loader_of, run
from tests.harness.tasks import row_of
from tests.harness.tiny import save_tiny
from tests.models.test_pretrained import LORA, Pretrained
from tests.models.test_pretrained_parallel import saved

LENGTH = 400
SMALL = {"vocab_size": 32, "width": 16, "heads": 2}


def long_pack(longest=24):
    documents, positions, kept = random_pack(random.Random(0), length=LENGTH, longest=longest)
    ids = torch.randint(9, 20, positions.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": kept.long(), "position_ids": positions}, documents


def long_documents(lengths=(20, 1, 17, 33, 5, 18) * 4):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(9, 20, (length,), generator=generator) for length in lengths]


def with_gradient(module, values):
    loss = (values * torch.randn(values.shape, generator=torch.Generator().manual_seed(0))).sum()
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return values, torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained, materialize_grads=True)])


def assert_as_alone(module, *, is_linear=True, is_watched=True):
    """The logits and gradients of two padded packs are those of their documents, each in a short row of its own."""
    assert LENGTH > LONGEST_MASKED_ROW
    batch, documents = long_pack()
    kept = batch["attention_mask"].bool()
    with LargestTensor() if is_watched else nullcontext() as largest:
        found = with_gradient(module, module(**batch)[kept])
    assert not is_watched or (largest.elements < LENGTH**2) == is_linear
    lengths = (documents + LENGTH * torch.arange(2)[:, None])[kept].unique(return_counts=True)[1]
    rows = collate_padded(batch["input_ids"][kept].split(lengths.tolist()))
    with torch.compiler.set_stance("force_eager"):
        alone = with_gradient(module, module(rows["input_ids"], rows["attention_mask"])[rows["attention_mask"].bool()])
    assert max(map(relative_error, found, alone)) < 1e-4


@pytest.mark.parametrize("kind", [CausalLM, DiffusionLM])
def test_the_shipped_transformer(kind):
    assert_as_alone(kind(**SMALL))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("tied", {"attn_implementation": "eager"}),
        ("one_key_head", {"lora": LORA | {"target_modules": ["q_proj", "v_proj"]}, "gradient_checkpointing": True}),
        ("soft_caps", {}),
        ("sinks", {"gradient_checkpointing": True}),
    ],
)
def test_a_decoder_with_each_kind_of_attention(kind, options, tmp_path):
    assert_as_alone(PretrainedCausalLM(saved(tmp_path, kind), **options))


@pytest.mark.parametrize(
    ("architecture", "attention"), [("roberta", "sdpa"), ("distilbert", "eager"), ("modernbert", "sdpa")]
)
def test_an_encoder(architecture, attention, tmp_path):
    assert_as_alone(PretrainedMaskedLM(save_encoder(tmp_path, architecture), attn_implementation=attention))


def test_layers_that_the_user_checkpoints_run_again_in_the_same_way(tmp_path):
    module = PretrainedCausalLM(save_decoder(tmp_path, "gpt2"))
    for layer in module.net.transformer.h:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    assert_as_alone(module)
    assert module.net.config._attn_implementation == "sdpa"
    module.net.transformer.wpe.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        module(**long_pack()[0]).sum().backward()
    gc.collect()
    assert module.net.config._attn_implementation == "sdpa"


def test_compiled_layers_that_are_checkpointed(tmp_path):
    module = PretrainedCausalLM(saved(tmp_path, "tied"), gradient_checkpointing=True)
    module.net.model.layers[0].compile(backend="eager")
    assert_as_alone(module, is_watched=False)


def test_a_model_with_attention_code_of_its_own_stays_exact_and_warns_of_long_packs(tmp_path):
    module = PretrainedCausalLM(save_tiny(tmp_path, "gpt_neox_japanese"))
    assert_as_alone(module, is_linear=False)
    with pytest.warns(UserWarning, match="square of a pack's length"), torch.no_grad():
        module.token_logits(collate_packed(long_documents([100] * 21)))


def test_sparse_attention_stays_sparse(tmp_path):
    """The trial's few tokens fit into the blocks that this model chooses, so it can't see them being ignored."""
    sparse = {"layer_types": ["full_attention", "indexed_attention"], "index_block_size": 8, "index_topk_blocks": 2}
    module = PretrainedCausalLM(save_tiny(tmp_path, "minimax_m3_vl_text", num_hidden_layers=2, **sparse))
    batch = collate_padded(long_documents([LENGTH, 100]))
    ids, positions = batch["input_ids"], torch.arange(1, LENGTH + 1)[None]
    with torch.no_grad():
        found, expected = module(ids, batch["attention_mask"], positions), module.net(ids[:1], position_ids=positions)
    assert relative_error(found[0], expected.logits[0]) < 1e-4


def test_attention_dropout_still_applies(tmp_path):
    settings = {"attention_dropout": 0.5}
    module = PretrainedCausalLM(saved(tmp_path, "tied"), dropout=True, from_pretrained_kwargs=settings)
    batch = long_pack()[0]
    assert not torch.allclose(module(**batch), module(**batch))
    assert torch.equal(module.eval()(**batch), module(**batch))


def test_long_padded_rows_of_a_decoder_need_no_mask(tmp_path):
    module = PretrainedCausalLM(saved(tmp_path, "tied"))
    documents = long_documents([LENGTH, 30])
    batch = collate_padded(documents)
    module.loss_terms(batch)  # which finds out that the model is causal
    with LargestTensor() as largest:
        found = module.token_logits({key: values.roll(7, 1) for key, values in batch.items()})[1, 7:37]
    assert largest.elements < LENGTH**2
    assert relative_error(found, module.net(documents[1][None]).logits[0]) < 1e-5


@pytest.mark.parametrize("architecture", [None, "bert", "modernbert"])
def test_blocks_give_what_they_give_under_the_mask_that_a_users_network_gets(architecture, tmp_path):
    kind = DiffusionLM if architecture is None else PretrainedDiffusionLM

    class Users(kind):
        def denoise(self, noised_ids, mask_rate, batch):
            shapes.append(batch["attention_mask"].shape)
            return super().denoise(noised_ids, mask_rate, batch)

    arguments = SMALL if architecture is None else {"model_name": save_encoder(tmp_path, architecture)}
    options, batch, shapes = {"block_size": 4, "fused_head": False}, long_pack()[0], []
    ours, users = kind(**arguments, **options), Users(**arguments, **options)
    users.load_state_dict(ours.state_dict())
    ours.log_likelihood(batch["input_ids"][:, :4], draws=1)
    with LargestTensor() as largest:
        found = with_gradient(ours, ours.loss_terms(batch)["tokens"].total)
    assert max(map(relative_error, found, with_gradient(users, users.loss_terms(batch)["tokens"].total))) < 1e-4
    assert shapes[-1] == (2, 1, 2 * LENGTH, 2 * LENGTH)
    assert largest.elements < (2 * LENGTH) ** 2


def test_a_teacher_goes_by_document_too(tmp_path):
    teacher, documents = PretrainedCausalLM(saved(tmp_path, "tied")).requires_grad_(False), long_documents()
    batch, beside = collate_packed(documents), CausalLM(vocab_size=21, width=8, heads=2)
    with LargestTensor() as largest:
        found = FrozenReference(teacher).run(batch, beside=beside).log_probs(batch["input_ids"])
    expected = -F.cross_entropy(teacher.net(documents[-1][None]).logits[0], documents[-1], reduction="none")
    assert relative_error(found[0, -len(expected) :], expected) < 1e-5
    assert largest.elements < batch["input_ids"].numel() ** 2


def test_the_model_keeps_its_own_attention_for_exports_copies_and_generation(tmp_path):
    module = PretrainedCausalLM(save_decoder(tmp_path / "source"), gradient_checkpointing=True)
    batch, prompt = long_pack()[0], torch.tensor([[5, 6, 7]])
    before = module.generate(prompt, max_new_tokens=3)
    module(**batch).sum().backward()
    with pytest.raises(IndexError):
        module(**batch | {"input_ids": batch["input_ids"] + 1000})
    assert module.net.config._attn_implementation == "sdpa"
    assert torch.equal(module.generate(prompt, max_new_tokens=3), before)
    assert torch.equal(copy.deepcopy(module)(**batch), module(**batch))
    assert b"_by_document" not in pickle.dumps(module.net.config)
    module.save_pretrained(tmp_path / "export")
    assert "by_document" not in json.dumps(json.loads((tmp_path / "export" / "config.json").read_text()))


@pytest.mark.parametrize("lora", [None, LORA], ids=["all_weights", "lora"])
def test_a_checkpointed_module_can_be_pickled_as_ddp_spawn_does(lora, tmp_path):
    module = PretrainedCausalLM(save_decoder(tmp_path), gradient_checkpointing=True, lora=lora)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        assert_as_alone(pickle.loads(pickle.dumps(module)))


def test_another_thread_can_call_the_model_during_a_pass(tmp_path):
    module, found = PretrainedCausalLM(save_decoder(tmp_path)), []
    prompts = collate_padded(long_documents([7, 3]))
    call = partial(module.net, prompts["input_ids"], prompts["attention_mask"].flip(1))

    def call_in_thread(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(call).result().logits)

    hook = module.net.model.norm.register_forward_hook(call_in_thread)
    module(**long_pack()[0])
    assert torch.equal(found[0], call().logits)


def test_gpt2_still_casts_its_scores_up_in_half_precision(tmp_path):
    settings = {"attn_implementation": "eager", "from_pretrained_kwargs": {"reorder_and_upcast_attn": True}}
    module, batch = PretrainedCausalLM(save_decoder(tmp_path, "gpt2"), **settings).half(), long_pack()[0]
    with torch.no_grad():
        attention = module.net.transformer.h[0].attn.c_attn
        attention.weight[:, : 2 * attention.nx] *= 300  # the queries and keys, whose products then overflow
        del batch["attention_mask"]
        assert torch.equal(module(**batch), module.net(**batch, use_cache=False).logits)


@pytest.mark.parametrize("has_offset", [False, True], ids=["packs", "one_document_a_row"])
def test_the_padding_of_a_pack_is_not_attended_as_many_documents(has_offset, tmp_path):
    module, batch = PretrainedCausalLM(save_decoder(tmp_path)), collate_padded(long_documents([LENGTH, 30]))
    positions = torch.arange(LENGTH).expand(2, -1)
    batch["position_ids"] = positions + 1 if has_offset else positions % 20
    batch = {key: torch.stack([rows[0], rows[1].roll(5)]) for key, rows in batch.items() if key != "labels"}
    with patch.object(Documents, "in_groups", autospec=True, side_effect=Documents.in_groups) as in_groups:
        module(**batch)
    assert in_groups.call_args.args[0].lengths.tolist() == ([LENGTH, 30] if has_offset else [20] * 21 + [10])


@pytest.mark.parametrize("is_causal", [True, False])
def test_flash_attention_gets_the_documents_lengths(is_causal, tmp_path):
    """Its kernels need a GPU, so this attention does on a CPU what they do with those lengths."""

    def flash(layer, query, key, value, mask, *, cu_seq_lens_q=None, scaling=None, **options):
        if cu_seq_lens_q is None:
            return stock(layer, query, key, value, None if mask is None else mask[:, None, None] != 0, scaling=scaling)
        lengths = cu_seq_lens_q.diff().tolist()
        assert mask is None
        assert lengths.count(1) < 30  # the padding is not a document for each token
        assert torch.equal(options["cu_seq_lens_k"], cu_seq_lens_q)
        assert options["max_length_q"] == options["max_length_k"] == max(lengths)
        split = (part.transpose(0, 1).flatten(1, 2)[None].split(lengths, 2) for part in (query, key, value))
        attended = [stock(layer, *parts, None, scaling=scaling)[0] for parts in zip(*split, strict=True)]
        return torch.cat(attended, 1).view(len(query), query.shape[2], query.shape[1], -1), None

    stock = transformers.AttentionInterface()["sdpa"]
    module = PretrainedCausalLM(saved(tmp_path, "tied")) if is_causal else PretrainedMaskedLM(save_encoder(tmp_path))
    batch = long_pack()[0]
    kept = batch["attention_mask"].bool()
    expected = module(**batch)[kept]
    module.net.config._attn_implementation = "flash_attention_2"
    with patch.dict(transformers.AttentionInterface._global_mapping, flash_attention_2=flash):
        assert relative_error(module(**batch)[kept], expected) < 1e-5


def long_shards():
    rng = random.Random(0)
    return [[[row_of(targets, rng) for targets in (140, 128, 9, 30)]]]


@pytest.mark.fsdp
@pytest.mark.parametrize(("layout", "kind"), [(SEQUENCE, "sinks"), (TENSOR, "tied")], ids=["sequence", "tensor"])
def test_a_decoder_that_is_split_over_ranks(layout, kind, tmp_path):
    task = Pretrained(saved(tmp_path, kind), packed, {"gradient_checkpointing": True})
    assert_exact(layout, task, long_shards(), 1)


@on(SEQUENCE)
def test_slices_of_a_long_pack_get_no_mask_of_the_whole(layout, tmp_path):
    folders, batch = (saved(tmp_path / "a", "tied"), save_encoder(tmp_path / "b")), collate_packed(long_documents())

    class Watch(L.Callback):
        def on_validation_batch_start(self, *_):
            self.largest = LargestTensor().__enter__()

        def on_validation_batch_end(self, *_):
            self.largest.__exit__(None, None, None)

    def script(trainer, rank, build):
        trainer.callbacks.append(watch := Watch())
        torch.manual_seed(0)
        return trainer.validate(build(), loader_of([batch]), verbose=False)[0]["val_loss"], watch.largest.elements

    for build in (
        partial(DiffusionLM, **SMALL, block_size=4, eval_draws=1),
        partial(PretrainedCausalLM, folders[0]),
        partial(PretrainedDiffusionLM, folders[1], block_size=4, eval_draws=1),
    ):
        (loss, largest), (expected, _) = (
            run(each, partial(script, build=build))[0].result for each in (layout, ONE_DEVICE)
        )
        assert loss == pytest.approx(expected, rel=1e-5)
        assert largest < batch["input_ids"].numel() ** 2


@pytest.mark.parametrize(("kind", "options"), [(CausalLM, {}), (DiffusionLM, {}), (DiffusionLM, {"block_size": 4})])
def test_the_shipped_transformers_step_reads_no_value_from_the_device(kind, options):
    step_on_meta(kind(**SMALL, layers=1, **options), collate_packed(long_documents()), is_training=True)


def test_torch_func_can_still_map_the_shipped_transformer_over_packs():
    net, batch = CausalLM(**SMALL, layers=1).net, long_pack()[0]
    mapped = torch.func.vmap(net)(*(values[:, None] for values in batch.values()))[:, 0]
    kept = batch["attention_mask"].bool()
    assert relative_error(mapped[kept], net(**batch)[kept]) < 1e-5


def test_the_benchmark_prints_a_row_for_a_model(capsys):
    arguments = ["--tokens", "40", "--width", "8", "--layers", "1", "--rounds", "1", "--only", "BERT, in blocks"]
    with patch("sys.argv", ["long_packs", *arguments]), warnings.catch_warnings():
        long_packs.main()
    assert re.search(r"\| BERT, in blocks \| .* ms \| .* times \| .* MiB \| .* times \|", capsys.readouterr().out)
