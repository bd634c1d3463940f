"""Real ranks on loopback that outlive a test, because starting them takes far longer than any case."""

import multiprocessing.connection
import os
import socket
import tempfile
import time
from collections import Counter

import cloudpickle
import pytest

from tests.harness.template import Template

TIMEOUT_SECONDS = 120
SECONDS_FOR_FAILURES_ON_CARDS = 60
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
LOOPBACK |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], socket.if_indextoname(1))
# What ranks start with. It is read now, so that it does not depend on which test happens to start them.
ENVIRONMENT = dict(os.environ)

_pools, _templates, _reserved_ports = {}, {}, []
_seconds_lost = Counter()  # by each kind of pool, in calls that failed


def free_port():
    """A port that stays bound, so that no other process is given it. A server that asks for it can still listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reserved_ports.append(holder)
    return holder.getsockname()[1]


def on_ranks(size, function, *, accelerator="cpu", backend=None):
    """Call ``function(rank)`` on ``size`` ranks and return their results. A rank that hangs fails the test.

    Ranks keep their first process group, so a function that asks for an unusual ``backend`` gets ranks of its own.
    A run on cards has minutes, and each failure there costs new ranks their imports. So ranks that keep failing, or
    have hung, are not started again, which leaves time for the other tests.
    """
    key, start = (size, accelerator, backend), time.monotonic()
    if accelerator == "cuda" and _seconds_lost[key] > SECONDS_FOR_FAILURES_ON_CARDS:
        pytest.fail("Not run, since these ranks hung or kept failing before. Run this test alone.", pytrace=False)
    if key not in _pools:
        _pools[key] = _Pool(size, accelerator)
    try:
        return _pools[key].call(function)
    except BaseException:
        _pools.pop(key).close()  # its ranks may be out of step
        _seconds_lost[key] += time.monotonic() - start
        raise


def close_pools():
    while _pools:
        _pools.popitem()[1].close()
    while _templates:
        _templates.popitem()[1].close()
    while _reserved_ports:
        _reserved_ports.pop().close()


def _template(rank, accelerator):
    key = rank, accelerator
    if key not in _templates or not _templates[key].is_alive():
        variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "DS_ACCELERATOR": accelerator}
        _templates[key] = Template(ENVIRONMENT | LOOPBACK | variables)
    return _templates[key]


class _Pool:
    def __init__(self, size, accelerator):
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # a rank may write until it is killed
        self._templates = [_template(rank, accelerator) for rank in range(size)]
        variables = {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
        self._pipes = [template.start_rank(self._folder.name, variables) for template in self._templates]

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
        for template in self._templates:
            template.kill_rank(self._folder.name)
        self._folder.cleanup()
