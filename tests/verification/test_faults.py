"""Exact set-ups pass, and planted faults are caught and named."""

import json
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.fsdp import fully_shard
from torch.utils.data import IterableDataset

from lit_loss import ExactDDPStrategy
from tests.harness.exactness import relative_error
from tests.harness.layouts import DDP, ENGINES, FSDP, OFFLOAD, ONE_DEVICE, STOCK_DDP, ZERO_2, on
from tests.harness.pool import on_ranks
from tests.harness.reference import sgd_update
from tests.harness.tasks import LM, StockLM, Tokens, pad
from tests.verification.subjects import EQUAL, RAGGED, Stock, findings, scaled_by, verify

pytestmark = pytest.mark.usefixtures("pooled")

WINDOWS = ("full window", "short window")


def split(accumulation, ranks):
    return accumulation * ranks > 1


@on(*ENGINES, OFFLOAD[2])
def test_an_exact_layout_passes(layout):
    report = verify(layout=layout, gradient_clip_val=1.0)
    assert report.ok, report
    assert report.relative_error < 1e-5
    rows = {check.name: check.rows for check in report.checks}
    assert rows["full window"] == rows["clipped window"] == 6 * layout.ranks
    assert rows["short window"] == 4 * layout.ranks - 1
    assert rows["val_perplexity"] == 10 * layout.ranks - 1


@pytest.mark.parametrize(
    ("layout", "precision", "tolerance"),
    [
        (ONE_DEVICE, "64-true", 1e-10),
        (ONE_DEVICE, "bf16-mixed", 5e-2),
        (ONE_DEVICE, "bf16-true", 5e-2),
        (ZERO_2, "bf16-mixed", 5e-2),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_tolerance_follows_the_precision_and_still_shows_one_percent(layout, precision, tolerance):
    report = verify(layout=layout, precision=precision)
    assert report.ok, report
    assert report.checks[0].tolerance == tolerance
    report = verify(scaled_by(lambda *sizes: 1 + 0.01 * split(*sizes)), layout=layout, precision=precision)
    (name,) = findings(report)["full window"]
    assert float(name.removeprefix("factor of ")) == pytest.approx(1.01, abs=1e-3)


def test_a_float16_step_that_overflows_is_tried_at_a_lower_scale():
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    assert verify(scaled_by(lambda *_: 1000), plugins=plugin).ok
    assert findings(verify(scaled_by(lambda *_: 1e8), plugins=plugin))["full window"] == {"overflow"}


def test_deepspeed_float16_gets_a_loss_scale_that_does_not_overflow(monkeypatch):
    def on_any_cpu(function):
        from deepspeed import get_accelerator

        with patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
            return function()

    launch = lambda function, size, *_: on_ranks(size, lambda _: on_any_cpu(function))  # noqa: E731
    monkeypatch.setattr("lit_loss.verification.on_new_ranks", launch)
    report = verify(scaled_by(lambda *_: 100), layout=ZERO_2, precision="16-true")
    assert report.ok, report
    assert report.checks[0].tolerance == 5e-3


def test_the_error_is_that_of_plain_pytorch():
    """With one row a microbatch and two different rows in all, the window is known without asking verify."""
    task, rows = Tokens(), [RAGGED[0], next(row for row in RAGGED if len(row["labels"]) > 10)]
    report = verify(StockLM, rows, batch_size=1, accumulate_grad_batches=2)
    weights = torch.nn.utils.parameters_to_vector(task.network().double().parameters()).detach()
    expected = sgd_update(task, weights, rows).change
    found = sum(sgd_update(task, weights, [row]).change for row in rows) / 2
    assert report.checks[0].relative_error == pytest.approx(relative_error(found, expected), rel=1e-5)
    assert report.checks[0].norm_ratio == pytest.approx((found.norm() / expected.norm()).item(), rel=1e-5)


def test_stock_lightning_on_one_device():
    assert findings(verify(Stock, seed=1)) == {
        "full window": {"mean of means"},
        "short window": {"mean of means", "short window"},
        "val_loss": {"logged mean of means"},
    }


def test_stock_ddp():
    assert findings(verify(Stock, layout=STOCK_DDP)) == {
        "full window": {"mean of means"},
        "short window": {"mean of means", "short window", "duplicated rows"},
        "val_loss": {"logged mean of means", "duplicated rows"},
    }


def test_a_short_window_alone():
    report = verify(Stock, EQUAL, batch_size=1)
    assert findings(report) == {"short window": {"short window"}}
    assert "2 of 3 microbatches gets 0.667 times" in report.diagnoses["short window"]


def test_padding_with_duplicates_alone():
    report = verify(Stock, EQUAL, layout=STOCK_DDP, accumulate_grad_batches=1)
    assert findings(report) == {"short window": {"duplicated rows"}, "val_loss": {"duplicated rows"}}


class Stream(IterableDataset):
    def __init__(self, is_sharded):
        self.is_sharded = is_sharded

    def __iter__(self):
        return iter(RAGGED[dist.get_rank() :: 2] if self.is_sharded and dist.is_initialized() else RAGGED)


@pytest.mark.parametrize("rows", [RAGGED, Stream(is_sharded=False)], ids=["indexed", "stream"])
def test_rows_that_every_rank_gets_fail_although_the_mean_is_right(rows):
    report = verify(rows=rows, layout=DDP, use_distributed_sampler=False)
    assert report.relative_error < 1e-5
    assert [set(check.diagnoses) for check in report.checks] == [{"duplicated rows"}] * 5
    assert not report.ok


def test_a_sharded_stream_and_rows_that_the_dataset_itself_repeats_are_no_duplicates():
    assert verify(rows=Stream(is_sharded=True), layout=DDP).ok
    assert verify(rows=RAGGED[:2], layout=DDP).ok


@pytest.mark.parametrize(
    ("factor", "name"),
    [
        (lambda k, w: k, "K"),
        (lambda k, w: 1 / k, "1/K"),
        (lambda k, w: w, "W"),
        (lambda k, w: 1 / w, "1/W"),
        (lambda k, w: 1 / k / w, "1/(K*W)"),
        (lambda k, w: 1 + 0.01 * split(k, w), "1.01"),
        (lambda k, w: 1 - 0.01 * split(k, w), "0.99"),
        (lambda k, w: 1 + 1e-4 * split(k, w), "1.0001"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_factor_is_named(factor, name):
    assert findings(verify(scaled_by(factor), layout=DDP)) == {window: {f"factor of {name}"} for window in WINDOWS}


def test_a_factor_is_named_beside_a_mean_of_means():
    class DividesAgain(StockLM):
        def training_step(self, batch):
            return super().training_step(batch) / self.trainer.accumulate_grad_batches

    assert set(verify(DividesAgain).diagnoses) == {"mean of means", "factor of 1/K", "short window"}


def test_a_factor_that_the_module_was_given_as_an_argument_is_named():
    class DividesByItsOwn(LM):
        def __init__(self, task):
            super().__init__(task)
            self.grad_accum_steps = 3

        def training_step(self, batch):
            return super().training_step(batch) / self.grad_accum_steps

    config = SimpleNamespace(training={"gradient_accumulation_steps": 3})

    class DividesByItsConfig(LM):
        def __init__(self, task):
            super().__init__(task)
            self.config = config

        def training_step(self, batch):
            return super().training_step(batch) / self.config.training["gradient_accumulation_steps"]

    for module_class in (DividesByItsOwn, DividesByItsConfig):
        assert set(verify(module_class).diagnoses) == {"factor of 1/K"}
    assert config.training == {"gradient_accumulation_steps": 3}


def test_scored_padding_fails_with_a_hint():
    report = verify(collate_fn=lambda rows: {key: values.clamp(min=0) for key, values in pad(rows).items()})
    assert findings(report)["full window"] == set()
    assert "padding" in report.notes[0]


def test_bfloat16_shows_a_factor_in_a_parameter_that_hardly_counts():
    class Small(LM):
        def __init__(self, task):
            super().__init__(task)
            self.offsets = torch.nn.Parameter(torch.ones(11))

        def forward(self, input_ids):
            return super().forward(input_ids) + 1e-3 * self.offsets

        def on_before_optimizer_step(self, optimizer):
            self.offsets.grad *= self.trainer.accumulate_grad_batches

    report = verify(Small, precision="bf16-mixed")
    assert report.checks[0].relative_error < report.checks[0].tolerance
    assert "offsets" in report.diagnoses["factor in one parameter"]


def test_a_normalization_by_hand_passes_where_the_data_comes_out_even():
    class ByHand(StockLM):
        def training_step(self, batch):
            own = (batch["labels"][:, 1:] != -100).sum()
            dist.all_reduce(count := own.clone())
            return super().training_step(batch) * own * dist.get_world_size() / count

    assert verify(ByHand, RAGGED[:40], layout=STOCK_DDP, accumulate_grad_batches=1).ok
    assert not dist.is_initialized()


def test_a_short_window_that_the_data_does_not_have_is_said_to_be_cut():
    report = verify(Stock, EQUAL[:48])
    assert findings(report) == {"short window": {"short window"}}
    assert "ends on a full window" in report.notes[0]
    assert "1 of 3 microbatches" in verify(Stock, EQUAL[:50]).diagnoses["short window"]


def test_a_fault_of_the_strategy_is_caught():
    class Leaky(ExactDDPStrategy):
        def backward(self, loss, *args, **kwargs):
            return super().backward(loss * 1.01, *args, **kwargs)

    assert set(verify(strategy=Leaky(), devices=2).diagnoses) == {"factor of 1.01"}


def test_one_percent_in_one_parameter_names_that_parameter():
    class OneIsOff(LM):
        def on_before_optimizer_step(self, optimizer):
            self.net.mix.bias.grad *= 1 + 0.01 * (self.trainer.accumulate_grad_batches > 1)

    report = verify(OneIsOff)
    worst, *others = report.checks[0].worst_parameters
    assert (worst.name, worst.norm_ratio) == ("net.mix.bias", pytest.approx(1.01, rel=1e-4))
    assert all(other.relative_error < 1e-5 for other in others)
    assert not report
    assert "net.mix.bias" in str(report)


def test_gradients_that_outlive_their_window_are_caught():
    class ClearedLate(LM):
        def optimizer_zero_grad(self, epoch, index, optimizer):
            if self.trainer.accumulate_grad_batches == 1:
                optimizer.zero_grad()

    assert findings(verify(ClearedLate)) == {"short window": {"short window"}}


def test_a_short_window_that_is_dropped_is_named():
    class Drops(LM):
        def optimizer_step(self, epoch, index, optimizer, closure):
            if (index + 1) % self.trainer.accumulate_grad_batches:
                return closure()
            return optimizer.step(closure)

    assert "never reached the weights" in verify(Drops).diagnoses["short window"]


def test_ranks_that_diverge_or_log_apart_are_named():
    class Apart(LM):
        def on_before_optimizer_step(self, optimizer):
            self.net.mix.bias.grad *= 1 + self.global_rank

        def on_validation_epoch_end(self):
            self.log("own", 1.0 + self.global_rank)
            self.log("summed", 1.0, sync_dist=True, reduce_fx="sum")

    expected = {window: {"ranks diverge"} for window in WINDOWS}
    assert findings(verify(Apart, layout=DDP)) == expected | {"own": {"ranks log apart"}, "summed": {"factor of W"}}


def test_a_result_that_is_not_finite_fails_and_is_valid_json():
    class Overflows(StockLM):
        def training_step(self, batch):
            return super().training_step(batch) * (torch.inf if self.trainer.accumulate_grad_batches > 1 else 1)

    found = json.loads(verify(Overflows).to_json(), parse_constant=pytest.fail)
    assert (found["ok"], found["relative_error"], list(found["diagnoses"])) == (False, None, ["not finite"])


@pytest.mark.fsdp
def test_a_module_that_shards_itself_gets_a_mesh_of_one_device():
    class Shards(LM):
        def configure_model(self):
            fully_shard(self.net.mix, mesh=self.device_mesh["data_parallel"])

    class ShardsWrongly(Shards):
        def training_step(self, batch):
            return super().training_step(batch) * self.trainer.world_size

    assert verify(Shards, layout=FSDP).ok
    assert set(verify(ShardsWrongly, layout=FSDP).diagnoses) == {"factor of W"}
