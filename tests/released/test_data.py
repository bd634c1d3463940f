"""A release's data settings keep their split and their order, and its token caches stay of use."""

import json
import shutil
from pathlib import Path

from tests.released import batches
from tests.released.releases import each, restricted


def assert_same_batches(files, name, case, cache_dir):
    released = json.loads((files / f"batches/{name}.json").read_text("utf-8"))
    found = batches.batches(files, case, cache_dir)
    assert all(released[0].values())
    for rank, (splits, released_splits) in enumerate(zip(found, released, strict=True)):
        for split, expected in released_splits.items():
            assert restricted(splits[split], expected) == expected, f"{split} on rank {rank}"


def is_plain_text(data):
    paths = data.get("path", [])
    return bool(paths) and all(path.endswith(".txt") for path in ([paths] if isinstance(paths, str) else paths))


def state_of(paths):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_ino) for path in paths}


@each("batches")
def test_each_split_has_the_same_batches_in_the_same_order(release, name, case, files, tmp_path):
    assert_same_batches(files, name, case, tmp_path / "cache")


@each("batches", where=lambda case: case.get("stands_for_its_cache"))
def test_a_released_cache_gives_the_same_rows_and_is_left_as_it_is(release, name, case, files):
    cache = Path(shutil.copytree(files / "cache", "cache")).absolute()
    before = state_of(path for path in cache.rglob("*") if path.is_file())
    assert_same_batches(files, name, case, cache)
    assert state_of(before) == before
    if is_plain_text(case["data"]):  # the others may be built again beside the old ones
        assert set(cache.rglob("tokens.bin")) == {path for path in before if path.name == "tokens.bin"}


@each("packs")
def test_the_sampler_and_the_collators_make_the_same_batches(release, name, case):
    assert restricted(batches.packs(case), case["packs"]) == case["packs"]


@each("tokenizers")
def test_the_tokenizer_gives_the_same_ids(release, name, case, files):
    assert batches.tokens(files, case) == case["tokens"]
