"""`baton generate`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.cli import options, records, results
from baton.client.clients import Client
from baton.client.requests import build_request
from baton.config.limits import parse_format
from baton.config.options import Options
from baton.config.pipeline_tasks import makes_videos
from baton.errors import invalid

_CONCURRENCY = 8  # fills a DiT worker's batch
_OUTPUT_HELP = "Default: baton-SEED.png. Several images are numbered from 1. With --prompts, a folder."


@options.with_flags(options.REQUEST_FLAGS, options.CLIENT_FLAGS, options.CONTROLNET_FLAGS)
def generate(
    context: typer.Context,
    prompt: Annotated[
        str | None, typer.Argument(help="What to draw or answer, for a model that takes a prompt.", show_default=False)
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="In place of PROMPT: a text, CSV, TSV or JSON Lines file of them.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help=f"With --prompts: requests in flight. Default: {_CONCURRENCY}."),
    ] = None,
    name_by: Annotated[
        str | None, typer.Option(help="With --prompts: the column that names the files, such as sku. Default: id.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Default: a random one.")] = None,
    request_id: Annotated[str | None, typer.Option(help="Names the request in the logs.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Submit a job, and print its id. See `baton jobs`.")] = False,
    idempotency_key: Annotated[str | None, typer.Option(help="With --detach: the same key gives the same job.")] = None,
    webhook_url: Annotated[str | None, typer.Option(help="With --detach: gets a POST when the job ends.")] = None,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Turn a prompt, or a file of them, into pictures or, in a text pipeline, answers."""
    request = options.request_options(flags)
    request["seed"], request["request_id"] = seed, request_id
    if detach:
        others = {"--output": output, "--prompts": prompts, "--concurrency": concurrency, "--name-by": name_by}
        if idle := [name for name, value in others.items() if value]:
            raise invalid(idle[0], "cannot go with --detach; `baton jobs wait` saves a job's result")
        return _submit(context, prompt or "", request, idempotency_key, webhook_url, as_json)
    if idempotency_key or webhook_url:
        raise invalid("--webhook-url" if webhook_url else "--idempotency-key", "would do nothing without --detach")
    if prompts is None:
        if concurrency or name_by:
            raise invalid("--concurrency" if concurrency else "--name-by", "would do nothing without --prompts")
        return _generate_one(context, prompt, request, output, as_json)
    if prompt is not None or request_id:
        raise invalid(
            "--prompts", f"cannot go with {'--request-id' if request_id else 'PROMPT'}, which is for one request"
        )
    if output is None:
        raise invalid("--output", "is missing; with --prompts it names the folder for the results")
    from baton.cli.batch.command import run_file

    run_file(context, prompts, output, request, concurrency or _CONCURRENCY, name_by, as_json)


def _generate_one(
    context: typer.Context, given: str | None, request: Options, output: Path | None, as_json: bool
) -> None:
    prompt = given or ""
    if output:
        _check_output(output, request)
    served = {} if context.params["target"] else _check_local(context, given, request)
    with options.gateway_access(context) as access, Client(**access) as client:
        if output and "format" not in request and _makes_videos(client, request):
            request["format"] = results.format_of(output)  # a video is not converted here
        result = results.show(client.stream(prompt, **request))
    asked = {"prompt": prompt, "settings": records.settings_of(request), "served": served}
    results.save(result, asked, output, as_json)


def _check_local(context: typer.Context, given: str | None, request: Options) -> dict[str, Any]:
    """Refuses what it can before a local stack starts, since loading is slow. Returns what that stack will serve."""
    from baton.cli import stacks  # these would double the time of a command with --target
    from baton.config.request_checks import check_limits, has_pictures

    message = build_request(given or "", request)
    check_limits(message)
    source = context.get_parameter_source("controlnets")
    if source and source.name == "COMMANDLINE" and not message.control:
        raise invalid("--controlnet", "would do nothing without --control")
    if not has_pictures(message):  # with one, some models need no prompt
        stacks.check_local_prompt(context.params, given)
    return stacks.served(context.params)


def _submit(
    context: typer.Context, prompt: str, request: Options, key: str | None, webhook: str | None, as_json: bool
) -> None:
    if not context.params["target"]:
        raise invalid("--detach", "needs --target, since a local stack ends with this command")
    with options.gateway_access(context) as access, Client(**access) as client:
        job = client.submit(prompt, idempotency_key=key, webhook_url=webhook, **request)
    print(json.dumps(dataclasses.asdict(job)) if as_json else job.id)


def _makes_videos(client: Client, request: Options) -> bool:
    alias = request.get("model") or ""
    models = client.models(load=alias)
    named = [model for model in models if alias in ("", model.alias)]
    return makes_videos(named[0].tasks) if named else all(makes_videos(model.tasks) for model in models)


def _check_output(path: Path, request: Options) -> None:
    """With a quality, or for mp4, the extension sets the server's format. Otherwise its PNG is converted here."""
    named = results.format_of(path)
    if (wanted := request.get("format")) and parse_format(wanted) != named:
        raise invalid("--output", f"names the format {named}, and --format is {wanted}")
    if "quality" in request or named == "mp4":
        request["format"] = named
