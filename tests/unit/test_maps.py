"""Movies of maps, the choice of their axes, and what a volume says of its proportions."""

import json

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import hpckit
from hpckit.apps.render import render_movie
from hpckit.apps.render.axis import Axis
from hpckit.apps.render.camera import Camera
from hpckit.apps.render.field import open_field
from hpckit.apps.render.overlay import draw_axes
from hpckit.apps.render.proportions import volume_scale, volume_spacing
from hpckit.apps.render.selection import View, captions, select
from hpckit.shim.context import Paused
from tests.domains import Hurried
from tests.unit.test_render import pictures, stored

#: With these, a pixel's grey is its cell's value.
BARE = {"labels": False, "colors": ["black", "white"], "range": [0, 255]}
GREYS = np.random.default_rng(0).permutation(240).reshape(5, 6, 8).astype("f4")
DAYS = ("time", np.arange(5), {"units": "days since 2000-02-27"})
LATITUDE = ("lat", np.arange(-25.0, 26, 10), {"units": "degrees_north"})
LONGITUDE = ("lon", np.arange(0.0, 71, 10), {"units": "degrees_east"})
WEATHER = xr.Dataset(
    {"t": (("time", "lat", "lon"), GREYS, {"units": "K"})}, {"time": DAYS, "lat": LATITUDE, "lon": LONGITUDE}
)


@pytest.fixture
def render(tmp_path):
    def render(data, **options):
        store = data if isinstance(data, str) else stored(tmp_path, data)
        return render_movie(store, str(tmp_path / "out.mp4"), **options)

    return render


def chosen(folder, data, view=View.AUTO, **options):
    """The names of the movie's axis and of the picture's, and the captions."""
    field = open_field(stored(folder, data), None)
    selection = select(field, view, **options)
    names = [field.axes[number].name for number in (selection.over, *selection.shown) if number is not None]
    return " ".join(names), captions(field, selection)


def blank(dims, **coordinates):
    return xr.Dataset({"v": (dims.split(), np.zeros([2] * len(dims.split())))}, coordinates)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.isel(lat=slice(None, None, -1), lon=slice(None, None, -1)),
        lambda data: data.transpose("lon", "lat", "time"),
        lambda data: data.assign_coords(lon=(data.lon + 330) % 360),
        lambda data: data.expand_dims(height=[2.0], axis=1),
    ],
)
def test_a_map_has_north_up_and_east_to_the_right_however_it_is_stored(render, change):
    result = render(change(WEATHER), size=[80, 60], **BARE)
    assert result["view"] == "map"
    np.testing.assert_array_equal(pictures(result)[..., 0], np.kron(GREYS[:, ::-1], np.ones((10, 10))))


def test_a_slice_has_depth_down_and_uneven_cells_at_their_true_size(render, capsys):
    depth = ("depth", [0.5, 1.5, 2.5, 5.5, 8.5], {"units": "km"})
    x = ("x", np.arange(8) * 2000, {"units": "m"})
    data = xr.Dataset({"v": (("depth", "y", "x"), GREYS)}, {"depth": depth, "y": np.arange(6) * 10, "x": x})
    (frame,) = pictures(render(data, at="y=31", size=[160, 100], **BARE))
    np.testing.assert_array_equal(frame[..., 0], GREYS[:, 3].repeat([10, 10, 20, 30, 30], 0).repeat(20, 1))
    assert "at y = 30" in (log := capsys.readouterr().out) and "not to scale" not in log
    render(data, index={"y": -1}, aspect=[1, 1])
    assert "not to scale: depth stretched 1.6 times" in capsys.readouterr().out


def test_a_curved_grid_is_drawn_by_index_with_north_up(render, capsys):
    latitude = (("y", "x"), np.add.outer(np.arange(6.0), np.arange(8) / 9), {"units": "degrees_north"})
    data = xr.Dataset({"v": (("y", "x"), GREYS[0])})
    image, curved = (
        pictures(render(one, size=[24, 18], **BARE))[0, ::3, ::3, 0] for one in (data, data.assign_coords(lat=latitude))
    )
    np.testing.assert_array_equal([image, curved], [GREYS[0], GREYS[0, ::-1]])
    assert "the grid is curved" in capsys.readouterr().out


def test_packed_values_are_unpacked_and_missing_ones_hatched(render):
    data = WEATHER.where(WEATHER.lat < 20)
    data.t[:, -1, :4], data.t.attrs["valid_max"] = 5000, 400
    data.t.encoding = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 100, "_FillValue": -999}
    frames = pictures(render(data, size=[80, 60], **BARE))[..., 0]
    np.testing.assert_array_equal(frames[:, 10::10, ::10], GREYS[:, 4::-1])
    assert all(np.ptp(cell) > 20 for cell in np.split(frames[0, :10], 8, axis=1))


def test_the_labels_say_what_is_shown_and_the_ticks_and_the_bar_match_the_map(render, monkeypatch):
    from matplotlib.backends.backend_agg import RendererAgg
    from PIL.ImageDraw import ImageDraw

    places, draw_text, write = {}, RendererAgg.draw_text, ImageDraw.text

    def drawn(renderer, gc, x, y, text, *rest, **options):
        places[text] = options["mtext"].get_window_extent(renderer).get_points().mean(axis=0)
        draw_text(renderer, gc, x, y, text, *rest, **options)

    written = []
    monkeypatch.setattr(RendererAgg, "draw_text", drawn)
    monkeypatch.setattr(ImageDraw, "text", lambda *given: written.append(given[2]) or write(*given))
    data = xr.full_like(WEATHER, 1000).where(WEATHER.lon < 70)
    data.t.loc[:, 15, 30] = 1600
    data.t.attrs["long_name"] = "Air temperature"
    frame = pictures(
        render(
            data.assign_coords(lat=data.lat.copy(data=data.lat.values - 5)), range=[1000, 2000], colors=["blue", "red"]
        )
    )[0]
    assert {"Air temperature", "2000-02-27", "2000-03-02", "missing"} <= set(written)
    assert {"lat (degrees_north)", "lon (degrees_east)", "t (K)"} <= set(places)
    on_map = frame[:, : int(places["70"][0])]
    rows, columns = np.nonzero((abs(on_map - [153, 0, 102]) < 2).all(axis=-1))
    assert abs(columns.mean() - places["30"][0]) < 3
    assert abs(len(frame) - rows.mean() - (places["0"][1] + np.ptp(rows))) < 4
    beside_the_bar = frame[round(len(frame) - places["1600"][1]), int(places["70"][0]) :]
    assert (abs(beside_the_bar - [153, 0, 102]) < 4).all(axis=-1).sum() > 10


@pytest.mark.parametrize(
    ("values", "attrs", "wanted"),
    [
        ([0, 2], {"units": "days since 2000-02-28"}, ("2000-02-28", "2000-03-01")),
        ([0, 2], {"units": "days since 2000-02-28", "calendar": "360_day"}, ("2000-02-28 (360_day)", "2000-02-30 (360_day)")),
        (np.array([0, 1 / 24], "f4"), {"units": "days since 1850-1-1"}, ("1850-01-01 00:00", "1850-01-01 01:00")),
        ([0, 0.25], {"units": "seconds since 2020-01-01 12:00"}, ("2020-01-01 12:00:00.000", "2020-01-01 12:00:00.250")),
        (np.array(["2024-05-01T06", "2024-05-02"], "M8[ns]"), {}, ("2024-05-01 06:00", "2024-05-02 00:00")),
        ([np.nan, 1], {"units": "days since 2000-01-01"}, ("no date", "2000-01-02")),
        ([0, 1], {"units": "months since 2000-01-01"}, ("t = 0 months since 2000-01-01", "t = 1 months since 2000-01-01")),
    ],
)  # fmt: skip
def test_each_frame_has_its_date_in_the_file_s_calendar(tmp_path, values, attrs, wanted):
    assert chosen(tmp_path, blank("time y x", time=("time", values, attrs)))[1] == wanted


def test_a_forecast_shows_the_time_that_it_is_for(tmp_path):
    start = np.array(["2024-01-01", "2024-01-02"], "M8[ns]")
    step = np.array([0, 6], "m8[h]").astype("m8[ns]")
    data = blank("time step y x", time=start, step=step, valid_time=(("time", "step"), np.add.outer(start, step)))
    axes, texts = chosen(tmp_path, data, at={"time": "2024-01-02"}, over="step")
    assert (axes, texts[1]) == ("step y x", "2024-01-02 06:00, step = 6 hours, 2024-01-02")
    assert chosen(tmp_path, data.isel(time=0, step=1)) == ("y x", ("2024-01-01 06:00",))


@pytest.mark.parametrize(
    ("data", "options", "wanted"),
    [
        (blank("a b"), {}, "a b"),
        (blank("a b c"), {"view": View.MAP}, "a b c"),
        (blank("a b c"), {"over": "c"}, "c a b"),
        (blank("time y x"), {"view": View.VOLUME}, "time y x"),
        (blank("month level y x"), {"index": "level=1"}, "month y x"),
        (blank("member time level y x"), {"index": ["member=0", "level=1"]}, "time y x"),
        (blank("time depth"), {}, "depth time"),
        (blank("x y z time", **{n: (n, [0, 1], {"axis": n.upper()}) for n in "xyz"}), {}, "time z y x"),
        (blank("il xl sample", sample=("sample", [0, 4], {"positive": "down"})), {}, "sample il xl"),
        (blank("band y x", band=["red", "nir"]), {"at": "band=nir"}, "y x"),
        (blank("y x").assign(bounds=(("y", "x", "n"), np.ones((2, 2, 4))), y=("y", [1, 2], {"bounds": "bounds"})), {}, "y x"),
    ],
)  # fmt: skip
def test_the_axes_get_their_parts(tmp_path, data, options, wanted):
    assert chosen(tmp_path, data, **options)[0] == wanted


@pytest.mark.slow
@settings(max_examples=30)
@given(st.tuples(*[st.integers(1, 50)] * 3), st.sampled_from(["10K", "200K", "1G"]), st.integers(1, 11))
def test_chunks_memory_and_batches_change_no_pixel(tmp_path_factory, chunks, memory, count):
    folder, values = tmp_path_factory.mktemp("map"), np.random.default_rng(1).integers(0, 255, (5, 48, 96), "u1")
    chunks = (chunks[0], chunks[1] + 10, chunks[2] + 20)
    zarr.create_array(folder / "a.zarr", data=values, chunks=chunks, dimension_names=("time", "y", "x"))
    result = render_movie(
        str(folder / "a.zarr"), str(folder / "a.mp4"), size=[32, 16], count=count, memory=memory, **BARE
    )
    np.testing.assert_array_equal(pictures(result)[..., 0], values[np.arange(count) * 5 // count, 1::3, 1::3])


def test_a_map_larger_than_the_memory_is_read_in_parts(render, tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "a.zarr", data=np.ones((400, 400), "f4"), chunks=(50, 50))
    read, sizes = zarr.Array.__getitem__, []
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda *given: sizes.append((part := read(*given)).size) or part)
    render(str(tmp_path / "a.zarr"), size=32, memory="1M", **BARE)
    assert 0 < max(sizes) < 2**20 / 24


@pytest.mark.slow
def test_maps_spread_over_workers_and_only_missing_ones_are_drawn_again(render, on, tmp_path):
    store, look = stored(tmp_path, WEATHER.chunk(time=1)), {"count": 20, "size": [200, 150]}
    with pytest.raises(Paused):
        render(store, ctx=Hurried(), **look)
    kept = len(list(tmp_path.glob("out.frames/*.png")))
    resumed = render(store, ctx=hpckit.Context(client=on(8)), **look)
    assert 0 < kept < 20 and resumed["rendered"] == 20 - kept
    np.testing.assert_array_equal(pictures(resumed), pictures(render(store, frames=str(tmp_path / "anew"), **look)))
    assert render(store, **look)["rendered"] == 0 and render(store, units="t=degC", **look)["rendered"] == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "lat=31"}, "does not reach 31.*from -25 to 25 degrees_north"),
        ({"at": "time=2001-01-01"}, "does not reach.*from 2000-02-27 to 2000-03-02"),
        ({"at": "time=soon"}, "no value of time"),
        ({"at": "level=1"}, "no axis 'level'.*time, lat, lon"),
        ({"at": "lat"}, "a name and a value"),
        ({"index": "lat=6"}, "from 0 to 5"),
        ({"index": "lat=0,lon=0"}, r"left to show are \(time\)"),
        ({"index": "lat=0", "over": "lat"}, "held at one place"),
        ({"view": "globe"}, "auto, map or volume"),
        ({"view": "map", "cut": "y"}, "cut is for a volume"),
        ({"aspect": [1, 0]}, "height, width"),
        ({"size": 32}, "no room"),
        ({"device": "cuda"}, "on the CPU"),
        ({"units": "x=km"}, "no variable 'x'"),
    ],
)
def test_a_bad_choice_is_refused_before_anything_is_written(render, tmp_path, options, message):
    with pytest.raises(hpckit.InputError, match=f"(?s){message}"):
        render(WEATHER, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]


@pytest.mark.slow
def test_the_command_draws_a_map_of_the_published_winds(local, shared):
    hpckit.stage(shared / "data/eraint_uvz.nc", f"{local.dir}/era.zarr", variables="u")
    done = local.hpckit("render", "era.zarr", "--at", "level=500", "--json")
    assert "map of (latitude, longitude), over month, at level = 500 millibars" in done.stderr
    frames = pictures(json.loads(done.stdout))
    assert frames.shape[::2] == (2, 960) and abs(frames[0] - frames[1]).max() > 100


def axes_in(*units, z=(0, 1, 2)):
    values = (np.array(z, float), np.arange(4.0), np.arange(5.0))
    return [Axis(name, len(v), v, {"units": unit}) for name, v, unit in zip("zyx", values, units, strict=True)]


@pytest.mark.parametrize(
    ("axes", "spacing", "remark", "note"),
    [
        (axes_in("km", "m", "metres"), (1000, 1, 1), "", ""),
        (axes_in("", "", ""), (1, 1, 1), "", "no units"),
        (axes_in("kilom", "m", "m"), (1, 1, 1), "not to scale", "z is in 'kilom', which is no known length"),
        (axes_in("km", "degrees_north", "degrees_east"), (1, 1, 1), "not to scale", "latitude and longitude"),
        (axes_in("m", "m", "m", z=(0, 1, 4)), (2, 1, 1), "not to scale: uneven z drawn evenly", "uneven z"),
        ([Axis("z", 2), Axis("y", 9), Axis("x", 9)], (2, 1, 1), "not to scale", "z stretched 2 times"),
    ],
)
def test_a_volume_keeps_its_proportions_or_says_that_it_does_not(axes, spacing, remark, note):
    scale = volume_scale(axes, volume_spacing(axes))
    assert (volume_spacing(axes), scale.remark, bool(scale.notes)) == (spacing, remark, bool(note))
    assert note in "".join(scale.notes)


def test_a_stretched_volume_says_so_on_its_frames_and_an_option_of_volumes_asks_for_one(render, capsys):
    data = WEATHER.rename(lat="y", lon="x").assign_coords(y=np.arange(6), x=np.arange(8), time=np.arange(5))
    look = {"orbit": 0, "size": 256, "device": "cpu", "units": "time=m,y=m,x=m"}
    true, stretched = (pictures(render(data, aspect=[z, 5, 7], **look))[0] for z in (4, 8))
    assert capsys.readouterr().out.count("not to scale") == 1
    assert true[:24].max() > 150 and true[16:24, :120].max() < 30 and stretched[16:24, :120].max() > 150
    assert abs(pictures(render(data, aspect=[4, 5, 7], axes=True, **look))[0] - true).max() > 100


@pytest.mark.parametrize("flipped", [False, True])
def test_a_volume_s_ticks_stand_at_their_cells(monkeypatch, flipped):
    from PIL.ImageDraw import ImageDraw

    places = {}
    monkeypatch.setattr(ImageDraw, "text", lambda _, place, text, *rest, **options: places.update({text: place}))
    z, x = Axis("z", 3, np.array([0.0, 10, 50])), Axis("x", 3, np.array([100.0, 200, 300]))
    camera = Camera((3, 3, 3), (1, 1, 1), (401, 401), 0.01, 90, 0, 1)
    draw_axes(np.zeros((401, 401, 3), "u1"), camera, (z, Axis("y", 3), x), (flipped, False, False))
    np.testing.assert_allclose(
        [places["10"][1], places["50"][1], places["300"][0]], [200, 100 if flipped else 300, 300]
    )
    assert places["10"][0] < 100 and places["300"][1] > 300
