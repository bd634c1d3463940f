"""Parameters that only some microbatches use, and parameters that are frozen or unfrozen during a run."""

import random
from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.checkpoint import checkpoint

from tests.harness.exactness import assert_exact, relative_error
from tests.harness.layouts import DDP, ENGINES, OFFLOAD, ONE_DEVICE, ZERO, ZERO_0, ZERO_1, ZERO_2, ZERO_3, on, zero
from tests.harness.reference import sgd_update, windows_of
from tests.harness.runs import assert_all_raise, fit
from tests.harness.tasks import LM, VOCAB, TinyLM, Tokens, pad, ragged_row, ragged_shards


class WithImages(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.projector = TinyLM(), torch.nn.Linear(1, VOCAB)

    def forward(self, input_ids, image=None):
        return self.text(input_ids) if image is None else self.text(input_ids) + self.projector(image)


class Multimodal(LM):
    def forward(self, input_ids, image=None):
        return self.net(input_ids, image)


@dataclass
class SomeRowsHaveImages(Tokens):
    module_class: type = Multimodal

    def build(self):
        return WithImages()

    def objective(self, net, rows):
        logits = [
            net(batch["input_ids"], batch["image"].double() if "image" in batch else None)[0, :-1]
            for batch in (pad([row]) for row in rows)
        ]
        return torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat([row["labels"][1:] for row in rows]))


def shards_with_images(*ranks):
    """``"010"`` gives a rank three microbatches, of which the second has an image."""
    rng = random.Random(0)
    return [
        [[ragged_row(rng) | ({"image": torch.ones(1, 1)} if flag == "1" else {})] for flag in rank] for rank in ranks
    ]


@on(*ENGINES, *OFFLOAD, zero(1, ranks=1, name="_1_rank"), zero(2, ranks=1, name="_1_rank"))
@pytest.mark.parametrize("pattern", ["100010", "000001"])
def test_a_branch_that_the_last_microbatch_skips_keeps_its_gradient(layout, pattern):
    assert_exact(layout, SomeRowsHaveImages(), shards_with_images(*[pattern] * layout.ranks), 3)


@on(DDP, ZERO_0, ZERO_1, OFFLOAD[0], ZERO_2.with_options(find_unused_parameters=True))
def test_a_branch_may_be_used_by_one_rank_alone(layout):
    assert_exact(layout, SomeRowsHaveImages(), shards_with_images("100001000", "000010001"), 3)


def test_zero_3_cannot_find_unused_parameters():
    with pytest.raises(ValueError, match="use stage 2"):
        ZERO_3.with_options(find_unused_parameters=True).trainer_arguments()


def test_unused_parameters_behind_reentrant_checkpointing_are_refused_by_name():
    class Checkpoints(Multimodal):
        def forward(self, input_ids):
            text = self.net.text
            return text.head(checkpoint(text.mix, text.embedding(input_ids), use_reentrant=True))

    outcomes = fit(DDP, SomeRowsHaveImages(Checkpoints), ragged_shards(2, 1), may_fail=True)
    assert_all_raise(outcomes, RuntimeError, "use_reentrant=False")


def test_a_static_graph_is_exact_without_accumulation_and_refused_with_it():
    layout, shards = DDP.with_options(static_graph=True), ragged_shards(2, 3)
    assert_exact(layout, Tokens(), shards, 1)
    assert_all_raise(
        fit(layout, Tokens(), shards, accumulate_grad_batches=2, may_fail=True), ValueError, "static_graph"
    )


class StartsFrozen(LM):
    def __init__(self, task):
        super().__init__(task)
        self.net.embedding.requires_grad_(False)


def toggling_at(*batch_indices):
    def toggle(trainer, module, batch, batch_idx):
        if batch_idx in batch_indices:
            module.net.embedding.requires_grad_(not module.net.embedding.weight.requires_grad)

    return [LambdaCallback(on_train_batch_start=toggle)]


@on(ONE_DEVICE, DDP, DDP.with_options(gradient_as_bucket_view=True))
@pytest.mark.parametrize("accumulation", [1, 3])
def test_unfreezing_and_freezing_between_windows_is_exact(layout, accumulation):
    shards, task = ragged_shards(layout.ranks, 4 * accumulation), Tokens(StartsFrozen)
    callbacks = toggling_at(accumulation, 3 * accumulation)
    for outcome in fit(layout, task, shards, accumulate_grad_batches=accumulation, callbacks=callbacks):
        steps = zip(outcome.weights, outcome.weights[1:], windows_of(shards, accumulation), strict=False)
        for is_frozen, (old, new, rows) in zip([True, False, False, True], steps, strict=True):
            expected = sgd_update(task, old, rows).change
            if is_frozen:
                expected[: TinyLM().embedding.weight.numel()] = 0
            assert relative_error(new - old, expected) <= 1e-5


@on(DDP, *ZERO)
def test_unfreezing_that_the_engine_would_miss_is_refused(layout):
    callbacks = toggling_at(2 if layout.is_deepspeed else 3)
    arguments = {"accumulate_grad_batches": 2, "callbacks": callbacks, "may_fail": True}
    outcomes = fit(layout, Tokens(StartsFrozen), ragged_shards(2, 4), **arguments)
    assert_all_raise(outcomes, RuntimeError, "net.embedding.weight was frozen or unfrozen")
    assert [len(outcome.updates) for outcome in outcomes] == [1, 1]
