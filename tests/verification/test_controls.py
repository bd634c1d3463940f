"""What verify switches off, what makes it void, and what it leaves alone."""

import os
import random
import threading
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lit_loss
from tests.harness.runs import flat_weights
from tests.harness.tasks import LM, StockLM, Tokens, pad
from tests.verification.subjects import RAGGED, Stock, findings, scaled_by, verify


def with_layer(make_layer):
    class WithLayer(LM):
        def __init__(self, task):
            super().__init__(task)
            self.layer = make_layer()

        def forward(self, input_ids):
            return self.layer(self.net(input_ids).flatten(0, 1)).unflatten(0, input_ids.shape)

    return WithLayer


class Noise(nn.Module):
    def __init__(self, generator=None):
        super().__init__()
        self.generator = generator

    def forward(self, values):
        return values + torch.randn(values.shape, generator=self.generator)


class EveryDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.alpha, self.rate = nn.MultiheadAttention(11, 1, dropout=0.5), nn.AlphaDropout(0.5), 0.5

    def forward(self, values):
        values = F.dropout(self.alpha(values), self.rate, self.training)[:, None]  # each position attends to itself
        values = F.scaled_dot_product_attention(values, values, values, dropout_p=self.rate).transpose(0, 1)
        return self.attention(values, values, values)[0][0]


def test_dropout_is_off_only_for_the_check():
    assert verify(with_layer(EveryDropout)).ok
    assert F.dropout(torch.ones(100), 0.5).eq(0).any()


def test_batch_norm_makes_it_void_unless_it_is_frozen():
    report = verify(with_layer(lambda: nn.BatchNorm1d(11)))
    assert [check.verdict for check in report.checks[:2]] == ["void", "void"]
    assert list(report.diagnoses) == ["BatchNorm"]
    assert not report.ok
    assert str(report).splitlines()[-1].startswith("VOID")
    assert verify(with_layer(lambda: nn.BatchNorm1d(11).eval())).ok


def noisy_collator(rows):
    batch = pad(rows)
    return batch | {"input_ids": torch.randint_like(batch["input_ids"], 11)}


@pytest.mark.parametrize(
    "arguments",
    [
        {"module_class": with_layer(Noise)},
        {"module_class": with_layer(lambda: Noise(torch.Generator().manual_seed(5)))},
        {"collate_fn": noisy_collator},
    ],
    ids=["global", "own_generator", "collator"],
)
def test_randomness_makes_it_void(arguments):
    report = verify(**arguments)
    assert {check.verdict for check in report.checks} == {"void"}
    assert list(report.diagnoses) == ["randomness"]


def test_adam_schedules_and_clipping_hide_no_factor():
    class Hides(scaled_by(lambda accumulation, _: accumulation)):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=1e-9, weight_decay=0.5, fused=True)
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}, {"scheduler": plateau, "monitor": "x"}]

        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["lr"] = 0.0
            nn.utils.clip_grad_norm_(self.parameters(), 1e-3)

    assert findings(verify(Hides)) == {"full window": {"factor of K"}, "short window": {"factor of K"}}


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_is_active_in_a_check_of_its_own(algorithm):
    class ClipsByTheSplit(LM):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
            if self.trainer.accumulate_grad_batches == 1:
                self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    arguments = {"gradient_clip_val": 1000.0, "gradient_clip_algorithm": algorithm}
    assert verify(**arguments).ok
    assert list(findings(verify(ClipsByTheSplit, **arguments))) == ["clipped window"]


def test_a_tiny_gradient_still_gets_a_large_step():
    report = verify(scaled_by(lambda *_: 1e-6), precision="bf16-true")
    assert report.ok
    assert report.checks[0].relative_error > 0


def test_a_model_that_amplifies_rounding_gets_the_tolerance_that_it_shows():
    class Rounds(nn.Module):
        def forward(self, values):
            size = len(values) + 0.1  # so that the rounding depends on the split
            return (values * size / size * 1000).sin()

    report = verify(with_layer(Rounds), metrics=[])
    assert report.ok, report
    assert 1e-5 < report.checks[0].relative_error < report.checks[0].tolerance <= 1e-3


def test_it_leaves_files_modules_and_the_process_alone():
    class Saves(LM):
        def configure_callbacks(self):
            return ModelCheckpoint("own", every_n_train_steps=1)

        def on_train_batch_end(self, *args):
            self.logger.experiment.add_text("note", "text")
            self.trainer.save_checkpoint("run.ckpt")

        def on_train_epoch_end(self):
            torch.save(self.state_dict(), "run.ckpt")

        on_train_end = on_fit_end = on_train_epoch_end

    class SavesOnError(L.Callback):
        def on_exception(self, *args):
            Path("run.ckpt").unlink()

    Path("run.ckpt").write_text("precious")
    module = Tokens(Saves).module()
    callbacks = [ModelCheckpoint(".", "run", every_n_train_steps=1), EarlyStopping("missing"), SavesOnError()]
    arguments = {"callbacks": callbacks, "logger": CSVLogger("logs"), "profiler": "simple", "precision": "64-true"}

    def state():
        return flat_weights(module).tolist(), torch.get_rng_state().tolist(), random.getstate(), dict(os.environ)

    before = state()
    report = lit_loss.verify(
        lambda: module, RAGGED, collate_fn=pad, batch_size=2, accumulate_grad_batches=2, **arguments
    )
    assert report.ok
    assert state() == before
    assert module.dtype == torch.float32
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"run.ckpt": "precious"}


def test_what_hooks_write_to_the_trainers_folders_is_thrown_away():
    written = []

    class Writes(LM):
        def on_validation_epoch_end(self):
            trainer = self.trainer
            folders = [trainer.default_root_dir, trainer.log_dir, trainer.checkpoint_callback.dirpath]
            for folder in (*folders, self.logger.save_dir, self.logger.log_dir):
                written.append(Path(folder, "best.pt"))
                torch.save(self.state_dict(), written[-1])

    Path("run").mkdir()
    Path("run/best.pt").write_text("precious")
    assert verify(Writes, default_root_dir="run", logger=CSVLogger("run"), callbacks=ModelCheckpoint("run")).ok
    assert {str(p): p.read_text() for p in Path().rglob("*") if p.is_file()} == {"run/best.pt": "precious"}
    assert written
    assert not any(path.exists() for path in written)


def test_files_of_a_hooks_own_choice_are_written_and_removed_as_in_any_program():
    class Writes(LM):
        def on_validation_epoch_end(self):
            Path("results.csv").write_text("new")
            Path("stale.csv").unlink(missing_ok=True)

    for name in ("results.csv", "stale.csv"):
        Path(name).write_text("old")
    assert verify(Writes).ok
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"results.csv": "new"}


def test_weights_and_optimizers_that_hooks_attach_are_put_back():
    net = Tokens().network()
    optimizer, before = torch.optim.Adam(net.parameters()), flat_weights(net)

    class Attaches(LM):
        def configure_model(self):
            self.net = net

        def configure_optimizers(self):
            return optimizer

    assert verify(Attaches).ok
    assert torch.equal(flat_weights(net), before)
    assert "step" not in vars(optimizer)


def test_torchs_flags_can_be_used_and_are_put_back():
    class SetsFlags(LM):
        def forward(self, input_ids):
            assert torch.get_float32_matmul_precision() == "highest"
            with torch.backends.cudnn.flags(enabled=False):
                return super().forward(input_ids)

    torch.set_float32_matmul_precision("medium")
    try:
        assert verify(SetsFlags, deterministic=True).ok
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not torch.are_deterministic_algorithms_enabled()


def test_hooks_find_the_loader_and_callbacks_need_no_pickling():
    class Holds(L.Callback):
        lock = None

        def on_train_epoch_start(self, trainer, module):
            assert trainer.train_dataloader.sampler is not None
            assert self.lock is not None

    callback = Holds()
    callback.lock = threading.Lock()
    assert verify(callbacks=[callback]).ok


def test_a_modules_own_clipping_is_checked_too():
    class ClipsEachMicrobatch(LM):
        def on_after_backward(self):
            nn.utils.clip_grad_norm_(self.parameters(), 0.01)

    class ClipsEachWindow(LM):
        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 1e-4)

    assert list(findings(verify(ClipsEachMicrobatch))) == ["clipped window"]
    assert {check.name: check.verdict for check in verify(ClipsEachWindow).checks}["clipped window"] == "ok"


def test_a_layer_that_starts_at_zero_hides_no_fault_before_it():
    class Hides(LM):
        def __init__(self, task):
            super().__init__(task)
            nn.init.zeros_(self.net.head.weight)
            self.unused = nn.Parameter(torch.ones(2))

        def on_before_optimizer_step(self, optimizer):
            self.net.mix.weight.grad *= self.trainer.accumulate_grad_batches

    report = verify(Hides)
    assert (report.ok, report.checks[0].worst_parameters[0].name) == (False, "net.mix.weight")
    assert "not checked: unused." in " ".join(report.notes)


def test_a_large_perplexity_is_allowed_the_rounding_of_its_loss():
    class Sharp(LM):
        def forward(self, input_ids):
            return super().forward(input_ids) * 600

    checks = {check.name: check for check in verify(Sharp).checks}
    assert checks["val_perplexity"].verdict == "ok"
    assert checks["val_perplexity"].tolerance > 1e-3 > 10 * checks["val_loss"].tolerance


def test_a_schedule_is_checked_at_its_largest_accumulation():
    report = verify(accumulate_grad_batches=1, callbacks=GradientAccumulationScheduler({0: 1, 4: 3}))
    assert report.ok
    assert "K = 3" in report.layout


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 1)

    def training_step(self, batch):
        inputs, targets = batch
        return F.mse_loss(self.net(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


@pytest.mark.usefixtures("pooled")
def test_tuples_and_manual_optimization():
    rows = TensorDataset(torch.randn(39, 3), torch.randn(39, 1))
    report = lit_loss.verify(Manual, rows, batch_size=4, accumulate_grad_batches=1, devices=2, accelerator="cpu")
    assert findings(report) == {"short window": {"duplicated rows"}}
    assert "No validation value" in report.notes[0]


def test_accumulating_by_hand_makes_it_void():
    class Accumulates(Manual):
        def training_step(self, batch, index):
            self.manual_backward(Regression.training_step(self, batch))
            if index % 4 == 3 or self.trainer.is_last_batch:
                self.optimizers().step()

    rows = TensorDataset(torch.randn(40, 3), torch.randn(40, 1))
    report = lit_loss.verify(Accumulates, rows, batch_size=4, accumulate_grad_batches=1)
    assert list(report.diagnoses) == ["manual accumulation"]


def test_metrics_and_tolerance_can_be_chosen():
    assert [check.name for check in verify(metrics=["val_loss"]).checks[2:]] == ["val_loss"]
    assert len(verify(limit_val_batches=0).checks) == 2
    assert verify(scaled_by(lambda accumulation, _: 1 + 0.01 * (accumulation > 1)), tolerance=0.02).ok
    assert "does not split" in verify(StockLM, accumulate_grad_batches=1).notes[0]


def test_nothing_to_score_proves_nothing():
    rows = [row | {"labels": torch.full_like(row["labels"], -100)} for row in RAGGED]
    assert findings(verify(rows=rows)) == {"full window": {"no reference"}}


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"make_module": Regression()}, TypeError, "lambda: module"),
        ({"make_module": lambda: nn.Linear(1, 1)}, TypeError, "must return a LightningModule"),
        ({"make_module": lambda: with_layer(lambda: nn.LazyLinear(11))(Tokens())}, ValueError, "layer.weight is lazy"),
        ({"dataset": []}, ValueError, "must have rows"),
        ({"dataset": iter(RAGGED)}, ValueError, "can be indexed"),
        ({"dataset": DataLoader(RAGGED)}, TypeError, "the loader's `dataset`"),
        ({"batch_size": 0}, ValueError, "batch_size must be"),
        ({"accumulate_grad_batches": 1.5}, ValueError, "accumulate_grad_batches must be"),
        ({"tolerance": 0}, ValueError, "tolerance must"),
        ({"metrics": "val_loss"}, ValueError, "list of names"),
        ({"metrics": ["accuracy"]}, ValueError, r"does not log \['accuracy'\]. It logs \['val_loss'\]"),
        ({"acumulate": 2}, TypeError, "acumulate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused(arguments, error, text):
    given = {"make_module": Tokens(Stock).module, "dataset": RAGGED, "batch_size": 2, "accumulate_grad_batches": 2}
    with pytest.raises(error, match=text):
        lit_loss.verify(**given | arguments, collate_fn=pad)
