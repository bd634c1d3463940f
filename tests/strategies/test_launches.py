"""The ways that ranks are started, each for real. torchrun is in test_nodes.py."""

from pathlib import Path

import pytest
import yaml
from lightning.pytorch.strategies import StrategyRegistry

from lit_loss import ExactDDPStrategy, ExactDeepSpeedStrategy
from tests.harness.launch import launch
from tests.harness.tasks import Tokens
from tests.scripts import late_threads, own_cli, train
from tests.scripts.common import assert_both_ranks_are_exact


@pytest.mark.parametrize(
    "strategies",
    [
        ["exact_ddp", "exact_ddp_find_unused_parameters_true"],
        ["exact_ddp_notebook", "exact_ddp_fork_find_unused_parameters_true", "exact_ddp_spawn"],
    ],
    ids=["subprocess", "fork_and_spawn"],
)
def test_lightnings_own_launchers_are_exact(strategies):
    (output,) = launch([train.__file__, 1, *strategies])
    for strategy in strategies:
        for clip in (None, 0.1):
            outcomes = assert_both_ranks_are_exact(f"{strategy}_{clip}", Tokens(), clip=clip)
            # What the process that called `fit` knows afterwards.
            seen, val_loss = outcomes[0].updates[-1]["train_tokens_seen"], outcomes[0].validations[-1]["val_loss"]
            assert f"{strategy} {clip} {seen} {val_loss}" in output


@pytest.mark.alone  # its gloo threads run only on an idle core
def test_ranks_exit_cleanly_when_gloos_threads_are_late():
    launch([late_threads.__file__])


@pytest.mark.parametrize(
    "strategy", ["exact_ddp", {"class_path": "lit_loss.ExactDeepSpeedStrategy", "init_args": {"stage": 2}}], ids=str
)
def test_a_users_own_lightning_cli_script_is_exact(strategy):
    options = {"reduction": "sequence_mean", "label_smoothing": 0.1}
    trainer = {"strategy": strategy, "devices": 2, "accumulate_grad_batches": 4, "max_epochs": 1}
    config = {
        "model": options,
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": Tokens.learning_rate}},
        "trainer": trainer | {"callbacks": [{"class_path": "tests.scripts.common.SavesOutcome"}]},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    launch([own_cli.__file__, "fit", "--config", "run.yaml"])
    assert_both_ranks_are_exact("run", Tokens(options=options))


def test_each_stock_name_has_an_exact_twin_with_the_same_arguments():
    stock = [name for name in StrategyRegistry if name.startswith(("ddp", "deepspeed"))]
    assert {"ddp_spawn", "ddp_notebook", "ddp_find_unused_parameters_true", "deepspeed_stage_3_offload"} < set(stock)
    for name in stock:
        twin = StrategyRegistry[f"exact_{name}"]
        assert twin["strategy"] is (ExactDDPStrategy if name.startswith("ddp") else ExactDeepSpeedStrategy)
        assert twin["init_params"] == StrategyRegistry[name]["init_params"]
