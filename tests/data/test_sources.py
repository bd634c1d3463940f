"""Binary and compressed formats, folders, globs, URLs and datasets, and what a source says of itself."""

import bz2
import gzip
import hashlib
import json
import lzma
import os
import pickle
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import fsspec
import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from lit_loss.data.files import arrow
from tests.harness.files import records, refusal, source, write

zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = [{"text": hashlib.sha256(bytes([number])).hexdigest()} for number in range(200)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CALLS = [
    {"messages": [{"role": "assistant", "call": {"city": "Oslo", "days": [1, None]}}]},
    {"messages": [{"role": "assistant", "call": {"zip": "007"}}, {"role": "tool"}], "id": 1},
]
COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
TABLES = ["a.parquet", "file.arrow", "stream.arrow"]


def write_table(name, rows, schema=None):
    table = pa.Table.from_pylist(rows, schema or pa.schema(pa.array(rows).type))
    if name.endswith("parquet"):
        parquet.write_table(table, name, row_group_size=70)
    else:
        with (pa.ipc.new_file if name.startswith("file") else pa.ipc.new_stream)(name, table.schema) as writer:
            writer.write_table(table, 150)
    return name


def every_format():
    texts = [row["text"] for row in ROWS]
    return [
        write("a.txt", "\n\n".join(texts)),
        write("a.jsonl.gz", gzip.compress(LINES)),
        write("a.json", json.dumps(ROWS)),
        write("a.csv", "\n".join(["text", *texts])),
        *(write_table(name, ROWS) for name in TABLES),
    ]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_is_read_whole_or_refused(suffix):
    data = COMPRESSORS[suffix](LINES)
    assert records(write(f"a.JSONL.{suffix}", data + data)) == ROWS * 2
    assert records(write("misnamed.jsonl", data)) == ROWS
    for damaged in (data[:-1], data[: len(data) // 2], data[:12]):
        assert refusal(write(f"a.jsonl.{suffix}", damaged)).startswith(f"a.jsonl.{suffix}: cannot be read")


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_only_each_records_own_keys(name):
    assert list(source(write_table(name, CALLS)).records()) == [(f"{name}, record {n + 1}", CALLS[n]) for n in (0, 1)]
    data = Path(name).read_bytes()
    assert records(write(f"{name}.gz", gzip.compress(data))) == CALLS
    assert refusal(write(name, data[:-30])).startswith(f"{name}: cannot be read")


def test_a_null_stays_in_a_column_of_json_or_a_map():
    schema = pa.schema({"call": pa.json_(), "map": pa.map_(pa.string(), pa.int8())})
    write_table("a.parquet", [{"call": '{"zip": null}', "map": {"a": None}}], schema)
    assert records("a.parquet") == [{"call": {"zip": None}, "map": {"a": None}}]


@pytest.mark.parametrize("name", TABLES)
def test_a_row_past_the_limit_is_refused(name, monkeypatch):
    monkeypatch.setattr(arrow, "MAX_ROW_BYTES", 1000)
    assert refusal(write_table(name, [*ROWS, {"text": "a" * 1001}])).startswith(f"{name}, record 201: a row has more")
    assert "a row has more than 1,000 bytes" in refusal(write_table(name, [{"text": "a" * 5000}]))


@pytest.mark.parametrize("name", TABLES)
def test_a_row_that_is_nested_too_deeply_is_refused(name):
    row = {"text": "a"}
    for _ in range(arrow.MAX_ARROW_NESTING - 1):
        row = {"inner": row}
    assert records(write_table(name, [row])) == [row]
    assert refusal(write_table(name, [{"inner": row}])) == f"{name}: its columns are nested more than 40 levels deep."


@pytest.mark.parametrize(
    ("module", "options"),
    [("pyarrow", {"paths": "a.parquet"}), (zstd.__name__, {"paths": "a.zst"}), ("datasets", {"dataset": "a/name"})],
    ids=["parquet", "zstd", "name"],
)
def test_a_missing_extra_is_named(module, options, monkeypatch):
    write_table("a.parquet", ROWS), write("a.zst", zstd.compress(b"a")), write("a.jsonl", LINES)
    monkeypatch.setitem(sys.modules, module, None)
    assert f"[data] extra, or run pip install {module}" in refusal(kind=ModuleNotFoundError, **options)
    assert records("a.jsonl") == ROWS


def test_skipping_gives_the_rest_with_the_same_places():
    table = datasets.Dataset.from_list(ROWS)
    for given in (source(every_format()), *(source(dataset=d) for d in (ROWS, table, table.to_iterable_dataset()))):
        everything = list(given.records())
        for skip in (1, 200, 201, 650, 800, 871, 940, 1160, 1350, 1400, 1401):
            assert list(given.records(skip=skip, progress=False)) == everything[skip:]


def test_a_source_pickles_small_and_its_pieces_give_its_records():
    whole = source(names := every_format())
    pieces = pickle.loads(pickle.dumps(whole)).pieces()
    assert len(pickle.dumps(whole)) < 1000
    assert [(piece.name, piece.has_only_lines) for piece in pieces] == [(name, name == "a.txt") for name in names]
    assert [record for piece in pieces for record in piece.records()] == list(whole.records())


@pytest.mark.parametrize("streaming", [False, True])
def test_an_abandoned_iterator_closes_its_file(streaming):
    def is_open(name):
        return os.path.abspath(name) in [file.path for file in psutil.Process().open_files()]

    for name in every_format():
        iterator = source(name, streaming=streaming).records()
        next(iterator)
        assert is_open(name)
        del iterator
        assert not is_open(name)


def test_the_fingerprint_covers_the_content_and_how_it_is_read():
    def of(name, content="text\noutput", **options):
        return source(write(name, content), **options).fingerprint(Path())

    differing = [of("a.txt"), of("a.txt", "text\nb"), of("a.jsonl"), of("a.csv"), of("a.csv", keys=["text"])]
    assert len(set(differing)) == len(differing)
    assert of("elsewhere.md", keys=["a"]) == of("a.txt")


def test_the_released_fingerprint_is_given_only_for_what_that_release_read_alike():
    expected = [(hashlib.sha256(content).hexdigest(), is_json) for content, is_json in ((b"a", False), (LINES, True))]
    assert source([write("d/b.txt", "a"), write("b.json", LINES)]).released_fingerprint(Path()) == repr(expected)
    for path in ("d", "d/*", write("b.txt.gz", gzip.compress(b"a")), *every_format()[1:]):
        assert source(path).released_fingerprint(Path()) is None
    assert source(dataset=["é"]).released_fingerprint(Path()) == hashlib.sha256(b"'\\xe9'\n").hexdigest()


def test_a_folder_is_its_data_files_in_order():
    for name in ("b.txt", "a/z.txt", "license_plates.txt", "README.md", "LICENSE", ".hidden", ".git/x", "_SUCCESS"):
        write(f"data/{name}", name)
    Path("data/c").symlink_to(Path(write("elsewhere/linked.txt", "linked")).parent.absolute())
    Path("data/a/loop").symlink_to("..")
    assert records("data") == ["a/z.txt", "b.txt", "linked", "license_plates.txt"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_folder_that_may_hold_more_than_data_is_refused(name):
    write(f"data/{name}", LINES), write("data/load.py", "import os")
    assert refusal("data").startswith("data/load.py may not be data")


def test_a_text_file_beside_records_is_warned_of_unless_a_glob_chose_it():
    write("data/a.jsonl", LINES), write("data/requirements.txt", "numpy")
    with pytest.warns(UserWarning, match="requirements.txt is read as lines of text"):
        assert records("data") == [*ROWS, "numpy"]
    assert records("data/*") == [*ROWS, "numpy"]


def test_an_empty_path_is_not_the_working_folder():
    write("a.txt", "a")
    assert refusal("").startswith("A path is empty")


@pytest.mark.parametrize("content", ["", "Access denied"])
@pytest.mark.parametrize("name", TABLES)
def test_a_failed_download_of_a_table_is_not_read_as_text(name, content):
    assert refusal(write(name, content)).startswith(f"{name}: it does not start as Parquet or Arrow does")


def test_a_data_frame_is_not_read_as_its_column_names():
    table = pa.Table.from_pylist(ROWS)
    for frame in (table, table.to_pandas()):
        assert "Dataset.from_pandas" in refusal(dataset=frame, kind=TypeError)


@pytest.mark.parametrize(
    "names", [("train.txt", "test.txt"), ("train/0.txt", "dev/0.txt"), ("x_train1.txt", "Val.txt")]
)
def test_a_folders_splits_are_not_read_together_unseen(names):
    for name in names:
        write(f"test/{name}", name)
    assert refusal("test").startswith("test seems to hold several splits")
    with pytest.warns(UserWarning, match="several splits"):
        assert sorted(records("test/**/*.txt")) == sorted(names)
    assert records(f"test/{names[0][:3]}*") == [names[0]]


def test_a_file_that_may_be_held_out_is_warned_of():
    write("data/all.txt", "a"), write("data/test.txt", "b")
    with pytest.warns(UserWarning, match=r"several splits \(all.txt, test.txt\)"):
        assert records("data") == ["a", "b"]


def test_a_name_that_exists_is_not_a_glob():
    for name in ("v[2]/a[1].txt", "v[2]/a1.txt", "v[2]/deep/a2.txt", "v2/a1.txt"):
        write(name, name)
    assert records("v[2]/a[1].txt") == ["v[2]/a[1].txt"]
    assert records("v[2]/a[0-9].txt") == ["v[2]/a1.txt"]
    assert records("v[2]/**") == records("v[2]") == ["v[2]/a1.txt", "v[2]/a[1].txt", "v[2]/deep/a2.txt"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("absent.txt", "does not exist"), ("*.txt", "matches no data file"), ("d", "holds no data file")],
)
def test_a_path_without_a_file_is_named(path, cause):
    write("d/README.md", "About")
    assert refusal(path, FileNotFoundError) == f"{path} {cause}."


def test_another_file_system_has_folders_and_globs(tmp_path):
    root = f"memory://{tmp_path}"
    for name in ("b.txt", "a.txt", "README.md", "more/c.txt"):
        with fsspec.open(f"{root}/{name}", "wt") as file:
            file.write(name)
    assert records(root) == ["a.txt", "b.txt", "more/c.txt"]
    assert records(f"{root}/*.txt") == ["a.txt", "b.txt"]
    assert refusal(f"{root}/absent.txt", FileNotFoundError).startswith(f"{root}/absent.txt")


class Handler(BaseHTTPRequestHandler):
    """Serves the working folder. A server that is not ``is_modern`` knows neither ranges nor checksums."""

    def do_HEAD(self):
        path = Path(self.path.partition("?")[0].lstrip("/"))
        if not path.exists():
            self.send_error(404)
            return b""
        data, wanted = path.read_bytes(), self.server.is_modern and self.headers["Range"]
        self.send_response(206 if wanted else 200)
        if self.server.is_modern:
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
        if wanted:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            data = data[first : last + 1]
        self.send_header("Content-Length", len(data))
        self.end_headers()
        return data[:-100] if "cut" in path.name else data

    def do_GET(self):
        self.server.downloads += 1
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(params=[True, False], ids=["modern", "simple"])
def server(request):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_modern, server.downloads, server.url = request.param, 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_gives_the_files_records(server):
    for name in every_format():
        assert records(f"{server.url}/{name}?download=true") == records(name)


def test_a_urls_fingerprint_follows_its_content_and_a_stream_fetches_nothing_ahead(server):
    url = f"{server.url}/{write('a.txt', 'one')}"
    source(url, streaming=True).pieces()
    assert server.downloads == 0
    before = source(url).fingerprint(Path())
    assert source(url).fingerprint(Path()) == before
    assert (server.downloads == 0) == server.is_modern
    write("a.txt", "two")
    assert source(url).fingerprint(Path()) != before


def test_a_url_that_fails_is_named_without_its_token(server):
    message = refusal(f"{server.url}/absent.txt?token=secret", FileNotFoundError)
    assert message == f"{server.url}/absent.txt does not exist, or cannot be reached (404)."
    assert refusal(f"{server.url}/{write('cut.txt', LINES[1:])}").startswith(f"{server.url}/cut.txt: cannot be read")


def test_a_web_page_is_not_taken_for_the_file_that_it_shows(server):
    page = "<!DOCTYPE html>"
    assert "a.txt: this is a web page" in refusal(f"{server.url}/{write('a.txt', page)}")
    assert records(f"{server.url}/{write('a.html', page)}") == [page]


def test_a_dataset_gives_only_each_records_own_keys():
    table = datasets.Dataset.from_list(CALLS[::-1])
    table.save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"id": 2})  # which leaves a file in the folder
    for dataset in (table, table.to_iterable_dataset(), "saved"):
        assert records(dataset=dataset) == records("saved") == CALLS[::-1]
    assert records(dataset=[{"text": None}]) == [{"text": None}]
    assert "one split" in refusal(dataset=datasets.DatasetDict(train=table), kind=TypeError)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dataset_by_name_gives_the_split_of_its_argument(streaming, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    write("named/train.jsonl", LINES), write("named/test.jsonl", '{"text": "held out"}')
    named = source(dataset="named", streaming=streaming)
    assert [record for _, record in named.records()] == ROWS
    assert len(pickle.dumps(named)) < 500
    held_out = source(dataset="named", name="test_dataset", streaming=streaming)
    assert list(held_out.records()) == [("named, record 0", {"text": "held out"})]
    assert held_out.fingerprint(Path()) != named.fingerprint(Path())
    assert records(dataset={"path": "named", "split": "test"}, streaming=streaming) == [{"text": "held out"}]
    message = refusal(dataset="named", name="val_dataset", streaming=streaming)
    assert message.startswith("val_dataset: named has no validation split, only ['train', 'test']")
    assert "cannot be loaded" in refusal(dataset={"path": "named", "split": "absent"}, streaming=streaming)


def test_a_streamed_dataset_has_a_piece_for_each_shard(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    for text in "abc":
        write(f"sharded/train-{text}.jsonl", json.dumps({"text": text}))
    pieces = pickle.loads(pickle.dumps(source(dataset="sharded", streaming=True).pieces()))
    assert [list(piece.records()) for piece in pieces] == [
        [(f"sharded, shard {shard}, record 0", {"text": text})] for shard, text in enumerate("abc")
    ]
