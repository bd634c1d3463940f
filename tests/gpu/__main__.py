"""Runs the GPU tests and the benchmarks on this machine, offline, and writes their results as Markdown tables.

The exit status is 1 if anything failed, 2 if it could not start, and 3 if nothing failed but the time ran out.
"""

import argparse
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.gpu import machine
from tests.gpu.benchmarks import BENCHMARKS
from tests.gpu.files import has_gpu_tests
from tests.gpu.jobs import SECONDS_TO_STOP, Jobs
from tests.gpu.outcomes import FAILED, NO_TIME, SKIPPED, Outcome, outcome_of_benchmark, outcomes_of_tests
from tests.gpu.report import Report

ROOT = Path(__file__).parents[2]
HARNESS = ROOT / "tests" / "strategies" / "test_cuda.py"
SHARE_FOR_TESTS = 0.55  # of the time, at most. The benchmarks get whatever is left.
SHARE_FOR_ONE_BENCHMARK = 0.25  # so that one that hangs leaves time for others
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


def parse_options():
    parser = argparse.ArgumentParser("scripts/test-gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default="gpu-report", help="the report's folder; by default gpu-report")
    parser.add_argument("--seconds", type=float, default=570, help="the time that it may take; by default 570")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="test files and benchmarks, by a part of the name")
    parser.add_argument("--rehearse", action="store_true", help="run everything small, on the CPU")
    options = parser.parse_args()
    options.output = options.output.absolute()

    def is_chosen(name):
        return options.only is None or any(text in name for text in options.only)

    files = sorted(filter(has_gpu_tests, (ROOT / "tests").rglob("*.py")), key=lambda path: (path != HARNESS, path))
    options.files = list(filter(is_chosen, (str(path.relative_to(ROOT)) for path in files)))
    options.benchmarks = [benchmark for benchmark in BENCHMARKS if is_chosen(f"benchmarks/{benchmark.name}")]
    if not options.files and not options.benchmarks:
        parser.error(f"No test file or benchmark has {' or '.join(options.only)} in its name.")
    if missing := machine.missing(machine.REQUIRED):
        parser.error(f"{sys.executable} lacks {', '.join(missing)}. Install what is missing, or set PYTHON.")
    return parser, options


def run_tests(jobs, files, deadline, report):
    """Each file has a process of its own, since a fault on the card leaves a process unable to use it."""

    def run(file):
        name = file.removesuffix(".py").removeprefix("tests/").replace("/", "-")
        events = jobs.logs / f"{name}.jsonl"
        events.write_text("")
        arguments = [file, "-m", "gpu", "-v", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
        arguments += ["-p", "tests.gpu.plugin", f"--events={events}"]
        report.add_tests(file, outcomes_of_tests(file, events, jobs.run(name, "pytest", arguments, deadline)))

    # Tests are small and not timed, so several files can share the card.
    with ThreadPoolExecutor(jobs.at_once) as pool:
        try:
            list((pool.map if jobs.at_once > 1 else map)(run, files))  # a rehearsal must not fork from a thread
        except BaseException:
            jobs.cancel()
            raise


def run_benchmark(jobs, benchmark, deadline, report, *, cards, is_rehearsal):
    arguments = benchmark.arguments(is_rehearsal=is_rehearsal)
    if missing := machine.missing(benchmark.packages):
        outcome = Outcome(benchmark.name, SKIPPED, f"needs {', '.join(missing)}")
    elif benchmark.needs_two_cards and cards < 2:
        outcome = Outcome(benchmark.name, SKIPPED, "needs a second card")
    else:
        outcome = outcome_of_benchmark(benchmark.name, jobs.run(benchmark.name, benchmark.module, arguments, deadline))
    report.add_benchmark(benchmark, arguments, outcome)


def main():
    start = time.monotonic()
    parser, options = parse_options()
    os.chdir(ROOT)
    os.environ.update(OFFLINE, LIT_LOSS_REHEARSAL=str(int(options.rehearse)))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the machine's own may be slow to import, or broken
    if options.rehearse:
        os.environ["OMP_NUM_THREADS"] = "1"  # at these sizes, threads only wait for each other
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the jobs are stopped too

    end = start + options.seconds - SECONDS_TO_STOP
    cards = [] if options.rehearse else machine.cards(seconds=options.seconds / 4)
    if not cards and not options.rehearse:
        parser.error(f"The torch of {sys.executable} finds no CUDA device. To try this on a CPU, add --rehearse.")
    jobs = Jobs(options.output / "logs", is_rehearsal=options.rehearse)
    report = Report(options.output / "report.md", machine.facts(cards), is_rehearsal=options.rehearse)

    run_tests(jobs, options.files, start + SHARE_FOR_TESTS * options.seconds if options.benchmarks else end, report)
    for benchmark in options.benchmarks:
        deadline = min(time.monotonic() + SHARE_FOR_ONE_BENCHMARK * options.seconds, end) if not options.only else end
        run_benchmark(jobs, benchmark, deadline, report, cards=len(cards), is_rehearsal=options.rehearse)
    report.finish(time.monotonic() - start)
    return 1 if report.has(FAILED) else 3 if report.has(NO_TIME) else 0


if __name__ == "__main__":
    sys.exit(main())
