"""Losses that couple rows are told from those that add up, and modules with a loss over the window are checked."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lit_loss
from lit_loss import LossTerm, NormalizedLossMixin, WindowLossMixin
from lit_loss.testing import assert_exact
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, STOCK_DDP, ZERO_3, on
from tests.harness.pool import on_ranks
from tests.verification.subjects import findings

pytestmark = pytest.mark.usefixtures("pooled")


def random_row(seed):
    a, b, chances = torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))
    return {"a": a, "b": b, "known": (chances[:3] > 0) | (torch.arange(3) == seed % 3)}


LOGGED = ("val_window_loss", "val_loss")
ROWS = [random_row(seed) for seed in range(47)]


def verify(make_module, rows=ROWS, *, layout=None, **arguments):
    arguments = {"batch_size": 3, "accumulate_grad_batches": 2, "accelerator": "cpu"} | arguments
    return lit_loss.verify(make_module, rows, **arguments | ({} if layout is None else layout.trainer_arguments()))


class Encoder(L.LightningModule):
    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), middle(), nn.Dropout(0.5), nn.ReLU(inplace=True), nn.Linear(8, 3))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def plain(loss, *arguments):
    class Plain(Encoder):
        def training_step(self, batch):
            return loss(self.net, batch)

    return lambda: Plain(*arguments)


def picking(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


def clip(net, batch):
    return picking(net(batch["a"]), net(batch["b"]))


def two_views_in_one_pass(net, batch):
    return picking(*checkpoint(net, torch.cat([batch["a"], batch["b"]]), use_reentrant=False).chunk(2))


def dice(net, batch):
    shares = net(batch["a"]).sigmoid()
    return 1 - 2 * (shares * batch["known"]).sum() / (shares.sum() + batch["known"].sum())


def count_from_the_forward_pass(net, batch):
    errors = (net(batch["a"]) - batch["b"][:, :3]).square()
    return errors[errors > 0.5].mean()


def masked_mean(net, batch):
    return (net(batch["a"]) - batch["b"][:, :3])[batch["known"]].square().mean()


def two_denominators(net, batch):
    return masked_mean(net, batch) + net(batch["b"]).square().mean()


def two_views_of_one_row(net, batch):
    """Both views are alike, so that they could be taken for two copies of the batch."""
    first, second = net(torch.cat([batch["a"], batch["a"]])).chunk(2)
    return (first * second.sin())[batch["known"]].mean()


def rows_on_the_second_axis(net, batch):
    steps = net(torch.stack([batch["a"], batch["b"]] * 2)).cumsum(0)
    return steps.square().mean(0)[batch["known"]].mean()


@pytest.mark.parametrize("loss", [clip, two_views_in_one_pass, dice, count_from_the_forward_pass])
def test_a_plain_module_whose_loss_couples_rows_is_pointed_to_the_mixin(loss):
    report = verify(plain(loss), batch_size=4)
    assert findings(report)["full window"] == {"coupled rows"}
    assert "mean of means" not in report.diagnoses
    assert "Use WindowLossMixin: run the network in `row_features`" in report.diagnoses["coupled rows"]


@pytest.mark.parametrize("loss", [two_denominators, two_views_of_one_row, rows_on_the_second_axis])
def test_a_loss_that_adds_up_is_only_a_mean_of_means(loss):
    assert findings(verify(plain(loss)))["full window"] == {"mean of means"}


@pytest.mark.parametrize("loss", [clip, dice])
def test_coupling_is_found_in_a_term(loss):
    class AsTerm(NormalizedLossMixin, Encoder):
        def loss_counts(self, batch):
            return {"loss": len(batch["a"])}

        def loss_terms(self, batch):
            return {"loss": LossTerm(loss(self.net, batch) * len(batch["a"]), len(batch["a"]))}

    found = findings(verify(AsTerm, ROWS[:41], accumulate_grad_batches=3))
    assert found["full window"] == found["short window"] == {"coupled rows"}


@pytest.mark.parametrize(
    "arguments",
    [{"layout": STOCK_DDP, "accumulate_grad_batches": 1}, {"precision": "bf16-mixed"}, {"batch_size": 1}],
    ids=["ranks", "bfloat16", "single_rows"],
)
def test_coupling_is_found_in_other_set_ups(arguments):
    assert "coupled rows" in findings(verify(plain(clip), **arguments))["full window"]


class Centre(nn.Module):
    def forward(self, values):
        return values - values.mean(0)


def test_rows_that_meet_inside_the_network_are_told_from_batch_norm():
    assert "output of net.4 for one row" in verify(plain(masked_mean, Centre)).diagnoses["coupled rows"]
    assert list(verify(plain(masked_mean, lambda: nn.BatchNorm1d(8))).diagnoses) == ["BatchNorm"]


class Drifts(nn.Module):
    calls = 0

    def forward(self, values):
        self.calls += 1
        values.register_hook(lambda gradient: gradient * self.calls)
        return values


def test_a_gradient_that_changes_from_step_to_step_is_no_coupling():
    report = verify(plain(masked_mean, Drifts))
    assert not report.ok
    assert "coupled rows" not in report.diagnoses


def test_a_module_that_refuses_the_experiment_still_gets_its_report():
    def without_repeats(net, batch):
        assert len(batch["a"].unique(dim=0)) == len(batch["a"])
        return masked_mean(net, batch)

    assert findings(verify(plain(without_repeats)))["full window"] == {"mean of means"}


class CLIP(WindowLossMixin, Encoder):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.scale = nn.Parameter(torch.tensor([2.0]))

    def row_features(self, batch):
        return {name: self.net(batch[name]) for name in "ab"}

    def window_loss(self, features):
        return picking(self.scale * features["a"], features["b"])


@on(ONE_DEVICE, ZERO_3, FSDP)
def test_the_advised_mixin_passes(layout):
    report = verify(lambda: CLIP(evaluation_group_size=4), layout=layout)
    assert report.ok, report
    assert [check.name for check in report.checks] == ["full window", "short window", *LOGGED]


def test_it_passes_the_harness_against_plain_pytorch(monkeypatch):
    def objective(module, batch):
        return picking(module.scale * module.net(batch["a"]), module.net(batch["b"]))

    monkeypatch.setattr("lit_loss.testing._on_kept_ranks", lambda call, size, *_: on_ranks(size, lambda _: call()))
    assert_exact(CLIP, ROWS, layout="ddp", objective=objective, gradient_clip_val=1.0)


def test_features_that_depend_on_other_rows_are_named():
    class Centred(CLIP):
        def row_features(self, batch):
            return {"a": self.net(batch["a"]), "b": Centre()(self.net(batch["b"]))}

    report = verify(Centred)
    assert findings(report) == {name: {"coupled features"} for name in ("full window", *LOGGED)}
    assert "The feature 'b' of a row" in report.diagnoses["coupled features"]
    assert "BatchNorm" in verify(lambda: CLIP(lambda: nn.BatchNorm1d(8))).diagnoses


class NextIsNegative(CLIP):
    def window_loss(self, features):
        return F.softplus(self.scale * (features["a"] * (features["b"].roll(1, 0) - features["b"])).sum(1)).mean()


@on(ONE_DEVICE, DDP)
def test_a_loss_that_depends_on_the_order_fails_until_the_rows_have_an_index(layout):
    class Indexed(NextIsNegative):
        def row_features(self, batch):
            return super().row_features(batch) | {"row_index": batch["index"]}

    rows = [row | {"index": index} for index, row in enumerate(ROWS)]
    report = verify(NextIsNegative, rows, layout=layout)
    assert findings(report)["full window"] == {"row order"}
    assert list(report.diagnoses) == ["row order"]
    report = verify(Indexed, rows, layout=layout)
    assert report.ok, report


@pytest.mark.parametrize(("loss", "expected"), [(dice, {"coupled rows"}), (masked_mean, set())])
def test_a_wrong_term_beside_the_windows_loss_is_judged_by_itself(loss, expected):
    class WithTerm(CLIP):
        def loss_counts(self, batch):
            return {"other": len(batch["a"])}

        def loss_terms(self, batch):
            return {"other": LossTerm(loss(self.net, batch) * len(batch["a"]), len(batch["a"]))}

    assert findings(verify(WithTerm))["full window"] == expected


def test_a_logged_mean_is_named_beside_a_loss_that_one_row_does_not_have():
    class Spread(CLIP):
        def row_features(self, batch):
            self.log("largest", batch["a"].max())
            return super().row_features(batch)

        def window_loss(self, features):
            return super().window_loss(features) - features["a"].std(0).sum()

    assert findings(verify(Spread, batch_size=1, accumulate_grad_batches=4)) == {"largest": {"logged mean of means"}}
