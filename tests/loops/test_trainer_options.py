"""Trainer options, callbacks and hooks that change where windows begin and end."""

import datetime
from copy import deepcopy

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback

from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.layouts import DDP, ENGINES, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.linear import Linear, gradients
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import Unsized, assert_all_raise, fit, loader_of, run
from tests.harness.tasks import LM, Tokens, pad, ragged_shards

SOME = (ONE_DEVICE, DDP, ZERO_2)


@on(*SOME)
@pytest.mark.parametrize(("limit", "as_loader"), [(5, loader_of), (5, Unsized), (0.5, loader_of)])
def test_limit_train_batches_ends_a_window(layout, limit, as_loader):
    shards = ragged_shards(layout.ranks, [10, 4])
    arguments = {"accumulate_grad_batches": 3, "max_epochs": 2, "limit_train_batches": limit}
    outcomes = fit(layout, Tokens(), shards, as_loader=as_loader, **arguments)
    assert_updates(outcomes, Tokens(), windows_of([shard[:5] for shard in shards], 3) * 2)


@on(*SOME)
def test_max_steps_counts_updates(layout):
    shards = ragged_shards(layout.ranks, [5, 3])
    outcomes = fit(layout, Tokens(), shards, accumulate_grad_batches=2, max_steps=4, max_epochs=-1)
    assert_updates(outcomes, Tokens(), (windows_of(shards, 2) * 2)[:4])


@on(*SOME)
def test_estimated_stepping_batches_is_the_number_of_updates_on_every_rank(layout):
    class Planning(LM):
        def configure_optimizers(self):
            self.seen.append(self.trainer.estimated_stepping_batches)
            return super().configure_optimizers()

    for outcome in assert_exact(layout, Tokens(Planning), ragged_shards(layout.ranks, [5, 1]), 2, epochs=2):
        assert outcome.result == [outcome.global_step] == [6]


@on(*ENGINES)
@pytest.mark.parametrize("interval", [3, 0.5])
def test_validating_inside_a_window_leaves_it_exact(layout, interval):
    shards, validation = ragged_shards(layout.ranks, [6, 4]), ragged_shards(layout.ranks, [2, 3], seed=1)
    arguments = {"validation": validation, "val_check_interval": interval, "num_sanity_val_steps": 2}
    for outcome in assert_exact(layout, Tokens(), shards, 4, **arguments):
        expected = [Tokens().objective(network_at(Tokens(), w), rows_of(validation)) for w in outcome.weights[::2]]
        assert [found["val_loss"] for found in outcome.validations] == pytest.approx([e.item() for e in expected])


def test_validating_by_the_clock_keeps_the_ranks_together():
    interval, validation = datetime.timedelta(microseconds=1), ragged_shards(2, [1, 2], seed=1)
    outcomes = assert_exact(DDP, Tokens(), ragged_shards(2, 6), 2, validation=validation, val_check_interval=interval)
    assert len(outcomes[0].validations) == len(outcomes[1].validations) == 3


@on(*SOME)
@pytest.mark.parametrize("batches", [True, 3])
def test_fast_dev_run_makes_one_exact_update(layout, batches):
    shards = ragged_shards(layout.ranks, 6)
    outcomes = fit(layout, Tokens(), shards, validation=shards, accumulate_grad_batches=4, fast_dev_run=batches)
    assert_updates(outcomes, Tokens(), windows_of([shard[: int(batches)] for shard in shards], 4))
    assert len(outcomes[0].validations) == 1


@on(*ENGINES)
def test_a_scheduled_accumulation_is_exact(layout):
    shards, schedule = ragged_shards(layout.ranks, [5, 4]), GradientAccumulationScheduler({0: 4, 1: 2, 2: 3})
    outcomes = fit(layout, Tokens(), shards, max_epochs=3, callbacks=[schedule])
    assert_updates(outcomes, Tokens(), [rows for size in (4, 2, 3) for rows in windows_of(shards, size)])


@on(*SOME)
def test_the_accumulation_may_change_between_windows_but_not_inside_one(layout):
    def changing_after(batch):
        def change(trainer, module, outputs, _, batch_idx):
            trainer.accumulate_grad_batches = 3 if batch_idx >= batch else 2

        return {
            "accumulate_grad_batches": 2,
            "callbacks": [LambdaCallback(on_train_batch_end=change)],
        }

    shards = ragged_shards(layout.ranks, 6)
    windows = [rows_of([shard[start:end] for shard in shards]) for start, end in ((0, 2), (2, 3), (3, 6))]
    assert_updates(fit(layout, Tokens(), shards, **changing_after(1)), Tokens(), windows)
    assert_all_raise(fit(layout, Tokens(), shards, may_fail=True, **changing_after(0)), RuntimeError, "inside a window")


class EndsEarly(LM):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (0, 3) else None


@on(ONE_DEVICE, DDP)
def test_an_epoch_that_is_ended_inside_a_window_leaves_no_gradient_behind(layout):
    shards = ragged_shards(layout.ranks, 4)
    outcomes = fit(layout, Tokens(EndsEarly), shards, accumulate_grad_batches=2, max_epochs=2)
    assert_updates(outcomes, Tokens(), windows_of(shards, 2)[:1] + windows_of(shards, 2))


def test_deepspeed_refuses_an_epoch_that_is_ended_inside_a_window():
    outcomes = fit(
        ZERO_2, Tokens(EndsEarly), ragged_shards(2, 4), accumulate_grad_batches=2, max_epochs=2, may_fail=True
    )
    assert_all_raise(outcomes, RuntimeError, "ended inside a window", "limit_train_batches")


@on(*SOME)
def test_transfer_hooks_run_once_per_microbatch_after_counting(layout):
    class Transferring(LM):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.seen.append("before")
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            self.seen.append("transfer")
            return {key: value.to(device) for key, value in batch.items()}

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.seen.append("after")
            return {"input_ids": batch["raw"], "labels": batch["labels"]}

    class Raw(Tokens):
        def collate(self, rows):
            return {"raw": pad(rows)["input_ids"], "labels": pad(rows)["labels"]}

    for outcome in assert_exact(layout, Raw(Transferring), ragged_shards(layout.ranks, 3), 2):
        assert outcome.result == ["before", "transfer", "after"] * 3


@on(ONE_DEVICE, DDP)
def test_clipping_by_value_sees_the_whole_windows_gradient(layout):
    batches = [[(0, 6.0)], [(1, 1.0)]]
    shards = [batches[rank :: layout.ranks] for rank in range(layout.ranks)]
    arguments = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"}
    assert gradients(fit(layout, Linear(2), shards, **arguments)[0]) == [[1.0, 0.5]]


def refusing_to_recompile():
    # Not inside the script, whose closure would then hold a config module that cannot be sent to a rank.
    return torch._dynamo.config.patch(error_on_recompile=True)


@on(ONE_DEVICE, DDP)
def test_a_compiled_step_is_exact_and_is_one_graph_for_any_count(layout):
    shards = ragged_shards(layout.ranks, [8, 7])

    def script(trainer, rank):
        torch.compiler.reset()
        # Two shapes would each be compiled, so every microbatch gets the same.
        blank = {"input_ids": torch.zeros(16, dtype=torch.long), "labels": torch.full((16,), -100)}
        loader = loader_of(pad([*rows, *[blank] * (4 - len(rows))]) for rows in shards[rank])
        with refusing_to_recompile():
            trainer.fit(torch.compile(Tokens().module(), backend="aot_eager", fullgraph=True), loader, loader)

    outcomes = run(layout, script, accumulate_grad_batches=3, use_distributed_sampler=False)
    assert_updates(outcomes, Tokens(), windows_of(shards, 3))


@on(DDP, ZERO_2)
def test_a_compiled_network_is_exact(layout):
    class Compiled(LM):
        def configure_model(self):
            torch.compiler.reset()
            self.net.compile(backend="aot_eager", dynamic=True)

    assert_exact(layout, Tokens(Compiled), ragged_shards(2, 3), 2)


def test_deepspeed_refuses_a_module_that_is_compiled_whole():
    def script(trainer, rank):
        trainer.fit(torch.compile(Tokens().module(), backend="eager"), loader_of([]))

    assert_all_raise(run(ZERO_2, script, may_fail=True), RuntimeError, "compile")


@on(*SOME, ZERO_3)
def test_a_trainer_may_be_used_again(layout):
    shards = ragged_shards(layout.ranks, [3, 2])

    def script(trainer, rank):
        module, loader = Tokens().module(), loader_of(map(pad, shards[rank]))
        before = trainer.validate(module, loader, verbose=False)[0]["val_loss"]
        trainer.fit(module, loader)
        return before, trainer.test(module, loader, verbose=False)[0]["test_loss"]

    outcomes = run(layout, script, accumulate_grad_batches=2, use_distributed_sampler=False)
    assert_updates(outcomes, Tokens(), windows_of(shards, 2))
    expected = [Tokens().objective(network_at(Tokens(), w), rows_of(shards)).item() for w in outcomes[0].weights[::2]]
    assert outcomes[0].result == pytest.approx(tuple(expected))


@on(ONE_DEVICE, DDP)
def test_a_run_inside_a_run_is_refused_but_may_follow_in_on_fit_end(layout):
    shards = ragged_shards(layout.ranks, 2)

    def validate(trainer, module):
        module.seen += trainer.validate(module, loader_of(map(pad, shards[trainer.global_rank])), verbose=False)

    outcomes = fit(layout, Tokens(), shards, callbacks=[LambdaCallback(on_train_end=validate)], may_fail=True)
    assert_all_raise(outcomes, RuntimeError, "already running", "on_fit_end")
    for outcome in fit(layout, Tokens(), shards, callbacks=[LambdaCallback(on_fit_end=validate)]):
        expected = Tokens().perplexity(network_at(Tokens(), outcome.weights[-1]), rows_of(shards))
        assert outcome.result[0]["val_perplexity"] == pytest.approx(expected)


def test_a_copy_that_is_taken_during_a_run_is_a_module_of_its_own():
    shards, copies = ragged_shards(1, 2), []
    fit(
        ONE_DEVICE, Tokens(), shards, callbacks=[LambdaCallback(on_train_start=lambda _, m: copies.append(deepcopy(m)))]
    )
    (outcome,) = run(ONE_DEVICE, lambda trainer, _: trainer.validate(copies[0], loader_of(map(pad, shards[0]))))
    assert outcome.result[0]["val_perplexity"] == pytest.approx(
        Tokens().perplexity(network_at(Tokens()), rows_of(shards))
    )


def test_a_new_module_can_be_scripted():
    module, ids = Tokens().module(), torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(module.to_torchscript()(ids), module(ids))


def test_a_trained_module_can_be_scripted():
    def script(trainer, rank):
        module = Tokens().module()
        trainer.fit(module, loader_of(map(pad, ragged_shards(1, 2)[0])))
        ids = torch.tensor([[1, 2, 3]])
        return module.to_torchscript()(ids), module(ids)

    torch.testing.assert_close(*run(ONE_DEVICE, script)[0].result)


def test_a_trainer_is_stock_again_after_a_run():
    def replaced_methods(trainer):
        owners = (trainer, trainer.strategy, trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.validate_loop)
        return [{name for name in vars(owner) if callable(getattr(type(owner), name, None))} for owner in owners]

    def script(trainer, rank):
        during = []
        trainer.callbacks.append(LambdaCallback(on_train_end=lambda *_: during.extend(replaced_methods(trainer))))
        trainer.fit(Tokens().module(), loader_of(map(pad, ragged_shards(1, 2)[0])))
        return during, replaced_methods(trainer)

    during, after = run(ONE_DEVICE, script)[0].result
    assert any(during)
    assert not any(after)


@on(ONE_DEVICE, DDP)
def test_predict_is_left_alone(layout):
    class Predicting(LM):
        def predict_step(self, batch):
            return self(batch["input_ids"]).shape[0]

    def script(trainer, rank):
        return trainer.predict(Tokens(Predicting).module(), loader_of(map(pad, shard)))

    (shard,) = ragged_shards(1, 3)
    assert run(layout, script, use_distributed_sampler=False)[0].result == [len(rows) for rows in shard]
