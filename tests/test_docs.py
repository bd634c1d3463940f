"""The documentation's whole programs run as written, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.harness.launch import ROOT, launch

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {
    f"{page.stem}_{number}": program
    for page in PAGES
    for number, program in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_and_saves_a_checkpoint(name):
    Path("program.py").write_text(PROGRAMS[name], "utf-8")
    launch(["program.py"])
    assert list(Path().glob("lightning_logs/*/checkpoints/*.ckpt"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
