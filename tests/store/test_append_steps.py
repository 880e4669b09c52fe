"""A step that appends, and the steps that read its store."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import hpckit
from tests.harness import only
from tests.store.nights import append, hours_in, night
from tests.store.tools import values

FLOW = """
    steps:
      grow: {stage: in/*.nc, args: {append: time%s}}
      read: {run: "cp {{ steps.grow.store }}/t/zarr.json {{ outputs.seen }}", outputs: {seen: seen.json}}
"""


def seen(status):
    return json.loads(Path(only(status, "read")["outputs"]["seen"]).read_text())["shape"][0]


@pytest.mark.slow
@pytest.mark.parametrize("destination", ["", ", destination: a.zarr"])
def test_a_step_adds_the_new_files_and_its_reader_runs_again(local, destination):
    os.chdir(local.dir)
    night(0)
    first = local.finish(FLOW % destination)
    earlier = os.path.realpath(only(first, "grow")["outputs"]["store"])
    os.remove("in/0000.nc")
    night(2, steps=3)
    second = local.finish()
    store = only(second, "grow")["outputs"]["store"]
    assert only(second, "grow")["value"] == {"dim": "time", "added": 3, "length": 5, "files": 1}
    assert hours_in(store) == list(range(5)) and seen(second) == 5 and hpckit.verify(store) == []
    assert hours_in(earlier) == [0, 1] and hpckit.verify(earlier) == []
    assert not destination or hours_in("a.zarr") == list(range(5))
    assert "nothing to submit" in local.hpckit("submit", "flow.yaml").stderr


@pytest.mark.slow
def test_a_refused_file_costs_the_step_nothing_that_it_had_and_force_starts_again(local):
    os.chdir(local.dir)
    night(0)
    local.finish(FLOW % "")
    os.remove("in/0000.nc")
    night(2, y=[0, 1, 5])
    local.finish(check=1)
    assert "0002.nc: it has another grid" in local.hpckit("status").stdout
    night(2)
    assert seen(local.finish()) == 4
    assert hours_in(only(local.finish(None, "--force", "grow"), "grow")["outputs"]["store"]) == [2, 3]


@pytest.mark.slow
def test_workers_append_and_other_runs_go_on_with_the_destination(local):
    os.chdir(local.dir)
    step = "{stage: in/*.nc, args: {append: time, destination: a.zarr, shards: [3, 3, 2]}, launch: dask}"
    local.write("flow.yaml", f"reuse: true\nsteps: {{grow: {step}}}")
    for number in range(2):
        night(4 * number, steps=4)
        local.finish(None, "--label", f"night{number}")
    assert hours_in() == list(range(8))
    shutil.rmtree("a.zarr")
    local.finish(None, "--label", "after-a-loss")
    assert hours_in() == list(range(8))


def test_a_lost_destination_is_not_begun_anew_while_a_result_is_the_last_copy_of_its_files(local):
    os.chdir(local.dir)
    night(0)
    local.finish(FLOW % ", destination: a.zarr", "--label", "monday")
    os.remove("in/0000.nc")
    shutil.rmtree("a.zarr")
    night(2)
    failed = only(local.finish(None, "--label", "tuesday", check=1), "grow")
    assert "a.zarr is gone" in failed["message"] and not os.path.exists("a.zarr")
    local.sh(re.search(r"`(cp .*?)`", failed["log_tail"])[1])
    local.hpckit("retry", "tuesday")
    assert hours_in() == list(range(4)) and hpckit.verify("a.zarr") == []


@pytest.mark.slow
def test_a_step_whose_input_is_the_store_runs_again_after_an_append_and_not_after_a_repeat(local):
    os.chdir(local.dir)
    append(night(0))
    read = "{run: 'cp {{ inputs.a }}/t/zarr.json {{ outputs.seen }}', inputs: {a: a.zarr}, outputs: {seen: seen.json}}"
    assert seen(local.finish(f"steps: {{read: {read}}}")) == 2
    append()
    assert "nothing to submit" in local.hpckit("submit", "flow.yaml").stderr
    append(night(2))
    assert seen(local.finish()) == 4


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("{destination: a.zarr}", "only a step that appends has a destination"),
        ("{append: time, destination: 's3://b/a.zarr'}", "the path of a store"),
        ("{append: true}", "the dimension to append along"),
    ],
)
def test_a_mistake_is_found_while_planning(args, words):
    Path("flow.yaml").write_text(f"steps: {{a: {{stage: {night(0)}, args: {args}}}}}")
    with pytest.raises(hpckit.InputError, match=words):
        hpckit.plan(hpckit.load("flow.yaml"), local=True)


@pytest.mark.slow
def test_the_nightly_example_collects_its_models_and_takes_the_newest(local):
    os.chdir(local.dir)
    local.hpckit("init", "nightly")
    os.mkdir("incoming")
    for number, speed in enumerate((2000.0, 2500.0)):
        np.save(f"incoming/{number}.npy", np.full((9, 9), speed))
        status = local.json("submit", "nightly.yaml", "--wait", "--until", "model", "--label", f"night{number}")
        os.remove(f"incoming/{number}.npy")
    assert values("archive.zarr")[:, 0, 0].tolist() == [2000, 2500]
    np.testing.assert_array_equal(values(only(status, "model")["outputs"]["store"]), np.full((1, 9, 9), 2500))
