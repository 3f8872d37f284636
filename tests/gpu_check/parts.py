"""Runs commands one after another within a time budget, and keeps a Markdown report of them."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.gpu_check import outcomes
from tests.gpu_check.install import ROOT

_MOST_CHARACTERS = 8000  # of one failure's text


@dataclass
class Part:
    title: str
    command: list
    share: float  # of the budget, relative to the other parts
    prints_markdown: bool = False


@dataclass
class Result:
    part: Part
    problem: str | None
    seconds: float
    stdout: str
    stderr: str
    tests: list


def pytest_part(title, *arguments, share):
    options = ["-p", outcomes.__name__, "-p", "no:cacheprovider", "-q", "--tb=short"]
    return Part(title, [sys.executable, "-m", "pytest", *options, *arguments], share)


def run_all(parts, env, seconds, report):
    """Whether all passed. Time that a part does not use goes to the later ones."""
    deadline = time.monotonic() + seconds
    results = []
    for index, part in enumerate(parts):
        shares_left = sum(later.share for later in parts[index:])
        limit = max(0, deadline - time.monotonic()) * part.share / shares_left
        result = _run(part, env, limit)
        results.append(result)
        print(f"{part.title}: {result.problem or 'passed'} ({result.seconds:.0f} s)", flush=True)
        report.write_text(_markdown(results, parts[index + 1 :]))  # so that a run which is killed leaves one too
    return not any(result.problem for result in results)


def _run(part, env, limit):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        out, err, log = (Path(folder, name) for name in ("stdout", "stderr", "outcomes"))
        with out.open("w") as stdout, err.open("w") as stderr:
            env = env | {outcomes.LOG_VARIABLE: str(log)}
            process = subprocess.Popen(part.command, cwd=ROOT, env=env, stdout=stdout, stderr=stderr)
        try:
            status = process.wait(limit)
            problem = f"failed with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = f"stopped at its limit of {limit:.0f} s"
        finally:
            _kill_tree(process)
        texts = [path.read_text(errors="replace") for path in (out, err)]
        return Result(part, problem, time.monotonic() - started, *texts, outcomes.read(log))


def _kill_tree(process):
    """Workers have process groups of their own, and one that lived on would hold the GPU's memory."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()


def _markdown(results, waiting):
    lines = ["# GPU check", "", "| Part | Outcome | Seconds |", "|---|---|---|"]
    for result in results:
        outcome = f"**{result.problem}**" if result.problem else "passed"
        lines.append(f"| {result.part.title} | {outcome} | {result.seconds:.0f} |")
    lines.extend(f"| {part.title} | **not run** | |" for part in waiting)
    for result in results:
        if section := _section(result):
            lines += ["", f"## {result.part.title}", *section]
    return "\n".join(lines) + "\n"


def _section(result):
    lines = []
    if result.part.prints_markdown:
        lines += ["", result.stdout.strip()]
    if result.tests:
        lines += ["", "| Test | Outcome | Seconds |", "|---|---|---|", *map(_test_row, result.tests)]
    for test in result.tests:
        if test["outcome"] == "failed":
            lines += ["", f"### `{test['test']}`", "", _code_block(test["text"])]
    # A crash, a hang or a failed import leaves its traces only in the output.
    explained = {test["outcome"] for test in result.tests} - {"passed", "skipped"} == {"failed"}
    if result.problem and not explained:
        output = result.stderr if result.part.prints_markdown else result.stdout + result.stderr
        lines += ["", _code_block(output)]
    return lines


def _test_row(test):
    outcome = f"**{test['outcome']}**"
    if test["outcome"] == "passed":
        outcome = "passed"
    if test["outcome"] == "skipped":
        outcome = f"skipped: {test['text'].removeprefix('Skipped: ')}"
    return f"| `{test['test']}` | {outcome} | {test['seconds']:.1f} |"


def _code_block(text):
    if len(text) > _MOST_CHARACTERS:
        half = _MOST_CHARACTERS // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return f"````\n{text.strip()}\n````"
