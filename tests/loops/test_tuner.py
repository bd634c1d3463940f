"""The learning-rate and batch-size finders: what they find, and the state that training goes on from."""

import random

import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, GradientAccumulationScheduler, LearningRateFinder
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_loss.data import TextDataModule
from lit_loss.models import CausalLM
from tests.harness.exactness import assert_updates, relative_error
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, ZERO_0, ZERO_1, ZERO_2, ZERO_3, on, standalone
from tests.harness.reference import network_at, rows_of, sgd_update, windows_of
from tests.harness.runs import assert_all_raise, fit, flat_weights, loader_of, run
from tests.harness.tasks import LM, Tokens, pad, ragged_row, ragged_shards

SEARCH = {"min_lr": 0.05, "max_lr": 3.0, "early_stop_threshold": None}
STEPS = 7
_rng = random.Random(0)
ROWS = [ragged_row(_rng) for _ in range(24)]
TEXTS = [row["input_ids"].tolist() for row in ROWS]


def curve_of(windows, steps=STEPS, min_lr=SEARCH["min_lr"], max_lr=SEARCH["max_lr"]):
    """The rates and the smoothed losses that the finder records on one batch an update."""
    weights, average, rates, losses = flat_weights(network_at(Tokens())), 0, [], []
    for step, rows in zip(range(steps), windows * steps, strict=False):
        rates.append(min_lr * (max_lr / min_lr) ** ((step + 1) / steps) if step else min_lr)
        update = sgd_update(Tokens(learning_rate=rates[-1]), weights, rows)
        weights, average = weights + update.change, 0.98 * average + 0.02 * update.loss
        losses.append(average / (1 - 0.98 ** (step + 2)))
    return {"lr": pytest.approx(rates), "loss": pytest.approx(losses, rel=1e-5)}


class WithMomentum(LM):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate, momentum=0.5)


@on(ONE_DEVICE, DDP, ZERO_0, FSDP, *standalone(ONE_DEVICE))
def test_the_tuner_finds_the_curve_of_one_batch_and_a_fit_starts_afresh(layout):
    shards = ragged_shards(layout.ranks, [5, 2])  # a short window, and a rank that runs dry

    def script(trainer, rank):
        module, loader = layout.module_of(Tokens()), loader_of(map(pad, shards[rank]))
        found = layout.own(Tuner)(trainer).lr_find(module, loader, num_training=STEPS, update_attr=False, **SEARCH)
        trainer.fit(module, loader)
        return found.results

    outcomes = run(layout, script, accumulate_grad_batches=3, max_epochs=4, use_distributed_sampler=False)
    assert [outcome.result for outcome in outcomes] == [curve_of(windows_of(shards, 3))] * layout.ranks
    assert relative_error(outcomes[0].weights[0], flat_weights(network_at(Tokens()))) == 0
    assert_updates(outcomes, Tokens(), windows_of(shards, 3) * 4)


@on(ONE_DEVICE, DDP, ZERO_0, FSDP)
def test_a_fit_goes_on_after_the_finder_as_if_it_had_not_run(layout):
    shards, finder = ragged_shards(layout.ranks, [5, 2]), LearningRateFinder(0.05, 3.0, 3, update_attr=False)
    arguments = {"accumulate_grad_batches": 3, "max_epochs": 2, "validation": shards}
    plain, tuned = (fit(layout, Tokens(WithMomentum), shards, callbacks=c, **arguments)[0] for c in ([], [finder]))
    assert_same_run(tuned, plain)


def assert_same_run(found, expected):
    assert len(found.weights) == len(expected.weights) > 1
    assert all(map(torch.equal, found.weights, expected.weights))
    for name in ("train_loss", "train_tokens_seen", "val_loss"):
        assert found.logged[name] == expected.logged[name]


@on(ONE_DEVICE, DDP)
def test_the_suggestion_is_the_same_for_every_split(layout):
    def suggestion(layout, batch_size, **arguments):
        def script(trainer, rank):
            module, loader = Tokens().module(), DataLoader(ROWS, batch_size, collate_fn=pad)
            found = Tuner(trainer).lr_find(module, loader, min_lr=1e-2, max_lr=1e3, num_training=30)
            return module.learning_rate, len(found.results["lr"])

        return [outcome.result for outcome in run(layout, script, max_epochs=10, **arguments)]

    expected = suggestion(ONE_DEVICE, 8) * layout.ranks
    assert expected[0][0] != Tokens().learning_rate
    assert expected[0][1] < 30, "It did not stop early."
    assert suggestion(layout, 2 // layout.ranks, accumulate_grad_batches=4) == expected
    assert suggestion(layout, 2 // layout.ranks, callbacks=[GradientAccumulationScheduler({0: 4})]) == expected


@on(ONE_DEVICE, DDP)
def test_a_loss_that_overflows_does_not_end_the_search_with_an_error(layout):
    def script(trainer, rank):
        module, loader = Tokens().module(), DataLoader(ROWS, 2, collate_fn=pad)
        found = Tuner(trainer).lr_find(
            module, loader, min_lr=1e30, max_lr=1e38, num_training=6, early_stop_threshold=None
        )
        return found.results["loss"], module.on_nonfinite, flat_weights(module)

    for outcome in run(layout, script, accumulate_grad_batches=2):
        losses, on_nonfinite, weights = outcome.result
        assert not torch.tensor(losses).isfinite().all()
        assert on_nonfinite == "raise"
        assert torch.equal(weights, flat_weights(network_at(Tokens())))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("has_generator", [False, True])
def test_the_finder_leaves_a_shuffled_loader_where_it_was(kind, has_generator):
    def trained(*callbacks):
        def script(trainer, rank):
            torch.manual_seed(0)
            generator = torch.Generator().manual_seed(1) if has_generator else None
            trainer.fit(Tokens().module(), kind(ROWS, 2, shuffle=True, generator=generator, collate_fn=pad))

        return run(ONE_DEVICE, script, accumulate_grad_batches=4, max_epochs=2, callbacks=list(callbacks))[0]

    assert_same_run(trained(LearningRateFinder(num_training_steps=4, update_attr=False)), trained())


@on(ONE_DEVICE, ZERO_0, FSDP)
def test_a_run_that_has_a_finder_resumes_where_it_stopped(layout, tmp_path):
    shards, path = ragged_shards(layout.ranks, 6), tmp_path / "saved.ckpt"

    def trained(steps, *, load=None, callbacks=()):
        def script(trainer, rank):
            trainer.fit(Tokens(WithMomentum).module(), loader_of(map(pad, shards[rank])), ckpt_path=load)
            if load is None:
                trainer.save_checkpoint(path)

        arguments = {"accumulate_grad_batches": 2, "max_epochs": -1, "use_distributed_sampler": False}
        return run(layout, script, max_steps=steps, callbacks=list(callbacks), **arguments)[0]

    trained(2)
    finder = LearningRateFinder(num_training_steps=2, update_attr=False)
    assert_same_run(trained(5, load=path, callbacks=[finder]), trained(5, load=path))


@on(ONE_DEVICE, DDP)
def test_the_finder_may_run_when_a_later_epoch_starts(layout):
    class Later(LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    shards, finder = ragged_shards(layout.ranks, [5, 2]), Later(0.05, 3.0, 3, update_attr=False)
    arguments = {"accumulate_grad_batches": 3, "max_epochs": 3, "validation": shards}
    plain, tuned = (fit(layout, Tokens(WithMomentum), shards, callbacks=c, **arguments)[0] for c in ([], [finder]))
    assert_same_run(tuned, plain)


class Limited(CausalLM):
    """The shipped model, on a device that holds four rows."""

    def __init__(self, fails_in="forward", **options):
        super().__init__(vocab_size=11, width=8, layers=1, heads=2, warmup_steps=2, **options)
        self.fails_in = fails_in

    def on_train_batch_start(self, batch, batch_idx):
        self.rows = len(batch["input_ids"])

    def hidden_states(self, batch):
        if self.fails_in == "forward" and len(batch["input_ids"]) > 4 and self.training:
            raise RuntimeError("CUDA out of memory.")
        return super().hidden_states(batch)

    def on_after_backward(self):
        if self.fails_in == "backward" and self.rows > 4:
            raise RuntimeError("CUDA out of memory.")


def shipped_run(layout, *, data, model=None, tune=None, **arguments):
    def script(trainer, rank):
        torch.manual_seed(0)
        module = Limited(**model or {})
        source = TextDataModule(dataset=TEXTS, val_dataset=TEXTS[:3], test_fraction=0, max_length=16, **data)
        if tune is not None:
            tune(Tuner(trainer), module, source)
        trainer.fit(module, source)
        return module.learning_rate, source.batch_size

    return run(layout, script, **{"max_epochs": 2} | arguments)[0]


@pytest.mark.parametrize(
    ("data", "fails_in"),
    [({}, "forward"), ({"global_batch_size": 8}, "backward"), ({"global_batch_size": 8, "streaming": True}, "forward")],
)
def test_training_after_the_batch_size_finder_is_that_of_the_size_it_found(data, fails_in):
    def tune(tuner, module, source):
        tuner.scale_batch_size(module, datamodule=source, steps_per_trial=2)

    limit = {"max_steps": 5} if "streaming" in data else {}
    expected = shipped_run(ONE_DEVICE, data=data | {"batch_size": 4}, **limit)
    for how in ({"tune": tune}, {"callbacks": [BatchSizeFinder(steps_per_trial=2)]}):
        found = shipped_run(ONE_DEVICE, data=data | {"batch_size": 1}, model={"fails_in": fails_in}, **how, **limit)
        assert found.result == expected.result
        assert_same_run(found, expected)


@on(ONE_DEVICE, FSDP)
def test_the_shipped_schedule_peaks_at_the_rate_that_was_found(layout):
    arguments = {"data": {"batch_size": 1, "global_batch_size": 2}, "max_epochs": -1, "max_steps": 3}
    found = shipped_run(layout, callbacks=[LearningRateFinder(1e-4, 1e-1, 13, early_stop_threshold=None)], **arguments)
    assert found.result[0] != Limited().learning_rate
    assert_same_run(found, shipped_run(layout, model={"learning_rate": found.result[0]}, **arguments))


def test_the_batch_size_finder_leaves_validation_exact():
    def script(trainer, rank):
        module, source = Limited(), TextDataModule(dataset=TEXTS, val_dataset=TEXTS, test_fraction=0, batch_size=1)
        before = trainer.validate(module, source, verbose=False)
        trainer.callbacks.append(BatchSizeFinder(max_trials=2))
        return before, trainer.validate(module, source, verbose=False)

    (before,), (after,) = run(ONE_DEVICE, script)[0].result
    assert after == pytest.approx(before)


@on(ZERO_1, ZERO_2, ZERO_3)
def test_the_learning_rate_finder_is_refused_under_zero(layout):
    """The first test follows the advice."""

    def script(trainer, rank):
        Tuner(trainer).lr_find(Tokens().module(), DataLoader(ROWS, 2, collate_fn=pad))

    assert_all_raise(run(layout, script, may_fail=True), ValueError, '"exact_fsdp" or "exact_ddp"')


def test_a_module_without_validation_data_is_tuned_without_complaint():
    class HasBatchSize(LM):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader(rows_of(ragged_shards(1, 20)), self.batch_size, collate_fn=pad)

    def script(trainer, rank):
        return Tuner(trainer).scale_batch_size(Tokens(HasBatchSize).module(), max_trials=2, steps_per_trial=1)

    (outcome,) = run(ONE_DEVICE, script)
    assert outcome.result > 2
    assert not outcome.warned("validation_step")
