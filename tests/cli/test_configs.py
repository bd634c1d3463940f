"""Configs are read as editors save them, whatever the locale, and no part of one is dropped."""

import json
from pathlib import Path

import pytest
import yaml

from tests.cli.refusals import refusal
from tests.harness.command import ON_CPU, lit_loss
from tests.harness.launch import launch

NAME = "caf\u00e9 \U0001f600"
MODEL = "# Gr\u00f6\u00dfe\nclass_path: lit_loss.models.CausalLM\ninit_args: {width: 8, layers: 1}\n"
CONFIG = f"""# {NAME}
model: model.yaml
data:
  init_args:
    path: rows.jsonl
    columns: {{text: {NAME}}}
trainer:
  max_steps: 1
"""


def write(encoding, newline="\n"):
    Path("rows.jsonl").write_text("".join(json.dumps({NAME: f"{NAME} {n}"}) + "\n" for n in range(9)))
    Path("run.yaml").write_text(CONFIG, encoding, newline=newline)
    Path("model.yaml").write_text(MODEL, encoding, newline=newline)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_config_and_the_one_it_refers_to_are_read_as_windows_saves_them(encoding):
    write("utf-8")
    expected = lit_loss("fit", "--config=run.yaml", "--print_config")
    assert yaml.safe_load(expected)["data"]["init_args"]["columns"] == {"text": NAME}
    write(encoding, "\r\n")
    assert lit_loss("fit", "--config=run.yaml", "--print_config") == expected


def test_accents_survive_a_run_its_saved_config_and_its_checkpoint_under_an_ascii_locale(monkeypatch):
    write("utf-8")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    program = f"""
import glob, locale
from lit_loss.cli import main
assert locale.getencoding() != "UTF-8"
main(["fit", "--config=run.yaml", *{ON_CPU}])
main(["preview", "--config=run.yaml"])
saved = ["--config=lightning_logs/version_0/config.yaml", "--ckpt_path", *glob.glob("lightning_logs/*/*/*.ckpt")]
main(["generate", "--max_new_tokens=40", "--temperature=9", "--device=cpu", *saved])
main(["validate", *saved[1:], *{ON_CPU}])
main(["fit", saved[0], "--print_config"])
"""
    (output,) = launch(["-c", program])
    assert f"{NAME} " in output  # a row of the preview
    for version in (0, 1):
        saved = yaml.safe_load(Path(f"lightning_logs/version_{version}/config.yaml").read_bytes())
        assert saved["data"]["init_args"]["columns"] == {"text": NAME}


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (
            b"trainer:\n  max_steps: 1\ntrainer:\n  devices: 1\n",
            "line 3: `trainer` would replace the `trainer` of line 1",
        ),
        (b"trainer:\n  devices: 1\n  'devices': 2\n", "line 3: `devices` would replace the `devices` of line 2"),
        (b"trainer.devices: 1\ntrainer: {max_steps: 1}\n", "line 2: `trainer` would replace the `trainer.devices`"),
        (b"data: {init_args: {mix: [{path: a, path: b}]}}", "line 1: `path` would replace"),
        (b"trainer:\n\tdevices: 1\n", "line 2: not valid YAML"),
        (b"\n# caf\xe9\n", "line 2: not valid utf-8"),
    ],
)
def test_what_would_be_misread_is_refused_with_its_line(content, text):
    Path("run.yaml").write_bytes(content)
    for command in (["fit"], ["preview"], ["generate", "--ckpt_path=run.ckpt"]):
        assert f"run.yaml, {text}" in refusal(*command, "--config=run.yaml")


def test_a_merged_key_may_be_overridden_and_so_may_an_earlier_config():
    Path("a.yaml").write_text("trainer: {max_steps: 1, min_steps: 1}")
    Path("b.yaml").write_text("trainer:\n  <<: {max_steps: 2}\n  max_steps: 3\ntrainer.max_epochs: 4")
    trainer = yaml.safe_load(lit_loss("fit", "--config=a.yaml", "--config=b.yaml", "--print_config"))["trainer"]
    assert (trainer["min_steps"], trainer["max_steps"], trainer["max_epochs"]) == (1, 3, 4)
