"""Records what a commit's code does, as the folder of tests/released that is named after its version.

The commit's tree comes from `git archive`, and today's tests observe it. Run this with the Python of an environment
that has all the extras.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASES = ROOT / "tests" / "released"


def git(*arguments):
    finished = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE)
    if finished.returncode:
        sys.exit(finished.returncode)  # git has said why
    return finished.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the released commit, or its tag")
    commit = git("rev-parse", "--verify", f"{parser.parse_args().commit}^{{commit}}").decode().strip()
    version = tomllib.loads(git("show", f"{commit}:pyproject.toml").decode())["project"]["version"]
    destination = RELEASES / version
    if (record := destination / "record.json").exists() and commit not in record.read_text("utf-8"):
        parser.error(f"{version} is recorded from another commit. A new release needs a new version in pyproject.toml.")

    with tempfile.TemporaryDirectory(prefix="lit_loss_release_") as name:
        tree = Path(name).resolve()
        subprocess.run(["tar", "-x", "-C", tree], input=git("archive", commit), check=True)
        shutil.rmtree(tree / "tests")
        shutil.copytree(ROOT / "tests", tree / "tests", ignore=shutil.ignore_patterns("__pycache__"))
        environment = os.environ | {"PYTHONPATH": str(tree), "LIT_LOSS_CACHE": str(tree / "cache")}
        environment |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for DeepSpeed's ninja
        command = [sys.executable, "-m", "tests.released.record", commit, destination]
        if status := subprocess.run(command, cwd=tree, env=environment).returncode:
            return status
    print(f"Recorded {commit} in {destination.relative_to(ROOT)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
