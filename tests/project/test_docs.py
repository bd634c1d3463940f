"""What the README and the manual name exists, and their commands and configs parse."""

import importlib.util
import os
import pkgutil
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import torch

from lit_loss.cli import evaluate, export, generate
from lit_loss.cli.trainer_commands import TrainerCLI
from tests.harness.command import lit_loss
from tests.harness.docs import BLOCKS, PAGES, anchors_of, blocks_in, prose_of
from tests.harness.launch import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

FOLDERS = "benchmarks|configs|docs|examples|lit_loss|notebooks|scripts|tests"
# The module that command.md has a reader write.
USERS_PROJECT = """
import lightning as L
from lit_loss import TokenLossMixin

class LM(TokenLossMixin, L.LightningModule):
    def __init__(self, **kwargs):
        super().__init__(shift=True, **kwargs)

class MyDataModule(L.LightningDataModule): ...
"""


def commands():
    """The arguments of each `lit-loss` command that is written out, in a block or in a sentence."""
    lines = [line for block in blocks_in("bash").values() for line in block.code.replace("\\\n", "").splitlines()]
    for page in PAGES:
        spans = re.findall(r"`([^`]+)`", prose_of(page.read_text("utf-8")))
        lines += [span for span in spans if " --" in span and "..." not in span]
    words = [shlex.split(line, comments=True) for line in lines if "lit-loss " in line]
    return sorted({shlex.join(line[1:]) for line in words if Path(line[0]).name == "lit-loss"})


class Parsed(BaseException):
    """No Exception, since the commands turn those into an exit status."""


@pytest.fixture
def parse(monkeypatch):
    """Runs the command as far as parsing goes, in a folder that has the clone's configs and the reader's own files."""

    def stop(*_):
        raise Parsed

    def parse(*arguments):
        with pytest.raises(Parsed):
            lit_loss(*(argument for argument in arguments if argument != "--print_config"))

    monkeypatch.setattr(TrainerCLI, "before_instantiate_classes", stop)
    monkeypatch.setattr(generate, "_generate", stop)
    monkeypatch.setattr(export, "_export", stop)
    monkeypatch.setattr(evaluate, "_evaluate_and_save", stop)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("configs").symlink_to(ROOT / "configs")
    Path("run.yaml").write_text("seed_everything: 0")
    torch.save({"state_dict": {}, "hyper_parameters": {"_class_path": "lit_loss.models.DiffusionLM"}}, "run.ckpt")
    Path("my_project.py").write_text(USERS_PROJECT)
    return parse


@pytest.mark.parametrize("command", commands())
def test_a_command_parses(command, parse):
    parse(*shlex.split(command))


@pytest.mark.parametrize("command", ["fit", "verify", "generate --ckpt_path run.ckpt"])
def test_an_unknown_flag_would_be_noticed(command, parse):
    with pytest.raises(SystemExit):
        parse(*command.split(), "--data.rows=1")


@pytest.mark.parametrize("name", blocks_in("yaml"))
def test_a_config_parses(name, parse):
    Path("run.yaml").write_text(blocks_in("yaml")[name].code)
    parse("fit", "--config", "run.yaml")


def test_every_block_is_of_a_kind_that_the_tests_know():
    assert {block.language for block in BLOCKS} <= {"python", "diff", "bash", "yaml", "text"}
    assert not [page for page in PAGES if re.search("```|~~~", prose_of(page.read_text("utf-8")))]


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target.read_text("utf-8"))


@each_page
def test_the_files_modules_names_and_extras_exist(page):
    text = page.read_text("utf-8")
    for path in re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./-]*\w", text):
        assert (ROOT / path).exists()
        assert not path.startswith("scripts/") or path.endswith(".py") or os.access(ROOT / path, os.X_OK)
    for module in re.findall(r"python -m ([\w.]+)", text):
        assert importlib.util.find_spec(module)
    for name in re.findall(r"\blit_loss(?:\.\w+)+", text):
        pkgutil.resolve_name(name)
    known = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    for extras in re.findall(r'(?:scripts/setup |"\.\[)([\w,]+)', text):
        assert set(extras.split(",")) <= set(known)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\((docs/[\w-]+\.md)\) \|", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]
