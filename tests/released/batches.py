"""The batches that a module is given under some data settings."""

from contextlib import chdir

import lightning as L
import torch

from lit_loss import TokenLossMixin
from lit_loss.data import PackedBatchSampler, TextDataModule, collate_packed, collate_padded
from tests.harness.runs import run
from tests.released.releases import LAYOUTS


class Listener(TokenLossMixin, L.LightningModule):
    """The cheapest model that trains. It keeps each real batch, with the update that it belongs to."""

    def __init__(self):
        super().__init__(shift=True)
        self.logits = torch.nn.Parameter(torch.zeros(257))
        self.seen = {"train": [], "val": [], "test": []}

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return self.logits.expand(*input_ids.shape, -1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_batch_start(self, batch, *_):
        self._keep("train", batch, epoch=self.current_epoch, update=self.global_step)

    def on_validation_batch_start(self, batch, *_):
        self._keep("val", batch)

    def on_test_batch_start(self, batch, *_):
        self._keep("test", batch)

    def _keep(self, split, batch, **when):
        if not self.is_filler:
            self.seen[split].append(when | _as_lists(batch))


def batches(folder, case, cache_dir):
    """For each rank and split, the batches of two epochs of training, each with its validation, and of a test."""

    def script(trainer, rank):
        with chdir(folder):
            L.seed_everything(5, verbose=False)
            module, data = Listener(), TextDataModule(**case["data"], cache_dir=cache_dir)
            trainer.fit(module, data)
            trainer.test(module, data, verbose=False)
        return module.seen

    return [outcome.result for outcome in run(LAYOUTS[case["layout"]], script, max_epochs=2, logger=False)]


def packs(case):
    """What the public sampler and collators make of some documents, in the second epoch."""
    documents = [{"input_ids": torch.arange(length) + length} for length in case["lengths"]]
    sampler = PackedBatchSampler(case["lengths"], **case["options"])
    sampler.set_epoch(1)
    chosen = [[documents[index] for index in pack] for pack in sampler]
    return [{"packed": _as_lists(collate_packed(pack)), "padded": _as_lists(collate_padded(pack))} for pack in chosen]


def tokens(folder, case):
    with chdir(folder):
        tokenizer = TextDataModule(tokenizer_name=case["tokenizer_name"]).tokenizer
    ids = list(tokenizer.encode(case["text"]))
    return {"ids": ids, "text": tokenizer.decode(ids), "start_id": tokenizer.start_id, "end_id": tokenizer.end_id}


def _as_lists(batch):
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in batch.items()}
