"""Compiling the output layer's kernel for a GPU that is not there, with the arguments that the layer gives it."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from lit_loss.functional.divergence import Divergence, Teacher
from lit_loss.functional.softmax import Softmax
from lit_loss.functional.triton_kernel import score_rows


@contextmanager
def compiling_for(capability):
    """A launch only compiles. Yields the list of compiled kernels, one for each launch."""
    compiled, run = [], score_rows.run
    absent = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def only_compile(*arguments, **options):
        compiled.append(run(*arguments, **options | {"warmup": True}))

    with patch.object(driver, "_active", absent), patch.object(score_rows, "run", only_compile):
        yield compiled


def score(dtype, *, rows=2, width=100, offset=0, kl=None, is_trained=True, **options):
    """One chunk, which begins at row ``offset``. ``kl`` holds a divergence's own options."""
    ids, weights = torch.zeros(offset + rows, dtype=torch.long)[offset:], torch.ones(offset + rows)[offset:]
    softmax = Softmax(**options)
    if kl is not None:
        teacher = Teacher((), torch.zeros(1, width, dtype=dtype), softmax.vocab_size, softmax.softcap)
        softmax = Divergence(**options, teacher=teacher, **kl)
    logits = torch.zeros(rows, width + -width % 64, dtype=dtype)
    softmax.score_by_kernel_(logits, width, ids, weights if is_trained else None)
