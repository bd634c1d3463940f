"""The harness on real GPUs and NCCL, with two of them if there are two. Select these with ``-m gpu``."""

from dataclasses import replace

import pytest
import torch

from tests.harness.diffusion import Diffusion, assert_exact_with_noise, packed
from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.layouts import DDP, FSDP, OFFLOAD, ONE_DEVICE, SEQUENCE, TENSOR, ZERO, on
from tests.harness.parallel import Fused, FusedLM, ShippedDiffusion, ShippedTokens
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import evaluate, fit
from tests.harness.tasks import LM, Tokens, each_reduction, ragged_shards, weighted_row

pytestmark = pytest.mark.gpu

GPUS = 2 if torch.cuda.device_count() > 1 else 1
ONE_GPU = replace(ONE_DEVICE, accelerator="cuda")
LAYOUTS = (ONE_GPU, *(replace(layout, accelerator="cuda", ranks=GPUS) for layout in (DDP, *ZERO, *OFFLOAD, FSDP)))
SHARING_ROWS = [replace(layout, accelerator="cuda") for layout in (TENSOR, SEQUENCE) if GPUS > 1]


@on(*LAYOUTS)
@pytest.mark.parametrize("clip", [None, 0.1])
def test_uneven_ranks_with_a_short_window_are_exact(layout, clip):
    shards = ragged_shards(layout.ranks, [6, 3])
    assert_exact(layout, Tokens(), shards, 4, clip=clip, epochs=2, validation=shards)


@on(*LAYOUTS[:2])
@each_reduction
def test_every_reduction_is_exact(layout, options):
    assert_exact(layout, Tokens(options=options), ragged_shards(layout.ranks, 3, make_row=weighted_row), 2)


@on(*LAYOUTS)
def test_bfloat16_differs_by_rounding_alone(layout):
    task, shards = Tokens(learning_rate=8.0), ragged_shards(layout.ranks, [3, 2])
    outcomes = fit(layout, task, shards, accumulate_grad_batches=4, precision="bf16-mixed")
    assert_updates(outcomes, task, windows_of(shards, 4), tolerance=3e-2)


@on(*LAYOUTS)
def test_the_perplexity_is_that_of_the_whole_set(layout):
    shards = ragged_shards(layout.ranks, [11, 2])
    expected = Tokens().perplexity(network_at(Tokens()), rows_of(shards))
    for outcome in evaluate(layout, Tokens(), shards):
        assert outcome.result["val_perplexity"] == pytest.approx(expected, rel=1e-5)


@on(*LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"block_size": 3, "canvas_length": 12, "end_token_id": 0}], ids=str)
def test_diffusion_is_exact_under_the_noise_that_a_cpu_draws(layout, options):
    assert_exact_with_noise(layout, Diffusion(options, packed, is_timed=True), ragged_shards(layout.ranks, [6, 3]), 4)


def test_likelihoods_and_samples_are_those_of_a_cpu():
    module, ids = Diffusion({"block_size": 3}).module().double(), torch.tensor([[1, 2, 3, 4, 5]])
    results = [
        (module.to(d).log_likelihood(ids, draws=4), module.generate(ids, max_new_tokens=7)) for d in ("cpu", "cuda")
    ]
    torch.testing.assert_close(*results, check_device=False)


@on(*LAYOUTS, *SHARING_ROWS)
def test_the_shipped_transformer_is_exact_with_its_fused_head(layout):
    shards = ragged_shards(layout.ranks, [3, 1])
    assert_exact(layout, ShippedTokens(collate=packed), shards, 2, clip=0.2, validation=shards)
    assert_exact_with_noise(layout, ShippedDiffusion({"block_size": 3}), shards, 2)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 3e-2), ("16-mixed", 4e-3)])
def test_the_fused_head_differs_by_rounding_alone(precision, tolerance):
    task, shards = Fused(learning_rate=4.0), ragged_shards(1, 4)
    outcomes = fit(ONE_GPU, task, shards, accumulate_grad_batches=4, precision=precision)
    assert_updates(outcomes, task, windows_of(shards, 4), tolerance=tolerance)


@pytest.mark.parametrize(("task_class", "base"), [(Tokens, LM), (Fused, FusedLM)])
def test_the_step_does_not_wait_for_the_device(task_class, base):
    class Strict(base):
        def training_step(self, batch):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return super().training_step(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    assert_exact(ONE_GPU, task_class(Strict), ragged_shards(1, 4, make_row=weighted_row), 2)
