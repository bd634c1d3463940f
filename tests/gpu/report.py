"""The report, as Markdown. It is written anew after each result, so that an interrupted run leaves one too."""

import re
import shlex
import threading
from collections import Counter
from itertools import groupby

from tests.gpu.outcomes import FAILED, NO_TIME, PASSED, SKIPPED, VERDICTS

_REHEARSAL = "**This was a rehearsal on a CPU, at tiny sizes. Its figures mean nothing.**"


class Report:
    def __init__(self, path, facts, *, is_rehearsal):
        self._path, self._facts, self._is_rehearsal = path, facts, is_rehearsal
        self._tests, self._benchmarks = {}, []
        self._summary, self._lock = "This run has not finished.", threading.Lock()
        self._write(", ".join(f"{name}: {value}" for name, value in facts.items()))

    def add_tests(self, file, outcomes):
        with self._lock:
            self._tests[file] = outcomes
            self._write(f"{file}: {_counted(outcomes)}")

    def add_benchmark(self, benchmark, arguments, outcome):
        self._benchmarks.append((benchmark, arguments, outcome))
        self._write(f"benchmarks/{benchmark.name}: {outcome.verdict} ({outcome.seconds:.0f} s)")

    def finish(self, seconds):
        tests, benchmarks = _counted(self._test_outcomes()), _counted(self._benchmark_outcomes())
        self._summary = f"Tests: {tests}. Benchmarks: {benchmarks}. It took {seconds:.0f} s."
        self._write("\n\n".join(["", *self._exceptions(), self._summary, f"The report is {self._path}"]))

    def has(self, verdict):
        return bool(self._with(verdict))

    def _test_outcomes(self):
        return [outcome for outcomes in self._tests.values() for outcome in outcomes]

    def _benchmark_outcomes(self):
        return [outcome for _, _, outcome in self._benchmarks]

    def _with(self, verdict):
        return [each for each in self._test_outcomes() + self._benchmark_outcomes() if each.verdict == verdict]

    def _write(self, news):
        parts = ["# lit_loss on this machine", *[_REHEARSAL] * self._is_rehearsal, self._summary]
        parts += [_table(("Machine", ""), *self._facts.items()), "## Tests"]
        counts = {file: Counter(each.verdict for each in outcomes) for file, outcomes in self._tests.items()}
        rows = [(f"`{file}`", *(count[verdict] for verdict in VERDICTS)) for file, count in counts.items()]
        parts += [_table(("File", *map(str.capitalize, VERDICTS)), *rows), "## Benchmarks"]
        for benchmark, arguments, outcome in self._benchmarks:
            if outcome.verdict == PASSED or outcome.output:
                parts += [f"### {benchmark.title}", f"`{shlex.join(['python', '-m', benchmark.module, *arguments])}`"]
                parts += [] if outcome.verdict == PASSED else [f"**Incomplete: {outcome.verdict}.**"]
                parts += _as_markdown(outcome.output)
        self._path.write_text("\n\n".join(parts + self._exceptions()) + "\n", "utf-8")
        print(news, flush=True)

    def _exceptions(self):
        """All that did not pass, by name. Failures come last, since the end of a long output is what gets read."""
        parts = []
        for reason in dict.fromkeys(outcome.detail for outcome in self._with(SKIPPED)):
            parts += [f"## Skipped: {reason}", _listed(each for each in self._with(SKIPPED) if each.detail == reason)]
        if self.has(NO_TIME):
            parts += ["## No time for", _listed(self._with(NO_TIME)), "Run these with `--only`, or raise `--seconds`."]
        for error in dict.fromkeys(outcome.detail for outcome in self._with(FAILED)):
            names = _listed(each for each in self._with(FAILED) if each.detail == error)
            parts += ["## Failed", names, f"```text\n{error}\n```"]
        return parts


def _counted(outcomes):
    counts = Counter(outcome.verdict for outcome in outcomes)
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict]) or "none"


def _listed(outcomes):
    """A line for each test function, with its cases."""
    lines = []
    for function, names in groupby((outcome.name for outcome in outcomes), lambda name: name.partition("[")[0]):
        cases = [name.removeprefix(function)[1:-1] for name in names if name != function]
        lines.append(f"- `{function}`" + (f": {', '.join(cases)}" if cases else ""))
    return "\n".join(lines)


def _table(header, *rows):
    first, *others = ("| " + " | ".join(map(str, row)) + " |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def _as_markdown(output):
    """A benchmark's paragraphs. Its tables get a rule under the header, and its ``label: value`` lines become one."""

    def kind_of(line):
        return "row" if line.startswith("|") else "figure" if re.match(r"[^:.]+: \S", line) else bool(line.strip())

    paragraphs = []
    for kind, group in groupby(output.splitlines(), kind_of):
        lines = list(group)
        if kind == "row" and not any(re.fullmatch(r"[|\-: ]+", line) for line in lines):
            lines.insert(1, "|---" * (lines[0].count("|") - 1) + "|")
        if kind == "figure" and len(lines) > 1:
            lines = [_table(("Figure", "Value"), *(line.split(": ", 1) for line in lines))]
        paragraphs += ["\n".join(lines)] if kind else []
    return paragraphs
