"""Whether an outside file or a URL has changed."""

import hashlib
import os
import socket
import time

import xxhash

from hpckit.operations.schedules import watched
from hpckit.records import stamps
from hpckit.records.recipe import digest
from hpckit.records.stamps import remote_stamps, stamp
from hpckit.store.stamps import stamp_export, stamp_store


def remote_stamp(url):
    return remote_stamps([url])[url]


def test_a_folder_without_links_keeps_the_digest_that_schedules_have_stored(tmp_path):
    (tmp_path / "data/sub").mkdir(parents=True)
    (tmp_path / "data/sub/a").write_text("one")
    assert stamp(str(tmp_path / "data"), coarse=True) == hashlib.sha256(b"data/sub/a\x003\x00one").hexdigest()[:16]


def test_a_store_and_an_export_keep_the_stamps_that_earlier_releases_have_stored(tmp_path):
    (tmp_path / "sub").mkdir()
    files = {key: tmp_path / key for key in ("zarr.json", "sub/a")}
    for file in files.values():
        file.write_text("one")
        os.utime(file, ns=(0, 2_000_000_000))
    lines = (b"/zarr.json 3 2000000000", b"/sub/a 3 2000000000")
    assert stamp_store(str(tmp_path)) == f"{sum(map(xxhash.xxh3_64_intdigest, lines)):x}"
    listed = b'[["sub/a", 3, 2000000000], ["zarr.json", 3, 2000000000]]'
    assert stamp_export({key: file.stat() for key, file in files.items()}) == hashlib.sha256(listed).hexdigest()[:32]


def test_files_under_a_linked_subfolder_count_and_loops_end(tmp_path):
    for name in ("data", "far"):
        (tmp_path / name).mkdir()
    for link, target in {"data/far": "far", "far/back": "data", "far/self": "far", "data/up": "."}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    (tmp_path / "far/a").write_text("one")
    before = stamp(str(tmp_path / "data"))
    (tmp_path / "far/a").write_text("two")
    assert stamp(str(tmp_path / "data")) != before
    assert stamps.files_below(tmp_path / "data") == [tmp_path / "data/far/a"]


def test_a_url_s_stamp_follows_the_file_and_not_the_credentials(web, tmp_path):
    (tmp_path / "a.nc").write_text("one")
    before = remote_stamp(f"{web.url}/a.nc")
    assert before and remote_stamp(f"{web.url}/a.nc?token=hunter2".replace("://", "://me:hunter2@")) == before
    (tmp_path / "a.nc").write_text("longer")
    assert remote_stamp(f"{web.url}/a.nc") not in (before, None)


def test_a_pattern_covers_new_files(web, tmp_path):
    (tmp_path / "a.nc").write_text("one")
    before = remote_stamp(f"{web.url}/*.nc")
    (tmp_path / "b.txt").write_text("")
    assert before and remote_stamp(f"{web.url}/*.nc") == before
    (tmp_path / "b.nc").write_text("two")
    assert remote_stamp(f"{web.url}/*.nc") not in (before, None)


def test_an_absent_file_and_a_server_that_fails_give_no_stamp(web, tmp_path):
    assert remote_stamp(f"{web.url}/absent") is None and remote_stamp(f"{web.url}/*.nc") is None
    (tmp_path / "a.nc").write_text("one")
    web.answers = [503] * 9
    assert remote_stamp(f"{web.url}/a.nc") is None


def test_a_step_runs_again_for_a_new_file_under_its_url_but_not_for_an_outage(local, web, tmp_path):
    (tmp_path / "a.nc").write_text("one")
    local.finish(f"steps: {{a: {{run: 'true', inputs: ['{web.url}/*.nc']}}}}")
    assert local.json("plan", "flow.yaml")["steps"]["a"]["reasons"] == {}
    web.answers = [503] * 9
    plan = local.json("plan", "flow.yaml")
    assert plan["steps"]["a"]["reasons"] == {} and "the server did not say" in plan["notes"][0]
    web.answers = []
    (tmp_path / "b.nc").write_text("two")
    assert local.json("plan", "flow.yaml")["steps"]["a"]["reasons"] == {"an input changed": 1}


def test_a_large_file_that_changes_within_a_second_is_seen(tmp_path):
    with (file := tmp_path / "large").open("w") as opened:
        opened.truncate(stamps.MAX_HASHED + 1)
    os.utime(file, (1000.1, 1000.1))
    before = stamp(str(file))
    os.utime(file, (1000.2, 1000.2))
    assert stamp(str(file)) != before


def test_a_silent_host_is_given_up_once_for_all_its_urls(web, tmp_path, monkeypatch):
    (tmp_path / "a.nc").write_text("one")
    expected = {f"{web.url}/a.nc": remote_stamp(f"{web.url}/a.nc"), f"{web.url}/absent": None}
    monkeypatch.setattr(stamps, "REMOTE_TIMEOUT", 1.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        expected |= {f"http://127.0.0.1:{silent.getsockname()[1]}/{i}": None for i in range(100)}
        start = time.monotonic()
        assert remote_stamps(expected) == expected
        assert time.monotonic() - start < 6


def test_a_schedule_s_digest_of_a_url_is_as_it_was_stored(web, tmp_path):
    (tmp_path / "a.nc").write_text("one")
    os.utime("a.nc", (0, 0))
    listing = [str(["Thu, 01 Jan 1970 00:00:00 GMT", f"{web.url}/a.nc", 3])]
    assert watched.look([f"{web.url}/a.nc"], ()).digest == digest([listing])
    assert list(watched.look([f"{web.url}/a.nc", f"{web.url}/b.nc"], ()).missing) == [f"{web.url}/b.nc"]
