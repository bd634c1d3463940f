"""Writing documents into a cache's files."""

import itertools
import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lit_loss.data.cache.reading import EXTRAS, FORMAT_VERSION, NO_GROUP
from lit_loss.data.documents import Encoder
from lit_loss.data.notes import Notes
from lit_loss.data.plans import Document, prompt_length
from lit_loss.data.sources import Source

_VALUES_AT_ONCE = 1 << 20


def write_cache(folder: Path, source: Source, encoder: Encoder) -> None:
    dtype = "<i2" if source.has_only_lines and encoder.tokenizer.vocab_size <= 2**15 else "<i4"
    encoder.notes = Notes()
    with ExitStack() as stack:
        writer = _Writer(folder, dtype, stack)
        for documents in encoder.in_batches(encoder.reader.recognize(source.records())):
            writer.add(documents, are_pairs=encoder.reader.gives_pairs)
        writer.sync()
    if not writer.info["documents"]:
        lacking = "pair to compare" if encoder.reader.gives_pairs else "text"
        raise ValueError(" ".join([f"{source.name} has no {lacking}.", *encoder.notes.warnings().values()]))
    (folder / "info.json").write_text(json.dumps(writer.info | {"notes": asdict(encoder.notes)}), "utf-8")


class _Writer:
    def __init__(self, folder: Path, dtype: str, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._files: dict[str, BinaryIO] = {}
        self.info: dict[str, Any] = {"format_version": FORMAT_VERSION, "dtype": dtype, "has_unscored": False}
        self.info |= {"documents": 0, "sequences": 0, "tokens": 0, "empty_records": 0, "extras": []}

    def add(self, given: list[Document], *, are_pairs: bool) -> None:
        info, documents = self.info, [document for document in given if document.sequences]
        sequences = [ids for document in documents for ids in document.sequences]
        lengths = np.array([len(ids) for ids in sequences], "<i8")
        ids = np.fromiter(itertools.chain.from_iterable(sequences), info["dtype"], lengths.sum())
        self._write("tokens", ids)
        self._write("ends", (info["tokens"] + lengths.cumsum()).astype("<i8"))

        weights = (w for d in documents for row in d.weights or ([1] * len(s) for s in d.sequences) for w in row)
        self._write_extra("weights", weights, is_needed=any(d.weights is not None for d in documents))
        groups = (NO_GROUP if d.group_id is None else d.group_id for d in documents for _ in d.sequences)
        self._write_extra("groups", groups, is_needed=any(d.group_id is not None for d in documents))
        continues = (number > 0 for d in documents for number in range(len(d.sequences)))
        self._write_extra("continues", continues, is_needed=len(sequences) > len(documents))
        self._write_extra("rejected", [False, True] * len(documents), is_needed=are_pairs)
        if records := [d.columns.encode() for d in documents if d.columns is not None for _ in d.sequences]:
            self._add_prompts(sequences, records)

        info["documents"] += len(documents)
        info["empty_records"] += len(given) - len(documents)
        info["sequences"] += len(sequences)
        info["tokens"] += len(ids)
        info["has_unscored"] |= bool((ids < 0).any())

    def _add_prompts(self, sequences: list[list[int]], records: list[bytes]) -> None:
        info = self.info
        ends = info.setdefault("column_bytes", 0) + np.cumsum([len(record) for record in records])
        self._write_extra("prompt_lengths", map(prompt_length, sequences), is_needed=True)
        self._write_extra("column_ends", ends, is_needed=True)
        self._write_extra("columns", b"".join(records), is_needed=True)
        info["column_bytes"] = int(ends[-1])
        info["column_names"] = sorted({*info.get("column_names", ()), *itertools.chain(*map(json.loads, records))})

    def sync(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def _write_extra(self, name: str, values: Iterable[Any], *, is_needed: bool) -> None:
        """The file starts with the first document that needs it, and all before get the default."""
        dtype, unit, default = EXTRAS[name]
        if is_needed and name not in self._files:
            self.info["extras"].append(name)
            for start in range(0, self.info[unit], _VALUES_AT_ONCE):
                self._write(name, np.full(min(self.info[unit] - start, _VALUES_AT_ONCE), default, dtype))
        if name in self.info["extras"]:
            self._write(name, np.fromiter(values, dtype))

    def _write(self, name: str, values: np.ndarray) -> None:
        if name not in self._files:
            self._files[name] = self._stack.enter_context((self._folder / f"{name}.bin").open("wb"))
        self._files[name].write(values.data)
