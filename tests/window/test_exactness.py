"""The promise: any split of a window gives the update of one process on one batch."""

import json
import random

import pytest

from tests.harness.exactness import FLOAT64, assert_exact, assert_updates, update_errors
from tests.harness.layouts import (
    DDP,
    DDP_3,
    ENGINES,
    EVERY_LAYOUT,
    ONE_DEVICE,
    STOCK_DDP,
    ZERO_2,
    ZERO_3,
    deepspeed_config,
    on,
)
from tests.harness.reference import windows_of
from tests.harness.runs import fit
from tests.harness.tasks import (
    REDUCTIONS,
    StockLM,
    Tokens,
    each_reduction,
    ragged_row,
    ragged_shards,
    row_of,
    weighted_row,
)


@on(*EVERY_LAYOUT)
@pytest.mark.parametrize("clip", [None, 0.1])
def test_ragged_rows_with_a_short_last_window_are_exact(layout, clip):
    for outcome in assert_exact(layout, Tokens(), ragged_shards(layout.ranks, 6), 4, clip=clip, epochs=2):
        assert outcome.global_step == 4  # so no window mixes two epochs
        assert outcome.engine_steps == (4 if layout.is_deepspeed else None)


@on(ONE_DEVICE, DDP, DDP_3)
@each_reduction
def test_float64_is_exact_to_1e_10(layout, options):
    shards = ragged_shards(layout.ranks, 6, make_row=weighted_row)
    task = Tokens(options=options | {"label_smoothing": 0.1, "z_loss": 0.01})
    assert_exact(layout, task, shards, 4, precision="64-true", tolerance=FLOAT64)


@on(ONE_DEVICE, DDP, ZERO_2, ZERO_3)
@each_reduction
def test_every_reduction_is_exact_with_weights_smoothing_and_padded_columns(layout, options):
    task = Tokens(options=options | {"label_smoothing": 0.1, "z_loss": 0.01}, columns=16)
    assert_exact(layout, task, ragged_shards(layout.ranks, 3, make_row=weighted_row), 2)


@on(ONE_DEVICE, DDP)
@each_reduction
def test_unshifted_labels_are_exact(layout, options):
    shards = ragged_shards(layout.ranks, 3, make_row=weighted_row)
    assert_exact(layout, Tokens(options=options, shift=False), shards, 2)


@on(*ENGINES, DDP_3)
@pytest.mark.parametrize("seed", range(6))
def test_a_random_split_is_exact(layout, seed):
    rng = random.Random(f"{layout.name} {seed}")
    options = rng.choice(REDUCTIONS)
    make_row = weighted_row if options["reduction"] == "group_mean" or rng.random() < 0.5 else ragged_row
    lengths = [rng.randint(1, 7)] + [rng.randint(0, 7) for _ in range(layout.ranks - 1)]
    rng.shuffle(lengths)
    shards = ragged_shards(layout.ranks, lengths, seed=seed, make_row=make_row)
    longest = max(shards, key=len)
    for shard in shards:
        if shard and shard is not longest and make_row is ragged_row:
            shard[rng.randrange(len(shard))] = [row_of(0, rng, prompt=3)]
    accumulation, clip = rng.randint(1, 5), rng.choice([None, 0.08])
    would_diverge = options["reduction"].endswith("sum") and not clip
    task = Tokens(options=options, learning_rate=0.2 if would_diverge else 2.0)
    assert_exact(layout, task, shards, accumulation, clip=clip)


@pytest.mark.parametrize("stage", range(4))
def test_a_json_config_that_holds_the_accumulation_and_clipping_is_exact(stage, tmp_path):
    config = {"zero_optimization": {"stage": stage, "reduce_bucket_size": 500, "allgather_bucket_size": 500}}
    path = tmp_path / "deepspeed.json"
    path.write_text(json.dumps(config | {"gradient_accumulation_steps": 4, "gradient_clipping": 0.1}))
    shards = ragged_shards(2, 6)
    assert_updates(fit(deepspeed_config(path), Tokens(), shards), Tokens(), windows_of(shards, 4), clip=0.1)


@on(ONE_DEVICE, STOCK_DDP)
def test_stock_lightning_fails_the_same_check(layout):
    task, shards = Tokens(StockLM), ragged_shards(layout.ranks, 6)
    with pytest.raises(AssertionError, match="<= 1e-05"):
        assert_exact(layout, task, shards, 4)
    outcome = fit(layout, task, shards, accumulate_grad_batches=4)[0]
    assert min(update_errors(outcome, task, windows_of(shards, 4))) > 0.1


@on(*ENGINES[1:])
def test_without_a_mixin_the_gradient_is_the_mean_over_real_microbatches(layout):
    class MeanOfMeans(Tokens):
        def objective(self, net, rows):
            return sum(Tokens.objective(self, net, [row]) for row in rows) / len(rows)

    shards = [[batch[:1] for batch in shard] for shard in ragged_shards(2, [7, 2])]
    assert_exact(layout, MeanOfMeans(StockLM), shards, 4)
