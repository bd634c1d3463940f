"""One of two forked ranks gets SIGTERM in its second window."""

import signal

import lightning as L
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint

from tests.harness.runs import loader_of
from tests.harness.tasks import Tokens, pad, ragged_shards


def terminate(trainer, module, batch, index):
    if (trainer.global_rank, index) == (1, 2):
        signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    callbacks = [LambdaCallback(on_train_batch_start=terminate), OnExceptionCheckpoint(".", "saved")]
    trainer = L.Trainer(
        strategy="exact_ddp_notebook", devices=2, accumulate_grad_batches=2, logger=False, callbacks=callbacks
    )
    trainer.fit(Tokens().module(), loader_of(map(pad, ragged_shards(1, 16)[0])))
