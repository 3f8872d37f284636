"""Every public name outside the protos. `python -m tests.support.surface` records them as promised."""

import inspect
import sys
import typing

import typer
from pydantic import BaseModel

import baton
from baton.cli.batch import prompts
from baton.cli.main import build_app
from baton.config.settings import Stack
from baton_gateway.api import keys
from baton_gateway.api.http import chat, completions, embeddings, images, jobs, videos
from tests.support.cases import ROOT

PROMISED = ROOT / "tests/data/contract/names.txt"
_BODIES = {
    "/v1/images/generations": images._Generation,
    "/v1/images/edits": images.Edit,
    "/v1/jobs": jobs._Job,
    "/v1/videos": videos._Video,
    "/v1/chat/completions": chat._Chat,
    "/v1/completions": completions._Completion,
    "/v1/embeddings": embeddings._Embedding,
}


def _fields(kind, path):
    """Of a pydantic model, and of those inside it."""
    if inspect.isclass(kind) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield f"{path} {name}"
            yield from _fields(field.annotation, f"{path} {name}")
    for inner in typing.get_args(kind):
        yield from _fields(inner, path)


def _python():
    for name in baton.__all__:
        yield f"python {name}"
        if not inspect.isclass(kind := getattr(baton, name)):
            continue
        own = [base for base in kind.__mro__ if base.__module__.startswith("baton.")]
        fields = (field for base in own for field in inspect.get_annotations(base))
        yield from (f"python {name}.{field}" for field in fields if field[0] != "_" and not field.isupper())
        for method, function in (pair for base in own for pair in vars(base).items()):
            if inspect.isfunction(function) and (method[0] != "_" or (method == "__init__" and "Client" in name)):
                yield from (f"python {name}.{method}({given})" for given in inspect.signature(function).parameters)


def _commands():
    commands = typer.main.get_command(build_app()).commands
    commands |= {f"jobs {name}": command for name, command in commands["jobs"].commands.items()}
    for name, command in commands.items():
        for flag in (flag for flag in command.params if not flag.hidden):
            variables = [flag.envvar] if flag.envvar else []
            yield from (f"baton {name} {word}" for word in (*flag.opts, *flag.secondary_opts, *variables))


def names():
    found = {*_python(), *_commands(), *_fields(Stack, "stack"), *_fields(keys._KeyFile, "keys")}
    found |= {f"prompts {key}" for key in prompts._KEYS}
    return found | {name for route, body in _BODIES.items() for name in _fields(body, route)}


def lost():
    return sorted(set(PROMISED.read_text().splitlines()) - names())


if __name__ == "__main__":
    if gone := lost():
        sys.exit(f"promised, and gone: {', '.join(gone)}")
    PROMISED.write_text("".join(f"{name}\n" for name in sorted(names())))
