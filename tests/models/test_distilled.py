"""``PretrainedDistilledLM`` against transformers' own logits, and what its checkpoints need."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, BertTokenizer

from lit_loss import DistillationMixin
from lit_loss.cli.named_code import CLASS_KEY, foreign_code
from lit_loss.data import collate_packed, collate_padded
from lit_loss.models import CausalLM, PretrainedCausalLM, PretrainedDiffusionLM, PretrainedDistilledLM
from lit_loss.network import FrozenReference, run_network
from tests.harness.command import CONFIGS, ON_CPU, lit_loss
from tests.harness.diffusion import left_padded, right_padded
from tests.harness.exactness import assert_exact
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, SEQUENCE, TENSOR, ZERO_3, on
from tests.harness.pretrained import WORDS, save_decoder, save_encoder
from tests.harness.runs import assert_all_raise, fit
from tests.harness.tasks import Task, ragged_shards


@dataclass
class Distilled(Task):
    student: str
    teacher: str
    collate: object = collate_packed
    ids: int | None = None  # that are in the softmax
    learning_rate = 0.3

    def build(self):
        return AutoModelForCausalLM.from_pretrained(self.student, experts_implementation="eager").eval()

    def objective(self, net, rows):
        batch = right_padded(rows)
        labels, teacher = batch["labels"][:, 1:], AutoModelForCausalLM.from_pretrained(self.teacher).double()
        asked = {"output_router_logits": True} if hasattr(net.config, "router_aux_loss_coef") else {}
        outputs = net(**batch, **asked), teacher.requires_grad_(False)(**batch)
        own, taught = (output.logits[:, :-1, : self.ids][labels != -100] for output in outputs)
        kl = F.kl_div((own / 2).log_softmax(-1), (taught / 2).softmax(-1), reduction="batchmean")
        routers = net.config.router_aux_loss_coef * outputs[0].aux_loss if asked else 0
        return 4 * kl + 0.5 * F.cross_entropy(own, labels[labels != -100]) + routers

    def module(self):
        module = PretrainedDistilledLM(self.student, teacher_name=self.teacher, temperature=2.0, token_loss_weight=0.5)
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), self.learning_rate)
        return module


def saved(name, architecture):
    return save_decoder(Path(name).absolute(), architecture)


def resized(folder, columns):
    net = AutoModelForCausalLM.from_pretrained(folder)
    net.resize_token_embeddings(columns, mean_resizing=False)
    net.save_pretrained(folder)
    return folder


@on(ONE_DEVICE, ZERO_3, FSDP, TENSOR, SEQUENCE)
def test_packed_rows_are_exact_with_a_teacher_of_other_padding(layout):
    task = Distilled(saved("student", "llama"), resized(saved("teacher", "gpt2"), 72), ids=len(WORDS))
    assert_exact(layout, task, ragged_shards(layout.ranks, [2, 1]), 2)


@pytest.mark.parametrize(
    ("student", "teacher", "collate"),
    [
        ("mixtral", "gemma2", collate_packed),
        ("gemma2", "phi", left_padded),
        ("gpt2", "recurrent_gemma", collate_padded),
    ],
)
def test_caps_biases_routers_and_whole_logits_are_exact(student, teacher, collate):
    assert_exact(
        ONE_DEVICE, Distilled(saved("student", student), saved("teacher", teacher), collate), ragged_shards(1, 2), 2
    )


@on(DDP)
def test_one_ranks_pack_that_the_teacher_would_mix_up_is_refused_on_all(layout):
    class Bare(Distilled):
        def module(self):
            module = super().module()
            module.teacher = AutoModelForCausalLM.from_pretrained(self.teacher)  # whose cache joins the documents
            return module

    rows = [row for batch in ragged_shards(1, 2)[0] for row in batch]
    task = Bare(saved("student", "llama"), saved("teacher", "llama"))
    outcomes = fit(layout, task, [[rows[:1]], [rows]], may_fail=True)
    assert_all_raise(outcomes, ValueError, "teacher", "lets one document change another's logits")
    assert all(len(outcome.weights) == 1 for outcome in outcomes)


def test_a_bare_reference_that_counts_padding_is_refused_on_the_left_alone():
    rows, beside = [[5, 6, 7], [8]], L.LightningModule()
    right = collate_padded(rows)
    left = {key: values.flip(1) for key, values in right.items()}
    rotary, learnt = (
        FrozenReference(AutoModelForCausalLM.from_pretrained(saved("teacher", name)).requires_grad_(False))
        for name in ("llama", "gpt2")
    )
    rotary.run(left, beside=beside)
    learnt.run(right, beside=beside)
    FrozenReference(PretrainedCausalLM(saved("teacher", "gpt2")).requires_grad_(False)).run(left, beside=beside)
    with pytest.raises(ValueError, match="padded on the left"):
        learnt.run(left, beside=beside)


def test_a_reference_is_probed_beside_a_module_that_has_no_probe():
    folder, pack = saved("teacher", "llama"), collate_packed([[5, 6, 7], [8, 9]])
    bare, shipped = AutoModelForCausalLM.from_pretrained(folder), PretrainedCausalLM(folder)
    FrozenReference(shipped.requires_grad_(False)).run(pack, beside=L.LightningModule())
    FrozenReference(bare.requires_grad_(False)).run(collate_packed([[5, 6, 7]]), beside=L.LightningModule())
    with pytest.raises(ValueError, match="lets one document change"):
        FrozenReference(bare).run(pack, beside=L.LightningModule())


@pytest.mark.parametrize("block_size", [None, 2])
def test_a_denoiser_passes_the_probe_as_a_reference(block_size):
    model, pack = (
        PretrainedDiffusionLM(save_encoder("encoder"), block_size=block_size),
        collate_packed([[5] * 9, [8, 9]]),
    )
    pack["mask_rate"] = torch.ones_like(pack["input_ids"]).float()
    found = FrozenReference(model.requires_grad_(False)).run(pack, beside=L.LightningModule())
    torch.testing.assert_close(*(output.log_probs(pack["input_ids"]) for output in (found, run_network(model, pack))))


def test_a_teacher_that_sees_its_answers_is_refused():
    student = type("Student", (DistillationMixin, CausalLM), {})(vocab_size=64, width=8, layers=1)
    student.teacher = PretrainedCausalLM(saved("teacher", "bert"))
    with pytest.raises(ValueError, match="is not causal"):
        student.training_step(collate_padded([[5, 6, 7]]))


def test_adapters_on_both_heads_are_part_of_the_logits():
    lora, batch = {"r": 2, "target_modules": ["lm_head"], "init_lora_weights": False}, collate_padded([[5, 6, 7, 8]])
    student = PretrainedDistilledLM(saved("student", "llama"), teacher_name="unused", lora=lora)
    student.teacher = PretrainedCausalLM(saved("teacher", "phi"), lora=lora)
    own, taught = (model.net(batch["input_ids"]).logits[0, :-1].log_softmax(-1) for model in (student, student.teacher))
    totals = student.training_step(batch), F.kl_div(own, taught.detach(), log_target=True, reduction="batchmean")
    trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
    torch.testing.assert_close(*([total, *torch.autograd.grad(total, trained)] for total in totals))


def test_another_tokenizer_of_the_same_size_is_refused():
    task = Distilled(saved("student", "llama"), saved("teacher", "llama"))
    swapped = [*WORDS[:-2], *WORDS[:-3:-1]]
    BertTokenizer(vocab={word: i for i, word in enumerate(swapped)}).save_pretrained(task.teacher)
    with pytest.raises(ValueError, match="tokenizer has other tokens than the student's: '##y'"):
        fit(ONE_DEVICE, task, ragged_shards(1, 1))


def test_a_checkpoint_from_python_loads_without_the_teacher():
    module, trainer = (
        PretrainedDistilledLM(saved("student", "llama"), teacher_name="gone", temperature=3.0),
        L.Trainer(accelerator="cpu", logger=False),
    )
    trainer.strategy.connect(module)
    trainer.save_checkpoint("student.ckpt")
    loaded = PretrainedDistilledLM.load_from_checkpoint("student.ckpt")
    assert (loaded.teacher, loaded.teacher_name, loaded.temperature) == (None, "gone", 3.0)


def test_a_checkpoint_validates_with_its_teacher_and_is_exported_without():
    student, teacher = saved("student", "llama"), saved("teacher", "gpt2")
    Path("text.txt").write_text("\n".join(f"a b {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"))
    names = [f"--model.model_name={student}", f"--model.teacher_name={teacher}", f"--data.tokenizer_name={student}"]
    options = ["--data.path=text.txt", "--trainer.max_steps=1", "--model.teacher_kwargs={trust_remote_code: true}"]
    lit_loss("fit", f"--config={CONFIGS / 'distillation.yaml'}", *names, *options, *ON_CPU)
    (path,), (config,) = Path().rglob("*.ckpt"), Path().rglob("config.yaml")
    assert torch.load(path, weights_only=True)["state_dict"].keys() == PretrainedCausalLM(student).state_dict().keys()
    assert "val_kl" in lit_loss("validate", f"--ckpt_path={path}", f"--config={config}", *ON_CPU)

    shutil.rmtree(teacher)
    lit_loss("export", f"--ckpt_path={path}", "--output=export")
    assert AutoModelForCausalLM.from_pretrained("export").config.model_type == "llama"
    assert lit_loss("generate", f"--ckpt_path={path}", "--prompt=a b", "--max_new_tokens=2").startswith("a b")


@pytest.mark.parametrize("given", [{"trust_remote_code": True}, "{trust_remote_code: true}"])
def test_consent_to_a_teachers_code_holds_for_that_teacher_alone(given):
    arguments = {CLASS_KEY: "lit_loss.models.PretrainedDistilledLM", "model_name": "small", "teacher_kwargs": given}
    consent = foreign_code(arguments | {"teacher_name": "big"})
    assert consent == ["trust_remote_code for big"]
    assert foreign_code(arguments | {"teacher_name": "other"}, consent) == ["trust_remote_code for other"]


@pytest.mark.parametrize(
    ("given", "message"), [({"lora": {}}, "cannot hold lora"), ({"from_pretrained_kwargs": {"token": "x"}}, "HF_TOKEN")]
)
def test_bad_teacher_kwargs_are_refused_before_anything_is_saved(given, message):
    with pytest.raises(ValueError, match=message):
        PretrainedDistilledLM("student", teacher_name="teacher", teacher_kwargs=given)
