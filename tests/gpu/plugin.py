"""A pytest plugin that notes each event in a file at once, so that a run that is killed still says how far it came."""

import json
import time

import pytest


def pytest_addoption(parser):
    parser.addoption("--events", help="a file that gets a line of JSON for each event")


def pytest_configure(config):
    config.pluginmanager.register(_Notes(config.getoption("events")))


class _Notes:
    def __init__(self, path):
        self._path = path

    def pytest_collection_finish(self, session):
        for item in session.items:
            self._note(item.nodeid, "collected")

    def pytest_runtest_logstart(self, nodeid):
        self._note(nodeid, "started")

    @pytest.hookimpl(specname="pytest_collectreport")
    def pytest_note_failed_import(self, report):
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._note(report.nodeid, "failed", report.longreprtext)
        elif report.skipped:
            reason = getattr(report, "wasxfail", None) or report.longrepr[-1].removeprefix("Skipped: ")
            self._note(report.nodeid, "skipped", reason)
        elif report.when == "call":
            self._note(report.nodeid, "passed")

    def _note(self, name, event, detail=""):
        with open(self._path, "a", encoding="utf-8") as file:
            print(json.dumps({"name": name, "event": event, "detail": detail, "time": time.time()}), file=file)
