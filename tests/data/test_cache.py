"""The token cache: built once, shared, and never stale or half-written."""

import json
import os
import pickle
import signal
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_loss.data import TextDataModule, documents, sources
from lit_loss.data import packing as packing_module
from lit_loss.data.cache import building, reading
from lit_loss.data.tokenizer import Tokenizer
from tests.harness.data import documents_of
from tests.harness.pool import on_ranks
from tests.harness.pretrained import save_decoder


@pytest.fixture(autouse=True)
def _own_cache(tmp_path):
    os.environ["LIT_LOSS_CACHE"] = str(tmp_path / "cache")


def caches():
    return sorted(path.parent for path in Path("cache").glob("*/info.json"))


def test_a_source_is_tokenized_once_whatever_the_rows_length(monkeypatch):
    Path("text.txt").write_text("abcdef\n")
    assert len(documents_of("text.txt")) == 1
    monkeypatch.setattr(Tokenizer, "encode_many", None)
    assert len(documents_of("text.txt", max_length=3)) == 4


@pytest.mark.parametrize("settled_seconds", [2, -1], ids=["fresh", "remembered"])
def test_a_change_is_noticed_even_at_the_same_size_and_time(settled_seconds, monkeypatch):
    monkeypatch.setattr(sources, "_SETTLED_SECONDS", settled_seconds)
    path = Path("text.txt")
    path.write_text("ab")
    before = path.stat()
    assert documents_of(path)[0][1] == [*b"ab", 256]
    while settled_seconds < 0 and path.stat().st_ctime_ns == before.st_ctime_ns:
        path.touch()
    path.write_text("cd")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents_of(path)[0][1] == [*b"cd", 256]


def test_a_changed_tokenizer_or_dataset_is_noticed(tmp_path):
    folder, chat = save_decoder(tmp_path / "model"), [{"role": r, "content": "x"} for r in ("user", "assistant")]
    before = documents_of(dataset=[{"messages": chat}], tokenizer_name=folder)
    template = Path(folder, "chat_template.jinja")
    template.write_text("z " + template.read_text())
    assert documents_of(dataset=[{"messages": chat}], tokenizer_name=folder) != before

    ids = torch.ones(2000, dtype=torch.long)
    before = documents_of(dataset=[ids])
    ids[1000] = 2  # which a tensor's repr leaves out
    assert documents_of(dataset=[ids]) != before


def test_a_build_that_is_killed_is_done_again(monkeypatch):
    Path("text.txt").write_text("line\n" * 1000)
    monkeypatch.setattr(documents, "_CHARACTERS_AT_ONCE", 100)
    if not (child := os.fork()):
        calls = iter(range(99))
        Tokenizer.encode_many = lambda _, texts, **__: (
            [[1]] * len(texts) if next(calls) < 9 else os.kill(os.getpid(), 9)
        )
        try:
            TextDataModule("text.txt").setup("fit")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert list(Path("cache").glob("*.partial"))
    assert documents_of("text.txt") == [([256, *b"line", 256], [*b"line", 256])] * 1000
    assert not list(Path("cache").glob("*.partial"))


@pytest.mark.parametrize("name", ["tokens.bin", "ends.bin", "info.json"])
def test_a_damaged_cache_is_built_again(name):
    Path("text.txt").write_text("one\ntwo\n")
    expected = documents_of("text.txt")
    for folder in caches():
        (folder / name).write_bytes((folder / name).read_bytes()[:-2])
    assert documents_of("text.txt") == expected


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_node_whose_lock_keeps_no_other_node_out_takes_the_cache_that_is_finished_first(moment, monkeypatch):
    Path("text.txt").write_text("one\ntwo\n")
    write = building.write_cache

    def build_on_another_node():
        with monkeypatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: "another")
            patch.setattr(building, "FileLock", lambda path: nullcontext())
            patch.setattr(building, "write_cache", write)
            patch.setattr(reading, "FileLock", lambda path: nullcontext())
            documents_of("text.txt")

    def write_and_be_overtaken(*arguments):
        steps = [build_on_another_node, lambda: write(*arguments)]
        for step in steps if moment == "before" else reversed(steps):
            step()

    monkeypatch.setattr(building, "write_cache", write_and_be_overtaken)
    assert [scored for _, scored in documents_of("text.txt")] == [[*b"one", 256], [*b"two", 256]]
    assert not list(Path("cache").glob("*.partial"))


def test_ranks_share_one_build_and_all_meet_a_broken_record(tmp_path):
    (tmp_path / "good.txt").write_text("line\n" * 20_000)
    (tmp_path / "bad.jsonl").write_text("{")

    def read(rank):
        builds, write = [], building.write_cache
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(building, "write_cache", lambda *args: builds.append(write(*args)))
            TextDataModule(tmp_path / "good.txt", cache_dir=tmp_path / "cache").setup("fit")
        with pytest.raises(ValueError, match="line 1"):
            TextDataModule(tmp_path / "bad.jsonl", cache_dir=tmp_path / "cache").setup("fit")
        return len(builds)

    assert sorted(on_ranks(2, read)) == [0, 1]


def test_neither_memory_nor_what_a_worker_is_sent_grows_with_the_text():
    def cost(line_length):
        Path("text.jsonl").write_text((json.dumps({"prompt": "a", "completion": "b" * line_length}) + "\n") * 500)
        data = TextDataModule("text.jsonl", max_length=line_length + 3)
        tracemalloc.start()
        data.setup("fit")
        next(iter(data.train_dataloader()))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, len(pickle.dumps(data.train_dataloader().dataset))

    assert cost(20_000) == pytest.approx(cost(5_000), rel=0.1)


@pytest.mark.parametrize(("packing", "most_bytes"), [(False, 6), (True, 32)])
def test_a_row_takes_a_few_bytes_of_memory(packing, most_bytes, monkeypatch):
    monkeypatch.setattr(reading, "_SEQUENCES_AT_ONCE", 100)
    monkeypatch.setattr(packing_module, "_CHUNK", 100)

    def peak(rows):
        Path("text.txt").write_text("a\n" * rows)
        TextDataModule("text.txt").setup("fit")
        data = TextDataModule("text.txt", packing=packing)
        tracemalloc.start()
        data.setup("fit")
        next(iter(data.train_dataloader()))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert (peak(60_000) - peak(30_000)) / 30_000 < most_bytes


def test_the_stored_format():
    records = [{"prompt": "a", "completion": "b"}, {"text": ""}, {"text": "c"}]
    TextDataModule(dataset=records, val_fraction=0, test_fraction=0).setup("fit")
    (folder,) = caches()
    counts = {"documents": 2, "sequences": 2, "tokens": 7, "empty_records": 1}
    notes = {"counts": {}, "first_places": {}, "unread_keys": []}
    assert (
        json.loads((folder / "info.json").read_text())
        == {"format_version": 2, "dtype": "<i4", "has_unscored": True, "extras": [], "notes": notes} | counts
    )
    assert np.fromfile(folder / "tokens.bin", "<i4").tolist() == [~256, ~97, 98, 256, 256, 99, 256]
    assert np.fromfile(folder / "ends.bin", "<i8").tolist() == [4, 7]
