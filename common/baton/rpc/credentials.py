"""Certificates and bearer secrets. Files are checked here, since gRPC reports a bad one as a failure to connect."""

import hashlib
import os
import ssl
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import grpc

from baton.config.watching import Watched
from baton.errors import unusable

Headers = Iterable[tuple[str, str | bytes]]


def client_credentials(authorities: str | os.PathLike[str] | None) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(_authorities(authorities) if authorities else None)


@cache
def mutual_credentials(cert: str, key: str, authorities: str) -> Watched[grpc.ChannelCredentials]:
    def read() -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(_authorities(authorities), *_identity(cert, key))

    return Watched([cert, key, authorities], read)


def serving(cert: str | None, key: str | None, authorities: str | None = None) -> grpc.ServerCredentials | None:
    """Returns a server's TLS credentials, if any. With `authorities`, callers need a certificate from one of them.

    Each new connection gets the files as they were at their last good change.
    """
    if not (cert and key):
        return None

    def read() -> grpc.ServerCertificateConfiguration:
        trusted = _authorities(authorities) if authorities else None
        return grpc.ssl_server_certificate_configuration([_identity(cert, key)], trusted)

    watched = Watched([path for path in (cert, key, authorities) if path], read)
    in_use = watched.value

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls it before each handshake. None keeps what it has."""
        nonlocal in_use
        before, in_use = in_use, watched.value
        return None if in_use is before else in_use

    return grpc.dynamic_ssl_server_credentials(in_use, fetch, require_client_authentication=bool(authorities))  # type: ignore[arg-type]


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


def _authorities(path: str | os.PathLike[str]) -> bytes:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise unusable(f"{path} cannot be read as PEM certificates: {error.strerror}") from error
    return Path(path).read_bytes()


def _identity(cert: str, key: str) -> tuple[bytes, bytes]:
    server_context(cert, key)
    return Path(key).read_bytes(), Path(cert).read_bytes()
