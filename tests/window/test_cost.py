"""What exactness costs, counted rather than timed. Timings are in ``benchmarks/``."""

import weakref

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from tests.harness.costs import CountsCollectives, NotesReads
from tests.harness.exactness import assert_updates
from tests.harness.layouts import DDP, ENGINES, ONE_DEVICE, STOCK_DDP, TWO_RANKS, ZERO_2, on
from tests.harness.reference import windows_of
from tests.harness.runs import fit, loader_of, run
from tests.harness.tasks import LM, StockLM, Tokens, pad, shards_with


def collectives(layout, module_class, *, windows, accumulation):
    def script(trainer, rank):
        shards = shards_with(*[[3] * windows * accumulation] * 2)
        with CountsCollectives() as mode:
            trainer.fit(Tokens(module_class).module(), loader_of(map(pad, shards[rank])))
        return mode.counts

    return run(layout, script, accumulate_grad_batches=accumulation, use_distributed_sampler=False)[0].result


def collectives_per_window(layout, module_class, accumulation):
    longer, shorter = (collectives(layout, module_class, windows=n, accumulation=accumulation) for n in (4, 3))
    return longer - shorter


class Prepares(LM):
    def prepare_window(self, microbatches, window):
        return microbatches


@on(DDP, ZERO_2)
@pytest.mark.parametrize("accumulation", [1, 8])
@pytest.mark.parametrize(("module_class", "expected"), [(LM, 2), (Prepares, 3)])
def test_our_collectives_are_per_window(layout, accumulation, module_class, expected):
    assert collectives_per_window(layout, module_class, accumulation)["ours"] == expected


@pytest.mark.parametrize("accumulation", [1, 8])
def test_ddp_has_no_collective_per_microbatch_where_stock_has_one(accumulation):
    assert collectives_per_window(STOCK_DDP, StockLM, accumulation).total() == 1 + accumulation
    assert collectives_per_window(DDP, LM, accumulation).total() == 1 + 2


@on(ONE_DEVICE, *TWO_RANKS)
def test_only_a_windows_last_microbatch_reads_from_the_device(layout):
    class Marks(LM):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch = {key: values.clone() for key, values in batch.items()}
            self.mode.mark([*batch.values(), *self.parameters()])
            return batch

        def on_train_batch_end(self, *_):
            self.seen.append(self.mode.reads > 0)
            self.mode.reads = 0

    def script(trainer, rank):
        module = Tokens(Marks).module()
        with NotesReads() as module.mode:
            trainer.fit(module, loader_of(map(pad, shards_with([3] * 8, [2] * 8)[rank])))
        return module.seen

    for outcome in run(layout, script, accumulate_grad_batches=4, use_distributed_sampler=False):
        assert outcome.result == [False, False, False, True] * 2


@on(*ENGINES)
def test_activation_memory_does_not_grow_with_the_accumulation(layout):
    class Held:
        def __init__(self, tensor):
            self.tensor = tensor

    class Weighs(LM):
        """Notes the bytes that autograd holds after each forward pass, and the logits that are still alive."""

        def on_train_start(self):
            self.held, self.logits = weakref.WeakSet(), []

        def hold(self, tensor):
            self.held.add(held := Held(tensor.detach() if tensor.grad_fn else tensor))
            return held

        def forward(self, input_ids):
            logits = self.net(input_ids)
            self.logits.append(weakref.ref(logits.untyped_storage()))
            return logits

        def training_step(self, batch):
            with torch.autograd.graph.saved_tensors_hooks(self.hold, lambda held: held.tensor):
                loss = super().training_step(batch)
            held_bytes = sum(held.tensor.nbytes for held in self.held)
            self.seen.append((held_bytes, sum(logits() is not None for logits in self.logits[:-1])))
            return loss

    def peaks(accumulation):
        shards = shards_with(*[[40] * 16] * layout.ranks)
        return [
            *map(
                max,
                zip(*fit(layout, Tokens(Weighs), shards, accumulate_grad_batches=accumulation)[0].result, strict=True),
            )
        ]

    held_bytes, earlier_logits = peaks(16)
    assert held_bytes == peaks(1)[0] > 0
    assert earlier_logits == 0


@pytest.mark.parametrize(
    ("workers", "expected"),
    [(0, [5] * 4 + [9] * 4 + [12] * 4), (1, [5, 6, 7, 8, 9, 10, 11, 12, 12, 12, 12, 12])],
    ids=["window_by_window", "steadily_from_workers"],
)
def test_the_reader_is_at_most_a_window_ahead(workers, expected):
    class Counting:
        num_workers, fetched = workers, 0

        def __iter__(self):
            for rows in shards[0]:
                self.fetched += 1
                yield pad(rows)

    shards, loader, fetched = shards_with([3] * 12), Counting(), []
    notes = LambdaCallback(on_train_batch_start=lambda *_: fetched.append(loader.fetched))
    outcomes = run(
        ONE_DEVICE,
        lambda trainer, _: trainer.fit(Tokens().module(), loader),
        accumulate_grad_batches=4,
        callbacks=[notes],
    )
    assert fetched == expected
    assert_updates(outcomes, Tokens(), windows_of(shards, 4))
