"""Mutual TLS for one cluster: a key of its own, which every party must hold and only the owner can read."""

from __future__ import annotations

import datetime
import os
from collections.abc import Mapping
from pathlib import Path

KEY_FILE = "cluster.pem"
CERTIFICATE_FILE = "certificate.pem"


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
