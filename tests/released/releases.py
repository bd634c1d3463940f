"""The recorded releases, and tests that run once for each of their cases."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from tests.harness.layouts import ENGINES

RECORD, ARCHIVE = "record.json", "files.tar.xz"
LAYOUTS = {layout.name: layout for layout in ENGINES}


@dataclass(frozen=True)
class Release:
    folder: Path

    @cached_property
    def record(self):
        return json.loads((self.folder / RECORD).read_text("utf-8"))


RELEASES = [Release(path.parent) for path in sorted(Path(__file__).parent.glob(f"*/{RECORD}"))]

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.folder.name)


def each(section, where=lambda case: True):
    """Run a test with ``release``, ``name`` and ``case`` for each entry in this section of each release's record."""
    cases = [
        pytest.param(release, name, case, id=f"{release.folder.name}-{name}", marks=_marks(case))
        for release in RELEASES
        for name, case in release.record[section].items()
        if where(case)
    ]
    assert cases, f"No release has such {section}."  # pytest would skip the test
    return pytest.mark.parametrize(("release", "name", "case"), cases)


def _marks(case):
    return [pytest.mark.fsdp] if case.get("layout") == "fsdp" else []


def restricted(found, released):
    """``found`` without the keys that the release did not have, at any depth, since a later one may add keys."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {key: restricted(value, released[key]) for key, value in found.items() if key in released}
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return [restricted(*pair) for pair in zip(found, released, strict=True)]
    return found
