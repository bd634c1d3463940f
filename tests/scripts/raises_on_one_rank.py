"""One of two ranks raises in its second window, and a callback wants to save on exceptions."""

import sys

import lightning as L
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint

from lit_loss.loops import saving
from tests.harness.runs import loader_of
from tests.harness.tasks import Tokens, pad, ragged_shards


def save_or_raise(trainer, module, batch, index):
    if index == 2:
        trainer.save_checkpoint("last.ckpt")
    if index == 3 and trainer.global_rank == int(sys.argv[1]):
        raise ValueError("a bad row")


if __name__ == "__main__":
    saving.SECONDS_TO_MEET = 1.0
    savers = [OnExceptionCheckpoint(".", "last"), ModelCheckpoint(".", save_on_exception=True, save_last=True)]
    callbacks = [LambdaCallback(on_train_batch_start=save_or_raise)]
    callbacks += [saver for saver in savers if type(saver).__name__ == sys.argv[2]]
    trainer = L.Trainer(
        strategy="exact_ddp", devices=2, accumulate_grad_batches=2, max_epochs=1, logger=False, callbacks=callbacks
    )
    trainer.fit(Tokens().module(), loader_of(map(pad, ragged_shards(1, 16)[0])))
