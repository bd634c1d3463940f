"""A run that stops between two updates on the same rollouts carries on with those rollouts."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_loss.data.samplers import WindowSampler
from tests.harness.diffusion import right_padded
from tests.harness.grpo import GRPO, prompt_shards, with_answers
from tests.harness.layouts import DDP, FSDP, ONE_DEVICE, ZERO_3
from tests.harness.reference import rows_of
from tests.harness.runs import run

ROWS = [row | {"sample_id": torch.tensor(i)} for i, row in enumerate(rows_of(prompt_shards(1, 5))[:5])]
LOADERS = {
    "plain": lambda: DataLoader(ROWS, 1, shuffle=True, collate_fn=right_padded),
    "stateful": lambda: StatefulDataLoader(ROWS, 1, shuffle=True, collate_fn=right_padded),
    "skipping": lambda: DataLoader(ROWS, batch_sampler=WindowSampler(5, per_microbatch=1), collate_fn=with_answers),
}


def train(layout, loader, *, folder=None, every=1, load=None):
    """Into a second epoch. Each has a window of 4 prompts and one of 1, which serve 2 updates each."""

    def script(trainer, rank):
        L.seed_everything(0, verbose=False)
        options = {"updates_per_rollout": 2, "group_size": 2}
        trainer.fit(GRPO(options, learning_rate=0.1).module(), LOADERS[loader](), ckpt_path=load)

    saving = [ModelCheckpoint(folder, "{step}", every_n_train_steps=every, save_top_k=-1)] if folder else []
    arguments = {"callbacks": saving, "enable_checkpointing": bool(saving), "max_epochs": 2, "max_steps": 5}
    return run(layout, script, accumulate_grad_batches=4 // layout.ranks, **arguments)[0]


@pytest.mark.parametrize(
    ("layout", "loader", "steps"),
    [
        (ONE_DEVICE, "plain", [1, 3, 4]),
        (ONE_DEVICE, "stateful", [1]),
        (DDP, "skipping", [3]),
        (ZERO_3, "plain", [3]),
        (FSDP, "stateful", [3]),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_it_ends_with_the_weights_of_an_unbroken_run(layout, loader, steps, tmp_path):
    unbroken = train(layout, loader, folder=tmp_path, every=steps[0])
    for step in steps:
        resumed = train(layout, loader, load=tmp_path / f"step={step}.ckpt")
        assert not resumed.warned("The checkpoint is")
        assert len(resumed.weights) == 6 - step
        assert all(map(torch.equal, resumed.weights, unbroken.weights[step:]))


def test_in_another_layout_it_is_exact_after_a_windows_last_update_and_warns_before(tmp_path):
    unbroken = train(DDP, "plain", folder=tmp_path)
    exact, redrawn = (train(ONE_DEVICE, "plain", load=tmp_path / f"step={step}.ckpt") for step in (2, 1))
    torch.testing.assert_close(exact.weights[-1], unbroken.weights[-1], rtol=1e-5, atol=1e-5)
    assert not exact.warned("drawn again")
    assert redrawn.warned("drawn again")
    assert [len(outcome.updates) for outcome in (exact, redrawn)] == [3, 4]
