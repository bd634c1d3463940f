"""Usage: on_a_node.py FILE. In this node's own folder, it runs the file's jobs, each a list of modules with arguments.

Each job has a new process and a new process group. It is a fork, to spare it the imports.
"""

import importlib
import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

from tests.harness.overhead import freeze_survivors, scan_entry_points_once


def run(commands):
    for sys.argv[:] in commands:
        runpy.run_module(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_text())
    os.chdir(f"node{os.environ['GROUP_RANK']}")
    for name in (
        "lit_loss.cli",
        "lit_loss.models",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
    ):
        importlib.import_module(name)
    scan_entry_points_once()
    freeze_survivors()
    for number, job in enumerate(jobs):
        if number:  # the store of torchrun's agent still holds the first group's addresses
            os.environ.update(MASTER_PORT=str(job["port"]), TORCHELASTIC_USE_AGENT_STORE="False")
        process = multiprocessing.get_context("fork").Process(target=run, args=[job["commands"]], daemon=True)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(1)
