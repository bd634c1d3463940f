"""Batches of any form are cut by row and keep their form. What cannot be cut is refused."""

import random
from collections import namedtuple
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import torch
from transformers import BatchEncoding

from lit_loss import DiffusionGRPOMixin, TokenLossMixin, WindowLossMixin
from lit_loss.data import collate_packed
from tests.harness.diffusion import packed, right_padded
from tests.harness.exactness import assert_exact
from tests.harness.layouts import DDP, ONE_DEVICE
from tests.harness.preferences import Preferences, collate_pairs, uneven_pairs
from tests.harness.runs import QUIET, assert_all_raise, fit, loader_of
from tests.harness.tasks import VOCAB, TaskModule, ragged_shards, row_of
from tests.window.regroup.tasks import ON, BothWays, NotingLM, ShiftsByItself, on_left, tokens_in

KEYS = ("input_ids", "attention_mask", "labels")
Named = namedtuple("Named", KEYS)


@dataclass(frozen=True)
class Fields:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    labels: torch.Tensor


class ReadsFields(NotingLM):
    def token_batch(self, batch):
        return vars(batch)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch  # Lightning cannot move a frozen one


class ReadsLengths(NotingLM):
    def token_batch(self, batch):
        (ids, labels), lengths = batch
        return {"input_ids": ids, "labels": labels, "attention_mask": torch.arange(ids.shape[1]) < lengths[:, None]}


BY_POSITION = {"options": ON | {"batch_keys": KEYS}}
FORMS = {
    "tuple": (lambda batch: tuple(map(batch.get, KEYS)), BY_POSITION),
    "list": (lambda batch: list(map(batch.get, KEYS)), BY_POSITION),
    "named_tuple": (lambda batch: Named(**batch), BY_POSITION),
    "encoding": (BatchEncoding, {}),
    "dataclass": (lambda batch: Fields(**batch), {"module_class": ReadsFields}),
    "lengths": (
        lambda batch: ((batch["input_ids"], batch["labels"]), batch["attention_mask"].sum(1)),
        {"module_class": ReadsLengths},
    ),
    "unsigned_mask": (lambda batch: batch | {"attention_mask": batch["attention_mask"].to(torch.uint16)}, {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_batch_keeps_its_form(name):
    (form, options), shards, kinds = FORMS[name], ragged_shards(1, 4, seed=3), set()
    task = BothWays(collate=lambda rows: form(right_padded(rows)), **options)
    notes = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *args: kinds.add(type(args[2])))
    (outcome,) = assert_exact(ONE_DEVICE, task, shards, 4, callbacks=[notes])
    assert kinds == {type(task.collate(shards[0][0]))}
    assert tokens_in(outcome.result) < tokens_in(right_padded(rows)["labels"].shape for rows in shards[0])


class Keeps(NotingLM):
    def on_train_batch_start(self, batch, index):
        self.batches = [*getattr(self, "batches", []), batch]


def regrouped(batches, accumulation=None, **options):
    module = BothWays(Keeps, **options).module()
    arguments = {"accumulate_grad_batches": accumulation or len(batches), "max_epochs": 1, "logger": False}
    L.Trainer(accelerator="cpu", **arguments, **QUIET).fit(module, loader_of(batches))
    return module.batches


def rows_with_lengths(*lengths):
    rng = random.Random(sum(lengths))
    return [row_of(length - 1, rng) for length in lengths]


def described(lengths, collate=right_padded):
    """Every entry tells its row's length. The vector has 6 values, which is also the width of some microbatches."""
    batch = collate(rows_with_lengths(*lengths))
    is_padding, numbers = batch["attention_mask"] == 0, torch.tensor(lengths)
    per_token = numbers[:, None].expand_as(is_padding)
    return batch | {
        "input_ids": batch["input_ids"].masked_fill(is_padding, 7),
        "tags": per_token.masked_fill(is_padding, -1),
        "features": per_token[..., None].repeat(1, 1, 3).float().masked_fill(is_padding[..., None], torch.nan),
        "vector": numbers[:, None].repeat(1, 6),
        "about": {"text": ["x" * n for n in lengths], "name": tuple(map(str, lengths)), "nothing": None},
        "array": np.array(["x" * n for n in lengths]),
        "words": [["x"] * n for n in lengths],
    }


@pytest.mark.parametrize("collate", [right_padded, on_left])
def test_every_entry_follows_its_row_and_is_padded_as_the_loader_pads(collate):
    given = [described(lengths, collate) for lengths in ((6, 2), (9, 3, 8), (6, 2), (5, 6))]
    found = regrouped(given, accumulation=2)
    lengths = [tuple(batch["attention_mask"].sum(1).tolist()) for batch in found]
    assert lengths[:2] == [(9, 8, 6), (3, 2)]
    assert sorted(lengths[2] + lengths[3]) == [2, 5, 6, 6]
    for batch, own in zip(found, lengths, strict=True):
        expected = described(own, collate)
        for key in ("attention_mask", "tags", "features", "vector"):
            torch.testing.assert_close(batch[key], expected[key], rtol=0, atol=0, equal_nan=True)
        assert (batch["about"], batch["words"]) == (expected["about"], expected["words"])
        assert batch["array"].tolist() == expected["array"].tolist()
        assert (batch["input_ids"][batch["attention_mask"] == 0] == 7).all()


class HidesPadId(NotingLM):
    def token_batch(self, batch):
        return batch | {"attention_mask": batch["input_ids"] != VOCAB}


@pytest.mark.parametrize("task", [BothWays(shift=False), BothWays(HidesPadId)], ids=["labels", "pad_id"])
def test_a_window_without_padding_gets_none_since_no_one_knows_what_to_pad_with(task):
    """Cut anew, the ranks would finish sooner with 2 rows of 12 and 11 against 2 of 11."""
    shards = [[rows_with_lengths(12)], [rows_with_lengths(11, 11, 11)]]
    assert {outcome.result[0] for outcome in assert_exact(DDP, task, shards, 1)} == {(1, 12), (3, 11)}


def test_labels_are_exact_if_the_loader_never_pads():
    shards = [[rows_with_lengths(*lengths) for lengths in ((12,) * 2, (3,) * 8, (2,) * 1)]]
    assert_exact(ONE_DEVICE, BothWays(shift=False), shards, 3)


def test_microbatches_with_other_entries_are_regrouped_among_themselves():
    """A stream gives `loss_weights` only to a microbatch in which some record has them."""

    def weighted(*lengths):
        return [row | {"loss_weights": torch.rand(len(row["labels"]))} for row in rows_with_lengths(*lengths)]

    torch.manual_seed(0)
    shards = [[weighted(9, 2), rows_with_lengths(7, 3), weighted(2, 9)], [rows_with_lengths(3, 7)]]
    first, second = assert_exact(DDP, BothWays(), shards, 3)
    assert tokens_in(first.result + second.result) < 2 * (9 + 7 + 9 + 7)
    assert (len(first.result), len(second.result)) == (3, 1)


def with_entry(make):
    return lambda rows: (batch := right_padded(rows)) | make(batch, len(rows))


REFUSED = {
    "scalar": (with_entry(lambda _, n: {"total": torch.tensor(n)}), "`batch['total']` has shape ()"),
    "number": (with_entry(lambda _, n: {"about": {"rows": n}}), "`batch['about']['rows']` is of type int"),
    "short_list": (with_entry(lambda _, n: {"texts": ["a"] * (n + 1)}), "`batch['texts']` has 3 items"),
    "patches": (with_entry(lambda _, n: {"pixel_values": torch.zeros(7, 4)}), "has shape (7, 4) in a microbatch of 2"),
    "images": (with_entry(lambda _, n: {"pixel_values": torch.zeros(n, 3, 4, 4)}), "as an image does"),
    "other_width": (with_entry(lambda _, n: {"answer": torch.zeros(n, n)}), "(2,) in one of them"),
    "tensor_for_each_row": (with_entry(lambda _, n: {"spans": [torch.zeros(5)] * n}), "or make them lists"),
    "square_mask": (
        with_entry(lambda batch, _: {"attention_mask": batch["attention_mask"][:, None, None].bool()}),
        "`attention_mask` must have the labels' shape",
    ),
    "encoder_decoder": (with_entry(lambda batch, _: {"labels": batch["labels"][:, :3]}), "an encoder and a decoder"),
    "second_text": (
        with_entry(lambda batch, _: {"context_ids": torch.ones_like(batch["labels"]).cumsum(1)}),
        "`batch['context_ids']` holds varying values where",
    ),
    "no_mask": (with_entry(lambda *_: {"attention_mask": None}), "the batch has none. Add one"),
    "packed": (collate_packed, "Packed rows have no padding to save"),
}
SHARDS = [[rows_with_lengths(9, 2), rows_with_lengths(5, 2, 8)]]


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_cut_by_row_is_refused_by_name(name):
    collate, text = REFUSED[name]
    outcomes = fit(ONE_DEVICE, BothWays(collate=collate), SHARDS, accumulate_grad_batches=2, may_fail=True)
    assert_all_raise(outcomes, ValueError, "regroup=True", text, "regroup off")


def test_targets_that_a_module_takes_from_the_padding_are_refused():
    outcomes = fit(ONE_DEVICE, BothWays(ShiftsByItself, shift=False), SHARDS, accumulate_grad_batches=2, may_fail=True)
    assert_all_raise(outcomes, ValueError, "`token_batch` now reads other tokens")


def test_pairs_that_share_a_row_are_refused():
    task = Preferences(ON.copy())
    task.collate = lambda pairs: collate_pairs(pairs, packed)
    outcomes = fit(ONE_DEVICE, task, [uneven_pairs(1)[0][:1]], may_fail=True)
    assert_all_raise(outcomes, ValueError, "each row must hold one answer")


def test_grpo_and_a_loss_over_the_window_are_refused():
    class Policy(DiffusionGRPOMixin, TaskModule):
        def __init__(self, task):
            super().__init__(task, mask_token_id=VOCAB, regroup=True)

    class Contrastive(WindowLossMixin, TokenLossMixin, TaskModule):
        def __init__(self, task):
            super().__init__(task, shift=True, regroup=True)

    for kind, text in ((Policy, "rollouts"), (Contrastive, "`window_loss`")):
        assert_all_raise(fit(ONE_DEVICE, BothWays(kind), SHARDS, may_fail=True), ValueError, text, "leave regroup off")
