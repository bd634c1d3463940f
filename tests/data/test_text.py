"""The DataModule: its rows, its global batch and its summary."""

import logging
import random
from collections import Counter
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning_utilities.core import rank_zero

from lit_loss.data import TextDataModule
from lit_loss.data.cache import reading
from lit_loss.models import CausalLM
from tests.harness.data import documents_of
from tests.harness.exactness import relative_error
from tests.harness.layouts import DDP, DDP_3, ONE_DEVICE, ZERO_2, deepspeed_config, on
from tests.harness.runs import assert_all_raise, run
from tests.harness.tasks import VOCAB, Attending, AttendingLM

LINES = ["First line.", "Zweite Zeile: äöü", "第三行\u2028still the third", "x"]
TEXT = "\n".join(LINES) + "\n"
_rng = random.Random(0)
DOCUMENTS = [[_rng.randrange(VOCAB) for _ in range(_rng.randint(2, 16))] for _ in range(37)]


def scored(loader):
    labels = torch.cat([batch["labels"][:, 1:].flatten() for batch in loader])
    return Counter(labels[labels != -100].tolist())


@pytest.mark.parametrize("max_length", [2, 3, 12, 13, 128])
def test_each_byte_and_each_documents_end_is_scored_once(max_length):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    data = TextDataModule("text.txt", max_length=max_length, batch_size=3, val_fraction=0.25, test_fraction=0.25)
    data.setup("fit")
    parts = [scored(loader) for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())]
    assert sum(parts, Counter()) == Counter("".join(LINES).encode()) + Counter({256: 4})
    assert [part[256] for part in parts] == [2, 1, 1]
    assert max(batch["input_ids"].shape[1] for batch in data.train_dataloader()) <= max_length


def test_the_held_out_text_does_not_depend_on_the_seed():
    def held_out(seed):
        L.seed_everything(seed)
        data = TextDataModule()
        data.setup("fit")
        return scored(data.val_dataloader())

    assert held_out(1) == held_out(2)


def test_the_default_text_is_ragged():
    data = TextDataModule()
    data.setup("fit")
    lengths = {int(length) for batch in data.val_dataloader() for length in (batch["labels"] != -100).sum(1)}
    assert len(lengths) > 50


def test_a_checkpoint_of_data_given_as_a_path_loads_safely():
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    trainer = L.Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False)
    trainer.fit(CausalLM(width=8, layers=1), TextDataModule(Path("text.txt")))
    trainer.save_checkpoint("saved.ckpt")
    assert torch.load("saved.ckpt", weights_only=True)["datamodule_hyper_parameters"]["path"] == "text.txt"


@pytest.mark.parametrize(("max_length", "count"), [(10, 4), (8, 2), (6, 0)])
def test_a_truncated_answer_counts_what_is_left_and_is_warned_of(max_length, count, recwarn):
    record = {"prompt": "12345", "completion": "abc"}  # with the start token, 6 tokens of prompt
    rows = documents_of(dataset=[record], max_length=max_length, overlong="truncate")
    assert sum(len(scored) for _, scored in rows) == count
    warned = " ".join(str(warning.message) for warning in recwarn)
    assert (f"loses {10 - max_length} tokens" in warned) == (count < 4)
    assert ("1 of the 1 val documents have nothing to score" in warned) == (count == 0)


@pytest.mark.parametrize("max_length", [2, 3, 5, 8])
def test_splitting_scores_each_answer_token_once(max_length, monkeypatch):
    monkeypatch.setattr(reading, "_TOKENS_AT_ONCE", 7)
    monkeypatch.setattr(reading, "_SEQUENCES_AT_ONCE", 5)
    records = [{"prompt": "p" * n, "completion": "abcdef"[: n % 7]} for n in range(12)]
    with pytest.warns(UserWarning, match="does not see its prompt"):
        rows = documents_of(dataset=records, max_length=max_length)
    assert all(scored for _, scored in rows)
    assert [i for _, scored in rows for i in scored] == [i for r in records for i in (*r["completion"].encode(), 256)]


def test_any_dataset_gives_the_rows_of_a_file():
    import datasets

    class Indexed(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            ids = torch.tensor([256, *LINES[index % 4].encode(), 256, 0])
            return {"input_ids": ids, "attention_mask": ids != 0}

    class Streamed(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(LINES)

    Path("text.txt").write_text(TEXT, encoding="utf-8")
    table = datasets.Dataset.from_dict({"text": LINES, "id": range(4)})
    for dataset in (LINES, Indexed(), Streamed(), table, table.to_iterable_dataset()):
        assert documents_of(dataset=dataset) == documents_of("text.txt")
    assert documents_of(dataset=table.select([3])) == documents_of("text.txt")[3:]
    wrapped = type("Shouts", (list,), {"_fingerprint": table._fingerprint})([line.upper() for line in LINES])
    assert documents_of(dataset=wrapped) == documents_of(dataset=list(wrapped))
    with pytest.raises(TypeError, match="one split"):
        documents_of(dataset=datasets.DatasetDict(train=table))
    with pytest.raises(ValueError, match="val_dataset, record 1: `text` must be a string"):
        documents_of(dataset=[{"text": "a"}, {"text": 2}])
    assert not TextDataModule(dataset=table).hparams


def test_evaluation_reads_only_its_own_data_and_says_when_there_is_none():
    data = TextDataModule("absent.txt", test_dataset=LINES, val_fraction=0)
    data.setup("test")
    assert len(data.test_dataloader().dataset) == 4
    with pytest.raises(ValueError, match="no val data"):
        TextDataModule(val_fraction=0).setup("validate")


def test_one_trainer_takes_one_global_batch_after_another_and_needs_no_validation():
    def script(trainer, _):
        for rows in (8, 12):
            data = TextDataModule(dataset=DOCUMENTS, global_batch_size=rows, batch_size=4, val_fraction=0)
            trainer.fit(Attending().module(), data)
        return trainer.accumulate_grad_batches

    (outcome,) = run(ONE_DEVICE, script)
    assert outcome.result == 3
    assert not outcome.warned("StandIn")


def test_workers_read_the_same_rows():
    assert documents_of(dataset=LINES, num_workers=2, batch_size=1) == documents_of(dataset=LINES)


class PlansItsSteps(AttendingLM):
    def configure_optimizers(self):
        self.seen = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def train(layout, options, **arguments):
    def script(trainer, _):
        module = Attending(PlansItsSteps, learning_rate=0.3).module()
        trainer.fit(module, TextDataModule(dataset=DOCUMENTS, max_length=16, **options))
        return module.seen

    return run(layout, script, **{"max_epochs": 2} | arguments)


def assert_same_run(outcomes, expected):
    for outcome in outcomes:
        assert outcome.result == outcome.global_step == expected.global_step
        assert (
            relative_error(outcome.weights[-1] - outcome.weights[0], expected.weights[-1] - expected.weights[0]) < 1e-5
        )
        assert outcome.validations[-1]["val_loss"] == pytest.approx(expected.validations[-1]["val_loss"], rel=1e-5)


@on(ONE_DEVICE, DDP, DDP_3, ZERO_2)
@pytest.mark.parametrize("rows", [2, 8])
def test_a_global_batch_of_rows_is_the_same_padded_packed_or_one_at_a_time(layout, rows):
    (expected,) = train(ONE_DEVICE, {"batch_size": rows}, max_epochs=1)
    for options in ({"batch_size": 3}, {"batch_size": 3, "packing": True}, {"batch_size": 1}):
        assert_same_run(train(layout, options | {"global_batch_size": rows}, max_epochs=1), expected)


@on(ONE_DEVICE, DDP, DDP_3, ZERO_2)
@pytest.mark.parametrize("packs", [2, 5])
def test_a_global_batch_of_tokens_is_the_same_on_any_devices(layout, packs):
    options = {"packing": True, "max_tokens": 20}
    (expected,) = train(ONE_DEVICE, options, accumulate_grad_batches=packs)
    assert_same_run(train(layout, options | {"global_batch_tokens": 20 * packs}), expected)


@pytest.mark.parametrize(
    ("layout", "arguments"),
    [
        (ONE_DEVICE, {"accumulate_grad_batches": 3}),
        (ONE_DEVICE, {"callbacks": [GradientAccumulationScheduler({0: 2})]}),
        (deepspeed_config({"gradient_accumulation_steps": 3}), {}),
    ],
    ids=["trainer", "scheduler", "json"],
)
def test_a_second_statement_of_the_global_batch_is_refused(layout, arguments):
    outcomes = train(layout, {"global_batch_size": 8, "batch_size": 2}, may_fail=True, **arguments)
    assert_all_raise(outcomes, ValueError, "one place only")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"global_batch_tokens": 512}, "need packing=True"),
        ({"packing": True, "global_batch_tokens": 300}, "such as 256 or 384"),
        ({"packing": True, "global_batch_tokens": 256, "global_batch_size": 4}, "don't go with"),
        ({"packing": True, "max_tokens": 64}, "does not fit"),
        ({"overlong": "drop"}, "truncate"),
        ({"batch_size": 0.5}, "valid values are 1, 2, 3"),
        ({"batch_size": 0}, "batch_size must be an integer"),
        ({"path": "a.txt", "dataset": LINES}, "not both"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, text):
    with pytest.raises(ValueError, match=text):
        TextDataModule(**options).setup("fit")


def test_the_summary_says_what_is_trained_on_and_for_how_many_steps(caplog):
    records = [{"prompt": "123", "completion": "abc"}] * 6 + [{"text": "a" * 30}, {"text": ""}]
    options = {"max_length": 16, "overlong": "truncate", "packing": True, "global_batch_tokens": 48}
    data = TextDataModule(dataset=records, val_fraction=0, test_fraction=0, **options)
    logger = rank_zero.log  # that of whichever Lightning package was imported last
    with caplog.at_level(logging.INFO, logger.name):
        logger.addHandler(caplog.handler)
        (outcome,) = run(ONE_DEVICE, lambda trainer, _: trainer.fit(CausalLM(width=8), data), max_epochs=3)
        logger.removeHandler(caplog.handler)
    assert outcome.global_step == 6
    (message,) = {message for message in caplog.messages if message.startswith("Training data")}
    assert message.splitlines()[1:] == [
        "  Documents        7 (besides 1 empty)",
        "  Overlong         1 truncated, losing 16 tokens",
        "  Tokens           64 in 7 rows, 60.9% scored",
        "  Fill             100.0%",
        "  Tokens per step  32 on average (ranks: 1, accumulation: 3)",
        "  Steps            2 an epoch, 6 in all",
    ]
