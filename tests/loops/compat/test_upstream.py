"""When Lightning, torch or DeepSpeed is not as lit_loss expects, a run stops before it changes a weight."""

import ast
import re
import tomllib
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, reduce
from importlib import import_module
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loops.optimization.automatic import ClosureResult

from lit_loss import ExactDDPStrategy, ExactDeepSpeedStrategy
from lit_loss.loops.compat.versions import FSDP_RANGE, RANGES
from tests.harness.exactness import assert_exact
from tests.harness.launch import ROOT
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, ZERO_2, on, standalone
from tests.harness.runs import assert_all_raise, fit, flat_weights, loader_of, run
from tests.harness.tasks import LM, StockLM, Tokens, pad, ragged_shards

BELOW_THE_MIXINS = ("window", "loops", "strategies")
STOPS = "stops rather than train wrongly"
EPOCH_LOOP = "lightning.pytorch.loops.training_epoch_loop:_TrainingEpochLoop"
FIT_LOOP = "lightning.pytorch.loops.fit_loop:_FitLoop"
EVALUATION_LOOP = "lightning.pytorch.loops.evaluation_loop:_EvaluationLoop"
OPTIMIZATION = "lightning.pytorch.loops.optimization.automatic:_AutomaticOptimization"
DATA = "lightning.pytorch.trainer.connectors.data_connector"
STRATEGIES = "lightning.pytorch.strategies"
ZERO_OPTIMIZER = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"


def find(place):
    """The owner and the name of ``module:Class.name``."""
    module, path = place.split(":")
    *parents, name = path.split(".")
    return reduce(getattr, parents, import_module(module)), name


@contextmanager
def removed(place):
    owner, name = find(place)
    value = vars(owner)[name]
    delattr(owner, name)
    try:
        yield
    finally:
        setattr(owner, name, value)


@contextmanager
def passed_over(*places):
    """Each method is still there, but its callers get the class's, whatever was put on the instance."""

    class Unreplaceable:
        def __init__(self, method):
            self.method = method

        def __get__(self, instance, kind):
            return self.method.__get__(instance, kind)

        def __set__(self, instance, value):
            pass

    with ExitStack() as stack:
        for owner, name in map(find, places):
            stack.enter_context(patch.object(owner, name, Unreplaceable(getattr(owner, name))))
        yield


def assert_stops(layout, alter, *texts, module_class=LM, stage="fit", **arguments):
    """``alter(trainer)`` is a context in which the upstream objects differ."""
    shards, ckpt_path = ragged_shards(layout.ranks, 3), arguments.pop("ckpt_path", None)

    def script(trainer, rank):
        module, loader = layout.module_of(Tokens(module_class)), loader_of(map(pad, shards[rank]))
        before = flat_weights(module)
        with alter(trainer), pytest.raises(RuntimeError) as caught:
            getattr(trainer, stage)(module, loader, ckpt_path=ckpt_path)
        assert ckpt_path or torch.equal(flat_weights(module), before)
        raise caught.value

    outcomes = run(layout, script, may_fail=True, accumulate_grad_batches=2, **arguments)
    assert_all_raise(outcomes, RuntimeError, *texts)
    assert not outcomes[0].updates


def test_the_ranges_are_those_of_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    for name, (oldest, too_new) in RANGES.items():
        assert (
            f"{name}>={oldest}" + (f",<{too_new}" if too_new else "") in project["dependencies"] + extras["deepspeed"]
        )
    assert extras["fsdp"] == [f"torch>={FSDP_RANGE[0]}"]


@on(ONE_DEVICE, *standalone(ONE_DEVICE))
@pytest.mark.parametrize("version", ["2.5.6", "2.7.0.dev0", "2.10.0", "3.0.0"])
def test_a_lightning_outside_the_range_is_refused(layout, version):
    package, name = (
        ("pytorch_lightning", "pytorch-lightning") if layout.is_standalone else (L.pytorch.__name__, "lightning")
    )
    assert_stops(layout, lambda _: patch(f"{package}.__version__", version), version, f'pip install "{name}>=2.')


def test_the_other_packages_version_does_not_matter(monkeypatch):
    monkeypatch.setattr("pytorch_lightning.__version__", "1.9.5")
    monkeypatch.setattr("lightning.pytorch.__version__", "2.6.10.post0+local")
    assert_exact(ONE_DEVICE, Tokens(), ragged_shards(1, 3), 2)


@pytest.mark.parametrize("version", ["0.19.9", "0.21.0+abc"])
def test_a_deepspeed_outside_the_range_is_refused(monkeypatch, version):
    monkeypatch.setattr("deepspeed.__version__", version)
    with pytest.raises(RuntimeError, match=rf'{re.escape(version)}\. Run pip install "deepspeed>='):
        ExactDeepSpeedStrategy()


@pytest.mark.parametrize(
    ("layout", "version", "text"), [(DDP, "2.8.0", "torch>=2."), (FSDP, "2.10.0", "exact_fsdp")], ids=["ddp", "fsdp"]
)
def test_a_torch_that_is_too_old_for_the_engine_is_refused(layout, version, text):
    assert_stops(layout, lambda _: patch("torch.__version__", torch.torch_version.TorchVersion(version)), version, text)


@pytest.mark.parametrize(
    ("layout", "place"),
    [
        (ONE_DEVICE, "lightning.pytorch.loops.progress:_BaseProgress"),
        (ONE_DEVICE, "lightning.pytorch.utilities:CombinedLoader._state_dicts"),
        (ONE_DEVICE, f"{DATA}:_worker_check"),
        (*standalone(ONE_DEVICE), "pytorch_lightning.utilities.data:_update_dataloader"),
        (ONE_DEVICE, f"{EPOCH_LOOP}._broadcast_sigterm_tensor"),
        (DDP, "torch.nn.parallel:DistributedDataParallel._check_reducer_finalized"),
        (ZERO_2, f"{STRATEGIES}:DeepSpeedStrategy._format_batch_size_and_grad_accum_config"),
        (ZERO_2, "deepspeed:DeepSpeedEngine.coalesce_grad_reduction"),
    ],
    ids=lambda value: getattr(value, "name", None) or re.split("[:.]", value)[-1],
)
def test_a_missing_class_or_function_is_named(layout, place):
    assert_stops(layout, lambda _: removed(place), re.split("[:.]", place)[-1] + "` is missing", STOPS)


@pytest.mark.parametrize(
    "path",
    [
        "fit_loop._combined_loader_states_to_load",
        "fit_loop.epoch_loop._batches_that_stepped",
        "_val_check_time_interval",
    ],
)
def test_a_missing_attribute_is_named_even_if_we_only_assign_it(path):
    *parents, name = path.split(".")
    assert_stops(ONE_DEVICE, lambda trainer: _without(reduce(getattr, parents, trainer), name), f"{name}` is missing")


@contextmanager
def _without(owner, name):
    delattr(owner, name)
    yield


@pytest.mark.parametrize(
    ("layout", "place"),
    [
        (ONE_DEVICE, f"{OPTIMIZATION}._optimizer_step"),
        (ONE_DEVICE, f"{DATA}:_DataConnector._prepare_dataloader"),
        (ONE_DEVICE, f"{STRATEGIES}:Strategy.backward"),
        (ZERO_2, "deepspeed:DeepSpeedEngine.backward"),
    ],
    ids=lambda value: getattr(value, "name", None) or value.split(":")[-1],
)
def test_a_changed_signature_is_named(layout, place):
    assert_stops(layout, lambda _: patch.object(*find(place), lambda self, other: None), "takes (other) instead", STOPS)


def test_a_wrapper_that_passes_everything_on_is_no_change():
    owner, name = find(f"{OPTIMIZATION}._optimizer_step")
    stock = getattr(owner, name)
    with patch.object(owner, name, lambda *args, **kwargs: stock(*args, **kwargs)):
        assert_exact(ONE_DEVICE, Tokens(), ragged_shards(1, 3), 2)


@pytest.mark.parametrize(("layout", "module_class"), [(ONE_DEVICE, LM), (DDP, StockLM)], ids=["mixin", "strategy"])
@pytest.mark.parametrize(
    "place",
    [
        *(f"{STRATEGIES}:Strategy.{name}" for name in ("backward", "training_step", "process_dataloader")),
        *(f"{EPOCH_LOOP}.{name}" for name in ("reset", "_num_ready_batches_reached", "_should_check_val_fx")),
        f"{FIT_LOOP}.setup_data",
        f"{OPTIMIZATION}._optimizer_step",
        f"{DATA}:_DataConnector._prepare_dataloader",
        "lightning.pytorch.trainer.connectors.logger_connector:_LoggerConnector.on_batch_end",
    ],
    ids=lambda place: place.split(":")[-1],
)
def test_a_method_that_is_no_longer_called_stops_the_first_update(layout, module_class, place):
    assert_stops(layout, lambda _: passed_over(place), place.split(".")[-1], STOPS, module_class=module_class)


@pytest.mark.parametrize("name", ["setup", "optimizer_step"])
def test_a_strategy_that_is_set_up_or_stepped_past_us_is_noticed(name):
    assert_stops(ONE_DEVICE, lambda _: passed_over(f"{STRATEGIES}:SingleDeviceStrategy.{name}"), f".{name}` was not")


def test_a_window_in_which_no_step_reaches_us_is_noticed():
    places = f"{STRATEGIES}:Strategy.training_step", f"{STRATEGIES}:Strategy.backward"
    assert_stops(DDP, lambda _: passed_over(*places), "training_step` was not called", module_class=StockLM)


def test_a_run_that_never_got_its_window_is_noticed():
    def without_setter(trainer):
        return patch.object(LM, "trainer", L.LightningModule.trainer)

    def without_connect(trainer):
        stock = type(trainer.strategy).__bases__[-1]
        return patch.object(trainer.strategy, "connect", stock.connect.__get__(trainer.strategy))

    assert_stops(ONE_DEVICE, without_setter, "outside a window")
    assert_stops(DDP, without_connect, "connect` was not called", module_class=StockLM)


@pytest.mark.parametrize(
    "place", [f"{EVALUATION_LOOP}.reset", f"{EVALUATION_LOOP}.setup_data", f"{STRATEGIES}:Strategy.validation_step"]
)
def test_an_evaluation_that_passes_us_over_is_noticed(place):
    assert_stops(ONE_DEVICE, lambda _: passed_over(place), place.split(".")[-1] + "` was not called", stage="validate")


def test_a_checkpoint_that_is_loaded_past_us_is_noticed(tmp_path):
    fit(ONE_DEVICE, Tokens(), ragged_shards(1, 3), enable_checkpointing=True, logger=False, max_steps=1)
    (saved,) = tmp_path.rglob("*.ckpt")
    place = f"{FIT_LOOP}.load_state_dict"
    assert_stops(ONE_DEVICE, lambda _: passed_over(place), "load_state_dict` was not", ckpt_path=saved, max_epochs=3)


@on(ONE_DEVICE, DDP)
def test_a_lightning_that_no_longer_divides_by_the_accumulation_is_noticed(layout):
    def undivided(trainer):
        stock = ClosureResult.from_training_step_output
        return patch.object(ClosureResult, "from_training_step_output", lambda output, normalize: stock(output))

    assert_stops(layout, undivided, "instead of dividing it by 2")


def test_a_deepspeed_that_no_longer_calls_what_we_replaced_is_noticed():
    def unsettled(trainer):
        return patch.object(*find(f"{STRATEGIES}:DeepSpeedStrategy._format_config"), lambda self: None)

    reduction = "reduce_ready_partitions_and_remove_grads"
    assert_stops(ZERO_2, lambda _: passed_over(f"{ZERO_OPTIMIZER}.{reduction}"), f"{reduction}` was not called")
    assert_stops(ZERO_2, unsettled, "_format_batch_size_and_grad_accum_config` was not called")


def test_a_deepspeed_that_ignores_the_boundary_is_noticed():
    def always_at_boundary(trainer):
        engine, name = find("deepspeed:DeepSpeedEngine.set_gradient_accumulation_boundary")
        stock = getattr(engine, name)
        return patch.object(engine, name, lambda self, is_boundary: stock(self, True))

    assert_stops(ZERO_2, always_at_boundary, "about to step inside a window")


def test_steps_that_rightly_have_no_backward_pass_raise_no_alarm():
    class Normed(StockLM):
        def __init__(self, task):
            super().__init__(task)
            self.norm = torch.nn.BatchNorm1d(1)  # for which averaging adds an epoch without gradients

    callbacks = [StochasticWeightAveraging(0.1, swa_epoch_start=1, device=None)]
    outcomes = fit(DDP, Tokens(Normed), ragged_shards(2, 2), callbacks=callbacks, max_epochs=2)
    assert outcomes[0].hooks["on_train_batch_end"] == 6


def test_every_private_name_that_we_use_of_others_is_checked():
    @cache
    def nodes(*folders):
        paths = [path for folder in folders for path in (ROOT / "lit_loss" / folder).rglob("*.py")]
        return [node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]

    ours = {node.name for node in nodes(".") if isinstance(node, ast.FunctionDef)}
    ours |= {node.id for node in nodes(".") if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in nodes(*BELOW_THE_MIXINS) if isinstance(node, ast.Attribute)]
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    texts = [node.value for node in nodes(*BELOW_THE_MIXINS) if isinstance(node, ast.Constant)]
    checked = {name for text in texts if isinstance(text, str) for name in re.findall(r"(?:^|\.)(_\w+)", text)}
    used = {node.attr for node in attributes if re.match("_[^_]", node.attr)}
    used -= {"_replace"}  # a named tuple's, which is public despite its underscore
    assert used - ours - checked == {"_foreach_mul_", "_C"}  # an operator of torch, and its compiled module


def test_an_engine_behind_a_proxy_is_not_stopped():
    class Compiles(ExactDDPStrategy):
        def _setup_model(self, model):
            return torch.compile(super()._setup_model(model), backend="eager")

    assert_exact(replace(DDP, strategy=Compiles), Tokens(), ragged_shards(2, 3), 2)
