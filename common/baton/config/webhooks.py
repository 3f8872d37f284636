"""Which addresses a job's webhook may have."""

import base64
import re
from urllib.parse import urlsplit

# No user, no escapes and no backslash, so that every reader of the URL finds the same host and path in it.
_PLAIN_URL = re.compile(
    r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[\w.~/=,:+-]*)?(\?[\w.~/=,:+&%-]*)?", re.A | re.I
)
_MAX_CHARACTERS = 2048


def is_plain_url(url: str) -> bool:
    return len(url) <= _MAX_CHARACTERS and bool(_PLAIN_URL.fullmatch(url)) and ".." not in url.split("?")[0]


def check_url(url: str) -> str:
    if not is_plain_url(url) or "?" in url:
        raise ValueError("must be a plain http or https URL, with no user and no query")
    return url.rstrip("/")


def signing_key(secret: str) -> bytes:
    """Standard Webhooks writes a key in base64 after `whsec_`. Any other secret is its own key."""
    return base64.b64decode(secret[6:], validate=True) if secret.startswith("whsec_") else secret.encode()


def check_webhook_secret(secret: str) -> str:
    if not signing_key(secret):
        raise ValueError("has nothing after whsec_")
    return secret


def is_allowed(url: str, allowed: tuple[str, ...]) -> bool:
    """Whether it has the scheme, the host and the port of one of `allowed`, and that one's path or one below it."""
    if not is_plain_url(url):
        return False
    own = urlsplit(url)
    return any(
        (own.scheme, own.netloc.lower()) == (other.scheme, other.netloc.lower())
        and f"{own.path}/".startswith(f"{other.path}/")
        for other in map(urlsplit, allowed)
    )
