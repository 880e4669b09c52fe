"""The examples, as `hpckit init` writes them."""

import json
import re

import av
import numpy as np
import pytest
import xarray as xr
from PIL import Image

import hpckit
from tests.harness import only


def submit(project, example, **params):
    project.hpckit("init", example)
    flags = (word for name, value in params.items() for word in ("-p", f"{name}={value}"))
    return project.json("submit", f"{example}.yaml", "--wait", *flags)


def test_the_flow_converges_on_the_exact_solution_at_second_order(local, monkeypatch, tmp_path):
    coarse = only(submit(local, "flow", cells=12, timesteps=20), "check")["value"]
    monkeypatch.syspath_prepend(local.dir)
    import flow_lattice

    flow_lattice.simulate(24, 80, fine := str(tmp_path / "fine.zarr"), hpckit.Context())
    assert 3.5 < coarse / flow_lattice.check(fine) < 4.5 and coarse < 0.05


def test_the_flow_on_eight_workers_sends_one_cut_between_the_leaves(mini):
    mini.hpckit("init", "flow")
    mini.sh("sed -i 's/cpus: 1,/nodes: 4, &/; /^  render:/,$d' flow.yaml")
    status = mini.finish(None, "-p", "workers=8", "-p", "cells=16", "-p", "timesteps=30")
    # The box is periodic, so halving it takes two planes, each sent both ways.
    assert f"and {4 * 16**2:,} between switches" in mini.hpckit("logs", "simulate").stdout
    assert only(status, "check")["value"] < 0.03


def gathers(status):
    return [xr.open_zarr(task["outputs"]["gather"], chunks=None) for task in status["steps"]["shot"]["tasks"]]


def test_the_survey_hears_the_same_from_either_end(local):
    status = submit(local, "survey", shots="3000,4500", frequency=4, spacing=40, duration=2.5)
    there, back = (
        gather.seismogram.values[:, gather.receiver_x.values == x][:, 0]
        for gather, x in zip(gathers(status), (4500, 3000), strict=True)
    )
    assert 0 < np.linalg.norm(there - back) < 0.01 * np.linalg.norm(there)
    with Image.open(only(status, "plot")["outputs"]["figure"]) as figure:
        assert figure.size == (1200, 750) and np.asarray(figure.convert("L"))[400:700, 100:500].std() > 10


@pytest.mark.slow
def test_the_survey_of_marmousi_hears_the_direct_wave_at_the_speed_of_water(local, shared):
    (gather,) = gathers(submit(local, "survey", section=shared / "data/vp_marmousi_bi", shots=6000, duration=0.6))
    near, far = (abs(gather.seismogram[:, 240 + step]).idxmax("sample") for step in (4, 10))
    assert abs(6 * 25 / (far - near) - 1500) < 50


def test_the_farm_gives_each_frame_of_mitsuba_a_gpu_of_its_own(local):
    pytest.importorskip("mitsuba")
    local.hpckit("init", "farm")
    # Two GPUs are named, and none is opened.
    params = [word for pair in ("frames=4", "size=48", "samples=8", "variant=scalar_rgb") for word in ("-p", pair)]
    status = json.loads(
        local.sh(f"CUDA_VISIBLE_DEVICES=0,1 {local.line_for('submit', 'farm.yaml', '--json', *params)}").stdout
    )
    seen = dict(re.findall(r"frame (\d): scalar_rgb, GPU (\S+)", local.hpckit("logs", "frame").stdout))
    assert sorted(seen) == list("0123") and set(seen.values()) == {"0", "1"}
    with av.open(only(status, "movie")["outputs"]["movie"]) as movie:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in movie.decode(video=0)], float)
    left, right = frames[:, 20:28, 2:6].mean(axis=(0, 1, 2)), frames[:, 20:28, -6:-2].mean(axis=(0, 1, 2))
    assert len(frames) == 4 and (left.argmax(), right.argmax()) == (0, 1)  # the red wall and the green one
