"""A user's own solver on a domain: its output, its checkpoints, and what happens when something fails."""

import os
import re
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import hpckit
from hpckit.domain import checkpoint, output, run
from hpckit.node.memory import free_memory
from hpckit.shim.context import Paused
from tests.domains import Hurried, workers
from tests.harness import REPOSITORY

GRID = hpckit.Grid((11, 10, 9), periodic=(True, False, True), spacing=0.5, units="m")


def start(subdomain):
    z, y, x = subdomain.coordinates
    return {"u": np.sin(z) * y + x * x, "rate": 0.1 + 0 * z + 0.01 * y + 0 * x}


def diffuse(old, new):
    """It reads two corners."""
    u, rate = old["u"], old["rate"][1:-1, 1:-1, 1:-1]
    new["u"] = (1 - rate) * u[1:-1, 1:-1, 1:-1] + rate * (u[:-2, :-2, 2:] + u[2:, 2:, :-2]) / 2


def by_hand(steps):
    z, y, x = np.ix_(*(0.5 * np.arange(length) for length in GRID.shape))
    u, rate, history = np.sin(z) * y + x * x, 0.1 + 0.01 * y, []
    for _ in range(steps):
        walled = np.pad(u, [(0, 0), (1, 1), (0, 0)])
        corners = np.roll(walled, (1, 1, -1), (0, 1, 2)) + np.roll(walled, (-1, -1, 1), (0, 1, 2))
        history.append(u := (1 - rate) * u + rate * corners[:, 1:-1] / 2)
    return np.array(history)


class Counted(hpckit.Solver):
    """The same, with a measurement and a constant."""

    def __init__(self, subdomain):
        self.inner = hpckit.Stencil(start, diffuse)(subdomain)
        self.state, self.restore = self.inner.state, self.inner.restore

    state = restore = None

    def advance(self, first, last):
        return np.array([self.inner.advance(n, n + 1) or (self.state()["u"] > 2).sum() for n in range(first, last)])

    def snapshot(self):
        return {"u": self.state()["u"], "both": np.stack([self.state()["u"]] * 2).astype("f4")}

    def constants(self):
        return {"rate": self.state()["rate"]}


def attempt(client, folder, kind=hpckit.Context, steps=41, **options):
    out = hpckit.Output(folder / "out.zarr", 3, 0.25, {"time": "s"}, series=hpckit.Series("hot"))
    with hpckit.Domain(GRID, Counted, kind(client=client, _directory=folder, _checkpoints=folder / "saved")) as domain:
        domain.run(steps, out, **options)


def check(folder):
    store, wanted = xr.open_zarr(folder / "out.zarr", chunks=None), by_hand(41)
    stops = np.array([*range(3, 41, 3), 41])
    np.testing.assert_array_equal(store.u, wanted[stops - 1])
    np.testing.assert_array_equal(store.both[:, 1], wanted[stops - 1].astype("f4"))
    np.testing.assert_array_equal(store.hot, (wanted > 2).sum(axis=(1, 2, 3)))
    assert (store.time == stops / 4).all() and store.x.units == "m" and store.rate.dims == ("z", "y", "x")
    assert not hpckit.verify(folder / "out.zarr")
    assert {path.name for path in (*folder.glob("out*"), *folder.glob("saved/*"))} == {"out.zarr"}


@pytest.fixture
def small_shards(monkeypatch):
    """A few snapshots each, and more where the blocks are smaller."""
    monkeypatch.setattr(output, "SHARD_BYTES", 4000)


@pytest.mark.parametrize("count", [0, 3, 8])
def test_a_kernel_gives_the_same_bits_on_any_number_of_workers(on, count):
    with hpckit.Domain(GRID, hpckit.Stencil(start, diffuse), hpckit.Context(client=on(count))) as domain:
        domain.advance(2)
        domain.advance(3)
        np.testing.assert_array_equal(domain.gather("u"), by_hand(5)[-1])
        assert len(domain.cut.blocks) == max(count, 1)


@pytest.mark.parametrize("counts", [(4, 4, 4), (0, 8, 3, 2), (8, 5, 1, 6, 6)])
def test_a_checkpoint_goes_on_with_any_number_of_workers(on, tmp_path, small_shards, capsys, counts):
    for count in counts[:-1]:
        with pytest.raises(Paused):
            attempt(on(count), tmp_path, Hurried)
        assert not (tmp_path / "out.zarr").exists() and len(list(tmp_path.glob("saved/*"))) == 1
    attempt(on(counts[-1]), tmp_path)
    assert f"going on from step {8 * (len(counts) - 1)}" in capsys.readouterr().out
    check(tmp_path)


@pytest.mark.parametrize("victim", ["publish", "begin", "write_shard", "tidy"])
@pytest.mark.parametrize("last", [0, 2])
def test_a_kill_while_snapshots_move_into_new_shards_loses_nothing(
    on, tmp_path, small_shards, monkeypatch, capsys, victim, last
):
    with pytest.raises(Paused):
        attempt(on(0), tmp_path, Hurried)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(checkpoint if victim == "tidy" else hpckit.StoreWriter, victim, lambda *_, **__: 1 / 0)
        attempt(on(4), tmp_path)
    capsys.readouterr()
    attempt(on(last), tmp_path)
    assert "going on from step 8" in capsys.readouterr().out
    check(tmp_path)


@pytest.mark.parametrize("count", [0, 4])
def test_a_copy_of_the_task_s_folder_goes_on(on, tmp_path, small_shards, capsys, count):
    with pytest.raises(Paused):
        attempt(None, tmp_path / "first", Hurried)
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    attempt(on(count), tmp_path / "second")
    assert "going on from step 8" in capsys.readouterr().out
    check(tmp_path / "second")


def test_a_checkpoint_that_names_its_output_by_the_absolute_path_goes_on(tmp_path, small_shards, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(Paused):  # noqa: PT012
        patch.setattr(run, "_movable", lambda path, directory: path)
        attempt(None, tmp_path, Hurried)
    attempt(None, tmp_path)
    assert "going on from step 8" in capsys.readouterr().out
    check(tmp_path)


def test_an_output_does_not_take_the_checkpoint_of_another_with_its_name(tmp_path, capsys):
    ctx = Hurried(_directory=tmp_path, _checkpoints=tmp_path / "saved")
    for folder in ("a", "b", "a"):
        with hpckit.Domain(GRID, hpckit.Stencil(start, diffuse), ctx) as domain, pytest.raises(Paused):
            domain.run(41, tmp_path / folder / "out.zarr")
    assert capsys.readouterr().out == "saved at step 8\n" * 3


def test_a_crash_goes_back_to_the_last_regular_checkpoint(tmp_path, small_shards, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(run.Run, "_publish", lambda _: 1 / 0)
        attempt(None, tmp_path, checkpoint_every=0)
    attempt(None, tmp_path)
    assert "going on from step" in capsys.readouterr().out
    check(tmp_path)


@pytest.mark.parametrize("change", ["steps", "snapshots"])
def test_a_checkpoint_is_not_used_for_other_settings_or_without_its_snapshots(tmp_path, small_shards, capsys, change):
    with pytest.raises(Paused):
        attempt(None, tmp_path, Hurried, steps=50 if change == "steps" else 41)
    if change == "snapshots":
        next(tmp_path.glob("out.zarr.partial/u/c/0/0/0/*")).unlink()
    attempt(None, tmp_path)
    assert "going on" not in capsys.readouterr().out
    check(tmp_path)


def test_a_checkpoint_that_is_damaged_or_of_a_newer_format_is_reported_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Paused):  # noqa: PT012
        patch.setattr(checkpoint, "FORMAT", 99)
        attempt(None, tmp_path, Hurried)
    with pytest.raises(hpckit.HpckitError, match="format 99"):
        attempt(None, tmp_path)
    (shard := next(tmp_path.glob("saved/*/state_u/c/0/0/0"))).write_bytes(b"torn")
    with pytest.raises(hpckit.StoreError, match="checkpoint is damaged"):
        attempt(None, tmp_path)
    assert shard.exists()


def test_steps_go_on_while_a_snapshot_is_written(tmp_path, small_shards, monkeypatch):
    moved_on, write, waits = threading.Event(), hpckit.StoreWriter.write_shard, []

    class Watched(Counted):
        def advance(self, first, last):
            if first >= 3:
                moved_on.set()
            return super().advance(first, last)

    monkeypatch.setattr(
        hpckit.StoreWriter, "write_shard", lambda *given: waits.append(moved_on.wait(10)) or write(*given)
    )
    with hpckit.Domain(GRID, Watched) as domain:
        domain.run(6, hpckit.Output(tmp_path / "out.zarr", every=3))
    assert waits and all(waits)
    np.testing.assert_array_equal(hpckit.open_store(tmp_path / "out.zarr")["u"][0], by_hand(3)[-1])


def test_one_kernels_error_is_reported_and_not_its_neighbours_echo(on):
    def marked(subdomain):
        return {"u": np.full(subdomain.block.shape, subdomain.block.rank)}

    def kernel(old, new):
        if new["u"].min() == 2:
            raise KeyError("mine")

    domain = hpckit.Domain(GRID, hpckit.Stencil(marked, kernel), hpckit.Context(client=on(4)))
    with domain, pytest.raises(KeyError, match="mine") as caught:
        domain.advance(5)
    assert "in kernel" in caught.value.__notes__[0]


def test_a_killed_worker_is_an_error_and_not_a_hang():
    def die_or_go_on(solver, victim):
        if os.getpid() == victim:
            os.kill(victim, signal.SIGKILL)
        solver.advance(0, 10**9)

    stencil = hpckit.Stencil(lambda subdomain: {"u": np.zeros(subdomain.block.shape)}, lambda old, new: None)
    with workers(2, processes=True) as client, hpckit.Domain(GRID, stencil, hpckit.Context(client=client)) as domain:
        with pytest.raises(hpckit.HpckitError, match="is gone"):
            domain.each(die_or_go_on, max(client.run(os.getpid).values()))
        with pytest.raises(hpckit.HpckitError, match="is gone"):
            domain.advance(1)


@pytest.mark.parametrize(
    ("first", "options", "message"),
    [(lambda _: np.zeros(3), {}, "`start` gave a ndarray"), (lambda _: {"u": np.zeros((2, 2, 2))}, {}, "does not fit the block"),
     (lambda _: {"x": 0.0}, {}, "two arrays named x"), (lambda _: {"u": 0.0}, {"every": -1}, "every is -1"),
     (lambda _: {"u": 0.0}, {"series": hpckit.Series("s")}, "one row for each step")],
)  # fmt: skip
def test_a_mistake_in_a_solver_is_put_in_words(tmp_path, first, options, message):
    with (
        pytest.raises(hpckit.InputError, match=message),
        hpckit.Domain(GRID, hpckit.Stencil(first, lambda *_: 0)) as domain,
    ):
        domain.run(2, hpckit.Output(tmp_path / "out.zarr", **options))


def test_a_kernel_that_returns_its_result_and_does_not_write_it_is_told_so():
    def halve(old, new, write):
        result = {"u": old["u"][1:-1] / 2}
        new.update(result if write else {})
        return result

    def advanced(write):
        stencil = hpckit.Stencil(lambda _: {"u": 1.0}, lambda old, new: halve(old, new, write))
        with hpckit.Domain(hpckit.Grid([2]), stencil) as domain:
            domain.advance(2)
            return domain.gather("u").tolist()

    assert advanced(write=True) == [0.25, 0.25]
    with pytest.raises(hpckit.InputError, match="returns new values of u"):
        advanced(write=False)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/slurm/job/task", "slurm/job/memory.max"), ("4:memory:/slurm/job", "memory/slurm/memory.limit_in_bytes")],
)
def test_free_memory_heeds_a_cgroup_above_the_process(tmp_path, line, file):
    (tmp_path / "cgroup").write_text(line)
    (limit := Path(tmp_path, file)).parent.mkdir(parents=True)
    (tmp_path / "memory.max").write_text("max\n")
    unlimited = free_memory(tmp_path, tmp_path)
    limit.write_text("1000\n")
    assert free_memory(tmp_path, tmp_path) == 0 < unlimited


def test_the_manuals_example_conserves_heat(on, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/reference/simulation.md").read_text(), re.DOTALL)
    exec(code, names := {})
    names["main"](tmp_path / "heat.zarr", hpckit.Context(client=on(4)))
    heat = xr.open_zarr(tmp_path / "heat.zarr", chunks=None).heat
    np.testing.assert_allclose(heat.sum(["y", "x"]), [20 * np.pi] * 10)
    assert heat[-1].max() == pytest.approx(20 / (20 + 4 * 0.2 * 100), rel=0.01)
