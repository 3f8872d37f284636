"""Certificates and bearer secrets. Files are checked here, since gRPC reports a bad one as a failure to connect."""

import hashlib
import os
import ssl
from collections.abc import Iterable
from pathlib import Path

import grpc

from baton.errors import unusable

Headers = Iterable[tuple[str, str | bytes]]


def client_credentials(authorities: str | os.PathLike[str] | None) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(read_authorities(authorities) if authorities else None)


def server_context(cert: str, key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password=b"")
    except OSError as error:
        raise unusable(
            f"{cert} and {key} must be a PEM certificate and its unencrypted key: {error.strerror}"
        ) from error
    return context


def digest(secret: str) -> bytes:
    """Hashes a secret. Secrets are compared as hashes, so that a comparison's time says nothing about them."""
    return hashlib.sha256(secret.encode()).digest()


def bearer_digest(headers: Headers | None) -> bytes | None:
    """Returns the hash of a call's bearer secret, or None when it has none."""
    scheme, _, secret = str(dict(tuple(headers or ())).get("authorization", "")).partition(" ")
    return digest(secret.strip()) if scheme.lower() == "bearer" else None


def read_authorities(path: str | os.PathLike[str]) -> bytes:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise unusable(f"{path} cannot be read as PEM certificates: {error.strerror}") from error
    return Path(path).read_bytes()


def read_identity(cert: str, key: str) -> tuple[bytes, bytes]:
    server_context(cert, key)
    return Path(key).read_bytes(), Path(cert).read_bytes()
