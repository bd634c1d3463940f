"""One rank's run in ``benchmarks.errors`` under Lightning, stock and with lit_loss."""

import math

import lightning as L
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from benchmarks.errors_task import MICROBATCH, ZERO_BUCKETS, CannotRun, Record, collate, dataset_of, engine_of, network
from lit_loss import ExactDeepSpeedStrategy, TokenLossMixin
from tests.harness.runs import QUIET


class Base(L.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.net, self.learning_rate = network(), learning_rate

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.learning_rate)


class Stock(Base):
    def training_step(self, batch):
        return self.net(**batch).loss

    def validation_step(self, batch):
        self.log("val_loss", self.net(**batch).loss, batch_size=len(batch["input_ids"]), sync_dist=True)


class StockSharded(Stock):
    def configure_model(self):
        for unit in (*self.net.gpt_neox.layers, self.net):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])


class Ours(TokenLossMixin, Base):
    def __init__(self, learning_rate):
        super().__init__(shift=True, learning_rate=learning_rate)

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids=input_ids, attention_mask=attention_mask)


class NoteWeights(L.Callback):
    def __init__(self, record):
        self.record = record

    def on_train_start(self, trainer, module):
        self.record.engine = engine_of(trainer.strategy.model)
        self.record.note_weights(module.net)

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == len(self.record.weights):
            self.record.note_weights(module.net)


def fit(module, strategy, layout, training, validation):
    record = Record()
    record.watch(module.net, lambda: getattr(module, "is_filler", False))
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=layout.ranks,
        strategy=strategy if layout.ranks > 1 else "auto",
        accumulate_grad_batches=layout.accumulation,
        max_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        callbacks=[NoteWeights(record)],
        **QUIET,
    )
    trainer.fit(
        module,
        DataLoader(dataset_of(training), MICROBATCH, shuffle=True, collate_fn=collate),
        DataLoader(dataset_of(validation), MICROBATCH, collate_fn=collate),
    )
    return record, trainer.callback_metrics


def run_stock(layout, training, validation, learning_rate):
    module, strategy = Stock(learning_rate), "ddp"
    if layout.stage is not None:
        strategy = DeepSpeedStrategy(stage=layout.stage, **ZERO_BUCKETS)
    elif layout.is_fsdp:
        module = StockSharded(learning_rate)
        strategy = ModelParallelStrategy(data_parallel_size=layout.ranks, tensor_parallel_size=1)
    try:
        record, metrics = fit(module, strategy, layout, training, validation)
    except RuntimeError as error:
        if "only supported on CUDA" in str(error):
            raise CannotRun(str(error)) from error
        raise
    record.perplexity = math.exp(metrics["val_loss"])
    return record


def run_ours(layout, training, validation, learning_rate):
    strategy = "exact_fsdp" if layout.is_fsdp else "exact_ddp"
    if layout.stage is not None:
        strategy = ExactDeepSpeedStrategy(stage=layout.stage, **ZERO_BUCKETS)
    record, metrics = fit(Ours(learning_rate), strategy, layout, training, validation)
    record.perplexity = float(metrics["val_perplexity"])
    return record
