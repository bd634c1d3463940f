"""Lets a test have the cores to itself while several workers run the suite."""

import fcntl
from contextlib import contextmanager


@contextmanager
def turn(folder, *, alone):
    with open(folder / "queue.lock", "a") as queue, open(folder / "cores.lock", "a") as cores:
        fcntl.flock(queue, fcntl.LOCK_EX)  # or new tests would keep overtaking one that waits to be alone
        fcntl.flock(cores, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        try:
            yield
        finally:
            fcntl.flock(cores, fcntl.LOCK_UN)  # closing is not enough while a fork holds the file
