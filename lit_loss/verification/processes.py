"""Ranks on this machine that run the functions they are sent.

Lightning's launchers would run the user's script again, or need it to be importable. These work from anywhere.
"""

import os
import pickle
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.machinery import PathFinder
from types import ModuleType
from typing import IO, Any, TypeVar

import cloudpickle
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port

T = TypeVar("T")

# Answers get the real stdout, before any import can print to it.
_PROGRAM = """
import os, pickle, sys
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
from lit_loss.verification.processes import serve
serve(sys.stdin.buffer, answers)
"""
_OF_OTHER_LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "LSB_", "JSM_", "GROUP_RANK", "NODE_RANK")
_INTERFACE = "GLOO_SOCKET_IFNAME"
_LOG_BYTES = 2000


class Processes:
    """``size`` ranks on loopback. After an error they may be out of step, so they are closed."""

    def __init__(self, size: int, *, on_cpu: bool) -> None:
        self.is_closed = False
        self._answers: queue.Queue[tuple[int, bytes | None]] = queue.Queue()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        environment = _environment(size, on_cpu)
        self._ranks = [self._start(rank, environment) for rank in range(size)]

    def call(self, function: Callable[[], T], timeout: float) -> list[T]:
        """Each rank's result. The first error on any rank is raised here."""
        try:
            self._send(_pickled(function))
            return self._receive(timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.is_closed = True
        for process in self._ranks:
            process.kill()
            process.wait()
            with suppress(OSError):
                process.stdin.close()
        self._log.close()

    def _start(self, rank: int, environment: dict[str, str]) -> Any:
        environment = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        process: Any = subprocess.Popen([sys.executable, "-c", _PROGRAM], env=environment, **pipes)
        pickle.dump(sys.path, process.stdin)
        process.stdin.flush()
        threading.Thread(target=self._listen, args=(rank, process.stdout), daemon=True).start()
        return process

    def _listen(self, rank: int, answers: IO[bytes]) -> None:
        with answers, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._answers.put((rank, pickle.load(answers)))
        self._answers.put((rank, None))

    def _send(self, function: bytes) -> None:
        for process in self._ranks:
            with suppress(OSError):  # it has died, which `_receive` reports
                pickle.dump((sys.path, os.getcwd(), function), process.stdin)
                process.stdin.flush()

    def _receive(self, timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        results: dict[int, Any] = {}
        while waiting := [rank for rank in range(len(self._ranks)) if rank not in results]:
            try:
                rank, answer = self._answers.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                raise TimeoutError(
                    f"Ranks {waiting} did not finish within {timeout:g} s. Under a stock strategy, ranks with unequal "
                    "numbers of batches wait for each other forever. If the model is only slow, raise the timeout."
                ) from None
            if answer is None:
                self._log.seek(max(self._log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
                printed = self._log.read().decode(errors="replace")
                raise RuntimeError(f"Rank {rank} died with status {self._ranks[rank].wait()}.\n{printed}")
            error, results[rank] = pickle.loads(answer)
            if error is not None:
                error.add_note(f"\nOn rank {rank}:\n{results[rank]}")
                raise error
        return [results[rank] for rank in sorted(results)]


def on_new_ranks(function: Callable[[], T], size: int, on_cpu: bool, timeout: float) -> list[T]:
    with closing(Processes(size, on_cpu=on_cpu)) as processes:
        return processes.call(function, timeout)


@contextmanager
def group_of_one(*, on_cpu: bool) -> Iterator[None]:
    """A process group in this process alone, for modules that make collectives of their own."""
    with ExitStack() as undo:
        if not dist.is_initialized():
            undo.callback(setattr, sys, "excepthook", sys.excepthook)  # torch makes it print the rank
            if _INTERFACE not in os.environ:
                os.environ[_INTERFACE] = socket.if_indextoname(1)
                undo.callback(os.environ.pop, _INTERFACE)
            dist.init_process_group("gloo" if on_cpu else "nccl", store=dist.HashStore(), rank=0, world_size=1)
            undo.callback(dist.destroy_process_group)
        yield


def serve(orders: IO[bytes], answers: IO[bytes]) -> None:
    """A rank's main loop. It ends with the process that started it."""
    while True:
        try:
            sys.path[:], folder, function = pickle.load(orders)
        except EOFError:
            return
        try:
            os.chdir(folder)
            answer = cloudpickle.dumps((None, pickle.loads(function)()))
        except Exception as error:
            answer = cloudpickle.dumps((_sendable(error), traceback.format_exc()))
        pickle.dump(answer, answers)
        answers.flush()


def _pickled(function: Callable[[], Any]) -> bytes:
    try:
        with ExitStack() as undo:
            for module in _not_importable():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
            return cloudpickle.dumps(function)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The module's maker, the rows and the Trainer's arguments are sent to the ranks, but: {error}. "
            "Create that object inside the maker."
        ) from error


def _not_importable() -> list[ModuleType]:
    """The test modules that pytest has loaded by their path."""
    is_test = [m for m in list(sys.modules.values()) if type(m) is ModuleType and "@pytest_ar" in vars(m)]
    return [module for module in is_test if PathFinder.find_spec(module.__name__.partition(".")[0]) is None]


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _environment(size: int, on_cpu: bool) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // size, 1)),
        _INTERFACE: socket.if_indextoname(1),
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OF_OTHER_LAUNCHERS)}
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    group |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    return defaults | inherited | group | ({"DS_ACCELERATOR": "cpu"} if on_cpu else {})
