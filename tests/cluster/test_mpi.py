"""A `Domain` under `launch: ranks`, with the mini cluster's Open MPI."""

import json

import pytest

from tests.cuda import emulator
from tests.harness import MiniProject, only

pytestmark = pytest.mark.skipif(
    MiniProject.release == "26.05", reason="Debian builds it without PMIx, which Open MPI needs"
)

PROGRAM = """
import json, numpy as np, hpckit

GRID = hpckit.Grid((11, 10, 9), periodic=(True, False, True))

def start(subdomain):
    z, y, x = subdomain.coordinates
    return {"u": np.sin(z) * y + x * x, "count": (z + y + x).astype("i2")}

def diffuse(old, new):
    u = old["u"]
    new["u"] = 0.8 * u[1:-1, 1:-1, 1:-1] + 0.1 * (u[:-2, :-2, 2:] + u[2:, 2:, :-2])

STENCIL = hpckit.Stencil(start, diffuse)

def alone(steps):
    with hpckit.Domain(GRID, STENCIL) as domain:
        domain.advance(steps)
        return domain.gather("u")

def error_of(build, ctx, grid=GRID, run=None):
    try:
        with hpckit.Domain(grid, build, ctx, timeout=20) as domain:
            domain.run(9, run) if run else domain.advance(9)
    except Exception as error:
        return f"{type(error).__name__}: {error} {getattr(error, '__notes__', '')}"

class Hurried(hpckit.Context):
    stop_soon = True

def main(ctx):
    from mpi4py import MPI

    found = {}
    with hpckit.Domain(GRID, STENCIL, ctx) as domain:
        domain.advance(5)
        found["same"] = bool((domain.gather("u") == alone(5)).all())
        found["halo"] = domain.each(lambda solver: type(solver.subdomain.halo).__name__)
    with hpckit.Domain(hpckit.Grid([2], periodic=True), hpckit.Stencil(lambda part: {"u": part.coordinates[0]}, lambda old, new: new.update(u=old["u"][:-2])), ctx) as domain:
        domain.advance(3)
        found["too small"] = domain.gather("u").tolist()

    def fail(old, new):
        if ctx.rank == 2:
            raise KeyError("mine")

    found["kernel"] = error_of(hpckit.Stencil(start, fail), ctx)
    found["kernel in a run"] = error_of(hpckit.Stencil(start, fail), ctx, run="failed.zarr")
    unequal = hpckit.Stencil(lambda part: {"u": np.zeros(part.block.shape, "f4" if ctx.rank else "f8")}, lambda *_: None)
    found["unequal"] = error_of(unequal, ctx)

    try:
        with hpckit.Domain(GRID, STENCIL, ctx) as domain:
            if ctx.rank == 0:
                domain.gather("u")
    except hpckit.InputError as error:
        found["only one"] = str(error)

    output = hpckit.Output(ctx.directory / "out.zarr", every=3)
    for context in (Hurried(**vars(ctx)), ctx):
        with hpckit.Domain(GRID, STENCIL, context) as domain:
            try:
                path = domain.run(20, output)
            except BaseException as error:
                found["first call"] = type(error).__name__
    found["stored"] = bool((hpckit.open_store(path)["u"][-1] == alone(20)).all()) and not hpckit.verify(path)
    return MPI.COMM_WORLD.gather(found)

def crash_in_kernel(ctx):
    def kernel(old, new):
        if ctx.rank == 1:
            raise ValueError("in the kernel")

    with hpckit.Domain(GRID, hpckit.Stencil(start, kernel), ctx) as domain:
        domain.run(5, "out.zarr")

def crash(ctx):
    with hpckit.Domain(GRID, STENCIL, ctx) as domain:
        if ctx.rank == 1:
            raise ValueError("between two calls")
        domain.advance(5)
"""


def test_the_same_program_runs_on_ranks_and_every_rank_hears_of_an_error(mini):
    mini.write("program.py", PROGRAM)
    status = mini.finish(
        "steps: {a: {call: program:main, launch: ranks, resources: {nodes: 2, processes: 4, cpus: 1, time: 5m}}}"
    )
    ranks = only(status, "a")["value"]
    assert len(ranks) == 4 and "going on from step 8" in mini.hpckit("logs", "a").stdout
    for found in ranks:
        assert found["same"] and found["stored"] and found["halo"] == ["MpiHalo"] * 4
        assert found["too small"] == [1, 0] and found["first call"] == "Paused"
        for case in ("kernel", "kernel in a run"):
            assert found[case].startswith("KeyError: 'mine'") and "on rank 2:" in found[case]
            assert ("another rank's" in found[case]) == (found is not ranks[2])
        assert "rank 0 calls the domain's `gather`, and rank 1 its `close`" in found["only one"]
        assert "Exchange the same fields" in found["unequal"]


@pytest.mark.parametrize(("function", "words"), [("crash", "between two calls"), ("crash_in_kernel", "in the kernel")])
def test_a_rank_that_fails_ends_the_step_and_is_the_one_named(mini, function, words):
    mini.write("program.py", PROGRAM)
    step = f"call: program:{function}, launch: ranks, resources: {{nodes: 1, processes: 2, cpus: 1, time: 5m}}"
    task = only(mini.finish(f"steps: {{a: {{{step}}}}}", check=1), "a")
    assert task["reason"] == "error" and task["message"].startswith("rank 1 ") and words in task["message"]


def test_ranks_that_mpi_does_not_join_are_told_what_to_do(project):
    project.write("program.py", PROGRAM)
    if project.flags == ():
        if project.release == "22.05":
            pytest.skip("its Open MPI 4 ends the rank itself, with its own advice")
        project.profile(mpi="none")
    status = project.finish(
        "steps: {a: {call: program:crash, launch: ranks, resources: {nodes: 1, processes: 2, cpus: 1, time: 5m}}}",
        check=1,
    )
    assert "or use `launch: dask`" in only(status, "a")["log_tail"]


SHOTS = """
import os, numpy as np, hpckit
from hpckit.apps.wave import simulate
from hpckit.domain import mpi_halo

SHOT = dict(grid=26, timesteps=24, snapshots=3, free_surface=True, receivers={"from": [30, 0, 3000], "to": [3000, 3000, 0], "count": 9})

def main(model, ctx):
    as_bytes, kinds, found = mpi_halo._as_bytes, set(), {}
    mpi_halo._as_bytes = lambda array: kinds.add(type(array).__name__) or as_bytes(array)
    simulate(model, f"{ctx.directory}/alone{ctx.rank}.zarr", device="cpu", **SHOT)
    wanted = hpckit.open_store(f"{ctx.directory}/alone{ctx.rank}.zarr")
    for device, aware, every in (("cpu", "", 1), ("cpu", "", 3), ("cuda", "", 1), ("cuda", "1", 1), ("cuda", "1", 3)):
        os.environ.update({"HPCKIT_CUDA_AWARE_MPI": aware} if aware else {})
        kinds.clear()
        ctx.simulated_gpus = False
        assert simulate(model, f"{ctx.directory}/f.zarr", ctx=ctx, device=device, exchange_every=every, **SHOT)["workers"] == 4
        store = hpckit.open_store(f"{ctx.directory}/f.zarr")
        same = all(np.array_equal(store[name][:], wanted[name][:]) for name in ("pressure", "seismogram"))
        found[f"{device} {aware} {every}"] = [same, *kinds]
        mpi_halo.MPI.COMM_WORLD.Barrier()
    return found
"""


@pytest.mark.slow
@pytest.mark.each_release
def test_the_wave_solver_gives_the_same_bits_with_the_host_s_buffers_and_with_the_gpu_s(mini):
    """The emulator's device memory is the host's, so any MPI can stand for a CUDA-aware one."""
    mini.write("shots.py", SHOTS)
    env = {"LD_LIBRARY_PATH": emulator.build_seen_from(mini.checkout)}
    model = {
        "call": "hpckit.apps.wave:prepare_model",
        "args": {"out": "{{ outputs.store }}"},
        "outputs": {"store": "m.zarr"},
    }
    shots = {"call": "shots:main", "args": {"model": "{{ steps.model.store }}"}, "launch": "ranks", "env": env}
    shots["resources"] = {"nodes": 2, "gpus": 4, "memory": "2G", "time": "8m"}
    assert only(mini.finish(json.dumps({"steps": {"model": model, "shots": shots}})), "shots")["value"] == {
        "cpu  1": [True, "ndarray"], "cpu  3": [True, "ndarray"], "cuda  1": [True, "ndarray"],
        "cuda 1 1": [True, "DeviceMemory"], "cuda 1 3": [True, "DeviceMemory"],
    }  # fmt: skip
