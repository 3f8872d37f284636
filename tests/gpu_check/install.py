"""Makes a checkout act as an installed Baton, with no build back end and nothing written outside one folder."""

import os
import shlex
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_pyproject():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def pip_command(wheels, target):
    options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--upgrade", "--quiet"]
    return [sys.executable, "-m", "pip", "install", *options, "--target", target, *sorted(wheels.glob("*.whl"))]


def write_metadata(project, target):
    """Baton reads its version and its entry points from the package's metadata."""
    folder = target / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    groups = {"console_scripts": project.get("scripts"), "gui_scripts": project.get("gui-scripts")}
    groups |= project.get("entry-points", {})
    lines = []
    for group, entries in groups.items():
        if entries:
            lines.append(f"[{group}]")
            lines.extend(f"{name} = {value}" for name, value in entries.items())
    (folder / "entry_points.txt").write_text("\n".join(lines) + "\n")


def prepare(target):
    """The environment in which Python finds Baton, and the wheels that go into `target`."""
    pyproject = read_pyproject()
    write_metadata(pyproject["project"], target)
    script = target / "baton-command"
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m baton "$@"\n')
    script.chmod(0o755)
    packages = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    paths = [target, *((ROOT / package).parent for package in packages), ROOT, os.environ.get("PYTHONPATH")]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "TEST_BATON_SCRIPT": str(script),
        "PYTHONUNBUFFERED": "1",  # a part that is stopped keeps what it has printed
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's plugins are unknown, and the tests need none
        "HF_HUB_OFFLINE": "1",
    }
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # a dozen processes import the same modules
    return env
