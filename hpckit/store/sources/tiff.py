"""TIFF images and stacks, ImageJ's and OME's among them."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError, require
from hpckit.store.layout import Index, Region, Shape
from hpckit.store.sources.base import Dataset, Variable, gather
from hpckit.store.sources.files import File
from hpckit.store.sources.strided import strided_variable

_AXES = {"T": "time", "Z": "z", "Y": "y", "X": "x", "C": "channel", "S": "sample"}
_COMPLAINTS: ContextVar[list[str] | None] = ContextVar("complaints", default=None)


def read_tiff(file: File) -> Dataset:
    with _opened(file) as tiff:
        _check_chain(file, tiff)
        series = tiff.series
        # A file that was written page by page has a series for each.
        alike = all((one.shape, one.dtype) == (series[0].shape, series[0].dtype) for one in series)
        groups = {"data": series} if alike else {f"data_{n}" if n else "data": [one] for n, one in enumerate(series)}
        return Dataset([_variable(name, file, tiff, members) for name, members in groups.items()])


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    """tifffile only logs that a stack is damaged, and then gives what is left of it."""
    tifffile = require("tifffile", "tiff")
    logging.getLogger("tifffile").addFilter(_overhear)
    token = _COMPLAINTS.set(complaints := list[str]())
    try:
        with file.stream() as stream, tifffile.TiffFile(stream, name="source", _multifile=False) as tiff:
            yield tiff
    finally:
        _COMPLAINTS.reset(token)
    if complaints:
        raise InputError(f"the file is damaged or cut short: {complaints[0]}", "Copy or download it again.")


def _overhear(record: logging.LogRecord) -> bool:
    """What tifffile says to other callers is let through."""
    if (complaints := _COMPLAINTS.get()) is not None and record.levelno >= logging.ERROR:
        complaints.append(record.getMessage().rpartition("> ")[2].rstrip("')"))
    return complaints is None


def _check_chain(file: File, tiff: Any) -> None:
    """Each page says where the next is, and the last says 0."""
    if not len(tiff.pages):
        raise InputError("the file is cut short: it has no image", "Copy or download it again.")
    pointer = file.read(tiff.pages.next_page_offset, tiff.tiff.offsetsize)
    file.require(int.from_bytes(pointer, "little" if tiff.byteorder == "<" else "big") + 1)


def _variable(name: str, file: File, tiff: Any, members: list[Any]) -> Variable:
    first = members[0]
    shape, axes = (first.shape, first.axes) if len(members) == 1 else ((len(members), *first.shape), f"I{first.axes}")
    dims = tuple(_AXES.get(letter, f"dim_{axis}") for axis, letter in enumerate(axes))
    dims = dims if name == "data" else tuple(f"{name}_{dim}" for dim in dims)
    attrs = {"description": text} if (text := first.keyframe.description) else {}
    if len(members) == 1 and first.dataoffset is not None:
        return strided_variable(
            name, file, first.dataoffset, shape, first.dtype.newbyteorder(tiff.byteorder), dims, attrs
        )
    pages = [page for member in members for page in member]
    if any(page is None for page in pages):
        raise InputError("some of its planes are missing, or are in other files", "Give a pattern of plain TIFF files.")
    for page in pages:
        file.require(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))))
    lead = next(axis for axis in range(len(shape) + 1) if math.prod(shape[:axis]) == len(pages))
    grain = (1,) * lead + shape[lead:]
    offsets = np.array([page.offset for page in pages]).reshape(shape[:lead])
    return Variable(name, shape, first.dtype, dims, attrs, grain, read=_Pages(file, offsets, grain, first.dtype))


@dataclass(frozen=True)
class _Pages:
    file: File
    offsets: NDArray[Any]
    grain: Shape
    dtype: np.dtype[Any]

    def __call__(self, region: Region) -> NDArray[Any]:
        with _opened(self.file) as tiff:

            def page(index: Index) -> Any:
                # By its offset, since finding a page by its number walks all those before it.
                tiff.filehandle.seek(int(self.offsets[index[: self.offsets.ndim]]))
                try:
                    return require("tifffile", "tiff").TiffPage(tiff, 0).asarray(maxworkers=1).reshape(self.grain)
                except (ValueError, ImportError, KeyError) as error:
                    if "imagecodecs" not in str(error):
                        raise
                    raise InputError(str(error).strip("'\""), "Install it: pip install imagecodecs") from None

            return gather(region, self.grain, self.dtype, page)
