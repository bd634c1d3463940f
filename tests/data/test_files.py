"""Text and JSON files as people save them, and files that are broken."""

import codecs
import gzip
import json
import random
import tracemalloc

import pytest

from lit_loss.data import TextDataModule
from lit_loss.data.files import MAX_RECORD_CHARACTERS, decoding
from lit_loss.data.files.limits import MAX_NESTING
from tests.harness.files import records, refusal, source, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LINES = ["First line.", "Zweite Zeile: äöü", "第三行\u2028still the third \U0001f600", "x"]
OBJECTS = [{"id": 7, "Text": line, "messages": None} for line in LINES]
SAVERS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "utf16_be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
    "utf32_be": lambda text: codecs.BOM_UTF32_BE + text.encode("utf-32-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank_lines": lambda text: text.replace("\n", " \n \n\n\t").encode(),
    "no_last_newline": lambda text: text.rstrip().encode(),
}
TEXTS = {
    "a text.txt": "".join(f"{line}\n" for line in LINES),
    "a text.JSONL": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in OBJECTS),
    "escaped.json": "".join(json.dumps(record) + "\n" for record in OBJECTS),
    "array.json": json.dumps(OBJECTS, ensure_ascii=False, indent=2),
    "array.jsonl": json.dumps(OBJECTS),
    "pretty.json": "\n".join(json.dumps(record, indent=2) for record in OBJECTS),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_file_reads_the_same_however_it_was_saved(save):
    for name, text in TEXTS.items():
        assert records(write(name, save(text))) == (LINES if name.endswith("txt") else OBJECTS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_joined_files_have_a_mark_at_the_start_of_each_part(encoding):
    for name, expected in (("a text.txt", LINES), ("a text.JSONL", OBJECTS)):
        joined = b"".join(f"{line}\n".encode(encoding) for line in TEXTS[name].split("\n"))
        assert records(write(name, joined)) == expected


def test_several_files_are_read_in_turn_with_their_places():
    names = [write("a.txt", "one\n\ntwo"), write("b.json", '["three", [4, 5]]'), write("c.jsonl", '\n{"text": "six"}')]
    assert list(source(names).records()) == [
        ("a.txt, line 1", "one"),
        ("a.txt, line 3", "two"),
        ("b.json, record 1", "three"),
        ("b.json, record 2", [4, 5]),
        ("c.jsonl, line 2", {"text": "six"}),
    ]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_valid_unicode_is_read_as_such_however_odd_and_wherever_a_block_ends(name, monkeypatch):
    chance = random.Random(0)
    for _ in range(150):
        monkeypatch.setattr(decoding, "_BLOCK_BYTES", chance.randrange(24, 60))
        lines = ["text", "a" * chance.randrange(1, 90)]
        lines += [
            "".join(chance.choices("aÃ©é¿§\x01\x1b行\u0a0dЖ\U0001f600", k=chance.randrange(1, 30))) for _ in "123"
        ]
        text = "".join(line + chance.choice(["\n", "\r\n", "\r"]) for line in lines)
        read = list(source(write(name, text.encode(chance.choice(["utf-8", "utf-8", "utf-16", "utf-32"])))).records())
        expected = [(f"{name}, line {number}", line) for number, line in enumerate(lines, 1)]
        assert read == (expected if name == "a.txt" else [(place, {"text": line}) for place, line in expected[1:]])


def test_decoding_a_file_leaves_nothing_unclosed(recwarn):
    with open(write("a.txt", "é"), "rb", buffering=0) as file:
        assert "".join(decoding.decoded(file, "a.txt")) == "é"
    assert not recwarn.list


def test_the_first_byte_beyond_ascii_may_come_very_late():
    lines = ["# coding: latin-1", *["plain," * 100] * 3000, "café"]
    assert records(write("a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize("start", ["PAR1 is a gene", "BZh9 too", "ARROW1", "+/v8-", "%PDF-1.4 is a version"])
def test_text_may_start_like_a_binary_format(start):
    assert records(write("a.gz", f"{start} é")) == [f"{start} é"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"one\ntwo\ncaf\xe9 au lait\n", "text.txt, line 3: not valid utf-8. Save it as UTF-8"),
        ("é\r\n".encode() * 20_000 + b"\xc3", "text.txt, line 20001: not valid utf-8"),
        ("one\ntwo".encode("utf-16") + b"x", "text.txt, line 2: not valid utf-16"),
        ("one\ntwo".encode("utf-16-le"), "text.txt, line 1: a NUL character"),
        (b"PK\x03\x04\x14\0", "text.txt: this is a zip archive or a workbook. Unpack it, or save the sheet as CSV"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "text.txt: this is an Excel workbook"),
        (gzip.compress(b"a.txt".ljust(257, b"\0") + b"ustar\x0000"), "text.txt: this is an archive. Unpack it"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "text.txt: this is a Git LFS pointer"),
        (b"%PDF-1.4\n1 0 obj", "text.txt: this is a PDF"),
        (b"\x89PNG\r\n\x1a\n\0", "text.txt, line 1: not valid utf-8"),
    ],
    ids=lambda value: value[10:40] if isinstance(value, str) else "",
)
def test_a_file_that_is_not_text_is_named_with_the_cause(data, message):
    assert refusal(write("text.txt", data)).startswith(message)


@pytest.mark.parametrize(
    ("text", "message"), [(" \n\n", "text.txt has no text"), ("one\ntwo\n", "2 documents, too few")]
)
def test_a_file_with_too_little_text_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        TextDataModule(write("text.txt", text)).setup("fit")


def nested(levels):
    return '{"text": "a", "b": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "cut', "not valid JSON"),
        ('{"text": "a",}', "not valid JSON"),
        ('[{"text": "a"}]', "a list"),
        ("null", "null"),
        ("[" * 100_000, "nested more than 500 levels"),
        (nested(MAX_NESTING + 1), "nested more than 500 levels"),
        ('{"text": "a", "text": "b"}', "the key 'text' comes twice"),
        ('{"id": ' + "1" * 5000 + "}", "Exceeds the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_broken_json_is_an_error_with_file_record_and_cause(record, cause):
    fine = '{"text": "fine"}'
    assert refusal(write("a.jsonl", f"{fine}\n\n{record}\n{fine}\n")).startswith(f"a.jsonl, line 3: {cause}")
    assert refusal(write("a.json", f"[{fine}, {record}, {fine}]")).startswith(f"a.json, record 2: {cause}")


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_json_that_is_odd_but_unambiguous_is_read(form):
    assert records(write("a.json", form.format('{"text": "a\tb\x01", "n": 1, "n": 1}'))) == [
        {"text": "a\tb\x01", "n": 1}
    ]
    assert records(write("a.json", form.format(nested(MAX_NESTING))))[0]["text"] == "a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["a" "b"]', "a.json, record 2: not valid JSON (a comma must come before it, line 1)"),
        ('[\n"a",\n]', "a.json, record 2: not valid JSON (Expecting value, line 3)"),
        ('[{"role": "user"}]\n[{"role": "user"}]', "a.json, line 2: more follows the array"),
        ('{"version": 1, "data": [{"Text": "a"}]}', "a.json, line 1: the records seem to be wrapped in 'data'"),
        ('{\n"rows": [{"text": "a"}]}', "a.json, record 1: the records seem to be wrapped in 'rows'"),
        ('{"0": {"text": "a"}, "1": {"text": "b"}}', "a.json, line 1: the records seem to be the values of one object"),
        ('{\n"x": {"q": "a"}, "y": {"q": "b", "n": 1}}', "a.json, record 1: the records seem to be the values of one"),
        ('{"text": {"0": "a", "1": "b"}}', "a.json, line 1: this seems to be a whole data frame"),
        ('{"q": {"3": "a"}, "a": {"3": "b"}}', "a.json, line 1: this seems to be a whole data frame"),
        ('{"columns": ["text"], "index": [0], "data": [["a"]]}', "a.json, line 1: this seems to be a whole data frame"),
    ],
)
def test_json_of_another_shape_is_refused(text, message):
    assert refusal(write("a.json", text)).startswith(message)


@pytest.mark.parametrize(
    "record", [{}, {"text": "a", "votes": {"1": 2}}, {"columns": "a", "data": "b"}, {"q": {"a": 1}, "r": {"b": 2}}]
)
def test_one_record_is_not_taken_for_a_whole_file_of_them(record):
    assert records(write("a.json", json.dumps(record))) == [record]


def test_an_array_may_hold_lists_of_messages():
    chats = [[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], [{"From": "gpt", "value": "c"}]]
    assert records(write("a.json", json.dumps(chats))) == chats


def random_value(chance, depth):
    if depth and chance.random() < 0.5:
        parts = [random_value(chance, depth - 1) for _ in range(chance.randrange(4))]
        return chance.choice([parts, {f"k]{index}": part for index, part in enumerate(parts)}])
    text = "".join(chance.choices('a ,]}[{"\\\né\U0001f600', k=chance.randrange(30)))
    return chance.choice([text, text, None, True, False, -1.5e-30, 1234567, float("-inf")])


def test_any_array_reads_as_it_was_written_and_none_that_is_cut_does(monkeypatch):
    chance = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr(decoding, "_BLOCK_BYTES", chance.randrange(8, 40))
        values = [{"text": random_value(chance, 3)} for _ in range(chance.randrange(5))]
        text = json.dumps(values, indent=chance.choice([None, 1]), ensure_ascii=chance.random() < 0.5)
        assert records(write("a.json", text)) == values
        assert refusal(write("a.json", text[: chance.randrange(1, len(text))])).startswith("a.json, record")


@pytest.mark.parametrize(
    "lines",
    [
        ['{"text": "a"}'],
        ["[", "{", '"text": "a"', "}", "]"],
        ["prompt, completion", "a, b"],
        ["Row number\tText", "1\ta"],
        ['"id";"text"', "1;a"],
    ],
)
def test_json_or_a_table_under_another_name_is_warned_of(lines):
    with pytest.warns(UserWarning, match="read as plain text"):
        assert records(write("data.txt", "\r\n".join(lines).encode("utf-16"))) == lines


@pytest.mark.parametrize("line", ["Text", "Text, sound and images", "[1] {a}", "<html>"])
def test_prose_is_not_taken_for_another_format(line):
    assert records(write("data.txt", line)) == [line]


@pytest.mark.parametrize(
    ("name", "start", "filler", "place"),
    [
        ("a.txt.gz", "one\n", "a", "line 2"),
        ("a.jsonl.gz", '{"text": "', "a", "line 1"),
        ("a.json.gz", '["one", "', "a", "record 2"),
        ("a.csv.gz", 'text\n"', "a" * 999 + "\n", "line 2"),
    ],
    ids=["text", "lines", "array", "table"],
)
def test_an_endless_record_is_refused_before_the_files_end(name, start, filler, place):
    tenth = gzip.compress(filler.encode() * (MAX_RECORD_CHARACTERS // 10 // len(filler)))
    write(name, gzip.compress(start.encode()) + tenth * 25 + b"damage that is never reached")
    assert refusal(name).startswith(f"{name}, {place}: more than 10,000,000 characters")


def test_a_line_may_be_as_long_as_the_limit():
    line = "a" * MAX_RECORD_CHARACTERS
    assert records(write("a.txt", f"{line}\r\nb")) == [line, "b"]


def test_an_arrays_memory_does_not_grow_with_it():
    def peak(count):
        array = source(write("a.json", json.dumps([{"text": "a" * 1000}] * count)))
        tracemalloc.start()
        assert sum(1 for _ in array.records(progress=False)) == count
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(300) * 1.2 > peak(3000)
