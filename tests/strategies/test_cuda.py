"""The harness on real GPUs and NCCL. ``scripts/test-gpu`` runs these, and rehearses them on a CPU."""

import pytest
import torch

from tests.harness import unbroken
from tests.harness.balance import Replay, stored_shards
from tests.harness.coupled import CaptioningCLIP, Contrastive, pair_row
from tests.harness.devices import CARDS, DEVICE, needs, needs_cuda, needs_two_cards
from tests.harness.diffusion import Diffusion, assert_exact_with_noise, packed
from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.grpo import EVERYTHING, GRPO, assert_exact_with_rollouts, left_padded, prompt_shards
from tests.harness.layouts import DDP, DDP_ON_ONE_CARD, FSDP, OFFLOAD, ONE_GPU, SEQUENCE, TENSOR, ZERO, on, on_cards
from tests.harness.parallel import Fused, FusedLM, ShippedDiffusion, ShippedTokens
from tests.harness.precision import BFLOAT16, FLOAT16, scaled_float16
from tests.harness.preferences import Preferences, uneven_pairs
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import evaluate, fit
from tests.harness.tasks import LM, Tokens, each_reduction, ragged_shards, weighted_row
from tests.verification.subjects import Stock, verify

pytestmark = pytest.mark.gpu

# With one rank NCCL and FSDP2 have nothing to share, but they do start, and use their streams.
ONE_CARD = (
    ONE_GPU,
    DDP_ON_ONE_CARD,
    on_cards(DDP, name="ddp_1_rank", ranks=1),
    on_cards(FSDP, name="fsdp_1_rank", ranks=1),
)
TWO_CARDS = (on_cards(DDP), on_cards(FSDP))
DEEPSPEED = tuple(on_cards(layout, ranks=2 if CARDS > 1 else 1) for layout in (*ZERO, *OFFLOAD))
LAYOUTS = (*ONE_CARD, *TWO_CARDS, *DEEPSPEED)
SHARING_ROWS = (on_cards(TENSOR), on_cards(SEQUENCE))
UNSHARDED = (ONE_GPU, DDP_ON_ONE_CARD)


@on(*LAYOUTS)
@pytest.mark.parametrize("clip", [None, 0.1])
def test_uneven_ranks_with_a_short_window_are_exact(layout, clip):
    shards = ragged_shards(layout.ranks, [6, 3])
    assert_exact(layout, Tokens(), shards, 4, clip=clip, epochs=2, validation=shards)


@on(*UNSHARDED)
@each_reduction
def test_every_reduction_is_exact(layout, options):
    assert_exact(layout, Tokens(options=options), ragged_shards(layout.ranks, 3, make_row=weighted_row), 2)


@on(*LAYOUTS)
def test_bfloat16_differs_by_rounding_alone(layout):
    task, shards = Tokens(learning_rate=8.0), ragged_shards(layout.ranks, [3, 2])
    outcomes = fit(layout, task, shards, accumulate_grad_batches=4, precision="bf16-mixed")
    assert_updates(outcomes, task, windows_of(shards, 4), tolerance=BFLOAT16)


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
        (module.to(d).log_likelihood(ids, draws=4), module.generate(ids, max_new_tokens=7)) for d in ("cpu", DEVICE)
    ]
    torch.testing.assert_close(*results, check_device=False)


@on(*LAYOUTS, *SHARING_ROWS)
def test_the_shipped_transformer_is_exact_with_its_fused_head(layout):
    shards = ragged_shards(layout.ranks, [3, 1])
    assert_exact(layout, ShippedTokens(collate=packed), shards, 2, clip=0.2, validation=shards)
    assert_exact_with_noise(layout, ShippedDiffusion({"block_size": 3}), shards, 2)


@pytest.mark.parametrize("tolerance", [BFLOAT16, FLOAT16], ids=["bfloat16", "float16"])
def test_the_fused_head_differs_by_rounding_alone(tolerance):
    task, shards = Fused(learning_rate=4.0), ragged_shards(1, 4)
    precision = {"precision": "bf16-mixed"} if tolerance == BFLOAT16 else {"plugins": scaled_float16(1024.0, DEVICE)}
    outcomes = fit(ONE_GPU, task, shards, accumulate_grad_batches=4, **precision)
    assert_updates(outcomes, task, windows_of(shards, 4), tolerance=tolerance)


@on(*UNSHARDED)
def test_preferences_are_exact(layout):
    task = Preferences({"beta": 0.5, "token_loss_weight": 0.2}, is_packed=True)
    assert_exact(layout, task, uneven_pairs(layout.ranks), 2, validation=uneven_pairs(layout.ranks, seed=1))


@on(*UNSHARDED, *TWO_CARDS)
def test_a_loss_over_the_whole_window_is_exact(layout):
    shards = ragged_shards(layout.ranks, [5, 2], seed=1, make_row=pair_row)
    assert_exact(layout, Contrastive(CaptioningCLIP), shards, 3, validation=shards)


@on(*UNSHARDED)
def test_a_balance_loss_is_exact(layout):
    assert_exact(layout, Replay("geometric"), stored_shards(layout.ranks, [5, 2]), 3)


@on(*UNSHARDED)
def test_grpo_is_exact(layout):
    task = GRPO(EVERYTHING, collate=left_padded, learning_rate=0.3)
    first, second = prompt_shards(2, [3, 1])
    shards = [first, second] if layout.ranks == 2 else [[*first[:2], *second, first[2]]]
    assert_exact_with_rollouts(layout, task, shards, 4 - layout.ranks)


@on(*LAYOUTS)
def test_a_run_with_dropout_resumes_to_the_unbroken_runs_weights(layout, tmp_path):
    def train(**arguments):
        return unbroken.train(layout, unbroken.SOURCES["packed_text"], max_epochs=2, **arguments)

    train(save=tmp_path / "run.ckpt", callbacks=[unbroken.stops_at(1)])
    # A GPU's backward pass adds in no fixed order. Another dropout mask would move a weight by a thousand times this.
    unbroken.assert_same_end(train(load=tmp_path / "run.ckpt"), train(), tolerance=1e-5)


def test_verify_passes_an_exact_module():
    report = verify(accelerator=DEVICE, devices=1)
    assert report.ok, report


@needs_two_cards
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", pytest.param("deepspeed_stage_2", marks=needs("deepspeed"))])
def test_verify_names_the_fault_of_a_stock_strategy(strategy):
    assert "mean of means" in verify(Stock, accelerator="cuda", devices=2, strategy=strategy).diagnoses


@needs_cuda
@pytest.mark.parametrize(("task_class", "base"), [(Tokens, LM), (Fused, FusedLM)])
def test_the_step_does_not_wait_for_the_device(task_class, base):
    class Strict(base):
        def training_step(self, batch):
            if self.global_step:  # the kernel's first use checks its result
                torch.cuda.set_sync_debug_mode("error")
            return super().training_step(batch)

        def on_after_backward(self):
            torch.cuda.set_sync_debug_mode("default")

    try:
        assert_exact(ONE_GPU, task_class(Strict), ragged_shards(1, 4, make_row=weighted_row), 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
