"""Hugging Face models against transformers' own loss on one batch: packed, padded, with LoRA and with experts."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

import lightning as L
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, BertTokenizer

from lit_loss import MaskedDiffusionMixin, TokenLossMixin
from lit_loss.data import TextDataModule, collate_packed, collate_padded
from lit_loss.models import PretrainedCausalLM, PretrainedDiffusionLM, PretrainedMaskedLM
from tests.harness.command import CONFIGS, ON_CPU, lit_loss, printed
from tests.harness.diffusion import left_padded, packed, right_padded
from tests.harness.exactness import assert_exact, relative_error
from tests.harness.layouts import DDP, ENGINES, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.pool import on_ranks
from tests.harness.pretrained import WORDS, save_decoder, save_encoder
from tests.harness.runs import assert_all_raise, evaluate, fit, loader_of, run
from tests.harness.tasks import Task, ragged_row, ragged_shards

COLLATORS = [collate_packed, collate_padded, left_padded, packed]
LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}


@dataclass
class Pretrained(Task):
    folder: str
    collate: object = collate_packed
    options: dict = field(default_factory=dict)
    learning_rate: float = 0.3

    def build(self):
        net = AutoModelForCausalLM.from_pretrained(self.folder, experts_implementation="eager")
        return net.eval()

    def objective(self, net, rows):
        has_experts = hasattr(net.config, "router_aux_loss_coef")
        return net(**right_padded(rows), **({"output_router_logits": True} if has_experts else {})).loss

    def module(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module = PretrainedCausalLM(self.folder, **self.options)
        module.configure_optimizers = lambda: torch.optim.SGD(
            [p for p in module.parameters() if p.requires_grad], self.learning_rate
        )
        return module


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mistral", "mixtral", "qwen3_moe"])
@pytest.mark.parametrize("collate", COLLATORS)
def test_packed_and_padded_rows_give_transformers_own_update(architecture, collate, tmp_path):
    assert_exact(ONE_DEVICE, Pretrained(save_decoder(tmp_path, architecture), collate), ragged_shards(1, 3), 2)


@pytest.mark.parametrize(
    ("architecture", "is_fused"),
    [("gpt2", True), ("phi", True), ("gemma2", True), ("granite", True), ("cohere", True), ("recurrent_gemma", False)],
)
def test_the_head_is_fused_only_where_it_gives_the_models_own_logits(architecture, is_fused, tmp_path):
    task = Pretrained(save_decoder(tmp_path, architecture), collate_padded)
    assert (task.module().output_head() is not None) == is_fused
    assert_exact(ONE_DEVICE, task, ragged_shards(1, 2), 2)


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "modernbert", "roberta"])
def test_an_encoders_head_is_fused(architecture, tmp_path):
    folder, batch = save_encoder(tmp_path, architecture), collate_padded([[7, 8, 9, 10], [11, 12]])
    fused, whole = (PretrainedDiffusionLM(folder, fused_head=is_fused).eval() for is_fused in (True, False))
    assert fused.output_head() is not None
    torch.testing.assert_close(fused.validation_step(batch), whole.validation_step(batch))


@on(*ENGINES[1:])
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_uneven_ranks_give_it_too_and_the_routers_keep_their_weight(layout, architecture, tmp_path):
    task = Pretrained(save_decoder(tmp_path, architecture), options={"gradient_checkpointing": True})
    (outcome, _) = assert_exact(layout, task, ragged_shards(2, [3, 1]), 2)
    assert ("train_router" in outcome.updates[0]) == (architecture == "mixtral")


@on(ONE_DEVICE, DDP)
@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 5}, {"packing": True}], ids=str)
def test_the_perplexity_is_transformers_own_over_each_paragraph_alone(layout, options, tmp_path):
    folder, rng = save_decoder(tmp_path, "gpt2"), random.Random(0)
    paragraphs = [" ".join(rng.choices("abcdef", k=rng.randint(1, 20))) for _ in range(11)]
    net, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [tokenizer(paragraph, return_tensors="pt").input_ids for paragraph in paragraphs]
    nats = sum(net(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows)
    expected = (nats / sum(ids.numel() - 1 for ids in rows)).exp().item()

    def script(trainer, _):
        data = TextDataModule(dataset=["a"], val_dataset=paragraphs, test_fraction=0, tokenizer_name=folder, **options)
        return trainer.validate(PretrainedCausalLM(folder), data, verbose=False)[0]["val_perplexity"]

    assert [outcome.result for outcome in run(layout, script)] == pytest.approx([expected] * layout.ranks, rel=1e-5)


@on(DDP, ZERO_2, ZERO_3)
def test_lora_trains_the_adapters_alone_and_the_same_on_any_engine(layout, tmp_path):
    task, shards = Pretrained(save_decoder(tmp_path), options={"lora": LORA}), ragged_shards(2, 2)
    (alone,) = fit(ONE_DEVICE, task, [[[row for shard in shards for batch in shard for row in batch]]])
    old, new = fit(layout, task, shards, accumulate_grad_batches=2)[0].weights
    assert relative_error(new - old, alone.weights[1] - alone.weights[0]) < 1e-5
    is_adapter = torch.cat([torch.full((p.numel(),), "lora_" in name) for name, p in task.module().named_parameters()])
    assert torch.equal(new != old, is_adapter)


@pytest.mark.parametrize("collate", [collate_packed, collate_padded])
def test_a_masked_model_gives_transformers_own_loss(collate, tmp_path):
    folder, rng = save_encoder(tmp_path, "bert"), random.Random(0)
    rows = [
        row | {"input_ids": row["input_ids"].masked_fill(row["labels"] >= 0, 4)}
        for row in (ragged_row(rng) for _ in range(4))
    ]
    expected = AutoModelForMaskedLM.from_pretrained(folder)(**right_padded(rows)).loss.item()
    loader = loader_of([collate(rows[:1]), collate(rows[1:])])
    (outcome,) = run(ONE_DEVICE, lambda trainer, _: trainer.validate(PretrainedMaskedLM(folder), loader, verbose=False))
    assert outcome.result[0]["val_loss"] == pytest.approx(expected, rel=1e-5)
    outcomes = run(
        ONE_DEVICE,
        lambda t, _: t.validate(PretrainedMaskedLM(folder), TextDataModule(tokenizer_name=folder)),
        may_fail=True,
    )
    assert_all_raise(outcomes, ValueError, "masks nothing")


class Own(TokenLossMixin, L.LightningModule):
    """A Hugging Face model as a user wraps it."""

    def __init__(self, folder, **call):
        super().__init__(shift=True)
        self.net, self.call = AutoModelForCausalLM.from_pretrained(folder).train(), call

    def forward(self, **inputs):
        return self.net(**inputs, **self.call)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


def own_task(folder, collate, **call):
    task = Pretrained(folder, collate)
    task.module = lambda: Own(folder, **call)
    return task


@on(ONE_DEVICE, ZERO_3)
@pytest.mark.parametrize("call", [fit, evaluate])
@pytest.mark.parametrize(("collate", "use_cache"), [(collate_packed, True), (packed, False)], ids=["cache", "mask"])
def test_a_cache_or_a_mask_that_lets_documents_see_each_other_is_refused(layout, call, collate, use_cache, tmp_path):
    rng = random.Random(0)
    shards = [[[ragged_row(rng) for _ in range(3)]], [[ragged_row(rng)]]]
    task = own_task(save_decoder(tmp_path), collate, use_cache=use_cache)
    assert_all_raise(call(layout, task, shards, may_fail=True), ValueError, "use_cache=False")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_users_own_module_may_pack_once_it_keeps_documents_apart(precision, tmp_path):
    task, shards = own_task(save_decoder(tmp_path), collate_packed, use_cache=False), ragged_shards(1, 2)
    assert_exact(ONE_DEVICE, task, shards, 2, precision=precision, tolerance=1e-5 if precision == "32-true" else 0.1)


def test_positions_with_one_document_a_row_are_never_refused(tmp_path):
    shards = [[batch[:1] for batch in ragged_shards(1, 2)[0]]]
    assert_exact(ONE_DEVICE, own_task(save_decoder(tmp_path), collate_packed, use_cache=True), shards, 2)


def test_an_architecture_that_cannot_keep_documents_apart_is_refused_only_when_packed(tmp_path):
    folder, shards = save_decoder(tmp_path, "bloom"), ragged_shards(1, 3)
    assert_exact(ONE_DEVICE, Pretrained(folder, collate_padded), shards, 3)
    assert_all_raise(fit(ONE_DEVICE, Pretrained(folder), shards, may_fail=True), ValueError, "don't pack")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_blocks_refuse_an_attention_that_misreads_their_mask(attention, tmp_path):
    class Encoder(MaskedDiffusionMixin, L.LightningModule):
        def forward(self, **inputs):
            return net(**inputs)

    net = AutoModelForMaskedLM.from_pretrained(save_encoder(tmp_path, "bert"), attn_implementation=attention)
    module, ids = Encoder(mask_token_id=4, block_size=2), torch.tensor([[5, 6, 7]])
    module.net = net
    if attention == "sdpa":
        assert module.log_likelihood(ids, draws=2).value < 0
    else:
        with pytest.raises(ValueError, match="sees its answers"):
            module.log_likelihood(ids, draws=2)


@pytest.mark.parametrize(
    "lora",
    [None, LORA, *(LORA | {"target_modules": [name]} for name in ("lm_head", "wte"))],
    ids=["whole", "lora", "tied_head", "tied_embedding"],
)
def test_an_export_loads_in_transformers_with_its_own_dropout_and_leaves_the_module_alone(lora, tmp_path):
    module, ids = PretrainedCausalLM(save_decoder(tmp_path / "base", "gpt2"), lora=lora), torch.tensor([[5, 6, 7]])
    expected = module(ids)
    module.save_pretrained("exported")
    exported = AutoModelForCausalLM.from_pretrained("exported")
    torch.testing.assert_close((exported(ids).logits, module(ids)), (expected, expected))
    assert (exported.config.resid_pdrop, module.net.config.resid_pdrop) == (0.1, 0)
    assert AutoTokenizer.from_pretrained("exported").chat_template


@pytest.mark.parametrize("overlay", [None, "zero3", "fsdp"])
def test_the_sft_config_learns_an_answer_and_its_checkpoint_chats_and_exports(overlay, tmp_path):
    from peft import PeftModel

    folder = save_decoder(tmp_path / "base")
    chat = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y z"}]
    Path("chat.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 12)
    arguments = ["--config", CONFIGS / "sft.yaml", f"--data.path={tmp_path / 'chat.jsonl'}", *ON_CPU]
    arguments += [f"--model.model_name={folder}", f"--data.tokenizer_name={folder}", "--model.learning_rate=0.03"]
    arguments += [
        "--trainer.max_epochs=25",
        f"--trainer.default_root_dir={tmp_path}",
        "--trainer.check_val_every_n_epoch=25",
    ]
    arguments += ["--model.lora={r: 8, target_modules: [v_proj, lm_head]}"]  # its head is too poor to stay frozen
    if overlay is None:
        output = lit_loss("fit", *arguments)
    else:
        output, _ = on_ranks(2, lambda _: lit_loss("fit", *arguments, "--config", CONFIGS / f"{overlay}.yaml"))
    checkpoint = ["--ckpt_path", printed(output, "Checkpoint")]
    assert lit_loss("generate", *checkpoint, "--chat", "--prompt=x", "--temperature=0", "--device=cpu") == "y z\n"

    lit_loss("export", *checkpoint, "--output=merged")
    lit_loss("export", *checkpoint, "--output=adapter", "--adapter")
    ids = AutoTokenizer.from_pretrained("merged").apply_chat_template(chat, return_tensors="pt").input_ids
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), "adapter")
    logits = AutoModelForCausalLM.from_pretrained("merged")(ids).logits
    torch.testing.assert_close(logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(logits[0, -5:-2].argmax(-1), ids[0, -4:-1])
    with pytest.raises(SystemExit):
        lit_loss("export", *checkpoint, "--output=merged")


def test_turning_noise_off_leaves_phi_moes_routing_alone(tmp_path):
    folder, ids = save_decoder(tmp_path, "phimoe"), torch.arange(5, 40)[None]
    torch.testing.assert_close(
        PretrainedCausalLM(folder).eval()(ids), AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    )


def test_rotary_positions_that_follow_the_longest_row_are_warned_of(tmp_path, recwarn):
    module = PretrainedCausalLM(save_decoder(tmp_path))
    module.net.config.rope_parameters |= {"rope_type": "longrope", "original_max_position_embeddings": 4}
    module.loss_counts(collate_packed([[5] * 4] * 2))
    assert not any("batch mates" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="batch mates"):
        module.loss_counts(collate_padded([[5] * 5]))


@pytest.mark.parametrize(("max_length", "text"), [(511, "takes 510 positions"), (8, "other tokens")])
def test_data_that_does_not_fit_the_model_is_refused(max_length, text, tmp_path):
    folder, other = save_encoder(tmp_path / "model", "roberta"), tmp_path / "other"
    BertTokenizer(vocab={word: i for i, word in enumerate(WORDS[:5] + WORDS[:4:-1])}).save_pretrained(other)
    data = TextDataModule(dataset=["a"] * 3, max_length=max_length, tokenizer_name=other if max_length == 8 else folder)
    outcomes = run(ONE_DEVICE, lambda trainer, _: trainer.fit(PretrainedDiffusionLM(folder), data), may_fail=True)
    assert_all_raise(outcomes, ValueError, text)


def test_the_example_chats_are_whole():
    data = TextDataModule(CONFIGS / "sft_example.jsonl", val_fraction=0, test_fraction=0)
    data.setup("fit")
    assert data.train_dataloader().dataset.documents == 36
