"""The text DataModule and the files it reads."""

import codecs
from collections import Counter
from pathlib import Path

import lightning as L
import pytest
import torch

from lit_loss.data import TextDataModule
from lit_loss.data.files import read_documents
from lit_loss.models import CausalLM

LINES = ["First line.", "Zweite Zeile: äöü", "第三行\u2028still the third", "x"]
TEXT = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \n \n\n\t").encode(),
        TEXT.rstrip().encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    ],
    ids=["plain", "bom", "utf16", "utf16_be", "utf32", "crlf", "cr", "blank_lines", "no_last_newline", "joined"],
)
def test_a_file_reads_the_same_however_it_was_saved(data):
    Path("a text.txt").write_bytes(data)
    assert read_documents("a text.txt") == LINES


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"one\ntwo\ncaf\xe9 au lait\n", "text.txt, line 3: not valid utf-8"),
        ("one\ntwo".encode("utf-16-le"), "text.txt, line 1: a NUL character"),
        (b" \n\n", "text.txt has no text"),
        (b"one\ntwo\n", "2 non-blank lines, too few"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(data, text):
    Path("text.txt").write_bytes(data)
    with pytest.raises(ValueError, match=text):
        TextDataModule("text.txt").setup("fit")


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
