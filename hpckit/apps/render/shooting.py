"""Spreads a movie's frames over the workers, and encodes them as they arrive."""

from __future__ import annotations

import io
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

import hpckit
from hpckit.apps.render.encoding import encode_frames
from hpckit.apps.render.folder import Folder, Spans, publish
from hpckit.apps.render.transfer import Summary

R = TypeVar("R")
#: A node, and a process on it.
Worker = tuple[str, int]


@dataclass(frozen=True)
class Frame:
    number: int
    snapshot: int
    #: The range of values that the colours stand for.
    span: tuple[float, float]
    caption: str


class Painter(Protocol):
    """A map or a volume. It is sent to the workers, and called from several threads."""

    def summarise(self, snapshots: Sequence[int]) -> list[Summary | None]:
        """The values of each snapshot of one batch; None where it has no finite one."""

    def draw(self, frames: Sequence[Frame]) -> Iterator[NDArray[np.uint8]]:
        """The picture of each frame of one batch."""


@dataclass(frozen=True)
class Movie:
    painter: Painter
    #: One for each snapshot.
    captions: tuple[str, ...]
    frames: int
    #: The data, and every setting that changes a pixel.
    settings: tuple[object, ...]
    #: Batches that one process draws at once.
    together: int
    #: The snapshots that one chunk holds, and the most of them or of their frames in a batch, which is read as one.
    chunk: int = 1
    batch: int = 1
    #: The pieces that a snapshot is read in.
    bricks: int = 1
    cuda: bool = False
    #: Frames of one batch that are drawn at once. A worker with a GPU takes one batch at a time.
    in_flight: int = 1


def summarise_all(ctx: hpckit.Context, movie: Movie) -> list[Summary | None]:
    batches = _batches(ctx, movie, range(len(movie.captions)), lambda snapshot: snapshot)
    jobs = [partial(movie.painter.summarise, batch) for batch in batches]
    return list(itertools.chain.from_iterable(_spread(ctx, jobs, movie.together)))


def shoot(ctx: hpckit.Context, movie: Movie, folder: Folder, spans: Spans, out: str, fps: int) -> tuple[int, int]:
    """Draw the frames that the folder lacks, and encode all. Gives how many were drawn, and by how many workers."""
    missing = []
    for number in range(movie.frames):
        if not folder.frame(number).exists():
            snapshot = number * len(spans) // movie.frames
            missing.append(Frame(number, snapshot, spans[snapshot], movie.captions[snapshot]))
    batches = _batches(ctx, movie, missing, lambda frame: frame.snapshot)
    workers: set[Worker] = set()

    def finished(drawn: Iterator[Worker]) -> Iterator[Path]:
        ends = {batch[0].number: batch[-1].number for batch in batches}
        for number in range(movie.frames):
            if number in ends:
                workers.add(next(drawn))
                if ctx.stop_soon and ends[number] != missing[-1].number:
                    print(f"stopped after frame {ends[number]}")
                    ctx.pause()
            ctx.progress(number + 1, movie.frames, "frames")
            yield folder.frame(number)

    jobs = [partial(_draw, movie.painter, folder, batch, movie.in_flight) for batch in batches]
    with closing(_spread(ctx, jobs, movie.together)) as drawn:
        encode_frames(finished(drawn), out, fps)
    return len(missing), len(workers)


def _batches(ctx: hpckit.Context, movie: Movie, items: Sequence[R], snapshot_of: Callable[[R], int]) -> list[list[R]]:
    """Neighbours that lie in one chunk, so that it is decoded less often, but few enough that each thread has work."""
    threads = sum(ctx.client.nthreads().values()) if ctx.client else movie.together
    most = min(movie.batch, math.ceil(len(items) / threads))
    batches: list[list[R]] = []
    for item in items:
        if batches and len(batches[-1]) < most:
            first, own = snapshot_of(batches[-1][0]), snapshot_of(item)
            if own // movie.chunk == first // movie.chunk and own - first < movie.batch:
                batches[-1].append(item)
                continue
        batches.append([item])
    return batches


def _draw(painter: Painter, folder: Folder, frames: Sequence[Frame], in_flight: int) -> Worker:
    if in_flight == 1:
        _draw_in_turn(painter, folder, frames)
    else:
        with ThreadPoolExecutor(in_flight, "frames") as pool:
            list(pool.map(lambda frame: _draw_in_turn(painter, folder, [frame]), frames))
    return os.uname().nodename, os.getpid()


def _draw_in_turn(painter: Painter, folder: Folder, frames: Sequence[Frame]) -> None:
    from PIL import Image

    for frame, pixels in zip(frames, painter.draw(frames), strict=True):
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "png", compress_level=1)
        publish(folder.frame(frame.number), encoded.getvalue())


def _spread(ctx: hpckit.Context, jobs: Iterable[Callable[[], R]], threads: int) -> Generator[R]:
    """Each job's result, from the workers if there are any. What is left when the caller stops is called off."""
    with ThreadPoolExecutor(threads) as pool:
        if ctx.client:
            # Early frames first, so that encoding overlaps rendering.
            futures = [ctx.client.submit(_guarded, job, priority=-turn, pure=False) for turn, job in enumerate(jobs)]
        else:
            futures = [pool.submit(_guarded, job) for job in jobs]
        try:
            for future in futures:
                if isinstance(result := future.result(), hpckit.HpckitError):
                    raise result
                yield result
        finally:
            for future in futures:
                if not future.done():
                    future.cancel()


def _guarded(job: Callable[[], R]) -> R | hpckit.HpckitError:
    """Dask would log a traceback for an error that needs none."""
    try:
        return job()
    except hpckit.HpckitError as error:
        return error
