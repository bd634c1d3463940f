"""Everything works with ``pytorch_lightning`` as with ``lightning.pytorch``, and a mix of the two is refused."""

import pickle
import sys
from importlib import import_module
from types import SimpleNamespace

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

import lit_loss
import lit_loss.pytorch_lightning as twins
from lit_loss.data import TextDataModule
from lit_loss.models import CausalLM
from lit_loss.network.view import Network
from lit_loss.strategies.names import register_with_standalone
from tests.harness.balance import Replay, stored_shards
from tests.harness.diffusion import Diffusion, assert_exact_with_noise
from tests.harness.exactness import FLOAT32, assert_exact, assert_updates
from tests.harness.grpo import EVERYTHING, GRPO, assert_exact_with_rollouts, prompt_shards
from tests.harness.launch import launch
from tests.harness.layouts import DDP, ENGINES, FSDP, ONE_DEVICE, STOCK_DDP, ZERO_2, on, standalone
from tests.harness.parallel import Fused, FusedLM
from tests.harness.porting import ported
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import QUIET, assert_all_raise, fit, loader_of, run
from tests.harness.tasks import LM, Tokens, pad, ragged_shards
from tests.harness.unbroken import SOURCES, Scheduled, assert_same_end
from tests.harness.unbroken import train as train_on
from tests.scripts.common import ROWS, WINDOWS, assert_both_ranks_are_exact, loader

PL_ONE_DEVICE, PL_DDP, PL_ZERO_2 = standalone(ONE_DEVICE, DDP, ZERO_2)
each_package = pytest.mark.parametrize(
    ("layout", "other"), [(ONE_DEVICE, PL_ONE_DEVICE), (PL_ONE_DEVICE, ONE_DEVICE)], ids=["lightning", "standalone"]
)


@on(*standalone(*ENGINES))
def test_uneven_ranks_with_a_short_window_train_and_validate_as_one_batch(layout):
    task, validation = Tokens(), ragged_shards(layout.ranks, [2, 3], seed=1)
    for outcome in assert_exact(layout, task, ragged_shards(layout.ranks, [6, 3]), 4, validation=validation):
        expected = task.perplexity(network_at(task, outcome.weights[-1]), rows_of(validation))
        assert outcome.validations[-1]["val_perplexity"] == pytest.approx(expected, rel=FLOAT32)
        assert outcome.engine_steps == (2 if layout.is_deepspeed else None)


@on(*standalone(*ENGINES))
def test_diffusion_is_exact_with_clipping(layout):
    assert_exact_with_noise(layout, Diffusion(learning_rate=3.0), ragged_shards(layout.ranks, [3, 1]), 2, clip=0.1)


def test_the_other_mixins_are_exact():
    assert_exact(PL_DDP, Replay(), stored_shards(2, [5, 2]), 3)
    assert_exact_with_rollouts(PL_DDP, GRPO(EVERYTHING, learning_rate=0.3), prompt_shards(2, [3, 1]), 2)


def train(layout, **arguments):
    return train_on(layout, SOURCES["stream"], module_class=layout.own(Scheduled), max_epochs=2, **arguments)


@on(*standalone(*ENGINES))
def test_a_run_resumes_from_inside_a_window(layout, tmp_path):
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if (trainer.current_epoch, index) == (1, 2):
                trainer.save_checkpoint(tmp_path / "inside.ckpt")

    unbroken = train(layout, callbacks=[ported(Saves)()])
    assert_same_end(train(layout, load=tmp_path / "inside.ckpt"), unbroken)


@each_package
def test_a_checkpoint_resumes_in_the_other_package(layout, other, tmp_path):
    train(layout, max_steps=4, save=tmp_path / "saved.ckpt")
    assert_same_end(train(other, load=tmp_path / "saved.ckpt"), train(layout))


@pytest.mark.fsdp
def test_fsdp_saves_one_ordinary_file(tmp_path):
    (layout,) = standalone(FSDP.with_options(save_distributed_checkpoint=False))
    train(layout, max_steps=4, save=tmp_path / "saved.ckpt")
    assert (tmp_path / "saved.ckpt").is_file()
    assert_same_end(train(layout, load=tmp_path / "saved.ckpt"), train(layout))


def test_a_datamodules_own_loader_class_in_a_combined_loader_is_sharded_without_padding():
    class OwnLoader(DataLoader):
        def __init__(self, rows, **options):
            super().__init__(rows, **options)

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return ported(CombinedLoader)({"rows": OwnLoader(ROWS, batch_size=2, collate_fn=pad)})

    class Combined(LM):
        def token_batch(self, batch):
            return batch["rows"]

    task = Tokens(ported(Combined))
    outcomes = run(PL_DDP, lambda trainer, _: trainer.fit(task.module(), Data()), accumulate_grad_batches=4)
    assert_updates(outcomes, task, WINDOWS)


@pytest.mark.parametrize("owner", ["module", "datamodule", None])
def test_transfer_hooks_are_noticed_only_where_there_are_some(owner):
    hook = {"on_after_batch_transfer": lambda self, batch, dataloader_idx: batch}
    task = GRPO()  # which refuses these hooks
    module = type("Module", (ported(task.module_class),), hook if owner == "module" else {})(task)
    prompts = loader_of(map(task.collate, prompt_shards(1, 1)[0]))
    body = {"train_dataloader": lambda self: prompts} | (hook if owner == "datamodule" else {})
    data = type("Data", (pl.LightningDataModule,), body)()
    (outcome,) = run(PL_ONE_DEVICE, lambda trainer, _: trainer.fit(module, data), may_fail=owner is not None)
    if owner is None:
        assert outcome.global_step == 1
    else:
        assert_all_raise([outcome], ValueError, "transfer hooks")
    assert not outcome.warned("validation_step")


def test_a_module_without_forward_gets_its_logits_from_the_head():
    class Headless(lit_loss.TokenLossMixin, pl.LightningModule):
        hidden_states, output_head = FusedLM.hidden_states, FusedLM.output_head

    module, batch = Headless(shift=True), pad(ROWS[:2])
    module.net = Fused().network()
    torch.testing.assert_close(module.token_logits(batch), module.net(batch["input_ids"]))
    assert Network(module).fused_head() is module.net.head


def test_deepspeed_follows_an_accumulation_schedule():
    shards, callbacks = ragged_shards(2, 4), [ported(GradientAccumulationScheduler)({0: 3, 1: 2})]
    outcomes = fit(PL_ZERO_2, Tokens(), shards, callbacks=callbacks, max_epochs=2)
    assert_updates(outcomes, Tokens(), windows_of(shards, 3) + windows_of(shards, 2))


def test_a_spawned_program_is_exact_and_keeps_its_logger_whichever_package_is_imported_first():
    (output,) = launch(["-m", "tests.scripts.standalone"])
    assert_both_ranks_are_exact("run", Tokens())
    assert "GPU available" not in output  # the program would say this, and a rank the next
    assert "`Trainer.fit` stopped" not in output


def test_both_packages_have_the_same_names_and_their_strategies_pickle():
    names = [name for name in L.pytorch.strategies.StrategyRegistry if name.startswith("exact_")]
    assert {"exact_ddp", "exact_ddp_spawn", "exact_deepspeed_stage_3", "exact_fsdp"} < set(names)
    for name in names:
        first, twin = (package.strategies.StrategyRegistry[name] for package in (L.pytorch, pl))
        assert twin["strategy"] is getattr(twins, first["strategy"].__name__)
        assert twin["init_params"] == first["init_params"]
        assert type(pickle.loads(pickle.dumps(pl.strategies.StrategyRegistry.get(name)))) is twin["strategy"]


def test_with_an_old_package_only_selecting_our_strategy_fails(monkeypatch):
    registry = type(pl.strategies.StrategyRegistry)()
    registry.register("ddp", pl.strategies.DDPStrategy)
    stock = SimpleNamespace(**vars(import_module("pytorch_lightning.strategies")) | {"StrategyRegistry": registry})
    old = SimpleNamespace(__name__="pytorch_lightning", __version__="1.9.5", strategies=stock)
    monkeypatch.setitem(sys.modules, "pytorch_lightning", old)
    monkeypatch.setattr("lightning_utilities.core.rank_zero.log", None)
    register_with_standalone()
    with pytest.raises(RuntimeError, match=r'1\.9\.5\. Run pip install "pytorch-lightning>='):
        registry.get("exact_ddp")


def test_a_mixin_after_lightning_module_is_refused():
    with pytest.raises(TypeError, match="lists TokenLossMixin after LightningModule"):
        type("Late", (pl.LightningModule, lit_loss.TokenLossMixin), {})


def test_a_stock_strategy_is_refused_with_the_name_of_the_twin():
    outcomes = fit(*standalone(STOCK_DDP), Tokens(), ragged_shards(2, 1), may_fail=True)
    assert_all_raise(outcomes, ValueError, "lit_loss.pytorch_lightning.ExactDDPStrategy(...)")


@pytest.mark.parametrize("name", ["ExactDDPStrategy", "ExactDeepSpeedStrategy", "ExactModelParallelStrategy"])
def test_a_strategy_of_the_other_package_names_its_twin(name):
    with pytest.raises(ValueError, match=r"needs the class from lit_loss\.pytorch_lightning>"):
        pl.Trainer(strategy=getattr(lit_loss, name)())
    with pytest.raises(ValueError, match="needs the class from lit_loss>"):
        L.Trainer(strategy=getattr(twins, name)())


@each_package
@pytest.mark.parametrize("part", ["callback", "module's callback", "logger", "datamodule", "loader", "val loader"])
def test_a_part_from_the_other_package_is_refused(layout, other, part):
    module, options, data = layout.module_of(Tokens()), {}, [loader()]
    if part == "callback":
        options["callbacks"] = [other.own(ModelCheckpoint)()]
    elif part == "module's callback":
        module.configure_callbacks = other.own(L.Callback)
    elif part == "logger":
        options["logger"] = other.own(CSVLogger)(".")
    elif part == "datamodule":
        data = [other.own(L.LightningDataModule)()]
    else:
        data.insert(part == "val loader", other.own(CombinedLoader)([loader()]))
    outcomes = run(layout, lambda trainer, _: trainer.fit(module, *data), may_fail=True, **options)
    assert_all_raise(outcomes, TypeError, "`lightning.pytorch`", "`pytorch_lightning`", "from the same package")


def test_the_shipped_datamodule_and_models_are_refused():
    trainer, data = pl.Trainer(accelerator="cpu", logger=False, **QUIET), TextDataModule(dataset=ROWS)
    for arguments in ({"datamodule": data}, {"train_dataloaders": data}):
        with pytest.raises(TypeError, match=r"TextDataModule .* needs a Trainer from `lightning\.pytorch`"):
            trainer.fit(ported(LM)(Tokens()), **arguments)
    with pytest.raises(TypeError, match="must be a `LightningModule`"):  # before any code of ours runs
        trainer.fit(CausalLM(), loader_of([]))
