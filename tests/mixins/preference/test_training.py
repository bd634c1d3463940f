"""Preferences against plain PyTorch on one batch, on every engine."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.layouts import DDP, ENGINES, FSDP, ONE_DEVICE, SEQUENCE, TENSOR, ZERO_2, ZERO_3, on
from tests.harness.meta import step_on_meta
from tests.harness.preferences import SIDES, PreferenceLM, Preferences, pair_of, uneven_pairs
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import loader_of, run

IPO = {"preference_loss": "ipo", "beta": 1.0}
SIMPO = {"preference_loss": "simpo", "beta": 2.0, "target_margin": 0.5, "token_loss_weight": 0.3}
REPORTED = ("loss", "preference", "chosen_reward", "rejected_reward", "margin", "accuracy")


def assert_reported(logged, stage, task, weights, pairs):
    expected = task.values(network_at(task, weights), pairs)
    for name in REPORTED + ("perplexity",) * (stage == "val"):
        assert logged[f"{stage}_{name}"] == pytest.approx(expected[name].item(), rel=1e-5, abs=1e-6), name


def assert_all_exact(layout, task):
    shards, held_out = uneven_pairs(layout.ranks), uneven_pairs(layout.ranks, seed=1)
    first = assert_exact(layout, task, shards, 2, validation=held_out)[0]
    for logged, weights, pairs in zip(first.updates, first.weights, windows_of(shards, 2), strict=False):
        assert_reported(logged, "train", task, weights, pairs)
    assert_reported(first.validations[0], "val", task, first.weights[-1], rows_of(held_out))
    scored = sum((pair[side]["labels"][1:] != -100).sum() for pair in rows_of(shards) for side in SIDES)
    assert first.updates[-1]["train_tokens_seen"] == scored


@on(*ENGINES, TENSOR, SEQUENCE)
def test_dpo_is_exact_on_packs(layout):
    assert_all_exact(layout, Preferences({"beta": 0.5, "token_loss_weight": 0.2}, is_packed=True))


@on(ONE_DEVICE, ZERO_2, ZERO_3, FSDP)
def test_ipo_is_exact_on_padded_rows(layout):
    assert_all_exact(layout, Preferences(IPO))


@on(ONE_DEVICE, DDP)
def test_simpo_is_exact_on_whole_logits(layout):
    task = Preferences(SIMPO)
    task.module_class = type("WholeLogits", (PreferenceLM,), {"output_head": lambda _: None})
    assert_all_exact(layout, task)


def test_packs_of_several_rows_pair_up_in_order():
    """Each side cuts its documents into rows elsewhere."""

    class Rows(Preferences):
        def collate(self, pairs):
            def rows(side, cut):
                packs = [Preferences.collate(self, part)[side] for part in (pairs[:cut], pairs[cut:])]
                packs = [{key: v[0] for key, v in p.items()} | {"attention_mask": p["labels"][0] < 99} for p in packs]
                return {k: torch.nn.utils.rnn.pad_sequence([p[k] for p in packs], True) for k in packs[0]}

            return {"chosen": rows("chosen", 1), "rejected": rows("rejected", 3)}

    rng = random.Random(0)
    assert_exact(ONE_DEVICE, Rows(is_packed=True), [[[pair_of(rng) for _ in range(4)] for _ in range(2)]], 1)


class OtherReference(Preferences):
    def reference(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return self.build().requires_grad_(False)

    def module(self):
        module, reference = super().module(), super().module()
        reference.net = self.reference()
        module.reference_model = lambda: reference
        return module

    def result(self, module):
        module.on_save_checkpoint(checkpoint := {})
        return checkpoint


@on(ONE_DEVICE, ZERO_3)
def test_a_given_reference_takes_the_place_of_the_starting_weights(layout):
    first = assert_exact(layout, OtherReference(is_packed=True), uneven_pairs(layout.ranks), 2)[0]
    assert not any("starting" in key for key in first.result)


class Unseeded(Preferences):
    """Only the first rank of the first run has the weights that the objective starts from."""

    def module_with(self, seed):
        module = self.module()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            module.net = self.build()
        return module


@on(ONE_DEVICE, DDP, ZERO_2, ZERO_3, FSDP)
def test_the_reference_is_the_start_also_after_a_resume(layout, tmp_path):
    """Where weights are sharded, so are the copies, although these are small."""
    task, shards = Unseeded(), uneven_pairs(layout.ranks)

    def script(stage, seed, path=None):
        def on_rank(trainer, rank):
            with patch("lit_loss.network.starting_weights._SPREAD_FROM", 0):
                module = task.module_with(seed + trainer.global_rank)
                return getattr(trainer, stage)(module, loader_of(map(task.collate, shards[rank])), ckpt_path=path)

        return on_rank

    options = {"accumulate_grad_batches": 2, "use_distributed_sampler": False}
    saving = {"callbacks": [ModelCheckpoint(tmp_path, "saved", every_n_train_steps=1)], "enable_checkpointing": True}
    first = run(layout, script("fit", 0), max_steps=1, **options, **saving)
    assert_updates(first, task, windows_of(shards, 2)[:1])
    resumed = run(layout, script("fit", 10, tmp_path / "saved.ckpt"), **options)
    assert_updates(resumed, task, windows_of(shards, 2)[1:])
    validated = run(layout, script("validate", 20, tmp_path / "saved.ckpt"), **options)[0].result[0]
    assert_reported(validated, "val", task, first[0].weights[1], rows_of(shards))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("is_packed", [True, False])
def test_a_step_reads_nothing_from_the_device(is_packed, is_training):
    task = replace(Preferences({"token_loss_weight": 0.5}), is_packed=is_packed)
    module = task.module()
    module.on_train_batch_start(None, 0)
    step_on_meta(module, task.collate(uneven_pairs(1)[0][0]), is_training=is_training)
