"""FITS images and binary tables, through Astropy."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError, require
from hpckit.store.codec import Read
from hpckit.store.layout import Region
from hpckit.store.sources.base import Dataset, Variable, held_variable, ignoring
from hpckit.store.sources.files import File
from hpckit.store.sources.strided import strided_variable

_TYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
#: The keys that say where the first two axes lie in the world.
_PLACING = re.compile(r"(CTYPE|CUNIT|CRVAL|CRPIX|CDELT|CROTA)[12]|(CD|PC|PV)[12]_\d+|RADESYS|EQUINOX|LONPOLE|LATPOLE")


def read_fits(file: File) -> Dataset:
    """A file's only image is in the root. Any other unit of it is a group."""
    fits = require("astropy.io.fits", "fits")
    variables, groups, notes = [], {}, list[str]()
    with _opened(file) as units:
        _check_end(file, units)
        images = [unit for unit in units if unit.is_image and unit.shape and not isinstance(unit, fits.GroupsHDU)]
        groups[""] = {"header": _text(units[0].header)}
        for number, unit in enumerate(units):
            group = "" if images == [unit] else _group_name(unit, number, groups)
            if unit in images:
                members = _image(file, unit, number, notes)
            elif isinstance(unit, fits.BinTableHDU):
                members = list(_columns(file, unit, notes))
                groups[group] = {"header": _text(unit.header)}
            else:
                if unit.size or number:
                    notes.append(f"its unit {number} ({unit.name}) is dropped: it is no image or binary table")
                continue
            groups.setdefault(group, {})
            variables += [replace(member, name=f"{group}/{member.name}".lstrip("/")) for member in members]
    if len(images) > 1:
        names = [variable.name for variable in variables if variable.name.endswith("/data")]
        notes.append(f"it holds several images, each in a group of its own: {', '.join(names)}")
    if file.in_pattern:
        notes.append("only the first file's headers are kept, with its time, exposure and place on the sky")
    return Dataset(variables, groups, notes=tuple(dict.fromkeys(notes)))


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    fits = require("astropy.io.fits", "fits")
    complaints = require("astropy.utils.exceptions", "fits").AstropyWarning
    with ignoring(complaints), file.stream() as stream, fits.open(stream, memmap=False) as units:
        yield units


def _check_end(file: File, units: Any) -> None:
    """Astropy only warns of a unit that is cut short, and goes on without it."""
    units.readall()
    last = units[-1].fileinfo()
    end = last["datLoc"] + last["datSpan"]
    if end - file.size >= 2880 or (end < file.size and b"XTENSION".startswith(file.read(end, min(file.size - end, 8)))):
        raise InputError("the file is damaged or cut short in its last unit", "Copy or download it again.")


def _text(header: Any) -> str:
    return str(header.tostring("\n", endcard=False, padding=False))


def _group_name(unit: Any, number: int, taken: dict[str, Any]) -> str:
    name = re.sub(r"[^\w-]+", "_", unit.name.lower()) or "unit"
    if name in taken or name in ("unit", "data", "x", "y", "z"):
        return f"{name}_{number}"
    return name


def _image(file: File, unit: Any, number: int, notes: list[str]) -> list[Variable]:
    header, shape = unit.header, unit.shape
    dims = _dims(header, len(shape))
    attrs = {"header": _text(header)}
    if placing := [f"{key} = {header[key]!r}" for key in sorted(header) if _PLACING.fullmatch(key)]:
        attrs["wcs"] = "\n".join(placing)
    if header.get("BUNIT"):
        attrs["units"] = header["BUNIT"]
    if hasattr(unit, "compression_type"):
        read, grain = _Tiles(file, number), tuple(map(int, unit.tile_shape))
        dtype = np.asarray(unit.section[(slice(0, 1),) * len(shape)]).dtype
        data = Variable("data", shape, dtype, dims, attrs, grain, read=read, copies=4)
    else:
        stored = np.dtype(_TYPES[header["BITPIX"]])
        data = strided_variable("data", file, unit.fileinfo()["datLoc"], shape, stored, dims, attrs)
        data = _scaled(data, header.get("BSCALE", 1), header.get("BZERO", 0), header.get("BLANK"))
    return [data, *_coordinates(unit, dims, notes)]


def _dims(header: Any, count: int) -> tuple[str, ...]:
    """FITS numbers its axes from the last. Those after the first two are named by their kind, such as freq."""
    names = ["x", "y"][:count]
    for axis in range(3, count + 1):
        kind = re.match(r"[a-z]*", str(header.get(f"CTYPE{axis}", "")).lower())
        name = (kind and kind[0]) or "z"
        names.append(f"{name}_{axis}" if name in (*names, "data") else name)
    return tuple(reversed(names))


def _coordinates(unit: Any, dims: tuple[str, ...], notes: list[str]) -> Iterator[Variable]:
    """For each axis whose world coordinate depends on no other axis, as a spectrum's does."""
    from astropy.wcs import WCS

    if not any(f"CRVAL{axis + 1}" in unit.header for axis in range(len(dims))):
        return
    elsewhere = "has no coordinate arrays; astropy.wcs.WCS reads them from the attribute `header`"
    try:
        wcs = WCS(unit.header)
        links = wcs.axis_correlation_matrix
        alone = [axis for axis in range(len(dims)) if links[axis].sum() == links[:, axis].sum() == links[axis, axis]]
        values = {axis: wcs.sub([axis + 1]).pixel_to_world_values(np.arange(unit.shape[-1 - axis])) for axis in alone}
    except (ValueError, KeyError, MemoryError):  # wcslib reports a distortion that it cannot set up as the last
        notes.append(f"an image whose world coordinates Astropy cannot separate {elsewhere}")
        return
    if len(alone) < len(dims):
        notes.append(f"the projection of the sky {elsewhere}")
    for axis, world in values.items():
        attrs = {"long_name": wcs.wcs.ctype[axis], "units": wcs.world_axis_units[axis]}
        name = dims[-1 - axis]
        yield held_variable(name, world, (name,), {key: value for key, value in attrs.items() if value})


def _columns(file: File, table: Any, notes: list[str]) -> Iterator[Variable]:
    rows, width = table.header["NAXIS2"], table.header["NAXIS1"]
    for column in table.columns:
        dtype, offset = table.columns.dtype.fields[column.name]
        if not re.fullmatch(r"\d*[BIJKEDCMA]\d*", str(column.format)) or not dtype.itemsize:
            notes.append(f"the column {column.name} of {table.name} is dropped: it is of the type {column.format}")
            continue
        name = column.name.replace("/", "_")
        dims = ("row", *(f"{name}_dim_{axis}" for axis in range(dtype.ndim)))
        start, stored = table.fileinfo()["datLoc"] + offset, dtype.base.newbyteorder(">")
        attrs = {"units": column.unit} if column.unit else {}
        variable = strided_variable(name, file, start, (rows, *dtype.shape), stored, dims, attrs, first_stride=width)
        yield _scaled(variable, column.bscale or 1, column.bzero or 0, column.null)


def _scaled(variable: Variable, scale: float, zero: float, blank: Any) -> Variable:
    """FITS has no unsigned integers but bytes, and stores them shifted by half their range."""
    stored, attrs = variable.dtype, dict(variable.attrs)
    half = 2 ** (8 * stored.itemsize - 1)
    is_shifted = scale == 1 and zero == {"i": half, "u": -half}.get(stored.kind)
    if isinstance(blank, int) and stored.kind in "iu":
        attrs["_FillValue"] = blank + int(zero) if is_shifted else blank
    if is_shifted:
        dtype = np.dtype(f"{'u' if stored.kind == 'i' else 'i'}{stored.itemsize}")
        return replace(variable, dtype=dtype, attrs=attrs, read=_Shifted(variable.read, dtype), copies=3)
    if (scale, zero) != (1, 0):
        attrs |= {"scale_factor": float(scale), "add_offset": float(zero)}
    return replace(variable, attrs=attrs)


@dataclass(frozen=True)
class _Shifted:
    read: Read
    dtype: np.dtype[Any]

    def __call__(self, region: Region) -> NDArray[Any]:
        bits = self.read(region).astype(f"u{self.dtype.itemsize}")
        bits ^= bits.dtype.type(1 << 8 * self.dtype.itemsize - 1)
        return bits.view(self.dtype)


@dataclass(frozen=True)
class _Tiles:
    """An image that is compressed in tiles, as by fpack. Astropy unpacks its values."""

    file: File
    number: int

    def __call__(self, region: Region) -> NDArray[Any]:
        with _opened(self.file) as units:
            return np.asarray(units[self.number].section[region])
