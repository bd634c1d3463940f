"""A converted model's mask and end tokens, through checkpoints and exports."""

import json
import pickle
import warnings

import lightning as L
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import conversion
from lit_loss.data import TextDataModule
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM
from tests.harness import converted
from tests.harness.command import CONFIGS, ON_CPU, lit_loss, printed, rows_of_table
from tests.harness.converted import END, LORA, NEW_MASK, save_maskless_tokenizer
from tests.harness.layouts import FSDP, ZERO_3, on
from tests.harness.pretrained import CHAT_TEMPLATE, save_tokenizer
from tests.harness.runs import QUIET, run

BLOCKS = {"block_size": 4, "shift_logits": True}
UNPROBED = {"probe_denoiser": False}  # the probe takes more passes than these runs, and has tests of its own
FAST = {"learning_rate": 0.05, "warmup_steps": 0, **UNPROBED}
ONE_ADAPTER = LORA | {"target_modules": ["v_proj"]}
TEXTS = ["a b c d e f", "the g h", "i j k l", "m n o p q"]
IDS = torch.tensor([[2, 7, 8, 9, 10, END]])
_files = {}


def save_maskless(folder, **settings):
    """Tokens need no depth."""
    if (key := repr(settings)) not in _files:
        converted.save_maskless(folder, num_hidden_layers=1, **settings)
        _files[key] = {path.name: path.read_bytes() for path in folder.iterdir()}
    folder.mkdir(exist_ok=True)
    for name, content in _files[key].items():
        (folder / name).write_bytes(content)
    return str(folder)


def data_of(tokenizer, records=TEXTS, **options):
    sizes = {"val_fraction": 0, "test_fraction": 0, "batch_size": 1, "max_length": 32, "seed": 0}
    return TextDataModule(dataset=records, tokenizer_name=tokenizer, **sizes | options)


def fitted(module, data, **arguments):
    trainer = L.Trainer(accelerator="cpu", **QUIET | {"max_steps": 2, "logger": False})
    trainer.fit(module, data, **arguments)
    return trainer


def results_of(module):
    bound, sample = module.log_likelihood(IDS, draws=4).value, module.generate(IDS[:, :3], max_new_tokens=5)
    return module.mask_token_id, bound, sample


def assert_results(module, expected):
    torch.testing.assert_close(results_of(module), expected, rtol=1e-5, atol=1e-4)


def mask_vector(module):
    return module.net.get_input_embeddings()(torch.tensor(module.mask_token_id)).detach().clone()


@pytest.mark.parametrize(
    ("settings", "lora", "added"),
    [
        ({"tie_word_embeddings": True, "vocab_size": NEW_MASK}, None, []),
        ({"tie_word_embeddings": True, "vocab_size": NEW_MASK}, LORA, []),
        ({"tie_word_embeddings": False}, ONE_ADAPTER, []),
        ({"tie_word_embeddings": False, "vocab_size": NEW_MASK}, ONE_ADAPTER, ["<a>", "<b>"]),
    ],
    ids=["tied", "tied_lora", "padded_lora", "added_tokens_lora"],
)
def test_a_new_mask_is_trained_saved_and_exported(settings, lora, added, tmp_path):
    folder = save_maskless(tmp_path / "source", **settings)
    data = data_of(save_maskless_tokenizer(tmp_path / "tokenizer", *added))
    module = PretrainedDiffusionLM(folder, lora=lora, save_frozen=False, **BLOCKS, **FAST)
    start = mask_vector(module)
    fitted(module, data).save_checkpoint(checkpoint := tmp_path / "run.ckpt")
    assert module.mask_token_id == NEW_MASK + len(added)
    assert (mask_vector(module) - start).abs().min() > 1e-3
    assert isinstance(module.output_head(), torch.nn.Linear) == (not added)  # and so is fused

    assert_results(PretrainedDiffusionLM.load_from_checkpoint(checkpoint), expected := results_of(module))
    for merge_lora in (True, False)[: 2 if lora else 1]:
        module.save_pretrained(export := tmp_path / f"export_{merge_lora}", merge_lora=merge_lora)
        assert AutoTokenizer.from_pretrained(export).mask_token_id == module.mask_token_id
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*was trained with")
            assert_results(PretrainedDiffusionLM(export, **UNPROBED), expected)


@on(ZERO_3, FSDP)
def test_a_run_whose_data_adds_tokens_resumes(layout, tmp_path):
    folder, checkpoint = save_maskless(tmp_path / "source", vocab_size=NEW_MASK), tmp_path / "run.ckpt"
    tokenizer = save_maskless_tokenizer(tmp_path / "tokenizer", "<a>")

    class SavesFirstStep(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                trainer.save_checkpoint(checkpoint)

    def train(trainer, _, **arguments):
        torch.manual_seed(0)
        module = PretrainedDiffusionLM(folder, lora=ONE_ADAPTER, save_frozen=False, **BLOCKS, **FAST)
        trainer.fit(module, data_of(tokenizer), **arguments)

    unbroken = run(layout, train, max_steps=2, callbacks=[SavesFirstStep()])[0]
    resumed = run(layout, lambda *given: train(*given, ckpt_path=checkpoint), max_steps=2)[0]
    torch.testing.assert_close(resumed.weights[-1], unbroken.weights[-1])


def test_a_token_never_takes_the_id_of_a_trained_mask(tmp_path):
    folder, tokenizer = save_maskless(tmp_path / "source"), save_maskless_tokenizer(tmp_path / "tokenizer", "<a>")
    module = PretrainedDiffusionLM(folder, **UNPROBED)
    fitted(module, data_of(folder)).save_checkpoint(tmp_path / "run.ckpt")
    with pytest.raises(ValueError, match="adds '<a>'"):
        fitted(PretrainedDiffusionLM(folder), data_of(tokenizer), ckpt_path=tmp_path / "run.ckpt")
    (loaded := PretrainedDiffusionLM(folder)).load_state_dict(module.state_dict())
    for trained in (module, loaded):
        with pytest.raises(ValueError, match="add your tokens to the export's tokenizer"):
            fitted(trained, data_of(tokenizer))

    module.save_pretrained(export := tmp_path / "export")
    extended = AutoTokenizer.from_pretrained(export)
    extended.add_tokens(["<a>"])
    extended.save_pretrained(export)
    fitted(again := PretrainedDiffusionLM(export, **UNPROBED), data_of(export))
    assert (again.mask_token_id, again.vocab_size) == (NEW_MASK, NEW_MASK + 2)


@pytest.mark.parametrize("mask_id", [None, 50, NEW_MASK + 2], ids=["the_tokenizers", "a_word", "a_spare_row"])
def test_a_chosen_mask_is_trained_under_lora_and_exported(mask_id, tmp_path):
    save_tokenizer(folder := save_maskless(tmp_path / "source"))  # which has a mask
    module = PretrainedDiffusionLM(folder, mask_token_id=mask_id, lora=ONE_ADAPTER, **FAST)
    start = mask_vector(module)
    fitted(module, data_of(folder))
    assert module.mask_token_id == (mask_id or 4)
    assert not torch.equal(mask_vector(module), start)
    module.save_pretrained(tmp_path / "export")
    assert_results(PretrainedDiffusionLM(tmp_path / "export", **UNPROBED), results_of(module))
    assert 50 not in AutoTokenizer.from_pretrained(tmp_path / "export").all_special_ids


def test_text_that_spells_the_new_mask_stays_text(tmp_path):
    PretrainedDiffusionLM(save_maskless(tmp_path / "source")).save_pretrained(export := tmp_path / "export")
    spelt = f"a {AutoTokenizer.from_pretrained(export).mask_token} b"
    chat = {"messages": [{"role": "user", "content": spelt}, {"role": "assistant", "content": spelt}]}
    rows = []
    for tokenizer in (tmp_path / "source", export):
        data = data_of(tokenizer, [spelt, {"prompt": spelt, "completion": f" c {spelt}"}, chat], max_length=64)
        data.setup("fit")
        rows.append([row["input_ids"].tolist() for row in data.train_dataloader().dataset])
    assert len(rows[0]) == 3
    assert rows[1] == rows[0]


@pytest.mark.parametrize("options", [BLOCKS, {"canvas_length": 8}], ids=["blocks", "canvas"])
def test_answers_are_filled_up_whichever_token_ends_them(options, tmp_path):
    folder = save_maskless(tmp_path / "source")
    save_maskless_tokenizer(folder, "<end>", chat_template=CHAT_TEMPLATE.replace("[SEP] n", "<end>"))
    chat = {"messages": [{"role": "user", "content": "b"}, {"role": "assistant", "content": "c d"}]}
    seen = []

    class NotesRows(PretrainedDiffusionLM):
        def denoise(self, noised_ids, mask_rate, batch):
            if self.training and not self.is_filler:
                seen.append(batch["input_ids"][0, : noised_ids.shape[1] // (2 if self.block_size else 1)].tolist())
            return super().denoise(noised_ids, mask_rate, batch)

    fitted(NotesRows(folder, **options, **UNPROBED), data_of(folder, [chat, {"prompt": "b", "completion": " c d"}]))
    b, c, d, turn_end = 7, 8, 9, NEW_MASK
    completion, answer = sorted(seen, key=len)
    assert completion == [2, b, c, d, END] + [END] * (3 if "block_size" in options else 5)
    assert answer[6:] == [c, d, turn_end] + [END] * (3 if "block_size" in options else 5)


@pytest.mark.parametrize("packing", [False, True])
def test_answers_that_share_a_row_are_warned_of(packing, tmp_path):
    folder, turn = save_maskless(tmp_path), [{"role": "user", "content": "b"}, {"role": "assistant", "content": "c"}]
    module = PretrainedDiffusionLM(folder, **BLOCKS)

    def is_warned(**options):
        data = data_of(folder, [{"messages": turn * 2}, *TEXTS], batch_size=8, packing=packing, **options)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in data.train_dataloader():  # with no Trainer, the data can't ask the module
                module.loss_counts(batch)
        return any("row_per_answer=True" in str(warning.message) for warning in caught)

    assert is_warned()
    assert not is_warned(row_per_answer=True)
    module.block_size = 1
    assert not is_warned()


def test_blocks_that_grow_from_1_get_an_end_token(tmp_path):
    module = PretrainedDiffusionLM(save_maskless(tmp_path / "source"), block_size=1, shift_logits=True)
    module.save_pretrained(tmp_path / "export")
    with pytest.warns(UserWarning, match="but gets block_size=4"):
        assert PretrainedDiffusionLM(tmp_path / "export", block_size=4).end_token_id == END


def test_an_export_keeps_its_settings_and_says_so_if_it_gets_others(tmp_path):
    PretrainedDiffusionLM(save_maskless(tmp_path / "source"), **BLOCKS).save_pretrained(export := tmp_path / "export")

    def settings(**given):
        module = PretrainedDiffusionLM(export, **given)
        return module.mask_token_id, module.block_size, module.shift_logits, module.end_token_id

    with pytest.warns(UserWarning, match="trained with block_size=4, but gets block_size=8"):
        assert settings(block_size=8) == (NEW_MASK, 8, True, END)
    with pytest.warns(UserWarning, match="as_exported=False"):  # as a command line gives them
        assert settings(block_size=None, shift_logits=False) == (NEW_MASK, 4, True, END)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*was trained with")
        assert settings(end_token_id=None, **BLOCKS) == (NEW_MASK, 4, True, END)
    assert settings(as_exported=False) == (NEW_MASK, None, False, None)
    base = AutoModelForCausalLM.from_pretrained(export)
    peft.get_peft_model(base, peft.LoraConfig(**LORA)).save_pretrained(tmp_path / "adapter")
    assert PretrainedDiffusionLM(tmp_path / "adapter").block_size == 4

    with pytest.warns(UserWarning, match="Load it with PretrainedDiffusionLM"):
        PretrainedCausalLM(export)
    record = export / "lit_loss_diffusion.json"
    saved = json.loads(record.read_text())
    faults = [
        ([1], "is damaged"),
        ({"format": 2}, "a later version"),
        ({}, "has no `mask"),
        (saved | {"shift_logits": "false"}, "can't be 'false'"),
        (saved | {"schedule": "torch.square"}, "one of"),
    ]
    for content, message in faults:
        record.write_text(json.dumps(content))
        with pytest.raises(ValueError, match=message):
            PretrainedDiffusionLM(export)
    PretrainedCausalLM(tmp_path / "source").save_pretrained(export)
    assert not record.exists()


def test_a_converted_module_is_pickled(tmp_path):
    module = PretrainedDiffusionLM(save_maskless(tmp_path), **BLOCKS)
    assert_results(pickle.loads(pickle.dumps(module)), results_of(module))


def test_the_config_converts_generates_exports_and_trains_on(tmp_path):
    def fit(source):
        names = [f"--model.model_name={source}", f"--data.tokenizer_name={source}"]
        short = ["--trainer.max_steps=1", "--trainer.limit_val_batches=0", f"--data.path={CONFIGS}/sft_example.jsonl"]
        return printed(lit_loss("fit", f"--config={CONFIGS}/convert.yaml", *names, *short, *ON_CPU), "Checkpoint")

    checkpoint = fit(save_maskless(tmp_path / "source", vocab_size=NEW_MASK))
    assert lit_loss("generate", f"--ckpt_path={checkpoint}", "--prompt=a [MASK*2] b").startswith("a")
    lit_loss("export", f"--ckpt_path={checkpoint}", f"--output={tmp_path / 'export'}")
    expected = results_of(PretrainedDiffusionLM.load_from_checkpoint(checkpoint, **UNPROBED))
    assert_results(PretrainedDiffusionLM(tmp_path / "export", **UNPROBED), expected)
    assert PretrainedDiffusionLM.load_from_checkpoint(fit(tmp_path / "export")).mask_token_id == NEW_MASK


def test_the_benchmark_runs(tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text("\n".join(f"{a} {b} c d e" for a in "fghijklmno" for b in "pqrstuvwxy"))
    folder = save_maskless(tmp_path / "source", vocab_size=NEW_MASK)
    conversion.run(model_name=folder, path=path, steps=4)
    likelihoods, bounds = map(rows_of_table, capsys.readouterr().out.strip().split("\n\n"))
    assert float(likelihoods[0]["Largest difference of a row, in nats"]) < 1e-4
    assert float(bounds[1]["Perplexity"]) < float(bounds[0]["Perplexity"])
