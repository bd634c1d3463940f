import tarfile
from functools import cache

import pytest

from tests.released.releases import ARCHIVE


@pytest.fixture(scope="session")
def _unpack(tmp_path_factory):
    @cache
    def unpack(release):
        folder = tmp_path_factory.mktemp("release")
        with tarfile.open(release.folder / ARCHIVE) as archive:
            for member in archive:
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(archive.extractfile(member).read())
        return folder

    return unpack


@pytest.fixture
def files(release, _unpack):
    """The folder of what the release read and wrote. Tests share it, so they write elsewhere."""
    return _unpack(release)
