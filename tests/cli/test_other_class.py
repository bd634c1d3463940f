"""A checkpoint never silently replaces the class that the user names, and parts that don't fit end in one line."""

import contextlib
import json
import math
import os
import re
import shlex
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml

from lit_loss.cli.other_class import arguments_for
from tests.cli.refusals import refusal
from tests.harness.command import CONFIGS, ON_CPU, in_table, lit_loss, printed
from tests.harness.pretrained import save_decoder

RUN = [*ON_CPU, "--trainer.num_sanity_val_steps=0", "--trainer.max_steps=2"]
LORA = {"r": 2, "modules_to_save": ["model.norm"]}  # with a weight that Muon leaves to AdamW
OWN = """
from lit_loss import PreferenceMixin
from lit_loss.models import PretrainedCausalLM

class Same(PretrainedCausalLM): ...
class Other(PreferenceMixin, PretrainedCausalLM): ...
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A config for each of three stages."""
    folder = tmp_path_factory.mktemp("stages")
    name = save_decoder(folder / "model")
    (folder / "text.txt").write_text("".join(f"the {letter}\n" for letter in "abcdefgh"))
    pairs = [{"prompt": f"the {letter}", "chosen": " a", "rejected": " b"} for letter in "abcdefgh"]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    for stage, kind, file, more in [
        ("sft", "Causal", "text.txt", {"learning_rate": 0.1}),
        ("dpo", "Preference", "pairs.jsonl", {}),
        ("distil", "Distilled", "text.txt", {"teacher_name": name}),
    ]:
        arguments = {"model_name": name, "lora": LORA, "warmup_steps": 0} | more
        model = {"class_path": f"lit_loss.models.Pretrained{kind}LM", "init_args": arguments}
        data = {"path": str(folder / file), "val_path": str(folder / file), "tokenizer_name": name, "max_length": 16}
        (folder / f"{stage}.yaml").write_text(yaml.safe_dump({"model": model, "data": {"init_args": data}}))
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    with patch.dict(os.environ), contextlib.chdir(folder):  # or its seed would reach every later test
        return lit_loss("fit", "--config=sft.yaml", *RUN, "--trainer.max_steps=1")


@pytest.fixture
def checkpoint(tuned):
    return f"--ckpt_path={printed(tuned, 'Checkpoint')}"


def test_fit_refuses_another_class_and_an_export_starts_the_new_stage(folder, checkpoint):
    config = f"--config={folder / 'dpo.yaml'}"
    export, flag = map(shlex.split, re.findall("`(.*?)`", refusal("fit", config, checkpoint, *RUN)))
    lit_loss(*export[1:])
    # With a rate of 0 the weights stay, so the loss is ln 2 only if the reference is the model that was loaded.
    output = lit_loss("fit", config, *flag, *RUN, "--model.learning_rate=0", "--trainer.max_steps=1")
    assert float(printed(output, "Validation loss")) == pytest.approx(math.log(2), abs=1e-4)


def test_a_users_subclass_resumes_as_itself_unless_it_adds_a_loss(checkpoint, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("stages.py").write_text(OWN)
    assert "stages.Other cannot resume" in refusal("fit", checkpoint, "--model=stages.Other", *RUN)
    resumed = torch.load(printed(lit_loss("fit", checkpoint, "--model=stages.Same", *RUN), "Checkpoint"))
    saved = resumed["hyper_parameters"]
    assert (saved["_class_path"], saved["learning_rate"], resumed["global_step"]) == ("stages.Same", 0.1, 2)


def test_validate_gives_the_weights_to_the_named_class(folder, checkpoint, tuned):
    output = lit_loss("validate", checkpoint, f"--config={folder / 'distil.yaml'}", *RUN)
    assert in_table(output, "val_kl") > 1e-3
    assert in_table(output, "val_cross_entropy") == pytest.approx(float(printed(tuned, "Validation loss")), abs=1e-4)


def test_another_class_gets_the_saved_sizes_but_not_the_options_of_another_loss():
    for old, new, kept, dropped in [
        ("DiffusionLM", "CausalLM", {"heads": 2, "vocab_size": 9}, {"eval_draws": 3}),
        ("PretrainedDistilledLM", "PretrainedPreferenceLM", {"lora": LORA}, {"token_loss_weight": 0.5}),
    ]:
        old, new = ({"_class_path": f"lit_loss.models.{name}"} for name in (old, new))
        assert arguments_for(new["_class_path"], old | kept | dropped) == new | kept


def test_export_says_that_a_configs_class_is_not_used(folder, checkpoint):
    with pytest.warns(UserWarning, match="PretrainedCausalLM, which is used"):
        lit_loss("export", checkpoint, f"--config={folder / 'distil.yaml'}", "--output=exported")
    assert Path("exported/model.safetensors").is_file()


def test_data_or_an_optimizer_of_another_kind_ends_in_one_line(folder, checkpoint):
    for stage, file, cause in [("dpo", "text.txt", "A batch of preferences"), ("distil", "pairs.jsonl", "holds pairs")]:
        data = [f"--data.{key}={folder / file}" for key in ("path", "val_path")]
        assert cause in refusal("fit", f"--config={folder / stage}.yaml", *data, *RUN)
    assert "stepped 1 optimizer" in refusal("fit", checkpoint, f"--config={CONFIGS / 'muon.yaml'}", *RUN)


def test_a_tuple_in_a_saved_optimizer_is_not_warned_of(tuned):
    saved = torch.load(printed(tuned, "Checkpoint"))
    muon = {"class_path": "torch.optim.Muon", "init_args": {"ns_coefficients": (3.0, -4.0, 2.0)}}
    saved["hyper_parameters"]["optimizer"] = muon
    torch.save(saved, "muon.ckpt")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "val_loss" in lit_loss("validate", "--ckpt_path=muon.ckpt", *RUN)
    assert not [warning for warning in caught if "round-trip" in str(warning.message)]
