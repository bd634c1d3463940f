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


def rows_of_table(output):
    """The rows of a printed Markdown table, each a dict by the header's names."""
    lines = [line for line in output.splitlines() if line.startswith("| ") and not line.startswith("| ---")]
    header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, cells, strict=True)) for cells in rows]


def in_summary(output, label):
    """What each line of a data summary with this label says."""
    return re.findall(rf"^  {label}  +(.*)$", output, re.MULTILINE)
