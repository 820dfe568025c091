"""One certificate for both ports."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from spanjudge.collector.server_spec import TlsSpec
from spanjudge.errors import UsageError


@dataclass(frozen=True)
class Tls:
    http: ssl.SSLContext
    grpc: grpc.ServerCredentials


def load_tls(spec: TlsSpec, base_dir: Path) -> Tls:
    cert, key = base_dir / spec.cert.expanduser(), base_dir / spec.key.expanduser()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
        context.load_cert_chain(cert, key, password="")  # with no password given, OpenSSL would ask for one
    except ssl.SSLError:
        raise UsageError(f"server.tls: {cert} and {key} are not a PEM certificate and its unencrypted key") from None
    except OSError as error:
        raise UsageError(f"server.tls: cannot read {error.filename}: {error.strerror}") from None
    return Tls(context, credentials)
