"""What a release saved opens whole, and a run carries on from it as it would have under that release."""

import pkgutil
import re
from contextlib import chdir

import pytest
import torch

from lit_loss.data import TextDataModule
from lit_loss.models import CausalLM
from tests.harness.layouts import DDP, ONE_DEVICE, on
from tests.harness.runs import flat_weights, run
from tests.released import interface, runs
from tests.released.releases import LAYOUTS, each, each_release

# Of the distance that the weights still had to go. It allows for another machine's rounding, but not for other rows.
TOLERANCE = 1e-3
OF_A_CHANGE = re.compile(r"checkpoint|\border\b|training data|starts over|resum", re.IGNORECASE)


def of_a_change(warnings):
    return [warning for warning in warnings if OF_A_CHANGE.search(warning)]


def released_ending(files, name):
    return torch.load(files / f"runs/{name}/ending.pt")


def assert_ends_as_released(weights, released):
    assert (weights - released["end"]).norm() < TOLERANCE * (released["end"] - released["start"]).norm()


def resume(files, name, layout, output, *given):
    return runs.fit(
        files, layout, output, "--config", runs.config_of(name), "--ckpt_path", runs.checkpoint_of(name), *given
    )


@each("runs")
def test_a_run_resumes_to_the_weights_of_the_unbroken_one(release, name, case, files, tmp_path):
    (ending, warnings), released = resume(files, name, LAYOUTS[case["layout"]], tmp_path), released_ending(files, name)
    assert not of_a_change(warnings)
    assert torch.equal(ending["start"], released["start"])
    assert ending["counts"] == released["counts"]
    assert_ends_as_released(ending["end"], released)


@each_release
@on(ONE_DEVICE, DDP)
def test_a_script_resumes_a_global_batch_on_any_number_of_ranks(release, layout, files):
    def script(trainer, rank):
        with chdir(files):
            path = runs.checkpoint_of("one_device")
            module, data = (kind.load_from_checkpoint(path) for kind in (CausalLM, TextDataModule))
            trainer.fit(module, data, ckpt_path=path)

    for outcome in run(layout, script, max_epochs=2):
        assert not of_a_change(outcome.warnings)
        assert_ends_as_released(outcome.weights[-1], released_ending(files, "one_device"))


@each_release
@pytest.mark.parametrize("change", ["--data.seed=1", "--data.path=more.txt"])
def test_a_real_change_of_the_order_or_the_data_is_still_warned_of(release, change, files, tmp_path):
    _, warnings = resume(files, "one_device", ONE_DEVICE, tmp_path, change)
    assert of_a_change(warnings)


@each("runs")
def test_validate_finds_the_same_loss(release, name, case, files, tmp_path):
    assert runs.validation_loss(files, name, case, tmp_path) == pytest.approx(case["validation_loss"], rel=1e-4)


@each("runs")
def test_generate_prints_the_same_text(release, name, case, files):
    assert runs.generated(files, name) == case["generated"]


@each("runs", where=lambda case: case["layout"] in ("one_device", "ddp"))
def test_its_class_loads_a_checkpoint_file(release, name, case, files):
    with chdir(files):
        module = interface.resolve(case["class_path"]).load_from_checkpoint(runs.checkpoint_of(name))
    assert torch.equal(flat_weights(module).float(), released_ending(files, name)["start"])


@each("scripts")
def test_a_checkpoint_from_a_script_loads_and_trains(release, name, case, files):
    with chdir(files):
        module = interface.resolve(case["class_path"]).load_from_checkpoint(runs.checkpoint_of(name))
    loss = runs.train_once(module, case["batch"]).callback_metrics["train_loss"]
    assert float(loss) == pytest.approx(case["loss"], rel=1e-5)


@each("pickles")
def test_a_pickled_module_loads_and_trains(release, name, case, files):
    for held in case["names"]:
        assert callable(pkgutil.resolve_name(held))
    module, trainer = torch.load(files / f"pickles/{name}.pt", weights_only=False)
    module.trainer = trainer
    assert module.tokens_seen == case["tokens_seen"] > 0
    loss = runs.train_once(module, case["batch"]).callback_metrics["train_loss"]
    assert float(loss) == pytest.approx(case["loss"], rel=1e-5)
