"""What every channel shares: its options, and the headers that it carries."""

import re

DEFAULT_PORT = 50051
CHANNEL_OPTIONS = [
    # It takes all four to notice a frozen peer on a silent stream.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel does not inherit an old one's back-off
    ("grpc.enable_http_proxy", 0),  # http_proxy would apply even to loopback
    ("grpc.max_receive_message_length", 256 << 20),  # for `Embed`
]
LIVENESS = "liveness"  # a name in the health service
_B3 = ("b3", "x-b3-traceid", "x-b3-spanid", "x-b3-parentspanid", "x-b3-sampled", "x-b3-flags")
TRACE_HEADERS = ("traceparent", "tracestate", "baggage", *_B3)
HEADER_VALUE = re.compile(r"[ -~]{0,4096}")


def check_secret(text: str) -> str:
    """Validates a secret and strips it, since one from a file often ends in a line break."""
    if not re.fullmatch(r"[!-~]{1,256}", text.strip()):
        raise ValueError("must be 1 to 256 printable ASCII characters, with no spaces")
    return text.strip()


def bearer(secret: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {secret}"),) if secret else ()
