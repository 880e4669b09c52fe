"""sftp:// against a real server."""

import os
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest

import hpckit
from hpckit.records.stamps import remote_stamps
from hpckit.store.options import Options
from hpckit.store.sources import open_source
from tests.store.servers import LOGIN, Link, serving, sftp_server
from tests.store.test_remote import ARRAY, WRITERS
from tests.store.tools import flip_a_bit, saved, values

TRUSTING = "StrictHostKeyChecking accept-new\n"


@pytest.fixture
def _rclone(tmp_path_factory):
    with sftp_server(keys := tmp_path_factory.mktemp("sftp")) as port:
        yield port, LOGIN[0], keys


@pytest.fixture
def far(_rclone, tmp_path, monkeypatch):
    """A folder on the server, reached over a link that can break, by a user whose key it accepts."""
    from hpckit.system import sftp

    port, user, keys = _rclone
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setattr(sftp, "_OPENED", {})
    Path(".ssh").mkdir()
    Path(".ssh/config").write_text(TRUSTING)
    shutil.copyfile(keys / "id", ".ssh/id_ecdsa")
    (folder := keys / "data" / tmp_path.name).mkdir()
    with serving(Link(port)) as link:
        own = link.server_address[1]
        yield SimpleNamespace(
            url=f"sftp://{user}@127.0.0.1:{own}/{folder.name}", folder=folder, link=link, port=own, user=user, keys=keys
        )
        for filesystem in sftp._OPENED.values():
            filesystem.client.close()


@pytest.mark.parametrize(
    "name", ["a.npy", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gzip.nc", "ours.zarr"))]
)
def test_a_file_or_a_store_is_staged_while_connections_drop(far, name):
    WRITERS[name](str(far.folder / name))
    far.link.drops = 2
    np.testing.assert_array_equal(values(hpckit.stage(f"{far.url}/{name}", "out.zarr")), ARRAY)
    assert far.link.dropped == 2
    with open_source(f"{far.url}/{name}", Options(), Path("spool")) as source:
        as_a_worker_gets_it = pickle.loads(pickle.dumps(source.dataset.variables[0].read))
        np.testing.assert_array_equal(as_a_worker_gets_it(np.s_[1:3, 0:9, 5:200]), ARRAY[1:3, :9, 5:])


@pytest.mark.slow
def test_a_pattern_goes_in_and_a_store_goes_out(far):
    for number, plane in enumerate(ARRAY[:3]):
        saved(plane, far.folder / f"day #{number}.npy")
    store = hpckit.stage(f"{far.url}/day*.npy", "a.zarr", shards=(1, 200, 200))
    far.link.drops = 1
    url = hpckit.export(store, f"{far.url}/out/")
    np.testing.assert_array_equal(hpckit.open_store(url)["data"][...], ARRAY[:3])
    assert far.link.dropped == 1 and hpckit.verify(url) == []
    flip_a_bit(far.folder / "out/a.zarr/data/c/1/0/0")
    assert [damage.file for damage in hpckit.verify(url)] == ["data/c/1/0/0"]
    hpckit.export(store, url, overwrite=True)
    assert hpckit.verify(far.folder / "out/a.zarr") == [] and os.listdir(far.folder / "out") == ["a.zarr"]


def test_the_user_s_ssh_config_serves_a_stage_and_the_check_for_new_files(far):
    os.rename(".ssh/id_ecdsa", ".ssh/archive")
    Path(".ssh/config").write_text(
        f"Host localhost\nHostName 127.0.0.1\nUser {far.user}\nIdentityFile ~/.ssh/archive\n"
    )
    Path(".ssh/known_hosts").write_text(f"[127.0.0.1]:{far.port} {(far.keys / 'host.pub').read_text()}")
    saved(ARRAY[0], far.folder / "1.npy")
    url = f"sftp://localhost:{far.port}/{far.folder.name}/*.npy"
    before = remote_stamps([url])
    np.testing.assert_array_equal(values(hpckit.stage(url, "a.zarr")), ARRAY[:1])
    assert before[url] and remote_stamps([url]) == before
    hpckit.export(saved(ARRAY[1], "2.npy"), url.removesuffix("*.npy"))
    assert remote_stamps([url]) != before


def test_what_goes_wrong_is_named(far):
    def refusal(url):
        with pytest.raises(hpckit.InputError) as caught:
            hpckit.stage(url, "a.zarr")
        return str(caught.value)

    os.rename(".ssh/id_ecdsa", "key")
    words = refusal(f"{far.url}/a.npy".replace("@", ":hunter2@"))
    assert "accepts none of your keys" in words and "hunter2" not in words
    assert "accepts none of your keys" in refusal(f"{far.url}/*.npy")
    assert "nothing at this URL" in refusal(f"{far.url}/a.npy".replace("@", f":{quote(LOGIN[1], safe='')}@"))
    assert "sftp://user@host:22/absolute/path" in refusal("sftp://127.0.0.1:data/a.npy")
    Path(".ssh/config").unlink()
    assert "is not in ~/.ssh/known_hosts" in refusal(far.url.replace("@", ":another@"))
    Path(".ssh/known_hosts").write_text(f"[127.0.0.1]:{far.port} {(far.keys / 'id.pub').read_text()}")
    assert "host key of 127.0.0.1 is not the one" in refusal(far.url.replace("sftp", "ssh").replace("@", ":other@"))
