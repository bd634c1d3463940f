"""The loader of a stream on its own. All ranks run in this process, which they can since they never communicate."""

import copy
import gc
import io
import itertools
import json
import pickle
import random
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice, pairwise, zip_longest

import pytest
import torch

from lit_loss.data import TextDataModule
from lit_loss.data.documents import Encoder
from lit_loss.data.plans import Document
from lit_loss.data.sources import source_of
from lit_loss.data.streaming import StreamLoader, StreamSource, blocks, survey
from lit_loss.data.streaming.mix import Record
from lit_loss.data.tokenizer import Tokenizer
from tests.harness.data import rows_of_batch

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


def serve(sources, shape, *, states=None, batches=None, **options):
    """Each rank's microbatches, and the states that a checkpoint would hold after them."""
    served, saved = [], []
    for rank in range(shape.ranks):
        loader = loader_of(sources, shape, rank, **options)
        if states is not None:
            loader._load_states(states)
        served.append([rows_of_batch(batch) for batch in islice(loader, batches)])
        saved.append(loader.state_dict())
    torch.save(saved, file := io.BytesIO())
    return served, torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def updates_of(served, shape):
    turns = [[row for rows in turn for row in rows] for turn in zip_longest(*served, fillvalue=[])]
    return [sorted(itertools.chain(*turns[start : start + shape.turns])) for start in range(0, len(turns), shape.turns)]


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
def test_a_stream_has_the_rows_of_batch_the_cache(overlong, shape, small_blocks):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abc é", k=length)) for length in range(40)]
    records = [
        *({"text": text} for text in texts),
        *({"prompt": rng.choice(texts), "completion": text} for text in texts),
        *({"messages": [{"role": "user", "content": t}, {"role": "assistant", "content": "b"}]} for t in texts),
        *numbered(20, rng),
    ]
    data = TextDataModule(dataset=records, val_fraction=0, test_fraction=0, max_length=MAX_LENGTH, overlong=overlong)
    cached = [row for batch in data.train_dataloader() for row in rows_of_batch(batch)]
    assert Counter(every_row(serve([stream(records)], shape, overlong=overlong)[0])) == Counter(cached)


@pytest.mark.filterwarnings("ignore:.*nothing to score")
@pytest.mark.parametrize("seed", range(12))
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
@pytest.mark.parametrize("seed", range(12))
def test_resumes_give_the_batches_of_an_unbroken_run(seed, small_blocks, tmp_path):
    rng = random.Random(seed)
    sources, shape = drawn_sources(rng, tmp_path), Shape.drawn(rng)
    unbroken, resumed, states = serve(sources, shape, epoch=1)[0], [[] for _ in range(shape.ranks)], None
    for batches in [*(rng.randint(1, len(unbroken[0]) // 3 + 1) for _ in range(4)), None]:
        served, states = serve(sources, shape, states=states, batches=batches, epoch=1)
        resumed = [before + after for before, after in zip(resumed, served, strict=True)]
    assert resumed == unbroken


@pytest.mark.filterwarnings("ignore:.*nothing to score")
@pytest.mark.parametrize("seed", range(5))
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
@pytest.mark.parametrize("seed", range(30))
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


def test_the_order_depends_on_the_seed_and_the_epoch_and_mixes_the_files(small_blocks, tmp_path):
    sources = [stream(files_of(tmp_path, numbered(320), 10))]
    orders = [numbers_in(serve(sources, Shape(), seed=seed, epoch=epoch)[0]) for seed in (0, 1) for epoch in (0, 1)]
    assert all(sorted(order) == list(range(320)) for order in orders)
    assert len({tuple(number // 32 for number in order[8::32]) for order in orders}) == 4
    assert all(sum(after == before + 4 for before, after in pairwise(order)) < 50 for order in orders)


def test_a_state_of_an_earlier_epoch_is_ignored():
    sources = [stream(numbered(30))]
    _, states = serve(sources, Shape(2), batches=3)
    assert serve(sources, Shape(), states=states, epoch=1)[0] == serve(sources, Shape(), epoch=1)[0]


def test_without_weights_each_document_comes_once_and_sources_alternate(small_blocks):
    numbers = numbers_in(serve([stream(numbered(100)), stream(numbered(40, first=100))], Shape())[0])
    assert sorted(numbers) == list(range(140))
    assert sum(number >= 100 for number in numbers[:32]) == 16


def test_with_weights_smaller_sources_start_over_until_all_have_been_read(small_blocks):
    counts = Counter(numbers_in(serve([stream(numbered(90), 3), stream(numbered(10, first=100), 1)], Shape())[0]))
    assert counts == dict.fromkeys(range(90), 1) | dict.fromkeys(range(100, 110), 3)


@pytest.mark.parametrize("weights", [(1, None), (1, 0), (1, float("nan"))])
def test_weights_that_would_never_end_an_epoch_are_refused(weights):
    with pytest.raises(ValueError, match="a weight above 0, or none"):
        loader_of([stream(numbered(3), weight) for weight in weights])


def test_no_copy_of_a_held_out_record_is_trained_on():
    source = stream(numbered(20) * 2)
    held_out = {source.encoder.identity("", record) for record in numbered(5)}
    assert sorted(numbers_in(serve([source], Shape(2), held_out=held_out)[0])) == sorted([*range(5, 20)] * 2)


@pytest.mark.parametrize("records", [[], [{"text": ""}], [{"input_ids": [1]}] * 3, numbered(1)])
@pytest.mark.parametrize("weight", [None, 1])
def test_a_source_without_a_row_is_an_error_on_every_rank(records, weight):
    sources = [stream(numbered(9, first=1), weight), stream(records, weight, "the second")]
    held_out = {sources[1].encoder.identity("", numbered(1)[0])}
    for rank in range(2):
        with pytest.raises(ValueError, match=r"^the second has nothing to train on"):
            next(iter(loader_of(sources, Shape(2, 1), rank, held_out=held_out)))


class Endless(torch.utils.data.IterableDataset):
    def __init__(self, length_of):
        self.length_of = length_of

    def __iter__(self):
        return (f"{number:>{self.length_of(number)}}" for number in itertools.count())


def test_training_starts_without_reading_far():
    source = stream(Endless(lambda _: 8))
    next(iter(loader_of([source])))
    assert source.encoder.read < 2 * blocks.BLOCK_RECORDS
    assert len(source.encoder.encoded) < 100


def test_a_rank_tokenizes_only_its_share():
    source = stream(numbered(800))
    list(loader_of([source], Shape(8, 16), rank=3))
    assert len(source.encoder.encoded) == 100 + 1  # and the first, to see that the source has a row


@pytest.mark.parametrize("room", [None, 24])
def test_a_resume_reads_and_tokenizes_little_of_the_past(room, small_blocks, monkeypatch, tmp_path):
    monkeypatch.setattr(survey, "_RECORDS", 10)
    files, shape = files_of(tmp_path, numbered(1500), 3), Shape(2, 2, 1, room, True)
    served, states = serve([stream(files)], shape, batches=100 if room else 600)
    source = stream(files)
    left = len(every_row(serve([source], Shape(1, 3, 1, room, True), states=states)[0]))
    assert (len(every_row(served)), left) == (1200, 300)
    assert len(source.encoder.encoded) == left + 1
    assert source.encoder.read < left + 50


def test_lanes_that_drift_apart_keep_their_rows_in_bounded_memory(small_blocks):
    """One long document holds its lane up, while the others go on through many blocks."""
    sources = [stream(Endless(lambda number: 30_000 if number == 0 else 8))]
    loader = loader_of(sources, Shape(1, 3, 3), max_length=30)

    def records_in_memory():
        return sum(type(thing) is Record for thing in gc.get_objects())

    microbatches, before = loader.microbatches(), records_in_memory()
    rows = [row for rows in islice(microbatches, 1000) for row in rows]
    assert records_in_memory() - before < 8 * blocks.BLOCK_RECORDS
    rows += [row for rows in islice(microbatches, 1100) for row in rows]
    numbers = Counter(int(bytes(row.tokens.ids[1:-1].tolist())) for row in rows if len(row.tokens.ids) == 10)
    assert set(numbers.values()) == {1}
    assert set(range(1, 2000)) <= set(numbers)


def test_an_update_of_many_blocks_reads_each_once(small_blocks):
    source = stream(Endless(lambda _: 8))
    microbatches = loader_of([source], Shape(1, 4, 1, 200, True)).microbatches()
    next(microbatches)
    before = source.encoder.read
    rows = sum(map(len, islice(microbatches, 40)))
    assert source.encoder.read - before < 1.1 * rows


def test_the_state_does_not_grow_with_the_stream_or_with_resumes(small_blocks):
    sources, states, sizes = [stream(Endless(lambda number: 1 + number % 9))], None, []
    for resume in range(8):
        _, states = serve(sources, Shape(1, 2 + resume % 2, 1, 24, True), states=states, batches=200)
        sizes.append(len(pickle.dumps(states)))
    assert max(sizes) < 3000


def test_packs_are_full():
    rng = random.Random(0)
    texts = ["a" * min(int(rng.lognormvariate(4, 1)) + 1, 2000) for _ in range(3000)]
    packs = [
        batch["input_ids"].numel() for batch in loader_of([stream(texts)], Shape(1, 4, 1, 256, True), max_length=256)
    ]
    assert sum(packs) / (256 * len(packs)) > 0.98


def test_lanes_end_together_although_lengths_differ_widely():
    rng = random.Random(0)
    texts = ["a" * int(rng.lognormvariate(3, 1.2) + 1) for _ in range(2000)]
    loader = loader_of([stream(texts)], Shape(1, 16, 1, 256, True), max_length=256)
    assert sum(not rows for rows in loader.microbatches()) < 16


class Marked(Encoder):
    """Takes each record as a document's fields."""

    def encode(self, records):
        return [Document(**record) for _, record in records]

    def identity(self, place, record):
        return repr(record).encode()


def marked(records):
    return replace(stream(records), encoder=Marked(Tokenizer()))


def test_weights_and_groups_follow_their_tokens_and_are_filled_in():
    records = [
        {"sequences": [[10, 11, 12, 13], [~20, 21]], "weights": [[1, 2, 3, 4], [5, 6]], "group_id": 7},
        {"sequences": [[30, 31], [40, 41]]},
        {"sequences": [[50, 51]]},
    ]
    batches = list(loader_of([marked(records)], Shape(1, 3, 3), max_length=3))
    rows = {
        ids[0].item(): (weights[kept].tolist(), groups[0].item())
        for batch in batches
        for ids, kept, weights, groups in zip(
            batch["input_ids"], batch["attention_mask"].bool(), batch["loss_weights"], batch["group_id"], strict=True
        )
    }
    assert [rows[first] for first in (10, 12, 20)] == [([1, 2, 3], 7), ([3, 4], 7), ([5, 6], 7)]
    assert rows[30] == rows[40] != rows[50]
    assert all(rows[first][0] == [1, 1] and rows[first][1] < 0 for first in (30, 50))
    assert batches[0]["loss_weights"].dtype == torch.float32


def test_every_microbatch_has_groups_if_one_document_has():
    records = [*({"sequences": [[n, n]]} for n in range(6)), {"sequences": [[9, 9]], "group_id": 0}]
    batches = [batch for rank in range(2) for batch in loader_of([marked(records)], Shape(2, 3, 1), rank)]
    assert all("group_id" in batch for batch in batches)
    assert any(not rows_of_batch(batch) for batch in batches)


def warnings_of(loader, epochs=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(epochs):
            list(loader)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("record", "overlong", "said"),
    [
        ({"text": "a" * 20}, "truncate", "is data, record 5, which loses 10 tokens"),
        ({"prompt": "a" * 20, "completion": "b"}, "split", "does not see its prompt. The first is data, record 5"),
        ({"input_ids": [1]}, "split", "nothing to score, and are left out. The first is data, record 5"),
    ],
)
def test_a_loss_is_told_once(record, overlong, said, num_workers):
    loader = loader_of([stream([*numbered(5), record])], overlong=overlong, num_workers=num_workers)
    (warning,) = warnings_of(loader, epochs=2)
    assert said in warning


def test_an_encoders_findings_are_told_once():
    class Noting(Encoder):
        def encode(self, records):
            for place, _ in records:
                self.notes.add("something was left out", place)
            return super().encode(records)

    (warning,) = warnings_of(loader_of([replace(stream(numbered(99)), encoder=Noting(Tokenizer()))]), epochs=2)
    assert "something was left out" in warning


@pytest.mark.parametrize("change", ["first record", "later record", "shorter", "source", "weight", "max_length"])
def test_a_resume_on_other_data_warns_and_goes_on(change):
    records = numbered(1100)
    _, states = serve([stream(records, 1)], Shape(2, 500, 250), batches=1)
    changed = {
        "first record": [stream(numbered(1, first=5000) + records[1:], 1)],
        "later record": [stream(records[:-1] + numbered(1, first=5000), 1)],
        "shorter": [stream(records[:600], 1)],
        "source": [stream(records, 1), stream(records, 1)],
        "weight": [stream(records, 2)],
    }
    sources = changed.get(change, [stream(records, 1)])
    loader = loader_of(sources, Shape(1, 500, 500), max_length=MAX_LENGTH + (change == "max_length"))
    loader._load_states(states)
    assert sum("not what the checkpoint was trained on" in warning for warning in warnings_of(loader)) == 1


def test_a_resume_on_files_that_have_moved_does_not_warn(tmp_path):
    for folder in ("old", "new"):
        (tmp_path / folder).mkdir()
    old, new = (files_of(tmp_path / folder, numbered(30), 2) for folder in ("old", "new"))
    loader = loader_of([stream(new)])
    loader._load_states(serve([stream(old)], Shape(), batches=2)[1])
    assert not warnings_of(loader)


def test_a_resume_with_another_seed_warns_and_finishes_the_epoch_as_it_began():
    sources = [stream(numbered(40))]
    before, states = serve(sources, Shape(), batches=4)
    with pytest.warns(UserWarning, match="has seed 0, but this run has seed 1"):
        after, _ = serve(sources, Shape(), states=states, seed=1)
    assert [before[0] + after[0]] == serve(sources, Shape())[0]


def test_one_ranks_state_serves_only_that_rank():
    sources = [stream(numbered(40))]
    served, states = serve(sources, Shape(2), batches=3)
    loader = loader_of(sources, Shape(2), rank=1)
    loader.load_state_dict(states[1])
    assert served[1] + list(map(rows_of_batch, loader)) == serve(sources, Shape(2))[0][1]
    for other in (loader_of(sources), loader_of(sources, Shape(2)), loader_of(sources, Shape(2, 6), rank=1)):
        with pytest.raises(ValueError, match="rank 1 of 2 alone"):
            other.load_state_dict(states[1])


def test_a_later_format_is_refused_and_another_loaders_state_warns():
    loader = loader_of([stream(numbered(9))])
    next(iter(loader))
    state = copy.deepcopy(loader.state_dict())
    state["stream"]["format_version"] += 1
    with pytest.raises(ValueError, match="Upgrade lit_loss"):
        loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="not trained on a stream"):
        loader._load_states([{"position": 3}])


@pytest.mark.filterwarnings("ignore:.*nothing to score")
def test_a_worker_changes_no_batch_no_state_and_no_random_draw(small_blocks, tmp_path):
    sources, shape, random_state = drawn_sources(random.Random(0), tmp_path), Shape(2), torch.get_rng_state()
    assert serve(sources, shape, batches=9, num_workers=1) == serve(sources, shape, batches=9)
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.warns(UserWarning, match="num_workers=4 acts as 1"):
        loader_of(sources, num_workers=4)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_bad_record_is_one_line(num_workers):
    loader = loader_of([stream([*numbered(9), {"input_ids": [-1, 2]}])], num_workers=num_workers)
    with pytest.raises(ValueError, match=r"^data, record 9: [^\n]*\Z"):
        list(loader)


def test_the_summary_lists_the_keys_that_are_not_read():
    data = TextDataModule(dataset=[{"text": "a", "title": "b"}], streaming=True, val_fraction=0, test_fraction=0)
    assert "  Unread keys      title" in data.preview(0).splitlines()


def test_ranks_that_nothing_keeps_in_step_are_warned(monkeypatch):
    loader = loader_of([stream(numbered(9))])
    loader._trainer_ranks = None
    for name, value in {"is_initialized": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with pytest.warns(UserWarning, match="can hang at the end of an epoch.*exact_ddp"):
        next(iter(loader))
