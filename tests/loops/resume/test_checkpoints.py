"""What lit_loss keeps in a checkpoint, and carrying on from one."""

from contextlib import chdir

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.harness.exactness import assert_updates, relative_error
from tests.harness.layouts import ENGINES, FSDP, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.reference import network_at, rows_of, windows_of
from tests.harness.runs import loader_of, run
from tests.harness.tasks import LM, VOCAB, StockLM, TinyLM, Tokens, pad, ragged_shards, shards_with


def train(layout, shards, *, task=None, load=None, save=None, **arguments):
    def script(trainer, rank):
        module = (task or Tokens()).module()
        trainer.fit(module, loader_of(map(pad, shards[rank])), ckpt_path=load)
        if save is not None:
            trainer.save_checkpoint(save)
        return getattr(module, "tokens_seen", None)

    return run(layout, script, accumulate_grad_batches=2, use_distributed_sampler=False, **arguments)


@on(*ENGINES)
def test_a_resumed_run_carries_on_exactly_and_keeps_its_token_count(layout, tmp_path):
    shards = shards_with([3, 5, 2], [1, 9])[: layout.ranks]
    per_epoch = 10 * layout.ranks
    first = train(layout, shards, save=tmp_path / "saved.ckpt")
    resumed = train(layout, shards, load=tmp_path / "saved.ckpt", max_epochs=2)
    assert [outcome.result for outcome in first + resumed] == [per_epoch] * layout.ranks + [
        2 * per_epoch
    ] * layout.ranks
    assert relative_error(resumed[0].weights[0], first[0].weights[-1]) == 0
    assert_updates(resumed, Tokens(), windows_of(shards, 2))
    assert resumed[0].global_step == 4
    assert resumed[0].engine_steps == (4 if layout.is_deepspeed else None)


@on(ZERO_3, FSDP)
def test_in_a_folder_of_shards_each_rank_writes_only_its_own_position(layout, tmp_path):
    shards, folder = shards_with([3, 5, 2], [1, 9]), tmp_path / "saved.ckpt"
    saver = ModelCheckpoint(tmp_path, "saved")
    train(layout, shards, callbacks=[saver], enable_checkpointing=True)
    shared = [*folder.glob("meta.pt"), *folder.glob("*/*model_states.pt")]
    entries = [torch.load(file, weights_only=False)["loops"]["fit_loop"]["lit_loss"] for file in shared]
    assert {(entry["position"]["ranks"], entry["position"]["rank_files"]) for entry in entries} == {(None, 2)}
    own = sorted(folder.glob("lit_loss/*"))
    assert [file.name for file in own if "random" in torch.load(file)] == ["rank_0.pt", "rank_1.pt"]

    def save_again(trainer, rank):
        """The run is over already, so it still has the position as it was read."""
        trainer.fit(Tokens().module(), loader_of(map(pad, shards[rank])), ckpt_path=folder)
        trainer.save_checkpoint(tmp_path / "again.ckpt")
        return ["random" in part for part in trainer.fit_loop.state_dict()["lit_loss"]["position"]["ranks"]]

    outcomes = run(layout, save_again, accumulate_grad_batches=2, use_distributed_sampler=False)
    assert [outcome.result for outcome in outcomes] == [[True, False], [False, True]]
    for file in own:
        assert torch.load(tmp_path / "again.ckpt" / "lit_loss" / file.name).keys() == torch.load(file).keys()

    own[1].write_bytes(own[1].read_bytes()[:100])
    for outcome in train(layout, shards, load=folder, max_epochs=2, may_fail=True):
        assert f"{own[1]} cannot be read" in str(outcome.error)

    own[1].unlink()
    resumed = train(layout, shards, load=folder, max_epochs=2)
    assert resumed[0].warned("lacks some of the files")
    assert_updates(resumed, Tokens(), windows_of(shards, 2))


@on(ZERO_2)
def test_deepspeed_says_where_a_checkpoint_for_a_url_goes(layout, tmp_path):
    def script(trainer, rank):
        trainer.fit(Tokens().module(), loader_of(map(pad, shards_with([3], [1])[rank])))
        with chdir(tmp_path):
            trainer.save_checkpoint("memory://saved.ckpt")

    assert run(layout, script, use_distributed_sampler=False)[0].warned("to the local folder memory:/saved.ckpt")
    assert (tmp_path / "memory:/saved.ckpt/latest").is_file()


@on(*ENGINES)
def test_a_checkpoint_is_validated_by_a_new_trainer(layout, tmp_path):
    shards = ragged_shards(layout.ranks, [3, 2])
    weights = train(layout, shards, save=tmp_path / "saved.ckpt")[0].weights[-1]

    def script(trainer, rank):
        loader = loader_of(map(pad, shards[rank]))
        return trainer.validate(Tokens().module(), loader, ckpt_path=tmp_path / "saved.ckpt", verbose=False)[0]

    expected = Tokens().perplexity(network_at(Tokens(), weights), rows_of(shards))
    for outcome in run(layout, script, use_distributed_sampler=False):
        assert outcome.result["val_perplexity"] == pytest.approx(expected, rel=1e-6)


@on(ZERO_2, ZERO_3)
def test_the_trainer_that_fitted_tests_an_earlier_checkpoint_with_frozen_and_tied_weights(layout, tmp_path):
    class Tied(Tokens):
        def build(self):
            net = TinyLM()
            net.mix, net.head = torch.nn.Linear(6, 6).requires_grad_(False), torch.nn.Linear(6, VOCAB)
            net.head.weight = net.embedding.weight
            return net

    shards = ragged_shards(2, 2)
    first_epoch = ModelCheckpoint(tmp_path, monitor="epoch", mode="min", save_top_k=2)

    def script(trainer, rank):
        module, loader = Tied().module(), loader_of(map(pad, shards[rank]))
        trainer.fit(module, loader)
        return trainer.test(module, loader, ckpt_path="best", verbose=False)[0]

    arguments = {"callbacks": [first_epoch], "enable_checkpointing": True, "use_distributed_sampler": False}
    for outcome in run(layout, script, max_epochs=2, **arguments):
        expected = Tied().perplexity(network_at(Tied(), outcome.weights[2]), rows_of(shards))
        assert outcome.result["test_perplexity"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("plans_its_steps", [False, True])
def test_a_stateful_loader_resumes_after_the_last_batch_that_was_used(plans_its_steps):
    class Stateful:
        position = 0

        def __len__(self):
            return 12

        def __iter__(self):
            while self.position < 12:
                self.position += 1
                yield pad(shards[0][self.position - 1])

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    class Plans(LM):
        def configure_optimizers(self):
            assert not plans_its_steps or self.trainer.estimated_stepping_batches == 3
            return super().configure_optimizers()

    def fit_from(path, **arguments):
        def script(trainer, rank):
            trainer.fit(Tokens(Plans).module(), Stateful(), ckpt_path=path)

        return run(ONE_DEVICE, script, accumulate_grad_batches=4, **arguments)

    shards = ragged_shards(1, 12)
    every_update = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    (whole,) = fit_from(None, callbacks=[every_update], enable_checkpointing=True)
    resumed = fit_from("step=1.ckpt")
    assert_updates(resumed, Tokens(), windows_of(shards, 4)[1:])
    assert torch.equal(resumed[0].weights[-1], whole.weights[-1])


def test_the_stored_format():
    train(ONE_DEVICE, shards_with([3, 5]), save="saved.ckpt")
    checkpoint = torch.load("saved.ckpt", weights_only=True)
    stored = checkpoint["loops"]["fit_loop"]["lit_loss"]
    (own,) = stored["position"].pop("ranks")
    position = {"epoch": 1, "batches": 0, "updates": 0, "total_batches": 2, "windows": 1}
    position |= {"world_size": 1, "loader_length": 2, "accumulation": 2, "uses": 1}
    batching = {"ranks": 1, "order": "fixed", "rows": 2, "withheld": 0, "max_tokens": None, "items": 2}
    batching |= {"per_microbatch": 1, "per_update": None, "drop_last": False}
    position |= {"batching": batching, "legs": [], "first_batch": 0}
    owed = {"steps": {}, "validation": False, "metrics": {}, "averages": []}
    assert stored == {"tokens_seen": 8, "position": position, "owed": owed, "format_version": 2}
    assert set(own) == {
        "loader_states",
        "is_exhausted",
        "order_digests",
        "random_at_start",
        "random",
        "random_before_ahead",
        "held",
        "has_dropped",
    }


def test_a_later_format_is_refused():
    train(ONE_DEVICE, shards_with([3, 5]), save="saved.ckpt")
    checkpoint = torch.load("saved.ckpt")
    checkpoint["loops"]["fit_loop"]["lit_loss"]["format_version"] = 3
    torch.save(checkpoint, "saved.ckpt")
    with pytest.raises(ValueError, match="Upgrade lit_loss"):
        train(ONE_DEVICE, shards_with([3, 5]), load="saved.ckpt", max_epochs=2)


@pytest.mark.parametrize(("saved_by", "resumed_by", "tokens_seen"), [(StockLM, LM, 8), (LM, StockLM, None)])
def test_checkpoints_move_between_stock_lightning_and_a_mixin(saved_by, resumed_by, tokens_seen):
    shards = shards_with([3, 5])
    (first,) = train(ONE_DEVICE, shards, task=Tokens(saved_by), save="saved.ckpt")
    (resumed,) = train(ONE_DEVICE, shards, task=Tokens(resumed_by), load="saved.ckpt", max_epochs=2)
    assert torch.equal(resumed.weights[0], first.weights[-1])
    assert (resumed.global_step, resumed.result) == (2, tokens_seen)
