"""A loss over the whole window gives the update and the reports of one big batch."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lit_loss import TokenLossMixin, WindowLossMixin
from lit_loss.functional import contrastive_loss
from tests.harness.coupled import CLIP, CaptioningCLIP, Contrastive, pair_row
from tests.harness.exactness import FLOAT64, SKIPPED, assert_exact, assert_updates, update_errors
from tests.harness.layouts import DDP, DDP_3, ENGINES, OFFLOAD, ONE_DEVICE, SEQUENCE, ZERO_2, ZERO_3, on
from tests.harness.meta import step_on_meta
from tests.harness.precision import BFLOAT16, FLOAT16, scaled_float16
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import assert_all_raise, evaluate, fit, run
from tests.harness.tasks import VOCAB, TaskModule, Tokens, pad, ragged_shards


def pairs(ranks, microbatches, seed=1):
    return ragged_shards(ranks, microbatches, seed=seed, make_row=pair_row)


def numbered_rows(count):
    rng = random.Random(0)
    return [pair_row(rng) | {"number": torch.tensor(number)} for number in range(count)]


@on(*ENGINES, DDP_3, *OFFLOAD)
def test_it_is_exact_with_an_ordinary_term_on_uneven_ranks(layout):
    # The second window has a rank that ends inside it, and the third a rank without any data.
    task, shards, held_out = Contrastive(CaptioningCLIP), pairs(layout.ranks, [8, 4, 5]), pairs(layout.ranks, [3, 1, 0])
    outcomes = assert_exact(layout, task, shards, 3, validation=held_out)
    expected = task.objective(network_at(task, outcomes[0].weights[-1]), rows_of(held_out)).item()
    assert [outcome.validations[0]["val_loss"] for outcome in outcomes] == pytest.approx([expected] * len(outcomes))


class Counting(CLIP):
    def row_features(self, batch):
        self.seen.append(torch.is_grad_enabled())
        return super().row_features(batch)


@on(ONE_DEVICE, DDP)
@pytest.mark.parametrize(("accumulation", "passes"), [(1, [True] * 3), (3, [False] * 2 + [True] * 3)])
def test_a_windows_first_microbatch_runs_only_once(layout, accumulation, passes):
    rows = numbered_rows(18)
    shards = [[rows[i : i + 3] for i in range(start, start + 9, 3)] for start in (0, 9)[: layout.ranks]]
    outcomes = assert_exact(layout, Contrastive(Counting), shards, accumulation, clip=0.05)
    assert outcomes[0].result == passes


class Noisy(CLIP):
    """Draws from every global generator, in a transfer hook and in the features, and notes what it drew."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch["image"] += torch.randn_like(batch["image"]) + random.random()
        return batch

    def on_train_batch_start(self, *_):
        torch.rand(3)

    def row_features(self, batch):
        batch = batch | {"text": F.dropout(batch["text"], 0.3) + np.random.rand()}
        if torch.is_grad_enabled() and not self.is_filler:
            self.seen.append([dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)])
        return super().row_features(batch)


@on(ONE_DEVICE, DDP)
def test_both_passes_draw_the_same_random_numbers_and_no_others_do(layout):
    row = pairs(1, 1)[0][0][0]
    shards = [[[row, row] for _ in range(count)] for count in [6, 4][: layout.ranks]]
    # Rows that differ only by noise have gradients that nearly cancel, which for some draws is too much for float32.
    task = Contrastive(Noisy, learning_rate=6.0)
    outcomes = fit(layout, task, shards, accumulate_grad_batches=3, precision="64-true")
    drawn = [outcome.result for outcome in outcomes]
    assert_updates(outcomes, task, windows_of(drawn, 3), tolerance=FLOAT64)
    assert len({row["image"][0].item() for row in rows_of(drawn[:1])}) == 12


class Captioner(WindowLossMixin, TokenLossMixin, TaskModule):
    def __init__(self, task):
        super().__init__(task, shift=True, vocab_size=VOCAB)

    def forward(self, input_ids):
        return self.net(input_ids)

    def row_features(self, batch):
        return {"first": self(batch["input_ids"])[:, 0]}

    def window_loss(self, features):
        return features["first"].var(0, correction=0).sum()


@dataclass
class Spread(Tokens):
    def objective(self, net, rows):
        return super().objective(net, rows) + net(pad(rows)["input_ids"])[:, 0].var(0, correction=0).sum()


@on(DDP)
def test_it_adds_to_another_mixin(layout):
    logged = assert_exact(layout, Spread(Captioner), ragged_shards(2, [4, 3]), 2)[0].updates[0]
    assert logged["train_loss"] == pytest.approx(logged["train_window_loss"] + logged["train_tokens"])


@on(ONE_DEVICE, DDP)
def test_float16_scales_the_kept_gradients_once(layout):
    task, shards = Contrastive(), pairs(layout.ranks, [6, 4])
    outcomes = fit(layout, task, shards, accumulate_grad_batches=3, plugins=scaled_float16(2.0**10))
    assert max(update_errors(outcomes[0], task, windows_of(shards, 3))) < FLOAT16


@on(ZERO_2)
def test_half_precision_weights(layout):
    task, shards = Contrastive(), pairs(layout.ranks, [3, 2])
    outcomes = fit(layout, task, shards, accumulate_grad_batches=3, precision="bf16-true")
    assert max(update_errors(outcomes[0], task, windows_of(shards, 3))) < BFLOAT16


class Compiled(Contrastive):
    def module(self):
        return torch.compile(super().module(), backend="aot_eager")


def test_a_compiled_module_compiles_its_features_in_both_passes():
    class Watched(CLIP):
        def row_features(self, batch):
            return super().row_features(batch) | {
                "is_compiled": batch["has_caption"] * 0 + torch.compiler.is_compiling()
            }

        def window_loss(self, features):
            assert features["is_compiled"].all()
            return super().window_loss(features)

    rows = numbered_rows(8)
    assert_exact(ONE_DEVICE, Compiled(Watched), [[rows[i : i + 2] for i in range(0, 8, 2)]], 2)


def test_buffers_metrics_and_logs_move_once_for_each_microbatch():
    class Normalizing(CLIP):
        def __init__(self, task):
            super().__init__(task)
            self.norm, self.rows = nn.BatchNorm1d(4, affine=False), SumMetric()
            self.register_buffer("expanded", torch.tensor(0.5).expand(4))

        def row_features(self, batch):
            self.rows.update(len(batch["image"]))
            self.log("passes", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            return super().row_features(batch | {"image": self.norm(batch["image"])})

        def on_train_end(self):
            self.seen = self.norm.running_mean, self.rows.compute(), self.trainer.callback_metrics["passes"]

    rows = numbered_rows(12)
    batches, expected = [rows[i : i + 3] for i in range(0, 12, 3)], nn.BatchNorm1d(4)
    for batch in batches:
        expected(pad(batch)["image"])
    mean, counted, passes = fit(ONE_DEVICE, Contrastive(Normalizing), [batches], accumulate_grad_batches=4)[0].result
    assert torch.equal(mean, expected.running_mean)
    assert (counted, passes) == (12, 4)


class Ordered(CLIP):
    """Its loss depends on the order of the rows, and it logs."""

    def row_features(self, batch):
        return super().row_features(batch) | {"number": batch["number"]}

    def window_loss(self, features):
        self.seen.append(features["number"].tolist())
        self.log("rows", float(len(features["number"])))
        return super().window_loss(features)


class Indexed(Ordered):
    def row_features(self, batch):
        return super().row_features(batch) | {"row_index": batch["number"]}


@on(ONE_DEVICE, DDP_3)
@pytest.mark.parametrize("size", [None, 5])
def test_a_loaders_rows_come_back_in_the_datas_order(layout, size):
    task, rows = Contrastive(Ordered, {"evaluation_group_size": size}), numbered_rows(17)

    def script(trainer, rank):
        trainer.fit(module := task.module(), DataLoader(rows, 6 // layout.ranks), DataLoader(rows, 2))
        return module.seen

    outcomes = run(layout, script, accumulate_grad_batches=2)
    assert_updates(outcomes, task, [rows[:12], rows[12:]])
    groups = [rows[i : i + (size or 17)] for i in range(0, 17, size or 17)]
    assert outcomes[-1].result == [[row["number"].item() for row in part] for part in (rows[:12], rows[12:], *groups)]
    net = network_at(task, outcomes[0].weights[-1])
    expected = sum(task.objective(net, group).item() * len(group) for group in groups) / 17
    assert outcomes[0].validations[0]["val_loss"] == pytest.approx(expected)
    assert outcomes[0].validations[0]["rows"] == 17 / len(groups)
    assert [value for _, value in outcomes[0].logged["rows"]][:2] == [12, 5]


@on(DDP)
def test_groups_need_an_index_where_the_order_is_lost(layout):
    rows, options = numbered_rows(9), {"evaluation_group_size": 4}
    shards = [[rows[6:], rows[:2]], [rows[2:6]]]
    outcomes = evaluate(layout, Contrastive(Ordered, options), shards, may_fail=True)
    assert_all_raise(outcomes, ValueError, "data's order", "row_index")
    task = Contrastive(Indexed, options)
    expected = sum(task.objective(network_at(task), rows[i : i + 4]) * len(rows[i : i + 4]) for i in (0, 4, 8)) / 9
    assert evaluate(layout, task, shards, stage="test")[1].result["test_loss"] == pytest.approx(expected.item())


@on(ONE_DEVICE, DDP)
@pytest.mark.parametrize("change", [lambda rows: rows.repeat(2, 1), lambda rows: rows[:-1]], ids=["more", "fewer"])
def test_groups_need_an_index_where_the_features_have_other_rows_than_the_batch(layout, change):
    class Changing(CLIP):
        def row_features(self, batch):
            return {key: change(values) for key, values in super().row_features(batch).items()}

    module, rows = Contrastive(Changing, {"evaluation_group_size": 2}).module(), numbered_rows(8)
    outcomes = run(layout, lambda trainer, _: trainer.validate(module, DataLoader(rows, 8)), may_fail=True)
    assert_all_raise(outcomes, ValueError, "data's order", "row_index")


def test_the_sources_of_a_mix_are_scored_alone_and_as_one_set():
    task, rows = Contrastive(), numbered_rows(9)
    loaders = [DataLoader(rows[:4], 3), DataLoader(rows[4:], 3)]
    loaders[0].source_name, loaders[1].source_name = "a", "b"
    logged = run(ONE_DEVICE, lambda trainer, _: trainer.validate(task.module(), loaders, verbose=False))[0].validations
    for name, part in {"val_loss/a": rows[:4], "val_loss/b": rows[4:], "val_loss": rows}.items():
        assert logged[0][name] == pytest.approx(task.objective(network_at(task), part).item())


class Filtering(CLIP):
    def row_features(self, batch):
        return {key: values[batch["has_caption"]] for key, values in super().row_features(batch).items()}


@on(DDP)
def test_rows_may_be_left_out_and_a_window_without_any_is_skipped(layout):
    shards = pairs(2, [6, 5], seed=3)
    for row in rows_of([shard[2:4] for shard in shards]) + shards[0][0]:
        row["has_caption"] = torch.tensor(False)
    outcomes = fit(layout, Contrastive(Filtering), shards, accumulate_grad_batches=2)
    windows = [[row for row in rows if row["has_caption"]] or SKIPPED for rows in windows_of(shards, 2)]
    assert_updates(outcomes, Contrastive(), windows)
    assert outcomes[0].warned("is empty")


@on(DDP)
def test_a_window_that_is_not_finite_is_skipped(layout):
    task, shards = Contrastive(options={"on_nonfinite": "skip"}), pairs(2, 4)
    shards[1][1][0]["image"][0] = torch.nan
    assert_updates(fit(layout, task, shards, accumulate_grad_batches=2), task, [SKIPPED, windows_of(shards, 2)[1]])


def own_generator(module, batch, features):
    module.generator = getattr(module, "generator", None) or torch.Generator()
    return features | {"text": features["text"] + 0.01 * torch.rand(3, generator=module.generator)}


FAULTS = {
    "changed": (own_generator, ValueError, "another 'text' when it ran on the same microbatch again"),
    "no mapping": (lambda _, __, features: features["text"], TypeError, "tensors by name"),
    "scalar": (lambda m, _, features: features | {"t": m.net.log_scale[0]}, TypeError, "use them in `window_loss`"),
    "rows": (lambda _, __, f: f | {"text": f["text"].repeat(2, 1)}, ValueError, "same number of rows"),
    "width": (lambda _, __, f: f | {"text": f["text"][:, :2]}, ValueError, "pad it to a fixed length"),
    "keys": (lambda _, __, f: f | {"more": f["text"]}, ValueError, "every key each time"),
}


@on(DDP)
@pytest.mark.parametrize("fault", FAULTS)
def test_bad_features_on_one_rank_raise_on_all(layout, fault):
    spoil, kind, text = FAULTS[fault]

    class Faulty(CLIP):
        def row_features(self, batch):
            features = super().row_features(batch)
            return spoil(self, batch, features) if self.global_rank == 1 else features

    outcomes = fit(layout, Contrastive(Faulty), pairs(2, 2), accumulate_grad_batches=2, may_fail=True)
    assert_all_raise(outcomes, kind, text)
    assert not outcomes[0].updates


@on(DDP)
def test_a_step_that_leaves_the_loss_out_on_one_rank_raises_on_all(layout):
    class Skipping(CLIP):
        def training_step(self, batch):
            return None if self.global_rank == 1 else self.normalized_loss({})

    outcomes = fit(layout, Contrastive(Skipping), pairs(2, 2), accumulate_grad_batches=2, may_fail=True)
    assert_all_raise(outcomes, RuntimeError, "must return the result of `normalized_loss")


def test_a_call_whose_result_is_not_trained_on_does_not_take_the_loss_away():
    class Peeking(CLIP):
        has_graph = False

        def training_step(self, batch):
            with torch.set_grad_enabled(self.has_graph):
                self.normalized_loss({})
            return self.normalized_loss({}) + 0 * self.net.log_scale.sum()

    assert_exact(ONE_DEVICE, Contrastive(Peeking), pairs(1, 3), 3)
    Peeking.has_graph = True
    outcomes = fit(ONE_DEVICE, Contrastive(Peeking), pairs(1, 3), accumulate_grad_batches=3, may_fail=True)
    assert_all_raise(outcomes, RuntimeError, "`with_window_loss=True`")


@on(ZERO_3)
def test_the_loss_may_read_a_weight_whose_layer_never_runs(layout):
    class Reading(CLIP):
        def window_loss(self, features):
            mixed = F.linear(features["image"], self.net.mix.weight, self.net.mix.bias)
            return contrastive_loss(mixed, features["text"], scale=self.net.log_scale.exp(), symmetric=True)

    assert_exact(layout, Contrastive(Reading), pairs(2, 6), 3, validation=pairs(2, 2), num_sanity_val_steps=2)


@on(SEQUENCE)
def test_slices_of_rows_are_refused(layout):
    outcomes = fit(layout, Spread(Captioner), ragged_shards(1, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, "whole rows", "sequence_parallel_size")


def test_outside_a_trainer_a_step_gives_the_loss_of_its_batch():
    task, rows = Contrastive(CaptioningCLIP), numbered_rows(5)
    assert task.module().training_step(pad(rows)).item() == pytest.approx(task.objective(network_at(task), rows).item())


def test_a_step_reads_nothing_from_the_device():
    step_on_meta(Contrastive().module(), pad(numbered_rows(3)), is_training=True)


def test_kept_features_do_not_hold_on_to_what_they_were_cut_from():
    alive = []

    class Cutting(CLIP):
        def row_features(self, batch):
            wide = super().row_features(batch)["text"].repeat(1, 100)
            alive.append(torch.multiprocessing.reductions.StorageWeakRef(wide.untyped_storage()))
            self.seen.append(sum(not storage.expired() for storage in alive))
            return {"image": wide[:, :3], "text": wide[:, 3:6]}

    assert max(fit(ONE_DEVICE, Contrastive(Cutting), pairs(1, 5), accumulate_grad_batches=5)[0].result) == 1
