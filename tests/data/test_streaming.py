"""The loader of a stream on its own. All ranks run in this process, which they can since they never communicate."""

import copy
import io
import json
import pickle
import random
import tracemalloc
import warnings
from collections import Counter
from dataclasses import dataclass
from itertools import islice, zip_longest

import pytest
import torch

from lit_loss.data import TextDataModule
from lit_loss.data.documents import Document, Encoder
from lit_loss.data.sources import source_of
from lit_loss.data.streaming import StreamLoader, StreamSource, blocks
from lit_loss.data.tokenizer import Tokenizer
from tests.harness.data import rows_in

MAX_LENGTH = 12


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a few hundred records meet every boundary that a large corpus does."""
    monkeypatch.setattr(blocks, "BLOCK_RECORDS", 16)
    monkeypatch.setattr(blocks, "BLOCK_CHARACTERS", 1000)


class CountingEncoder(Encoder):
    def __init__(self):
        super().__init__(Tokenizer())
        self.encoded, self.read = [], 0

    def encode(self, records):
        self.encoded += [place for place, _ in records]
        return super().encode(records)

    def identity(self, place, record):
        self.read += 1
        return super().identity(place, record)


def stream(data, weight=None, name="data"):
    """A source of a list of records, or of a tuple of files."""
    paths, dataset = (list(map(str, data)), None) if isinstance(data, tuple) else (None, data)
    keys = ("text", "input_ids", "labels", "prompt", "completion", "messages", "loss_weights", "group_id")
    return StreamSource(
        source_of(paths, dataset, name=name, keys=keys, streaming=True), CountingEncoder(), weight, name
    )


@dataclass
class Shape:
    ranks: int = 1
    per_update: int = 4
    per_microbatch: int = 2
    room: int | None = None
    packing: bool = False

    @property
    def turns(self):
        return -(-self.per_update // (self.ranks * (1 if self.room else self.per_microbatch)))

    @staticmethod
    def drawn(rng):
        room = rng.choice([None, None, MAX_LENGTH, 20, 70])
        return Shape(rng.randint(1, 5), rng.randint(1, 9), rng.randint(1, 4), room, bool(room) or rng.random() < 0.5)


def loader_of(sources, shape=None, rank=0, *, epoch=0, **options):
    shape = shape or Shape()
    defaults = {"held_out": (), "max_length": MAX_LENGTH, "overlong": "split", "seed": 0, "num_workers": 0}
    layout = {name: value for name, value in vars(shape).items() if name != "ranks"}
    loader = StreamLoader(sources, **defaults | layout | options)
    loader._trainer_ranks = rank, shape.ranks
    loader.sampler.set_epoch(epoch)
    return loader


def rows_of(batch):
    """Each as a tuple of its ids and its labels. A placeholder has none."""
    if "position_ids" in batch:
        starts = (batch["position_ids"][0] == 0).nonzero().flatten().tolist()[1:]
        rows = zip(*(batch[key][0].tensor_split(starts) for key in ("input_ids", "labels")), strict=True)
    else:
        parts = zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True)
        rows = [(ids[kept], labels[kept]) for ids, labels, kept in parts]
    return [(tuple(ids.tolist()), tuple(labels.tolist())) for ids, labels in rows if len(ids) > 1]


def serve(sources, shape, *, states=None, batches=None, **options):
    """Each rank's microbatches, and the states that a checkpoint would hold after them."""
    served, saved = [], []
    for rank in range(shape.ranks):
        loader = loader_of(sources, shape, rank, **options)
        if states is not None:
            loader._load_states(states)
        served.append([rows_of(batch) for batch in islice(loader, batches)])
        saved.append(loader.state_dict() if served[-1] else states[rank] if rank < len(states or ()) else None)
    torch.save(saved if any(served) else states, file := io.BytesIO())
    return served, torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def updates_of(served, shape):
    turns = [[row for rows in turn for row in rows] for turn in zip_longest(*served, fillvalue=[])]
    return [sorted(sum(turns[start : start + shape.turns], [])) for start in range(0, len(turns), shape.turns)]


def every_row(served):
    return [row for microbatches in served for rows in microbatches for row in rows]


def numbered(count, rng=None, first=0):
    """Records in which no token comes twice, so that no two rows are alike."""
    lengths = [rng.choice([1, 2, 3, 5, 8, 12, 13, 23, 24, 90]) if rng else 4 for _ in range(count)]
    return [{"input_ids": list(range(100 * n, 100 * n + length))} for n, length in enumerate(lengths, first)]


def numbers_in(served):
    return [ids[0] // 100 for ids, _ in every_row(served)]


def files_of(folder, records, count):
    paths = tuple(folder / f"part{number}.jsonl" for number in range(count))
    for number, path in enumerate(paths):
        part = records[number * len(records) // count : (number + 1) * len(records) // count]
        path.write_text("".join(json.dumps(record) + "\n" for record in part))
    return paths


def drawn_sources(rng, folder):
    weights = rng.choice([(None, None), (3, 1), (1, 1.5)])
    files = files_of(folder, numbered(rng.randint(10, 120), rng), rng.randint(1, 4))
    return [stream(files, weights[0]), stream(numbered(rng.randint(8, 40), rng, 500), weights[1])][: rng.randint(1, 2)]


@pytest.mark.filterwarnings("ignore:.*(truncated|nothing to score|split at)")
@pytest.mark.parametrize("overlong", ["split", "truncate"])
@pytest.mark.parametrize("shape", [Shape(), Shape(3, 5, 1, 30, True)], ids=["rows", "packs"])
def test_a_stream_has_the_rows_of_the_cache(overlong, shape, small_blocks):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abc é", k=length)) for length in range(40)]
    records = [
        *({"text": text} for text in texts),
        *({"prompt": rng.choice(texts), "completion": text} for text in texts),
        *({"messages": [{"role": "user", "content": t}, {"role": "assistant", "content": "b"}]} for t in texts),
        *numbered(20, rng),
    ]
    data = TextDataModule(dataset=records, val_fraction=0, test_fraction=0, max_length=MAX_LENGTH, overlong=overlong)
    cached = [row for batch in data.train_dataloader() for row in rows_of(batch)]
    assert Counter(every_row(serve([stream(records)], shape, overlong=overlong)[0])) == Counter(cached)


@pytest.mark.filterwarnings("ignore:.*nothing to score")
@pytest.mark.parametrize("seed", range(25))
def test_an_update_holds_the_same_rows_in_any_layout(seed, small_blocks, tmp_path):
    rng = random.Random(seed)
    sources, shape = drawn_sources(rng, tmp_path), Shape.drawn(rng)
    alone = Shape(1, shape.per_update, shape.per_update, shape.room)
    served = serve(sources, shape)[0]
    assert updates_of(served, shape) == updates_of(serve(sources, alone)[0], alone)
    assert all(updates_of(served, shape))
    for microbatches in served:
        assert len(microbatches) % shape.turns == 0
        for rows in microbatches:
            assert sum(len(ids) for ids, _ in rows) <= shape.room if shape.room else len(rows) <= shape.per_microbatch


@pytest.mark.filterwarnings("error", "ignore:.*nothing to score")
@pytest.mark.parametrize("seed", range(25))
def test_resumes_give_the_batches_of_an_unbroken_run(seed, small_blocks, tmp_path):
    rng = random.Random(seed)
    sources, shape = drawn_sources(rng, tmp_path), Shape.drawn(rng)
    unbroken, resumed, states = serve(sources, shape, epoch=1)[0], [[] for _ in range(shape.ranks)], None
    for batches in [*(rng.randint(1, len(unbroken[0]) // 3 + 1) for _ in range(4)), None]:
        served, states = serve(sources, shape, states=states, batches=batches, epoch=1)
        resumed = [before + after for before, after in zip(resumed, served, strict=True)]
    assert resumed == unbroken


@pytest.mark.filterwarnings("ignore:.*nothing to score")
@pytest.mark.parametrize("seed", range(10))
def test_a_resume_on_other_ranks_keeps_the_updates(seed, small_blocks, tmp_path):
    rng = random.Random(seed)
    sources, shape = drawn_sources(rng, tmp_path), Shape.drawn(rng)
    unbroken, resumed, states = updates_of(serve(sources, shape)[0], shape), [], None
    for updates in (2, 3, 1, 10_000):
        shape.ranks, shape.per_microbatch = rng.randint(1, 5), rng.randint(1, 4)
        served, states = serve(sources, shape, states=states, batches=updates * shape.turns)
        resumed += updates_of(served, shape)
    assert resumed == unbroken


@pytest.mark.filterwarnings("error", "ignore:.*nothing to score")
@pytest.mark.parametrize("seed", range(60))
def test_resumes_in_other_layouts_meet_each_row_once(seed, small_blocks, tmp_path):
    rng = random.Random(seed)
    sources, met, states = drawn_sources(rng, tmp_path), [], None
    for batches in [*(rng.randint(0, 9) for _ in range(rng.randint(1, 6))), None]:
        served, states = serve(sources, Shape.drawn(rng), states=states, batches=batches)
        met += every_row(served)
    assert Counter(met) == Counter(every_row(serve(sources, Shape())[0]))


@pytest.mark.parametrize("per_update", [7, 32])
def test_updates_are_full_after_a_resume_with_another_global_batch(per_update):
    sources, shape = [stream(numbered(200))], Shape(2, per_update)
    _, states = serve(sources, Shape(1, 30, 30), batches=5)
    sizes = list(map(len, updates_of(serve(sources, shape, states=states)[0], shape)))
    assert sizes == [per_update] * (50 // per_update) + [50 % per_update]
