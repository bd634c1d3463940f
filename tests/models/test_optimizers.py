"""Other optimizers and schedules for a shipped module, from Python."""

import math
import os
from functools import partial
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.optim import lr_scheduler

from lit_loss import ValidateEvery
from lit_loss.data import collate_padded
from lit_loss.models import CausalLM, WarmupSchedule
from tests.harness.layouts import OFFLOAD, ONE_DEVICE, ZERO_2, deepspeed_config, on
from tests.harness.resuming import RATE, ROWS, Numbers, plain, text, train
from tests.harness.runs import Unsized, assert_all_raise, flat_weights, run

BUILDS_CPU_ADAM = os.environ.get("LIT_LOSS_BUILD_CPU_ADAM") == "1"
FALLING = ("linear", "cosine", "warmup_stable_decay")


def rates_of(build, updates):
    """Of a scheduler that is stepped by hand."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], RATE)
    scheduler, rates = build(optimizer), {}
    for step in range(updates):
        rates[step] = optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()
    return rates


def assert_rates(seen, expected):
    assert {step: seen.rates[step] for step in expected} == pytest.approx(expected, rel=1e-12, abs=1e-18)


@pytest.mark.parametrize(
    ("given", "name", "options"),
    [
        ("constant", "constant_with_warmup", {}),
        ("linear", "linear", {}),
        ("warmup_stable_decay", "warmup_stable_decay", {"num_decay_steps": 2, "decay_type": "linear"}),
        (partial(WarmupSchedule, final_fraction=0, warmup_from_zero=True), "cosine", {}),
    ],
)
def test_a_named_schedule_has_transformers_rates(given, name, options):
    from transformers import get_scheduler

    seen = train(plain(20), accumulate_grad_batches=2, model={"lr_scheduler": given})
    assert_rates(seen, rates_of(lambda optimizer: get_scheduler(name, optimizer, 2, 10, options), 10))


def test_the_cosine_by_name_is_the_default():
    assert train(plain(50), model={"lr_scheduler": "cosine"}).rates == train(plain(50)).rates


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("CosineAnnealingLR", partial(lr_scheduler.CosineAnnealingLR, T_max=8)),
        (lr_scheduler.OneCycleLR, partial(lr_scheduler.OneCycleLR, max_lr=RATE, total_steps=8, cycle_momentum=False)),
        ({"class_path": "StepLR", "init_args": {"step_size": 3}}, partial(lr_scheduler.StepLR, step_size=3)),
    ],
)
def test_torchs_schedulers_step_with_each_update_learn_the_length_and_resume(given, expected):
    arguments = {"source": plain(20), "accumulate_grad_batches": 3, "model": {"lr_scheduler": given}}
    first = train(stop=3, save="saved.ckpt", **arguments)
    first.rates |= train(load="saved.ckpt", **arguments).rates
    assert_rates(first, rates_of(expected, 8))


def test_a_learned_length_must_be_known_and_a_change_of_it_is_told():
    model = {"lr_scheduler": "CosineAnnealingLR"}
    with pytest.raises(ValueError, match="max_steps"):
        train(lambda: Unsized(plain(50)()), model=model)
    assert train(lambda: Unsized(plain(50)()), model=model, max_steps=2).rates[2] == 0
    train(plain(50), stop=2, save="saved.ckpt", model=model)
    assert train(plain(50), load="saved.ckpt", model=model, max_epochs=3).warned("T_max=8", "12 updates")


def test_a_schedule_that_would_step_by_epochs_is_refused():
    class ByEpochs(Numbers):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters())
            return [optimizer], [WarmupSchedule(optimizer, self.trainer, "linear")]

    with pytest.raises(ValueError, match='"interval": "step"'):
        run(ONE_DEVICE, lambda trainer, rank: trainer.fit(ByEpochs(), plain(50)()))


def test_a_plateau_is_judged_once_for_each_validation():
    plateau = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.9)
    seen = train(
        text(batch_size=25), accumulate_grad_batches=2, callbacks=[ValidateEvery(3)], model={"lr_scheduler": plateau}
    )
    assert list(seen.rates.values()) == [RATE] * 6 + [RATE / 2] * 3


@pytest.mark.parametrize("name", FALLING)
@pytest.mark.parametrize("stop", [1, 8, 18])
def test_a_named_schedule_resumes_exactly_and_in_another_layout_goes_on_to_its_end(name, stop):
    model = {"lr_scheduler": name}
    first = train(plain(20), stop=stop, save="saved.ckpt", model=model)
    assert first.rates | train(plain(20), load="saved.ckpt", model=model).rates == train(plain(20), model=model).rates
    other = train(plain(10 if stop > 10 else 45), load="saved.ckpt", model=model).rates
    assert other[stop] == first.rates[stop]
    *rates, last = (rate for step, rate in other.items() if step >= 2)
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] > last == pytest.approx(RATE / 10 if name == "cosine" else 0)


def fit(layout=ONE_DEVICE, *, load=None, save=None, may_fail=False, max_steps=4, environment=(), **model):
    def script(trainer, rank):
        torch.manual_seed(0)
        with patch.dict(os.environ, environment):
            trainer.fit(Numbers(**model), plain(16 // layout.ranks)(), ckpt_path=load)
        if save:
            trainer.save_checkpoint(save)
        return type(getattr(trainer.strategy.model, "basic_optimizer", None)).__name__

    return run(layout, script, max_steps=max_steps, may_fail=may_fail, gradient_clip_val=1.0)


def test_transformers_default_optimizer_and_schedule_are_reproduced():
    from transformers import get_linear_schedule_with_warmup

    torch.manual_seed(0)
    module = Numbers()
    groups = [{"params": [p for p in module.parameters() if (p.ndim > 1) == is_matrix]} for is_matrix in (True, False)]
    optimizer = torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0.0}], RATE, weight_decay=0.3)
    scheduler = get_linear_schedule_with_warmup(optimizer, 2, 4)
    for start in range(0, 64, 16):
        batch = collate_padded(ROWS[start : start + 16])
        logits = module(batch["input_ids"])[:, :-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        for call in (optimizer.step, scheduler.step, optimizer.zero_grad):
            call()
    (outcome,) = fit(optimizer="AdamW", lr_scheduler="linear", weight_decay=0.3)
    torch.testing.assert_close(outcome.weights[-1], flat_weights(module), atol=1e-6, rtol=0)
    assert not outcome.warned("not used")


def test_settings_that_contradict_each_other_are_told():
    (outcome,) = fit(
        optimizer=partial(torch.optim.SGD, lr=0.5, weight_decay=0.1),
        lr_scheduler="ConstantLR",
        **{"learning_rate": 0.2, "weight_decay": 0.3, "warmup_steps": 5},
    )
    for setting in ("learning_rate=0.2", "weight_decay=0.3", "warmup_steps=5"):
        assert outcome.warned(f"{setting} is not used")


def test_a_resume_with_other_settings_is_refused_or_told():
    fit(optimizer="SGD", max_steps=2, save="saved.ckpt")
    assert_all_raise(fit(load="saved.ckpt", may_fail=True), ValueError, "another optimizer than AdamW")
    other = fit(load="saved.ckpt", may_fail=True, optimizer="SGD", lr_scheduler="ConstantLR")
    assert_all_raise(other, ValueError, "another kind of scheduler")
    assert fit(load="saved.ckpt", optimizer="SGD", learning_rate=0.5)[0].warned("0.5 is not used")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"optimizer": "os.system"}, "is not known"),
        ({"optimizer": {"class_path": "pathlib.Path"}}, "no subclass"),
        ({"optimizer": {"lr": 0.1}}, "class_path"),
        ({"optimizer": partial(torch.optim.SGD, betas=(0, 0))}, "no argument 'betas'"),
        ({"lr_scheduler": "cosin"}, "warmup_stable_decay"),
        ({"lr_scheduler": partial(WarmupSchedule, decay_fraction=0.5)}, "decay_fraction"),
        ({"lr_scheduler": partial(WarmupSchedule, final_fraction=2)}, "final_fraction"),
    ],
)
def test_a_bad_choice_is_refused_when_the_module_is_built(options, text):
    with pytest.raises(ValueError, match=text):
        CausalLM(**options)


@pytest.mark.parametrize("is_lambda", [False, True])
def test_a_checkpoint_holds_the_choice_as_plain_values(is_lambda):
    optimizer = partial(torch.optim.SGD, momentum=0.5)
    module = CausalLM(width=8, layers=1, optimizer=(lambda groups: optimizer(groups)) if is_lambda else optimizer)

    def script(trainer, rank):
        trainer.fit(module, plain(2)())
        trainer.save_checkpoint("saved.ckpt")

    run(ONE_DEVICE, script, max_steps=1)
    loaded = CausalLM.load_from_checkpoint("saved.ckpt", weights_only=True)
    if not is_lambda:
        assert loaded.hparams["optimizer"] == {"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.5}}
        assert loaded.optimizer_recipe == module.optimizer_recipe
        return
    with pytest.raises(ValueError, match="give it to load_from_checkpoint again, as optimizer="):
        run(ONE_DEVICE, lambda trainer, _: trainer.fit(loaded, plain(2)()))
    module = CausalLM.load_from_checkpoint("saved.ckpt", optimizer=optimizer)
    run(ONE_DEVICE, script, max_steps=1)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_step_schedulers_frequency_counts_updates_across_epochs(accumulation):
    def every_third(trainer, module):
        trainer.lr_scheduler_configs[0].frequency = 3

    model = {"lr_scheduler": partial(lr_scheduler.ExponentialLR, gamma=0.5)}
    callbacks = [LambdaCallback(on_train_start=every_third)]
    seen = train(
        plain(math.ceil(50 / accumulation)), accumulate_grad_batches=accumulation, callbacks=callbacks, model=model
    )
    assert seen.rates == {step: RATE / 2 ** (step // 3) for step in range(9)}


@on(deepspeed_config({"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}))
def test_deepspeeds_own_optimizer_would_replace_the_chosen_one(layout):
    assert_all_raise(fit(layout, may_fail=True, lr_scheduler="linear"), ValueError, "`lr_scheduler` conflicts")


@on(*OFFLOAD[1:])
def test_offload_uses_deepspeeds_adam_which_makes_torchs_updates_and_takes_its_state(layout, tmp_path):
    """Compiling it takes over a minute, so by default the ranks get no compiler, and must go on with torch's."""
    model = {"weight_decay": 0.3, "lr_scheduler": "constant"}
    if not BUILDS_CPU_ADAM:
        model["environment"] = {"CXX": "false", "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    expected = fit(**model)[0].weights[-1]
    torchs = partial(type("Own", (torch.optim.AdamW,), {}), betas=(0.9, 0.95))  # a subclass is left as it is
    assert fit(layout, max_steps=2, save=tmp_path / "saved.ckpt", optimizer=torchs, **model)[0].result == "Own"
    for outcome in (fit(layout, **model)[0], fit(layout, load=tmp_path / "saved.ckpt", **model)[0]):
        assert outcome.result == ("DeepSpeedCPUAdam" if BUILDS_CPU_ADAM else "AdamW")
        assert outcome.warned("could not be built") != BUILDS_CPU_ADAM
        torch.testing.assert_close(outcome.weights[-1], expected, atol=2e-6, rtol=0)


@on(ZERO_2)
def test_without_offload_adamw_stays(layout):
    assert fit(layout, max_steps=1)[0].result == "AdamW"
