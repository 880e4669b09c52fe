"""The one durable write, in each of its forms."""

import errno
import os

import pytest

import hpckit
from hpckit.system import durable


def through_a_draft(path, data):
    with hpckit.atomic_write(path) as draft:
        draft.write_bytes(data)


@pytest.mark.parametrize("write", [durable.write, durable.create, through_a_draft])
def test_a_file_is_synced_whole_before_it_has_its_name(tmp_path, monkeypatch, write):
    file, synced = tmp_path / "a", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_size, file.exists())))
    write(file, b"whole")
    assert synced == [(5, False)]
    assert file.read_bytes() == b"whole" and os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("write", [durable.write, durable.create, through_a_draft])
def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, write):
    def refuse(descriptor):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="quota"):
        write(tmp_path / "a", b"new")
    assert (tmp_path / "a").read_bytes() == b"old" and os.listdir(tmp_path) == ["a"]


def test_a_write_without_a_sync_is_whole_and_has_its_mode(tmp_path):
    durable.write(tmp_path / "a", b"secret", mode=0o600, sync=False)
    assert (tmp_path / "a").read_bytes() == b"secret" and (tmp_path / "a").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("links", [True, False])
def test_only_the_first_create_wins(tmp_path, monkeypatch, links):
    def refuse(old, new):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    assert [durable.create(tmp_path / "a", data) for data in (b"first", b"second")] == [True, False]
    assert (tmp_path / "a").read_bytes() == b"first"


def test_what_a_killed_writer_left_is_removed(tmp_path):
    (tmp_path / ".a.partial").write_bytes(b"torn")
    with hpckit.atomic_write(tmp_path / "a") as draft, draft.open("ab") as file:
        file.write(b"whole")
    durable.TemporaryFile(tmp_path / "b").sync()
    (tmp_path / ".0.1a2b3c4d.tmp").touch()  # as hpckit 0.1.0 names a shard that it is writing
    durable.remove_temporaries(tmp_path)
    assert (tmp_path / "a").read_bytes() == b"whole" and os.listdir(tmp_path) == ["a"]
