"""Regrouping for a step on a GPU."""

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from tests.harness.devices import DEVICE
from tests.harness.exactness import assert_exact
from tests.harness.layouts import Layout
from tests.harness.tasks import ragged_shards
from tests.window.regroup.tasks import BothWays, NotingLM

pytestmark = pytest.mark.gpu


class NotesPinning(NotingLM):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.pinned = {*getattr(self, "pinned", ()), *(values.is_pinned() for values in batch.values())}
        return batch


@pytest.mark.parametrize("source", ["pinned", "on_device"])
def test_batches_that_are_pinned_stay_so_and_those_on_the_device_are_exact_too(source):
    def as_loader(batches):
        if source == "on_device":
            batches = [{key: values.to(DEVICE) for key, values in batch.items()} for batch in batches]
        return DataLoader(list(batches), batch_size=None, pin_memory=source == "pinned")

    pinned = set()
    notes = LambdaCallback(on_train_end=lambda _, module: pinned.update(module.pinned))
    layout, shards = Layout("device", 1, accelerator=DEVICE), ragged_shards(1, 6, seed=3)
    assert_exact(layout, BothWays(NotesPinning), shards, 3, as_loader=as_loader, callbacks=[notes])
    assert pinned == {source == "pinned" and DEVICE == "cuda"}
