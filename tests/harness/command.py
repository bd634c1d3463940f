"""Running the ``lit-loss`` command in this process, and reading what it prints."""

import contextlib
import io
import re

import pytest

from lit_loss.cli import main
from tests.harness.launch import ROOT

CONFIGS = ROOT / "configs"
ON_CPU = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]


def lit_loss(*arguments):
    """What the command prints, run in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", ["lit-loss", *map(str, arguments)])
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
    return output.getvalue()


def printed(output, label):
    return re.search(rf"^{label}: (.*)$", output, re.MULTILINE)[1]


def in_table(output, name):
    return float(re.search(rf"{name}\W+([\d.]+)", output)[1])
