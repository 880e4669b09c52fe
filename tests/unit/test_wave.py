import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import xarray as xr

import hpckit
from hpckit.apps.render import render_movie
from hpckit.apps.render.scene import scales
from hpckit.apps.wave import prepare_model, simulate
from hpckit.apps.wave.kernel import REACH, advance_planes
from hpckit.apps.wave.velocity import open_model
from tests.harness import REPOSITORY, only


def model_from(tmp_path, data):
    if isinstance(data, np.ndarray):
        np.save(source := tmp_path / "m.npy", data)
    else:
        data.to_netcdf(source := tmp_path / "m.nc", engine="scipy")
    prepare_model(str(tmp_path / "m.zarr"), str(source))
    return str(tmp_path / "m.zarr")


@pytest.fixture(scope="module")
def uniform(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uniform")
    simulate(model_from(folder, np.full((2, 2, 2), 2.0)), str(folder / "f.zarr"), grid=70, timesteps=260, snapshots=130)
    return folder / "f.zarr"


def test_a_uniform_medium_gives_the_analytic_wave(uniform):
    field = xr.open_zarr(uniform, chunks=None)
    z, y, x = field.attrs["source"]
    trace, spacing = field.pressure[:, z, y, x + 12].values, float(field.x[1])
    phase = (np.pi * (field.attrs["frequency"] * (field.time.values - 12 * spacing / 2000) - 1.2)) ** 2
    exact = (1 - 2 * phase) * np.exp(-phase) / (4 * np.pi * 12)
    direct = slice(0, 40)
    assert np.linalg.norm((trace - exact)[direct]) < 0.12 * np.linalg.norm(exact[direct])
    assert abs(trace[direct].max() / exact.max() - 1) < 0.05
    # All that follows the direct wave is an echo from the edges.
    assert abs(trace[40:]).max() < 0.05 * exact.max()


def test_the_stencil_is_of_eighth_order():
    def error(wavenumber):
        wave = np.cos(wavenumber * np.arange(-REACH, 1 + REACH))
        errors = []
        for axis in range(3):
            now = np.ascontiguousarray(
                np.broadcast_to(wave.reshape([-1 if a == axis else 1 for a in range(3)]), (9, 9, 9)), "f4"
            )
            old, one = np.zeros_like(now), np.ones(1, "f4")
            advance_planes(old, now, np.ones((1, 1, 1), "f4"), one, one, 0, 1)
            errors.append(abs((2 - old[4, 4, 4]) / wavenumber**2 - 1))
        return np.array(errors)

    assert (np.log2(error(1.2) / error(0.6)) > 7.3).all()


def test_the_kernel_leaves_the_threads_float_mode_alone(uniform):
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@pytest.mark.parametrize("gpus", [3, 7])
def test_uneven_splits_give_the_same_bits(local, tmp_path, gpus):
    # On 7 workers the last slab is one plane, thinner than the halo.
    status = local.json(
        "submit", REPOSITORY / "workflows/wave.yaml", "-p", "grid=25", "-p", "timesteps=60", "-p", f"gpus={gpus}"
    )
    simulate(only(status, "model")["outputs"]["store"], str(tmp_path / "one.zarr"), grid=25, timesteps=60)
    one, many = (
        xr.open_zarr(path, chunks=None)
        for path in (tmp_path / "one.zarr", only(status, "simulate")["outputs"]["field"])
    )
    assert only(status, "simulate")["value"]["workers"] == gpus and abs(one.pressure[-1, -1]).max() > 0
    xr.testing.assert_identical(one, many)
    assert "no GPU here" in local.hpckit("logs", "simulate").stdout


def test_a_paused_simulation_goes_on_to_the_same_bits(tmp_path):
    class Hurried(hpckit.Context):
        stop_soon = True

    prepare_model(model := str(tmp_path / "m.zarr"))
    simulate(model, str(tmp_path / "whole.zarr"), grid=20, timesteps=30, snapshots=4)
    arguments = {"grid": 20, "timesteps": 30, "snapshots": 4, "ctx": Hurried(_checkpoints=tmp_path / "saved")}
    for _ in range(3):
        with pytest.raises(BaseException, match=r"^$"):
            simulate(model, str(tmp_path / "cut.zarr"), **arguments)
        assert not (tmp_path / "cut.zarr").exists()
    simulate(model, str(tmp_path / "cut.zarr"), **arguments)
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "whole.zarr"), xr.open_zarr(tmp_path / "cut.zarr"))


def test_a_model_is_resampled_by_its_coordinates(tmp_path):
    # Depth is uneven, repeats at a jump, runs upwards in the file and is not the first axis.
    depth, velocity = [10.0, 4, 4, 1, 0], np.array([11.0, 5, 2, 1.25, 1])
    data = xr.Dataset(
        {
            "vp": (
                ("lon", "depth", "lat"),
                np.broadcast_to(velocity[:, None], (2, 5, 3)) + np.array([0, 1])[:, None, None],
            )
        },
        {"depth": ("depth", depth, {"units": "km"}), "lon": [0, 1], "lat": [0, 1, 2]},
    )
    model = open_model(model_from(tmp_path, data))
    cube = model.resample(11, range(11))
    assert model.extent == 10_000
    np.testing.assert_allclose(
        cube[:, 0, 0], [1000, 1250, 1500, 1750, 5000, 6000, 7000, 8000, 9000, 10000, 11000], rtol=1e-6
    )
    np.testing.assert_allclose(cube[0, 5], np.linspace(1000, 2000, 11), rtol=1e-6)
    np.testing.assert_array_equal(model.resample(11, range(3, 6)), cube[3:6])


def test_a_section_is_extruded(tmp_path):
    cube = open_model(model_from(tmp_path, np.array([[1500, 2500], [3500, 4500]], "i2"))).resample(3, range(3))
    np.testing.assert_array_equal(
        cube.transpose(1, 0, 2), [[[1500, 2000, 2500], [2500, 3000, 3500], [3500, 4000, 4500]]] * 3
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [(np.array([[1, np.nan]] * 2), "nan at z=0, y=0, x=1"), (np.zeros((2, 2)), "must be positive"), (np.ones(5), "no 2-D or 3-D"),
     (xr.Dataset({name: (("a", "b"), np.ones((2, 2))) for name in ("p", "s")}), "one of: p, s")],
)  # fmt: skip
def test_a_bad_model_is_refused_in_the_first_step(tmp_path, data, message):
    with pytest.raises(hpckit.InputError, match=message):
        model_from(tmp_path, data)


def test_a_missing_model_is_refused_before_anything_runs(local):
    local.hpckit("init")
    assert "no such file" in local.hpckit("submit", "wave.yaml", "-p", "model=gone.nc", check=2).stderr


def test_the_movie_shows_a_growing_wavefront(uniform, tmp_path):
    render_movie(str(uniform), str(tmp_path / "m.mp4"), size=96)
    with av.open(tmp_path / "m.mp4") as movie:
        assert (movie.streams.video[0].codec_context.name, movie.streams.video[0].pix_fmt) == ("h264", "yuv420p")
        frames = [frame.to_ndarray(format="rgb24").astype(int) for frame in movie.decode(video=0)]
    widths = [np.ptp(np.nonzero(frames[index][..., 0] - frames[index][..., 2] > 60)[1]) for index in (18, 26, 34)]
    assert len(frames) == 130 and widths[0] < widths[1] < widths[2]


def test_what_is_left_after_the_wave_is_not_blown_up():
    ranges = [1 / age for age in range(1, 9)] + [1e-6]
    assert scales(ranges)[:8] == ranges[:8] and scales(ranges)[8] > 0.01


def test_a_halo_turns_strangers_away_and_reports_a_lost_neighbour():
    halos = [hpckit.Halo(rank, 2, "127.0.0.1", b"secret") for rank in range(2)]
    addresses = [halo.address for halo in halos]
    fields = [np.full((3, 400_000), rank + 1.0) for rank in range(2)]  # more than a socket buffers

    def exchange(rank):
        halos[rank].connect(addresses)
        with halos[rank].exchanging(fields[rank], 1):
            pass

    with socket.create_connection(addresses[1]) as stranger, ThreadPoolExecutor(2) as pool:
        stranger.sendall(bytes(64))
        list(pool.map(exchange, range(2)))
    assert [field[:, -1].tolist() for field in fields] == [[1, 1, 2], [1, 2, 2]]
    threading.Timer(0.05, halos[1].close).start()
    with pytest.raises(hpckit.HpckitError, match="lost its neighbour"), halos[0].exchanging(fields[0], 1):
        pass
    halos[0].close()
