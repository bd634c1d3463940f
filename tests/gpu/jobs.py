"""Running a Python module in a process of its own, which is stopped at a deadline with all that it has started."""

import atexit
import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from tests.gpu.machine import cores

SECONDS_TO_STOP = 5  # for a killed process to hand back its memory, and for the report
_POLL_SECONDS = 0.2
_CORES_FOR_A_TEST_FILE = 4
_SHARED_IMPORTS = ("pytest", "lit_loss", "lit_loss.models", "torch._dynamo", "transformers.modeling_utils")


@dataclass
class Ended:
    exit_code: int | None  # None if the time ran out
    output: Path
    errors: Path
    seconds: float = 0.0


class Jobs:
    """A rehearsal forks them from this process, to spare each its imports. CUDA might not survive that."""

    def __init__(self, logs, *, is_rehearsal):
        self.logs, self._is_cancelled = logs, False
        self.at_once = 1 if is_rehearsal else max(cores() // _CORES_FOR_A_TEST_FILE, 1)
        self._context = multiprocessing.get_context("fork" if is_rehearsal else "spawn")
        logs.mkdir(parents=True, exist_ok=True)

    def run(self, name, module, arguments, deadline):
        """As ``python -m module arguments``."""
        start, ended = monotonic(), Ended(None, self.logs / f"{name}.out", self.logs / f"{name}.err")
        for log in (ended.output, ended.errors):
            log.write_text("")
        if start >= deadline or self._is_cancelled:
            return ended
        if self._context.get_start_method() == "fork":
            _import_what_all_share()
        process = self._context.Process(target=_run_module, args=(module, arguments, ended))
        process.start()
        try:
            while process.exitcode is None and monotonic() < deadline and not self._is_cancelled:
                process.join(_POLL_SECONDS)
            ended.exit_code = process.exitcode
        finally:
            process.kill()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # its ranks
            process.join(SECONDS_TO_STOP / 2)
        ended.seconds = monotonic() - start
        return ended

    def cancel(self):
        self._is_cancelled = True


def _import_what_all_share():
    gc.disable()  # imports make many objects and little garbage
    for name in _SHARED_IMPORTS:
        with suppress(ImportError):  # it is optional, or else the job reports it
            importlib.import_module(name)
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton would list its frozen objects as leaks, after the summary
    gc.enable()


def _run_module(module, arguments, ended):
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.set_start_method(None, force=True)  # as in a program of its own
    for stream, log in ((sys.stdout, ended.output), (sys.stderr, ended.errors)):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True, encoding="utf-8")  # what it has printed outlasts a kill
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
