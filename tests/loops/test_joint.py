"""Several optimizers under automatic optimization: all step on the window's gradient, and count as one update."""

import copy
import pickle
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from torch import optim
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, ReduceLROnPlateau

from lit_loss import verify
from lit_loss.loops.joint import JointOptimizer
from tests.harness.exactness import FLOAT32, SKIPPED, assert_exact, assert_updates, relative_error
from tests.harness.layouts import (
    DDP,
    ENGINES,
    FSDP,
    OFFLOAD,
    ONE_DEVICE,
    ZERO_0,
    ZERO_1,
    ZERO_2,
    ZERO_3,
    deepspeed_config,
    on,
    standalone,
)
from tests.harness.precision import BFLOAT16, FLOAT16, scaled_float16
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import assert_all_raise, fit, flat_weights, loader_of, run
from tests.harness.tasks import LM, Tokens, pad, ragged_shards, shards_with


class Configured(LM):
    def __init__(self, task):
        super().__init__(task)
        self.configure = task.configure

    def configure_optimizers(self):
        return self.configure(self.net)


def parts(net):
    return [net.mix.weight], [net.embedding.weight, net.head.weight], [net.mix.bias, net.head.bias]


def plain(net):
    return [optim.SGD(part, lr=2.0) for part in parts(net)]


def scheduled(net):
    """Two rules with state, of which one has two groups, and each a schedule of its own."""
    hidden, outer, biases = parts(net)
    first = optim.SGD(hidden, lr=2.0, momentum=0.5)
    second = optim.AdamW([{"params": outer}, {"params": biases, "weight_decay": 0}], lr=0.5, eps=0.5, weight_decay=0.1)
    schedulers = ExponentialLR(first, 0.5), LambdaLR(second, lambda step: 1 + step)
    return [first, second], [{"scheduler": scheduler, "interval": "step"} for scheduler in schedulers]


@dataclass
class Several(Tokens):
    module_class: type = Configured
    configure: object = plain


def reference(task, windows, clip=None):
    """The weights at the start and after each window, by plain PyTorch."""
    net = network_at(task)
    (optimizers, entries), weights = task.configure(net), [flat_weights(net)]
    for rows in windows:
        net.zero_grad()
        task.objective(net, rows).backward()
        assert not clip or torch.nn.utils.clip_grad_norm_(net.parameters(), clip) > clip
        for stepped in (*optimizers, *(entry["scheduler"] for entry in entries)):
            stepped.step()
        weights.append(flat_weights(net))
    return weights


def assert_follows(weights, expected, tolerance=FLOAT32):
    for found, wanted in zip(torch.stack(weights).diff(dim=0), torch.stack(expected).diff(dim=0), strict=True):
        assert relative_error(found, wanted) <= tolerance


def train(layout, task, shards, *, load=None, save=None, **arguments):
    def script(trainer, rank):
        trainer.fit(layout.module_of(task), loader_of(map(pad, shards[rank])), ckpt_path=load)
        if save:
            trainer.save_checkpoint(save)

    return run(layout, script, use_distributed_sampler=False, **arguments)


@on(*ENGINES, OFFLOAD[2], *standalone(DDP))
def test_each_follows_its_own_rule_and_schedule_on_the_clipped_gradient_and_resumes(layout, tmp_path):
    task, shards, path = Several(configure=scheduled), ragged_shards(layout.ranks, 4), tmp_path / "saved.ckpt"
    arguments = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "max_epochs": 9}
    first = train(layout, task, shards, save=path, max_steps=2, **arguments)[0]
    second = train(layout, task, shards, load=path, max_steps=4, **arguments)[0]
    assert (first.global_step, first.hooks["on_before_optimizer_step"], second.global_step) == (2, 2, 4)
    assert_follows(first.weights + second.weights[1:], reference(task, windows_of(shards, 2) * 2, clip=0.1))
    assert not first.warned("lr_scheduler.step()")


@on(ZERO_0, ZERO_2)
def test_deepspeeds_float32_copies_get_no_step_beside_the_updates(layout, tmp_path):
    task, shards = Several(configure=scheduled), ragged_shards(2, 2)
    weights = train(layout, task, shards, precision="bf16-mixed", max_steps=1, save=tmp_path / "saved")[0].weights
    weights += train(layout, task, shards, precision="bf16-mixed", load=tmp_path / "saved")[0].weights[1:]
    assert_follows(weights, reference(task, windows_of(shards, 1)), BFLOAT16)


@pytest.mark.fsdp
def test_a_checkpoint_moves_between_one_device_and_shards(tmp_path):
    task, shards = Several(configure=scheduled), ragged_shards(2, 1)
    whole = [[[row for shard in shards for row in shard[0]]]]
    weights = train(ONE_DEVICE, task, whole, save=tmp_path / "one")[0].weights
    one_file = FSDP.with_options(save_distributed_checkpoint=False)
    weights += train(one_file, task, shards, load=tmp_path / "one", save=tmp_path / "two", max_epochs=2)[0].weights[1:]
    weights += train(ONE_DEVICE, task, whole, load=tmp_path / "two", max_epochs=3)[0].weights[1:]
    assert_follows(weights, reference(task, windows_of(shards, 1) * 3))


@pytest.mark.parametrize(
    "form",
    [list, tuple, lambda each: (each, []), lambda each: [{"optimizer": optimizer} for optimizer in each]],
    ids=["list", "tuple", "two_lists", "dicts"],
)
def test_every_form_is_exact(form):
    assert_exact(ONE_DEVICE, Several(configure=lambda net: form(plain(net))), ragged_shards(1, 3), 2)


def test_each_plateau_scheduler_follows_its_own_monitor():
    def configure(net):
        first, second, third = plain(net)
        halved = partial(ReduceLROnPlateau, factor=0.5, threshold=0.99)
        return (
            {"optimizer": first, "lr_scheduler": halved(first, patience=0), "monitor": "val_loss"},
            {"optimizer": second},
            {"optimizer": third, "lr_scheduler": {"scheduler": halved(third, patience=1), "monitor": "train_loss"}},
        )

    shards, monitor = ragged_shards(1, 1), callbacks.LearningRateMonitor("epoch")
    outcome = fit(
        ONE_DEVICE, Several(configure=configure), shards, validation=shards, max_epochs=4, callbacks=[monitor]
    )
    rates = {name: [rate for _, rate in values] for name, values in outcome[0].logged.items() if "lr" in name}
    assert rates == {"lr-SGD": [2, 2, 1, 0.5], "lr-SGD-1": [2, 2, 2, 1], "lr-SGD-2": [2, 2, 2, 2]}


@on(ONE_DEVICE, ZERO_2)
def test_the_monitor_names_each_optimizer_and_changes_nothing(layout):
    task, shards = Several(configure=scheduled), ragged_shards(layout.ranks, 4)
    monitor = callbacks.LearningRateMonitor(log_momentum=True)
    outcome = fit(layout, task, shards, accumulate_grad_batches=2, callbacks=[monitor])[0]
    logged = {name: [value for _, value in values] for name, values in outcome.logged.items() if "lr" in name}
    assert logged == {"lr-SGD": [2, 1], "lr-SGD-momentum": [0.5, 0.5]} | {
        f"lr-AdamW/pg{group}{name}": values
        for group in (1, 2)
        for name, values in (("", [0.5, 1]), ("-momentum", [0.9, 0.9]))
    }
    assert_follows(outcome.weights, reference(task, windows_of(shards, 2)))


class Overflowing(Configured):
    def on_after_backward(self):
        if not self.global_step:
            self.net.mix.weight.grad *= torch.inf


@on(ONE_DEVICE, FSDP)
def test_an_overflow_in_one_optimizers_gradient_and_an_empty_window_skip_all(layout):
    sgd = partial(optim.SGD, lr=2.0, fused=layout is ONE_DEVICE)  # alone, a fused one would unscale by itself
    task = Several(Overflowing, configure=lambda net: list(map(sgd, parts(net))))
    shards = shards_with([3, 1, 0, 0, 5, 1], [2, 4, 0, 0, 2])[: layout.ranks]
    plugins = scaled_float16(1024.0)
    plugins[0].scaler.set_backoff_factor(0.5)
    outcomes = fit(layout, task, shards, accumulate_grad_batches=2, plugins=plugins)
    assert_updates(outcomes, task, [SKIPPED, SKIPPED, windows_of(shards, 2)[2]], tolerance=FLOAT16)


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.embedding)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.embedding, optimizer, lr=0.25)


def test_a_group_that_is_added_later_goes_to_the_last_optimizer_and_resumes():
    def configure(net):
        return [optim.SGD(net.mix.parameters(), lr=1, momentum=0.5), optim.Adam(net.head.parameters(), lr=0.1)]

    def go(*others, **arguments):
        task, shards = Several(configure=configure), ragged_shards(1, 1)
        return train(ONE_DEVICE, task, shards, callbacks=[Thawing(), *others], max_epochs=3, **arguments)[0]

    saving = callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    weights = go(saving, enable_checkpointing=True, save="after.ckpt").weights
    embedding = torch.stack(weights).diff(dim=0)[:, : Several().network().embedding.weight.numel()]
    assert embedding.abs().amax(1)[:2].tolist() == pytest.approx([0, 0.25], rel=1e-4)  # Adam's first step is its rate
    resumed = go(load="epoch=1.ckpt")
    assert torch.equal(resumed.weights[-1], weights[-1])
    assert not resumed.warned("frozen again")
    assert go(load="after.ckpt").warned("frozen again")


def test_stochastic_weight_averaging_replaces_all_schedules():
    def script(trainer, rank):
        trainer.fit(Several(configure=scheduled).module(), loader_of(map(pad, ragged_shards(1, 2)[0])))
        return [group["lr"] for group in trainer.optimizers[0].param_groups]

    averaging = callbacks.StochasticWeightAveraging(0.125, swa_epoch_start=2, annealing_epochs=1)
    outcome = run(ONE_DEVICE, script, max_epochs=3, callbacks=[averaging])[0]
    assert outcome.result == pytest.approx([0.125] * 3)
    assert_follows(outcome.weights[:3], reference(Several(configure=scheduled), windows_of(ragged_shards(1, 2), 1)))


def sharded_state(net):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    first = ZeroRedundancyOptimizer(net.mix.parameters(), optim.SGD, lr=2.0, momentum=0.5)
    return [first, optim.SGD([*net.embedding.parameters(), *net.head.parameters()], lr=2.0, momentum=0.5)]


def test_an_optimizer_that_shards_its_own_state_is_saved_whole(tmp_path):
    shards, task = ragged_shards(2, 1), Several(configure=sharded_state)
    weights = train(DDP, task, shards, save=tmp_path / "saved")[0].weights
    weights += train(DDP, task, shards, load=tmp_path / "saved", max_epochs=2)[0].weights[1:]
    alone = Several(configure=lambda net: ([optim.SGD(net.parameters(), lr=2.0, momentum=0.5)], []))
    assert_follows(weights, reference(alone, windows_of(shards, 1) * 2))


class Counting(optim.SGD):
    """Keeps a count that belongs to no parameter."""

    def step(self, closure=None):
        self.state["count"] = self.state.get("count", 0) + 1
        return super().step(closure)


@on(FSDP)
def test_state_that_belongs_to_no_parameter_resumes_from_shards(layout, tmp_path):
    def script(path, trainer, rank):
        task = Several(configure=lambda net: [Counting(part) for part in parts(net)])
        trainer.fit(task.module(), loader_of(map(pad, ragged_shards(2, 1)[rank])), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "saved")
        return [optimizer.state["count"] for optimizer in trainer.optimizers[0].optimizers]

    run(layout, partial(script, None), use_distributed_sampler=False)
    resumed = run(layout, partial(script, tmp_path / "saved"), use_distributed_sampler=False, max_epochs=2)
    assert resumed[0].result == [2, 2, 2]


def test_state_that_belongs_to_no_parameter_is_saved_and_copied():
    def build():
        return JointOptimizer([Counting(part) for part in parts(Several().network())], {})

    first, second = build(), build()
    first.optimizers[1].step()
    first.step()
    second.load_state_dict(first.state_dict())
    for joint in (second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert [optimizer.state["count"] for optimizer in joint.optimizers] == [1, 2, 1]


@pytest.mark.parametrize(
    ("configure", "message"),
    [
        (lambda net: [optim.Adam(net.parameters()), optim.SGD(net.head.parameters())], "net.head.weight is in opt"),
        (lambda net: [optim.LBFGS(net.mix.parameters()), optim.SGD(net.head.parameters())], "Give it all the param"),
    ],
)
def test_optimizers_that_cannot_share_a_step_are_refused_on_every_rank(configure, message):
    assert_all_raise(fit(DDP, Several(configure=configure), ragged_shards(2, 1), may_fail=True), ValueError, message)


def test_a_group_cannot_be_added_to_a_second_optimizer():
    net = Several().network()
    with pytest.raises(ValueError, match="holds already"):
        JointOptimizer(plain(net), {}).add_param_group({"params": net.mix.weight})


def test_a_checkpoint_of_another_number_of_optimizers_is_refused():
    alone = Several(configure=lambda net: optim.SGD([{"params": part} for part in parts(net)]))
    for saving, loading, message in ((alone, Several(), "stepped 1 "), (Several(), alone, "stepped 3 ")):
        train(ONE_DEVICE, saving, ragged_shards(1, 1), save="saved.ckpt")
        with pytest.raises(ValueError, match=message):
            train(ONE_DEVICE, loading, ragged_shards(1, 1), load="saved.ckpt", max_epochs=2)


class Trusting(optim.SGD):
    """Scales each parameter's step by its norm, as LARS and LAMB do."""

    def step(self, closure=None):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            parameter.grad *= parameter.detach().norm() / parameter.grad.norm()
        return super().step(closure)


def beside_sgd(kind, net):
    hidden, outer, biases = parts(net)
    return [optim.SGD(outer + biases, lr=2.0), kind(hidden, lr=0.1)], []


@pytest.mark.parametrize(
    ("layout", "configure", "message"),
    [
        (ZERO_1, lambda net: optim.Muon(parts(net)[0]), "Muon looks at each parameter as a whole"),
        (ZERO_2, lambda net: optim.Adafactor(net.parameters()), "Adafactor looks"),
        (ZERO_3, partial(beside_sgd, optim.Muon), "Muon looks"),
        (ZERO_2, partial(beside_sgd, Trusting), "Trusting looks"),
        (ZERO_2, partial(beside_sgd, optim.Adagrad), "Adagrad has built its state"),
    ],
)
def test_zero_refuses_what_its_flat_partitions_would_change(layout, configure, message):
    outcomes = fit(layout, Several(configure=configure), ragged_shards(2, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, message, "exact_ddp")


@pytest.mark.parametrize("name", ["Muon", "Lamb", "Adafactor"])
def test_zero_refuses_those_in_its_own_config_too(name):
    layout = deepspeed_config({"zero_optimization": {"stage": 2}, "optimizer": {"type": name}})
    assert_all_raise(fit(layout, Tokens(), ragged_shards(2, 1), may_fail=True), ValueError, name, "exact_ddp")


def test_schedulers_beside_one_in_deepspeeds_config_are_refused():
    layout = deepspeed_config({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2}}})
    outcomes = fit(layout, Several(configure=scheduled), ragged_shards(2, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, "Remove either")


@on(DDP, ZERO_0, FSDP)
@pytest.mark.parametrize("kind", [Trusting, optim.Adagrad])
def test_those_are_exact_where_parameters_keep_their_shapes(layout, kind):
    task, shards = Several(configure=partial(beside_sgd, kind)), ragged_shards(2, 2)
    assert_follows(fit(layout, task, shards)[0].weights, reference(task, windows_of(shards, 1)))


def test_verify_passes():
    rows, task = rows_of(ragged_shards(1, 5)), Several(configure=scheduled)
    report = verify(task.module, rows, collate_fn=pad, batch_size=2, accumulate_grad_batches=2, accelerator="cpu")
    assert report.ok, report
