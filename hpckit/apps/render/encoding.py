"""Pictures to a movie that browsers play."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

import hpckit
from hpckit.apps import need

#: The matrix that players assume where they are told nothing differs with the picture's size, so the movie tells them.
_TAGS = {"colorspace": "smpte170m", "color_primaries": "bt709", "color_trc": "iec61966-2-1", "color_range": "tv"}


def encode_frames(frames: Iterable[str | os.PathLike[str]], out: str | os.PathLike[str], fps: int = 12) -> int:
    """Write image files of one size as H.264 in 4:2:0, with its index first. Gives the number of frames."""
    need("av", "PIL")
    import av

    check_fps(fps)
    count = 0
    with (
        hpckit.atomic_write(out) as draft,
        av.open(draft, "w", format="mp4", options={"movflags": "+faststart"}) as movie,
    ):
        stream: Any = movie.add_stream("libx264", rate=fps, options={"crf": "18", "preset": "veryfast", **_TAGS})
        for count, path in enumerate(frames, 1):
            pixels = _read(path)
            if count == 1:
                (stream.height, stream.width), stream.pix_fmt = pixels.shape[:2], "yuv420p"
            elif pixels.shape[:2] != (stream.height, stream.width):
                raise hpckit.InputError("this frame's size is not the first one's", "Render it again.", str(path))
            movie.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        if not count:
            raise hpckit.InputError("there are no frames to encode", "Give at least one.", str(out))
        movie.mux(stream.encode())
    return count


def check_fps(fps: Any) -> None:
    if not isinstance(fps, int) or not 1 <= fps <= 240:
        raise hpckit.InputError(f"fps is {fps!r}", "Give a whole number from 1 to 240.")


def _read(path: str | os.PathLike[str]) -> Any:
    """An odd row or column is repeated, since 4:2:0 has no half pixels."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB"))
    except OSError as error:
        raise hpckit.InputError(
            f"this frame cannot be read: {error}", "Remove it, and render again.", str(path)
        ) from None
    return np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], mode="edge")
