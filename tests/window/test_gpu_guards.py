"""What a GPU run does and a CPU run does not, provoked without a GPU. Half precision is in ``test_precision.py``."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from lit_loss import KeyedCount, LossTerm
from lit_loss.window.wire import collective_device
from tests.harness.diffusion import Diffusion, packed
from tests.harness.exactness import assert_updates
from tests.harness.layouts import ONE_DEVICE, TWO_RANKS, on
from tests.harness.meta import step_on_meta
from tests.harness.parallel import Fused, FusedDiffusion
from tests.harness.reference import rows_of, windows_of
from tests.harness.runs import loader_of, run
from tests.harness.tasks import LM, Tokens, each_reduction, pad, ragged_shards, weighted_row


@on(ONE_DEVICE, *TWO_RANKS)
def test_training_survives_evaluation_where_lightning_would_choose_inference_mode(layout):
    class NotesMode(LM):
        def validation_step(self, batch):
            self.seen.append((torch.is_inference_mode_enabled(), torch.is_grad_enabled()))
            return super().validation_step(batch)

    shards = ragged_shards(layout.ranks, 4)

    def script(trainer, rank):
        module, loader = Tokens(NotesMode).module(), loader_of(map(pad, shards[rank]))
        # Lightning asks for the backend only to choose `no_grad` on gloo.
        with patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):
            trainer.validate(module, loader, verbose=False)
            trainer.fit(module, loader, loader)
        return set(module.seen)

    arguments = {"accumulate_grad_batches": 2, "val_check_interval": 1, "num_sanity_val_steps": 2}
    outcomes = run(layout, script, use_distributed_sampler=False, **arguments)
    assert_updates(outcomes, Tokens(), windows_of(shards, 2))
    assert outcomes[0].result == {(False, False)} | ({(True, False)} if layout is ONE_DEVICE else set())


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.parametrize("task_class", [Tokens, Fused])
@each_reduction
def test_the_token_step_reads_no_value_from_the_device(options, task_class, is_packed, is_training):
    batch = pad(rows_of(ragged_shards(1, 2, make_row=weighted_row)))
    if is_packed:
        columns = torch.arange(batch["labels"].shape[1]).expand_as(batch["labels"])
        batch |= {"position_ids": columns % 4, "attention_mask": columns < 9, "group_id": columns // 4}
    task = task_class(options=options | {"label_smoothing": 0.1, "z_loss": 0.1}, columns=16)
    step_on_meta(task.module(), batch, is_training=is_training)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    "layout", [{}, {"block_size": 3, "shift_logits": True, "canvas_length": 12, "end_token_id": 0}]
)
@pytest.mark.parametrize("task_class", [Diffusion, FusedDiffusion])
@each_reduction
def test_the_diffusion_step_reads_no_value_from_the_device(options, task_class, layout, is_training):
    batch = packed(rows_of(ragged_shards(1, 2, make_row=weighted_row)))
    step_on_meta(task_class(options | layout, is_timed=True).module(), batch, is_training=is_training)


@pytest.mark.parametrize("is_training", [True, False])
def test_a_users_terms_read_no_value_from_the_device(is_training):
    class EveryKind(LM):
        def loss_counts(self, batch):
            keys = batch["input_ids"][:, 0]
            keyed = KeyedCount(keys, torch.ones_like(keys), keys + 1.0)
            return {"mean": (batch["labels"] >= 0).sum(), "sum": None, "keyed": keyed, "empty": 0}

        def loss_terms(self, batch):
            values, counts = self(batch["input_ids"]), self.loss_counts(batch)
            return {
                "mean": LossTerm.from_mean(values.mean(), counts["mean"]),
                "sum": LossTerm(values.sum(), None, 0.1),
                "keyed": LossTerm(values.sum((1, 2)), counts["keyed"]),
                "empty": LossTerm.from_mean(values.sum() / 0, 0),
            }

    step_on_meta(Tokens(EveryKind).module(), pad(rows_of(ragged_shards(1, 2))), is_training=is_training)


def test_the_meta_device_catches_a_step_that_would_stall():
    class Indexes(LM):
        def token_logits(self, batch):
            return super().token_logits(batch) * batch["labels"][batch["labels"] >= 0].numel()

    with pytest.raises((NotImplementedError, RuntimeError), match="nonzero"):
        step_on_meta(Tokens(Indexes).module(), pad(rows_of(ragged_shards(1, 2))), is_training=True)


@pytest.mark.parametrize(
    "copy",
    [
        lambda logits: logits * torch.ones(1).to(logits),
        lambda logits: logits * logits.new_tensor([1.0]),
        lambda logits: logits[torch.arange(len(logits))],
    ],
    ids=["to", "new_tensor", "index"],
)
def test_the_meta_device_catches_a_copy_that_would_stall(copy):
    class Copies(LM):
        def token_logits(self, batch):
            return copy(super().token_logits(batch))

    with pytest.raises(AssertionError, match="copies from the host"):
        step_on_meta(Tokens(Copies).module(), pad(rows_of(ragged_shards(1, 2))), is_training=True)


@pytest.mark.parametrize(
    ("backend", "device"), [(dist.Backend.NCCL, "cuda:3"), (dist.Backend.GLOO, "cpu"), ("cpu:gloo,cuda:nccl", "cpu")]
)
def test_a_collective_goes_where_its_backend_wants_it(backend, device):
    assert collective_device(backend, torch.device("cuda:3")) == torch.device(device)
