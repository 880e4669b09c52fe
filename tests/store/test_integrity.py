import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import hpckit
from hpckit.store import codec
from tests.store.tools import StoppedError, flip_a_bit, noise, saved, shard_files, stop_at, values

ARRAY = noise(40, 50)
SHARDS = {"shards": (2, 50), "threads": 2}
#: Stages a.npy, and stops itself half way, in the midst of whatever its threads are doing.
FROZEN = """
import os, signal, hpckit
hpckit.stage("a.npy", "a.zarr", shards=(2, 50), threads=2, overwrite=True,
             progress=lambda done, total: done >= total / 2 and os.kill(os.getpid(), signal.SIGSTOP))
"""


def half_staged(**options):
    with pytest.raises(StoppedError):
        hpckit.stage("a.npy", "a.zarr", **SHARDS | options, progress=stop_at(0.5))
    return shard_files("a.zarr.partial")


def test_a_killed_stage_keeps_the_old_store_and_then_writes_only_what_is_missing(local):
    os.chdir(local.dir)
    hpckit.stage(saved(np.arange(3), "old.npy"), "a.zarr")
    saved(ARRAY)
    with subprocess.Popen([sys.executable, "-c", FROZEN]) as writer:
        os.waitpid(writer.pid, os.WUNTRACED)
        try:
            with pytest.raises(hpckit.InputError, match=f"process {writer.pid} is writing this store"):
                hpckit.stage("a.npy", "a.zarr", overwrite=True)
        finally:
            writer.send_signal(signal.SIGKILL)
    assert hpckit.verify("a.zarr") == [] and list(values("a.zarr")) == [0, 1, 2]
    with pytest.raises(FileNotFoundError):
        zarr.open_group("a.zarr.partial", mode="r")
    before = shard_files("a.zarr.partial")
    torn, rotten, *sound = sorted(before)
    os.truncate(f"a.zarr.partial/{torn}", 10)
    flip_a_bit(f"a.zarr.partial/{rotten}")
    said = local.hpckit("stage", "a.npy", "a.zarr", "--shards", "2,50", "--overwrite", "--threads", "3").stderr
    assert f"going on from {len(before) - 1} shards" in said
    assert len(sound) >= 8 and dict(before.items() & shard_files("a.zarr").items()).keys() == set(sound)
    np.testing.assert_array_equal(values("a.zarr"), ARRAY)
    assert sorted(os.listdir()) == ["a.npy", "a.zarr", "old.npy"] and not list(Path("a.zarr").rglob(".*"))


@pytest.mark.parametrize("change", ["source", "layout"])
def test_a_changed_source_or_setting_starts_afresh(change):
    saved(ARRAY)
    half_staged()
    array, options = (ARRAY + 1, SHARDS) if change == "source" else (ARRAY, SHARDS | {"chunks": (1, 50)})
    if change == "source":
        saved(array)
    assert "starting afresh" in hpckit.plan_stage("a.npy", "a.zarr", **options)["notes"][0]
    np.testing.assert_array_equal(values(hpckit.stage("a.npy", "a.zarr", **options)), array)


def test_a_source_that_changes_while_it_is_read_is_not_published():
    with pytest.raises(hpckit.InputError, match="changed while it was read"):
        hpckit.stage(saved(ARRAY), "a.zarr", **SHARDS, progress=lambda done, total: done == total and saved(ARRAY + 1))
    with pytest.raises(hpckit.StoreError, match="incomplete"):
        hpckit.verify("a.zarr")


def test_a_writer_that_was_taken_over_stops_and_spoils_nothing():
    other = saved(ARRAY + 1, "b.npy")
    rival = hpckit.StoreWriter(
        Path("a.zarr"), [hpckit.ArraySpec("data", ARRAY.shape, ARRAY.dtype, shards=(2, 50))], identity="x"
    )
    rival.begin()
    with pytest.raises(StoppedError):
        hpckit.stage(other, "a.zarr", **SHARDS, progress=stop_at(0.5))
    with pytest.raises(hpckit.StoreError, match="another writer has taken this store over"):
        rival.write_array("data", ARRAY)
    np.testing.assert_array_equal(values(hpckit.stage(other, "a.zarr", **SHARDS)), ARRAY + 1)


def test_a_copy_of_an_unfinished_store_goes_on_while_the_first_writer_lives():
    saved(ARRAY)
    with subprocess.Popen([sys.executable, "-c", FROZEN]) as writer:
        os.waitpid(writer.pid, os.WUNTRACED)
        try:
            shutil.copytree("a.zarr.partial", "retry/a.zarr.partial", copy_function=shutil.copyfile)
            before = shard_files("retry/a.zarr.partial")
            store = hpckit.stage("a.npy", "retry/a.zarr", **SHARDS)
        finally:
            writer.send_signal(signal.SIGKILL)
    assert len(before) >= 10 and before.items() <= shard_files(store).items()
    assert not list(store.rglob("*.tmp"))
    np.testing.assert_array_equal(values(store), ARRAY)


def test_a_full_disk_is_put_in_words_and_loses_nothing(monkeypatch):
    syncs, real = itertools.count(), os.fsync

    def fsync(descriptor):
        if next(syncs) > 10:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        real(descriptor)

    with monkeypatch.context() as patch, pytest.raises(hpckit.HpckitError, match=r"(?s)quota exceeded.*Free some"):  # noqa: PT012
        patch.setattr(os, "fsync", fsync)
        hpckit.stage(saved(ARRAY), "a.zarr", **SHARDS)
    before = shard_files("a.zarr.partial")
    assert len(before) == 10 and not list(Path("a.zarr.partial").rglob("*.tmp"))
    assert before.items() <= shard_files(hpckit.stage("a.npy", "a.zarr", **SHARDS)).items()


def test_every_file_is_synced_before_it_is_named_and_every_folder_before_the_store_is(monkeypatch):
    synced, fsync, replace, rename = set(), os.fsync, os.replace, os.rename

    def checked(real):
        def move(old, new):
            assert {
                path.stat().st_ino
                for path in (Path(old), *Path(old).rglob("*"))
                if Path(old, ".hpckit") not in (path, *path.parents)
            } <= synced
            real(old, new)

        return move

    monkeypatch.setattr(os, "fsync", lambda descriptor: (fsync(descriptor), synced.add(os.fstat(descriptor).st_ino)))
    monkeypatch.setattr(os, "replace", checked(replace))
    monkeypatch.setattr(os, "rename", checked(rename))
    assert hpckit.stage(saved(ARRAY), "a.zarr", **SHARDS).parent.stat().st_ino in synced


def test_an_old_store_outlives_a_replacement_that_is_cut_short(monkeypatch):
    hpckit.stage(saved(np.arange(3), "old.npy"), "a.zarr")
    rename = os.rename

    def fail_to_publish(old, new):
        if str(old).endswith(".partial"):
            raise OSError(errno.EIO, "Input/output error")
        rename(old, new)

    with monkeypatch.context() as patch, pytest.raises(hpckit.HpckitError, match="Input/output"):  # noqa: PT012
        patch.setattr(os, "rename", fail_to_publish)
        hpckit.stage(saved(ARRAY), "a.zarr", overwrite=True)
    assert list(values("a.zarr")) == [0, 1, 2]
    os.rename("a.zarr", "a.zarr.hpckit-replaced")  # as a kill between the two renames leaves it
    with pytest.raises(hpckit.InputError, match="this store exists"):
        hpckit.stage("a.npy", "a.zarr")
    assert list(values("a.zarr")) == [0, 1, 2]


def test_no_folder_of_the_user_is_cleared_and_no_source_replaced():
    Path("a.zarr.partial").mkdir()
    Path("a.zarr.partial/notes").touch()
    with pytest.raises(hpckit.InputError, match="hpckit did not make it"):
        hpckit.stage(saved(ARRAY), "a.zarr")
    store = hpckit.stage("a.npy", "b.zarr")
    for destination in (store, store / "inner.zarr"):
        with pytest.raises(hpckit.InputError, match="would replace the source, or lie inside it"):
            hpckit.stage(store, destination, overwrite=True)
    with pytest.raises(hpckit.InputError, match="hpckit export"):
        hpckit.stage("a.npy", "memory://a.zarr")
    assert os.path.exists("a.zarr.partial/notes")


def test_a_store_goes_where_a_link_leads():
    Path("large/a.zarr").mkdir(parents=True)
    Path("a.zarr").symlink_to("large/a.zarr")
    assert hpckit.stage(saved(ARRAY), "a.zarr") == Path("large/a.zarr").resolve()
    assert Path("a.zarr").is_symlink() and hpckit.verify("a.zarr") == []


def damaged_store():
    store = hpckit.stage(saved(ARRAY), "a.zarr", **SHARDS)
    shutil.rmtree(store / "data/c/3")
    os.truncate(store / "data/c/4/0", 9)
    flip_a_bit(store / "data/c/5/0")
    return store


def test_repair_rewrites_just_what_verify_names(local):
    os.chdir(local.dir)
    before = shard_files(store := damaged_store())
    (store / "data/zarr.json").unlink()
    found = local.json("verify", "a.zarr", check=1)["damage"]
    assert [(item["problem"], item["region"]) for item in found] == [
        ("missing", "data[6:8, 0:50]"), ("short", "data[8:10, 0:50]"), ("altered", "data[10:12, 0:50]"), ("missing", ""),
    ]  # fmt: skip
    assert local.json("verify", "a.zarr", "--repair")["repaired"] == found
    assert dict(shard_files(store).items() - before.items()).keys() == {"data/c/3/0", "data/c/4/0", "data/c/5/0"}
    assert hpckit.verify(store) == []
    np.testing.assert_array_equal(values(store), ARRAY)


def test_repair_takes_a_source_that_moved_and_none_that_changed():
    store = damaged_store()
    saved(ARRAY + 1)
    with pytest.raises(hpckit.StoreError, match=r"cannot be mended from .*a\.npy: it has changed since"):
        hpckit.repair(store)
    assert len(hpckit.verify(store)) == 3
    assert len(hpckit.repair(store, saved(ARRAY, "copy.npy"))) == 3 and hpckit.verify(store) == []


def test_repair_with_a_compressor_that_finds_other_bytes(monkeypatch):
    store = damaged_store()
    monkeypatch.setattr(codec, "BLOSC_LEVEL", 0)
    assert len(hpckit.repair(store)) == 3 and hpckit.verify(store) == []
    np.testing.assert_array_equal(values(store), ARRAY)


def test_a_damaged_store_is_no_source_and_a_computed_one_cannot_be_repaired():
    with pytest.raises(hpckit.StoreError, match=r"(?s)data/c/3/0 is missing \(data\[6:8, 0:50\]\).*--repair"):
        hpckit.stage(damaged_store(), "b.zarr")
    flip_a_bit(hpckit.write_store(ARRAY, "c.zarr") / "data/c/0/0")
    with pytest.raises(hpckit.InputError, match="does not match its checksum"):
        hpckit.stage("c.zarr", "d.zarr")
    with pytest.raises(hpckit.StoreError, match="not staged from a source"):
        hpckit.repair("c.zarr")


def test_a_manifest_that_is_newer_or_torn():
    manifest = hpckit.stage(saved(ARRAY), "a.zarr") / "hpckit-manifest.json"
    for text, words in ((json.dumps({"format": 2}), "a newer hpckit"), ("{", "the manifest is damaged")):
        manifest.write_text(text)
        with pytest.raises(hpckit.StoreError, match=words):
            hpckit.verify("a.zarr")
