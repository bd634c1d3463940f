"""A process that does a rank's imports once, and forks that rank of every pool.

Each rank has a template of its own. Forks of a single one would share a hash seed and random states, which would hide
faults that real ranks have.
"""

import gc
import importlib
import multiprocessing
import os
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

import cloudpickle

from tests.harness.overhead import freeze_survivors, scan_entry_points_once

# DeepSpeed imports the compiler when it builds its first engine.
PRELOADED = ["lit_loss", "deepspeed", "torch._inductor.compile_fx"]


class Template:
    def __init__(self, environment):
        # A rehearsal of scripts/test-gpu only repeats what the suite tests, so it spares itself the imports.
        is_forked = environment.get("LIT_LOSS_REHEARSAL") == "1"
        context = multiprocessing.get_context("fork" if is_forked else "spawn")
        preloads = (
            not is_forked and environment["DS_ACCELERATOR"] == "cpu"
        )  # an import may start CUDA, which forks break
        self._orders, theirs = context.Pipe()
        # Not a daemon, since those cannot have children. It ends, with its ranks, when its pipe closes.
        self._process = context.Process(target=_take_orders, args=(theirs, environment, preloads))
        self._process.start()
        theirs.close()

    def is_alive(self):
        return self._process.is_alive()

    def start_rank(self, folder, variables):
        """The pipe to a new rank, which answers each pickled function with a traceback or a result."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._orders.send((folder, variables))
            send_handle(self._orders, theirs.fileno(), self._process.pid)
        return ours

    def kill_rank(self, folder):
        with suppress(OSError):  # Ctrl-C may have ended the template
            self._orders.send((folder, None))

    def close(self):
        with suppress(OSError):
            self._orders.send(None)  # closing is not enough while a fork of this process holds the pipe
        self._process.join()
        self._orders.close()


def _take_orders(orders, environment, preloads):
    os.environ.clear()
    os.environ.update(environment)
    if hasattr(os, "SCHED_BATCH"):
        # Otherwise gloo's socket thread preempts a thread that holds its lock, and spins for a whole time slice.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if preloads:
        _preload()
    ranks = {}
    try:
        while order := orders.recv():
            folder, variables = order
            if variables is None:
                _kill(ranks.pop(folder))
                continue
            with Connection(recv_handle(orders)) as pipe:
                arguments = pipe, orders, folder, variables
                ranks[folder] = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
                ranks[folder].start()
    except (EOFError, KeyboardInterrupt):
        pass
    finally:
        for rank in ranks.values():
            _kill(rank)
    os._exit(0)  # unloading the imports takes a second


def _preload():
    gc.disable()  # imports make many objects and little garbage
    for name in PRELOADED:
        with suppress(ImportError):  # DeepSpeed is optional, and a test that needs a module reports it better
            importlib.import_module(name)
    freeze_survivors()
    gc.enable()


def _kill(process):
    process.kill()
    process.join()


def _serve(pipe, orders, folder, variables):
    orders.close()
    multiprocessing.set_start_method("spawn", force=True)  # for loader workers, since a rank has threads
    os.environ.update(variables)
    os.chdir(folder)
    scan_entry_points_once()
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        environment = dict(os.environ)
        try:
            answer = cloudpickle.dumps((None, cloudpickle.loads(message)(int(environment["RANK"]))))
        except BaseException:
            answer = cloudpickle.dumps((traceback.format_exc(-8), None))
        os.environ.clear()
        os.environ.update(environment)
        pipe.send_bytes(answer)
        freeze_survivors()
