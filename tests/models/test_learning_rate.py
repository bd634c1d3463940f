"""The shipped schedule ends with the run."""

import math
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback

from lit_loss.data import TextDataModule
from lit_loss.loops.plan import plan_updates
from lit_loss.models import CausalLM
from tests.harness.layouts import ONE_DEVICE, ZERO_2, on
from tests.harness.resuming import RATE, ROWS, as_format_1, plain, text, train
from tests.harness.runs import QUIET, Unsized


def cosine(total, steps):
    return {s: RATE * (min((s + 1) / 2, 1.0) * (0.55 + 0.45 * math.cos(math.pi * (s / total)))) for s in steps}


def assert_falls_smoothly_to_the_floor(rates):
    """The cosine's angle moves in equal steps, the first included."""
    angles = [math.acos(max((rate / RATE - 0.55) / 0.45, -1)) for rate in rates.values()]
    assert angles == pytest.approx(torch.linspace(angles[0], math.pi, len(angles)).tolist(), abs=1e-6)


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize(
    ("limits", "total"), [({}, 10), ({"max_epochs": 3}, 15), ({"max_epochs": -1, "max_steps": 12}, 12)], ids=str
)
def test_in_the_same_layout_the_rates_are_those_of_the_runs_own_cosine(limits, total, is_format_1):
    first = train(plain(40), stop=3, save="saved.ckpt")
    assert first.rates == cosine(10, range(4))
    if is_format_1:
        as_format_1("saved.ckpt")
    assert train(plain(40), load="saved.ckpt", **limits).rates == cosine(10, [3]) | cosine(total, range(4, total + 1))


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize("stop", [3, 10], ids=["inside_an_epoch", "at_its_end"])
@pytest.mark.parametrize("limits", [{}, {"max_epochs": 3, "max_steps": 14}], ids=str)
def test_with_another_batch_size_it_goes_on_from_its_rate_to_the_floor(stop, limits, is_format_1):
    first = train(plain(20), stop=stop, save="saved.ckpt")
    if is_format_1:
        as_format_1("saved.ckpt")
    second = train(plain(45), load="saved.ckpt", **limits)
    assert second.rates[stop] == first.rates[stop]
    assert_falls_smoothly_to_the_floor(second.rates)


@on(ONE_DEVICE, ZERO_2)
def test_it_follows_a_scheduled_accumulation(layout):
    path, arguments = Path("saved.ckpt").absolute(), {"max_epochs": 3}
    arguments["callbacks"] = [GradientAccumulationScheduler({1: 3, 2: 4})]
    first = train(text(batch_size=50 // layout.ranks), layout, stop=4, save=path, **arguments)
    second = train(text(batch_size=50 // layout.ranks), layout, load=path, **arguments)
    assert first.rates | second.rates == cosine(4 + 2 + 1, range(8))


def test_a_shipped_model_ends_at_a_tenth_under_a_scheduled_accumulation():
    scheduler, module = GradientAccumulationScheduler({0: 4}), CausalLM(width=8, layers=1, warmup_steps=1)
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=[scheduler], logger=False, **QUIET)
    trainer.fit(module, TextDataModule(dataset=ROWS))
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(3e-4)


def test_a_cosine_of_format_1_that_ignored_the_accumulation_is_fitted_to_the_run():
    train(plain(20), stop=2, save="saved.ckpt")
    as_format_1("saved.ckpt")
    resumed = train(plain(20), load="saved.ckpt", callbacks=[GradientAccumulationScheduler({1: 4})])
    assert_falls_smoothly_to_the_floor(resumed.rates)


def test_a_run_whose_hooks_depart_from_the_plan_resumes_with_the_same_rates():
    hooks = LambdaCallback(on_train_epoch_start=lambda t, _: setattr(t, "accumulate_grad_batches", t.current_epoch + 1))
    arguments = {"source": plain(50), "callbacks": [hooks], "max_epochs": 3}
    first = train(stop=6, save="saved.ckpt", **arguments)
    assert first.rates | train(load="saved.ckpt", **arguments).rates == train(**arguments).rates


def test_a_run_of_unknown_length_is_told_to_set_max_steps():
    def source():
        return Unsized(plain(50)())

    endless, limited = train(source), train(source, max_steps=6)
    assert sum("max_steps" in warning and "not decay" in warning for warning in endless.warnings) == 1
    assert endless.rates[8] == RATE
    assert not limited.warned("not decay")
    assert limited.rates == cosine(6, range(7))


@pytest.mark.parametrize(
    "arguments",
    [
        {"accumulate_grad_batches": 3},
        {"limit_train_batches": 0.5, "accumulate_grad_batches": 2, "uses": 2},
        {"limit_train_batches": 5, "callbacks": [GradientAccumulationScheduler({1: 2, 5: 3})]},
        {"max_steps": 9, "max_epochs": -1},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_the_plan_is_the_number_of_updates_that_are_made(arguments):
    planned = []
    plans = LambdaCallback(setup=lambda trainer, *_, **__: planned.append(plan_updates(trainer, 7).total()))
    seen = train(plain(30), **arguments | {"callbacks": [*arguments.get("callbacks", []), plans]})
    assert planned == [len(seen.updates)]
