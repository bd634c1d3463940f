"""The promise under FSDP2, tensor parallelism and sequence parallelism, alone and together."""

import random

import pytest
from lightning.pytorch.plugins import DoublePrecision

from tests.harness.diffusion import assert_exact_with_noise, left_padded, packed, right_padded
from tests.harness.exactness import FLOAT32, FLOAT64, assert_exact
from tests.harness.layouts import DATA_SEQUENCE, DATA_TENSOR, FSDP, MODEL_PARALLEL, ONE_DEVICE, SEQUENCE, TENSOR, on
from tests.harness.parallel import Fused, FusedDiffusion, ShippedDiffusion, ShippedTokens
from tests.harness.reference import network_at, rows_of
from tests.harness.runs import evaluate
from tests.harness.tasks import REDUCTIONS, each_reduction, pad, ragged_row, ragged_shards, row_of, weighted_row

PENALTIES = {"label_smoothing": 0.1, "z_loss": 0.01}
BLOCKS = {"block_size": 3, "shift_logits": True, "canvas_length": 12, "end_token_id": 0}


def assert_validated(outcomes, task, shards):
    """The last validation is that of the last weights on all the rows at once."""
    net, rows = network_at(task, outcomes[0].weights[-1]), rows_of(shards)
    for outcome in outcomes:
        assert outcome.validations[-1]["val_loss"] == pytest.approx(task.objective(net, rows).item(), rel=FLOAT32)
        assert outcome.validations[-1]["val_perplexity"] == pytest.approx(task.perplexity(net, rows), rel=FLOAT32)


@on(*MODEL_PARALLEL)
@pytest.mark.parametrize(("clip", "collate"), [(None, packed), (0.2, left_padded)])
def test_the_shipped_transformer_trains_and_validates_exactly(layout, clip, collate):
    task, shards = ShippedTokens(collate=collate), ragged_shards(layout.ranks, [3, 1])
    assert_validated(assert_exact(layout, task, shards, 2, clip=clip, validation=shards), task, shards)


@on(*MODEL_PARALLEL)
@pytest.mark.parametrize(("clip", "options", "collate"), [(None, {}, right_padded), (0.2, BLOCKS, packed)])
def test_the_shipped_denoiser_trains_exactly(layout, clip, options, collate):
    shards = ragged_shards(layout.ranks, [3, 1])
    assert_exact_with_noise(layout, ShippedDiffusion(options, collate), shards, 2, clip=clip)


@on(*MODEL_PARALLEL)
@pytest.mark.parametrize("options", [{}, BLOCKS], ids=["plain", "blocks"])
def test_diffusion_validates_to_the_enumerated_bound(layout, options):
    options = options | {"eval_draws": 6} | ({"canvas_length": 2} if options else {})
    task, rng = FusedDiffusion(options, packed, is_timed=False), random.Random(0)
    shards = ragged_shards(layout.ranks, [2, 1], make_row=lambda _: row_of(rng.randint(1, 2), rng, prompt=2))
    net, rows = network_at(task), rows_of(shards)
    targets = sum(len(block) for row in rows for block in task.blocks(task.on_canvas(row)))
    expected = sum(task.nelbo(net, row).item() for row in rows) / targets
    for outcome in evaluate(layout, task, shards):
        assert outcome.result["val_loss"] == pytest.approx(expected, rel=FLOAT32)


@on(ONE_DEVICE, FSDP, TENSOR, SEQUENCE)
@each_reduction
def test_every_reduction_is_exact_in_float64(layout, options):
    task, shards = Fused(options=options | PENALTIES, columns=32), ragged_shards(layout.ranks, 3, make_row=weighted_row)
    assert_exact(layout, task, shards, 2, plugins=[DoublePrecision()], tolerance=FLOAT64)


@on(TENSOR, SEQUENCE)
@pytest.mark.parametrize("options", [REDUCTIONS[1], REDUCTIONS[3]], ids=lambda options: options["reduction"])
def test_full_logits_are_exact_too(layout, options):
    task = Fused(options=options | PENALTIES | {"fused_head": False})
    shards = ragged_shards(layout.ranks, 2, make_row=weighted_row)
    assert_validated(assert_exact(layout, task, shards, 2, validation=shards), task, shards)


@on(ONE_DEVICE, TENSOR, SEQUENCE)
@pytest.mark.parametrize(
    "options",
    [
        {"estimator": "time", "reduction": "sequence_mean"},
        {"mask_token_id": 11, "vocab_size": 14, "reduction": "group_mean"} | PENALTIES,
        {"mask_token_id": 11, "vocab_size": 14, "fused_head": False} | PENALTIES | BLOCKS,
    ],
    ids=["time", "mask_inside", "full_logits"],
)
def test_a_timed_denoiser_is_exact(layout, options):
    shards = ragged_shards(layout.ranks, 2, make_row=weighted_row)
    assert_exact_with_noise(layout, FusedDiffusion(options, packed), shards, 2)


@on(DATA_TENSOR, DATA_SEQUENCE)
@pytest.mark.parametrize("seed", range(3))
def test_a_random_split_is_exact(layout, seed):
    rng = random.Random(f"{layout.name} {seed}")
    lengths = rng.sample([rng.randint(2, 4), seed], 2)
    shards = ragged_shards(2, lengths, seed=seed, make_row=ragged_row)
    task = Fused(options=rng.choice(REDUCTIONS[:2]), columns=rng.choice([12, 13, 32]))
    assert_exact(layout, task, shards, rng.randint(1, 3), clip=rng.choice([None, 0.08]))


@on(SEQUENCE, DATA_SEQUENCE)
def test_rows_that_are_shorter_than_their_slices_are_exact(layout):
    rng = random.Random(0)
    shards = [[[row_of(0, rng)], [row_of(1, rng)], [row_of(2, rng)]] for _ in range(layout.ranks)]
    assert_exact(layout, ShippedTokens(collate=pad), shards, 3)
