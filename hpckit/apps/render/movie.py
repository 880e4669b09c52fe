"""From the arguments of `render_movie` to a movie of a map or of a volume."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import hpckit
from hpckit.apps import need
from hpckit.apps.arrays import Units
from hpckit.apps.device import choose_device, cpu_threads, own_context
from hpckit.apps.render import bricks, sheet
from hpckit.apps.render.encoding import check_fps
from hpckit.apps.render.field import Field, open_field
from hpckit.apps.render.folder import Folder, Spans
from hpckit.apps.render.proportions import volume_scale
from hpckit.apps.render.selection import Selection, View, captions, in_words, parse_view, select
from hpckit.apps.render.shooting import Movie, shoot, summarise_all
from hpckit.apps.render.style import Style, numbers
from hpckit.apps.render.transfer import Summary, choose_ranges
from hpckit.apps.render.volume import Volume, make_volume, open_backdrop

#: `hpckit plan` reads this, and warns of AMD GPUs.
HPCKIT_NVIDIA_ONLY = ["render_movie"]

#: While a brick is read: its stored chunks, their values unpacked, and a copy in the order of the picture.
BYTES_PER_CELL = 24
#: Frames of an orbit around an array that has only one snapshot.
_TURNTABLE = 48
_VOLUME_SIZE = 512
_MOST_FRAMES = 100_000
#: The most frames of a batch. A warning of the time limit is heeded between two batches.
_LONGEST_BATCH = 32
#: Frames that a process with a GPU draws at once: one for each CPU, within these bounds.
_IN_FLIGHT = (2, 16)
#: On a GPU: a brick with its maps, and the ground, the rays' colours and the picture.
_GPU_BYTES_PER_CELL, _GPU_BYTES_PER_PIXEL = 5, 36
_LEAST_MEMORY = 16 * 2**20
#: The last release that changed how a frame looks. Frames of earlier ones are drawn again.
_LOOK = "0.1.0"


def render_movie(
    field: str,
    out: str,
    frames: str | None = None,
    variable: str | None = None,
    backdrop: str | None = "velocity",
    size: int | Sequence[int] | None = None,
    fps: int = 12,
    ctx: hpckit.Context | None = None,
    *,
    colors: Any = "auto",
    opacity: Any = "auto",
    density: float = 1,
    range: Any = "auto",
    shading: bool = True,
    azimuth: float = 62,
    elevation: float = 24,
    orbit: float | None = None,
    zoom: float = 1,
    aspect: Sequence[float] | None = None,
    slices: Any = None,
    cut: str | None = None,
    labels: bool = True,
    count: int | None = None,
    memory: int | str | None = None,
    device: str = "auto",
    view: str = "auto",
    over: str | None = None,
    at: Any = None,
    index: Any = None,
    axes: bool = False,
    units: Units = None,
) -> dict[str, Any]:
    """Render an array of the store `field`, as a map or as a volume, to PNG files in `frames` and to the MP4 `out`.

    Frames that an earlier call left are kept if they are of the same data and settings.
    docs/reference/rendering.md has the rest.
    """
    need("av", "PIL", "matplotlib")
    is_step = ctx is not None and "HPCKIT_TASK_DIR" in os.environ
    ctx = ctx or own_context()
    check_fps(fps)
    if count is not None and not (isinstance(count, int) and 1 <= count <= _MOST_FRAMES):
        raise hpckit.InputError(f"count is {count!r}", f"Give a number of frames, from 1 to {_MOST_FRAMES:,}.")
    if Path(out).suffix.lower() != ".mp4" or Path(out).is_dir():
        raise hpckit.InputError("a movie is an MP4 file", "Give a name that ends in .mp4.", out)
    if not isinstance(axes, bool):
        raise hpckit.InputError(f"axes is {axes!r}", "Give true or false.")
    for_volumes = {
        "opacity": opacity != "auto",
        "density": density != 1,
        "azimuth": azimuth != 62,
        "elevation": elevation != 24,
        "orbit": orbit is not None,
        "zoom": zoom != 1,
        "aspect": numbers(aspect, 3),
        "slices": bool(slices),
        "cut": cut is not None,
        "backdrop": backdrop not in (None, "velocity"),
    }
    array = open_field(field, variable, units)
    selection = select(array, _view(view, [name for name, given in for_volumes.items() if given]), over, at, index)
    print(in_words(array, selection))
    snapshots = 1 if selection.over is None else array.axes[selection.over].length
    if snapshots > _MOST_FRAMES and count is None:
        raise hpckit.InputError(f"there are {snapshots:,} snapshots", f"Give a count of at most {_MOST_FRAMES:,}.")
    style = Style(
        _VOLUME_SIZE if size is None else size,
        colors, opacity, density, range, shading, azimuth, elevation, orbit or 0, zoom, None, slices, cut, labels,
    )  # fmt: skip
    is_map = len(selection.shown) == 2
    if is_map:
        style = replace(style, size=size or sheet.WIDTH, range="fixed" if range == "auto" else range)
        page = sheet.lay_out(array, selection, style, aspect, fit_height=size is None)
        movie = _map_movie(ctx, array, selection, style, page, count or snapshots, memory, device)
    else:
        if orbit is None:
            orbit = 360 if snapshots == 1 else 0
        style = replace(style, orbit=orbit, aspect=aspect)
        count = count or (_TURNTABLE if snapshots == 1 and orbit else snapshots)
        movie = _volume_movie(ctx, array, selection, style, backdrop, axes, count, memory, device)

    identity = hashlib.sha256(repr(movie.settings).encode()).hexdigest()
    folder = Folder(Path(frames or Path(out).with_suffix(".frames")).absolute(), identity)
    if (spans := folder.spans()) is None:
        folder.begin(spans := _spans(ctx, movie, style, array))
    if is_step:
        # An attempt starts with its outputs removed, unless the one before left something here.
        (ctx.checkpoint_dir / "frames").touch()
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    try:
        rendered, workers = shoot(ctx, movie, folder, spans, out, fps)
    finally:
        if movie.cuda:
            _on_each_worker(ctx, _release_gpu)
    print(_summing_up(movie, rendered, workers))
    return {
        "frames": movie.frames,
        "rendered": rendered,
        "workers": workers,
        "bricks": movie.bricks,
        "movie": os.path.abspath(out),
        "folder": str(folder.path),
        "device": "cuda" if movie.cuda else "cpu",
        "view": "map" if is_map else "volume",
    }


def _view(given: str, for_volumes: Sequence[str]) -> View:
    """An option that only a volume has asks for one."""
    view = parse_view(given)
    if for_volumes and view is View.MAP:
        raise hpckit.InputError(f"{for_volumes[0]} is for a volume, and this is a map", "Leave it out.")
    return View.VOLUME if for_volumes else view


def _map_movie(
    ctx: hpckit.Context,
    field: Field,
    selection: Selection,
    style: Style,
    page: sheet.Sheet,
    count: int,
    memory: int | str | None,
    device: str,
) -> Movie:
    from hpckit.apps.render.maps import Map

    if device not in ("auto", "cpu"):
        raise hpckit.InputError(f"device is {device!r}, and a map is drawn on the CPU", "Leave `device` out.")
    if ctx.gpu is not None:
        print("a map is drawn on the CPU, so the GPUs stay idle")
    for note in page.scale.notes:
        print(f"note: {note}")
    cells, pixels = _budget(ctx, memory) // BYTES_PER_CELL, 2 * page.width * page.height
    together = max(ctx.client.nthreads().values()) if ctx.client else max(min(cpu_threads(), cells // pixels), 1)
    room = cells // together
    chunks = field.array.chunks
    colors = style.colors if isinstance(style.colors, str) else tuple(map(_hashable, style.colors))
    painter = Map(selection, page, colors, tuple(chunks[number] for number in selection.shown), room // 2)
    texts = captions(field, selection)
    settings = (_LOOK, selection, field.stamp(), page, colors, style.range, texts, count)
    chunk = 1 if selection.over is None else chunks[selection.over]
    return Movie(painter, texts, count, settings, together, chunk, max(min(room // pixels, _LONGEST_BATCH), 1))


def _hashable(colour: Any) -> Any:
    return tuple(colour) if isinstance(colour, list) else colour


def _volume_movie(
    ctx: hpckit.Context,
    field: Field,
    selection: Selection,
    style: Style,
    backdrop: str | None,
    axes: bool,
    count: int,
    memory: int | str | None,
    device: str,
) -> Movie:
    from hpckit.apps.render.scene import Scene

    volume = make_volume(field, selection)
    walls = open_backdrop(field, volume, backdrop)
    choice = choose_device(device, ctx, "hpckit.apps.render.on_gpu")
    together, room = _share_out(ctx, volume, style, memory, choice.cuda)
    print(choice.why)
    scene = Scene(volume, walls, (0.0, 1.0), style, count, room, choice.cuda, together, axes)
    scale = volume_scale(volume.axes, scene.spacing)
    for note in scale.notes:
        print(f"note: {note}")
    scene = replace(scene, remark=scale.remark)
    if walls:
        scene = replace(scene, limits=choose_ranges([walls.summary(0, room) or Summary(0, 1, 1)], "fixed")[0])

    # What hpckit 0.1.0 did not have counts only where it is used, so that its frames are kept.
    settings: tuple[object, ...] = (_LOOK, volume, walls, style, count)
    if selection.held or selection.shown != tuple(range(field.array.ndim))[-3:]:
        settings += (selection,)
    if style.labels and scale.remark:
        settings += (scale.remark,)
    if axes:
        settings += tuple((axis.label, axis.ticks(8)) for axis in volume.axes)
    pieces = math.prod(map(len, bricks.split(volume.shape, room, volume.chunks)))
    movie = Movie(scene, volume.captions, count, settings, together, bricks=pieces, cuda=choice.cuda)
    if choice.cuda and ctx.client:
        return replace(movie, together=1, in_flight=together, chunk=len(volume.captions), batch=_LONGEST_BATCH)
    return movie


def _spans(ctx: hpckit.Context, movie: Movie, style: Style, field: Field) -> Spans:
    if not isinstance(style.range, str):
        return [(float(style.range[0]), float(style.range[1]))] * len(movie.captions)
    summaries = summarise_all(ctx, movie)
    if not any(summaries):
        raise hpckit.InputError(f"{field.title or 'the array'} holds no finite value", "Render another.", field.store)
    return choose_ranges(summaries, style.range)


def _summing_up(movie: Movie, rendered: int, workers: int) -> str:
    words = _plural(movie.frames, "frame")
    if rendered < movie.frames:
        words += f", {movie.frames - rendered:,} kept from before"
    if rendered:
        words += f", rendered on {_plural(workers, 'worker')}"
    if rendered and movie.bricks > 1:
        words += f" in {movie.bricks} bricks"
    return words


def _plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _budget(ctx: hpckit.Context, memory: int | str | None) -> int:
    """The bytes that each process may take for the volume."""
    free = hpckit.worker_memory(ctx)  # asked in any case, since it refuses a step that runs as ranks
    if memory is None:
        return max(free // 2, _LEAST_MEMORY)
    try:
        return hpckit.parse_size(memory)
    except ValueError as error:
        raise hpckit.InputError(f"got {memory!r}", f"Give {error}.", "memory") from None


def _share_out(
    ctx: hpckit.Context, volume: Volume, style: Style, memory: int | str | None, cuda: bool
) -> tuple[int, int]:
    """How many frames a process draws at once, and how many cells each of them may hold."""
    cells, whole = _budget(ctx, memory) // BYTES_PER_CELL, math.prod(volume.shape)
    if cuda:
        # The host's part of a frame takes far longer than the GPU's, so every CPU gets a frame.
        per_frame = _GPU_BYTES_PER_PIXEL * math.prod(style.picture) // _GPU_BYTES_PER_CELL
        cells = min(cells, min(_on_each_worker(ctx, _free_on_gpu)) // _GPU_BYTES_PER_CELL)
        wanted = min(*_on_each_worker(ctx, cpu_threads), cells // (whole + per_frame), _IN_FLIGHT[1])
        together = max(wanted, _IN_FLIGHT[0])
        return together, max(cells // together - per_frame, cells // together // 2)
    if ctx.client:
        together = max(ctx.client.nthreads().values())
    else:
        together = max(min(cpu_threads(), cells // whole), 1)
    return together, cells // together


def _on_each_worker(ctx: hpckit.Context, function: Callable[[], Any]) -> list[Any]:
    return list(ctx.client.run(function).values()) if ctx.client else [function()]


def _free_on_gpu() -> int:
    from hpckit.apps.gpu.context import free_memory

    return free_memory()


def _release_gpu() -> None:
    from hpckit.apps.render.on_gpu import release

    release()
