"""Pairs on their way to batches: cut, held out, mixed, packed, cached, streamed and resumed."""

import json
import random
from collections import Counter
from pathlib import Path

import lightning as L
import pytest
import torch

from lit_loss.data import TextDataModule, collate_packed, collate_padded
from lit_loss.models import CausalLM
from tests.harness.data import rows_of_batch
from tests.harness.layouts import DDP_3, ONE_DEVICE, on
from tests.harness.runs import assert_all_raise, run

_rng = random.Random(0)
RECORDS = [
    {"prompt": f"{n}?", "chosen": "y" * _rng.randint(1, 9), "rejected": "n" * _rng.randint(1, 9)} for n in range(23)
]
ROWS = {"global_batch_size": 5, "batch_size": 2}
PACKS = {"packing": True, "max_tokens": 40, "global_batch_tokens": 80}

cached_or_streamed = pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])


def data_of(records=RECORDS, **options):
    return TextDataModule(dataset=records, **{"val_fraction": 0, "test_fraction": 0, "max_length": 16} | options)


def row_of(prompt, answer, length=None):
    context, scored = [256, *prompt.encode()], [*answer.encode(), 256]
    return tuple(context + scored)[:length], tuple([-100] * len(context) + scored)[:length]


def expected(records, length=None):
    return Counter(tuple(row_of(r["prompt"], r[side], length) for side in ("chosen", "rejected")) for r in records)


def pairs_in(batches):
    return [
        pair for b in batches for pair in zip(rows_of_batch(b["chosen"]), rows_of_batch(b["rejected"]), strict=True)
    ]


@cached_or_streamed
@pytest.mark.parametrize("options", [{"batch_size": 4}, {"packing": True}, PACKS, ROWS | {"packing": True}])
def test_each_pair_comes_once_with_its_sides_in_step(streaming, options):
    batches = list(data_of(streaming=streaming, **options).train_dataloader())
    assert Counter(pairs_in(batches)) == expected(RECORDS)
    collate = collate_packed if options.get("packing") else collate_padded
    for batch in batches:
        assert list(batch) == ["chosen", "rejected"]
        for side in batch.values():
            alone = collate([{"input_ids": ids, "labels": labels} for ids, labels in rows_of_batch(side)])
            torch.testing.assert_close(side, alone)
        if "batch_size" not in options:
            assert sum(side["input_ids"].numel() for side in batch.values()) <= options.get("max_tokens", 32)


@cached_or_streamed
def test_a_long_pair_is_left_out_or_loses_the_ends_of_its_answers(streaming):
    fits, cut = {"prompt": "Q", "chosen": "abcde", "rejected": "b"}, {"prompt": "Q", "chosen": "a", "rejected": "b" * 6}
    long_prompt = {"prompt": "Q" * 7, "chosen": "a", "rejected": "b"}
    late_difference = {"prompt": "Q", "chosen": "aaaaaab", "rejected": "aaaaaac"}
    records, options = [fits, cut, long_prompt, late_difference], {"streaming": streaming, "max_length": 8}
    with pytest.warns(UserWarning, match='longer than max_length=8.* left out.*overlong="truncate"'):
        assert Counter(pairs_in(data_of(records, **options).train_dataloader())) == expected([fits])
    with pytest.warns(UserWarning, match="truncated|left out.*Raise max_length") as caught:
        found = pairs_in(data_of(records, overlong="truncate", **options).train_dataloader())
    assert (Counter(found), len(caught)) == (expected([fits, cut], 8), 2)
    with pytest.raises(ValueError, match='Raise max_length, or set overlong="truncate"'):
        list(data_of([cut], **options).train_dataloader())


def test_a_pack_must_have_room_for_both_sides():
    with pytest.raises(ValueError, match="max_tokens to at least 32"):
        data_of(packing=True, max_tokens=31).setup("fit")
    with pytest.raises(ValueError, match="multiple of a microbatch's 32 tokens"):
        data_of(packing=True, global_batch_tokens=48).setup("fit")
    with pytest.raises(ValueError, match="pairs must be True, False or None"):
        data_of(pairs="yes")


@cached_or_streamed
@pytest.mark.filterwarnings("ignore:.*a copy of each")
def test_a_pair_and_its_copies_stay_whole_in_one_split(streaming):
    data = data_of(RECORDS * 2, streaming=streaming, val_fraction=0.2, test_fraction=0.2)
    splits = [
        set(pairs_in(loader)) for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    ]
    assert all(splits)
    assert Counter(pair for split in splits for pair in split) == expected(RECORDS)


def test_a_streams_held_out_share_is_read_as_the_stream_is():
    records = [RECORDS[0], *(record | {"text": "other"} for record in RECORDS[1:])]
    held_out = pairs_in(data_of(records, streaming=True, val_fraction=0.1).val_dataloader())
    assert held_out
    assert set(held_out) < set(expected(RECORDS[1:]))


@cached_or_streamed
@pytest.mark.filterwarnings("ignore:.*left unread")
def test_sources_of_pairs_mix_with_each_other_alone(streaming):
    mix = [{"dataset": RECORDS[:4], "weight": 1}, {"dataset": RECORDS[4:12], "weight": 1}]
    found = Counter(pairs_in(data_of(None, mix=mix, streaming=streaming).train_dataloader()))
    assert found == expected(RECORDS[:4] * 2 + RECORDS[4:12])

    texts = [record | {"text": "other"} for record in RECORDS[4:]]
    for options in ({"mix": [{"dataset": RECORDS[:4]}, {"dataset": texts}]}, {"val_dataset": texts}):
        records, options = None if "mix" in options else RECORDS[:4], options | {"streaming": streaming}
        with pytest.raises(ValueError, match=r"are not read as pairs.*pairs=True"):
            data_of(records, **options).setup("fit")
        data_of(records, pairs=True, **options).setup("fit")


@cached_or_streamed
def test_a_records_weight_and_group_are_on_both_sides_also_of_a_placeholder(streaming):
    records = [RECORDS[0] | {"loss_weights": 0.5, "group_id": 3}]
    loader = data_of(records, streaming=streaming).train_dataloader()
    (batch,) = loader
    for side in batch.values():
        assert side["loss_weights"][side["labels"] != -100].unique().tolist() == [0.5]
        assert side["group_id"].unique().tolist() == [3]
    for side in (loader.collate if streaming else loader.collate_fn)([]).values():
        assert (side["labels"].tolist(), "group_id" in side) == ([[-100]], True)


def test_a_cache_of_pairs_is_reused_at_any_length_and_apart_from_that_of_the_chosen_answers():
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))

    def written(**options):
        data_of(None, path="pairs.jsonl", cache_dir="cache", **options).setup("fit")
        return {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/tokens.bin")}

    first = written()
    assert written(max_length=99, packing=True) == first
    assert (len(first), len(written(pairs=False))) == (1, 2)


@cached_or_streamed
def test_a_preview_shows_both_sides(streaming):
    text = data_of([{"prompt": "Q", "chosen": "ab", "rejected": "c"}], streaming=streaming).preview()
    assert "\n  Pairs " in text
    assert text.endswith(
        "--- Pair 1, chosen: 5 tokens, 3 scored ---\n<|boundary|>Q\u27e6ab<|boundary|>\u27e7\n\n"
        "--- Pair 1, rejected: 4 tokens, 2 scored ---\n<|boundary|>Q\u27e6c<|boundary|>\u27e7"
    )


class OfRejected(CausalLM):
    def token_batch(self, batch):
        return batch["rejected"]


class Pairs(L.Callback):
    """Notes the pairs that this rank trains on, by update."""

    def __init__(self):
        self.by_update = {}

    def on_train_batch_start(self, trainer, module, batch, index):
        if not module.is_filler:
            self.by_update.setdefault(trainer.global_step, []).extend(pairs_in([batch]))


def updates(layout, options, *, load=None, save=None, **arguments):
    def script(trainer, _):
        trainer.callbacks.append(pairs := Pairs())
        trainer.fit(OfRejected(width=8, layers=1), data_of(**options), ckpt_path=load)
        if save is not None:
            trainer.save_checkpoint(save)
        return pairs.by_update

    results = [outcome.result for outcome in run(layout, script, **arguments)]
    return [Counter(p for own in results for p in own.get(step, ())) for step in sorted(set().union(*results))]


@on(DDP_3)
@cached_or_streamed
@pytest.mark.parametrize("options", [ROWS, PACKS], ids=["rows", "packs"])
def test_an_update_has_the_same_pairs_on_any_ranks_and_after_a_resume(layout, streaming, options, tmp_path):
    options = options | {"streaming": streaming}
    unbroken = updates(ONE_DEVICE, options | {"batch_size": 5})
    assert sum(unbroken, Counter()) == expected(RECORDS)
    start = updates(ONE_DEVICE, options, max_steps=2, save=tmp_path / "2.ckpt")
    assert start + updates(layout, options, load=tmp_path / "2.ckpt") == unbroken


def test_a_token_loss_refuses_pairs_with_a_fix():
    def fit(**options):
        return lambda trainer, _: trainer.fit(CausalLM(width=8, layers=1), data_of(**options))

    assert_all_raise(run(ONE_DEVICE, fit(), may_fail=True), ValueError, "PreferenceMixin", "pairs=False")
    (outcome,) = run(ONE_DEVICE, fit(pairs=False))
    assert outcome.global_step == 2
