"""``scripts/test-gpu``, rehearsed on the CPU in a Python that has no more packages than a GPU machine."""

import os
import re
import select
import subprocess
import sys
import sysconfig
import time
import tomllib
import venv
from collections import Counter
from importlib.metadata import distributions
from pathlib import Path

import pytest

from tests.gpu import machine, outcomes
from tests.gpu.benchmarks import BENCHMARKS
from tests.gpu.jobs import Jobs
from tests.gpu.outcomes import FAILED, NO_TIME, PASSED, SKIPPED, outcome_of_benchmark, outcomes_of_tests
from tests.harness import pool
from tests.harness.launch import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
USUAL_ON_A_GPU_MACHINE = {"transformers", "peft", "triton"}


def names_of(requirements):
    return {re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-") for requirement in requirements}


def python_without(hidden, folder):
    """A Python with this one's packages but for these, of which not even the metadata is left."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib"))
    kept = (each for each in distributions(path=[packages]) if not names_of([each.name]) & hidden)
    entries = {line.split(",")[0].split("/")[0] for each in kept for line in each.read_text("RECORD").splitlines()}
    for entry in entries - {"..", "__pycache__"}:
        (next(folder.glob("lib/*/site-packages")) / entry).symlink_to(packages / entry)
    return folder / "bin" / "python"


def add_stray_packages(folder):
    """As a large image may have them: a pytest plugin that cannot be imported, and another project's benchmarks."""
    files = {"benchmarks/__init__.py": "", "stray-1.dist-info/entry_points.txt": "[pytest11]\nstray = absent_package"}
    for name, text in (files | {"stray-1.dist-info/METADATA": "Name: stray\nVersion: 1"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def optional_packages():
    extras = names_of(requirement for extra in PROJECT["optional-dependencies"].values() for requirement in extra)
    return (extras | {"jsonargparse", "nbformat", "triton", "lit-loss"}) - {"torch", "pytest", "setuptools"}


def run_script(python, *arguments):
    environment = os.environ | {"PYTHON": str(python), "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "scripts" / "test-gpu", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def test_a_rehearsal_passes_and_names_what_it_skips(tmp_path):
    python = python_without(optional_packages() - USUAL_ON_A_GPU_MACHINE, tmp_path / "venv")
    add_stray_packages(next(tmp_path.glob("venv/lib/*/site-packages")))
    ended = run_script(python, "--rehearse", "--output=tables", "--seconds=3000")  # CI may be a slow machine
    assert ended.returncode == 0, ended.stdout + ended.stderr
    report = Path("tables/report.md").read_text("utf-8")
    assert "| deepspeed | not installed |" in report
    assert re.search(r"Skipped: needs deepspeed\n\n- `tests/strategies/test_cuda.py::\w+`: .*zero3", report)
    assert re.search(r"Skipped: needs a second card\n\n- `tests/strategies/test_cuda.py::\w+`: .*fsdp", report)
    assert re.search(r"\| `tests/strategies/test_cuda.py` \| [1-9]\d+ \| 0 \|", report)
    for benchmark in BENCHMARKS:
        if benchmark.needs_two_cards or machine.missing(benchmark.packages):
            assert f"- `{benchmark.name}`" in report.partition("## Skipped")[2]
            continue
        assert "\n|---" in report.partition(f"### {benchmark.title}\n")[2].split("\n##")[0].replace("| ---", "|---")


def test_the_gpu_tests_are_collected_without_any_optional_package_and_with_tf32_off(tmp_path):
    os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"
    program = (
        "import pytest; status = pytest.main(); import torch; print(status, torch.backends.cuda.matmul.allow_tf32)"
    )
    command = [python_without(optional_packages(), tmp_path / "venv"), "-c", program, "-m", "gpu", "--collect-only"]
    ended = subprocess.run([*command, "-q", "-p", "no:cacheprovider"], cwd=ROOT, capture_output=True, text=True)
    assert ended.stdout.endswith("\n0 False\n"), ended.stdout + ended.stderr
    assert "[ddp_over_gloo]" in ended.stdout


def test_ranks_on_cards_that_have_hung_are_not_waited_for_again(monkeypatch):
    monkeypatch.setattr(pool, "_seconds_lost", Counter())
    monkeypatch.setattr(pool, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(pool, "SECONDS_FOR_FAILURES_ON_CARDS", 0.05)
    with pytest.raises(AssertionError, match="hang"):
        pool.on_ranks(1, lambda _: time.sleep(100), accelerator="cuda")
    with pytest.raises(pytest.fail.Exception, match="Not run"):
        pool.on_ranks(1, lambda _: None, accelerator="cuda")


def test_the_required_packages_are_the_dependencies():
    assert names_of(machine.REQUIRED) == names_of([*PROJECT["dependencies"], "pytest"]) - {"jsonargparse"}


def test_a_missing_dependency_is_named(tmp_path):
    ended = run_script(python_without({"wrapt", "lit-loss"}, tmp_path / "venv"))
    assert ended.returncode == 2
    assert "lacks wrapt" in ended.stderr


def test_it_keeps_to_its_time_and_says_what_was_left_out():
    ended = run_script(sys.executable, "--rehearse", "--seconds=0")
    assert ended.returncode == 3
    left_out = Path("gpu-report/report.md").read_text("utf-8").partition("## No time for")[2]
    assert "`tests/strategies/test_cuda.py`" in left_out
    assert "`step_time`" in left_out


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """As on a card, where each is a new program."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.syspath_prepend(tmp_path)
    return Jobs(tmp_path / "logs", is_rehearsal=False)


def verdicts_of(jobs, source):
    Path("test_some.py").write_text(f"import os, time, pytest\n{source}")
    (events := jobs.logs / "events").write_text("")
    arguments = ["test_some.py", "-p", "tests.gpu.plugin", f"--events={events}"]
    ended = jobs.run("some", "pytest", arguments, time.monotonic() + 120)
    return {each.name.split("::")[-1]: each for each in outcomes_of_tests("test_some.py", events, ended)}


def test_a_failure_and_a_crash_are_reported_with_their_causes(jobs):
    bodies = ["pass", "assert 1 + 1 == 3", "pytest.skip('needs luck')", "os._exit(7)", "pass"]
    found = verdicts_of(jobs, "".join(f"def test_{number}(): {body}\n" for number, body in enumerate(bodies)))
    assert [outcome.verdict for outcome in found.values()] == [PASSED, FAILED, SKIPPED, FAILED, FAILED]
    causes = ["", "1 + 1", "needs luck", "status 7", "before it ran"]
    assert all(cause in outcome.detail for cause, outcome in zip(causes, found.values(), strict=True))


def test_a_file_that_cannot_be_imported_has_failed(jobs):
    (outcome,) = verdicts_of(jobs, "import absent_package").values()
    assert outcome.verdict == FAILED
    assert "absent_package" in outcome.detail


@pytest.mark.parametrize(("seconds", "verdict"), [(1, NO_TIME), (outcomes.HANGS_AFTER_SECONDS + 1, FAILED)])
def test_a_test_that_is_cut_short_has_failed_only_if_it_has_had_time_enough(jobs, seconds, verdict):
    (events := Path("events")).write_text(
        f'{{"name": "a", "event": "started", "time": {time.time() - seconds}}}\n{{"name": "b", "event": "collected"}}\n'
    )
    ended = jobs.run("late", "pytest", [], deadline=0)
    assert [outcome.verdict for outcome in outcomes_of_tests("file", events, ended)] == [verdict, NO_TIME]


def test_a_job_is_stopped_at_its_deadline_with_the_processes_that_it_started(jobs, monkeypatch):
    os.mkfifo("pipe")
    Path("stalls.py").write_text(
        "import os, time\npipe = open('pipe', 'w')\nprint('so far')\nos.fork()\nopen('ready', 'w')\ntime.sleep(100)"
    )
    pipe = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    monkeypatch.setattr("tests.gpu.jobs.monotonic", lambda: 2 * Path("ready").exists())
    outcome = outcome_of_benchmark("stalls", jobs.run("stalls", "stalls", [], deadline=1))
    assert (outcome.verdict, outcome.output) == (NO_TIME, "so far\n")
    assert select.select([pipe], [], [], 30)[0], "A process still holds the pipe."
    os.close(pipe)
