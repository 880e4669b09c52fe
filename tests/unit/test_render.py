import json
import math
import shutil

import av
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import map_coordinates

import hpckit
from hpckit.apps.render import bricks, encode_frames, render_movie
from hpckit.apps.render.camera import Camera, make_paint
from hpckit.apps.render.canvas import Ground
from hpckit.apps.render.field import open_field
from hpckit.apps.render.on_cpu import CpuCanvas
from hpckit.apps.render.selection import View, select
from hpckit.apps.render.transfer import choose_ranges, colour_map, following, make_table, opacity_curve, summarise
from hpckit.apps.render.volume import make_volume
from hpckit.shim.context import Paused
from tests.domains import Hurried

Z, Y, X = np.ix_(*(np.linspace(-1, 1, length, dtype="f4") for length in (30, 34, 41)))
RADIUS = np.sqrt(Z**2 + Y**2 + X**2)
#: A shell that grows and fades, warm outside and cold inside.
WAVE = np.array([(RADIUS - r) / r * np.exp(-(((RADIUS - r) / 0.1) ** 2)) for r in (0.2, 0.4, 0.6, 0.8)], "f4")
TABLE = make_table(colour_map("signed", True), opacity_curve("signed", -1, 1), 0.004)


def stored(folder, data):
    """As another program would write it."""
    if isinstance(data, np.ndarray):
        zarr.create_array(folder / "in.zarr", data=data, overwrite=True)
    else:
        data.to_zarr(folder / "in.zarr", zarr_format=2, consolidated=False, mode="w")
    return str(folder / "in.zarr")


def open_volume(store):
    field = open_field(store, None)
    return make_volume(field, select(field, View.VOLUME))


def pictures(result):
    return np.array([np.asarray(Image.open(f"{result['folder']}/{n:05}.png")) for n in range(result["frames"])], int)


@pytest.fixture
def render(tmp_path):
    def render(data, **options):
        store = data if isinstance(data, str) else stored(tmp_path, data)
        return render_movie(store, str(tmp_path / "out.mp4"), **{"size": 96, "device": "cpu", **options})

    return render


def march(volume, camera, shaded=False, room=10**9, threads=1):
    rays, paint = camera.rays(), make_paint(camera, (-0.1, 0.1), shaded)
    ground = Ground(
        np.zeros((*camera.picture, 3), "f4"), np.full(camera.picture, np.inf, "f4"), np.zeros(camera.picture, "u1")
    )
    canvas = CpuCanvas(rays, paint, TABLE, ground, threads)
    for own in bricks.front_to_back(bricks.split(volume.shape, room), rays.step):
        canvas.add(volume[bricks.with_margin(own, volume.shape)], own, volume.shape)
    return canvas.gathered()


cameras = st.builds(
    lambda azimuth, elevation, tall: Camera(RADIUS.shape, (tall, 1, 1), (21, 27), 2.5, azimuth, elevation, 0.7),
    st.sampled_from([0, 90, 180]) | st.floats(0, 360),
    st.sampled_from([0, 90, -90]) | st.floats(-90, 90),
    st.sampled_from([1, 0.5, 2.5]),
)


@settings(max_examples=15)
@given(cameras, st.booleans())
def test_the_marcher_agrees_with_a_plain_one_that_skips_nothing(camera, shaded):
    def sample(points):
        return map_coordinates(WAVE[3], points, order=1, mode="nearest", output=float)

    def light(points):
        paint, halves = make_paint(camera, (-0.1, 0.1), True), np.eye(3)[..., None, None] / 2
        slope = np.dstack([sample(points + half) - sample(points - half) for half in halves]) * paint.slope
        facing = (abs(slope @ paint.lamp) + 0.05) / (np.linalg.norm(slope, axis=-1) + 0.05)
        return 0.5 + 0.6 * facing[..., None] if shaded else 1

    rays, (rows, columns) = camera.rays(), np.indices(camera.picture)[..., None]
    origins, step = rays.corner + rows * rays.down + columns * rays.right, np.array(rays.step, float)
    walls = np.array([-origins / step, (camera.corner - origins) / step])
    enter, leave, wanted = (
        walls.min(axis=0).max(axis=-1),
        walls.max(axis=0).min(axis=-1),
        np.zeros((*camera.picture, 4)),
    )
    for number in np.arange(0.5, 150):
        points = np.moveaxis(origins + (enter + number)[..., None] * step, -1, 0)
        values = sample(points)
        own = TABLE[np.rint(np.interp(values, (-0.1, 0.1), (0, 1023))).astype(int)]
        weight = (1 - wanted[..., 3]) * own[..., 3] * (enter + number < leave) * (wanted[..., 3] < 127 / 128)
        wanted += weight[..., None] * np.dstack([own[..., :3] * light(points), np.ones(camera.picture)])
    found = march(WAVE[3], camera, shaded)
    assert wanted[..., 3].max() > 0.2
    np.testing.assert_allclose(np.dstack([*found[:3], 1 - found[3]]), wanted, atol=2e-3)


@settings(max_examples=25)
@given(cameras, st.sampled_from([3000, 9000, 30000]), st.integers(1, 3))
def test_bricks_and_threads_change_no_bit(camera, room, threads):
    volume = np.where(X * Y > 0.5, np.nan, WAVE[3] + 0.02 * Z)
    np.testing.assert_array_equal(march(volume, camera, True, room, threads), march(volume, camera, True))


def test_the_movie_shows_a_growing_wavefront_and_plays_in_a_browser(render):
    result = render(WAVE, size=[128, 96], labels=False)
    with av.open(result["movie"]) as movie:
        assert (movie.streams.video[0].codec_context.name, movie.streams.video[0].pix_fmt) == ("h264", "yuv420p")
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in movie.decode(video=0)], int)
    with open(result["movie"], "rb") as file:
        assert 0 < (content := file.read()).index(b"moov") < content.index(b"mdat")
    widths = [np.ptp(np.nonzero(frame[..., 0] - frame[..., 2] > 60)[1]) for frame in frames]
    assert frames.shape == (4, 96, 128, 3) and (np.diff(widths) > 0).all() and abs(frames - pictures(result)).mean() < 3


def test_a_volume_larger_than_the_memory_gives_the_same_frames(render, tmp_path, monkeypatch):
    store, look = stored(tmp_path, WAVE), {"slices": "x=0.2", "cut": "y", "orbit": 300}
    whole = pictures(render(store, **look))
    read, largest = zarr.Array.__getitem__, []
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda *given: largest.append((part := read(*given)).size) or part)
    pieces = render(store, frames=str(tmp_path / "pieces"), memory="300K", **look)
    assert pieces["bricks"] > 4 and max(largest) < WAVE[0].size / 3
    np.testing.assert_array_equal(pictures(pieces), whole)


def test_frames_spread_over_workers_and_only_missing_ones_are_drawn_again(render, on, tmp_path):
    store = stored(tmp_path, WAVE)
    with pytest.raises(Paused):
        render(store, count=24, ctx=Hurried())
    kept = {file: file.stat().st_mtime_ns for file in tmp_path.glob("out.frames/*.png")}
    assert 0 < len(kept) < 24 and not list(tmp_path.glob("*out.mp4*"))
    resumed = render(store, count=24, ctx=hpckit.Context(client=on(8)))
    assert resumed["rendered"] == 24 - len(kept) and kept == {file: file.stat().st_mtime_ns for file in kept}
    np.testing.assert_array_equal(pictures(resumed), pictures(render(store, count=24, frames=str(tmp_path / "anew"))))
    assert render(store, count=24, fps=5)["rendered"] == 0
    assert render(store, count=2)["rendered"] == len(list(tmp_path.glob("out.frames/*.png"))) == 2
    assert render(-WAVE, count=2)["rendered"] == 2


def test_a_copy_of_the_frames_is_kept_by_a_later_release_too(render, tmp_path, monkeypatch):
    store = stored(tmp_path, WAVE)
    shutil.copytree(render(store)["folder"], tmp_path / "copy")
    (tmp_path / "copy/00002.png").unlink()
    monkeypatch.setattr(hpckit, "__version__", "99.0")
    assert render(store, frames=str(tmp_path / "copy"))["rendered"] == 1


def test_someone_elses_pictures_are_not_overwritten(render, tmp_path):
    (tmp_path / "00001.png").write_text("mine")
    with pytest.raises(hpckit.InputError, match="did not render"):
        render(WAVE, frames=str(tmp_path))
    assert (tmp_path / "00001.png").read_text() == "mine"


def test_a_3d_array_is_orbited_with_z_down_and_x_to_the_right(render):
    spot = np.exp(-40 * ((Z + 0.6) ** 2 + Y**2 + (X - 0.6) ** 2))
    frames = pictures(render(spot, azimuth=90, elevation=0, count=4, colors=["red", "red"], labels=False))
    rows, columns = np.transpose([np.mean(np.nonzero(f[..., 0] - f[..., 1] > 30), axis=1) - 47.5 for f in frames])
    assert (rows < -10).all() and columns[0] > 10 and columns[2] < -10 and abs(columns[1::2]).max() < 1


def test_a_slice_has_the_colours_of_the_bar_and_hides_what_is_behind_it(render):
    volume = np.broadcast_to(np.where(Y < -0.3, 1, (X + 1) / 4), RADIUS.shape)
    look = {"azimuth": 90, "elevation": 0, "orbit": 0, "colors": "gray", "range": [0, 1], "labels": False}
    (frame,) = pictures(render(volume, opacity=[[0.9, 0], [1, 5]], slices=["y"], **look))
    np.testing.assert_allclose(frame[48, 6:90, 0], 255 / 2 * (0.5 + (np.arange(6, 90) - 47.5) / (0.94 * 96)), atol=2)
    assert pictures(render(volume, opacity=[[0.9, 0], [1, 5]], shading=False, **look))[0, 48, 10:80].min() > 220


def test_shading_and_labels_show_and_can_be_turned_off(render):
    plain, shaded, labelled = (
        pictures(render(WAVE[3], orbit=0, size=200, shading=shading, labels=labels))[0]
        for shading, labels in ((False, False), (True, False), (False, True))
    )
    assert abs(shaded - plain).max() > 30
    bar = labelled[190, 50:150]
    assert bar[0, 2] > bar[0, 0] + 80 and bar[-1, 0] > bar[-1, 2] + 80


def test_coordinates_give_the_proportions_the_direction_and_the_captions(tmp_path):
    axes = {"height": [0.0, 10, 20], "y": [0, 5], "x": [0, 5, 10, 15]}
    data = xr.Dataset(
        {"t": (("time", *axes), np.arange(48.0).reshape(2, 3, 2, 4), {"units": "K"})},
        {"time": ("time", [0.5, 0.525], {"units": "s"}), **{k: (k, v, {"units": "m"}) for k, v in axes.items()}},
    )
    data.t[0, 2, 0, 1] = np.nan
    data.t.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -99}
    volume = open_volume(stored(tmp_path, data))
    assert (volume.spacing, volume.title, volume.captions) == ((2, 1, 1), "t (K)", ("t = 0.500 s", "t = 0.525 s"))
    np.testing.assert_array_equal(volume.read(0, np.s_[0:2, 0:1, 0:2]), [[[16, np.nan]], [[8, 9]]])


def test_unsigned_bytes_in_a_signed_type_are_shown_as_unsigned(tmp_path):
    counts = np.array([[[1, 127], [128, 255]]] * 2, "u1").view("i1")
    zarr.create_array(tmp_path / "in.zarr", data=counts, attributes={"_Unsigned": "true", "_FillValue": -1})
    volume = open_volume(str(tmp_path / "in.zarr"))
    np.testing.assert_array_equal(volume.read(0, np.s_[0:1, 0:2, 0:2]), [[[1, 127], [128, np.nan]]])


@pytest.mark.parametrize(
    "data",
    [RADIUS < 0.5, (100 * RADIUS).astype("u1"), np.ones((1, 1, 1)), WAVE[2:, :, 17:18], 1e-20 * WAVE[3], 1e9 + 1e5 * RADIUS.astype("f8"),
     np.where(RADIUS < 0.3, np.inf, np.where(RADIUS > 0.9, np.nan, RADIUS))],
)  # fmt: skip
def test_any_array_of_numbers_gives_a_picture(render, data):
    frames = pictures(render(data, count=2, labels=False))
    assert (np.ptp(frames, axis=-1) > 60).sum() > 100


def test_the_automatic_range_ignores_outliers_and_finds_what_is_small():
    def chosen(*snapshots):
        return choose_ranges([summarise(np.ravel(snapshot)) for snapshot in snapshots], "auto")

    noise = np.random.default_rng(0).uniform(280, 300, 50_000)
    np.testing.assert_allclose(chosen(np.append(noise, 1e20))[0], (280, 300), atol=0.5)
    np.testing.assert_allclose(chosen(np.append(np.zeros(50_000), np.linspace(1, 5, 40)))[0], (0, 5), atol=0.1)
    signed = noise - 290
    assert len(set(chosen(signed, 2 * signed))) == 1 and math.isclose(chosen(signed)[0][0], -9.7, abs_tol=0.1)
    assert len(set(chosen(*(signed / age for age in range(1, 12))))) == 11


def test_what_is_left_after_the_wave_is_not_blown_up():
    ranges = [1 / age for age in range(1, 9)] + [1e-6]
    assert following(ranges)[:8] == ranges[:8] and following(ranges)[8] > 0.01


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [(WAVE[0, 0, 0], {}, "two axes or more"), (WAVE * np.nan, {}, "no finite value"), (WAVE.astype("c8"), {}, "real numbers"),
     (xr.Dataset(dict.fromkeys("uv", (("a", "b", "c"), RADIUS))), {}, "one of: u, v"),
     (xr.Dataset({"speed": (("a", "b", "c"), RADIUS)}), {"variable": "sped"}, "Did you mean 'speed'"),
     *((RADIUS, {name: value}, name) for name, value in {
         "size": 33, "fps": 0, "colors": "virdis", "opacity": [[1, 0], [0, 1]], "range": [1, 1], "zoom": 0, "elevation": 100,
         "slices": "w=2", "cut": "q", "count": 0, "memory": "much", "aspect": [1, 2], "backdrop": "rock", "orbit": "yes",
     }.items())],
)  # fmt: skip
def test_bad_input_is_refused_before_anything_is_written(render, tmp_path, data, options, message):
    with pytest.raises(hpckit.InputError, match=message):
        render(data, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]


def test_frames_of_an_odd_size_are_encoded_and_of_mixed_sizes_refused(tmp_path):
    for side in (33, 40):
        Image.new("L", (side, 17), 200).save(tmp_path / f"{side}.png")
    assert encode_frames([tmp_path / "33.png"] * 3, tmp_path / "m.mp4") == 3
    with pytest.raises(hpckit.InputError, match=r"40\.png: this frame's size"):
        encode_frames(sorted(tmp_path.glob("*.png")), tmp_path / "m.mp4")
    with av.open(tmp_path / "m.mp4") as movie:
        assert [(frame.width, frame.height) for frame in movie.decode(video=0)] == [(34, 18)] * 3


def test_the_command_renders_a_store_and_explains_a_mistake(local):
    np.save(f"{local.dir}/wave.npy", WAVE)
    assert "hpckit stage" in local.hpckit("render", "wave.npy", check=2).stderr
    assert "not from a URL" in local.hpckit("render", "memory://wave.zarr", check=2).stderr
    hpckit.stage(f"{local.dir}/wave.npy", f"{local.dir}/wave.zarr")
    flags = (
        "--size 64x48 --range -0.1,0.1 --opacity -0.1:1,0:0,0.1:1 --colors navy,#ffcc00 --slice z=0.7 --aspect 1,2,2"
    )
    result = json.loads(local.hpckit("render", "wave.zarr", "--json", *flags.split()).stdout)
    assert result["movie"] == f"{local.dir}/wave.mp4" and pictures(result).shape == (4, 48, 64, 3)
    assert "--range: '1;2' cannot be read" in local.hpckit("render", "wave.zarr", "--range", "1;2", check=2).stderr
