"""``TextDataModule(streaming=True)`` on real engines and ranks."""

import pickle
import random
from collections import Counter

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lit_loss.data import TextDataModule
from lit_loss.data.streaming import blocks
from tests.harness.data import rows_of_batch
from tests.harness.exactness import assert_updates
from tests.harness.layouts import DDP, DDP_3, FSDP, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.runs import assert_all_raise, run
from tests.harness.tasks import VOCAB, Attending
from tests.harness.unbroken import assert_resumes_from_anywhere

_rng = random.Random(0)
RECORDS = [{"input_ids": _rng.choices(range(VOCAB), k=_rng.choice([3, 4, 6, 8, 19]))} for _ in range(30)]
ROWS = {"global_batch_size": 7, "batch_size": 2}
PACKS = {"packing": True, "max_tokens": 16, "global_batch_tokens": 48}


def stream(records=RECORDS, **options):
    defaults = {"streaming": True, "val_fraction": 0, "test_fraction": 0, "max_length": 8}
    return TextDataModule(dataset=records, **defaults | options)


class Rows(L.Callback):
    """Notes the rows that this rank trains on, by update."""

    def __init__(self):
        self.by_update = {}

    def on_train_batch_start(self, trainer, module, batch, index):
        if not module.is_filler:
            self.by_update.setdefault(trainer.global_step, []).extend(rows_of_batch(batch))


def train(layout, options, *, task=None, records=RECORDS, load=None, save=None, **arguments):
    """Each rank's outcome, and each update's rows over all ranks."""

    def script(trainer, rank):
        trainer.callbacks.append(rows := layout.own(Rows)())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(blocks, "BLOCK_RECORDS", 8)
            trainer.fit(layout.module_of(task or Attending()), stream(records, **options), ckpt_path=load)
        if save is not None:
            trainer.save_checkpoint(save)
        return rows.by_update

    outcomes = run(layout, script, **arguments)
    results = [outcome.result or {} for outcome in outcomes[:: layout.replicas]]
    steps = sorted(set().union(*results))
    return outcomes, [[row for rows in results for row in rows.get(step, ())] for step in steps]


def as_records(rows):
    return [{"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)} for ids, labels in rows]


def all_rows():
    return Counter(row for batch in stream(streaming=False).train_dataloader() for row in rows_of_batch(batch))


@on(ONE_DEVICE, DDP_3, ZERO_2, ZERO_3, FSDP)
@pytest.mark.parametrize("options", [ROWS, PACKS], ids=["rows", "packs"])
def test_every_update_is_that_of_the_same_rows_in_one_batch(layout, options):
    _, windows = train(ONE_DEVICE, options | {"batch_size": 7})
    assert Counter(row for rows in windows for row in rows) == all_rows()
    assert_updates(train(layout, options)[0], Attending(), list(map(as_records, windows)))


@on(DDP_3)
def test_a_rank_without_a_lane_holds_nobody_up(layout):
    options, records = {"global_batch_size": 2}, RECORDS[:5]
    _, windows = train(ONE_DEVICE, options, records=records)
    assert_updates(train(layout, options, records=records)[0], Attending(), list(map(as_records, windows)))


@on(DDP)
def test_groups_and_weights_give_the_update_of_one_device(layout):
    records = [record | {"group_id": n % 3} if n % 2 else record for n, record in enumerate(RECORDS)]
    records[4] = records[4] | {"loss_weights": [2.5] * len(records[4]["input_ids"])}
    task = Attending(options={"reduction": "group_mean"})
    (alone,), _ = train(ONE_DEVICE, PACKS, task=task, records=records)
    for outcome in train(layout, PACKS, task=task, records=records)[0]:
        torch.testing.assert_close(outcome.weights, alone.weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        pytest.param(ONE_DEVICE, {"batch_size": 3, "num_workers": 1}, id="worker"),
        pytest.param(DDP, {"packing": True}, id="ddp"),
        pytest.param(ZERO_2, {"batch_size": 2}, id="zero2"),
    ],
)
def test_a_run_resumes_from_anywhere(layout, options, tmp_path):
    assert_resumes_from_anywhere(layout, lambda _: stream(RECORDS[:9], **options), tmp_path)


def test_a_run_resumes_under_a_schedule_of_accumulations(tmp_path):
    arguments = {"accumulate_grad_batches": 1, "callbacks": [GradientAccumulationScheduler({1: 3})]}
    assert_resumes_from_anywhere(ONE_DEVICE, lambda _: stream(RECORDS[:9], batch_size=2), tmp_path, **arguments)


def test_resumes_in_other_layouts_meet_each_row_once(tmp_path):
    stages = [
        (DDP, ROWS, 1),
        (DDP_3, {"global_batch_size": 2}, 3),
        (ONE_DEVICE, PACKS, 4),
        (DDP_3, PACKS | {"max_tokens": 8, "global_batch_tokens": 32}, 5),
        (DDP, {"global_batch_size": 5, "packing": True}, -1),
    ]
    met, load = Counter(), None
    for layout, options, max_steps in stages:
        save = tmp_path / f"{max_steps}.ckpt"
        outcomes, windows = train(layout, options, load=load, save=save, max_steps=max_steps)
        assert windows
        assert not outcomes[0].warned("repeat")
        met.update(row for rows in windows for row in rows)
        assert torch.load(save, weights_only=True)
        load = save
    assert met == all_rows()


def test_a_resume_with_other_data_and_another_seed_warns(tmp_path):
    train(ONE_DEVICE, ROWS, save=tmp_path / "saved.ckpt", max_steps=1)
    (outcome,), _ = train(ONE_DEVICE, ROWS | {"seed": 1}, records=RECORDS[1:], load=tmp_path / "saved.ckpt")
    assert outcome.warned("not what the checkpoint was trained on")
    assert outcome.warned("this run has seed 1")


@on(DDP, ZERO_2)
def test_a_bad_record_that_one_rank_tokenizes_raises_on_all(layout):
    outcomes, _ = train(layout, ROWS, records=[*RECORDS, {"input_ids": [1, -2]}], may_fail=True)
    assert_all_raise(outcomes, ValueError, "dataset, record 30: ")


def test_a_loader_can_be_sent_to_a_new_process():
    loader = stream(**PACKS).train_dataloader()
    assert list(map(rows_of_batch, pickle.loads(pickle.dumps(loader)))) == list(map(rows_of_batch, loader))
