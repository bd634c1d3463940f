"""The package as it is installed and imported."""

import shutil
import sysconfig
import zipfile
from pathlib import Path

from tests.harness.launch import ROOT, launch

SOURCES = sorted(path.relative_to(ROOT) for path in (ROOT / "lit_loss").rglob("*.py"))


def test_importing_adds_no_package_of_an_extra():
    # Lightning itself loads parts of transformers, through torchmetrics, wherever that is installed.
    program = """
import sys, lightning
before = set(sys.modules)
import lit_loss, lit_loss.cli, lit_loss.models
assert "deepspeed" not in sys.modules
assert not [name for name in set(sys.modules) - before if name.startswith(("transformers", "datasets", "pyarrow"))]
"""
    launch(["-c", program])


def test_the_wheel_is_whole_and_trains_without_the_extras():
    shutil.copytree(ROOT / "lit_loss", "source/lit_loss")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    launch(["-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "source"])
    (wheel,) = Path().glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"lit_loss/py.typed", *(path.as_posix() for path in SOURCES)} <= set(archive.namelist())
        archive.extractall("installed")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in ("deepspeed", "transformers", "lit_loss")):
            Path("installed", entry.name).symlink_to(entry)

    program = """
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
sys.path.insert(0, "installed")
assert not (find_spec("deepspeed") or find_spec("transformers"))
(command,) = distribution("lit-loss").entry_points
command.load()(["fit", "--trainer.max_steps=1", "--trainer.limit_val_batches=1"])
print(sys.modules["lit_loss"].__file__)
"""
    (output,) = launch(["-S", "-c", program])  # -S: without the environment's own packages
    assert "Validation perplexity" in output
    assert "installed/lit_loss/__init__.py" in output
