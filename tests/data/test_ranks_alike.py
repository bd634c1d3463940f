"""Ranks on one node that would read, shuffle or pack a ``TextDataModule``'s rows differently."""

import json
import random

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_loss.data import TextDataModule
from tests.harness.layouts import DDP
from tests.harness.runs import assert_all_raise, run
from tests.harness.tasks import Attending
from tests.harness.unbroken import ROWS, text

SHAPES = {"padded": {}, "packed": {"packing": True}, "streamed": {"streaming": True}}


def seed_by_rank(trainer, module, stage):
    L.seed_everything(7 + trainer.global_rank, verbose=False)


def outcomes_of(data, *, stage="fit", is_seeded_by_rank=True, **arguments):
    """The seeds are set in a hook, where a program first knows its rank. That is after the DataModule's setup."""

    def script(trainer, rank):
        return getattr(trainer, stage)(Attending().module(), datamodule=data(rank))

    arguments = {"callbacks": [LambdaCallback(setup=seed_by_rank)] * is_seeded_by_rank} | arguments
    return run(DDP, script, may_fail=True, max_steps=2, **arguments)


def assert_same_run(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert one.error is None, one.traceback
        assert one.result == other.result
        assert len(one.weights) == len(other.weights)
        assert all(map(torch.equal, one.weights, other.weights))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_seed_for_each_rank_is_refused_until_the_data_has_its_own(shape):
    outcomes = outcomes_of(lambda _: text(batch_size=2, **SHAPES[shape]))
    assert_all_raise(outcomes, ValueError, "a `seed` of its own")
    assert not outcomes[0].updates

    def advised(_):
        return text(batch_size=2, seed=3, **SHAPES[shape])

    assert_same_run(outcomes_of(advised), outcomes_of(advised, is_seeded_by_rank=False))


def test_in_validation_such_seeds_are_refused_only_where_they_change_the_packs():
    def data(**options):
        return lambda _: TextDataModule(dataset=ROWS, val_dataset=ROWS * 5, max_length=16, **options)

    assert_all_raise(outcomes_of(data(packing=True), stage="validate"), ValueError, "a `seed` of its own")
    assert_same_run(*(outcomes_of(data(), stage="validate", is_seeded_by_rank=by_rank) for by_rank in (True, False)))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_dataset_that_each_rank_has_shuffled_in_its_own_way_is_refused(shape):
    def data(rank):
        return text(random.Random(rank).sample(ROWS, len(ROWS)), **SHAPES[shape])

    assert_all_raise(outcomes_of(data, is_seeded_by_rank=False), ValueError, "Give every rank")


@pytest.mark.parametrize("shape", ["padded", "streamed"])
def test_copies_may_have_other_names_and_caches(shape, tmp_path):
    for name in ("0", "1"):
        (tmp_path / f"{name}.jsonl").write_text(
            "\n".join(json.dumps({"input_ids": r["input_ids"].tolist()}) for r in ROWS)
        )

    def data(name):
        return TextDataModule(tmp_path / f"{name}.jsonl", cache_dir=tmp_path / str(name), batch_size=2, **SHAPES[shape])

    assert_same_run(*(outcomes_of(each, is_seeded_by_rank=False) for each in (data, lambda _: data(0))))


def test_one_rank_alone_may_set_up_another_stage():
    def look_at_the_test_data(trainer, module):
        if trainer.is_global_zero:
            trainer.datamodule.setup("test")

    callbacks = [LambdaCallback(on_train_start=look_at_the_test_data)]
    for outcome in outcomes_of(lambda _: TextDataModule(dataset=ROWS, batch_size=2), callbacks=callbacks):
        assert len(outcome.updates) == 2, outcome.traceback
