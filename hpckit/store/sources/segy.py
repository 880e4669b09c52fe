"""SEG-Y, through segyio."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError, require
from hpckit.model.units import MIB
from hpckit.store.layout import Region, extent
from hpckit.store.sources.base import Dataset, Variable, held_variable
from hpckit.store.sources.files import File

#: Where the binary header has the samples' format, and the codes that segyio decodes.
_FORMAT_AT = 3224
_FORMATS = {1, 2, 3, 5, 6, 8, 9, 10, 11, 12, 16}
_TRACE_HEADER = 240
#: Fields of a trace's header, by their first byte.
_OFFSET, _SCALAR, _COORDINATE_UNITS, _DELAY, _INTERVAL = 37, 71, 89, 109, 117
_MIDPOINTS = {"cdp_x": 181, "cdp_y": 185}
_STATIONS = {"source_x": 73, "source_y": 77, "group_x": 81, "group_y": 85}


class _Part(Enum):
    SAMPLES = auto()
    HEADER = auto()
    FIELD = auto()
    #: A field that the trace's coordinate scalar applies to.
    POSITION = auto()


def is_segy(file: File, head: bytes) -> bool:
    """SEG-Y has no mark. Its text header usually begins with a C, in EBCDIC or in ASCII."""
    if file.suffix in (".sgy", ".segy"):
        return True
    return head.startswith((b"C", b"\xc3")) and _endian(head[_FORMAT_AT : _FORMAT_AT + 2]) is not None


def read_segy(file: File, iline: int = 189, xline: int = 193) -> Dataset:
    """`iline` and `xline` are the bytes of a trace's header at which its line numbers begin."""
    segyio = require("segyio", "segy")
    for name, byte in (("iline", iline), ("xline", xline)):
        if byte not in segyio.tracefield.keys.values():
            raise InputError(f"{name} is {byte!r}", "Give the first byte of a field of the trace header, such as 9.")
    code = file.read(_FORMAT_AT, 2)
    endian = _endian(code)
    if endian is None:  # segyio would take it for IBM floats
        cause = f"its samples have the format {int.from_bytes(code)}, which segyio does not decode"
        raise InputError(cause, "Check that it is SEG-Y, and convert it to 4-byte floats.")
    notes: list[str] = []
    with _open(file, endian) as segy:
        lines = {"inline": iline, "crossline": xline, "offset": _OFFSET}
        axes, traces = _arrange({name: segy.attributes(byte)[:] for name, byte in lines.items()})
        variables = [held_variable(name, values, (name,)) for name, values in axes.items()]
        dims = tuple(axes) or ("trace",)

        def add(name: str, part: _Part, dtype: Any, attrs: dict[str, Any], field: int = 0, **last: int) -> None:
            shape, grain = (*traces.shape, *last.values()), (*[1] * traces.ndim, *last.values())
            read = _Traces(file, endian, traces, part, np.dtype(dtype), field)
            variables.append(Variable(name, shape, read.dtype, (*dims, *last), attrs, grain, read=read, copies=2))

        positions, numbers = _MIDPOINTS, {}
        if not axes:
            positions, numbers = _MIDPOINTS | _STATIONS, lines
            notes.append(
                f"the line numbers at the bytes {iline} and {xline} form no full grid, so the traces stay a list; "
                "the reader options iline and xline name other bytes"
            )
        for name, byte in positions.items():
            add(name, _Part.POSITION, "f8", _position_units(segy), byte)
        for name, byte in numbers.items():
            add(name, _Part.FIELD, "i4", {}, byte)
        add("trace_header", _Part.HEADER, "u1", {"long_name": "each trace's header, as stored"}, byte=_TRACE_HEADER)
        links = {"coordinates": " ".join([*positions, *numbers]), "ancillary_variables": "trace_header"}
        add("data", _Part.SAMPLES, segy.dtype, links, sample=len(segy.samples))
        variables += _sample_axis(segy, notes)
        attrs = {
            "text_header": "\n".join(_text(file, segy)),
            "binary_header": {str(key): value for key, value in segy.bin.items()},
            "endian": endian,
        }
    return Dataset(variables, {"": attrs}, notes=tuple(notes))


def _endian(code: bytes) -> str | None:
    if int.from_bytes(code, "big") in _FORMATS:
        return "big"
    return "little" if int.from_bytes(code, "little") in _FORMATS else None


def _open(file: File, endian: str) -> Any:
    try:
        return require("segyio", "segy").open(file.path, ignore_geometry=True, endian=endian)
    except (RuntimeError, IndexError):
        cause = "its size is not that of whole traces: it is cut short, or its traces differ in length"
        raise InputError(cause, "Copy it again, or write it with traces of one length.") from None


def _arrange(numbers: dict[str, NDArray[Any]]) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
    """The axes of a grid that has one trace in each place, and each place's trace. With no such grid, no axes."""
    count = len(numbers["inline"])
    for names in (("inline", "crossline"), ("inline", "crossline", "offset")):
        axes, places = zip(*(np.unique(numbers[name], return_inverse=True) for name in names), strict=True)
        shape = [len(axis) for axis in axes]
        if min(shape) > 1 and np.prod(shape, dtype=float) == count:
            traces = np.full(shape, -1)
            traces[places] = np.arange(count)
            if traces.min() >= 0:
                return dict(zip(names, axes, strict=True)), traces
    return {}, np.arange(count)


def _position_units(segy: Any) -> dict[str, Any]:
    kind = segy.header[0][_COORDINATE_UNITS]
    if kind == 1:
        units = {1: "m", 2: "ft"}.get(segy.bin[3255])
    else:
        units = {2: "arc_second", 3: "degree"}.get(kind)
    return {"units": units} if units else {}


def _sample_axis(segy: Any, notes: list[str]) -> list[Variable]:
    """segyio assumes 4 ms where the headers give no interval, or two."""
    intervals = {value % 2**16 for value in (segy.bin[3217], segy.header[0][_INTERVAL])} - {0}
    if len(intervals) != 1 or np.ptp(segy.attributes(_DELAY)[:]):
        notes.append("its samples have no coordinate, as its headers give no one interval and start for all traces")
        return []
    notes.append("SEG-Y does not say whether `sample` is a time in ms or a depth, so it has no unit")
    values = segy.samples[0] + np.arange(len(segy.samples)) * intervals.pop() / 1000
    return [held_variable("sample", values, ("sample",), {"long_name": "time in ms, or depth", "positive": "down"})]


def _text(file: File, segy: Any) -> Iterator[str]:
    """segyio takes every text header for EBCDIC, and many are ASCII."""
    for start in (0, *range(3600, 3600 + 3200 * segy.ext_headers, 3200)):
        data = file.read(start, 3200)
        text = data.decode("latin-1" if data.count(b" ") > data.count(b"@") else "cp037").replace("\0", " ")
        yield from (text[column : column + 80].rstrip() for column in range(0, 3200, 80))


@dataclass(frozen=True)
class _Traces:
    file: File
    endian: str
    #: The number of the trace at each place.
    traces: NDArray[Any]
    part: _Part
    dtype: np.dtype[Any]
    field: int

    def __call__(self, region: Region) -> NDArray[Any]:
        numbers, inner = self.traces[region[: self.traces.ndim]].ravel(), region[self.traces.ndim :]
        out = np.empty((len(numbers), *extent(inner)), self.dtype)
        with _open(self.file, self.endian) as segy:
            for first, last in _runs(numbers, max(MIB // len(segy.samples), 1)):
                start = int(numbers[first])
                out[first:last] = self._read(segy, slice(start, start + last - first))[(slice(None), *inner)]
        return out.reshape(extent(region))

    def _read(self, segy: Any, run: slice) -> NDArray[Any]:
        if self.part is _Part.SAMPLES:
            return np.asarray(segy.trace.raw[run])
        if self.part is _Part.HEADER:
            length = _TRACE_HEADER + len(segy.samples) * segy.dtype.itemsize
            data = self.file.read(3600 + 3200 * segy.ext_headers + run.start * length, (run.stop - run.start) * length)
            return np.frombuffer(data, "u1").reshape(-1, length)
        values = np.asarray(segy.attributes(self.field)[run])
        if self.part is _Part.FIELD:
            return values
        scalar = segy.attributes(_SCALAR)[run].astype(float)  # a negative one divides, and 0 means 1
        return np.asarray(values * np.maximum(scalar, 1) / np.maximum(-scalar, 1))


def _runs(numbers: NDArray[Any], most: int) -> Iterator[tuple[int, int]]:
    """The stretches, of at most `most`, in which the numbers count up by one."""
    ends = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)]
    for first, last in itertools.pairwise(ends):
        for start in range(first, last, most):
            yield start, min(start + most, last)
