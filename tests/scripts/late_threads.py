"""Trains on two ranks whose gloo threads run only while the main thread waits, as happens on a busy machine."""

import os
from pathlib import Path

import lightning as L

from tests.harness.runs import QUIET
from tests.harness.tasks import Tokens
from tests.scripts.common import loader


class StarvesGloo(L.Callback):
    def on_train_start(self, trainer, module):
        cores = sorted(os.sched_getaffinity(0))
        core = {cores[trainer.global_rank % len(cores)]}
        threads = [int(p.parent.name) for p in Path("/proc/self/task").glob("*/comm") if "gloo_run" in p.read_text()]
        assert threads
        os.sched_setaffinity(0, core)
        for thread in threads:
            os.sched_setaffinity(thread, core)
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


if __name__ == "__main__":
    arguments = {"accelerator": "cpu", "strategy": "exact_ddp", "devices": 2, "max_epochs": 1, "logger": False}
    L.Trainer(callbacks=StarvesGloo(), **arguments, **QUIET).fit(Tokens().module(), loader(), loader())
