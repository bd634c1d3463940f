"""A checkpoint alone runs no code but lit_loss's own, and the advice in each refusal works."""

import argparse
import contextlib
import json
import os
import pickle
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from jsonargparse._parameter_resolvers import get_signature_parameters

from lit_loss import models
from lit_loss.cli.named_code import as_spec, foreign_code
from lit_loss.data import TextDataModule
from tests.cli.refusals import refusal
from tests.harness.command import CONFIGS, ON_CPU, in_table, lit_loss, printed
from tests.harness.pool import on_ranks
from tests.harness.pretrained import save_decoder
from tests.harness.runs import QUIET

TRUST = "--trust_checkpoint"
TINY = ["--model.width=8", "--model.layers=1", "--trainer.max_steps=1", *ON_CPU]
COMMANDS = {
    "export": ["--output=exported"],
    "generate": ["--device=cpu", "--max_new_tokens=2"],
    "validate": ON_CPU,
    "test": ON_CPU,
    "fit": [*ON_CPU, "--trainer.max_steps=2"],
}
MARKER = """
from pathlib import Path
from lit_loss.data import TextDataModule
from lit_loss.models import PretrainedCausalLM

Path("imported").touch()

class Marker: ...
class Model(PretrainedCausalLM): ...
class Data(TextDataModule): ...
"""
SPEC = {"class_path": "marker.Marker"}


@pytest.fixture(autouse=True)
def _marker(monkeypatch):
    """A module that leaves a file behind when it is imported."""
    monkeypatch.syspath_prepend(Path.cwd())
    Path("marker.py").write_text(MARKER)
    yield
    sys.modules.pop("marker", None)


def was_imported():
    return Path("imported").exists()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint of a pretrained model with LoRA, which every command takes."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "text.txt").write_text("".join(f"the {letter}\n" for letter in "abcdefghijklmnopqrstuvwxyz"))
    name = save_decoder(folder / "model")
    model = ["--model=lit_loss.models.PretrainedCausalLM", f"--model.model_name={name}", "--model.lora={r: 2}"]
    data = [f"--data.path={folder / 'text.txt'}", f"--data.tokenizer_name={name}", "--data.max_length=16"]
    with patch.dict(os.environ), contextlib.chdir(folder):  # or its seed would reach every later test
        return Path(printed(lit_loss("fit", *model, *data, "--trainer.max_steps=1", *ON_CPU), "Checkpoint"))


def changed(path, model=None, data=None, **entries):
    checkpoint = torch.load(path) | entries
    checkpoint["hyper_parameters"] |= model or {}
    checkpoint["datamodule_hyper_parameters"] |= data or {}
    torch.save(checkpoint, "changed.ckpt")
    return "--ckpt_path=changed.ckpt"


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_imports_what_a_checkpoint_names(command, trained):
    cases = [
        {"model": {"lora": {"r": SPEC}}},
        {"model": {"lora": {"r": json.dumps(SPEC)}}},
        {"model": {"_class_path": "marker.Model"}},
        {"model": {"_class_path": "lit_loss.models.pretrained.torch.nn.Identity"}},
        {"model": {"lora": {"megatron_config": {"a": 1}, "megatron_core": "marker"}}},
        {"data": {"_class_path": "marker.Data", "chat_template": "a"}},
        {"data": {"mix": [{"dataset": SPEC}], "chat_template": "a"}},
        {"data": {"dataset": {"path": "pandas", "data_files": "rows.pkl"}, "chat_template": "a"}},
    ]
    for case in cases:
        if command == "export" and "data" in case:  # a pretrained module is exported without building its data
            lit_loss(command, changed(trained, **case), *COMMANDS[command])
            assert not was_imported()
            shutil.rmtree("exported")
            continue
        line = refusal(command, changed(trained, **case), *COMMANDS[command])
        assert re.search(f"changed.ckpt names code .* --config .* {TRUST}", line)
        assert not was_imported()
        assert not Path("exported").exists()
    lit_loss(command, changed(trained, model={"_instantiator": "marker.Marker"}), *COMMANDS[command])
    assert not was_imported()


@pytest.mark.parametrize("kind", [*(getattr(models, name) for name in models.__all__ if "LM" in name), TextDataModule])
def test_whatever_the_parser_would_import_is_found_first(kind):
    """The search for names must keep up with jsonargparse, and with the types of the shipped classes' arguments."""
    Path("spec.yaml").write_text(json.dumps(SPEC))
    Path("nested.yaml").write_text(json.dumps({"a": SPEC}))
    names = ["marker.Marker", "spec.yaml", "nested.yaml", SPEC, json.dumps(SPEC), json.dumps(json.dumps(SPEC))]
    names += [{"class_path": "lit_loss.models.TeacherReward", "init_args": {"model": name}} for name in names]
    values = [value for name in names for value in (name, [name], {"a": name})]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "given", fail_untyped=False, sub_configs=True)
    for name in {str(parameter.annotation): parameter.name for parameter in get_signature_parameters(kind)}.values():
        for value in values:
            arguments = {"_class_path": f"{kind.__module__}.{kind.__name__}", name: value}
            if not foreign_code(arguments):
                with contextlib.suppress(argparse.ArgumentError):
                    parser.parse_object({"given": as_spec(arguments)["dict_kwargs"]}, defaults=False)
            assert not was_imported(), arguments


@pytest.mark.parametrize("command", COMMANDS)
def test_each_way_that_the_error_names_opens_a_users_own_classes(command, trained):
    config = yaml.safe_load((trained.parents[1] / "config.yaml").read_text())
    config["model"]["class_path"], config["data"]["class_path"] = "marker.Model", "marker.Data"
    Path("own.yaml").write_text(yaml.safe_dump({section: config[section] for section in ("model", "data")}))
    given = [command, changed(trained, {"_class_path": "marker.Model"}, {"_class_path": "marker.Data"})]
    given += COMMANDS[command]
    assert "or --model marker.Model, or" in refusal(*given)
    if command != "export":  # which needs no data
        assert "or --data marker.Data, or" in refusal(*given, "--model", "marker.Model")
    outputs = []
    for flags in (["--model", "marker.Model", "--data", "marker.Data"], ["--config=own.yaml"], [TRUST]):
        outputs.append(re.sub("Checkpoint: .*", "", lit_loss(*given, *flags)))
        shutil.rmtree("exported", ignore_errors=True)
    expected = lit_loss(command, f"--ckpt_path={trained}", *COMMANDS[command])
    assert outputs == [re.sub("Checkpoint: .*", "", expected)] * 3


@pytest.mark.parametrize("command", ["generate", "validate"])
def test_a_config_or_a_class_vouches_only_for_the_code_that_it_names(command, trained):
    given = [command, changed(trained, {"lora": {"r": SPEC}}), *COMMANDS[command]]
    for flag in (f"--config={trained.parents[1] / 'config.yaml'}", "--model=lit_loss.models.PretrainedCausalLM"):
        assert "'marker.Marker'" in refusal(*given, flag)
    assert not was_imported()


def test_a_config_that_holds_the_subcommand_is_under_the_same_rule(trained):
    config = yaml.safe_load((trained.parents[1] / "config.yaml").read_text())
    changed(trained, {"_class_path": "marker.Model"})
    run = {section: config[section] for section in ("model", "data", "trainer")} | {"ckpt_path": "changed.ckpt"}
    Path("run.yaml").write_text(yaml.safe_dump({"validate": run}))
    assert TRUST in refusal("--config=run.yaml")
    assert not was_imported()
    assert in_table(lit_loss("--config=run.yaml", TRUST), "val_loss") > 0


@pytest.mark.parametrize("command", COMMANDS)
def test_the_code_in_a_models_folder_is_not_run_even_if_stdin_says_yes(command, trained, monkeypatch):
    folder = Path(shutil.copytree(trained.parents[3] / "model", "remote"))
    (folder / "own.py").write_text("from pathlib import Path\nPath('imported').touch()\n")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}))
    Path("answers").write_text("y\n" * 9)
    with Path("answers").open() as answers:
        monkeypatch.setattr("sys.stdin", answers)
        line = refusal(command, changed(trained, {"model_name": "remote"}), *COMMANDS[command])
    assert re.search(f"comes with code of its own.*{TRUST}", line)
    assert not was_imported()


class Touch:
    """Unpickling it makes a folder."""

    def __init__(self):
        self.path = os.path.abspath("imported")

    def __reduce__(self):
        return os.makedirs, (self.path, 0o700, True)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_is_unpickled_only_with_the_flag(command, trained):
    given = [command, changed(trained, note=Touch()), *COMMANDS[command]]
    assert re.search(f"changed.ckpt holds a pickled .*makedirs.*{TRUST}", refusal(*given))
    assert not was_imported()
    lit_loss(*given, TRUST)
    assert was_imported()
    assert not [path for path in Path().rglob("config.yaml") if "trust_checkpoint" in path.read_text()]


def add_pickle(file):
    if file.name == ".metadata":
        metadata = pickle.loads(file.read_bytes())
        metadata.note = Touch()
        file.write_bytes(pickle.dumps(metadata))
    else:
        torch.save(torch.load(file, weights_only=False) | {"note": Touch()}, file)


@pytest.mark.parametrize("overlay", ["zero2", "zero3", pytest.param("fsdp", marks=pytest.mark.fsdp)])
def test_no_file_of_a_folder_is_unpickled_without_the_flag_and_half_of_one_is_named(overlay, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"line {number}\n" for number in range(40)))
    run = ["--config", CONFIGS / f"{overlay}.yaml", f"--data.path={tmp_path / 'text.txt'}", *TINY]
    run += [f"--trainer.default_root_dir={tmp_path}", "--trainer.devices=1"]
    run += ["--trainer.precision=bf16-mixed"] * (overlay == "zero2")
    (output,) = on_ranks(1, lambda _: lit_loss("fit", *run))
    folder = Path(printed(output, "Checkpoint"))
    given = {"fit": [*run, "--trainer.max_steps=2"], "validate": run, "generate": COMMANDS["generate"]}

    def commands_that_read(file):
        return ["fit"] if overlay == "zero2" and "optim" in file.name else list(given)

    def on_a_rank(function, names, *flags):
        return on_ranks(1, lambda _: [function(name, f"--ckpt_path={folder}", *given[name], *flags) for name in names])[
            0
        ]

    files = [file for file in folder.rglob("*") if file.suffix in (".pt", ".distcp") or file.name == ".metadata"]
    assert len(files) >= 2
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 8])
        for line in on_a_rank(refusal, commands_that_read(file)):
            assert re.match(f"error: {re.escape(str(folder))} is damaged, incomplete", line)
        file.write_bytes(whole)
        if file.suffix != ".distcp":
            add_pickle(file)
            for line in on_a_rank(refusal, commands_that_read(file)):
                assert re.search(f"holds a pickled .*makedirs.*{TRUST}", line)
            file.write_bytes(whole)
    assert not was_imported()
    for file in files:
        if file.suffix != ".distcp":
            add_pickle(file)
    on_a_rank(lit_loss, list(given), TRUST)
    assert was_imported()


def test_a_requeued_job_and_a_script_resume_a_users_own_class_with_no_flag(trained, monkeypatch):
    config = yaml.safe_load((trained.parents[1] / "config.yaml").read_text())
    config["model"]["class_path"], config["trainer"]["max_steps"] = "marker.Model", 2
    Path("own.yaml").write_text(yaml.safe_dump(config))
    checkpoint = torch.load(trained)
    changed(
        trained, {"_class_path": "marker.Model"}, state_dict={k: v * 0 for k, v in checkpoint["state_dict"].items()}
    )

    from marker import Model

    model, data = (config[section]["init_args"] for section in ("model", "data"))
    trainer = L.Trainer(accelerator="cpu", max_steps=2, logger=False, **QUIET)
    trainer.fit(
        module := Model(model["model_name"], lora=model["lora"]), TextDataModule(**data), ckpt_path="changed.ckpt"
    )
    assert not module.net.get_input_embeddings().weight.any()

    shutil.copy("changed.ckpt", "hpc_ckpt_1.ckpt")
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", "SLURM_NODELIST": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    for name in ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"):
        monkeypatch.setenv(name, "0")
    for flags in ([], ["--ckpt_path=hpc"]):
        resumed = torch.load(printed(lit_loss("fit", "--config=own.yaml", *flags), "Checkpoint"))
        assert resumed["global_step"] == 2
        assert not resumed["state_dict"]["net.base_model.model.model.embed_tokens.weight"].any()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_that_is_no_whole_checkpoint_ends_in_one_line(command, trained):
    whole = trained.read_bytes()
    for content in (whole[: len(whole) // 2], b"", b"words"):
        Path("half.ckpt").write_bytes(content)
        assert refusal(command, "--ckpt_path=half.ckpt", *COMMANDS[command]).startswith("error: half.ckpt is damaged")
    torch.save([1], "list.ckpt")
    assert "list.ckpt is not a Lightning checkpoint" in refusal(command, "--ckpt_path=list.ckpt", *COMMANDS[command])
    assert "changed.ckpt does not fit" in refusal(command, changed(trained, {"lora": {"r": 3}}), *COMMANDS[command])
