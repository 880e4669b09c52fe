"""What a command costs Slurm and the filesystem, in calls."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

import hpckit
from hpckit.cli import cli
from hpckit.engine.runaway import MAX_VAIN_ROUNDS
from hpckit.engine.submitter import MAX_LOST
from hpckit.engine.task import State
from hpckit.model.errors import HpckitError
from hpckit.records import files
from tests.engine import actors
from tests.engine.world import FOREVER, World


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch)
    yield world
    world.close()


def run_alone(actor):
    while actor.poll() is None:
        actor.run(FOREVER)


def test_wait_asks_the_queue_at_its_interval_and_keeps_its_timeout_while_a_submission_is_in_doubt(world, monkeypatch):
    world.profile = world.backend.profile = replace(world.profile, poll_interval=10, submit_grace=300)
    world.clock.shortest_sleep = 0
    with monkeypatch.context() as dying:
        dying.setattr(world.backend, "submit", Mock(side_effect=actors.Killed))
        world.submit().run(FOREVER)
    assert world.look().tasks["first"][0].state is State.UNKNOWN
    monkeypatch.setattr(world.backend, "jobs", Mock(wraps=world.backend.jobs))
    began, waiting = world.clock.now, world.command("wait", timeout=50)
    with pytest.raises(TimeoutError):
        run_alone(waiting)
    assert world.clock.now - began == pytest.approx(50, abs=0.01)
    assert 5 <= world.backend.jobs.call_count <= 12  # a look and an advance in each interval


def test_clean_reads_each_run_s_records_a_fixed_number_of_times(world, monkeypatch):
    monkeypatch.chdir(world.folder)
    (world.folder / "site.yaml").write_text(f"run_root: {world.profile.run_root}")
    monkeypatch.setenv("HPCKIT_SITE", "site.yaml")
    world.submit()
    world.drain()
    original = world.run.path.rename(world.folder / "original")

    def reads_to_clean(count):
        for number in range(count):
            shutil.copytree(original, world.run.path.with_name(f"flow.{number}"), symlinks=True)
        with monkeypatch.context() as counting:
            counting.setattr(files, "load", load := Mock(wraps=files.load))
            CliRunner().invoke(cli, ["clean", "--all"], catch_exceptions=False)
        assert hpckit.runs() == []
        return load.call_count

    assert 0 < reads_to_clean(20) < 12 * reads_to_clean(2)


def test_a_run_whose_jobs_all_vanish_stops_with_the_cause_and_goes_on_at_the_next_submit(world):
    world.backend.losses += ["request"] * 1000
    run_alone(world.submit())
    run_alone(world.command("wait"))
    with pytest.raises(HpckitError, match=r"submissions in a row came to nothing.*Slurm did not answer"):
        hpckit.Run(world.run).advance()
    assert 1000 - len(world.backend.losses) <= MAX_VAIN_ROUNDS + MAX_LOST
    assert "came to nothing" in hpckit.Run(world.run).status()["steps"]["first"]["tasks"][0]["message"]
    world.backend.losses.clear()
    world.submit()
    world.drain()
    assert world.look().state is State.SUCCEEDED
