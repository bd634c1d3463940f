"""What became of each test and benchmark, from what its process left behind."""

import json
import time
from dataclasses import dataclass

PASSED, FAILED, SKIPPED, NO_TIME = VERDICTS = ("passed", "failed", "skipped", "no time")
HANGS_AFTER_SECONDS = 150  # a test that had run this long when the time ran out has failed
_LINES_OF_AN_ERROR = 25


@dataclass
class Outcome:
    name: str
    verdict: str
    detail: str = ""  # why it failed or was skipped
    output: str = ""
    seconds: float = 0.0


def outcomes_of_tests(file, events, ended):
    lines = events.read_text("utf-8").split("\n")[:-1]  # a kill may have cut the last one short
    latest = {}
    for event in map(json.loads, lines):
        if latest.get(event["name"], {}).get("event") != FAILED:
            latest[event["name"]] = event
    outcomes = [_outcome_of_test(event, ended) for event in latest.values()]
    if ended.exit_code is None and not outcomes:
        return [Outcome(file, NO_TIME)]
    if ended.exit_code and all(outcome.verdict != FAILED for outcome in outcomes):
        outcomes.append(Outcome(file, FAILED, _error_of(ended)))
    return outcomes


def outcome_of_benchmark(name, ended):
    verdict = {0: PASSED, None: NO_TIME}.get(ended.exit_code, FAILED)
    detail = _error_of(ended) if verdict == FAILED else ""
    return Outcome(name, verdict, detail, ended.output.read_text("utf-8", "replace"), ended.seconds)


def _outcome_of_test(event, ended):
    name, has_started = event["name"], event["event"] == "started"
    if event["event"] in VERDICTS:
        return Outcome(name, event["event"], _last_lines(event["detail"]))
    if ended.exit_code is not None:
        return Outcome(name, FAILED, _error_of(ended) if has_started else "Its file's process ended before it ran.")
    if has_started and (seconds := time.time() - event["time"]) > HANGS_AFTER_SECONDS:
        return Outcome(name, FAILED, f"It hangs: it had not ended after {seconds:.0f} s.")
    return Outcome(name, NO_TIME)


def _error_of(ended):
    text = ended.errors.read_text("utf-8", "replace").strip() or ended.output.read_text("utf-8", "replace")
    return f"{_last_lines(text)}\nIts process ended with status {ended.exit_code}.".strip()


def _last_lines(text):
    return "\n".join(text.strip().splitlines()[-_LINES_OF_AN_ERROR:])
