"""A regrouped run makes the updates of one batch, for each objective and on each engine."""

import random
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from lit_loss import DistillationMixin
from lit_loss.data import collate_padded
from lit_loss.window.regroup import neighbours
from tests.harness import diffusion, resuming
from tests.harness.diffusion import Diffusion, assert_exact_with_noise, right_padded
from tests.harness.exactness import assert_exact, assert_updates
from tests.harness.layouts import DATA_SEQUENCE, DATA_TENSOR, DDP, DDP_3, FSDP, ONE_DEVICE, ZERO_2, ZERO_3, on
from tests.harness.parallel import Fused
from tests.harness.preferences import Preferences, uneven_pairs
from tests.harness.reference import windows_of
from tests.harness.runs import assert_all_raise, fit, loader_of, run
from tests.harness.tasks import VOCAB, ragged_shards, row_of, weighted_row
from tests.window.regroup.tasks import ON, BothWays, NotingLM, on_left, tokens_in


def with_positions(collate, rows):
    return collate([row | {"position_ids": torch.arange(len(row["input_ids"]))} for row in rows])


def with_shared_positions(rows):
    batch = right_padded(rows)
    return batch | {"position_ids": torch.arange(batch["input_ids"].shape[1])}


def on_both_sides(rows):
    """With a row of nothing but padding."""
    batch = right_padded(rows)
    return {key: F.pad(values, (2, 1, 0, 1), value=-100 * (key == "labels")) for key, values in batch.items()}


def with_shift_labels(rows):
    batch = on_left([row | {"labels": F.pad(row["labels"][1:], (0, 1), value=-100)} for row in rows])
    return {key.replace("labels", "shift_labels"): values for key, values in batch.items()}


LAYOUTS_OF_ROWS = {
    "right": {},
    "left_with_real_labels_at_padding": {"collate": diffusion.left_padded},
    "left_without_shift": {"collate": on_left, "shift": False},
    "right_without_shift": {"shift": False},
    "shift_labels": {"collate": with_shift_labels},
    "left_with_positions": {"collate": partial(with_positions, on_left)},
    "shared_positions": {"collate": with_shared_positions},
    "both_sides_and_empty_rows": {"collate": on_both_sides},
    "padded_packs": {"collate": diffusion.packed},
}


@pytest.mark.parametrize("name", LAYOUTS_OF_ROWS)
def test_any_padding_gives_the_same_update_from_fewer_tokens_in_no_larger_microbatches(name):
    task, shards = BothWays(**LAYOUTS_OF_ROWS[name]), ragged_shards(1, 10, seed=3)
    if name == "padded_packs":  # two documents share a row, so a microbatch needs more of them to hold padding
        shards = [[[*rows, *rows] for rows in shards[0]]]
    (outcome,) = assert_exact(ONE_DEVICE, task, shards, 4)
    given = [tuple(task.collate(rows)["input_ids"].shape) for rows in shards[0]]
    assert len(outcome.result) == len(given)
    assert tokens_in(outcome.result) < tokens_in(given)
    for start in range(0, 10, 4):
        before, after = ([r * w for r, w in shapes[start : start + 4]] for shapes in (given, outcome.result))
        assert max(after) <= max(before)


@on(DDP_3, ZERO_2, ZERO_3, FSDP)
def test_uneven_ranks_short_windows_and_weighted_groups_are_exact_on_each_engine(layout):
    task = BothWays(options=ON | {"reduction": "group_mean"}, collate=on_left)
    lengths = [7, 4, 0][: layout.ranks]
    outcomes = assert_exact(layout, task, ragged_shards(layout.ranks, lengths, make_row=weighted_row), 3)
    assert [len(outcome.result) for outcome in outcomes] == lengths
    assert {outcome.hooks["on_train_batch_end"] for outcome in outcomes} == {7}


@dataclass
class FusedWithMask(Fused):
    options: dict = field(default_factory=ON.copy)
    collate: object = right_padded


@on(DATA_TENSOR, DATA_SEQUENCE)
def test_replicas_regroup_alike(layout):
    assert_exact(layout, FusedWithMask(), ragged_shards(2, [5, 3]), 3)


def test_a_rank_with_long_rows_shares_them_with_its_neighbour():
    rng = random.Random(0)
    shards = [[[row_of(length, rng) for _ in range(2)] for _ in range(2)] for length in (19, 1)]
    first, second = assert_exact(DDP, BothWays(), shards, 2)
    assert first.result == second.result == [(2, 20), (2, 2)]


def test_rows_travel_only_inside_a_group_and_only_to_the_rank_that_takes_them():
    layout, task, shards = replace(DDP, ranks=4), BothWays(), ragged_shards(4, 2, seed=1)
    for rank, shard in enumerate(shards):
        shard[:] = [[row | {"name": f"<row {rank}.{i}.{j}>"} for j, row in enumerate(b)] for i, b in enumerate(shard)]

    def collate(rows):
        return right_padded([{k: row[k] for k in ("input_ids", "labels")} for row in rows]) | {
            "name": [row["name"] for row in rows]
        }

    def script(trainer, rank):
        received, trained, all_to_all = [], [], dist.all_to_all_single

        def noting(output, *args, **kwargs):
            all_to_all(output, *args, **kwargs)
            received.append(output.numpy().tobytes())

        trainer.callbacks.append(LambdaCallback(on_train_batch_start=lambda *args: trained.extend(args[2]["name"])))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(neighbours, "MOST_NEIGHBOURS", 2)
            patch.setattr(neighbours, "_groups", {})
            patch.setattr(dist, "all_to_all_single", noting)
            trainer.fit(task.module(), loader_of(map(collate, shards[rank])))
        names = [row["name"] for shard in shards for rows in shard for row in rows]
        return {name for name in names if name.encode() in b"".join(received)}, set(trained)

    outcomes = run(layout, script, accumulate_grad_batches=2, use_distributed_sampler=False)
    assert_updates(outcomes, task, windows_of(shards, 2))
    for rank, (received, trained) in enumerate(outcome.result for outcome in outcomes):
        assert received == {name for name in trained if not name.startswith(f"<row {rank}.")}
        assert all(name.startswith(f"<row {rank ^ 1}.") for name in received)
    assert any(outcome.result[0] for outcome in outcomes)


@pytest.mark.parametrize(
    ("options", "collate"),
    [
        ({"estimator": "time", "shift_logits": True}, diffusion.left_padded),
        ({"canvas_length": 14, "end_token_id": 1}, diffusion.left_padded),
        ({"block_size": 3, "end_token_id": 1}, right_padded),
    ],
    ids=["plain", "canvas", "blocks"],
)
def test_diffusion_draws_the_noise_that_it_would_without(options, collate):
    task, shards = Diffusion(options, collate), ragged_shards(2, [5, 3], make_row=weighted_row)
    windows = diffusion.with_noise(task, windows_of(shards, 3))
    assert_updates(fit(DDP, replace(task, options=options | ON), shards, accumulate_grad_batches=3), task, windows)


def test_short_prompts_on_a_canvas_make_no_microbatch_larger():
    rng, task = random.Random(0), Diffusion(ON | {"canvas_length": 30, "end_token_id": 1}, learning_rate=0.3)
    shards = [[[row_of(length, rng) for length in (25, 1, 1, 1)] for _ in range(2)]]
    (outcome,) = assert_exact_with_noise(ONE_DEVICE, replace(task, module_class=diffusion.NotesNoise), shards, 2)
    assert [tuple(masked.shape) for masked, _ in outcome.result] == [(4, 31)] * 2


@dataclass
class RegroupedPreferences(Preferences):
    def module(self):
        module = super().module()
        module.regroup = True
        module.on_train_batch_start = lambda batch, _: module.seen.extend(s["labels"].shape for s in batch.values())
        return module


@on(ONE_DEVICE, DDP)
def test_a_pair_stays_together_and_each_side_is_trimmed_by_itself(layout):
    task, shards = RegroupedPreferences({"beta": 0.5, "token_loss_weight": 0.2}), uneven_pairs(layout.ranks)
    first, *_ = assert_exact(layout, task, shards, 4)
    given = [side["labels"].shape for pairs in shards[0] for side in task.collate(pairs).values()]
    assert tokens_in(first.result) < tokens_in(given)


class Student(DistillationMixin, NotingLM):
    def __init__(self, task):
        NotingLM.__init__(self, task)
        self.teacher = teacher_network()


def teacher_network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return diffusion.TinyDenoiser(VOCAB)


@dataclass
class Distilled(BothWays):
    module_class: type = Student

    def objective(self, net, rows):
        def log_probs(model, row):
            return model(row["input_ids"][None])[0, :-1, :VOCAB][row["labels"][1:] != -100].log_softmax(-1)

        own, taught = (torch.cat([log_probs(m, row) for row in rows]) for m in (net, teacher_network().double()))
        return F.kl_div(own, taught.detach(), log_target=True, reduction="batchmean")


def test_a_teacher_sees_the_regrouped_rows():
    assert_exact(ONE_DEVICE, Distilled(collate=on_left), ragged_shards(1, 4), 4)


class Prepared(NotingLM):
    def prepare_window(self, microbatches, window):
        self.seen += [tuple(batch["input_ids"].shape) for batch in microbatches]
        return microbatches


def test_prepare_window_gets_the_regrouped_microbatches():
    (outcome,) = assert_exact(ONE_DEVICE, BothWays(Prepared), ragged_shards(1, 4, seed=3), 4)
    assert outcome.result[:4] == outcome.result[4:]


class Manual(NotingLM):
    def __init__(self, task):
        super().__init__(task)
        self.automatic_optimization, self.microbatches_per_window = False, 3

    def training_step(self, batch):
        self.manual_backward(self.normalized_loss(self.loss_terms(batch)))
        if self.ends_window:
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_manual_optimization_is_exact():
    task, shards = BothWays(Manual), ragged_shards(2, [5, 2])
    assert_updates(fit(DDP, task, shards), task, windows_of(shards, 3))


def test_the_logs_and_the_validations_are_those_of_a_run_without():
    shards, validation = ragged_shards(2, [7, 5]), ragged_shards(2, 2, seed=1)
    arguments = {"validation": validation, "accumulate_grad_batches": 3, "val_check_interval": 2}
    found, expected = (fit(DDP, BothWays(options=options), shards, **arguments)[0] for options in (ON, {}))
    assert found.hooks == expected.hooks
    assert found.logged.keys() == expected.logged.keys()
    for name in expected.logged.keys() - {"train_tokens_per_second"}:
        assert found.logged[name] == [(step, pytest.approx(value, rel=1e-5)) for step, value in expected.logged[name]]


def test_a_stopped_run_resumes_to_the_same_weights_bit_for_bit(tmp_path):
    def source():
        return DataLoader(resuming.ROWS[:50], 3, shuffle=True, collate_fn=collate_padded)

    train = partial(resuming.train, source, DDP, model=ON, accumulate_grad_batches=3)
    unbroken, first = train(save=tmp_path / "unbroken"), train(save=tmp_path / "stopped", stop=2)
    second = train(load=tmp_path / "stopped", save=tmp_path / "resumed")
    assert len(first.updates) == 2
    assert first.updates | second.updates == unbroken.updates
    found, expected = (
        torch.load(tmp_path / name, weights_only=False)["state_dict"] for name in ("resumed", "unbroken")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Unpicklable(str):
    def __reduce__(self):
        raise TypeError("This name cannot be pickled.")


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [("loader", OSError, "The disk"), ("entry", ValueError, "batch['name']"), ("sending", TypeError, "pickled")],
)
def test_an_error_on_one_rank_is_raised_on_all_and_a_checkpoint_can_be_saved(fault, kind, text, tmp_path):
    def batches(rank):
        rng = random.Random(0)
        for index in range(4):
            is_faulty = rank == 1 and index >= 2
            if is_faulty and fault == "loader":
                raise OSError("The disk is gone.")
            names = {"entry": "one for all", "sending": [Unpicklable()] * 2}[fault] if is_faulty else ["a", "b"]
            yield right_padded([row_of(1 + 18 * rank, rng) for _ in range(2)]) | {"name": names}

    def script(trainer, rank):
        trainer.fit(BothWays().module(), batches(rank))

    def use_a_group_unevenly(trainer, rank):  # what a process did before its run must not matter
        trainer.fit(BothWays().module(), batches(0))
        own = [torch.distributed.new_group([member]) for member in range(2)][rank]
        for _ in range(rank):
            torch.distributed.all_reduce(torch.ones(1), group=own)

    if fault == "loader":
        run(DDP, use_a_group_unevenly, use_distributed_sampler=False)
    saver = OnExceptionCheckpoint(tmp_path, "saved")
    arguments = {"accumulate_grad_batches": 2, "callbacks": [saver], "enable_checkpointing": True}
    outcomes = run(DDP, script, may_fail=True, use_distributed_sampler=False, **arguments)
    assert_all_raise(outcomes, kind, text)
    assert torch.load(tmp_path / "saved.ckpt", weights_only=False)["global_step"] == 1
