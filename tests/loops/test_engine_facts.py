"""What stock Lightning and DeepSpeed do, and lit_loss works around. When one of these fails, a workaround can go."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from lit_loss import ExactDeepSpeedStrategy
from tests.harness.layouts import ONE_DEVICE, SMALL_BUCKETS, STOCK_DDP, Layout
from tests.harness.linear import Linear, gradients
from tests.harness.pool import on_ranks
from tests.harness.runs import Unsized, assert_all_raise, fit, flat_weights, loader_of, run
from tests.harness.tasks import TaskModule


class StockLinear(TaskModule):
    def training_step(self, batch):
        return (self.net(batch["slots"])[:, 0] * batch["values"]).mean()


class NotesRows(TaskModule):
    def training_step(self, rows):
        self.seen += rows.tolist()
        return self.net.weight.sum()

    def validation_step(self, rows):
        self.seen += rows.tolist()


class StockDeepSpeedOnCPU(DeepSpeedStrategy):
    """Stock, but for what keeps it off a CPU."""

    def setup_environment(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.parallel_devices = [torch.device("cpu", index) for index in range(2)]
        DDPStrategy.setup_environment(self)


def stock_deepspeed(strategy=StockDeepSpeedOnCPU, **options):
    return Layout("stock", 2, strategy, SMALL_BUCKETS | {"logging_batch_size_per_gpu": 1} | options)


def one_token_batches(count, ranks=1):
    return [[[(0, 1.0)]] * count] * ranks


def test_lightning_divides_a_short_window_by_the_whole_accumulation():
    (outcome,) = fit(ONE_DEVICE, Linear(1, StockLinear), one_token_batches(6), accumulate_grad_batches=4)
    assert gradients(outcome) == [[1.0], [0.5]]


def test_lightning_reads_one_batch_ahead_of_an_unsized_loader():
    class Counts(Unsized):
        fetched = 0

        def __iter__(self):
            for self.fetched, batch in enumerate(self.batches, start=1):  # noqa: B020
                yield batch

    loader = Counts([torch.zeros(1)] * 5)
    run(ONE_DEVICE, lambda trainer, _: trainer.fit(Linear(1, NotesRows).module(), loader), max_steps=2)
    assert loader.fetched == 3


def rows_seen(stage, loader):
    def script(trainer, rank):
        module = Linear(1, NotesRows).module()
        getattr(trainer, stage)(module, loader)
        return module.seen

    return run(STOCK_DDP, script, may_fail=True)


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_lightnings_sampler_pads_with_duplicates(stage):
    rows = [row for outcome in rows_seen(stage, DataLoader(range(5))) for row in outcome.result]
    assert (len(rows), len(set(rows))) == (6, 5)


def test_lightning_shuffles_a_training_loader_that_was_in_order():
    first, _ = rows_seen("fit", DataLoader(range(20)))
    assert first.result != sorted(first.result)


def test_lightning_drops_the_size_of_a_batch_sampler_that_was_passed_in():
    loader = DataLoader(range(8), batch_sampler=BatchSampler(SequentialSampler(range(8)), 4, drop_last=False))
    assert _update_dataloader(loader, SequentialSampler(range(4))).batch_sampler is None


def test_lightning_truncates_the_batch_sizes_that_weigh_a_logged_mean():
    class Logs(TaskModule):
        def validation_step(self, rows):
            self.log("one", 1.0, batch_size=len(rows), sync_dist=True)

    def script(trainer, rank):
        return trainer.validate(Linear(1, Logs).module(), loader_of([torch.zeros(1 + rank)]), verbose=False)

    assert run(STOCK_DDP, script, use_distributed_sampler=False)[0].result == [{"one": 1.5}]


def test_the_two_packages_share_their_rank_and_their_enums_values_but_no_class():
    first, second = L.pytorch, pl
    assert first.utilities.rank_zero_only is second.utilities.rank_zero_only
    assert first.utilities.rank_zero_warn is second.utilities.rank_zero_warn
    for name in ("TrainerFn", "TrainerStatus", "RunningStage"):
        assert list(getattr(first.trainer.states, name)) == list(getattr(second.trainer.states, name))
    assert not issubclass(second.loops.progress._BaseProgress, first.loops.progress._BaseProgress)
    assert not issubclass(second.LightningModule, first.LightningModule)


def test_adamw_moves_the_weights_on_a_zero_gradient():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    torch.optim.AdamW([weight]).step()
    assert weight < 1


def test_lightning_divides_twice_under_deepspeed_and_loses_count_of_its_steps():
    def script(trainer, rank):
        module = Linear(1, StockLinear).module()
        trainer.fit(module, loader_of(map(Linear().collate, one_token_batches(6)[0])))
        return trainer.global_step, trainer.strategy.model.global_steps, 1 - flat_weights(module).item()

    arguments = {"accumulate_grad_batches": 4, "max_epochs": 2, "use_distributed_sampler": False}
    global_step, engine_steps, change = run(stock_deepspeed(), script, **arguments)[0].result
    assert (global_step, engine_steps) == (2, 3)  # 4 were due
    assert change / engine_steps == 1 / 4


def test_lightnings_deepspeed_strategy_insists_on_cuda():
    outcomes = fit(stock_deepspeed(DeepSpeedStrategy), Linear(1, StockLinear), one_token_batches(1, 2), may_fail=True)
    assert_all_raise(outcomes, RuntimeError, "only supported on CUDA")


def test_the_accumulation_scheduler_refuses_any_deepspeed_strategy():
    trainer = L.Trainer(accelerator="cpu", strategy=ExactDeepSpeedStrategy())
    with pytest.raises(RuntimeError, match="does not support `accumulate_grad_batches` changing"):
        GradientAccumulationScheduler({0: 2}).on_train_start(trainer, Linear().module())


def test_lightning_gives_a_subclass_deepspeeds_precision_plugin():
    assert isinstance(
        L.Trainer(accelerator="cpu", strategy=ExactDeepSpeedStrategy()).precision_plugin, DeepSpeedPrecision
    )


def test_stock_zero_3_cannot_load_a_checkpoint_for_evaluation(tmp_path):
    def script(trainer, rank):
        trainer.fit(Linear(4, StockLinear).module(), loader_of([Linear().collate([(0, 1.0)])]))
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
        trainer.validate(Linear(4, NotesRows).module(), DataLoader(range(2)), ckpt_path=tmp_path / "saved.ckpt")

    outcomes = run(stock_deepspeed(stage=3), script, may_fail=True, use_distributed_sampler=False)
    assert_all_raise(outcomes, AttributeError, "no attribute 'load'")


class _Weight(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self):
        return self.weight.sum()


@contextmanager
def bare_engine(stage, **config):
    """DeepSpeed without Lightning, with an accumulation of 4. Every microbatch's true gradient is 1."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    config = {
        "zero_optimization": SMALL_BUCKETS | {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 0,
    } | config
    net = _Weight()
    with patch.object(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True):
        yield deepspeed.initialize(model=net, optimizer=torch.optim.SGD(net.parameters(), lr=1), config=config)[0]


def gradient_of_a_window(stage, backward, **config):
    def on_rank(rank):
        with bare_engine(stage, **config) as engine:
            for _ in range(4):
                backward(engine, engine())
                engine.step()
            return 1 - flat_weights(engine.module)[0].item()

    return on_ranks(2, on_rank)[0]


@pytest.mark.parametrize("stage", range(4))
def test_deepspeed_divides_by_the_accumulation_unless_told_not_to(stage):
    assert gradient_of_a_window(stage, lambda engine, loss: engine.backward(loss * 1)) == 1
    assert gradient_of_a_window(stage, lambda engine, loss: engine.backward(loss * 1, scale_wrt_gas=False)) == 4


def test_zero_0_divides_its_own_output_tensor_even_when_told_not_to():
    assert gradient_of_a_window(0, lambda engine, loss: engine.backward(loss, scale_wrt_gas=False)) == 1


def test_zero_0_in_float16_unscales_a_loss_that_it_never_scaled():
    config = {"fp16": {"enabled": True, "loss_scale": 8}}
    assert gradient_of_a_window(0, lambda engine, loss: engine.backward(loss * 1), **config) == 1 / 8


@pytest.mark.parametrize("stage", [1, 2])
def test_zero_grad_leaves_zero_1_and_2_holding_a_skipped_windows_gradient(stage):
    def on_rank(rank):
        with bare_engine(stage) as engine:
            engine.set_gradient_accumulation_boundary(stage == 1)
            engine.backward(engine() * math.nan)
            engine.zero_grad()
            engine.optimizer.zero_grad()
            engine.set_gradient_accumulation_boundary(True)
            engine.backward(engine() * 1)
            return engine.optimizer.averaged_gradients[0][0].isnan().any().item()

    assert on_ranks(2, on_rank)[0]  # the other rank's partition is padding


def test_under_zero_3_a_parameter_is_empty_outside_forward():
    def on_rank(rank):
        with bare_engine(3) as engine:
            return engine.module.weight.numel()

    assert on_ranks(2, on_rank) == [0, 0]
