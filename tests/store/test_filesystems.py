"""Lustre and GPFS are stood in for by a table of mounts, and by scripts that answer as their tools do."""

import os
from pathlib import Path

import numpy as np
import pytest

import hpckit
from hpckit.store import filesystem
from tests.store.tools import noise, saved


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Mounts this folder as a kind of filesystem, with tools. Gives a function that lists their calls."""

    def mount(kind, **tools):
        (tmp_path / "mounts").write_text(
            f"/dev/sda / ext4 rw 0 0\nfs1 {tmp_path} {kind} rw 0 0\nfs2 {tmp_path}x nfs rw 0 0\n"
        )
        monkeypatch.setattr(filesystem, "MOUNTS", tmp_path / "mounts")
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        (tmp_path / "calls").touch()
        for name, body in tools.items():
            (tmp_path / name).write_text(f'#!/bin/bash\necho "{name} $*" >> {tmp_path}/calls\n{body}\n')
            (tmp_path / name).chmod(0o755)
        return lambda: (tmp_path / "calls").read_text().splitlines()

    saved(noise(512, 1024))
    return mount


def lustre_quota(flag, line):
    return f"""case "$1 $3" in 'quota {flag}') printf '/a/long/mount/point\\n     {line}\\n';; project*) echo "  77 P $3";; esac"""


def test_striping_is_left_alone_unless_it_is_asked_for(site, shared):
    calls = site("overlay", lfs=f'[ "$1" != getstripe ] || cat {shared}/samples/lfs-getstripe/aws-fsx-pfl-dir.txt')
    assert hpckit.plan_stage("a.npy", "a.zarr")["filesystem"] == "lustre"
    hpckit.stage("a.npy", "a.zarr")
    assert not any("setstripe" in call for call in calls())


def test_the_striping_of_the_user_or_the_profile_is_set_before_any_file_exists(site, monkeypatch):
    calls = site("lustre", lfs='[ "$1" != setstripe ] || [ -z "$(ls -A "${@: -1}")" ]')
    Path("site.yaml").write_text("{stripe_count: 4, stripe_size: 2M}")
    monkeypatch.setenv("HPCKIT_SITE", "site.yaml")
    hpckit.stage("a.npy", "a.zarr", stripe_count=-1)
    hpckit.write_store(np.ones(3), "b.zarr")
    assert [call for call in calls() if "setstripe" in call] == [
        f"lfs setstripe -c -1 -S 2097152 {Path.cwd()}/a.zarr.partial",
        f"lfs setstripe -c 4 -S 2097152 {Path.cwd()}/b.zarr.partial",
    ]


def test_striping_that_lustre_refuses(site):
    site("lustre", lfs='[ "$1" != setstripe ] || { echo "bad stripe count" >&2; exit 22; }')
    with pytest.raises(hpckit.InputError, match="`lfs setstripe -c 9999` failed: bad stripe count"):
        hpckit.stage("a.npy", "a.zarr", stripe_count=9999)


def test_gpfs_gets_larger_shards_and_no_call_of_lfs(site):
    with open("big.bin", "wb") as file:
        file.truncate(2**30)
    raw = {"shape": (1024, 512, 512), "dtype": "f4"}
    assert hpckit.plan_stage("big.bin", "a.zarr", **raw)["arrays"]["data"]["shard_count"] == 16
    calls = site("gpfs", lfs="")
    planned = hpckit.plan_stage("big.bin", "a.zarr", **raw, stripe_count=4)
    assert planned["arrays"]["data"]["shard_count"] == 4 and "not Lustre" in planned["notes"][0]
    hpckit.stage("a.npy", "a.zarr", stripe_count=4)
    assert calls() == []


@pytest.mark.parametrize(
    ("flag", "line", "words"),
    [
        ("-u", "9000 0 10000 - 5 0 0 -", r"needs about 1\.\d MiB, and your quota has room for 1000 KiB"),
        ("-g", "0 0 0 - 995 900 1000 6d23h", "files and folders, and the group's quota has room for 5"),
        ("-p", "9000* 8000 99999999 none 5 0 0 -", "the project's quota has room for 0 B"),
    ],
)
def test_too_little_quota_on_lustre_is_refused_before_writing(site, flag, line, words):
    site("lustre", lfs=lustre_quota(flag, line))
    with pytest.raises(hpckit.InputError, match=words):
        hpckit.stage("a.npy", "a.zarr")
    assert not list(Path().glob("a.zarr*"))


def test_data_that_fits_once_compressed_is_not_refused(site):
    site("lustre", lfs=lustre_quota("-u", "9000* 8000 10000 6d 5 0 0 -"))
    assert hpckit.verify(hpckit.stage(saved(np.zeros((512, 1024))), "a.zarr")) == []


def test_too_little_quota_on_gpfs(site):
    header = "mmlsquota:user:HEADER:version:reserved:reserved:filesystemName:quotaType:id:name:blockUsage:blockQuota:blockLimit:blockInDoubt:blockGrace:filesUsage:filesQuota:filesLimit:filesInDoubt:filesGrace:remarks:fid:filesetname:"
    rows = [
        f"mmlsquota:user:0:1:::fs1:USR:0:me:{used}:0:10000:0:none:1:0:0:0:none::1:{name}:"
        for used, name in ((10000, "home"), (9500, "scratch"))
    ]
    site(
        "gpfs",
        mmlsattr="echo 'fileset name:   scratch'",
        mmlsquota=f"[ $1 = -u ] && printf '%s\\n' {header} {' '.join(rows)}",
    )
    with pytest.raises(hpckit.InputError, match="your quota has room for 500 KiB"):
        hpckit.stage("a.npy", "a.zarr")


def test_too_little_space(site, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, 1000, 10, 10, 0, 0, 0, 0, 255)))
    with pytest.raises(hpckit.InputError, match="the filesystem has room for 40 KiB"):
        hpckit.stage("a.npy", "a.zarr")
