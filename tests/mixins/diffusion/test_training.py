"""The same rows get the same masks and the same update in any layout."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_loss import LossTerm
from tests.harness.diffusion import (
    Denoiser,
    Diffusion,
    NotesNoise,
    assert_exact_with_noise,
    left_padded,
    packed,
    right_padded,
    with_noise,
)
from tests.harness.exactness import FLOAT64, assert_updates
from tests.harness.layouts import DDP, DDP_3, ENGINES, EVERY_LAYOUT, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.reference import windows_of
from tests.harness.runs import fit, flat_weights, loader_of, run
from tests.harness.tasks import (
    REDUCTIONS,
    VOCAB,
    each_reduction,
    pad,
    ragged_row,
    ragged_shards,
    row_of,
    shards_with,
    weighted_row,
)

CANVAS = {"canvas_length": 13, "end_token_id": 2}
VARIANTS = {
    "count": {},
    "linear": {"estimator": "time"},
    "cosine": {"estimator": "time", "schedule": "cosine"},
    "polynomial": {"estimator": "time", "schedule": "polynomial"},
    "discrete": {"estimator": "discrete", "time_steps": 4},
    "blocks": {"block_size": 3},
    "shift": {"shift_logits": True},
    "canvas": CANVAS,
    "whole_blocks": {"block_size": 4, "end_token_id": 3},
    "flat": {"biased_flat_weights": True},
    "all": {"block_size": 4, "shift_logits": True, "estimator": "time", "label_smoothing": 0.1, "z_loss": 0.01}
    | CANVAS,
}
each_variant = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


def row_with_gaps(rng):
    """It may have no prompt, several answers, and context after the last."""
    row = row_of(rng.choice([2, 3, 7, 12]), rng, prompt=rng.randint(0, 2))
    return row | {"labels": row["labels"].masked_fill(torch.tensor([rng.random() < 0.2 for _ in row["labels"]]), -100)}


@on(*EVERY_LAYOUT)
@pytest.mark.parametrize("options", [{}, VARIANTS["all"]], ids=["plain", "all"])
def test_uneven_ranks_with_a_short_window_are_exact(layout, options):
    shards = ragged_shards(layout.ranks, [6, 3, 0])
    assert_exact_with_noise(layout, Diffusion(options, is_timed=True), shards, 4, epochs=2)


@on(ONE_DEVICE, DDP)
@each_variant
@pytest.mark.parametrize("collate", [right_padded, left_padded, packed])
def test_every_variant_is_exact_to_1e_10_however_rows_are_padded_or_packed(layout, options, collate):
    task, shards = Diffusion(options, collate, is_timed=True), ragged_shards(layout.ranks, 4, make_row=row_with_gaps)
    assert_exact_with_noise(layout, task, shards, 2, precision="64-true", tolerance=FLOAT64)


@on(ONE_DEVICE, ZERO_2)
@each_reduction
def test_every_reduction_goes_by_document(layout, options):
    task = Diffusion(options | {"block_size": 3} | CANVAS, packed, learning_rate=0.5)
    assert_exact_with_noise(layout, task, ragged_shards(layout.ranks, 2, make_row=weighted_row), 2)


@on(*ENGINES, DDP_3)
@pytest.mark.parametrize("seed", range(4))
def test_a_random_split_is_exact(layout, seed):
    rng = random.Random(f"{layout.name} {seed}")
    options = rng.choice(list(VARIANTS.values())) | rng.choice(REDUCTIONS) | {"seed": seed}
    lengths = [rng.randint(2, 6)] + [rng.randint(0, 6) for _ in range(layout.ranks - 1)]
    rng.shuffle(lengths)
    has_ids, pool = rng.random() < 0.5, [ragged_row(rng) for _ in range(6)]

    def make_row(rng):  # copies that differ in weight or group alone, and ids that differing rows share
        row = rng.choice(pool) | {"token_scales": torch.tensor(rng.choice([1.0, 2.0]))}
        row |= {"group_id": torch.tensor(rng.randrange(3))}
        return row | ({"sample_id": torch.tensor(rng.randrange(8))} if has_ids else {})

    task = Diffusion(options | {"estimator": "count", "time_steps": None}, rng.choice([left_padded, packed]))
    shards = ragged_shards(layout.ranks, lengths, seed=seed, make_row=make_row)
    assert_exact_with_noise(layout, replace(task, learning_rate=4.0), shards, rng.randint(1, 4), clip=0.1)


@pytest.mark.parametrize(("mask_id", "vocab_size"), [(0, 12), (5, 12), (11, 12), (14, 12), (15, 16)])
def test_the_mask_id_and_padded_columns_are_out_of_the_softmax_wherever_it_lies(mask_id, vocab_size):
    def make_row(rng):
        return {key: values + (values >= mask_id) for key, values in ragged_row(rng).items()}

    task = Diffusion({"mask_token_id": mask_id, "vocab_size": vocab_size, "label_smoothing": 0.1})
    assert_exact_with_noise(ONE_DEVICE, task, ragged_shards(1, 2, make_row=make_row), 2)


@on(ONE_DEVICE, DDP, ZERO_3)
def test_microbatches_with_nothing_to_mask_take_no_stratum(layout):
    shards = shards_with([5, 0, 7, 0], [0, 0, 3])[: layout.ranks]
    task = Diffusion(module_class=NotesNoise)
    assert_exact_with_noise(layout, task, shards, 4)
    rows = [row for row in windows_of(shards, 4)[0] if (row["labels"] != -100).any()]
    assert_updates(fit(layout, task, shards, accumulate_grad_batches=4), task, with_noise(task, [rows]))


def masks_by_row(layout, shards, accumulation, task=None, **arguments):
    """The masked positions of each row, in the order of ``shards``. Each microbatch is one row."""
    task = replace(task or Diffusion(), module_class=NotesNoise)
    outcomes = fit(layout, task, shards, accumulate_grad_batches=accumulation, **arguments)
    return [
        tuple(mask.nonzero()[:, 0].tolist()) for outcome in outcomes for masks, _ in outcome.result for mask in masks
    ]


def test_each_row_has_the_same_mask_in_any_layout_and_another_than_its_neighbours():
    rng = random.Random(0)
    rows = [row_of(16, rng, prompt=3) for _ in range(8)]
    masks = masks_by_row(ONE_DEVICE, [[rows]], 1)
    assert masks_by_row(DDP, [[rows[:2], rows[2:4]], [rows[4:6], rows[6:]]], 2) == masks
    assert masks_by_row(ONE_DEVICE, [[[row] for row in rows]], 8) == masks
    assert sorted((len(mask) - 1) // 2 for mask in masks) == list(range(8))  # one in each stratum, across the ranks
    assert min(map(min, masks)) == 3


def test_masks_change_with_the_seed_and_the_update_and_between_copies():
    shards = [[[row_of(30, random.Random(0))] * 2]]
    masks = [m for seed in (0, 1) for m in masks_by_row(ONE_DEVICE, shards, 1, Diffusion({"seed": seed}), max_epochs=2)]
    assert len(set(masks)) == 8
    assert not any(set(first) < set(second) for first, second in itertools.permutations(masks[:2]) if len(second) < 25)


def test_sample_id_takes_the_place_of_the_content():
    def masks(seed, ids):
        rng = random.Random(seed)
        return masks_by_row(ONE_DEVICE, [[[row_of(20, rng) | {"sample_id": torch.tensor(i)} for i in ids]]], 1)

    assert masks(0, [4, 2**40, -1]) == masks(1, [4, 2**40, -1]) != masks(0, [5, 6, 7])


def test_padding_without_an_attention_mask_changes_no_mask_and_is_warned_of():
    (rows,) = windows_of(shards_with([3, 9, 6]), 3)
    masks = masks_by_row(ONE_DEVICE, [[rows]], 1)
    assert masks_by_row(ONE_DEVICE, [[rows]], 1, Diffusion(collate=pad)) == masks
    assert fit(ONE_DEVICE, Diffusion(collate=pad), [[rows]])[0].warned("no `attention_mask`")


@on(ONE_DEVICE, DDP, ZERO_3)
def test_a_resumed_run_draws_the_noise_of_an_unbroken_one(layout, tmp_path):
    task, shards = Diffusion({"block_size": 4}), ragged_shards(layout.ranks, 4)
    saves = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]}
    unbroken = fit(layout, task, shards, accumulate_grad_batches=2, max_epochs=2, **saves)[0]

    def resume(trainer, rank):
        trainer.fit(task.module(), loader_of(map(task.collate, shards[rank])), ckpt_path=tmp_path / "epoch=0.ckpt")

    resumed = run(layout, resume, accumulate_grad_batches=2, max_epochs=2, use_distributed_sampler=False)[0]
    torch.testing.assert_close(resumed.weights, unbroken.weights[2:], rtol=0, atol=1e-6)


def test_no_global_generator_is_read_or_moved():
    def script(trainer, _):
        module, batches = Diffusion().module(), list(map(right_padded, ragged_shards(1, 2)[0]))
        before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        trainer.fit(module, iter(batches), [iter(batches)])  # a DataLoader would draw a seed of its own
        module.log_likelihood(**batches[0], draws=2)
        ids = module.generate(torch.tensor([[1]]), max_new_tokens=9)
        assert before == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
        return flat_weights(module).tolist(), ids.tolist(), trainer.callback_metrics["val_loss"]

    results = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        results.append(run(ONE_DEVICE, script)[0].result)
    assert results[0] == results[1]


class Uniform(NotesNoise):
    def denoise(self, noised_ids, mask_rate, batch):
        return 0 * super().denoise(noised_ids, mask_rate, batch)


def test_a_uniform_model_scores_ln_v_on_every_draw():
    (outcome,) = fit(ONE_DEVICE, Diffusion(module_class=Uniform), ragged_shards(1, 8))
    assert [update["train_loss"] for update in outcome.updates] == pytest.approx([math.log(VOCAB)] * 8, rel=1e-6)


def test_the_time_form_counts_the_positions_that_may_be_masked_even_when_none_is():
    task = Diffusion({"estimator": "time", "biased_rate_range": (0.25, 0.25)}, module_class=Uniform)
    (outcome,) = fit(ONE_DEVICE, task, shards_with([8] * 40))
    masked = [int(masks.sum()) for masks, _ in outcome.result]
    losses = dict(zip(masked, (update["train_loss"] for update in outcome.updates), strict=True))
    assert (losses[3], losses[0]) == (pytest.approx(1.5 * math.log(VOCAB)), 0)
    assert [update["train_tokens_seen"] for update in outcome.updates] == list(range(8, 321, 8))


@pytest.mark.parametrize(("options", "count"), [({}, 8), ({"canvas_length": 8, "end_token_id": 0}, 16)])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_the_count_is_the_answers_or_the_canvas_and_never_the_longest_row(options, count, microbatches):
    (rows,) = windows_of(shards_with([2, 6]), 2)
    shards = [[rows]] if microbatches == 1 else [[rows[:1], rows[1:]]]
    (outcome,) = fit(ONE_DEVICE, Diffusion(options), shards, accumulate_grad_batches=microbatches)
    assert outcome.updates[0]["train_tokens_seen"] == count


@pytest.mark.parametrize("split", [[[0, 1], [2]], [[0, 2], [1]]], ids=str)
def test_each_of_ten_tokens_weighs_a_tenth_wherever_the_long_row_goes(split):
    (rows,) = windows_of(shards_with([1, 1, 8]), 3)
    assert_exact_with_noise(ONE_DEVICE, Diffusion(), [[[rows[i] for i in batch] for batch in split]], 2)


@pytest.mark.parametrize("estimator", ["count", "time"])
def test_a_biased_range_keeps_training_to_those_rates(estimator):
    task = Diffusion({"estimator": estimator, "biased_rate_range": (0.3, 0.8)})
    rng = random.Random(0)
    (rows,) = with_noise(task, [[row_of(40, rng) for _ in range(50)]])
    rates = sorted((row["masked"].sum() / 40 if estimator == "count" else row["rates"][0]).item() for row in rows)
    assert rates == pytest.approx(torch.linspace(0.305, 0.795, 50).tolist(), abs=0.03)


@on(ONE_DEVICE, DDP)
def test_a_users_own_hooks_batches_and_terms_need_no_care(layout):
    class Own(Denoiser):
        def token_batch(self, batch):
            return dict(zip(("input_ids", "labels", "attention_mask"), batch, strict=True))

        def prepare_window(self, microbatches, window):  # without super()
            return [batch[::-1] for batch in microbatches]

        def loss_counts(self, batch):
            return super().loss_counts(batch) | {"extra": len(batch[0])}

        def loss_terms(self, batch):
            return super().loss_terms(batch) | {"extra": LossTerm(0 * self.net.head.bias.sum(), len(batch[0]))}

    shards = ragged_shards(layout.ranks, [4, 3])
    own = Diffusion(collate=lambda rows: tuple(right_padded(rows).values())[::-1], module_class=Own)
    assert_exact_with_noise(layout, own, shards, 2)


def test_outside_a_trainer_each_training_call_is_a_window():
    task, (rows,) = Diffusion(), windows_of(ragged_shards(1, 3), 3)
    module = task.module()
    expected = [task.objective(task.network().double(), window).item() for window in with_noise(task, [rows] * 2)]
    assert [module.training_step(right_padded(rows)).item() for _ in range(2)] == pytest.approx(expected, rel=1e-5)


@on(ONE_DEVICE, DDP)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bfloat16_gets_the_same_noise_and_differs_by_rounding_alone(layout, precision):
    task, shards = Diffusion(VARIANTS["all"], is_timed=True, learning_rate=8.0), ragged_shards(layout.ranks, 3)
    assert_exact_with_noise(layout, task, shards, 4, precision=precision, tolerance=3e-2)


@pytest.mark.parametrize("options", [{}, VARIANTS["all"]], ids=["plain", "all"])
def test_a_compiled_module_is_exact(options):
    class Compiled(Diffusion):
        def module(self):
            module = super().module()
            return module if self.module_class is NotesNoise else torch.compile(module, backend="aot_eager")

    torch.compiler.reset()
    shards = ragged_shards(1, 3)
    assert_exact_with_noise(ONE_DEVICE, Compiled(options), shards, 2)
