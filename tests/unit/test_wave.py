import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import hankel2

import hpckit
from benchmarks.kernel_parts.agreement import stepped
from hpckit.apps.wave import exchange, prepare_model, simulate, tiling
from hpckit.apps.wave.on_cpu import CpuStepper
from hpckit.apps.wave.patch import Patch, Setting
from hpckit.apps.wave.stencil import REACH
from hpckit.apps.wave.velocity import open_model
from hpckit.domain.cutting import cut
from hpckit.domain.grid import Block
from hpckit.shim.context import Paused
from tests.domains import Hurried
from tests.harness import REPOSITORY, only


def model_from(tmp_path, data):
    if isinstance(data, np.ndarray):
        np.save(source := tmp_path / "m.npy", data)
    else:
        data.to_netcdf(source := tmp_path / "m.nc", engine="scipy")
    prepare_model(str(tmp_path / "m.zarr"), str(source))
    return str(tmp_path / "m.zarr")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """2,000 m/s in two and three dimensions, and a medium that varies from cell to cell."""
    kinds = {
        2: np.full((2, 2), 2.0),
        3: np.full((2, 2, 2), 2.0),
        "rough": np.random.default_rng(0).uniform(2, 3, (9, 9, 9)),
    }
    return {kind: model_from(tmp_path_factory.mktemp("model"), velocity) for kind, velocity in kinds.items()}


@pytest.fixture
def shoot(models, tmp_path):
    def shoot(kind, **options):
        simulate(models[kind], str(tmp_path / "f.zarr"), **{"snapshots": 0, "device": "cpu", **options})
        return xr.open_zarr(tmp_path / "f.zarr", chunks=None).load()

    return shoot


def ricker(times, frequency):
    phase = (np.pi * (frequency * times - 1.2)) ** 2
    return (1 - 2 * phase) * np.exp(-phase)


def point_source(field, source, receiver):
    distance = np.linalg.norm(np.subtract(source, receiver))
    return ricker(field["sample"].values - distance / 2000, field.frequency) / (4 * np.pi * distance)


def line_source(field, source, receiver):
    """The Green's function in two dimensions is a Hankel function of each frequency."""
    count, distance = field["sample"].size, np.linalg.norm(np.subtract(source, receiver))
    spectrum = np.fft.rfft(ricker(np.arange(16 * count) * field.attrs["dt"], field.frequency))
    wavenumbers = 2 * np.pi * np.fft.rfftfreq(16 * count, field.attrs["dt"])[1:] / 2000
    return np.fft.irfft(spectrum * [0, *(-0.25j * hankel2(0, wavenumbers * distance))])[1 : count + 1]


def misfit(found, wanted):
    return float(np.linalg.norm(np.asarray(found) - wanted) / np.linalg.norm(wanted))


def test_a_uniform_medium_gives_the_analytic_wave_between_the_cells_too(shoot):
    sources = [{"at": [203.0, 196.5, 141.2], "amplitude": 3}]
    receivers = [[200, 200, 280], [281.7, 264.4, 215.5]]
    field = shoot(
        3, spacing=10, size=[400] * 3, absorbing=0, dt=4e-4, duration=0.18, sources=sources, receivers=receivers
    )
    for trace, receiver in zip(field.seismogram.T, receivers, strict=True):
        assert misfit(trace, 3 * point_source(field, sources[0]["at"], receiver)) < 0.03
    assert field.seismogram.units == "Pa" and field.receiver_x.values.tolist() == [280, 215.5]


def test_a_free_surface_adds_the_negative_image_of_the_source(shoot):
    source, receivers = [14.0, 150, 150], [[6.0, 150, 230], [100, 170, 190]]
    shot = {"spacing": 10, "size": [300] * 3, "absorbing": 5, "dt": 5e-4, "duration": 0.16, "frequency": 20}
    field = shoot(3, **shot, sources=source, receivers=receivers, free_surface=True, snapshots=1)
    for trace, at in zip(field.seismogram.T, receivers, strict=True):
        assert misfit(trace, point_source(field, source, at) - point_source(field, [-14, 150, 150], at)) < 0.04
    assert field.z[0] == 0 and not field.pressure[0, 0].any()


def test_the_error_falls_with_the_square_of_the_cells_and_their_time_step(shoot):
    def error(spacing):
        shot = {
            "size": [1600, 1600],
            "frequency": 10,
            "duration": 0.45,
            "sources": [800, 800],
            "receivers": [800, 1200],
        }
        field = shoot(2, spacing=spacing, absorbing=0, **shot)
        return misfit(field.seismogram[:, 0], line_source(field, shot["sources"], shot["receivers"]))

    errors = np.array([error(spacing) for spacing in (20, 10, 5)])
    assert errors[-1] < 0.01 and (abs(np.log2(errors[:-1] / errors[1:]) - 2) < 0.15).all()


@pytest.mark.parametrize(("absorbing", "most"), [(None, 0.01), (20, 0.03)])
def test_the_edges_send_little_back(shoot, absorbing, most):
    """Against a model whose edges are too far away to be heard, at receivers near an edge and a corner."""

    def traces(margin, **options):
        points = {"sources": [margin + 500] * 2, "receivers": np.add([[500, 900], [100, 100]], margin)}
        return shoot(2, spacing=10, size=[1000 + 2 * margin] * 2, duration=1.3, **points, **options).seismogram.values

    unbounded = traces(1000)
    echo = np.abs(traces(0, absorbing=absorbing) - unbounded).max(axis=0) / np.abs(unbounded).max(axis=0)
    assert echo.max() < most and np.abs(traces(0, absorbing=0) - unbounded).max() > 0.5 * np.abs(unbounded).max()


def test_a_long_run_near_the_stability_limit_dies_away(shoot):
    traces = shoot(
        "rough", grid=24, timesteps=4000, receivers=[1500] * 3, free_surface=True, sources=[900] * 3
    ).seismogram
    assert abs(traces[-500:]).max() < 1e-3 * abs(traces).max()


def stepper(courant, threads=1):
    grid, none = hpckit.Grid(courant.shape, (REACH, REACH, 0)), np.zeros((0, 3), "i8")
    block = Block(0, (0, 0, 0), tuple(slice(0, n) for n in courant.shape), {})
    setting = Setting(tuple(np.ones(n, "f4") for n in courant.shape), none, none)
    return CpuStepper(Patch(hpckit.Subdomain(grid, block, None)), setting, courant, threads)


@pytest.mark.parametrize("axis", range(3))
def test_the_stencil_is_of_eighth_order(axis):
    def error(wavenumber):
        steps = stepper(np.ones((9, 9, 9)))
        np.moveaxis(steps.read(0), axis, -1)[...] = np.cos(wavenumber * np.arange(-4, 5))
        steps.advance(0, np.zeros((1, 0), "f4"))
        return abs((2 - steps.read(1)[4, 4, 4]) / wavenumber**2 - 1)

    assert np.log2(error(1.2) / error(0.6)) > 7.3
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # the thread's denormal numbers are back


def test_threads_and_tiles_in_time_change_no_bit():
    """The block is large enough for a kernel of its own."""
    courant, first = np.random.default_rng(0).random((2, 200, 90, 101), "f4") * 0.2
    fields = []
    for threads, stretches in ((1, [1] * 21), (1, [21]), (3, [16, 5])):
        steps = stepper(courant, threads)
        steps.write(0, first)
        for done, count in zip(np.cumsum([0, *stretches]), stretches, strict=False):
            steps.advance(int(done), np.zeros((count, 0), "f4"))
        fields.append(steps.read(21).tobytes())
        steps.close()
    assert fields[0] == fields[1] == fields[2]


@settings(max_examples=40)
@given(
    st.integers(1, 150),
    st.integers(1, 70),
    st.integers(1, 8),
    st.integers(1, 4),
    st.sets(st.sampled_from([(0, -1), (0, 1), (1, -1), (1, 1)])),
)
def test_a_schedule_never_reads_a_level_too_early_or_too_late(planes, rows, steps, threads, faces):
    """Each cell counts its steps. With two levels in memory, a neighbour may be one step ahead, and never behind."""
    grid = hpckit.Grid((planes, rows, 700), (REACH, REACH, 0))
    block = Block(0, (0, 0, 0), tuple(slice(0, n) for n in grid.shape), dict.fromkeys(faces, 1))
    cores = [hpckit.Subdomain(grid, block, None).core(depth) for depth in range(steps + 1)]
    taken = np.zeros((planes, rows), int)
    for number, part in enumerate(tiling.schedule(cores, threads)):
        for phase, has_halo in [*((p, False) for p in part.during), *((p, True) for p in part.after)]:
            before = taken.copy()
            for tiles in phase:
                own = before.copy()  # a thread cannot count on the others
                for step, top, bottom, front, back in tiles:
                    (z, y), reach = cores[1][:2], lambda low, high: slice(max(low - REACH, 0), high + REACH)
                    inside = z.start <= top and bottom <= z.stop and y.start <= front and back <= y.stop
                    assert (inside or (has_halo and step == number)) and (own[top:bottom, front:back] == step).all()
                    assert (
                        own[reach(top, bottom), front:back].min() == own[top:bottom, reach(front, back)].min() == step
                    )
                    own[top:bottom, front:back] += 1
                taken += own - before
    assert (taken == steps).all()


SPLIT = {
    "grid": 25, "timesteps": 60, "snapshots": 7, "free_surface": True,
    "sources": [[130, 1500, 1540], {"at": [1570, 1580, 900], "delay": 0.1, "amplitude": -2}],
    "receivers": {"from": [30, 0, 3000], "to": [3000, 3000, 0], "count": 19},
}  # fmt: skip


@pytest.mark.parametrize("count", [2, 3, 4, 7, 8])
def test_any_split_gives_the_same_bits(shoot, on, count):
    # On 7 workers the last block is one plane, thinner than the halo.
    alone = shoot("rough", **SPLIT)
    assert abs(alone.seismogram).max("sample").min() > 0
    xr.testing.assert_identical(shoot("rough", ctx=hpckit.Context(client=on(count)), **SPLIT), alone)


@settings(max_examples=25)
@given(st.integers(8, 70), st.sampled_from([1, 9, 26, 50]), st.integers(2, 9), st.integers(1, 8), st.booleans())
def test_deep_halos_change_no_bit(planes, rows, ranks, interval, share):
    shape = (planes, rows, 21)
    np.testing.assert_array_equal(stepped(shape, 18, False, ranks, interval, share), stepped(shape, 18, False))


def test_a_shot_with_deep_halos_and_a_pause_gives_the_same_bits(shoot, on, tmp_path, capsys):
    deep = {**SPLIT, "exchange_every": 5}
    with pytest.raises(Paused):
        shoot("rough", ctx=Hurried(client=on(2), _checkpoints=tmp_path / "saved"), **deep)
    resumed = shoot("rough", ctx=hpckit.Context(client=on(4), _checkpoints=tmp_path / "saved"), **deep)
    assert "exchanged every 3 steps" in capsys.readouterr().out  # the blocks are 12 cells thick
    xr.testing.assert_identical(resumed, shoot("rough", **SPLIT))


@pytest.mark.parametrize(
    ("shape", "speeds", "deep"),
    [((1024,) * 3, exchange.GPU, False), ((96,) * 3, exchange.GPU, True), ((2000, 1, 4000), exchange.GPU, True),
     ((256,) * 3, exchange.CPU, False), ((400, 1, 400), exchange.CPU, True)],
)  # fmt: skip
def test_halos_are_deep_only_where_faces_are_small(shape, speeds, deep):
    grid = hpckit.Grid(shape, (4, 4 * (shape[1] > 1), 0), corners=False, whole=(2,))
    assert (exchange.best_interval(cut(grid, [("here",)] * 4).blocks, speeds) > 1) == deep
    assert exchange.best_interval(cut(grid, [("here",)]).blocks, speeds) == 1


def test_a_section_splits_too(shoot, on):
    shot = {"spacing": 10, "size": [500, 300], "absorbing": 9, "snapshots": 3, "timesteps": 90}
    xr.testing.assert_identical(shoot(2, ctx=hpckit.Context(client=on(3)), **shot), shoot(2, **shot))


def test_a_paused_simulation_goes_on_to_the_same_bits_on_other_workers(shoot, on, tmp_path):
    for count in (4, 0, 7):
        with pytest.raises(Paused):
            shoot("rough", ctx=Hurried(client=on(count), _checkpoints=tmp_path / "saved"), **SPLIT)
        assert not (tmp_path / "f.zarr").exists()
    resumed = shoot("rough", ctx=hpckit.Context(client=on(2), _checkpoints=tmp_path / "saved"), **SPLIT)
    xr.testing.assert_identical(resumed, shoot("rough", **SPLIT))


def test_the_workflow_gives_the_same_bits_as_a_call_by_hand(local, tmp_path):
    status = local.json(
        "submit", REPOSITORY / "workflows/wave.yaml", "-p", "grid=25", "-p", "timesteps=8", "-p", "gpus=3"
    )
    simulate(only(status, "model")["outputs"]["store"], str(tmp_path / "one.zarr"), grid=25, timesteps=8)
    paths = (tmp_path / "one.zarr", only(status, "simulate")["outputs"]["field"])
    assert only(status, "simulate")["value"]["workers"] == 3 and only(status, "render")["value"]["frames"] == 8
    xr.testing.assert_identical(*(xr.open_zarr(path, chunks=None) for path in paths))
    assert "no GPU here" in local.hpckit("logs", "simulate").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frequency": 30}, r"too coarse for 30 Hz.* 2\.8 cells.*\n.*cells of 8\.33 m"), ({"dt": 0.01}, "unstable"),
     ({"grid": 20000}, r"need [\d.]+ TiB each, and one on \S+ has"), ({"spacing": 10}, "do not give its size"),
     ({"spacing": 10, "size": [100, 100]}, r"as \[z, y, x\]"), ({"size": [1, 1, 1]}, "Give `spacing` too"),
     ({"spacing": 50, "size": [100] * 3}, "hardly any cells"), ({"spacing": float("nan")}, "spacing is nan"),
     ({"sources": [[1, 2, 3], [1, 2, 4000]]}, r"sources\[1\]: x = 4000 m is outside"), ({"depth": 7}, "7 km down"),
     ({"sources": {"at": [1, 2, 3], "strength": 1}}, "amplitude, delay"), ({"receivers": [[1, 2]]}, "in metres"),
     ({"receivers": {"from": [1, 2, 3]}}, "from, to, count"), ({"snapshots": 0}, "nothing would be kept"),
     ({"free_surface": True, "depth": 0}, "on the free surface"), ({"absorbing": 64}, "fill a grid of 128"),
     ({"duration": 1e9}, "samples"), ({"grid": 10**7}, "no machine"),
     ({"timesteps": 0}, "timesteps is 0"), ({"exchange_every": 0}, "exchange_every is 0"), ({"free_surface": "no"}, "true or false"), ({"absorbing": 2.5}, "whole")],
)  # fmt: skip
def test_a_bad_shot_is_refused_before_any_work(shoot, tmp_path, options, message):
    with pytest.raises(hpckit.InputError, match=message):
        shoot(3, **{"snapshots": 1, **options})
    assert not list(tmp_path.iterdir())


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
    cube = model.sample(at := [np.linspace(0, 1, 11)] * 3)
    assert model.extent == 10_000
    np.testing.assert_allclose(
        cube[:, 0, 0], [1000, 1250, 1500, 1750, 5000, 6000, 7000, 8000, 9000, 10000, 11000], rtol=1e-6
    )
    np.testing.assert_allclose(cube[0, 5], np.linspace(1000, 2000, 11), rtol=1e-6)
    np.testing.assert_array_equal(model.sample([at[0][3:6], *at[1:]]), cube[3:6])


def test_a_model_of_unsigned_bytes_in_a_signed_type_keeps_its_velocities(tmp_path):
    packed = np.array([[0, 100], [200, 250]], "u1").view("i1")
    attrs = {"_Unsigned": "true", "scale_factor": 10.0, "add_offset": 1500.0}
    model = open_model(model_from(tmp_path, xr.Dataset({"vp": (("z", "x"), packed, attrs)})))
    assert (model.slowest, model.fastest) == (1500, 4000)


def test_a_section_is_extruded(tmp_path):
    cube = open_model(model_from(tmp_path, np.array([[1500, 2500], [3500, 4500]], "i2"))).sample(
        [np.linspace(0, 1, 3)] * 3
    )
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


def mantle(depth_attrs, velocity_attrs, depths=(0.0, 2732.0)):
    velocity = (("depth", "x"), [[8.0, 8.0], [13.0, 13.0]], velocity_attrs)
    return xr.Dataset({"vp": velocity}, {"depth": ("depth", list(depths), depth_attrs)})


@pytest.mark.parametrize("attrs", [{"units": "km downward"}, {"units": "hPa"}, {}])
def test_a_depth_in_no_known_unit_is_refused_until_it_is_stated(tmp_path, attrs, capsys):
    model, out = model_from(tmp_path, mantle(attrs, {"units": "km.s-1"})), str(tmp_path / "f.zarr")
    assert "warning: the coordinate depth" in capsys.readouterr().out
    with pytest.raises(hpckit.InputError, match=r"(?s)the coordinate depth.*`units`, as in depth=km"):
        simulate(model, out)
    with pytest.raises(hpckit.InputError, match="do not give its size: the coordinate depth"):
        simulate(model, out, spacing=1e5)
    small = {"timesteps": 1, "snapshots": 1, "device": "cpu"}
    assert simulate(model, out, grid=17, units="depth=km", **small)["spacing"] == 2732e3 / 16
    assert "keeps its depth but not its width" in capsys.readouterr().out
    assert simulate(model, out, spacing=10, size=[200, 200], **small)["spacing"] == 10


def test_a_velocity_is_read_in_its_own_unit(tmp_path):
    model = model_from(tmp_path, mantle({"units": "Kilometers", "scale_factor": 0.5}, {"units": "km/h"}))
    assert (open_model(model).extent, open_model(model).slowest) == (1366e3, pytest.approx(8 / 3.6))
    assert open_model(model, units={"vp": "ft/s"}).slowest == pytest.approx(8 * 0.3048)
    with pytest.raises(hpckit.InputError, match="Did you mean 'depth'"):
        open_model(model, units="dept=km")
    with pytest.raises(hpckit.InputError, match=r"(?s)vp: '%' is not a known unit of speed.*vp=km/s"):
        open_model(model, units="vp=%")
