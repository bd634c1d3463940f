"""``DistillationMixin`` on every engine, against whole logits in plain PyTorch."""

import copy
import io
from dataclasses import dataclass, field
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lit_loss import DistillationMixin, TokenLossMixin
from lit_loss.network import FrozenReference
from tests.harness.exactness import assert_exact, assert_updates, relative_error
from tests.harness.layouts import DATA_SEQUENCE, DATA_TENSOR, DDP, ENGINES, FSDP, ONE_DEVICE, TENSOR, ZERO_3, on
from tests.harness.meta import step_on_meta
from tests.harness.parallel import FusedLM
from tests.harness.reference import network_at, rows_of, sgd_update, windows_of
from tests.harness.runs import QUIET, assert_all_raise, fit, loader_of
from tests.harness.tasks import (
    LM,
    VOCAB,
    TinyLM,
    Tokens,
    each_reduction,
    pad,
    ragged_shards,
    reduce_rows,
    shards_with,
    weighted_row,
)

MIXED = {"temperature": 2.0, "kl_weight": 0.8, "token_loss_weight": 0.3}
REVERSE = {"reverse_kl": True, "temperature": 0.7}


class Teacher(TinyLM):
    """Wider than the student, with other padding, and with dropout that must stay off."""

    vocab_size = VOCAB

    def __init__(self, columns=14):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            super().__init__()
            self.mix, self.head = nn.Sequential(nn.Linear(6, 12), nn.Dropout()), nn.Linear(12, columns)
            nn.init.normal_(self.head.weight)


class FusedTeacher(Teacher):
    def hidden_states(self, batch):
        vectors = self.embedding(batch["input_ids"])
        return self.mix(vectors + vectors.cumsum(1) / torch.ones_like(vectors).cumsum(1)).tanh()

    def output_head(self):
        return self.head


class Student(DistillationMixin, FusedLM):
    pass


class WholeStudent(DistillationMixin, LM):
    tensor_parallel_plan = FusedLM.tensor_parallel_plan


@dataclass
class Distilled(Tokens):
    module_class: type = Student
    options: dict = field(default_factory=lambda: MIXED)
    columns: int = 16
    learning_rate: float = 1.0
    teacher: object = FusedTeacher

    def module(self):
        module = super().module()
        module.teacher = self.teacher()
        return module

    def objective(self, net, rows, **changes):
        batch, options = pad(rows), self.options | changes
        (logits, scored), (taught, _) = (self._aligned(model, batch) for model in (net, Teacher().double().eval()))
        temperature, labels = options.get("temperature", 1), scored["labels"]
        q, p = (logits / temperature).log_softmax(-1), (taught.detach() / temperature).log_softmax(-1)
        kl = (q.exp() * (q - p) if options.get("reverse_kl") else p.exp() * (p - q)).sum(-1)
        hard = F.cross_entropy(logits.mT, labels, reduction="none", label_smoothing=options.get("label_smoothing", 0.0))
        losses = options.get("kl_weight", 1) * temperature**2 * kl + options.get("token_loss_weight", 0) * hard
        weights = (labels != -100).double() * scored.get("loss_weights", 1)
        totals, counts = (losses * weights * scored.get("token_scales", 1)).sum(1), weights.sum(1)
        return reduce_rows(totals, counts, batch.get("group_id", counts), options)


def uneven(layout):
    """With a microbatch that scores nothing, and a rank that runs out."""
    return shards_with([3, 0, 5, 2], [4])[: layout.ranks]


def assert_exact_and_validates(layout, task, shards):
    outcome = assert_exact(layout, task, shards, 2, validation=shards)[0]
    net, rows, temperature = network_at(task, outcome.weights[-1]), rows_of(shards), task.options["temperature"]
    expected = {
        "val_loss": task.objective(net, rows).item(),
        "val_kl": task.objective(net, rows, kl_weight=temperature**-2, token_loss_weight=0).item(),
        "val_cross_entropy": task.objective(net, rows, kl_weight=0, token_loss_weight=1).item(),
        "val_perplexity": task.perplexity(net, rows),
        "train_tokens_seen": (pad(rows)["labels"][:, int(task.shift) :] != -100).sum().item(),
    }
    assert {name: outcome.validations[-1][name] for name in expected} == pytest.approx(expected, rel=1e-5)


@on(*ENGINES, DATA_TENSOR, DATA_SEQUENCE)
def test_training_and_validation_are_exact(layout):
    assert_exact_and_validates(layout, Distilled(), uneven(layout))


@on(ONE_DEVICE, ZERO_3, FSDP, DATA_TENSOR, DATA_SEQUENCE)
def test_the_reverse_kl_is_exact_by_groups_from_a_teacher_without_a_fused_head(layout):
    """Groups need each token's loss, so the backward pass makes both models' logits again."""
    task = Distilled(options=REVERSE | {"reduction": "group_mean"}, columns=32, teacher=Teacher)
    assert_exact_and_validates(layout, task, ragged_shards(layout.ranks, [2, 1], make_row=weighted_row))


@on(ONE_DEVICE, ZERO_3, TENSOR)
def test_a_student_without_a_fused_head_is_exact(layout):
    assert_exact_and_validates(layout, Distilled(WholeStudent, MIXED | REVERSE), uneven(layout))


@each_reduction
@pytest.mark.parametrize("kind", [Student, WholeStudent])
def test_each_reduction_takes_weights_smoothing_and_aligned_labels(kind, options):
    task = Distilled(kind, MIXED | options | {"label_smoothing": 0.1}, shift=kind is Student, learning_rate=0.5)
    assert_exact_and_validates(ONE_DEVICE, task, ragged_shards(1, 2, make_row=weighted_row))


@on(ZERO_3, FSDP)
def test_a_teacher_that_the_engine_shards_teaches_as_a_whole_one(layout):
    class Sharded(Distilled):
        def module(self):
            module = super().module()
            module.frozen = FusedTeacher().requires_grad_(False)
            module.teacher = FrozenReference(module.frozen)
            return module

    task, shards = Sharded(options=MIXED | {"reduction": "group_mean"}), ragged_shards(2, [2, 1], make_row=weighted_row)
    old, new = fit(layout, task, shards, accumulate_grad_batches=2)[0].weights
    own = sum(parameter.numel() for parameter in task.network().parameters())
    assert relative_error((new - old)[:own], sgd_update(task, old[:own], rows_of(shards)).change) <= 1e-5
    assert torch.equal(new[own:], old[own:])


@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-10), ("bf16-mixed", 3e-2)])
def test_the_teacher_follows_the_precision(precision, tolerance):
    shards = uneven(ONE_DEVICE)
    outcomes = fit(ONE_DEVICE, Distilled(), shards, accumulate_grad_batches=2, precision=precision)
    assert_updates(outcomes, Distilled(), windows_of(shards, 2), tolerance=tolerance)


def test_a_name_under_teacher_stays_in_the_hyperparameters():
    class Named(Student):
        def __init__(self, teacher):
            super().__init__(Distilled())
            self.save_hyperparameters()

    assert Named("gpt2").hparams == {"teacher": "gpt2"}


def test_a_compiled_module_is_exact():
    class Compiled(Distilled):
        def module(self):
            return torch.compile(super().module(), backend="eager")

    assert_exact(ONE_DEVICE, Compiled(), uneven(ONE_DEVICE), 2)


def test_a_teachers_head_that_is_not_linear_gives_its_own_logits():
    plain, wrapped = Distilled().module(), Distilled().module()
    wrapped.teacher.head = nn.Sequential(nn.Dropout(), wrapped.teacher.head)
    torch.testing.assert_close(loss_of(wrapped), loss_of(plain))


@pytest.mark.parametrize("kind", [Student, WholeStudent])
@pytest.mark.parametrize("is_training", [True, False])
def test_a_step_reads_nothing_on_the_host(kind, is_training):
    batch = pad(ragged_shards(1, 1, make_row=weighted_row)[0][0])
    step_on_meta(Distilled(kind).module(), batch, is_training=is_training)


def test_both_losses_take_four_products_of_the_scored_rows():
    """The teacher's logits, and the student's with their two gradients. A bias is one more column of inputs."""
    products = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    module = Distilled().module()
    module.hidden_states = lambda batch: torch.ones(1, 11, 8, requires_grad=True)
    module.teacher.hidden_states = lambda batch: torch.ones(1, 11, 12)
    with FlopCounterMode(display=False, custom_mapping=products) as counter:
        module.training_step(pad(shards_with([9])[0][0])).backward()
    assert counter.get_total_flops() == 2 * 9 * (VOCAB * (12 + 1) + 16 * (3 * 8 + 2))


class Saving(DistillationMixin, TokenLossMixin, L.LightningModule):
    def __init__(self, big=None, when="never", **options):
        super().__init__(shift=True, vocab_size=VOCAB, **options)
        if when == "before":
            self.teacher = big
        self.save_hyperparameters()
        if when == "after":
            self.teacher = big
        self.net = TinyLM() if self.teacher is None else copy.deepcopy(self.teacher)

    forward = LM.forward

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize(("name", "when"), [("teacher", "never"), ("big", "before"), ("big", "after")])
def test_the_teacher_is_in_no_checkpoint_and_a_copy_of_it_trains(name, when):
    teacher, loader = TinyLM(), loader_of(map(pad, shards_with([3])[0]))
    module, start = Saving(when=when, token_loss_weight=0.5, **{name: teacher}), copy.deepcopy(teacher.state_dict())
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, **QUIET)
    trainer.fit(module, loader)
    trainer.save_checkpoint("student.ckpt")
    saved = torch.load("student.ckpt", weights_only=True)
    assert name not in saved["hyper_parameters"] | module.hparams_initial
    assert set(saved["state_dict"]) == {f"net.{key}" for key in start}
    assert all(torch.equal(values, start[key]) for key, values in teacher.state_dict().items())
    assert not any(torch.equal(saved["state_dict"][f"net.{key}"], start[key]) for key in start)

    loaded = Saving.load_from_checkpoint("student.ckpt")
    with pytest.raises(ValueError, match="needs a module as its `teacher`"):
        trainer.validate(loaded, loader, verbose=False)
    loaded.teacher = teacher
    torch.save(loaded, pickled := io.BytesIO())
    for each in (loaded, torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert each.training_step(next(iter(loader))) == module.training_step(next(iter(loader)))


def changed(kind, *arguments, **attributes):
    def build():
        model = kind(*arguments)
        vars(model).update(attributes)
        return model

    return build


@on(ZERO_3)
@pytest.mark.parametrize("kind", [Teacher, FusedTeacher])
def test_another_vocabulary_is_an_error_on_all_ranks(layout, kind):
    outcomes = fit(layout, Distilled(teacher=changed(kind, vocab_size=None)), uneven(layout), may_fail=True)
    assert_all_raise(outcomes, ValueError, "teacher has 14 token ids and the student 11", "set `vocab_size`")
    assert all(len(outcome.weights) == 1 for outcome in outcomes)


@on(DDP)
def test_an_id_that_the_teacher_lacks_on_one_rank_is_an_error_on_all(layout):
    def short():
        teacher = Teacher()
        teacher.embedding = nn.Embedding(VOCAB - 1, 6)
        return teacher

    shards = [[[{"input_ids": ids, "labels": ids}]] for ids in torch.tensor([[1, 2], [1, VOCAB - 1]])]
    assert_all_raise(fit(layout, Distilled(teacher=short), shards, may_fail=True), ValueError, "cannot read this batch")


def loss_of(module):
    return module.training_step(pad(shards_with([3])[0][0]))


def test_a_teacher_with_the_students_columns_is_padded_alike():
    stated, unstated = (Distilled(teacher=changed(Teacher, 16, vocab_size=size)).module() for size in (VOCAB, None))
    assert loss_of(stated) == loss_of(unstated)


def test_known_tokenizers_must_agree():
    module = Distilled().module()
    module.tokenizer = SimpleNamespace(get_vocab=lambda: {"a": 0, "b": 1})
    module.teacher.tokenizer = SimpleNamespace(get_vocab=lambda: {"a": 1, "b": 0})
    with pytest.raises(ValueError, match="'a' has the id 1 there and 0 here"):
        loss_of(module)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must"),
        ({"reverse_kl": "no"}, "True or False"),
        ({"token_loss_weight": -1}, "not negative"),
        ({"kl_weight": 0}, "both 0"),
        ({"z_loss": 0.1}, "Set token_loss_weight"),
        ({"head_kernel": print}, "no KL"),
        ({"teacher": "gpt2"}, "needs a module"),
        ({"teacher": Tokens(shift=False).module()}, "differ in `shift`"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        loss_of(Tokens(Student, {"teacher": Teacher()} | options).module())


def test_a_teacher_that_shares_a_trained_weight_is_refused():
    module = Distilled().module()
    module.teacher.embedding = module.net.embedding
    with pytest.raises(ValueError, match=r"embedding\.weight is also among the weights that train"):
        loss_of(module)
