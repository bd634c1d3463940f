"""Training, validating and generating with the ``lit-loss`` command, in a folder that holds each run's files."""

import json
import warnings
from contextlib import chdir

import lightning as L
import torch
from torch.utils.data import DataLoader

from tests.harness.command import ON_CPU, in_table, lit_loss
from tests.harness.layouts import ONE_DEVICE
from tests.harness.runs import QUIET, flat_weights
from tests.released.releases import LAYOUTS

SAVED_AT_UPDATE = 2


class Watcher(L.Callback):
    """Writes the weights at the start and the end of training.

    Given a path, it saves a checkpoint on the way, which then counts as the start. ``ModelCheckpoint`` would store its
    absolute folder in the checkpoint.
    """

    def __init__(self, checkpoint: str | None = None):
        self.checkpoint = checkpoint

    def on_train_start(self, trainer, module):
        self.start = flat_weights(module).float()

    def on_train_batch_end(self, trainer, module, *_):
        if self.checkpoint and trainer.global_step == SAVED_AT_UPDATE:
            assert trainer.current_epoch == 0, "The checkpoint must be from inside the first epoch."
            assert not trainer.is_last_batch, "The checkpoint must be from inside the first epoch."
            trainer.save_checkpoint(self.checkpoint)
            self.checkpoint, self.start = None, flat_weights(module).float()

    def on_train_end(self, trainer, module):
        counts = {"updates": trainer.global_step, "tokens_seen": int(module.tokens_seen)}
        ending = {"start": self.start, "end": flat_weights(module).float(), "counts": counts}
        if trainer.is_global_zero:
            torch.save(ending, f"{trainer.default_root_dir}/ending.pt")


def checkpoint_of(name):
    return f"runs/{name}/inside.ckpt"


def config_of(name):
    return f"runs/{name}/config.yaml"


def fit(folder, layout, output, *given, save_to=None):
    """What :class:`Watcher` wrote, and the warnings of all ranks."""
    watcher = {"class_path": f"{__name__}.Watcher", "init_args": {"checkpoint": save_to}}
    given = [*given, f"--trainer.callbacks={json.dumps([watcher])}", f"--trainer.default_root_dir={output}"]

    def on_rank(_):
        with chdir(folder), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lit_loss("fit", *given)
        return [str(warning.message) for warning in caught]

    warned = [text for texts in layout.call(on_rank) for text in texts]
    return torch.load(output / "ending.pt"), warned


def validation_loss(folder, name, case, output):
    """A file must do alone, and on one device. A folder gets its run's config and ranks."""
    given, layout = ["--ckpt_path", checkpoint_of(name), *ON_CPU, f"--trainer.default_root_dir={output}"], ONE_DEVICE
    if (folder / checkpoint_of(name)).is_dir():
        given, layout = ["--config", config_of(name), *given], LAYOUTS[case["layout"]]

    def on_rank(_):
        with chdir(folder):
            return lit_loss("validate", *given)

    return in_table(layout.call(on_rank)[0], "val_loss")


def generated(folder, name):
    with chdir(folder):
        given = ["--device=cpu", "--prompt=the ", "--max_new_tokens=12"]
        return lit_loss("generate", "--ckpt_path", checkpoint_of(name), *given)


def train_once(module, batch):
    """The Trainer, after one update on a batch that is given as lists."""
    # The root is relative, so that a pickled Trainer holds no path of this machine.
    options = QUIET | {"logger": False, "limit_val_batches": 0, "default_root_dir": "."}
    trainer = L.Trainer(accelerator="cpu", devices=1, max_steps=1, **options)
    trainer.fit(module, DataLoader([{key: torch.tensor(rows) for key, rows in batch.items()}], batch_size=None))
    return trainer
