"""MRC and CCP4 maps, whose header mrcfile reads."""

from __future__ import annotations

from typing import Any

import numpy as np

from hpckit.model.errors import InputError, require
from hpckit.store.sources.base import Dataset, Variable, held_variable, ignoring
from hpckit.store.sources.files import File
from hpckit.store.sources.strided import strided_variable

_HEADER = 1024
_IMOD = 1146047817


def is_mrc(file: File, head: bytes) -> bool:
    """Older files and some microscopes' lack the mark."""
    return head[208:212] in (b"MAP ", b"MAP\0") or file.suffix in (".mrc", ".mrcs", ".ccp4")


def read_mrc(file: File) -> Dataset:
    require("mrcfile", "mrc")
    from mrcfile import mrcinterpreter, utils

    file.require(_HEADER)
    with file.stream() as stream, ignoring(RuntimeWarning):  # about a missing mark or machine stamp
        header = mrcinterpreter.MrcInterpreter(stream, permissive=True, header_only=True).header
    try:
        dtype = utils.data_dtype_from_header(header)
    except ValueError:
        cause = f"its values are of the mode {header.mode}, which mrcfile does not read"
        raise InputError(cause, "Check that it is MRC, and convert it to mode 2, as with IMOD's newstack.") from None
    if header.mode == 0 and _has_unsigned_bytes(file, header):
        dtype = np.dtype("u1")
    shape = tuple(map(int, utils.data_shape_from_header(header)))
    if min(shape) < 1 or header.nsymbt < 0:
        raise InputError(f"its header is damaged: it gives the shape {shape}", "Check that it is MRC.")
    # Sections, rows and columns may each run along any of the cell's axes.
    order = (int(header.maps), int(header.mapr), int(header.mapc))
    names = ["xyz"[axis - 1] for axis in order] if sorted(order) == [1, 2, 3] else [*"zyx"]
    dims = ("volume", *names)[-len(shape) :]
    data = strided_variable("data", file, _HEADER + int(header.nsymbt), shape, dtype, dims, _attributes(header))
    notes = []
    if header.nsymbt:
        notes.append(f"its extended header of {int(header.nsymbt):,} bytes is dropped")
    if any(angle not in (0, 90) for angle in header.cellb.item()):
        notes.append("its cell is oblique, and the coordinates are distances along the cell's edges")
    starts = dict(zip(names, (header.nzstart, header.nystart, header.nxstart), strict=True))
    return Dataset([data, *_coordinates(header, data, starts)], notes=tuple(notes))


def _has_unsigned_bytes(file: File, header: Any) -> bool:
    """IMOD marks its files, and sets a flag where their bytes are signed as the standard wants."""
    stamp, flags = np.frombuffer(file.read(152, 8), header.mode.dtype)
    return bool(stamp == _IMOD and not flags & 1)


def _attributes(header: Any) -> dict[str, Any]:
    numbers = ("nxstart", "nystart", "nzstart", "mx", "my", "mz", "cella", "cellb", "origin", "ispg", "nversion")
    labels = (label.decode(errors="replace").strip() for label in header.label[: max(header.nlabl, 0)])
    return {**{key: header[key].item() for key in numbers}, "labels": "\n".join(labels)}


def _coordinates(header: Any, data: Variable, starts: dict[str, Any]) -> list[Variable]:
    """Electron microscopy states an origin, and crystallography the first cell's number."""
    variables = []
    for dim, length in zip(data.dims, data.shape, strict=True):
        if dim not in starts or header[f"m{dim}"] <= 0 or not header.cella[dim] > 0:
            continue
        voxel = float(header.cella[dim]) / int(header[f"m{dim}"])
        first = float(header.origin[dim]) if any(header.origin.item()) else int(starts[dim]) * voxel
        attrs = {"units": "angstrom", "axis": dim.upper()}
        if dim == "z":
            attrs["positive"] = "up"
        variables.append(held_variable(dim, first + voxel * np.arange(length), (dim,), attrs))
    return variables
