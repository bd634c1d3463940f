"""CSV and TSV as spreadsheets save them."""

import csv
import io
import random

import pytest

from lit_loss.data.files import Cells
from tests.harness.files import records, refusal, source, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = [{"prompt": "007", "completion": "NA"}, {"prompt": 'a, "b";\r\nc', "completion": ""}]
TABLE = 'prompt,completion\n007,NA\n"a, ""b"";\r\nc",\n'
SEMICOLONS = 'prompt;completion\n007;NA\n"a, ""b"";\r\nc";\n'


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.encode("utf-8-sig"),
        SEMICOLONS,
        f"\ufeffsep=;\r\n{SEMICOLONS}",
        'sep=:\nprompt:completion\n007:NA\n"a, ""b"";\r\nc":\n',
        'prompt\tcompletion\r\n007\tNA\r\n"a, ""b"";\r\nc"\t\r\n'.encode("utf-16"),
        ',,\n\nprompt,completion,,\n,,,\n007,NA,,\n  \n"a, ""b"";\r\nc",,,\n,,,',
        ',prompt,completion\n,007,NA\n,"a, ""b"";\r\nc",',
        '\ufeff"prompt", "completion"\n007, NA\n"a, ""b"";\r\nc", \n',
        ' prompt , completion \n007,NA\n"a, ""b"";\r\nc",\n',
        '\ufeffprompt,completion\n007,NA\n\ufeff"prompt","completion"\n"a, ""b"";\r\nc",\n',
    ],
    ids=["plain", "bom", "semicolons", "sep", "odd_sep", "utf16", "empty", "margin", "spaced", "padded", "joined"],
)
@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
def test_a_table_reads_the_same_however_it_was_saved(name, content):
    read = records(write(name, content))
    assert read == ROWS
    assert all(type(row) is Cells for row in read)


@pytest.mark.parametrize(
    "above", ["My data,\n,\n", "Prompt\n", "Exported,2024\n", '"A title of\ntwo lines"\n', "Input,\n"]
)
def test_what_is_above_the_header_is_left_out_with_a_warning(above):
    with pytest.warns(UserWarning, match=f"line {above.count(chr(10)) + 1} is the header"):
        assert records(write("a.csv", above + TABLE)) == ROWS


def test_one_column_may_have_comments_above_its_header():
    with pytest.warns(UserWarning, match="line 2 is the header"):
        assert records(write("a.csv", "# Source: us\ntext\n# a, b\n")) == [{"text": "# a, b"}]


def test_names_keep_their_case_and_a_place_is_the_rows_first_line():
    assert list(source(write("a.csv", ',TEXT\n0,"a\nb"\n1,text\n')).records()) == [
        ("a.csv, line 2", {"column 1": "0", "TEXT": "a\nb"}),
        ("a.csv, line 4", {"column 1": "1", "TEXT": "text"}),
    ]


def test_any_table_reads_as_it_was_written():
    chance = random.Random(0)
    for _ in range(300):
        names = chance.sample(["text", *chance.sample(["id", "prompt", "a, b; c"], k := chance.randrange(4))], k + 1)
        parts = ["a", " ", ",", ";", "\t", "|", '"', "\n", "\r\n", "é", "null"]
        rows = [{name: "".join(chance.choices(parts, k=chance.randrange(6))) for name in names} for _ in range(5)]
        text = io.StringIO()
        options = {"delimiter": chance.choice(",;\t"), "quoting": chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
        csv.writer(text, **options).writerows([names, *(row.values() for row in rows)])
        assert records(write("a.csv", text.getvalue())) == [row for row in rows if "".join(row.values()).strip()]


@pytest.mark.parametrize("first", ['"No" was painted on it', 'a 12" record'])
def test_tsv_that_was_written_without_quoting_keeps_its_quotes(first):
    rows = [["plain", "a"], [first, "b"], ['"Whole"', ""], ['"Opens', "c"], ['closes"', 'd ""']]
    text = "".join("\t".join(row) + "\r\n" for row in [["prompt", "completion"], *rows])
    assert [list(row.values()) for row in records(write("a.tsv", text))] == rows


def test_tsv_that_is_quoted_at_first_must_stay_so():
    text = 'prompt\tcompletion\n"Whole"\ta\n"No" was painted on it\tb\n'
    assert refusal(write("a.tsv", text)).startswith("a.tsv, line 3: a quote opens a cell")


def test_a_cell_may_be_longer_than_the_csv_modules_default():
    assert records(write("a.csv", "id,text\n1," + "a" * 200_000)) == [{"id": "1", "text": "a" * 200_000}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,completion\na,b\nc,d,e\n", "a.csv, line 3: 3 cells, but the header on line 1 names 2 columns"),
        ("prompt,completion,\nc,d,e,\n", "a.csv, line 2: 4 cells"),
        ("prompt,completion\na\nb,c\n", "a.csv, line 2: 1 cell,"),
        ('prompt,completion\na,"b\nc,d\n', "a.csv, line 2: a quote opens a cell"),
        ('prompt,completion\na,"b\nc,"d"\n', "a.csv, line 2: a quote opens a cell"),
        ("text,Text\na,b\n", "a.csv, line 1: the column 'text' comes twice"),
    ],
)
def test_a_broken_table_is_an_error_with_file_line_and_cause(text, message):
    assert refusal(write("a.csv", text)).startswith(message)


@pytest.mark.parametrize("text", ["q,a\nb,c\n", "Title\nq;a\nb;c\nd;e\n", "q,a\nb,c\nd,text\ne,f\n"])
def test_a_table_without_a_known_header_lists_its_columns(text):
    assert "['q', 'a']. Say what they mean with `columns`, or end the name in .txt" in refusal(write("a.csv", text))


def test_a_header_that_could_be_data_is_pointed_out():
    message = refusal(write("a.csv", "Details,Values\ntext,label\na,1\n"))
    assert message.endswith("If line 2 is the header, remove the lines above it.")
    assert refusal(write("a.csv", "Details,Values\na,1\n")).endswith("If they are data, add a header.")


def test_one_column_under_an_unknown_header_is_read_once_it_is_named():
    path = write("a.csv", 'Line\n"a, b"\nc\n')
    with pytest.warns(UserWarning, match="If that line is a header, give its name as `text` in `columns`"):
        records(path)
    assert records(path, keys=["line"]) == [{"Line": "a, b"}, {"Line": "c"}]


def test_the_users_own_names_find_the_header():
    assert records(write("a.csv", "Q,a\nb,c\n"), keys=["q"]) == [{"Q": "b", "a": "c"}]


def test_one_column_without_a_header_is_lines_of_text():
    lines = ["One, two.", '"Three," she said', "text", "Four; five", "Six"]
    with pytest.warns(UserWarning, match="each line is read as text"):
        assert records(write("a.csv", "\n".join(lines))) == lines


@pytest.mark.parametrize(
    "cell",
    [
        "café".encode("cp1252"),
        "Привет, как дела?".encode("cp1251"),
        "Zażółć gęślą jaźń".encode("cp1250"),
        "今天天气很好".encode("gbk"),
        "très bon, déjà".encode("mac_roman"),
        "café".encode() + b" \xe9",
        b"caf\xe9\n" + "Łódź".encode(),
    ],
    ids=["western", "russian", "polish", "chinese", "mac", "damaged", "mixed"],
)
def test_code_pages_and_damaged_bytes_are_refused(cell):
    message = refusal(write("a.csv", b"text\nWhat is the answer to this?\n" + cell))
    assert message == 'a.csv, line 3: not valid utf-8. Save it as UTF-8 text, which Excel calls "CSV UTF-8".'
