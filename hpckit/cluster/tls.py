"""Mutual TLS for one cluster: a key of its own, which every party must hold and only the owner can read."""

from __future__ import annotations

import datetime
import os
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

KEY_FILE = "cluster.pem"
CERTIFICATE_FILE = "certificate.pem"


def _forgetful(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: ssl.SSLSocket, *arguments: Any) -> Any:
        try:
            return method(self, *arguments)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):
                with suppress(ssl.SSLError):  # this failure empties the queue, which Python has no function for
                    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
            raise

    return call


class Socket(ssl.SSLSocket):
    """Keeps one connection's failure from breaking the others.

    Python 3.13.5 with OpenSSL 3.5 leaves a broken pipe in the thread's queue of errors, and raises it again on every
    healthy connection that has nothing to read. A scheduler would lose all its workers for one that died.
    """

    do_handshake = _forgetful(ssl.SSLSocket.do_handshake)
    read = _forgetful(ssl.SSLSocket.read)
    send = _forgetful(ssl.SSLSocket.send)


def write_keys(folder: Path) -> None:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "hpckit")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # the nodes' clocks may differ
        .not_valid_after(now + datetime.timedelta(days=366))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    contents = {
        KEY_FILE: key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        CERTIFICATE_FILE: certificate.public_bytes(pem),
    }
    for file, content in contents.items():
        with open(os.open(folder / file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as output:
            output.write(content)


def client_environment(folder: Path) -> dict[str, str]:
    """With these and the scheduler's address, a bare `distributed.Client()` in any program connects."""
    return {
        "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True",
        "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": str(folder / CERTIFICATE_FILE),
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": str(folder / CERTIFICATE_FILE),
        "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY": str(folder / KEY_FILE),
    }


def folder_of(environment: Mapping[str, str]) -> Path:
    return Path(environment["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"]).parent
