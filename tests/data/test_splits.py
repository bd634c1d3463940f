"""No document, or copy of one, is both trained on and held out."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from lit_loss.data import TextDataModule, splits, streamed_corpus
from tests.harness.chats import TEMPLATES, assistant, save_tokenizer, user
from tests.harness.data import split


def test_a_file_that_is_listed_twice_still_holds_its_share_out():
    Path("text.txt").write_text("\n".join(f"line{number}" for number in range(80)))
    with pytest.warns(UserWarning, match=r"\d train documents are left out, since a copy of each is held out"):
        TextDataModule(["text.txt"] * 2).setup("fit")
    train, val, test = map(set, split(path=["text.txt"] * 2))
    assert len(train) + len(val) + len(test) == len(train | val | test) == 80
    assert 2 <= len(val) <= 8


@pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])
@pytest.mark.parametrize("seed", range(12))
def test_every_distinct_document_is_in_exactly_one_split(seed, streaming, monkeypatch):
    monkeypatch.setattr(splits, "_DOCUMENTS_AT_ONCE", 7)
    chance = random.Random(seed)
    sources = [[f"d{chance.randrange(60)}" for _ in range(chance.randint(12, 50))] for _ in range(chance.randint(1, 3))]
    given = {"dataset": sources[0]} if len(sources) == 1 else {"mix": [{"dataset": texts} for texts in sources]}
    train, val, test = map(set, split(**given, val_fraction=0.15, test_fraction=0.1, streaming=streaming))
    assert all((train, val, test))
    assert Counter([*train, *val, *test]) == Counter({text for texts in sources for text in texts})


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_apart_from_copies_the_split_and_the_order_are_those_of_distinct_documents(packing):
    chance = random.Random(0)
    texts = [f"{(n := chance.randrange(90)):02}{'x' * (n % 9)}" for _ in range(120)]
    numbered = [f"{text}{number:03}" for number, text in enumerate(texts)]
    options = {"packing": packing, "max_length": 32, "val_fraction": 0.1}
    with_copies, distinct = (
        [[text[:-3] for text in part] for part in split(dataset=dataset, **options)]
        for dataset in ([f"{text}..." for text in texts], numbered)
    )
    kept = [[text for text in expected if text in found] for found, expected in zip(with_copies, distinct, strict=True)]
    assert len(with_copies[0]) < len(distinct[0])
    assert with_copies[0] == kept[0]
    assert [*map(sorted, with_copies)] == [*map(sorted, kept)]


@pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])
def test_data_of_the_users_own_is_held_out_whole(streaming):
    given = {"dataset": list("abcdab"), "val_dataset": [{"text": "a"}, "x"], "test_dataset": ["b"]}
    train, val, test = split(**given, streaming=streaming)
    assert (sorted(train), val, test) == (["c", "d"], ["a", "x"], ["b"])


def test_validating_on_the_training_data_still_runs_and_says_so():
    with pytest.warns(UserWarning, match="trained on all the same"):
        TextDataModule(dataset=list("abc"), val_dataset=list("abc"), test_fraction=0).setup("fit")
    assert [sorted(texts) for texts in split(dataset=list("abc"), val_dataset=list("abc"), test_fraction=0)[:2]] == [
        list("abc")
    ] * 2
    assert split(dataset=["a"] * 30) == [["a"] * 26, [], []]


@pytest.mark.parametrize("test_fraction", [0, 0.1])
def test_a_stream_that_starts_with_its_validation_data_does_not_train_on_it(test_fraction, monkeypatch):
    monkeypatch.setattr(streamed_corpus, "FIRST_RECORDS", 10)
    texts = [f"d{number:02}" for number in range(30)]
    train, val, _ = split(dataset=texts, val_dataset=texts[:15], test_fraction=test_fraction, streaming=True)
    assert (sorted(train), val) == (texts[15:], texts[:15])


def test_a_stream_that_is_all_validation_data_still_runs_and_says_so():
    options = {"dataset": list("abc"), "val_dataset": list("abc"), "test_fraction": 0, "streaming": True}
    with pytest.warns(UserWarning, match="trained on all the same"):
        TextDataModule(**options).train_dataloader()
    assert sorted(split(**options)[0]) == list("abc")


def test_an_empty_stream_is_named():
    with pytest.raises(ValueError, match="dataset has no text"):
        TextDataModule(dataset=[], streaming=True).setup("fit")


def test_test_data_that_is_not_there_yet_does_not_stop_training():
    with pytest.warns(UserWarning, match=r"test data cannot be read.*later\.txt"):
        TextDataModule(dataset=list("abc"), test_path="later.txt").setup("fit")


def test_the_rows_of_one_chat_stay_in_one_split(tmp_path):
    chats = [{"messages": [user(f"q{number}."), assistant("a"), user("b"), assistant("c")]} for number in range(20)]
    data = TextDataModule(
        dataset=chats, tokenizer_name=save_tokenizer(tmp_path, TEMPLATES["rewrites"]), val_fraction=0.3
    )
    rows = [loader.dataset for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())]
    questions = [
        Counter(data.tokenizer.spell(row["input_ids"].tolist()).split(".")[0] for row in part) for part in rows
    ]
    assert [len(part) for part in questions] == [13, 6, 1]
    assert np.unique([count for part in questions for count in part.values()]).tolist() == [2]
