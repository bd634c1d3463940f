"""Usage: train.py NODES STRATEGY... It trains on two ranks, with and without clipping."""

import sys

import lightning as L

from lit_loss import ExactDeepSpeedStrategy
from tests.harness.runs import QUIET
from tests.harness.tasks import Tokens
from tests.scripts.common import SavesOutcome, loader

if __name__ == "__main__":
    nodes = int(sys.argv[1])
    for strategy in sys.argv[2:]:
        for clip in (None, 0.1):
            trainer = L.Trainer(
                accelerator="cpu",
                strategy=ExactDeepSpeedStrategy(stage=0) if strategy == "zero_0" else strategy,
                num_nodes=nodes,
                devices=2 // nodes,
                accumulate_grad_batches=4,
                gradient_clip_val=clip,
                max_epochs=1,
                logger=False,
                callbacks=SavesOutcome(f"{strategy}_{clip}"),
                **QUIET,
            )
            trainer.fit(Tokens().module(), loader(), loader())
            seen, val_loss = (trainer.callback_metrics[name].item() for name in ("train_tokens_seen", "val_loss"))
            sys.stdout.write(f"{strategy} {clip} {seen} {val_loss}\n")  # in one piece, since the ranks share the output
