"""Records as prompts: what the model is asked, and what is kept for the rewards."""

import csv
import datetime
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_loss.data import TextDataModule
from tests.harness.chats import TEMPLATES

NOTHING_HELD_OUT = {"val_fraction": 0, "test_fraction": 0}
START = "<|boundary|>"
ASKED = "<|turn|>user:Q<|end|>;<|turn|>assistant:"
each_reading = pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def rows_in(loader, data):
    """Each row's prompt, answer and columns."""
    rows = []
    for batch in loader:
        for ids, labels, kept, columns in zip(
            batch["input_ids"], batch["labels"], batch["attention_mask"], batch["record_columns"], strict=True
        ):
            is_prompt = (kept != 0) & ((labels >= 0).cumsum(0) == 0)
            rows.append(
                (*(data.tokenizer.spell(part.tolist()) for part in (ids[is_prompt], ids[labels >= 0])), columns)
            )
    return sorted(rows, key=lambda row: row[:2])


def read(records=None, **options):
    data = TextDataModule(dataset=records, **{"prompts": True} | NOTHING_HELD_OUT | options)
    return rows_in(data.train_dataloader(), data)


@pytest.mark.filterwarnings("ignore:.*is no token of this tokenizer")
@each_reading
@pytest.mark.parametrize(
    ("record", "columns", "prompt", "answer"),
    [
        ("Q", None, f"{START}Q", ""),
        ({"text": "Q"}, None, f"{START}Q", ""),
        ({"Prompt": "Q", "text": "other", "answer": "A"}, None, f"{START}Q", ""),
        ({"prompt": "Q", "completion": "A"}, None, f"{START}Q", f"A{START}"),
        ({"prompt": "Q", "completion": 42}, None, f"{START}Q", f"42{START}"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, None, f"{START}Q", ""),
        ({"prompt": chat("Q"), "reward_model": {"ground_truth": "7"}}, None, ASKED, ""),
        ({"prompt": chat("Q", "Let me")}, None, f"{ASKED}Let me", ""),
        ({"prompt": chat("Q"), "completion": "A"}, None, ASKED, "A<|end|>;"),
        ({"messages": chat("Q")}, None, ASKED, ""),
        ({"messages": chat("Q", "A", "Q")}, None, f"{ASKED}A<|end|>;{ASKED}", ""),
        ({"messages": chat("Q", "A", "Q", "B")}, None, f"{ASKED}A<|end|>;{ASKED}", "B<|end|>;"),
        ({"conversations": [{"from": "human", "value": "Q"}]}, None, ASKED, ""),
        ({"instruction": "Q", "system": "S"}, None, f"<|turn|>system:S<|end|>;{ASKED}", ""),
        ({"input": "Q", "output": "23"}, None, ASKED, "23<|end|>;"),
        ({"question": "Q", "answer": "A"}, {"instruction": "question"}, ASKED, ""),
        ({"question": "Q", "answer": "A"}, {"prompt": "question", "completion": "answer"}, f"{START}Q", f"A{START}"),
    ],
)
def test_each_kind_of_record_gives_one_prompt_and_all_its_columns(record, columns, prompt, answer, streaming):
    ((found_prompt, found_answer, found),) = read(
        [record], columns=columns, chat_template=TEMPLATES["plain"], streaming=streaming
    )
    assert found_prompt == prompt
    assert found_answer.removesuffix(START) == answer.removesuffix(START)  # bytes know no stop token of a template
    assert found == (record if isinstance(record, dict) else {"text": record})


def test_tokens_are_a_prompt_up_to_their_last_labelled_stretch():
    records = [{"input_ids": [*b"ab"], "level": 1}, {"input_ids": [*b"cdef"], "labels": [-100, 100, -100, 102]}]
    assert read(records) == [("ab", "", {"level": 1}), ("cde", "f", {"level": None})]


def test_without_a_template_a_chat_is_asked_as_generate_asks_it():
    assert read([{"messages": chat("Q")}])[0][0] == f"{START}user:\nQ{START}assistant:\n"


def read_for_grpo(records, **options):
    data = TextDataModule(dataset=records, **NOTHING_HELD_OUT | options)
    data._is_for_grpo = True
    return [row[:2] for row in rows_in(data.train_dataloader(), data)]


ASKED_PLAINLY = f"{START}user:\nQ{START}assistant:\n"


@each_reading
@pytest.mark.parametrize(
    ("record", "as_released", "as_prompt"),
    [
        ("abc", (START, f"abc{START}"), f"{START}abc"),
        ({"text": "abc", "prompt": "Q"}, (START, f"abc{START}"), f"{START}Q"),
        ("a" * 99, (START, "a" * 99 + START), None),
        ([*b"abc"], ("a", "bc"), "abc"),
        ({"messages": chat("Q", "A", "Q")}, (ASKED_PLAINLY, f"A{START}"), f"{ASKED_PLAINLY}A{ASKED_PLAINLY}"),
    ],
    ids=["line", "text", "overlong", "ids", "chat"],
)
def test_what_the_release_read_as_an_answer_is_a_prompt_only_on_request(record, as_released, as_prompt, streaming):
    options = {"streaming": streaming, "max_length": 64}
    with pytest.warns(UserWarning, match="set prompts=True.*set prompts=False"):
        assert read_for_grpo([record], **options) == [as_released]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*prompts=")
        assert read_for_grpo([record], prompts=False, **options) == [as_released]
        assert not as_prompt or read_for_grpo([record], prompts=True, **options) == [(as_prompt, "")]


@each_reading
@pytest.mark.filterwarnings("error:.*prompts=")
@pytest.mark.parametrize("val_fraction", [0, 0.2])
def test_a_source_with_a_record_that_can_only_be_a_prompt_holds_prompts(val_fraction, streaming):
    records = [{"messages": chat(f"{i}", "A", "Q")} for i in range(9)] + [{"messages": chat("Q")}]
    data = TextDataModule(dataset=records, val_fraction=val_fraction, test_fraction=0, streaming=streaming)
    data._is_for_grpo = True
    rows = rows_in(data.train_dataloader(), data) + rows_in(data.val_dataloader(), data)
    assert [answer for _, answer, _ in rows] == [""] * 10


@each_reading
@pytest.mark.filterwarnings("ignore:.*(nothing to score|is left out)")
def test_labelled_ids_give_the_batches_of_supervised_training(streaming):
    marks = [[1, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 0]]
    records = [
        {"input_ids": [i, 2, 3], "labels": [t if m else -100 for t, m in zip([i, 2, 3], marks[i % 4], strict=True)]}
        for i in range(24)
    ]
    supervised, grpo = (TextDataModule(dataset=records, val_fraction=0.3, streaming=streaming) for _ in range(2))
    grpo._is_for_grpo = True
    for name in ("train_dataloader", "val_dataloader"):
        for expected, found in zip(getattr(supervised, name)(), getattr(grpo, name)(), strict=True):
            assert all(torch.equal(values, found[key]) for key, values in expected.items())


RAGGED = [
    {"prompt": "a", "answer": "007", "numbers": [1, 2, 3], "target": 2**60, "meta": {"tests": [[1], [2, 3]]}},
    {"prompt": "b", "answer": "é\n", "numbers": [], "score": 0.1},
    {"prompt": "c"},
]


@each_reading
@pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "dataset"])
def test_columns_keep_their_values_and_every_batch_has_all_of_them(form, streaming):
    import datasets

    names = {name for record in RAGGED for name in record}
    whole = [dict.fromkeys(names) | record for record in RAGGED]
    Path("p.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RAGGED))
    Path("p.json").write_text(json.dumps(RAGGED))
    (dataset := datasets.Dataset.from_list(whole)).to_parquet("p.parquet")
    source = {"records": dataset} if form == "dataset" else {"path": f"p.{form}"}
    assert [row[2] for row in read(**source, batch_size=1, streaming=streaming)] == whole


def test_a_tables_cells_stay_text():
    with Path("sudoku.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Puzzle", "Solution"], ["0140", "2143"]])
    assert read(path="sudoku.csv", columns={"prompt": "puzzle"}) == [
        (f"{START}0140", "", {"Puzzle": "0140", "Solution": "2143"})
    ]


def test_arrays_become_lists_and_other_objects_strings_with_a_warning():
    record = {"prompt": "a", "array": np.arange(2), "tensor": torch.ones(1), "day": datetime.date(2020, 1, 2)}
    with pytest.warns(UserWarning, match="type date, which the rewards get as a string"):
        assert read([record])[0][2] == {"prompt": "a", "array": [0, 1], "tensor": [1.0], "day": "2020-01-02"}


@each_reading
def test_a_long_answer_stays_whole_and_a_long_prompt_is_counted_and_left_out(streaming):
    records = [{"prompt": "q" * length, "completion": "a" * 30} for length in (7, 8, 20, 30)]
    with pytest.warns(UserWarning, match="3 .* prompts .* a prompt is never cut"):
        rows = read(records, max_length=8, streaming=streaming)
    assert [row[:2] for row in rows] == [(START + "q" * 7, "a" * 30 + START)]


@each_reading
def test_the_splits_of_a_mix_share_no_prompt_and_have_the_same_columns(streaming):
    first = [{"prompt": f"a{i}", "numbers": [i] * i} for i in range(10)]
    second = [{"question": f"b{i}", "id": i} for i in range(10)]
    mix = [{"dataset": first}, {"dataset": second, "columns": {"prompt": "question"}}]
    data = TextDataModule(mix=mix, prompts=True, val_fraction=0.2, test_fraction=0.1, streaming=streaming)
    loaders = [data.train_dataloader(), *data.val_dataloader(), *data.test_dataloader()]
    rows = [rows_in(loader, data) for loader in loaders]
    assert [len(part) for part in rows] == [14, 2, 2, 1, 1]
    blank = dict.fromkeys(["prompt", "numbers", "question", "id"])
    assert {prompt: columns for part in rows for prompt, _, columns in part} == {
        START + (record.get("prompt") or record["question"]): blank | record for record in first + second
    }


def test_prompts_with_answers_are_split_and_ordered_as_in_supervised_training():
    records = [{"prompt": f"q{i}", "completion": "a" * i} for i in range(1, 40)]
    supervised, prompts = (TextDataModule(dataset=records, prompts=option) for option in (False, True))
    for name in ("train_dataloader", "val_dataloader"):
        for expected, found in zip(getattr(supervised, name)(), getattr(prompts, name)(), strict=True):
            assert "record_columns" not in expected
            assert all(torch.equal(values, found[key]) for key, values in expected.items())


@pytest.mark.parametrize(
    ("record", "options", "text"),
    [
        ({"prompt": "Q", "answer": "A"}, {"prompts": None}, "set prompts=True"),
        ({"messages": chat("Q")}, {"prompts": None}, "nothing to learn.*set prompts=True"),
        ({"question": "Q"}, {}, r"record 0: a prompt needs .*\{instruction: question\}"),
        ({"messages": chat("Q", "A")[1:]}, {}, "there is no prompt"),
        ({"prompt": ""}, {}, "has no text"),
        ({"prompt": "too long"}, {"max_length": 4}, "No training prompt fits max_length=4"),
        ({"prompt": "Q"}, {"packing": True}, "Turn packing off"),
        ({"prompt": "Q"}, {"pairs": True}, "pairs=True is for preference training"),
    ],
)
def test_what_cannot_be_a_prompt_is_refused(record, options, text):
    with pytest.raises(ValueError, match=text):
        read([record], **options)


@pytest.mark.parametrize(
    ("record", "options", "text"),
    [
        ({}, {"overlong": "truncate"}, "no effect on prompts"),
        ({"loss_weights": 2}, {}, "`loss_weights` reaches the rewards like any other column"),
        ({"image": "a.png"}, {}, "`image` is left out"),
    ],
)
def test_what_has_no_effect_is_warned_of(record, options, text):
    with pytest.warns(UserWarning, match=text):
        read([{"prompt": "Q"} | record], **options)
