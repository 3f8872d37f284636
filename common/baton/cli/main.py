"""The command's entry point. A failure is one line on stderr and a non-zero exit."""

import gc
import os
import pkgutil
import signal
import sys
from collections.abc import Collection
from typing import Annotated

import typer

# Each command's code, and its line in the help. Only the one that runs is imported.
COMMANDS = {
    "generate": ("generate:generate", "Turn a prompt, or a file of them, into pictures, videos or text."),
    "serve": ("serve:serve", "Start a gateway and its workers."),
    "gateway": ("serve:gateway", "Run only a gateway."),
    "worker": ("serve:worker", "Run only one worker."),
    "status": ("status:status", "Show the models, what they do, and their workers."),
    "health": ("health:health", "Exit with 0 when one gateway or worker is ready."),
    "jobs": ("jobs:app", "List, wait for, cancel and delete jobs."),
    "usage": ("usage:usage", "Sum who used what."),
    "bench": ("bench.command:bench", "Measure throughput and latency."),
    "calibrate": ("calibration.command:calibrate", "Find the cheapest settings that keep a quality."),
}


def build_app(loaded: Collection[str] = COMMANDS) -> typer.Typer:
    """The commands that are not in `loaded` only stand in the help."""
    app = typer.Typer(
        help="Serves image and video models, in stages.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich" if loaded else None,  # importing Rich would double the time of `baton --help`
    )
    app.callback()(_before_any)
    for name, (path, summary) in COMMANDS.items():
        command = pkgutil.resolve_name(f"baton.cli.{path}") if name in loaded else lambda: None
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, short_help=summary)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        print("baton", importlib.metadata.version("baton-serve"))
        raise typer.Exit


def _before_any(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def prepare_imports() -> None:
    """Makes the libraries quiet and fast to import. Call it before gRPC starts and transformers or diffusers load."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's own lines repeat our errors, and are not JSON
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every installed package's metadata
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # transformers and diffusers would spend seconds importing these, and bitsandbytes would ask the hub for a kernel.
    for unused in ("accelerate", "bitsandbytes", "compressed_tensors", "peft", "torchao"):
        sys.modules.setdefault(unused, None)  # type: ignore[arg-type]


def main() -> None:
    prepare_imports()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    arguments = sys.argv[1:] or ["--help"]
    gc.disable()  # the imports make no garbage, and scanning their objects, now and at the exit, is slow
    command = typer.main.get_command(build_app([name for name in arguments if name in COMMANDS][:1]))
    gc.freeze()
    gc.enable()
    try:
        sys.exit(command(arguments, prog_name="baton", standalone_mode=False))
    except Exception as error:
        sys.exit(_report(error))


def _report(error: Exception) -> int:
    """Prints an error that a user can act on, and returns the exit status. Any other is raised again."""
    import grpc
    from pydantic import ValidationError

    from baton.errors import BatonError, explain, unusable
    from baton.telemetry.logs import print_failure

    match error:
        case BatonError():
            print_failure(error)
        case ValidationError():
            print_failure(explain("settings", error))
        case OSError():
            print_failure(unusable(str(error)))
        case typer.TyperException():
            print_failure(BatonError(grpc.StatusCode.INVALID_ARGUMENT, error.format_message()))
            return 2
        case _:
            raise error
    return 1
