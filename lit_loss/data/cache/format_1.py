"""Caches of format 1. Those of plain text hold what we would write today, and may have taken hours to build."""

import hashlib
import itertools
import json
from dataclasses import asdict
from pathlib import Path

from lit_loss.data.cache.reading import TokenCache, open_cache
from lit_loss.data.documents import Encoder
from lit_loss.data.notes import Notes
from lit_loss.data.sources import Source

_COMPARED_RECORDS = 16


def format_1_name(source: Source, encoder: Encoder, cache_dir: Path) -> str | None:
    """What this source's cache was called, or None if the source could not be read as it is now."""
    if (fingerprint := source.released_fingerprint(cache_dir)) is None:
        return None
    key = 1, fingerprint, encoder.tokenizer.released_fingerprint, encoder.add_end
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def reused(source: Source, encoder: Encoder, verdict: Path) -> TokenCache | None:
    """The source's old cache, if it is still right. Finding that out reads the source, so ``verdict`` keeps it."""
    cache_dir = verdict.parent
    name = None if encoder.parse_markers or encoder.reader.columns else format_1_name(source, encoder, cache_dir)
    cache = None if name is None else open_cache(cache_dir / name, format_version=1)
    if cache is None or cache.info["has_unscored"]:
        return None
    try:
        cache.notes = Notes(**json.loads(verdict.read_text("utf-8")))
    except (OSError, ValueError, TypeError):
        if not (_starts_alike(cache, source, encoder) and _is_plain_text(cache, source, encoder)):
            return None
        cache.notes = encoder.notes
        verdict.write_text(json.dumps(asdict(cache.notes)), "utf-8")
    return cache


def _starts_alike(cache: TokenCache, source: Source, encoder: Encoder) -> bool:
    """The old name did not cover the ids that start and end a document, nor all of a tokenizer's settings."""
    documents = (encoder.encode([record])[0] for record in source.records(progress=False))
    first = itertools.islice((document for document in documents if document.sequences), _COMPARED_RECORDS)
    sequences = [ids for document in first for ids in document.sequences]
    ends = list(itertools.accumulate(map(len, sequences)))
    return cache.ends[: len(ends)].tolist() == ends and cache.tokens[: sum(map(len, sequences))].tolist() == [
        token for ids in sequences for token in ids
    ]


def _is_plain_text(cache: TokenCache, source: Source, encoder: Encoder) -> bool:
    encoder.notes, records = Notes(), 0
    for place, record in source.records(progress=False):
        if not encoder.is_plain_text(place, record):
            return False
        records += 1
    return records == cache.documents + cache.info["empty_records"]
