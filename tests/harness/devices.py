"""Where the tests marked ``gpu`` run: on CUDA or, in a rehearsal of ``scripts/test-gpu``, on the CPU."""

import os
from importlib.util import find_spec

import pytest
import torch

IS_REHEARSAL = os.getenv("LIT_LOSS_REHEARSAL") == "1"
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
CARDS = 1 if IS_REHEARSAL else torch.cuda.device_count()

needs_cuda = pytest.mark.skipif(IS_REHEARSAL, reason="needs CUDA itself")
needs_two_cards = pytest.mark.skipif(CARDS < 2, reason="needs a second card")


def needs(package):
    """Skips a test where an optional package is missing. Import that package inside the test."""
    return pytest.mark.skipif(find_spec(package) is None, reason=f"needs {package}")
