"""Real ranks on loopback that outlive a test, because starting them takes far longer than any case."""

import multiprocessing.connection
import os
import socket
import tempfile
import time
import traceback

import cloudpickle
import pytest

TIMEOUT_SECONDS = 120
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}

_pools = {}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(size, function, *, accelerator="cpu"):
    """Call ``function(rank)`` on ``size`` ranks and return their results. A rank that hangs fails the test."""
    key = size, accelerator
    if key not in _pools:
        _pools[key] = _Pool(size, accelerator)
    try:
        return _pools[key].call(function)
    except BaseException:
        _pools.pop(key).close()  # its ranks may be out of step
        raise


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


class _Pool:
    def __init__(self, size, accelerator):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        shared = LOOPBACK | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size), "DS_ACCELERATOR": accelerator}
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            # Not a daemon, since those cannot start loader workers. It ends when its pipe closes.
            process = context.Process(target=_serve, args=(theirs, variables, self._folder.name))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def call(self, function):
        message = cloudpickle.dumps(function)
        for pipe in self._pipes:
            pipe.send_bytes(message)
        deadline, results = time.monotonic() + TIMEOUT_SECONDS, {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            assert ready, f"Ranks {[self._pipes.index(pipe) for pipe in waiting]} hang."
            for pipe in ready:
                failure, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                if failure is not None:
                    pytest.fail(f"Rank {self._pipes.index(pipe)} failed:\n{failure}", pytrace=False)
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(pipe, variables, folder):
    os.environ.update(variables)
    os.chdir(folder)
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        environment = dict(os.environ)
        try:
            answer = cloudpickle.dumps((None, cloudpickle.loads(message)(int(variables["RANK"]))))
        except BaseException:
            answer = cloudpickle.dumps((traceback.format_exc(-8), None))
        os.environ.clear()
        os.environ.update(environment)
        pipe.send_bytes(answer)
