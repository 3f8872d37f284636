"""A pytest plugin that logs each outcome at once. pytest's own reports come at the end, which a hung run never has."""

import json
import os
from pathlib import Path

LOG_VARIABLE = "GPU_CHECK_OUTCOMES"


def _log(test, outcome, text="", seconds=0):
    with open(os.environ[LOG_VARIABLE], "a") as file:
        print(json.dumps({"test": test, "outcome": outcome, "text": text, "seconds": seconds}), file=file)


def pytest_collection_finish(session):
    for item in session.items:
        _log(item.nodeid, "not run")


def pytest_runtest_logstart(nodeid):
    _log(nodeid, "unfinished")


def pytest_runtest_logreport(report):
    if report.failed:
        _log(report.nodeid, "failed", f"{report.longreprtext}\n{report.capstderr}", report.duration)
    elif report.skipped:
        reason = getattr(report, "wasxfail", None)
        _log(report.nodeid, "skipped", report.longrepr[2] if reason is None else reason)
    elif report.when == "call":
        _log(report.nodeid, "passed", seconds=report.duration)


def read(path: Path):
    """Each test's last record, in the order of collection."""
    tests = {}
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # the last may be half written
    for record in map(json.loads, lines):
        earlier = tests.get(record["test"])
        if earlier and earlier["outcome"] == "failed":  # its teardown has failed too
            earlier["text"] += "\n" + record["text"]
        else:
            tests[record["test"]] = record
    return list(tests.values())
