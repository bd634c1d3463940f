"""Fixed costs that a process would otherwise pay again for each of its thousands of tiny runs."""

import atexit
import functools
import gc
import os
import runpy
from importlib.metadata import entry_points
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")

atexit.register(gc.unfreeze)  # Triton, which torch imports if it is installed, reports frozen objects as leaks at exit


def collect_rarely():
    """In this process, and in those that inherit its PYTHONPATH."""
    runpy.run_path(str(STARTUP / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)]))


def scan_entry_points_once():
    """Each new Trainer looks through every installed package for callbacks, which is a fifth of a tiny run."""
    from lightning.fabric.utilities import registry

    registry.entry_points = functools.cache(entry_points)


def freeze_survivors():
    """Keep later collections off what is alive now. ZeRO-3 asks for a full one per engine, and imports are large."""
    gc.collect()
    gc.freeze()
