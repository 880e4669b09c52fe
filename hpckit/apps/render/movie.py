"""Spreads a movie's frames over the workers, and encodes them."""

from __future__ import annotations

import hashlib
import io
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

import hpckit
from hpckit.apps import need
from hpckit.apps.device import choose_device, cpu_threads, own_context
from hpckit.apps.render import bricks
from hpckit.apps.render.encoding import check_fps, encode_frames
from hpckit.apps.render.folder import Folder, Spans, publish
from hpckit.apps.render.style import Style
from hpckit.apps.render.transfer import Summary, choose_ranges, summarise
from hpckit.apps.render.volume import Volume, open_backdrop, open_volume

if TYPE_CHECKING:
    from collections.abc import Generator

    from hpckit.apps.render.scene import Scene

R = TypeVar("R")

#: `hpckit plan` reads this, and warns of AMD GPUs.
HPCKIT_NVIDIA_ONLY = ["render_movie"]

#: While a brick is read: its stored chunks, their values unpacked, and a copy in the order of the picture.
BYTES_PER_CELL = 24
#: A snapshot's range is judged from about this many of its cells.
_SAMPLE = 2**19
#: Frames of an orbit around an array that has only one snapshot.
_TURNTABLE = 48
_MOST_FRAMES = 100_000
_LEAST_MEMORY = 16 * 2**20
#: The last release that changed how a frame looks. Frames of earlier ones are drawn again.
_LOOK = "0.1.0"


def render_movie(
    field: str,
    out: str,
    frames: str | None = None,
    variable: str | None = None,
    backdrop: str | None = "velocity",
    size: int | Sequence[int] = 512,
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
) -> dict[str, Any]:
    """Render a 3-D or 4-D array of the store `field` as PNG files in `frames`, and as the MP4 `out`.

    Frames that an earlier call left are kept if they are of the same data and settings. docs/rendering.md has the rest.
    """
    need("av", "PIL")
    from hpckit.apps.render.scene import Scene

    is_step = ctx is not None and "HPCKIT_TASK_DIR" in os.environ
    ctx = ctx or own_context()
    check_fps(fps)
    volume = open_volume(field, variable)
    snapshots = volume.snapshots or 1
    orbit = (360 if snapshots == 1 else 0) if orbit is None else orbit
    style = Style(
        size, colors, opacity, density, range, shading, azimuth, elevation, orbit, zoom, aspect, slices, cut, labels
    )
    count = (_TURNTABLE if snapshots == 1 and orbit else snapshots) if count is None else count
    if not isinstance(count, int) or not 1 <= count <= _MOST_FRAMES:
        raise hpckit.InputError(f"count is {count!r}", f"Give a number of frames, from 1 to {_MOST_FRAMES:,}.")
    if Path(out).suffix.lower() != ".mp4" or Path(out).is_dir():
        raise hpckit.InputError("a movie is an MP4 file", "Give a name that ends in .mp4.", out)
    walls = open_backdrop(volume, backdrop)
    choice = choose_device(device, ctx)
    together, room = _share_out(ctx, volume, memory, choice.cuda)
    print(choice.why)

    settings = (_LOOK, volume, walls, style, count)
    folder = Folder(
        Path(frames or Path(out).with_suffix(".frames")).absolute(), hashlib.sha256(repr(settings).encode()).hexdigest()
    )
    if (spans := folder.spans()) is None:
        folder.begin(spans := _spans(ctx, volume, style, together, room))
    if is_step:
        # An attempt starts with its outputs removed, unless the one before left something here.
        (ctx.checkpoint_dir / "frames").touch()
    limits = choose_ranges([_summary(walls, room, 0) or Summary(0, 1, 1)], "fixed")[0] if walls else (0.0, 1.0)
    scene = Scene(volume, walls, limits, style, count, room, choice.cuda, together)
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    return _shoot(ctx, scene, folder, spans, out, fps)


def _shoot(ctx: hpckit.Context, scene: Scene, folder: Folder, spans: Spans, out: str, fps: int) -> dict[str, Any]:
    """Frames are encoded in order as they arrive."""
    missing = [number for number in range(scene.frames) if not folder.frame(number).exists()]
    drawers: set[tuple[str, int]] = set()

    def finished(drawn: Iterator[tuple[str, int]]) -> Iterator[Path]:
        due = set(missing)
        for number in range(scene.frames):
            if number in due:
                drawers.add(next(drawn))
                if ctx.stop_soon and number != missing[-1]:
                    print(f"stopped after frame {number}")
                    ctx.pause()
            ctx.progress(number + 1, scene.frames, "frames")
            yield folder.frame(number)

    with closing(_spread(ctx, partial(_render_frame, scene, folder, spans), missing, scene.together)) as drawn:
        encode_frames(finished(drawn), out, fps)
    pieces = math.prod(map(len, bricks.split(scene.volume.shape, scene.room, scene.volume.chunks)))
    kept = scene.frames - len(missing)
    told = [_plural(scene.frames, "frame"), f"{kept:,} kept from before" * bool(kept)]
    told += [f"rendered on {_plural(len(drawers), 'worker')}{f' in {pieces} bricks' * (pieces > 1)}"] * bool(missing)
    print(", ".join(filter(None, told)))
    places = {"movie": os.path.abspath(out), "folder": str(folder.path), "device": "cuda" if scene.cuda else "cpu"}
    return {"frames": scene.frames, "rendered": len(missing), "workers": len(drawers), "bricks": pieces, **places}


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


def _share_out(ctx: hpckit.Context, volume: Volume, memory: int | str | None, cuda: bool) -> tuple[int, int]:
    """How many frames a process draws at once, and how many cells each of them may hold."""
    cells = _budget(ctx, memory) // BYTES_PER_CELL
    if ctx.client:
        together = max(ctx.client.nthreads().values())
    else:
        together = 1 if cuda else max(min(cpu_threads(), cells // math.prod(volume.shape)), 1)
    if cuda:
        cells = min(cells, int(min(ctx.client.run(_gpu_room).values()) if ctx.client else _gpu_room()))
    return together, cells // together


def _gpu_room() -> float:
    """In cells. Numba frees a brick only some time after it has made room for the next."""
    from hpckit.apps import gpu

    return min(gpu.free_memory() / 16, bricks.MAX_CELLS)


def _spread(ctx: hpckit.Context, function: Callable[[int], R], numbers: Sequence[int], threads: int) -> Generator[R]:
    """`map`, on the workers if there are any. What is left when the caller stops is called off."""
    guarded = partial(_guarded, function)
    with ThreadPoolExecutor(threads) as pool:
        if ctx.client:
            # Early frames first, so that encoding overlaps rendering.
            futures = [ctx.client.submit(guarded, number, priority=-number, pure=False) for number in numbers]
        else:
            futures = [pool.submit(guarded, number) for number in numbers]
        try:
            for future in futures:
                if isinstance(result := future.result(), hpckit.HpckitError):
                    raise result
                yield result
        finally:
            for future in futures:
                if not future.done():
                    future.cancel()


def _guarded(function: Callable[[int], R], number: int) -> R | hpckit.HpckitError:
    """Dask would log a traceback for an error that needs none."""
    try:
        return function(number)
    except hpckit.HpckitError as error:
        return error


def _spans(ctx: hpckit.Context, volume: Volume, style: Style, together: int, room: int) -> Spans:
    snapshots = range(volume.snapshots or 1)
    if not isinstance(style.range, str):
        return [(float(style.range[0]), float(style.range[1]))] * len(snapshots)
    summaries = list(_spread(ctx, partial(_summary, volume, room), snapshots, together))
    if not any(summaries):
        raise hpckit.InputError(f"{volume.title or 'the array'} holds no finite value", "Render another.", volume.store)
    return choose_ranges(summaries, style.range)


def _summary(volume: Volume, room: int, snapshot: int) -> Summary | None:
    """From every so-many-th cell: the same ones, however the volume is split."""
    stride = 1
    while math.prod(-(-length // stride) for length in volume.shape) > _SAMPLE:
        stride += 1
    parts = [
        volume.read(snapshot, own)[tuple(slice(-part.start % stride, None, stride) for part in own)].flatten()
        for own in itertools.product(*bricks.split(volume.shape, room, volume.chunks))
    ]
    return summarise(np.concatenate(parts))


def _render_frame(scene: Scene, folder: Folder, spans: Spans, number: int) -> tuple[str, int]:
    """Gives the node and the process that drew it."""
    from PIL import Image

    from hpckit.apps.render.scene import draw

    snapshot, encoded = number * len(spans) // scene.frames, io.BytesIO()
    Image.fromarray(draw(scene, number, snapshot, spans[snapshot])).save(encoded, "png", compress_level=1)
    publish(folder.frame(number), encoded.getvalue())
    return os.uname().nodename, os.getpid()
