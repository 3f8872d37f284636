"""A service's TLS credentials, which follow their files while it runs."""

from functools import cache

import grpc

from baton.config.watching import Watched
from baton.rpc.credentials import read_authorities, read_identity


@cache
def mutual_credentials(cert: str, key: str, authorities: str) -> Watched[grpc.ChannelCredentials]:
    def read() -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(read_authorities(authorities), *read_identity(cert, key))

    return Watched([cert, key, authorities], read)


def serving(cert: str | None, key: str | None, authorities: str | None = None) -> grpc.ServerCredentials | None:
    """Returns a server's TLS credentials, if any. With `authorities`, callers need a certificate from one of them.

    Each new connection gets the files as they were at their last good change.
    """
    if not (cert and key):
        return None

    def read() -> grpc.ServerCertificateConfiguration:
        trusted = read_authorities(authorities) if authorities else None
        return grpc.ssl_server_certificate_configuration([read_identity(cert, key)], trusted)

    watched = Watched([path for path in (cert, key, authorities) if path], read)
    in_use = watched.value

    def fetch() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls it before each handshake. None keeps what it has."""
        nonlocal in_use
        before, in_use = in_use, watched.value
        return None if in_use is before else in_use

    return grpc.dynamic_ssl_server_credentials(in_use, fetch, require_client_authentication=bool(authorities))  # type: ignore[arg-type]
