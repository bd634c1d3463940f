"""Checkpoints without the frozen weights, added tokens, and training an exported adapter further."""

from pathlib import Path

import lightning as L
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_loss.cli.checkpoint_files import read_checkpoint
from lit_loss.data import TextDataModule
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM
from tests.harness.exactness import relative_error
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, ZERO_0, ZERO_2, ZERO_3, deepspeed_config, on
from tests.harness.pretrained import save_decoder, save_encoder
from tests.harness.runs import QUIET, flat_weights, loader_of, run
from tests.models.test_loading import BATCHES, IDS, LORA

ONE_FILE = FSDP.with_options(save_distributed_checkpoint=False)
NOTHING_PERSISTS = deepspeed_config(  # as at real sizes, where no weight stays gathered
    {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 500}}
)
ADDED = [f"new{number}" for number in range(8)]  # six fit into rows that the model has to spare, and two do not
TEXTS = ["a new7 b new0", "new6 c new7"]


def trainer(**options):
    return L.Trainer(accelerator="cpu", logger=False, max_epochs=1, **QUIET | options)


def small(folder, seed=0, **options):
    torch.manual_seed(seed)
    return PretrainedCausalLM(folder, **{"lora": LORA, "save_frozen": False, "learning_rate": 0.1} | options)


def loaded_from(path, folder, **options):
    """As ``generate`` and ``export`` load it."""
    module, checkpoint = small(folder, seed=1, **options), read_checkpoint(Path(path), is_trusted=True)
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"])
    return module


@on(DDP, ZERO_0, ZERO_2, ZERO_3, FSDP, ONE_FILE)
def test_a_checkpoint_holds_the_weights_that_differ_from_the_source_and_restores_all(layout, tmp_path):
    folder, path = save_decoder(tmp_path / "base", "gpt2"), tmp_path / "run.ckpt"
    lora = {"lora": {"r": 2}}

    def first(trainer, _):
        module = small(folder, **lora)
        module.net.transformer.ln_f.weight.data[3] += 1
        trainer.fit(module, loader_of(BATCHES))
        trainer.save_checkpoint(path)

    def resume(trainer, _):
        trainer.fit(small(folder, seed=1, **lora), loader_of(BATCHES), ckpt_path=path)

    def validate(trainer, _):
        trainer.validate(module := small(folder, seed=1, **lora), loader_of(BATCHES), ckpt_path=path, verbose=False)
        return flat_weights(module)

    trained = run(layout, first)[0].weights[-1]
    saved = read_checkpoint(path, is_trusted=True)["state_dict"]
    assert [key for key in saved if "lora_" not in key] == ["net.base_model.model.transformer.ln_f.weight"]
    assert torch.equal(flat_weights(loaded_from(path, folder, **lora)), trained)
    assert torch.equal(run(layout, resume, max_epochs=2)[0].weights[0], trained)
    assert torch.equal(run(layout, validate)[0].result, trained)
    if layout in (DDP, ONE_FILE):
        assert torch.equal(flat_weights(PretrainedCausalLM.load_from_checkpoint(path)), trained)
        assert torch.equal(run(FSDP if layout is DDP else DDP, resume, max_epochs=2)[0].weights[0], trained)
    if layout is DDP:
        assert torch.equal(run(ZERO_3.with_options(load_full_weights=True), validate)[0].result, trained)


def test_a_checkpoint_that_cannot_be_completed_is_an_error(tmp_path):
    folder = save_decoder(tmp_path / "base")
    (first := trainer()).fit(module := small(folder), loader_of(BATCHES))
    first.save_checkpoint("run.ckpt")
    assert PretrainedCausalLM.load_from_checkpoint("run.ckpt", dtype="float16").net.dtype == torch.float16

    checkpoint = torch.load("run.ckpt")
    lost, _ = checkpoint["state_dict"].popitem()
    torch.save(checkpoint, "short.ckpt")
    with pytest.raises(RuntimeError, match=lost):
        PretrainedCausalLM.load_from_checkpoint("short.ckpt")

    module.net.lm_head.weight.data[5, 0] += 1
    with pytest.raises(ValueError, match="has changed that weight"):
        trainer().validate(module, loader_of(BATCHES), ckpt_path="run.ckpt")

    same_weights = save_decoder(tmp_path / "copy")
    module.net.unload().save_pretrained(folder)
    with pytest.raises(ValueError, match="holds other weights"):
        PretrainedCausalLM.load_from_checkpoint("run.ckpt")
    assert PretrainedCausalLM.load_from_checkpoint("run.ckpt", model_name=same_weights).model_name == same_weights


def with_added_tokens(folder, target):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(ADDED)
    tokenizer.save_pretrained(target)
    return str(target)


def data_of(tokenizer):
    options = {"val_fraction": 0, "test_fraction": 0, "global_batch_size": 2, "batch_size": 1}
    return TextDataModule(dataset=TEXTS, tokenizer_name=tokenizer, **options)


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        ("llama", None),
        ("phi", LORA),
        ("gpt2", {"r": 2}),
        ("gpt2", {"r": 2, "target_modules": ["lm_head"]}),
        ("gpt2", {"r": 2, "target_modules": ["wte"]}),
        ("llama", LORA | {"modules_to_save": ["embed_tokens"]}),
    ],
    ids=["whole", "untied", "tied", "adapted_head", "adapted_embedding", "saved_embedding"],
)
def test_added_tokens_are_trained_and_their_checkpoint_loads_without_the_data(architecture, lora, tmp_path):
    folder, ids = save_decoder(tmp_path / "base", architecture), torch.tensor([[65, 6, 58, 64]])
    tokenizer = with_added_tokens(folder, tmp_path / "tokenizer" if lora else folder)
    module = small(folder, lora=lora)
    before = module(IDS)
    module.trainer = trainer()
    module.trainer.datamodule = data_of(tokenizer)
    module.setup("fit")
    torch.testing.assert_close(module(IDS)[..., :64], before)

    def rows():
        embedding, head = module.net.get_input_embeddings(), module.net.get_output_embeddings()
        return embedding(ids[:, ::2]).detach(), head(torch.eye(8)).detach()[:, [58, 65]]

    start = rows()
    (first := trainer()).fit(module, data_of(tokenizer))
    assert all((new != old).all() for new, old in zip(rows(), start, strict=True))
    first.save_checkpoint("run.ckpt")
    torch.testing.assert_close(PretrainedCausalLM.load_from_checkpoint("run.ckpt")(ids), module(ids))
    (fresh := small(folder, lora=lora)).load_state_dict(module.state_dict())  # as the parent of spawned ranks does
    fresh.save_pretrained("exported")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("exported")(ids).logits, module(ids))


@on(ZERO_3, NOTHING_PERSISTS, FSDP)
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_added_tokens_start_and_train_the_same_on_shards(layout, architecture, tmp_path):
    folder, path = save_decoder(tmp_path / "base", architecture), tmp_path / "run.ckpt"
    tokenizer = with_added_tokens(folder, tmp_path / "tokenizer")

    def script(trainer, _):
        module = small(folder, lora={"r": 2})
        module.configure_optimizers = lambda: torch.optim.SGD([p for p in module.parameters() if p.requires_grad], 0.3)
        trainer.fit(module, data_of(tokenizer))
        trainer.save_checkpoint(path)

    def validate(trainer, _):
        trainer.validate(module := small(folder, lora={"r": 2}), loader_of(BATCHES), ckpt_path=path, verbose=False)
        return flat_weights(module)

    expected = run(ONE_DEVICE, script)[0].weights
    path.unlink()
    old, new = run(layout, script)[0].weights
    assert torch.equal(old, expected[0])
    assert relative_error(new - old, expected[1] - expected[0]) < 1e-5
    assert torch.equal(run(layout, validate)[0].result, new)
    assert torch.equal(flat_weights(loaded_from(path, folder, lora={"r": 2})), new)


def test_a_denoiser_predicts_added_tokens_and_a_checkpoint_takes_no_later_ones(tmp_path):
    folder = save_encoder(tmp_path / "base", "bert")
    tokenizer = with_added_tokens(folder, tmp_path / "tokenizer")
    (first := trainer()).fit(PretrainedDiffusionLM(folder), data_of(folder))
    first.save_checkpoint("without.ckpt")
    with pytest.raises(ValueError, match="trained without"):
        trainer().fit(PretrainedDiffusionLM(folder), data_of(tokenizer), ckpt_path="without.ckpt")
    trainer().fit(module := PretrainedDiffusionLM(folder), data_of(tokenizer))
    assert module.vocab_size == module(IDS).shape[-1] == 66
    assert module.net.cls.predictions.bias is module.net.cls.predictions.decoder.bias


@pytest.mark.parametrize(("has_added_tokens", "whole"), [(False, None), (True, None), (True, ["embed_tokens"])])
def test_an_exported_adapter_is_trained_further(has_added_tokens, whole, tmp_path):
    folder = save_decoder(tmp_path / "base")
    tokenizer = with_added_tokens(folder, tmp_path / "tokenizer") if has_added_tokens else folder
    trainer().fit(first := small(folder, lora={"r": 2, "modules_to_save": whole}), data_of(tokenizer))
    first.save_pretrained("adapter", merge_lora=False)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained("adapter")
    second = small("adapter", lora=None)
    torch.testing.assert_close(second(IDS), first(IDS))
    trained = [[name for name, p in module.named_parameters() if p.requires_grad] for module in (first, second)]
    assert trained[0] == trained[1]

    (further := trainer()).fit(second, data_of("adapter"))
    further.save_checkpoint("run.ckpt")
    assert not torch.allclose(second(IDS), first(IDS))
    torch.testing.assert_close(PretrainedCausalLM.load_from_checkpoint("run.ckpt")(IDS), second(IDS))
    with pytest.raises(ValueError, match="has its own settings"):
        small("adapter")
