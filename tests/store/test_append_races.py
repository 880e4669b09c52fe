"""Appends that are killed, and appends that meet."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import hpckit
from hpckit.store import changes
from tests.store.nights import Killed, append, before_each_write, field, files_of, hours_in, killed_at, night
from tests.store.tools import flip_a_bit

LAYOUT = {"chunks": (2, 3, 2), "shards": (4, 3, 4), "threads": 1}


def states_during(work, folder):
    """A copy of the folder for each state that a kill could leave it in."""
    seen = {}

    def copy(count):
        names = frozenset((str(path), path.stat().st_ino) for path in Path(folder).rglob("*") if path.suffix != ".tmp")
        if names not in seen:
            seen[names] = shutil.copytree(folder, f"killed/{count}")

    with before_each_write(lambda count: copy_quietly(copy, count)):
        work()
    return list(seen.values())


def copy_quietly(copy, count):
    try:
        copy(count)
    except (FileNotFoundError, shutil.Error):  # another thread has renamed a file meanwhile
        shutil.rmtree(f"killed/{count}", ignore_errors=True)


@pytest.mark.parametrize("old", [pytest.param(0, marks=pytest.mark.slow), 3])
def test_after_a_kill_at_any_point_the_store_is_the_old_or_the_new_and_the_next_append_ends_the_work(old):
    Path("out").mkdir()
    if old:
        append(night(0, steps=old), "out/a.zarr", **LAYOUT)
    night(old, steps=3)
    lengths = []
    for folder in states_during(lambda: append(store="out/a.zarr", **LAYOUT), "out"):
        store = Path(folder, "a.zarr")
        lengths.append(len(hours_in(store)) if store.exists() else 0)
        assert not store.exists() or hpckit.verify(store) == []
        with before_each_write(lambda _: None):
            append(store=store, **LAYOUT)
        assert hpckit.verify(store) == [] and os.listdir(folder) == ["a.zarr"]
        assert json.loads((store / "t/zarr.json").read_text())["shape"][0] == old + 3
        assert not old or not os.listdir(store / ".hpckit")
    assert len(lengths) > 15 and lengths == sorted(lengths) and set(lengths) == {old, old + 3}


def test_all_is_synced_before_the_claim_and_the_shards_before_the_documents(monkeypatch):
    store, events = append(night(0, steps=3), **LAYOUT), []
    fsync, replace, link = os.fsync, os.replace, os.link

    def claim(old, new):
        sealed = next((store / ".hpckit").glob("*-sealed-*"))
        needed = [path for path in (sealed, *sealed.rglob("*")) if ".hpckit" not in path.relative_to(sealed).parts]
        assert {path.stat().st_ino for path in needed} <= set(events)
        events.append("claim")
        link(old, new)

    def move(old, new):
        replace(old, new)
        if "claim" in events:
            events.append(Path(new))

    monkeypatch.setattr(os, "fsync", lambda descriptor: (fsync(descriptor), events.append(os.fstat(descriptor).st_ino)))
    monkeypatch.setattr(os, "link", claim)
    monkeypatch.setattr(os, "replace", move)
    append(night(3, steps=3))
    moved = [event for event in events if isinstance(event, Path)]
    assert [path.relative_to(store).as_posix() for path in moved[-2:]] == ["zarr.json", "hpckit-manifest.json"]
    for path in moved:
        later = [other for other in moved[moved.index(path) + 1 :] if other.suffix == ".json"]
        if path.suffix == ".json":
            later = [other for other in later if other.parent == store]
        end = events.index(later[0]) if later else None
        assert path.parent.stat().st_ino in events[events.index(path) : end]


def test_a_claim_whose_files_are_lost_shows_readers_nothing_and_says_what_to_do(monkeypatch):
    store = append(night(0, steps=4), **LAYOUT)
    with monkeypatch.context() as patch:
        real = changes.finish
        patch.setattr(
            changes, "finish", lambda path: (list(path.glob(".hpckit/*/claim.json")) and sys.exit()) or real(path)
        )
        with pytest.raises(SystemExit):
            append(night(4))
    with pytest.raises(hpckit.InputError, match="being committed, or was cut short"):
        hpckit.plan_stage("in/*.nc", store, append="time")
    next(store.glob(".hpckit/*/t/c/1/0/0")).unlink()
    with pytest.raises(hpckit.StoreError, match=r"(?s)has lost files.*Remove .*claim\.json"):
        append()
    assert hours_in() == [0, 1, 2, 3]


class Archive(RuleBasedStateMachine):
    """The model is the list of hours whose files have arrived, and how many of them the store must hold."""

    def __init__(self):
        super().__init__()
        self.home, self.folder = os.getcwd(), tempfile.TemporaryDirectory(dir=".")
        os.chdir(self.folder.name)
        self.arrived, self.ends, self.files, self.readers = 0, {0}, [], []
        #: The hours that an append has acknowledged, or that a reader has seen.
        self.held = 0

    def teardown(self):
        os.chdir(self.home)
        self.folder.cleanup()

    def append(self):
        arrived = self.arrived
        append(**self.layout)
        self.held = max(self.held, arrived)

    @initialize(chunk=st.integers(1, 4), chunks=st.integers(1, 3), across=st.sampled_from([2, 4]), plain=st.booleans())
    def start(self, chunk, chunks, across, plain):
        self.layout = {"chunks": (chunk, 2, 2), "shards": (chunk * chunks, 4, across), "threads": 1}
        self.arrive(2)
        if plain:
            hpckit.stage("in/*.nc", "a.zarr", **self.layout)
            self.held = self.arrived

    @rule(steps=st.integers(1, 5))
    def arrive(self, steps):
        self.files.append((self.arrived, steps))
        night(self.arrived, steps)
        self.arrived += steps
        self.ends.add(self.arrived)

    @rule(steps=st.integers(1, 5))
    def arrive_and_append(self, steps):
        self.arrive(steps)
        with before_each_write(lambda _: None):
            self.append()

    @rule(steps=st.integers(1, 5), moment=st.integers(1, 130))
    def be_killed(self, steps, moment):
        self.arrive(steps)
        with killed_at(moment):
            self.append()

    @rule(moment=st.integers(1, 130), more=st.lists(st.integers(0, 3), min_size=1, max_size=2), dies=st.booleans())
    def be_frozen_while_rivals_append(self, moment, more, dies):
        def rivals(count):
            if count == moment:
                for steps in more:
                    if steps:
                        self.arrive(steps)
                    self.append()
            if dies and count > moment + 10:
                raise Killed

        self.arrive(1)
        try:
            with before_each_write(rivals):
                self.append()
        except Killed:
            pass

    @precondition(lambda self: self.held)
    @rule()
    def open_a_reader(self):
        self.readers = [*self.readers[-1:], xr.open_dataset("a.zarr", engine="zarr", cache=False)]

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def repeat_after_a_touch(self, data):
        with before_each_write(lambda _: None):
            self.append()
        before = files_of("a.zarr")
        night(*data.draw(st.sampled_from(self.files)))
        self.append()
        assert files_of("a.zarr") == before

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def change_an_old_file(self, data):
        first, steps = data.draw(st.sampled_from([file for file in self.files if sum(file) <= self.held]))
        name = night(first, steps, shift=1)
        with pytest.raises(hpckit.InputError, match=f"{name}: it has changed since"):
            self.append()
        night(first, steps)

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def find_damage(self, data):
        changes.finish(Path("a.zarr").resolve())
        shard = data.draw(st.sampled_from(sorted(path for path in Path("a.zarr/t/c").rglob("*") if path.is_file())))
        sound = shard.read_bytes()
        flip_a_bit(shard)
        assert [item.file for item in hpckit.verify("a.zarr")] == [str(shard.relative_to("a.zarr"))]
        shard.write_bytes(sound)

    @invariant()
    def readers_see_a_whole_store(self):
        if not self.held and not os.path.exists("a.zarr"):
            return
        hours = hours_in()
        assert hours == list(range(len(hours))) and len(hours) in self.ends and len(hours) >= self.held
        self.held = len(hours)
        assert hpckit.verify("a.zarr") == []
        for reader in self.readers:
            np.testing.assert_array_equal(reader["t"].values, field(range(reader.sizes["time"])))


def explore(examples, number=1):
    limits = settings(
        phases=[Phase.generate],
        max_examples=examples,
        stateful_step_count=10,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(number)(Archive), settings=limits)


def test_a_store_is_always_a_whole_beginning_of_what_has_arrived():
    explore(2)


@pytest.mark.slow
def test_many_more_histories():
    explore(int(os.environ.get("HPCKIT_MACHINE_EXAMPLES", "100")), int(os.environ.get("HPCKIT_MACHINE_SEED", "2")))


@pytest.mark.slow
@pytest.mark.parametrize("old", [0, 3])
def test_a_rival_may_come_at_any_point(old, monkeypatch):
    """The first appender is frozen there, while another appends the same file and then one more."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if old:
        append(night(0, steps=old), "old.zarr", **LAYOUT)
    night(old, steps=3), night(old + 3, file="later.nc")
    moments = []

    def race(moment):
        store = Path(f"{moment}.zarr")
        if old:
            shutil.copytree("old.zarr", store)

        def rival(count):
            if count == moment:
                moments.append(moment)
                append(store=store, **LAYOUT)
                append("later.nc", store)

        with before_each_write(rival):
            append(store=store, **LAYOUT)
        return store

    for moment in range(1, 1000):
        store = race(moment)
        if moment not in moments:
            break
        assert hours_in(store) == list(range(old + 5)) and hpckit.verify(store) == []
    assert len(moments) > 60


APPENDER = """
import sys, hpckit
for line in sys.stdin:
    hpckit.stage("in/*.nc", "a.zarr", append="time", chunks=(2, 3, 2), shards=(8, 3, 4))
    print(flush=True)
"""


@pytest.mark.slow
def test_processes_append_at_once_while_another_reads():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    appenders = [subprocess.Popen([sys.executable, "-c", APPENDER], **pipes) for _ in range(4)]
    try:
        for hour in range(40):
            os.rename(night(hour, steps=1, file="in/next"), f"in/{hour}.nc")
            for appender in appenders:
                appender.stdin.write("\n")
            for appender in appenders:
                if hour:
                    assert hours_in() in (list(range(hour)), list(range(hour + 1))) and hpckit.verify("a.zarr") == []
                assert appender.stdout.readline() == "\n"
            assert hours_in() == list(range(hour + 1))
    finally:
        for appender in appenders:
            appender.communicate()
    assert sorted(os.listdir()) == ["a.zarr", "in"] and not os.listdir("a.zarr/.hpckit")
