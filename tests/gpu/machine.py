"""What this machine has: its cards and its packages."""

import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

# lit_loss's dependencies but for jsonargparse, which only the command imports, and pytest.
REQUIRED = (
    *("charset_normalizer", "cloudpickle", "filelock", "fsspec", "jinja2", "lightning", "lightning_utilities"),
    *("numpy", "pytest", "torch", "torchmetrics", "tqdm", "wrapt"),
)
_REPORTED = ("torch", "triton", "lightning", "transformers", "peft", "deepspeed", "liger-kernel", "flash-attn")
_LIST_CARDS = """
import json, torch
cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
details = "{0.name}, {1:.0f} GiB, sm_{0.major}{0.minor}, CUDA {2}"
print(json.dumps([details.format(card, card.total_memory / 2**30, torch.version.cuda) for card in cards]))
"""


def missing(packages):
    return [name for name in packages if find_spec(name) is None]


def cards(*, seconds):
    """A line on each. Another process asks, so that this one holds no memory on a card while the benchmarks run."""
    with suppress(subprocess.SubprocessError):
        output = subprocess.check_output([sys.executable, "-c", _LIST_CARDS], text=True, timeout=seconds)
        return json.loads(output.splitlines()[-1])
    return []


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def facts(cards):
    found = {"Cards": "; ".join(f"{cards.count(card)} × {card}" for card in dict.fromkeys(cards)) or "none"}  # noqa: RUF001
    found |= {"CPU cores": str(cores()), "Python": platform.python_version()}
    return found | {name: _version(name) for name in _REPORTED}


def _version(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
