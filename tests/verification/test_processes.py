"""verify's own ranks, and the harness for users' objectives that keeps them."""

import os
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F

from lit_loss.testing import assert_exact
from lit_loss.verification.processes import Processes
from tests.harness.launch import launch
from tests.harness.tasks import LM, Tokens, pad
from tests.verification.subjects import RAGGED, Stock, scaled_by

SCRIPT = """
import lightning as L, torch, lit_loss
print("started")

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)
    def training_step(self, batch):
        print("noise on stdout")
        return self.net(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn"}
print(lit_loss.verify(Model, torch.randn(99, 3), batch_size=2, accumulate_grad_batches=2, **options))
"""


def test_a_script_without_a_main_guard_runs_once_even_in_a_cluster_job(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    Path("script.py").write_text(SCRIPT)
    (output,) = launch(["script.py"])
    assert output.count("started") == 1
    assert "failed: short window, duplicated rows" in output
    assert [path.name for path in Path().iterdir()] == ["script.py"]


def test_a_rank_that_hangs_is_reported():
    processes = Processes(1, on_cpu=True)
    with pytest.raises(TimeoutError, match=r"Ranks \[0\] did not finish within 0.2 s"):
        processes.call(lambda: time.sleep(100), timeout=0.2)
    assert processes.is_closed


def test_a_rank_runs_a_test_module_that_it_cannot_import_and_its_death_is_reported(monkeypatch):
    module = ModuleType("loaded_by_path.test_loss")
    exec("def answer(): return 42", vars(module))
    vars(module)["@pytest_ar"] = None
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "loaded_by_path", ModuleType("loaded_by_path"))
    with closing(Processes(1, on_cpu=True)) as processes:
        assert processes.call(module.answer, timeout=120) == [42]
        with pytest.raises(RuntimeError, match=r"(?s)Rank 0 died with status 3.*last words"):
            processes.call(lambda: (print("last words", flush=True), os._exit(3)), timeout=120)


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"_thread\.lock.*inside the maker"):
        Processes(1, on_cpu=True).call(lambda: lock, timeout=120)


def cross_entropy(module, batch):
    return F.cross_entropy(module(batch["input_ids"])[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def is_running(pid):
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def test_the_harness_keeps_its_ranks_until_one_fails(tmp_path):
    def noting_ranks(module_class):
        class Notes(module_class):
            def on_train_start(self):
                super().on_train_start()
                if self.trainer.world_size > 1:
                    (tmp_path / f"{os.getpid()}.pid").touch()

        return Tokens(Notes).module

    assert_exact(noting_ranks(LM), RAGGED, collate_fn=pad, layout="ddp", objective=cross_entropy)
    with pytest.raises(AssertionError, match="factor of W"):
        assert_exact(noting_ranks(scaled_by(lambda _, ranks: ranks)), RAGGED, collate_fn=pad, layout="ddp")
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert [is_running(pid) for pid in pids] == [True, True]

    class FailsOnOneRank(LM):
        def on_train_start(self):
            if self.global_rank:
                raise KeyError("only here")

    with pytest.raises(KeyError, match=r"(?s)only here.*On rank 1"):
        assert_exact(Tokens(FailsOnOneRank).module, RAGGED, collate_fn=pad, layout="ddp")
    assert not any(map(is_running, pids))


def test_the_harness_fails_a_mean_of_means_and_an_objective_that_is_not_the_one_meant():
    with pytest.raises(AssertionError, match=r"(?s)seed=0.*mean of means"):
        assert_exact(Tokens(Stock).module, RAGGED, collate_fn=pad)
    smoothed = Tokens(options={"label_smoothing": 0.01}).module
    assert_exact(smoothed, RAGGED, collate_fn=pad)
    with pytest.raises(AssertionError, match=r"objective .* failed: other objective"):
        assert_exact(smoothed, RAGGED, collate_fn=pad, objective=cross_entropy)
    assert_exact(Tokens().module, RAGGED, collate_fn=pad, objective=cross_entropy, precision="64-true", splits=1)


@pytest.mark.parametrize("arguments", [{"layout": "zero4"}, {"splits": 0}, {"devices": 2}], ids=str)
def test_the_harness_refuses_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        assert_exact(torch.nn.Identity, RAGGED, **arguments)
