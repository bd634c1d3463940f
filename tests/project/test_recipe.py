"""The recipe's config, and the half of its benchmark that needs no TRL."""

import csv
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import sft_trainer
from tests.harness.chats import assistant, call, user
from tests.harness.command import ON_CPU, lit_loss
from tests.harness.pretrained import save_decoder


def test_the_benchmark_makes_the_updates_that_the_command_makes():
    tools, folder = [{"name": "f", "parameters": {}}], save_decoder("base")
    chats = [[user("a " * (300 + n)), assistant("", tool_calls=[call("f", {"x": "b " * n})])] for n in range(12)]
    Path("chats.json").write_text(json.dumps([{"messages": chat, "tools": tools} for chat in chats]))
    given = ["--data.path=chats.json", f"--model.model_name={folder}", f"--data.tokenizer_name={folder}"]
    lit_loss("fit", "--config", sft_trainer.RECIPE, *given, "--trainer.max_steps=3", *ON_CPU)
    logged = csv.DictReader(Path("lightning_logs/version_0/metrics.csv").read_text().splitlines())
    expected = [float(row["train_loss"]) for row in logged if row["train_loss"]]
    recipe = sft_trainer.Recipe(SimpleNamespace(model=folder, path="chats.json", clock=time.process_time), 3)
    assert len(expected) == 3
    assert sft_trainer.fit_ours(recipe, recipe.updates).losses == pytest.approx(expected, rel=1e-5)
