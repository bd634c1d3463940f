"""Finding the tests marked ``gpu`` without importing the others, which may need any optional package."""

import re


def has_gpu_tests(path):
    return path.name.startswith("test_") and re.search(r"\bmark\.gpu\b", path.read_text("utf-8")) is not None
