"""A cache's name covers everything that can change a token, and caches of format 1 are reused where they are right."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from lit_loss.data.tokenizer import Tokenizer
from tests.harness.chats import TEMPLATES, assistant, save_tokenizer, user
from tests.harness.data import documents_of

TEMPLATE = "{{ bos_token }}{{ pad_token }}{{ greeting }}" + TEMPLATES["plain"]
RECORDS = [
    {"text": "Hello  there <|turn|>"},
    {"prompt": "Hel", "completion": "lo"},
    {"messages": [user("Hello "), assistant("a"), user("b"), assistant("c")], "other": "Another"},
]
ADDED = {"id": 999, "content": "there", "single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
STARTS = {"single": [{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}], "pair": []}
STARTS |= {"type": "TemplateProcessing", "special_tokens": {"s": {"id": "s", "ids": [100], "tokens": ["<|start|>"]}}}


def rules(change):
    return "tokenizer.json", change


def marker(rules, content):
    return next(token for token in rules["added_tokens"] if token["content"] == content)


def setting(**values):
    return "tokenizer_config.json", lambda config: config.update(values)


SETTINGS = {
    "normalizer": rules(lambda r: r.update(normalizer={"type": "Lowercase"})),
    "prefix": rules(lambda r: r["pre_tokenizer"].update(prepend_scheme="never")),
    "merges": rules(lambda r: r["model"].update(merges=[])),
    "vocabulary": rules(lambda r: r["model"]["vocab"].update(a=r["model"]["vocab"]["b"], b=r["model"]["vocab"]["a"])),
    "added_token": rules(lambda r: r["added_tokens"].append(ADDED | {"special": False})),
    "lstrip": rules(lambda r: marker(r, "<|end|>").update(lstrip=True)),
    "special": rules(lambda r: marker(r, "<|turn|>").update(special=False)),
    "post_processor": rules(lambda r: r.update(post_processor=STARTS)),
    "bos_token": setting(bos_token="<|bot|>"),
    "eos_token": setting(eos_token="<|eos|>"),
    "pad_token": setting(pad_token="<|tool|>"),
    "stop_tokens": ("generation_config.json", lambda config: config.update(eos_token_id=config["eos_token_id"][1:])),
}
OPTIONS = {
    "chat_template": "x" + TEMPLATE,
    "chat_template_kwargs": {"greeting": "Hi"},
    "scored_turns": "last",
    "parse_special_tokens": True,
    "add_end_token": False,
    "columns": {"system": "other"},
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return save_tokenizer(folder, TEMPLATE, stops=("<|end|>", "<|eos|>"), pieces=True, merges=[("e", "l")])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("change", [*SETTINGS, *OPTIONS])
def test_each_setting_that_changes_a_token_gives_another_cache(change, original):
    options = {"dataset": RECORDS, "tokenizer_name": shutil.copytree(original, "tokenizer"), "max_length": 999}
    before = documents_of(**options, cache_dir="used")
    if change in SETTINGS:
        name, edit = SETTINGS[change]
        content = json.loads(Path("tokenizer", name).read_text("utf-8"))
        edit(content)
        Path("tokenizer", name).write_text(json.dumps(content), "utf-8")
    else:
        options[change] = OPTIONS[change]
    assert documents_of(**options, cache_dir="used") == documents_of(**options, cache_dir="fresh") != before


def test_a_tokenizer_in_another_folder_has_the_same_cache(original):
    for folder in (original, shutil.copytree(original, "moved")):
        documents_of(dataset=["a"], tokenizer_name=folder, cache_dir="cache")
    assert len(list(Path("cache").glob("*/tokens.bin"))) == 1


def format_1_cache(path, documents):
    """As the first release wrote it for bytes."""
    fingerprint = repr([(hashlib.sha256(path.read_bytes()).hexdigest(), path.suffix == ".jsonl")])
    folder = Path("cache", hashlib.sha256(repr((1, fingerprint, "bytes", True)).encode()).hexdigest()[:32])
    folder.mkdir(parents=True)
    ids = np.concatenate(documents).astype("<i4")
    ids.tofile(folder / "tokens.bin")
    np.cumsum([*map(len, documents)]).astype("<i8").tofile(folder / "ends.bin")
    counts = {"documents": len(documents), "tokens": len(ids), "empty_records": 0}
    info = {"format_version": 1, "dtype": "<i4", "has_unscored": bool((ids < 0).any())}
    (folder / "info.json").write_text(json.dumps(info | counts))
    os.environ["LIT_LOSS_CACHE"] = "cache"
    return folder


def stored(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_format_1_cache_of_plain_text_is_used_as_it_is(monkeypatch):
    path, documents = Path("text.jsonl"), [[256, *str(number).encode(), 256] for number in range(50)]
    path.write_text("".join(json.dumps({"text": str(number)}) + "\n" for number in range(50)))
    folder = format_1_cache(path, documents)
    before = stored(folder)
    assert [ids for ids, _ in documents_of(path)] == documents
    monkeypatch.setattr(Tokenizer, "encode_many", None)  # not even its start is compared again
    assert [ids for ids, _ in documents_of(path)] == documents
    assert (list(Path("cache").glob("*/tokens.bin")), stored(folder)) == ([folder / "tokens.bin"], before)


@pytest.mark.parametrize(
    ("last", "start", "end"),
    [
        ({"text": "a"}, [], [256]),
        ({"text": "a"}, [256], [255]),
        ({"text": "a", "loss_weights": 0}, [256], [256]),
        ({"input_ids": [256, 97, 256], "completion_mask": [0, 0, 1]}, [256], [256]),
    ],
    ids=["start", "end", "weight", "mask"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_other_is_built_again_and_left_in_place(last, start, end):
    path = Path("text.jsonl")
    path.write_text('{"text": "a"}\n' * 30 + json.dumps(last))
    folder = format_1_cache(path, [[*start, 97, *end]] * 31)
    before = stored(folder)
    assert documents_of(path) == documents_of(path, cache_dir="fresh")
    assert (len(list(Path("cache").glob("*/tokens.bin"))), stored(folder)) == (2, before)
