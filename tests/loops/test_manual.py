"""Manual optimization: each loss is normalized over the window, and what would depend on the split is refused."""

from dataclasses import dataclass, field

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lit_loss import LossTerm, NormalizedLossMixin, TokenLossMixin
from lit_loss.data import TextDataModule
from tests.harness.coupled import CLIP, Contrastive, pair_row
from tests.harness.exactness import FLOAT32, SKIPPED, assert_updates, relative_error
from tests.harness.layouts import DDP, DDP_3, FSDP, ONE_DEVICE, ZERO_2, on, standalone
from tests.harness.precision import FLOAT16
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import assert_all_raise, fit, flat_weights, run
from tests.harness.tasks import LM, VOCAB, Task, TaskModule, Tokens, pad, ragged_shards, shards_with, weighted_row


class Stepping:
    """One loss and one optimizer."""

    clip = None

    def __init__(self, task):
        super().__init__(task)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.normalized_loss(self.loss_terms(batch)))
        if self.ends_window:
            self.update(self.optimizers())

    def update(self, optimizer):
        self.clip_gradients(optimizer, self.clip)
        optimizer.step()
        optimizer.zero_grad()


class ManualLM(Stepping, LM):
    pass


class ClippingLM(ManualLM):
    clip = 0.2


class ManualCLIP(Stepping, CLIP):
    pass


def gan_row(rng):
    """Only some rows have a real sample, so the two losses have different counts."""
    values = {"real": [rng.gauss(1, 1) for _ in range(3)], "noise": [rng.gauss(0, 1) for _ in range(2)]}
    return {key: torch.tensor(row) for key, row in values.items()} | {"has_real": torch.tensor(rng.random() < 0.7)}


class Players(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3))
        self.critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))

    def generator_losses(self, batch):
        return F.softplus(-self.critic(self.generator(batch["noise"].to(self.critic[0].bias.dtype))))[:, 0]

    def critic_losses(self, batch):
        real, noise = (batch[key].to(self.critic[0].bias.dtype) for key in ("real", "noise"))
        losses = F.softplus(-self.critic(real)) + F.softplus(self.critic(self.generator(noise).detach()))
        return losses[:, 0] * batch["has_real"]


class GAN(NormalizedLossMixin, TaskModule):
    def __init__(self, task):
        super().__init__(task, **task.options)
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), self.learning_rate) for part in self.net.children()]

    def loss_counts(self, batch):
        return {"generator": len(batch["noise"]), "critic": batch["has_real"].sum()}

    def add_gradient(self, name, batch, optimizer):
        with optimizer.toggle_model():
            total = getattr(self.net, f"{name}_losses")(batch).sum()
            self.manual_backward(self.normalized_loss({name: LossTerm(total, self.loss_counts(batch)[name])}))

    def training_step(self, batch):
        for name, optimizer in zip(("generator", "critic"), self.optimizers(), strict=True):
            self.add_gradient(name, batch, optimizer)
        if self.ends_window:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()


class AlternatingGAN(GAN):
    """The critic steps twice, and the generator then plays against the new one."""

    def training_step(self, batch):
        of_generator, of_critic = self.optimizers()
        for name, optimizer in [("critic", of_critic), ("critic", of_critic), ("generator", of_generator)]:
            optimizer.zero_grad()
            self.add_gradient(name, batch, optimizer)
            optimizer.step()


@dataclass
class Game(Task):
    module_class: type = GAN
    options: dict = field(default_factory=dict)
    learning_rate: float = 0.5

    def build(self):
        return Players()

    def after_update(self, weights, rows):
        """The new weights, and each player's loss when it was first computed."""
        net, batch, losses = network_at(self, weights), pad(rows), {}
        is_alternating = issubclass(self.module_class, AlternatingGAN)
        for names in [["critic"], ["critic"], ["generator"]] if is_alternating else [["generator", "critic"]]:
            gradients = {}
            for name in names:
                count = len(rows) if name == "generator" else batch["has_real"].sum()
                loss, parameters = (
                    getattr(net, f"{name}_losses")(batch).sum() / count,
                    [*getattr(net, name).parameters()],
                )
                gradients |= dict(zip(parameters, torch.autograd.grad(loss, parameters), strict=True))
                losses.setdefault(f"train_{name}", loss.item())
            for parameter, gradient in gradients.items():
                parameter.data -= self.learning_rate * gradient
        return flat_weights(net), losses


def assert_game(outcomes, task, windows, tolerance=FLOAT32):
    for outcome in outcomes:
        assert all(map(torch.equal, outcome.weights, outcomes[0].weights))
    first = outcomes[0]
    for old, new, rows, logged in zip(first.weights[:-1], first.weights[1:], windows, first.updates, strict=True):
        expected, losses = task.after_update(old, rows)
        assert (expected - old).norm() >= 0.01 * old.norm()
        assert relative_error(new - old, expected - old) <= tolerance
        assert {name: logged[name] for name in losses} == pytest.approx(losses, rel=tolerance)


def game_shards(ranks, microbatches):
    shards = ragged_shards(ranks, microbatches, make_row=gan_row)
    for batch in shards[0]:
        batch[0]["has_real"] = torch.tensor(True)
    return shards


def every(count):
    return {"microbatches_per_window": count}


@on(ONE_DEVICE, DDP_3, *standalone(DDP))
@pytest.mark.parametrize("module_class", [ManualLM, ClippingLM])
def test_one_loss_is_exact_with_fillers_and_a_short_window(layout, module_class):
    task, shards = Tokens(module_class, every(3)), ragged_shards(layout.ranks, [8, 4, 6], make_row=weighted_row)
    outcomes = fit(layout, task, shards, max_epochs=2)
    assert_updates(outcomes, task, windows_of(shards, 3) * 2, clip=module_class.clip)
    assert [step for step, _ in outcomes[0].logged["train_loss"]] == list(range(6))


@on(DDP)
def test_a_loss_over_the_whole_window_is_exact(layout):
    task, shards = Contrastive(ManualCLIP, every(3)), ragged_shards(2, [6, 2], make_row=pair_row)
    assert_updates(fit(layout, task, shards), task, windows_of(shards, 3))


@on(ONE_DEVICE, DDP_3)
@pytest.mark.parametrize(("module_class", "count", "steps"), [(GAN, 3, 2), (AlternatingGAN, 1, 3)])
def test_a_gan_is_exact_on_uneven_ranks(layout, module_class, count, steps):
    task, shards = Game(module_class, every(count)), game_shards(layout.ranks, [7, 4, 5])
    outcomes = fit(layout, task, shards)
    assert_game(outcomes, task, windows := windows_of(shards, count))
    assert outcomes[0].global_step == steps * len(windows)


def test_a_compiled_gan_is_exact():
    class Compiled(Game):
        def module(self):
            return torch.compile(super().module(), backend="eager")

    task, shards = Compiled(options=every(2)), game_shards(1, 3)
    assert_game(fit(ONE_DEVICE, task, shards), task, windows_of(shards, 2))


@pytest.mark.parametrize(
    ("flags", "count", "text"),
    [
        ((False, True), 2, None),
        ((True, True), 1, None),
        ((None, None), 1, "say which loss includes the window's"),
        ((True, True), 2, "without accumulation"),
        ((False, False), 2, "has reached the window's loss"),
    ],
)
def test_a_step_with_several_losses_says_which_has_the_windows(flags, count, text):
    class Twice(ManualCLIP):
        def training_step(self, batch):
            first, second = flags
            loss = self.normalized_loss({}, with_window_loss=first)
            if count == 1:  # as a sharpness-aware step does
                self.manual_backward(loss)
                self.optimizers().zero_grad()
            self.manual_backward(self.normalized_loss({}, with_window_loss=second))
            if self.ends_window:
                self.update(self.optimizers())

    task = Contrastive(Twice, every(count))
    shards = [[rows_of(ragged_shards(1, 3, seed=seed, make_row=pair_row)) for seed in (0, 1)]]
    outcomes = fit(ONE_DEVICE, task, shards, may_fail=text is not None)
    if text is None:
        assert_updates(outcomes, task, windows_of(shards, count))
    else:
        assert_all_raise(outcomes, RuntimeError, text)


def test_a_loss_scale_that_changes_does_not_do_so_between_two_optimizers():
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
    task, shards = Game(options=every(2)), game_shards(1, 6)
    outcomes = fit(ONE_DEVICE, task, shards, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert_game(outcomes, task, windows_of(shards, 2), FLOAT16)
    assert scaler.get_scale() == 4 * 2**3


class Routed(nn.Module):
    """A row picks one of three tables, of which the first has a sparse gradient."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(VOCAB, VOCAB, sparse=index == 0) for index in range(3))

    def forward(self, input_ids):
        return self.tables[input_ids.shape[1] % 3](input_ids)


@on(DDP)
def test_ranks_may_use_different_parameters(layout):
    class Routing(Tokens):
        def build(self):
            return Routed()

        def objective(self, net, rows):
            losses = [
                F.cross_entropy(net(r["input_ids"][None])[0, :-1], r["labels"][1:], reduction="sum") for r in rows
            ]
            return sum(losses) / sum((row["labels"] != -100).sum() for row in rows)

        def result(self, module):
            return module.seen

    class Watching(ManualLM):
        def update(self, optimizer):
            self.seen.append([table.weight.grad is not None for table in self.net.tables])
            optimizer.step()
            optimizer.zero_grad()

    task, shards = Routing(Watching, every(2), learning_rate=5.0), shards_with([1, 2], [2, 5])
    outcome = fit(layout, task, shards)[1]
    net = network_at(task)
    task.objective(net, rows_of(shards)).backward()
    gradient = torch.cat([(p * 0 if p.grad is None else p.grad.to_dense()).flatten() for p in net.parameters()])
    assert relative_error(outcome.weights[1] - outcome.weights[0], -5 * gradient) <= FLOAT32
    assert outcome.result == [[True, True, False]]


@on(DDP)
def test_windows_that_are_empty_or_not_finite_are_skipped(layout):
    class Spoiling(ManualLM):
        def configure_optimizers(self):  # with a decay, by which a step on zero gradients would show
            return torch.optim.SGD(self.parameters(), self.learning_rate, weight_decay=1e-7)

        def loss_terms(self, batch):
            return super().loss_terms(
                batch | ({"token_scales": batch["labels"] * torch.nan} if "spoilt" in batch else {})
            )

    shards = shards_with([0, 0, 3, 2, 4, 1], [0, 0, 2, 2, 5])
    shards[1][2][0]["spoilt"] = torch.tensor(True)
    task = Tokens(Spoiling, every(2) | {"on_nonfinite": "skip"})
    assert_updates(fit(layout, task, shards), task, [SKIPPED, SKIPPED, windows_of(shards, 2)[2]])
    outcomes = fit(layout, Tokens(Spoiling, every(2)), shards, may_fail=True)
    assert_all_raise(outcomes, FloatingPointError, "non-finite on rank 1")


class NoisyGAN(GAN):
    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 0.05) for part in self.net.children()]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]

    def training_step(self, batch):
        super().training_step(batch | {"noise": torch.randn_like(batch["noise"])})
        for scheduler in self.lr_schedulers() if self.ends_window else ():
            scheduler.step()


@on(ONE_DEVICE, DDP)
def test_a_run_resumes_exactly_from_any_batch(layout, tmp_path):
    rows = rows_of(game_shards(1, 12))[: 10 * layout.ranks]
    rows = [row | {"has_real": torch.tensor(True)} for row in rows]

    def save(trainer, *_):
        trainer.save_checkpoint(tmp_path / f"{trainer.fit_loop.total_batch_idx}.ckpt")

    def script(trainer, rank, path=None):
        L.seed_everything(0, verbose=False)
        trainer.fit(Game(NoisyGAN, every(2)).module(), DataLoader(rows, 2, shuffle=True), ckpt_path=path)

    unbroken = run(layout, script, max_epochs=2, callbacks=[LambdaCallback(on_train_batch_end=save)])[0]
    for batch, windows in [(1, 1), (2, 1), (4, 3), (6, 4)]:
        resumed = run(layout, lambda *a, batch=batch: script(*a, tmp_path / f"{batch}.ckpt"), max_epochs=2)[0]
        assert torch.equal(resumed.weights[-1], unbroken.weights[-1])
        assert resumed.logged["train_critic"] == unbroken.logged["train_critic"][windows:]
        assert resumed.global_step == unbroken.global_step == 12


def test_no_checkpoint_is_saved_between_two_optimizers(tmp_path):
    def fail_at_the_second(trainer, module, optimizer):
        if optimizer is trainer.optimizers[1]:
            raise KeyError("between")

    callbacks = [
        ModelCheckpoint(tmp_path, save_on_exception=True),
        LambdaCallback(on_before_optimizer_step=fail_at_the_second),
    ]
    outcome = fit(ONE_DEVICE, Game(), game_shards(1, 2), callbacks=callbacks, enable_checkpointing=True, may_fail=True)[
        0
    ]
    assert outcome.warned("middle of an update")
    assert not list(tmp_path.iterdir())


def steps_early(module, batch, optimizer):
    module.manual_backward(module.normalized_loss(module.loss_terms(batch)))
    optimizer.step()


def steps_unwrapped(module, batch, optimizer):
    steps_early(module, batch, optimizer.optimizer)


def clears_first(module, batch, optimizer):
    optimizer.zero_grad()
    Stepping.training_step(module, batch)


def clears_in_place(module, batch, optimizer):
    optimizer.zero_grad(set_to_none=False)
    Stepping.training_step(module, batch)


def clips_each_time(module, batch, optimizer):
    Stepping.training_step(module, batch)
    module.clip_gradients(optimizer, 0.1)


def bypasses_lightning(module, batch, optimizer):
    module.normalized_loss(module.loss_terms(batch)).backward()
    if module.ends_window:
        optimizer.step()


def adds_a_penalty_by_itself(module, batch, optimizer):
    module.manual_backward(module.normalized_loss(module.loss_terms(batch)))
    module(batch["input_ids"]).square().mean().backward()


def clamps_each_time(module, batch, optimizer):
    Stepping.training_step(module, batch)
    for parameter in () if module.ends_window else module.parameters():
        parameter.grad.data.clamp_(-0.01, 0.01)


def schedules_each_time(module, batch, optimizer):
    Stepping.training_step(module, batch)
    module.lr_schedulers().step()


def takes_another_loss(module, batch, optimizer):
    module.manual_backward(module.normalized_loss(module.loss_terms(batch)))
    module.manual_backward(module(batch["input_ids"]).mean())


def steps_between_losses(module, batch, optimizer):
    Stepping.training_step(module, batch)
    module.manual_backward(module.normalized_loss(module.loss_terms(batch)))


def skips_fillers(module, batch, optimizer):
    if not module.is_filler:
        Stepping.training_step(module, batch)


MISTAKES = {
    steps_early: "after 1 of the window's 2 microbatches",
    steps_unwrapped: "`if self.ends_window:`",
    clears_first: "was cleared or changed inside a window",
    clears_in_place: "was cleared or changed inside a window",
    clips_each_time: "was cleared or changed inside a window",
    bypasses_lightning: "instead of `loss.backward()`",
    adds_a_penalty_by_itself: "instead of `loss.backward()`",
    clamps_each_time: "was cleared or changed inside a window",
    schedules_each_time: "A scheduler stepped inside a window",
    takes_another_loss: "must pass the result of `normalized_loss(terms)` to `manual_backward`",
    steps_between_losses: "Run all backward passes first",
    skips_fillers: "for every batch",
}


@on(DDP)
@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.__name__)
def test_what_would_depend_on_the_split_raises_on_all_ranks(layout, mistake):
    class Mistaken(ManualLM):
        def training_step(self, batch):
            mistake(self, batch, self.optimizers())

        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    outcomes = fit(layout, Tokens(Mistaken, every(2)), ragged_shards(2, [2, 1]), may_fail=True)
    assert_all_raise(outcomes, RuntimeError, MISTAKES[mistake])


@pytest.mark.parametrize(
    ("layout", "task", "arguments", "text"),
    [
        (ZERO_2, Tokens(ManualLM), {}, 'Select strategy="exact_ddp"'),
        pytest.param(FSDP, Tokens(ManualLM), {}, 'Select strategy="exact_ddp"', marks=pytest.mark.fsdp),
        (DDP.with_options(static_graph=True), Tokens(ManualLM), {}, "static_graph"),
        (ONE_DEVICE, Tokens(ManualLM), {"accumulate_grad_batches": 4}, "microbatches_per_window=4"),
        (ONE_DEVICE, Tokens(LM, every(4)), {}, "Trainer(accumulate_grad_batches=4)"),
        (ONE_DEVICE, Tokens(ManualLM, every(0)), {}, "at least 1"),
    ],
    ids=["deepspeed", "fsdp", "static_graph", "trainer's option", "automatic", "zero"],
)
def test_set_ups_that_are_refused(layout, task, arguments, text):
    assert_all_raise(fit(layout, task, ragged_shards(layout.ranks, 1), may_fail=True, **arguments), ValueError, text)


def test_the_option_may_be_set_in_setup_or_come_from_the_global_batch():
    class Late(ManualLM):
        def setup(self, stage):
            self.microbatches_per_window = 2

    shards = ragged_shards(1, 4)
    assert_updates(fit(ONE_DEVICE, Tokens(Late), shards), Tokens(), windows_of(shards, 2))

    def script(trainer, rank):
        options = {"val_fraction": 0, "test_fraction": 0, "packing": False, "batch_size": 2, "global_batch_size": 6}
        trainer.fit(Tokens(ManualLM).module(), TextDataModule(dataset=[[1, 2, 3]] * 12, max_length=8, **options))
        return trainer.accumulate_grad_batches

    outcome = run(ONE_DEVICE, script)[0]
    assert (outcome.global_step, outcome.hooks["on_train_batch_end"], outcome.result) == (2, 6, 1)


def test_a_wrapped_class_keeps_an_argument_of_that_name():
    class Own(L.LightningModule):
        def __init__(self, microbatches_per_window=8):
            super().__init__()
            self.save_hyperparameters()

    class Wrapped(TokenLossMixin, Own):
        pass

    assert Wrapped(shift=True).hparams.microbatches_per_window == 8
    assert Wrapped(shift=True, microbatches_per_window=1).hparams.microbatches_per_window == 1
