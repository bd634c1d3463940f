"""Writes one release's folder. ``scripts/record_release.py`` runs this in a copy of that release's tree.

The data has no document twice, since copies of a document are not promised to keep their split.
"""

import io
import itertools
import json
import runpy
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import yaml

import lit_loss
from tests.harness.launch import ROOT
from tests.harness.pool import close_pools
from tests.harness.pretrained import save_decoder, save_encoder
from tests.released import batches, interface, runs, user_modules
from tests.released.releases import ARCHIVE, LAYOUTS, RECORD

SUBCOMMANDS = ("fit", "validate", "test", "verify", "generate", "export")
WORDS = ("the", "cat", "dog", "sat", "ran", "on", "a", "mat", "far", "home", "by", "night")

TINY = {"width": 4, "layers": 1, "heads": 1, "learning_rate": 0.05, "warmup_steps": 2}
LORA = {"lora": {"r": 2, "target_modules": "all-linear"}, "learning_rate": 0.01, "warmup_steps": 2}
GRPO = {"rewards": {"steps": "lit_loss.step_penalty"}, "max_new_tokens": 3, "group_size": 2}
SOURCES = {"text": "text.txt", "completions": "completions.jsonl", "chats": "chats.jsonl", "ids": "ids.jsonl"}
TOKENIZERS = {"bytes": None, "hf": "decoder"}
SPLIT = {"val_fraction": 0.15, "test_fraction": 0.1, "max_length": 32}
BATCHING = {
    "padded": {"batch_size": 4},
    "padded_global": {"batch_size": 2, "global_batch_size": 5},
    "packed": {"packing": True, "max_tokens": 64},
    "packed_global_tokens": {"packing": True, "max_tokens": 40, "global_batch_tokens": 120},
    "packed_global_rows": {"packing": True, "batch_size": 2, "global_batch_size": 5},
}
# The layout, model, model's arguments, source, tokenizer and batching. The data varies so that each kind is resumed.
RUNS = {
    "one_device": ("one_device", "CausalLM", TINY, "text", "bytes", "padded_global"),
    "default_accumulation": ("one_device", "CausalLM", TINY, "ids", "bytes", "padded"),
    "ddp": ("ddp", "CausalLM", TINY, "text", "bytes", "packed_global_tokens"),
    "zero0": ("zero0", "CausalLM", TINY, "text", "bytes", "padded_global"),
    "zero1": ("zero1", "CausalLM", TINY, "chats", "bytes", "padded"),
    "zero2": ("zero2", "CausalLM", TINY, "chats", "bytes", "packed"),
    "zero3": ("zero3", "CausalLM", TINY, "completions", "bytes", "packed_global_rows"),
    "fsdp": ("fsdp", "CausalLM", TINY, "text", "bytes", "padded_global"),
    "diffusion": ("one_device", "DiffusionLM", TINY, "text", "bytes", "padded_global"),
    "grpo": ("one_device", "DiffusionGRPOLM", TINY | GRPO, "completions", "bytes", "padded_global"),
    "pretrained_causal": ("one_device", "PretrainedCausalLM", LORA, "chats", "hf", "packed_global_tokens"),
    "pretrained_diffusion": ("one_device", "PretrainedDiffusionLM", LORA, "text", "hf", "padded_global"),
}


def write_inputs():
    random = np.random.RandomState(0)  # whose numbers are the same in every version of numpy

    def sentences(count, longest):
        found = {}
        while len(found) < count:
            found[" ".join(random.choice(WORDS, random.randint(2, longest + 1)))] = None
        return list(found)

    def chat(index, texts):
        roles = ["system"] * (index % 5 == 0) + ["user", "assistant"] * (1 + (index % 3 == 0))
        return {"messages": [{"role": role, "content": next(texts)} for role in roles]}

    texts, short = sentences(42, 12), iter(sentences(150, 3))
    for name, lines in {"text": texts[:24], "more": texts[24:30], "val": texts[30:33], "test": texts[33:36]}.items():
        Path(f"{name}.txt").write_text("\n".join(lines) + "\n", "utf-8")
    ids = [random.randint(5, 57, random.randint(4, 45)).tolist() for _ in range(36)]
    records = {
        "texts": [{"text": text} for text in texts[36:]],
        "completions": [{"prompt": next(short) + " ", "completion": next(short)} for _ in range(24)],
        "chats": [chat(index, short) for index in range(24)],
        "ids": [{"input_ids": row} | ({"labels": [-100] * 2 + row[2:]} if len(row) % 2 else {}) for row in ids],
    }
    for name, rows in records.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    save_decoder("decoder")
    save_encoder("encoder")
    shutil.copytree(ROOT / "configs", "configs", ignore=shutil.ignore_patterns("*.jsonl"))


def record_names():
    reference = runpy.run_path(str(ROOT / "scripts/api_reference.py"))  # the release's own word on what is public
    modules = (*reference["MODULES"], "lit_loss.pytorch_lightning")
    names = [f"{module}.{name}" for module in modules for name in import_module(module).__all__]
    things = {name: interface.resolve(name) for name in (*names, "Report", "Check")}
    optional = {method.partition("(")[0] for methods in reference["OPTIONAL_METHODS"].values() for method in methods}

    def is_documented(kind, name):
        owners = [base for base in kind.__mro__ if name in vars(base)]
        if (
            name.startswith("_")
            or name in reference["CALLED_BY_THE_LIBRARY"]
            or not all(map(interface.is_ours, owners))
        ):
            return False
        is_code = hasattr(vars(owners[0])[name], "__get__")
        return name in optional or (is_code and any(getattr(base, name).__doc__ for base in owners))

    def describe(thing):
        if isinstance(thing, tuple | list):
            return {"items": list(thing)}
        if not isinstance(thing, type):
            return {"parameters": interface.parameters(thing)} if callable(thing) else {}
        found = {
            "bases": [name for name in names if things[name] in thing.__mro__[1:]],
            "members": {name: interface.member(thing, name) for name in dir(thing) if is_documented(thing, name)},
            "attributes": reference["ATTRIBUTES"].get(thing.__name__, []),
        }
        foreign = next(base for base in thing.__mro__ if not interface.is_ours(base))
        found["bases"] += [f"{foreign.__module__}.{foreign.__name__}"] * (foreign is not object)
        if thing.__name__ not in reference["ATTRIBUTES"]:  # users are handed the others, and don't build them
            found["parameters"], found["options"] = interface.arguments(thing)
        return found

    return {name: describe(thing) for name, thing in things.items()}


def record_options(names):
    given = {
        "models.CausalLM": TINY,
        "models.DiffusionLM": TINY,
        "models.DiffusionGRPOLM": TINY | {"max_new_tokens": 3},
    }
    cases = {f"lit_loss.{name}": {"given": value} for name, value in (given | {"data.TextDataModule": {}}).items()}
    for path, case in cases.items():
        taken = [*names[path]["parameters"], *names[path]["options"]]
        case["values"] = interface.options_as_attributes(path, case["given"], taken)
    return cases


def record_configs():
    given = {"no_arguments": []}
    for path in sorted(Path("configs").glob("*.yaml")):
        is_overlay = "model" not in yaml.safe_load(path.read_text("utf-8"))
        given[path.stem] = ["--config=configs/causal_lm.yaml"] * is_overlay + [f"--config={path.as_posix()}"]
    for name, arguments in given.items():
        Path(f"configs/{name}.values.json").write_text(json.dumps(interface.config_values(".", arguments)), "utf-8")
    return {name: {"given": arguments} for name, arguments in given.items()}


def data_settings(source, tokenizer, batching):
    return {"path": SOURCES[source], "tokenizer_name": TOKENIZERS[tokenizer]} | SPLIT | BATCHING[batching]


def record_batches():
    cases = {}
    for source, tokenizer, batching in itertools.product(SOURCES, TOKENIZERS, BATCHING):
        case = {"layout": "one_device", "data": data_settings(source, tokenizer, batching)}
        cases[f"{source}-{tokenizer}-{batching}"] = case | {"stands_for_its_cache": batching == "padded"}
        if (source, tokenizer) in (("text", "bytes"), ("chats", "hf")):
            cases[f"{source}-{tokenizer}-{batching}-ddp"] = case | {"layout": "ddp"}
    others = {
        "defaults": {"path": "text.txt"},
        "truncated": {"path": "text.txt", "max_length": 16, "overlong": "truncate", "seed": 3},
        "no_end_token": {"path": "text.txt", "add_end_token": False},
        "given_splits": {"path": "text.txt", "val_path": "val.txt", "test_path": "test.txt"},
        "given_validation": {"path": "text.txt", "val_path": "val.txt"},
        "two_text_files": {"path": ["text.txt", "more.txt"]},
        "files_of_three_kinds": {"path": ["more.txt", "texts.jsonl", "chats.jsonl"]},
        "list": {"dataset": Path("more.txt").read_text("utf-8").splitlines()},
    }
    cases |= {name: {"layout": "one_device", "data": d, "stands_for_its_cache": True} for name, d in others.items()}
    Path("batches").mkdir()
    for name, case in cases.items():
        Path(f"batches/{name}.json").write_text(json.dumps(batches.batches(Path.cwd(), case, "cache")), "utf-8")
    return cases


def record_packs():
    lengths = [2 + 7 * index % 9 for index in range(10)]
    options = {"one_rank": {}, "unshuffled": {"shuffle": False}, "second_rank": {"num_replicas": 2, "rank": 1}}
    cases = {name: {"lengths": lengths, "options": {"max_tokens": 16} | given} for name, given in options.items()}
    return {name: case | {"packs": batches.packs(case)} for name, case in cases.items()}


def record_tokenizers():
    cases = {name: {"tokenizer_name": folder, "text": "the cat sat"} for name, folder in TOKENIZERS.items()}
    return {name: case | {"tokens": batches.tokens(".", case)} for name, case in cases.items()}


def record_run(name, scratch):
    layout_name, model, arguments, *data = RUNS[name]
    layout, data, case = LAYOUTS[layout_name], data_settings(*data), {"layout": layout_name}
    if model.startswith("Pretrained"):
        data["tokenizer_name"] = "decoder" if model == "PretrainedCausalLM" else "encoder"
        arguments = arguments | {"model_name": data["tokenizer_name"]}
    trainer = {"accelerator": "cpu", "devices": layout.ranks, "logger": False, "num_sanity_val_steps": 0} | runs.QUIET
    if model != "CausalLM":  # which is left to the command's own number of epochs
        trainer["max_epochs"] = 2
    if layout.strategy is not None:
        trainer["strategy"] = {"class_path": f"lit_loss.{layout.strategy.__name__}", "init_args": layout.options}
    config = {"trainer": trainer, "model": {"class_path": f"lit_loss.models.{model}", "init_args": arguments}}
    config["data"] = {"class_path": "lit_loss.data.TextDataModule", "init_args": data}
    (scratch / f"{name}.yaml").write_text(yaml.safe_dump(config), "utf-8")

    output, folder = scratch / name, Path.cwd()
    Path("runs", name).mkdir(parents=True)
    ending, _ = runs.fit(folder, layout, output, f"--config={scratch / name}.yaml", save_to=runs.checkpoint_of(name))
    torch.save(ending, f"runs/{name}/ending.pt")
    saved = yaml.safe_load((output / "config.yaml").read_text("utf-8"))
    saved["trainer"] |= {"callbacks": None, "default_root_dir": None}
    Path(runs.config_of(name)).write_text(yaml.safe_dump(saved, sort_keys=False), "utf-8")
    case["class_path"] = config["model"]["class_path"]
    case["validation_loss"] = runs.validation_loss(folder, name, case, scratch / f"{name}_validated")
    return case | {"generated": runs.generated(folder, name)}


def record_pickles():
    """Whole modules after training, each with the Trainer that holds its count of tokens."""
    cases, batch = {}, {"input_ids": [[0, 3, 1, 4, 1, 5, 2, 6]]}
    Path("pickles").mkdir()
    for kind in (user_modules.Causal, user_modules.Denoiser):
        torch.manual_seed(0)
        module, path = kind(), f"pickles/{kind.__name__}.pt"
        torch.save((module, runs.train_once(module, batch)), path)
        held = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        loss = runs.train_once(torch.load(path, weights_only=False)[0], batch).callback_metrics["train_loss"]
        names = sorted(name for name in held if name.startswith("lit_loss."))
        cases[kind.__name__] = {"names": names, "tokens_seen": module.tokens_seen, "batch": batch, "loss": float(loss)}
    return cases


def record_scripts():
    """Checkpoints that a user's script saves, of the model that ``TextDataModule`` cannot feed."""
    torch.manual_seed(0)
    module = interface.resolve("lit_loss.models.PretrainedMaskedLM")("encoder", **LORA)
    batch = {"input_ids": [[2, 5, 4, 9, 4, 3]], "labels": [[-100, -100, 7, -100, 11, -100]]}
    Path("runs/pretrained_masked").mkdir()
    runs.train_once(module, batch).save_checkpoint(runs.checkpoint_of("pretrained_masked"))
    case = {"class_path": "lit_loss.models.PretrainedMaskedLM", "batch": batch}
    return {"pretrained_masked": case | {"loss": float(runs.train_once(module, batch).callback_metrics["train_loss"])}}


def archived(folder, private):
    """The folder's files, with no owner and no time. It is an error if one holds a path in ``private``."""
    # Locks and notes of a file's hash only mean something where they were made. The scripts are DeepSpeed's own.
    left_out = ("*.lock", "*.sha256", "*.py")
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:xz") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file() and not any(map(path.match, left_out))):
            entry, content = tarfile.TarInfo(path.relative_to(folder).as_posix()), path.read_bytes()
            refuse_paths(entry.name, content, private)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def refuse_paths(name, content, private):
    for path in private:
        if path.encode() in content:
            raise ValueError(f"{name} holds {path}, which is part of a path on this machine.")


def as_text(record):
    """JSON with a line for each case, so that a diff shows which have changed."""

    def section(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(case)}" for key, case in value.items()) + "\n }"

    return "{\n" + ",\n".join(f" {json.dumps(name)}: {section(value)}" for name, value in record.items()) + "\n}\n"


def main(commit, destination):
    assert Path(lit_loss.__file__).is_relative_to(ROOT), f"{lit_loss.__file__} is not the release's code."
    folder, scratch = ROOT / "recorded", ROOT / "scratch"
    folder.mkdir()
    scratch.mkdir()
    with chdir(folder):
        write_inputs()
        record = {"commit": commit, "names": record_names()}
        record["options"] = record_options(record["names"])
        record["strategies"] = {name: interface.strategies(name) for name in ("lightning.pytorch", "pytorch_lightning")}
        record["flags"] = {name: interface.flags(name) for name in SUBCOMMANDS}
        record |= {"configs": record_configs(), "packs": record_packs(), "tokenizers": record_tokenizers()}
        record |= {"pickles": record_pickles(), "runs": {name: record_run(name, scratch) for name in RUNS}}
        record |= {"scripts": record_scripts(), "batches": record_batches()}
    # A pickled Path holds its parts one by one, so the temporary folder's own name is looked for too.
    private = [ROOT.name, sys.prefix, sys.base_prefix, f"{Path.home()}/", f"{tempfile.gettempdir()}/"]
    text, files = as_text(record).encode(), archived(folder, private)
    refuse_paths(RECORD, text, private)
    destination.mkdir(exist_ok=True)
    (destination / RECORD).write_bytes(text)
    (destination / ARCHIVE).write_bytes(files)


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]))
    finally:
        close_pools()
