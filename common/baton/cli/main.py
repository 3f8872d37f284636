"""The command's entry point. A failure is one line on stderr and a non-zero exit."""

import importlib.metadata
import os
import signal
import sys
from typing import Annotated

import grpc
import typer
from pydantic import ValidationError

from baton.cli import generate, health, jobs, serve, status, usage
from baton.cli.bench.command import bench
from baton.cli.calibration.command import calibrate
from baton.errors import BatonError, explain, unusable
from baton.telemetry.logs import print_failure

app = typer.Typer(
    help="Serves image and video models, in stages.", add_completion=False, pretty_exceptions_enable=False
)
for command in (
    generate.generate,
    serve.serve,
    serve.gateway,
    serve.worker,
    status.status,
    health.health,
    bench,
    calibrate,
    usage.usage,
):
    app.command()(command)
app.add_typer(jobs.app, name="jobs")


def _print_version(asked: bool) -> None:
    if asked:
        print("baton", importlib.metadata.version("baton-serve"))
        raise typer.Exit


@app.callback()
def _before_any(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def prepare_imports() -> None:
    """Makes the libraries quiet and fast to import. Call it before gRPC starts and transformers or diffusers load."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's own lines repeat our errors, and are not JSON
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # transformers and diffusers would spend seconds importing these, and bitsandbytes would ask the hub for a kernel.
    for unused in ("accelerate", "bitsandbytes", "compressed_tensors", "peft", "torchao"):
        sys.modules.setdefault(unused, None)  # type: ignore[arg-type]


def main() -> None:
    prepare_imports()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="baton", standalone_mode=False))
    except BatonError as error:
        print_failure(error)
    except ValidationError as error:
        print_failure(explain("settings", error))
    except OSError as error:
        print_failure(unusable(str(error)))
    except typer.TyperException as error:
        print_failure(BatonError(grpc.StatusCode.INVALID_ARGUMENT, error.format_message()))
        sys.exit(2)
    sys.exit(1)
