"""The flags of a long-lived service. Each has a variable and a stack file key of the same name."""

from typing import Any

from baton.cli.options import LogLevel, flag
from baton.config.choices import ChatImages


def _flags(**described: tuple[Any, str]) -> dict[str, Any]:
    return {name: flag(kind, text, envvar=f"BATON_{name.upper()}") for name, (kind, text) in described.items()}


SERVICE_FLAGS = {"log_level": LogLevel} | _flags(
    host=(str, "The address to listen on. Default: 127.0.0.1."),
    port=(int, "The port to listen on; 0 takes a free one."),
    health_port=(int, "Also answer health checks here, without TLS."),
    metrics_port=(int, "Serve Prometheus metrics here. Under `serve`, the workers take the ports after it."),
    drain_seconds=(float, "How long requests may go on after SIGTERM. Default: 30."),
    cluster_token=(str, "A secret that workers demand of their callers."),
    cluster_cert=(str, "This service's PEM certificate, for mutual TLS with the others."),
    cluster_key=(str, "That certificate's key."),
    cluster_ca=(str, "The authority of all the services' certificates."),
)
GATEWAY_FLAGS = _flags(
    http_port=(int, "Also serve the OpenAI API and the playground here; 0 takes a free port."),
    chat_images=(ChatImages, "The field of a chat's message that holds its pictures. Default: content."),
    tls_cert=(str, "A PEM certificate. With it, clients must use TLS."),
    tls_key=(str, "That certificate's key."),
    api_key=(str, "A key that clients must give."),
    api_keys=(str, "A YAML file of named keys and their limits."),
    log_prompts=(bool, "Write prompts to the log. Default: off."),
    mesh=(bool, "Each stage's address is a proxy, which balances. Default: off."),
    retries=(int, "The workers of one stage that a request may lose. Default: 3."),
    failover_wait=(float, "Seconds that a request waits for a stage to come back. Default: 20."),
    worker_timeout=(float, "Seconds of silence after which a worker is given up. Default: 10."),
    max_requests=(int, "Requests in flight at this gateway. Default: 2048."),
    max_connection_age=(float, "Seconds after which a client is asked to connect again. Default: never."),
    jobs=(str, "The database of jobs and usage: a file, postgresql://…, or none. Default: in ~/.local/share/baton."),
    outputs=(str, "Where jobs' files go: a folder, or a URL such as s3://BUCKET/PATH. Default: beside the database."),
    job_seconds=(float, "How long a job is kept after its end. Default: 7 days."),
    job_concurrency=(int, "Jobs of one model that this gateway runs at once. Default: 32."),
    link_seconds=(float, "How long a link to a file holds. Default: 3600."),
    public_url=(str, "The start of those links, behind a proxy. Default: the request's own address."),
    webhook_urls=(list[str], "A URL at or below which a job's webhook may be; repeatable."),
    webhook_secret=(str, "The secret that signs webhooks."),
    mark_generated=(bool, "Mark each file as generated, in IPTC's digital source type. Default: off."),
    save_prompts=(bool, "Keep prompts in saved files and in jobs that have ended. Default: on."),
)
