import pytest

from hpckit.store import locations
from tests.store.servers import KEYS, Link, Web, s3_server, serving


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(locations, "PAUSES", (0.0,) * len(locations.PAUSES))


@pytest.fixture
def web(tmp_path):
    with serving(Web(tmp_path)) as server:
        yield server


@pytest.fixture
def link(web):
    with serving(Link(web.server_port)) as relay:
        yield relay


@pytest.fixture(scope="session")
def _minio(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def s3(_minio, monkeypatch):
    """The link to an S3 server, which the commands that a test starts use for s3:// URLs."""
    with serving(Link(_minio)) as relay:
        # botocore would hide a dropped connection by trying again itself, or ask a cloud's address for credentials.
        settings = {"AWS_ENDPOINT_URL": relay.url, "AWS_MAX_ATTEMPTS": "1", "AWS_EC2_METADATA_DISABLED": "true"}
        for name, value in (KEYS | settings | {"AWS_DEFAULT_REGION": "us-east-1"}).items():
            monkeypatch.setenv(name, value)
        yield relay
