"""A sharded run's checkpoints load in any other layout."""

import random

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lit_loss.data import TextDataModule
from tests.harness.layouts import DATA_SEQUENCE, DATA_TENSOR, DDP, FSDP, ONE_DEVICE, TENSOR, Layout, model_parallel
from tests.harness.parallel import ShippedLM, ShippedTokens
from tests.harness.runs import assert_all_raise, flat_weights, run
from tests.harness.tasks import StockLM, Tokens, pad, ragged_row

ROWS = [ragged_row(random.Random(seed)) for seed in range(12)]
ONE_RANK = model_parallel("one_rank")
IN_ONE_FILE = {"save_distributed_checkpoint": False}


class WithAdam(ShippedLM):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.03, eps=1e-3)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]


def train(layout, *, steps, load=None, save=None, **arguments):
    def script(trainer, _):
        module = ShippedTokens(WithAdam).module()
        data = TextDataModule(dataset=ROWS, val_fraction=0, test_fraction=0, batch_size=1, global_batch_size=4)
        trainer.fit(module, data, ckpt_path=load)
        if save is not None:
            trainer.save_checkpoint(save)
        return flat_weights(module), module.tokens_seen

    return run(layout, script, max_steps=steps, max_epochs=2, limit_val_batches=0, **arguments)


@pytest.fixture(scope="module")
def unbroken():
    return train(ONE_DEVICE, steps=4)[0].result


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (FSDP, ONE_RANK),
        (FSDP, DATA_TENSOR),
        (DATA_TENSOR, FSDP),
        (DATA_SEQUENCE, TENSOR),
        (DATA_TENSOR.with_options(**IN_ONE_FILE), ONE_DEVICE),
        (FSDP.with_options(**IN_ONE_FILE), DDP),
        (ONE_DEVICE, DATA_TENSOR),
    ],
    ids=lambda layout: layout.name,
)
def test_a_run_carries_on_in_another_layout(first, second, unbroken, tmp_path):
    train(first, steps=2, save=tmp_path / "run.ckpt")
    for outcome in train(second, steps=4, load=tmp_path / "run.ckpt"):
        torch.testing.assert_close(outcome.result, unbroken, rtol=0, atol=1e-5)
        assert len(outcome.updates) == 2


def test_saving_before_the_first_step_leaves_adam_untouched(unbroken, tmp_path):
    saves = LambdaCallback(on_train_start=lambda trainer, _: trainer.save_checkpoint(tmp_path / "start.ckpt"))
    for arguments in ({"callbacks": [saves]}, {"load": tmp_path / "start.ckpt"}):
        torch.testing.assert_close(train(FSDP, steps=4, **arguments)[0].result, unbroken, rtol=0, atol=1e-5)


def test_a_file_and_a_folder_replace_each_other(tmp_path):
    for is_folder in (True, False, True):
        train(FSDP.with_options(save_distributed_checkpoint=is_folder), steps=1, save=tmp_path / "out" / "run.ckpt")
        assert [path.is_dir() for path in (tmp_path / "out").iterdir()] == [is_folder]


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    train(FSDP, steps=1, save=tmp_path / "run.ckpt")

    def script(trainer, _):
        trainer.validate(Tokens().module(), DataLoader(ROWS, collate_fn=pad), ckpt_path=tmp_path / "run.ckpt")

    assert_all_raise(run(FSDP, script, may_fail=True), RuntimeError, "size mismatch for net.embedding.weight")


class ShardsItself(StockLM):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.03)


STOCK = Layout("stock", 2, ModelParallelStrategy, {"data_parallel_size": 2, "tensor_parallel_size": 1})


def fit_stock_module(layout, epochs, *, load=None, save=None, **arguments):
    def script(trainer, rank):
        module = Tokens(ShardsItself).module()
        trainer.fit(module, DataLoader(ROWS[rank::2], 6, collate_fn=pad), ckpt_path=load)
        if save is not None:
            trainer.save_checkpoint(save)
        return flat_weights(module)

    return run(layout, script, max_epochs=epochs, use_distributed_sampler=False, **arguments)[0].result


@pytest.mark.parametrize(("first", "second"), [(STOCK, FSDP), (FSDP, STOCK)], ids=lambda layout: layout.name)
def test_folders_move_to_and_from_the_stock_strategy(first, second, tmp_path):
    fit_stock_module(first, 1, save=tmp_path / "run.ckpt")
    torch.testing.assert_close(fit_stock_module(second, 2, load=tmp_path / "run.ckpt"), fit_stock_module(first, 2))


def test_the_stock_strategy_steps_adam_when_it_saves_before_the_first_step(tmp_path):
    """When this fails, Lightning's own code can save and load our folders."""
    saves = LambdaCallback(on_train_start=lambda trainer, _: trainer.save_checkpoint(tmp_path / "start.ckpt"))
    assert not torch.allclose(fit_stock_module(STOCK, 1, callbacks=[saves]), fit_stock_module(STOCK, 1), atol=1e-4)
