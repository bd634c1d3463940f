"""Files as people save them, and records that are broken."""

import codecs
import json
from pathlib import Path

import pytest

from lit_loss.data import TextDataModule, files
from tests.harness.data import documents_of
from tests.harness.pretrained import WORDS, save_decoder

LINES = ["First line.", "Zweite Zeile: äöü", "第三行\u2028still the third \U0001f600", "x"]
SAVERS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "utf16_be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank_lines": lambda text: text.replace("\n", " \n \n\n\t").encode(),
    "no_last_newline": lambda text: text.rstrip().encode(),
    "joined": lambda text: b"".join(f"{line}\n".encode("utf-8-sig") for line in text.split("\n")),
}
TEXTS = {
    "a text.txt": "".join(f"{line}\n" for line in LINES),
    "a text.JSONL": "".join(
        json.dumps({"id": 7, "text": t, "messages": None}, ensure_ascii=False) + "\n" for t in LINES
    ),
    "escaped.json": "".join(json.dumps({"text": line}) + "\n" for line in LINES),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
@pytest.mark.parametrize("name", TEXTS)
def test_a_file_reads_the_same_however_it_was_saved(name, save):
    Path(name).write_bytes(save(TEXTS[name]))
    assert [ids for ids, _ in documents_of(name)] == [[256, *line.encode(), 256] for line in LINES]


def test_several_files_of_either_kind_are_read_in_turn():
    for name, text in TEXTS.items():
        Path(name).write_text(text, encoding="utf-8")
    assert documents_of(list(TEXTS)) == documents_of("a text.txt") * 3


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"one\ntwo\ncaf\xe9 au lait\n", "text.txt, line 3: not valid utf-8"),
        ("one\ntwo".encode("utf-16") + b"x", "text.txt, line 2: not valid utf-16"),
        ("one\ntwo".encode("utf-16-le"), "text.txt, line 1: a NUL character"),
        (b" \n\n", "text.txt has no text"),
        (b"one\ntwo\n", "2 documents, too few"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(data, text):
    Path("text.txt").write_bytes(data)
    with pytest.raises(ValueError, match=text):
        TextDataModule("text.txt").setup("fit")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('[{"text": "a"}]', "a list"),
        ("[" * 100_000, "recursion"),
        ('{"text": "a", "text": "b"}', "'text' comes twice"),
        ('{"content": "a"}', r"its keys are \['content'\]"),
        ('{"text": 5}', "`text` must be a string, but is int"),
        ('{"text": "\\ud83d"}', "half a character"),
        ('{"completion": "a"}', "`prompt` must be a string, but is missing"),
        ('{"prompt": "a"}', "it needs"),
        ('{"prompt": "a", "completion": null, "text": null}', "it needs"),
        ('{"messages": "hi"}', "must be a list"),
        ('{"messages": [{"role": "Assistant", "content": "a"}]}', "message 1 must be"),
        ('{"messages": [{"role": "assistant", "content": [1]}]}', "`content` must be a string"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no message is the assistant's"),
        ('{"input_ids": [1, -2]}', "one row of token ids"),
        ('{"input_ids": [1, 2], "labels": [2, 3]}', "unshifted"),
        ('{"input_ids": [1, 2], "loss_weights": [2, 3]}', "would be lost"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_record_is_an_error_with_file_line_and_cause(line, cause):
    Path("data.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n{{"text": "fine"}}\n')
    with pytest.raises(ValueError, match=f"^data.jsonl, line 3: .*{cause}"):
        documents_of("data.jsonl")


def test_json_lines_under_another_name_are_warned_of():
    Path("data.txt").write_text('{"text": "a"}')
    with pytest.warns(UserWarning, match="read as plain text"):
        documents_of("data.txt")


def test_an_endless_line_is_refused_after_reading_no_more_than_the_limit(monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_CHARACTERS", 1000)
    Path("text.txt").write_bytes(b"a" * 1000 + b"\n" + b"b" * 1001 + b"\xff")  # the bad byte is never reached
    with pytest.raises(ValueError, match="line 2: more than 1,000 characters"):
        documents_of("text.txt")


@pytest.mark.parametrize(("path", "text"), [("absent.txt", "does not exist"), (".", "not a regular file")])
def test_a_path_that_is_no_file_is_named(path, text):
    with pytest.raises(FileNotFoundError, match=text):
        documents_of(path)


def write(*records):
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "data.jsonl"


def test_only_a_completion_and_its_stop_token_are_scored():
    path = write({"prompt": "ab", "completion": "c", "text": "an extra key"})
    assert documents_of(path) == [([256, *b"abc", 256], [*b"c", 256])]
    assert documents_of(path, add_end_token=False) == [([256, *b"abc"], [*b"c"])]


CHAT = [
    {"role": role, "content": content}
    for role, content in [("system", "x"), ("user", "y"), ("assistant", "y z"), ("user", "y z"), ("assistant", "the")]
]


def test_only_the_assistants_turns_and_their_stop_tokens_are_scored(tmp_path):
    path = write({"prompt": "an extra key", "messages": CHAT})
    assert documents_of(path)[0][1] == [*b"y z", 256, *b"the", 256]
    ((ids, scored),) = documents_of(path, tokenizer_name=save_decoder(tmp_path / "model"))
    turns = "[CLS] s x [SEP] n [CLS] u y [SEP] n [CLS] a y z [SEP] n [CLS] u y z [SEP] n [CLS] a the [SEP] n"
    assert (" ".join(WORDS[i] for i in ids), " ".join(WORDS[i] for i in scored)) == (turns, "y z [SEP] the [SEP]")


def test_tool_calls_that_a_template_would_drop_are_refused(tmp_path):
    path = write({"messages": [*CHAT[:2], {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}]})
    with pytest.raises(ValueError, match="leaves `tool_calls` out"):
        documents_of(path, tokenizer_name=save_decoder(tmp_path / "model"))


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ messages[-1].content }}", "writes message 3 otherwise"), ("{{ raise_exception('no system') }}", "no system")],
)
def test_a_template_that_hides_the_assistants_tokens_is_refused(template, cause, tmp_path):
    folder = save_decoder(tmp_path / "model")
    Path(folder, "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        documents_of(write({"messages": CHAT}), tokenizer_name=folder)
