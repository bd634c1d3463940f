"""Reading the error with which the command ends."""

import contextlib
import io

import pytest

from tests.harness.command import lit_loss


def refusal(*arguments):
    """The command's error, which must be its last line, and come with no traceback."""
    with contextlib.redirect_stderr(io.StringIO()) as errors, pytest.raises(SystemExit) as stop:
        lit_loss(*arguments)
    line = stop.value.code if isinstance(stop.value.code, str) else errors.getvalue().splitlines()[-1]
    assert line.startswith("error: "), errors.getvalue()
    assert "\n" not in line
    return line
