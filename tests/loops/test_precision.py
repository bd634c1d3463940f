"""Half precision, including what a GPU run would do and a CPU run does only when asked."""

from unittest.mock import patch

import pytest
import torch

from lit_loss import LossTerm
from tests.harness.exactness import SKIPPED, assert_updates
from tests.harness.layouts import DDP, ENGINES, ONE_DEVICE, ZERO, ZERO_2, on
from tests.harness.linear import Linear, LinearLoss
from tests.harness.precision import BFLOAT16, FLOAT16, scaled_float16
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import evaluate, fit, loader_of, run
from tests.harness.tasks import LM, Tokens, pad, ragged_shards, shards_with, weighted_row


@on(*ENGINES)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("clip", [None, 0.2])
def test_bfloat16_differs_by_rounding_alone(layout, precision, clip):
    task, shards = Tokens(learning_rate=8.0), ragged_shards(layout.ranks, [3, 2])
    outcomes = fit(layout, task, shards, accumulate_grad_batches=4, precision=precision, gradient_clip_val=clip)
    assert_updates(outcomes, task, windows_of(shards, 4), clip=clip, tolerance=BFLOAT16)


@on(ONE_DEVICE, DDP)
@pytest.mark.parametrize("clip", [None, 0.1])
def test_scaled_float16_differs_by_rounding_alone(layout, clip):
    shards = ragged_shards(layout.ranks, [6, 4])
    arguments = {"accumulate_grad_batches": 4, "gradient_clip_val": clip, "plugins": scaled_float16(1024.0)}
    assert_updates(
        fit(layout, Tokens(), shards, **arguments), Tokens(), windows_of(shards, 4), clip=clip, tolerance=FLOAT16
    )


@on(ONE_DEVICE, DDP)
def test_an_overflow_of_the_loss_scale_is_routine(layout):
    shards = ragged_shards(layout.ranks, 4)
    outcomes = fit(layout, Tokens(), shards, accumulate_grad_batches=2, plugins=scaled_float16(2.0**30))
    assert_updates(outcomes, Tokens(), [SKIPPED, windows_of(shards, 2)[1]], tolerance=FLOAT16)


@on(ONE_DEVICE, DDP)
def test_an_empty_window_leaves_the_scaler_usable(layout):
    shards = shards_with([0, 0, 5, 1], [0, 0, 2])[: layout.ranks]
    outcomes = fit(layout, Tokens(), shards, accumulate_grad_batches=2, plugins=scaled_float16(1024.0))
    assert_updates(outcomes, Tokens(), [SKIPPED, windows_of(shards, 2)[1]], tolerance=FLOAT16)


def fit_deepspeed_float16(layout, task, shards, **arguments):
    def script(trainer, rank):
        from deepspeed import get_accelerator

        # DeepSpeed's float16 path runs on any CPU, but it offers it only on those with fast float16 kernels.
        with patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
            trainer.fit(task.module(), loader_of(map(pad, shards[rank])))

    return run(layout, script, use_distributed_sampler=False, precision="16-true", **arguments)


@on(*ZERO)
@pytest.mark.parametrize("clip", [None, 0.2])
def test_deepspeed_float16_differs_by_rounding_alone(layout, clip):
    task, shards = Tokens(learning_rate=4.0), ragged_shards(2, [6, 4])
    layout = layout.with_options(initial_scale_power=10)
    outcomes = fit_deepspeed_float16(layout, task, shards, accumulate_grad_batches=4, gradient_clip_val=clip)
    assert_updates(outcomes, task, windows_of(shards, 4), clip=clip, tolerance=FLOAT16)


@on(*ZERO)
def test_an_overflow_of_deepspeeds_loss_scale_is_routine(layout):
    task, shards = Tokens(learning_rate=4.0), ragged_shards(2, 2)
    layout = layout.with_options(initial_scale_power=24, hysteresis=1)
    outcome = fit_deepspeed_float16(layout, task, shards, accumulate_grad_batches=2, max_epochs=9)[0]
    skipped = sum(torch.equal(weights, outcome.weights[0]) for weights in outcome.weights[1:])
    assert 0 < skipped < 9
    outcome.weights, outcome.updates = outcome.weights[: skipped + 2], outcome.updates[: skipped + 1]
    assert_updates([outcome], task, [SKIPPED] * skipped + windows_of(shards, 2), tolerance=FLOAT16)


class SeesDtypes(LM):
    def training_step(self, batch):
        self.seen.append({key: value.dtype for key, value in batch.items() if value.is_floating_point()})
        return super().training_step(batch)


@on(ONE_DEVICE, DDP, ZERO_2)
def test_weights_escape_the_cast_to_half(layout):
    def make_row(rng):
        return weighted_row(rng) | {"old_log_prob": torch.tensor(-0.3), "pixel": torch.tensor(0.5)}

    task = Tokens(SeesDtypes, {"full_precision_keys": ["old_log_prob"]}, learning_rate=8.0)
    shards = ragged_shards(layout.ranks, 2, make_row=make_row)
    outcomes = fit(layout, task, shards, accumulate_grad_batches=2, precision="bf16-true")
    assert_updates(outcomes, task, windows_of(shards, 2), tolerance=BFLOAT16)
    whole = dict.fromkeys(["loss_weights", "token_scales", "old_log_prob"], torch.float32)
    assert outcomes[0].result == [whole | {"pixel": torch.bfloat16}] * 2


def test_weights_in_a_tuple_escape_the_cast_to_half():
    class FromTuple(LM):
        def token_batch(self, batch):
            self.seen.append(batch[2].dtype)
            return dict(zip(("input_ids", "labels", "loss_weights"), batch, strict=True))

    class Tuples(Tokens):
        def collate(self, rows):
            return tuple(pad(rows)[key] for key in ("input_ids", "labels", "loss_weights"))

    (outcome,) = fit(ONE_DEVICE, Tuples(FromTuple), ragged_shards(1, 2, make_row=weighted_row), precision="bf16-true")
    assert set(outcome.result) == {torch.float32}


def test_a_count_that_was_cast_to_half_is_refused():
    class CountsByWeight(LinearLoss):
        def loss_counts(self, batch):
            return {"items": batch["values"].sum()}

        def loss_terms(self, batch):
            return {"items": LossTerm(self.net(batch["slots"]).sum(), batch["values"].sum())}

    task, shards = Linear(module_class=CountsByWeight), [[[(0, 1.003)]]]
    with pytest.raises(ValueError, match="full_precision_keys"):
        fit(ONE_DEVICE, task, shards, precision="bf16-true")


def test_many_bfloat16_losses_are_summed_in_float32():
    shards = shards_with([250] * 20)
    net = network_at(Tokens()).bfloat16()
    batch = pad(rows_of(shards))
    expected = torch.nn.functional.cross_entropy(net(batch["input_ids"])[:, :-1].double().mT, batch["labels"][:, 1:])
    (outcome,) = evaluate(ONE_DEVICE, Tokens(), [[rows_of(shards)]], precision="bf16-true")
    assert outcome.result["val_loss"] == pytest.approx(expected.item(), rel=1e-6)
