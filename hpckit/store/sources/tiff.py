"""TIFF images and stacks, ImageJ's and OME's among them."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError, require
from hpckit.model.units import MIB
from hpckit.store.layout import Index, Region, Shape, grid_of
from hpckit.store.sources.base import Dataset, Variable, gather
from hpckit.store.sources.files import File
from hpckit.store.sources.strided import strided_variable

_AXES = {"T": "time", "Z": "z", "Y": "y", "X": "x", "C": "channel", "S": "sample"}
_LARGE_PAGE = 32 * MIB
#: The tags that only say how the pixels are stored, and those that become attributes.
_ACCOUNTED_TAGS = {
    254, 255, 256, 257, 258, 259, 262, 266, 270, 273, 277, 278, 279, 282, 283, 284, 296, 305, 317, 322, 323, 324, 325,
    330, 338, 339, 347, 530, 532, 32997, 32998,
}  # fmt: skip
_COMPLAINTS: ContextVar[list[str] | None] = ContextVar("complaints", default=None)


def is_tiff(_: File, head: bytes) -> bool:
    return head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def first_tags(file: File) -> set[int]:
    with _opened(file) as tiff:
        return set(tiff.pages.first.tags.keys()) if tiff.pages else set()


def read_tiff(file: File) -> Dataset:
    with _opened(file) as tiff:
        _check_chain(file, tiff)
        if file.in_pattern or not (others := _other_files(tiff)):
            return _dataset(file, tiff)
    companions = tuple(os.path.join(os.path.dirname(file.path), name) for name in others)
    for name, path in zip(others, companions, strict=True):
        if file.filesystem is not None or not os.path.exists(path):
            cause = f"it is one file of an OME-TIFF set, and {name} is not in a folder with it on this machine"
            raise InputError(
                cause, "Put the whole set there, unpacked, or give a pattern to stack the files as they are."
            )
    with _opened(file, whole_set=True) as tiff:
        return replace(_dataset(file, tiff), companions=companions)


def _dataset(file: File, tiff: Any) -> Dataset:
    series = tiff.series
    # A file that was written page by page has a series for each.
    alike = all((one.shape, one.dtype) == (series[0].shape, series[0].dtype) for one in series)
    groups = {"data": series} if alike else {f"data_{n}" if n else "data": [one] for n, one in enumerate(series)}
    variables = [_variable(name, file, tiff, members) for name, members in groups.items()]
    return Dataset(variables, notes=tuple(_dropped(tiff)))


def _other_files(tiff: Any) -> list[str]:
    """Those that hold an OME-TIFF's other planes, or its metadata. A file is known by its UUID, and may be renamed."""
    if not tiff.is_ome:
        return []
    try:
        root = ElementTree.fromstring(tiff.ome_metadata)
    except ElementTree.ParseError:
        return []  # tifffile complains of it
    named = {(node.text, node.get("FileName")) for node in root.iterfind(".//{*}TiffData/{*}UUID")}
    others = {name for uuid, name in named if uuid != root.get("UUID") and len(named) > 1}
    others |= {node.get("MetadataFile") for node in root.iterfind("{*}BinaryOnly")}
    return sorted(filter(None, others))


def _dropped(tiff: Any) -> Iterator[str]:
    tags = sorted({tag.name for tag in tiff.pages.first.tags if tag.code not in _ACCOUNTED_TAGS})
    if tags:
        yield f"these TIFF tags are dropped: {', '.join(tags)}"
    if any(one.is_pyramidal for one in tiff.series):
        yield "its smaller copies of the image are dropped; only the full resolution is staged"


@contextlib.contextmanager
def _opened(file: File, whole_set: bool = False) -> Iterator[Any]:
    """tifffile only logs that a stack is damaged, and then gives what is left of it."""
    tifffile = require("tifffile", "tiff")
    logging.getLogger("tifffile").addFilter(_overhear)
    token = _COMPLAINTS.set(complaints := list[str]())
    try:
        if whole_set:
            with tifffile.TiffFile(file.path) as tiff:
                yield tiff
        else:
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
    attrs, pages = _attributes(first.keyframe), []
    if first.is_multifile or len(members) > 1 or first.dataoffset is None:
        pages = [page for member in members for page in member]
    if not pages:
        dtype = first.dtype.newbyteorder(tiff.byteorder)
        return strided_variable(name, file, first.dataoffset, shape, dtype, dims, attrs)
    if any(page is None for page in pages):
        raise InputError("some of its planes are missing, or are in other files", "Give a pattern of plain TIFF files.")
    _check_codec(first.keyframe)
    homes = [page.parent.filehandle for page in pages]
    others = {home.path: File(home.path, home.size) for home in homes if home is not tiff.filehandle}
    files = [others.get(home.path, file) for home in homes]
    for page, home in zip(pages, files, strict=True):
        home.require(max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))))
    lead = next(axis for axis in range(len(shape) + 1) if math.prod(shape[:axis]) == len(pages))
    segment = _segment(first.keyframe) if shape[lead:] == first.keyframe.shape else None
    grain = (1,) * lead + (segment or shape[lead:])
    places = [(home, page.offset) for page, home in zip(pages, files, strict=True)]
    read = _Pages(places, shape, lead, grain, first.dtype)
    why = "its image is compressed in one piece; save it in tiles or strips" if grain[lead:] == shape[lead:] else ""
    return Variable(name, shape, first.dtype, dims, attrs, grain, read=read, unstreamable=why)


def _attributes(page: Any) -> dict[str, Any]:
    attrs = {"description": page.description} if page.description else {}
    if page.resolution != (1, 1):
        unit = {2: "inch", 3: "cm"}.get(page.resolutionunit, "unit")  # ImageJ names its unit in the description
        attrs[f"pixels_per_{unit}"] = page.resolution
    return attrs


def _check_codec(page: Any) -> None:
    """tifffile finds out only when it decodes."""
    try:
        next(page.segments(maxworkers=1))
    except (ValueError, ImportError, KeyError, NotImplementedError) as error:
        if isinstance(error, ImportError) or "imagecodecs" in str(error):
            cause = f"its compression ({page.compression.name}) or its predictor needs the package 'imagecodecs'"
            raise InputError(cause, "Install it: pip install imagecodecs") from None
        if re.search("not supported|not a known", str(error)):
            raise InputError(f"tifffile cannot decode it: {error}", "Save it with another compression.") from None
        raise


def _segment(page: Any) -> Shape | None:
    """The shape of a tile or a strip, for a page that is too large to be decoded whole."""
    if page.nbytes <= _LARGE_PAGE or page.imagedepth > 1:
        return None
    lengths = {"Y": page.tilelength or page.rowsperstrip, "X": page.tilewidth or page.imagewidth, "S": page.shaped[-1]}
    return tuple(lengths[axis] for axis in page.axes)


@dataclass(frozen=True)
class _Pages:
    #: Each page's file and offset. Finding a page by its number would walk all those before it.
    places: list[tuple[File, int]]
    shape: Shape
    #: The number of axes before those of a page.
    lead: int
    grain: Shape
    dtype: np.dtype[Any]

    def __call__(self, region: Region) -> NDArray[Any]:
        with contextlib.ExitStack() as stack:

            @lru_cache(1)
            def opened(file: File) -> Any:
                stack.close()
                return stack.enter_context(_opened(file))

            @lru_cache(1)
            def page(index: Index) -> Any:
                file, offset = self.places[np.ravel_multi_index(index, self.shape[: self.lead]) if index else 0]
                opened(file).filehandle.seek(offset)
                return require("tifffile", "tiff").TiffPage(opened(file), 0)

            def block(index: Index) -> Any:
                return self._decode(page(index[: self.lead]), index[self.lead :])

            return gather(region, self.grain, self.dtype, block)

    def _decode(self, page: Any, index: Index) -> Any:
        grid = grid_of(self.shape[self.lead :], self.grain[self.lead :])
        if math.prod(grid) == 1:
            return page.asarray(maxworkers=1).reshape((1,) * self.lead + self.shape[self.lead :])
        number = int(np.ravel_multi_index(index, grid))
        if not page.databytecounts[number]:
            return page.nodata
        page.parent.filehandle.seek(page.dataoffsets[number])
        data = page.parent.filehandle.read(page.databytecounts[number])
        segment = page.decode(data, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0]
        lengths = dict(zip("YXS", segment.shape[1:], strict=True))
        return segment.reshape((1,) * self.lead + tuple(lengths[axis] for axis in page.axes))
