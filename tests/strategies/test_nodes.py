"""Two nodes, each with a working folder and a copy of the data of its own."""

import json
import os
import random
import shutil
from contextlib import chdir
from itertools import product
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_loss.data import TextDataModule
from tests.harness.command import ON_CPU, lit_loss
from tests.harness.exactness import FLOAT32, relative_error
from tests.harness.launch import launch
from tests.harness.layouts import DDP, FSDP, ZERO_2, on
from tests.harness.pool import free_port
from tests.harness.runs import assert_all_raise, flat_weights, run
from tests.harness.tasks import Attending, Tokens
from tests.harness.unbroken import ROWS, Scheduled, text
from tests.scripts import on_a_node, train
from tests.scripts.common import assert_both_ranks_are_exact, saved_outcomes

STRATEGIES = ("exact_ddp", "exact_fsdp")
ALL_STRATEGIES = (*STRATEGIES, "zero_0", *(f"exact_deepspeed_stage_{stage}" for stage in (1, 2, 3)))


@pytest.fixture(autouse=True)
def nodes(tmp_path):
    rng = random.Random(0)
    lines = ["".join(rng.choices("abc ", k=rng.randint(2, 30))) + "." for _ in range(40)]
    for folder in (folders := [tmp_path / "node0", tmp_path / "node1"]):
        folder.mkdir()
        (folder / "text.txt").write_text("\n".join(lines))
    return folders


def fit_command(name, *flags):
    """Four updates. The first epoch has three, of which the last is short. Each is saved to a shared folder."""
    saving = {"dirpath": str(Path(name).absolute()), "filename": "{step}", "every_n_train_steps": 1, "save_top_k": -1}
    recording = {"name": str(Path(name).absolute())}
    callbacks = {"ModelCheckpoint": saving, "tests.scripts.common.SavesOutcome": recording}
    return [
        *("fit", *ON_CPU, "--trainer.max_steps=4", "--model.width=8", "--model.layers=1"),
        *("--optimizer=SGD", "--optimizer.lr=2", "--optimizer.momentum=0.5", "--model.warmup_steps=0"),
        *("--data.path=text.txt", "--data.batch_size=3", "--data.global_batch_size=14", "--data.val_fraction=0.1"),
        f"--trainer.callbacks={json.dumps([{'class_path': k, 'init_args': v} for k, v in callbacks.items()])}",
        *flags,
    ]


def commands_on_two_nodes(cache, runs):
    """``runs`` gives each run's checkpoint by its name. All are made with each strategy."""
    commands = []
    for strategy in STRATEGIES:
        for name, checkpoint in runs.items():
            flags = [f"--trainer.strategy={strategy}", "--trainer.num_nodes=2", f"--data.cache_dir={cache}"]
            flags += [f"--ckpt_path={Path(f'{strategy}_{checkpoint}').absolute()}"] if checkpoint else []
            commands.append(["lit_loss", *fit_command(f"{strategy}_{name}", *flags)])
    return commands


def launch_on_two_nodes(*jobs):
    Path("jobs.json").write_text(json.dumps([{"port": free_port(), "commands": commands} for commands in jobs]))
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch(*([*torchrun, f"--node-rank={node}", on_a_node.__file__, "jobs.json"] for node in range(2)))


@pytest.mark.fsdp
def test_two_nodes_under_torchrun_train_save_and_resume_exactly(tmp_path, nodes):
    first = commands_on_two_nodes("cache", {"unbroken": None, "resumed": "unbroken/step=2.ckpt"})
    moved = {"moved": "unbroken/step=1.ckpt", "moved_again": "moved/step=2.ckpt"}
    program = [train.__name__, "2", *ALL_STRATEGIES]
    launch_on_two_nodes([program, *first], commands_on_two_nodes(tmp_path / "shared", moved))
    assert [len(list(node.glob("cache/*/info.json"))) for node in nodes] == [1, 1]
    assert len(list(tmp_path.glob("shared/*/info.json"))) == 1

    for path in tmp_path.glob("node?/*.pt"):  # what the program has saved
        path.rename(path.name)
    for strategy, clip in product(ALL_STRATEGIES, (None, 0.1)):
        outcomes = assert_both_ranks_are_exact(f"{strategy}_{clip}", Tokens(), clip=clip)
        assert [outcome.result["node"] for outcome in outcomes] == [0, 1]

    command = fit_command("one_batch", "--data.batch_size=14")
    with chdir(nodes[0]):
        lit_loss(*command)
    (expected,) = saved_outcomes("one_batch")
    for strategy in STRATEGIES:
        unbroken = saved_outcomes(f"{strategy}_unbroken")
        assert [outcome.result["node"] for outcome in unbroken] == [0, 1]
        changes = (torch.stack(outcome.weights).diff(dim=0) for outcome in (unbroken[0], expected))
        for found, wanted in zip(*changes, strict=True):
            assert wanted.norm() >= 0.01 * expected.weights[0].norm()
            assert relative_error(found, wanted) <= FLOAT32
        assert unbroken[0].validations[0]["val_loss"] == pytest.approx(expected.validations[0]["val_loss"], rel=FLOAT32)
        for name, updates in {"unbroken": 4, "resumed": 2, "moved": 3, "moved_again": 2}.items():
            for outcome in saved_outcomes(f"{strategy}_{name}"):
                assert len(outcome.updates) == updates
                assert torch.equal(outcome.weights[-1], unbroken[0].weights[-1]), name


def test_the_command_warns_if_each_of_torchruns_processes_would_train_alone(nodes):
    os.environ.update(TORCHELASTIC_RUN_ID="run", WORLD_SIZE="6", LOCAL_WORLD_SIZE="3", RANK="0", LOCAL_RANK="0")
    with chdir(nodes[0]), pytest.warns(UserWarning, match="add --trainer.num_nodes 2 --trainer.devices 3"):
        lit_loss(*fit_command("alone", "--trainer.max_steps=1"))


def fit_on_nodes(layout, nodes, data=lambda node: text(batch_size=2), *, steps=4, load=None, save=None, **arguments):
    """On the harness's ranks. A relative path is on a disk of the node's own."""

    def script(trainer, rank):
        os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0")
        torch.manual_seed(0)
        with chdir(nodes[rank]):
            trainer.fit(module := Attending(Scheduled).module(), data(rank), ckpt_path=load)
            if save is not None:
                trainer.save_checkpoint(save)
        return flat_weights(module)

    return run(layout, script, num_nodes=2, devices=1, max_steps=steps, **arguments)


def assert_resumes(layout, nodes, path):
    for resumed, unbroken in zip(fit_on_nodes(layout, nodes, load=path), fit_on_nodes(layout, nodes), strict=True):
        assert len(resumed.updates) == 2
        assert torch.equal(resumed.result, unbroken.result)


def test_a_file_that_one_node_lacks_or_has_from_another_run_is_refused_until_it_is_copied(nodes):
    def assert_refused(path, *texts):
        assert_all_raise(fit_on_nodes(DDP, nodes, load=path, may_fail=True), ValueError, *texts, "Copy one checkpoint")

    fit_on_nodes(DDP, nodes, steps=2, save="run.ckpt")
    assert_refused("run.ckpt", "Node 0 has a checkpoint, but node 1 has no such file at run.ckpt")
    fit_on_nodes(DDP, nodes, lambda node: text(batch_size=2, seed=1), steps=2, save=nodes[1] / "run.ckpt")
    assert_refused("run.ckpt", "node 1 has another at run.ckpt")
    shutil.copy(nodes[0] / "run.ckpt", nodes[1])
    assert_resumes(DDP, nodes, "run.ckpt")


def test_a_node_that_finds_no_last_checkpoint_does_not_start_afresh(nodes):
    class SavesOnItsNode(ModelCheckpoint):
        def __init__(self):
            super().__init__(save_last=True)
            self.dirpath = "."  # which Lightning would make absolute, and both nodes would see

    fit_on_nodes(DDP, nodes, steps=2, save="last.ckpt")
    arguments = {"callbacks": [SavesOnItsNode()], "enable_checkpointing": True, "may_fail": True}
    assert_all_raise(fit_on_nodes(DDP, nodes, load="last", **arguments), ValueError, "node 1 has no checkpoint")


@on(FSDP, ZERO_2)
def test_shards_on_separate_disks_warn_and_are_refused_until_they_are_merged(layout, nodes):
    assert fit_on_nodes(layout, nodes, steps=2, save="run.ckpt")[0].warned("only its own shards of run.ckpt")
    assert_all_raise(fit_on_nodes(layout, nodes, load="run.ckpt", may_fail=True), ValueError, "merge the nodes'")
    for source, target in (nodes, nodes[::-1]):
        shutil.copytree(source / "run.ckpt", target / "run.ckpt", dirs_exist_ok=True)
    assert_resumes(layout, nodes, "run.ckpt")

    assert not fit_on_nodes(layout, nodes, steps=1, save=nodes[1] / "run.ckpt")[0].warned("own shards")
    assert_all_raise(fit_on_nodes(layout, nodes, load="run.ckpt", may_fail=True), ValueError, "node 1", "another")


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        (lambda node: text(ROWS[node : node + 10]), ValueError, "on node 1 has other train data than rank 0"),
        (lambda node: TextDataModule(dataset=ROWS, val_dataset=[[1, 2, node]]), ValueError, "other val data"),
        (lambda node: text(seed=node), ValueError, "the same dataset and sampler seed"),
        (lambda node: TextDataModule(["text.txt", "absent.txt"][node]), FileNotFoundError, "absent.txt"),
    ],
    ids=["train", "val", "seed", "missing"],
)
def test_data_that_differs_between_the_nodes_is_refused_on_both(nodes, data, kind, message):
    assert_all_raise(fit_on_nodes(DDP, nodes, data, may_fail=True), kind, message)
