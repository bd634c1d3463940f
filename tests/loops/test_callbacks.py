"""Lightning's own callbacks: each gives the result of one batch on one device, or is refused before any update."""

import json
import re
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    DeviceStatsMonitor,
    EMAWeightAveraging,
    LearningRateMonitor,
    ModelCheckpoint,
    ModelPruning,
    ModelSummary,
    RichProgressBar,
    SpikeDetection,
    StochasticWeightAveraging,
    ThroughputMonitor,
    TQDMProgressBar,
    WeightAveraging,
)
from torch.nn.utils import prune

from tests.harness.exactness import FLOAT32, assert_exact, assert_updates, relative_error
from tests.harness.layouts import DDP, ENGINES, FSDP, ONE_DEVICE, ZERO, ZERO_0, ZERO_1, ZERO_2, ZERO_3, on, standalone
from tests.harness.parallel import FusedLM
from tests.harness.reference import network_at, rows_of, sgd_update, windows_of
from tests.harness.runs import assert_all_raise, fit, flat_weights, flatten, loader_of, run
from tests.harness.tasks import LM, Tokens, pad, ragged_shards

K = 3


def uneven(layout):
    """With a short window, and a rank that runs dry."""
    return ragged_shards(layout.ranks, [5, 2])


class Final(Tokens):
    """Its result is the weights after the run."""

    def result(self, module):
        return flat_weights(module)


def reference_weights(windows):
    """At the start, and after each update."""
    weights = [flat_weights(network_at(Tokens()))]
    for rows in windows:
        weights.append(weights[-1] + sgd_update(Tokens(), weights[-1], rows).change)
    return weights


def moving_average(weights):
    average = weights[0]
    for new in weights[1:]:
        average = (average + new) / 2
    return average


def loss_at(weights, rows):
    return pytest.approx(Tokens().objective(network_at(Tokens(), weights), rows).item(), rel=FLOAT32)


@on(*ENGINES)
def test_monitors_change_nothing_and_report_each_update_once(layout):
    class Summarized(LM):
        def __init__(self, task):
            super().__init__(task)
            self.example_input_array = torch.zeros(1, 3, dtype=torch.long)

    class Counting(ModelSummary):
        def summarize(self, rows, parameters, *args, **kwargs):
            assert parameters == len(flat_weights(network_at(Tokens())))

    callbacks = [LearningRateMonitor("step", log_momentum=True), ThroughputMonitor(lambda batch: len(batch["labels"]))]
    callbacks += [Counting(), DeviceStatsMonitor(), RichProgressBar() if layout.is_deepspeed else TQDMProgressBar()]
    shards, arguments = uneven(layout), {"accumulate_grad_batches": K, "max_epochs": 2, "enable_progress_bar": True}
    outcomes = fit(layout, Tokens(Summarized), shards, validation=shards, callbacks=callbacks, **arguments)
    for outcome in outcomes:  # they are each rank's own
        outcome.updates = [{n: v for n, v in logged.items() if "train_" in n} for logged in outcome.updates]
    assert_updates(outcomes, Tokens(), windows_of(shards, K) * 2)
    assert outcomes[0].logged["lr-SGD"] == [(step, Tokens().learning_rate) for step in range(4)]


@on(ONE_DEVICE, ZERO_3, FSDP, *standalone(DDP))
def test_spike_detection_sees_the_loss_of_each_update(layout, tmp_path):
    class Spiking(LM):
        def loss_terms(self, batch):
            terms = super().loss_terms(batch)
            is_spike = self.global_step == 3
            return {name: replace(term, total=term.total * (50 if is_spike else 1)) for name, term in terms.items()}

    def script(trainer, rank):
        with pytest.raises(RuntimeError, match="spike detected"):
            trainer.fit(layout.module_of(Tokens(Spiking)), loader_of(map(pad, shards[rank])))
        return trainer.callbacks[0].running_mean.compute().item()

    shards, path = ragged_shards(layout.ranks, [11, 4]), tmp_path / "spikes.json"
    arguments = {"accumulate_grad_batches": K, "use_distributed_sampler": False}
    outcomes = run(layout, script, callbacks=[layout.own(SpikeDetection)(exclude_batches_path=path)], **arguments)
    windows = windows_of(shards, K)[:3]
    losses = [sgd_update(Tokens(), *pair).loss for pair in zip(reference_weights(windows), windows, strict=False)]
    assert [outcome.result for outcome in outcomes] == pytest.approx([sum(losses) / 3] * layout.ranks, rel=FLOAT32)
    assert json.loads(path.read_text()) == [2, 3]


@on(ONE_DEVICE, DDP, ZERO_0, ZERO_1, ZERO_2)
def test_weight_averaging_validates_and_ends_on_the_average_of_the_updates(layout):
    shards = uneven(layout)
    weights = reference_weights(windows_of(shards, K) * 2)
    for callback, average in (
        (layout.own(WeightAveraging)(), lambda weights: sum(weights) / len(weights)),
        (layout.own(EMAWeightAveraging)(decay=0.5), moving_average),
    ):
        # Validation also falls inside the second window, whose gradient must outlast the exchange of weights.
        arguments = {"validation": shards, "val_check_interval": 4, "callbacks": [callback]}
        for outcome in assert_exact(layout, Final(), shards, K, epochs=2, **arguments):
            assert relative_error(outcome.result, average(weights[1:])) <= FLOAT32
            expected = [loss_at(average(weights[1:end]), rows_of(shards)) for end in (2, 4)]
            assert [found["val_loss"] for found in outcome.validations] == expected


@on(DDP, ZERO_2)
def test_an_average_is_saved_and_resumed(layout, tmp_path):
    shards, path = uneven(layout), tmp_path / "saved.ckpt"
    weights = reference_weights(windows_of(shards, K) * 2)
    arguments = {"accumulate_grad_batches": K, "use_distributed_sampler": False}

    def resume(trainer, rank):
        trainer.fit(module := Tokens().module(), loader_of(map(pad, shards[rank])), ckpt_path=path)
        return flat_weights(module)

    def validate(trainer, rank):
        loader = loader_of(map(pad, shards[rank]))
        return trainer.validate(Tokens().module(), loader, ckpt_path=path, verbose=False)[0]["val_loss"]

    callbacks = [EMAWeightAveraging(decay=0.5), ModelCheckpoint(tmp_path, "saved")]
    first = fit(layout, Tokens(), shards, callbacks=callbacks, enable_checkpointing=True, accumulate_grad_batches=K)
    second = run(layout, resume, callbacks=[EMAWeightAveraging(decay=0.5)], max_epochs=2, **arguments)
    assert relative_error(second[0].result, moving_average(weights[1:])) <= FLOAT32
    assert first[0].warned("does not use their average") == layout.is_deepspeed
    saved = weights[2] if layout.is_deepspeed else moving_average(weights[1:3])
    assert run(layout, validate, **arguments)[0].result == loss_at(saved, rows_of(shards))


@on(ONE_DEVICE, DDP)
def test_stochastic_weight_averaging_ends_on_the_average_of_the_epochs(layout):
    shards, callback = uneven(layout), StochasticWeightAveraging(Tokens().learning_rate, swa_epoch_start=2)
    weights = reference_weights(windows_of(shards, K) * 3)
    for outcome in assert_exact(layout, Final(), shards, K, epochs=3, callbacks=[callback]):
        assert relative_error(outcome.result, (weights[2] + weights[4]) / 2) <= FLOAT32


def trained_plainly(net, optimizer, windows):
    for rows in windows:
        optimizer.zero_grad()
        Tokens().objective(net, rows).backward()
        optimizer.step()


class Pruned(Tokens):
    def result(self, module):
        return flatten(values for _, values in sorted(module.net.state_dict().items()))


@on(ONE_DEVICE, DDP, ZERO_0, ZERO_1, ZERO_2)
def test_pruning_is_that_of_one_batch(layout):
    shards, net = uneven(layout), network_at(Tokens())
    optimizer = torch.optim.SGD(net.parameters(), Tokens().learning_rate)
    pruned = [(layer, "weight") for layer in net.children()]
    for _ in range(2):
        trained_plainly(net, optimizer, windows_of(shards, K))
        prune.global_unstructured(pruned, prune.L1Unstructured, amount=0.3)
    for layer, name in pruned:
        prune.remove(layer, name)
    expected = flatten(values for _, values in sorted(net.state_dict().items()))

    callback = ModelPruning("l1_unstructured", (), ["weight"], amount=0.3, use_lottery_ticket_hypothesis=False)
    # The fused output layer must not read the head's weight past the hook that masks it.
    for outcome in fit(layout, Pruned(FusedLM), shards, accumulate_grad_batches=K, max_epochs=2, callbacks=[callback]):
        assert relative_error(outcome.result, expected) <= FLOAT32


@on(ONE_DEVICE, DDP)
def test_pruning_after_a_validation_is_refused_only_inside_a_window(layout):
    shards = ragged_shards(layout.ranks, [5, 2])

    def pruned(interval):
        callback = ModelPruning("l1_unstructured", (), ["weight"], amount=0.3, prune_on_train_epoch_end=False)
        arguments = {"accumulate_grad_batches": K, "val_check_interval": interval, "callbacks": [callback]}
        return fit(layout, Pruned(), shards, validation=shards, may_fail=True, **arguments)

    assert_all_raise(pruned(2), ValueError, "a multiple of accumulate_grad_batches")

    # After the first update it prunes, and takes the weights back to their first values.
    net, first = network_at(Tokens()), network_at(Tokens())
    optimizer, windows = torch.optim.SGD(net.parameters(), Tokens().learning_rate), windows_of(shards, K)
    trained_plainly(net, optimizer, windows[:1])
    prune.global_unstructured([(layer, "weight") for layer in net.children()], prune.L1Unstructured, amount=0.3)
    for layer, start in zip(net.children(), first.children(), strict=True):
        layer.weight_orig.data = start.weight.data
    trained_plainly(net, optimizer, windows[1:])
    for layer in net.children():
        prune.remove(layer, "weight")
    expected = flatten(values for _, values in sorted(net.state_dict().items()))
    assert all(relative_error(outcome.result, expected) <= FLOAT32 for outcome in pruned(K))


@on(DDP, ZERO_0)
def test_random_pruning_leaves_all_ranks_with_the_same_weights(layout):
    class Unseeded(LM):
        def on_train_start(self):
            torch.manual_seed(self.global_rank)

    callback = ModelPruning("random_unstructured", amount=0.3, resample_parameters=True)
    first, second = fit(layout, Pruned(Unseeded), uneven(layout), max_epochs=2, callbacks=[callback])
    assert torch.equal(first.result, second.result)
    assert (first.result == 0).double().mean() == pytest.approx(0.51, abs=0.01)


class WithBackbone(LM):
    @property
    def backbone(self):
        return self.net.mix

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.learning_rate, momentum=0.5)


@on(ONE_DEVICE, DDP, FSDP, FSDP.with_options(save_distributed_checkpoint=False))
def test_a_backbone_is_unfrozen_as_on_one_batch_and_stays_so_after_a_resume(layout, tmp_path):
    shards, net, rate = uneven(layout), network_at(Tokens()), Tokens().learning_rate
    optimizer = torch.optim.SGD([*net.embedding.parameters(), *net.head.parameters()], rate, momentum=0.5)
    trained_plainly(net, optimizer, windows_of(shards, K))
    optimizer.add_param_group({"params": net.mix.parameters(), "lr": rate / 2})
    net.zero_grad()
    trained_plainly(net, optimizer, windows_of(shards, K))

    def callbacks():
        return [BackboneFinetuning(1, lambda epoch: 1.0, backbone_initial_ratio_lr=0.5)]

    arguments = {"accumulate_grad_batches": K, "max_epochs": 2, "enable_checkpointing": True}
    saving = [*callbacks(), ModelCheckpoint(tmp_path, "saved")]
    for outcome in fit(layout, Final(WithBackbone), shards, callbacks=saving, **arguments):
        assert relative_error(outcome.result, flat_weights(net)) <= FLOAT32

    def resume(trainer, rank):
        module = Tokens(WithBackbone).module()
        trainer.fit(module, loader_of(map(pad, shards[rank])), ckpt_path=tmp_path / "saved.ckpt")
        return flat_weights(module)

    trained_plainly(net, optimizer, windows_of(shards, K))
    arguments = {"accumulate_grad_batches": K, "max_epochs": 3, "use_distributed_sampler": False}
    for outcome in run(layout, resume, callbacks=callbacks(), **arguments):
        assert relative_error(outcome.result, flat_weights(net)) <= FLOAT32


@on(DDP, *ZERO, FSDP, *standalone(FSDP))
def test_what_an_engine_cannot_do_is_refused_before_any_update(layout):
    """The tests above, and those of the tuner, follow each piece of advice."""
    own = layout.own
    cases = [(own(BatchSizeFinder)(), ValueError, 'strategy="auto" and devices=1')]
    if layout != DDP:
        cases.append((own(StochasticWeightAveraging)(0.1), ValueError, "exact_ddp"))
    if layout.is_deepspeed:
        cases.append((own(BackboneFinetuning)(), NotImplementedError, "different strategy"))
    if layout in (ZERO_1, ZERO_2):
        cases.append((ModelPruning("l1_unstructured"), ValueError, "use_lottery_ticket_hypothesis=False"))
    if layout.name in (ZERO_3.name, FSDP.name):
        for callback in (own(ModelPruning)("l1_unstructured"), own(WeightAveraging)(), own(EMAWeightAveraging)()):
            cases.append((callback, ValueError, '"exact_ddp" or "exact_deepspeed_stage_2"'))
    for callback, kind, advice in cases:
        outcomes = fit(layout, Tokens(WithBackbone), uneven(layout), callbacks=[callback], may_fail=True)
        assert_all_raise(outcomes, kind, advice)
        assert not any(outcome.weights for outcome in outcomes)


def test_the_manual_lists_every_callback_of_the_installed_lightning():
    page = (Path(__file__).parents[2] / "docs" / "callbacks.md").read_text("utf-8")
    assert set(L.pytorch.callbacks.__all__) <= set(re.findall(r"`(\w+)`", page))
