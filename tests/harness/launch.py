"""Starting programs as a user would, each in processes of its own."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.harness.overhead import STARTUP
from tests.harness.pool import LOOPBACK, TIMEOUT_SECONDS, free_port

ROOT = Path(__file__).parents[2]
_PATH = f"{ROOT}{os.pathsep}{STARTUP}"


def launch(*commands, exit_codes=(0,)):
    """Run these Python command lines side by side, and return what each printed."""
    environment = os.environ | LOOPBACK | {"MASTER_PORT": str(free_port()), "PYTHONPATH": _PATH}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    with ExitStack() as stack:
        started = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            arguments = [sys.executable, *map(str, command)]
            process = subprocess.Popen(arguments, env=environment, stdout=log, stderr=log, start_new_session=True)
            stack.callback(_stop, process)
            started.append((process, log))
        outputs = []
        for process, log in started:
            with suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_SECONDS)
            log.seek(0)
            outputs.append(log.read())
            assert process.returncode in exit_codes, outputs[-1]
        return outputs


def _stop(process):
    if process.poll() is None:
        process.terminate()  # first, so that torchrun stops its ranks, which are in sessions of their own
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
