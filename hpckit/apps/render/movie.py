"""Spreads a store's snapshots over the workers, and encodes their frames."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import av
import numpy as np
from PIL import Image

import hpckit
from hpckit.apps import explain_device
from hpckit.apps.render.scene import draw, scales, value_range

R = TypeVar("R")


def render_movie(
    field: str,
    out: str,
    frames: str | None = None,
    variable: str = "pressure",
    backdrop: str | None = "velocity",
    size: int = 512,
    fps: int = 12,
    ctx: hpckit.Context | None = None,
) -> dict[str, int]:
    """Render `variable(time, z, y, x)` of the store `field` as PNG files in `frames`, and as the MP4 `out`.

    The array `backdrop(z, y, x)`, if the store has it, shades the walls.
    """
    ctx = ctx or hpckit.Context()
    group = hpckit.open_store(field)
    volumes = [name for name, array in group.arrays() if array.ndim == 4 and array.size and min(array.shape[1:]) > 3]
    if variable not in volumes:
        raise hpckit.InputError(f"there is no array {variable}(time, z, y, x)", f"Choose from: {volumes}.", field)
    if not isinstance(size, int) or size < 16 or size % 2:
        raise hpckit.InputError(f"size is {size!r}", "Give an even number of pixels, 16 or more, as H.264 needs.")
    count, folder = group[variable].shape[0], Path(frames or Path(out).with_suffix(".frames"))
    folder.mkdir(parents=True, exist_ok=True)
    print(explain_device(ctx))
    walls = backdrop if backdrop and backdrop in group and group[backdrop].shape == group[variable].shape[1:] else None
    ranges = list(_spread(ctx, partial(_range_of, field, variable), range(count)))
    drawn = _spread(ctx, partial(_render_frame, field, variable, walls, size, folder), range(count), scales(ranges))
    ranks: set[int] = set()

    def finished() -> Iterator[Path]:
        for done, (path, rank) in enumerate(drawn, 1):
            ranks.add(rank)
            ctx.progress(done, count, "frames")
            yield path

    encode(finished(), Path(out), size, fps)
    print(f"{count} frames, rendered on {len(ranks)} worker{'s' * (len(ranks) != 1)}")
    return {"frames": count, "workers": len(ranks)}


def _spread(ctx: hpckit.Context, function: Callable[..., R], *arguments: Iterable[Any]) -> Iterator[R]:
    """`map`, on the workers if there are any."""
    if ctx.client is None:
        return map(function, *arguments)
    return (future.result() for future in ctx.client.map(function, *arguments, pure=False))


def _range_of(field: str, variable: str, index: int) -> float:
    return value_range(hpckit.open_store(field, check=False)[variable][index])


def _render_frame(
    field: str, variable: str, backdrop: str | None, size: int, folder: Path, index: int, scale: float
) -> tuple[Path, int]:
    """Gives the frame's file, and the rank that drew it."""
    group = hpckit.open_store(field, check=False)
    walls = None
    if backdrop:
        walls = np.asarray(group[backdrop][:], np.float32)
        walls = (walls - walls.min()) / (np.ptp(walls) or 1)
    image = draw(np.asarray(group[variable][index], np.float32), scale, walls, size, _caption(group, index))
    path = folder / f"{index:05}.png"
    image.save(path, compress_level=1)
    return path, hpckit.Context.current().rank


def encode(frames: Iterable[Path], out: Path, size: int, fps: int) -> None:
    """H.264 in 4:2:0 with its index first, which every browser plays."""
    draft = out.with_name(f"{out.name}.partial")
    with av.open(draft, "w", format="mp4", options={"movflags": "+faststart"}) as movie:
        stream: Any = movie.add_stream("libx264", rate=fps, options={"crf": "20", "preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = size, size, "yuv420p"
        for path in frames:
            with Image.open(path) as image:
                movie.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")))
        movie.mux(stream.encode())
    os.replace(draft, out)


def _caption(group: Any, index: int) -> str:
    if "time" not in group:
        return f"frame {index}"
    return f"t = {group['time'][index]:#.3g} {group['time'].attrs.get('units', '')}".replace(". ", " ")
