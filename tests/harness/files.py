"""Reading files back through a source."""

from pathlib import Path

import pytest

from lit_loss.data.sources import source_of

KEYS = ("text", "prompt", "completion", "messages", "input", "output")


def source(paths=None, *, dataset=None, name="dataset", keys=KEYS, **options):
    return source_of(paths, dataset, name=name, keys=keys, **options)


def records(paths=None, **options):
    return [record for _, record in source(paths, **options).records()]


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def refusal(paths=None, kind=ValueError, **options):
    """The message with which a source is refused, which must be one line."""
    with pytest.raises(kind) as caught:
        records(paths, **options)
    (line,) = str(caught.value).splitlines()
    return line
