"""NIfTI 1 and 2, whose header nibabel reads. The axes are in nibabel's order, so that its affine applies."""

from __future__ import annotations

from typing import Any

import numpy as np

from hpckit.model.errors import InputError, require
from hpckit.store.sources.base import Dataset, Variable, held_variable
from hpckit.store.sources.files import File
from hpckit.store.sources.strided import strided_variable

_LENGTHS = {"meter": "m", "mm": "mm", "micron": "um"}
#: What the fourth axis is, by its unit.
_FOURTH = {
    "sec": ("time", "s"), "msec": ("time", "ms"), "usec": ("time", "us"),
    "hz": ("frequency", "Hz"), "ppm": ("shift", "ppm"), "rads": ("frequency", "rad/s"),
}  # fmt: skip


def is_nifti(_: File, head: bytes) -> bool:
    return head[344:348] in (b"n+1\0", b"ni1\0") or head[4:8] in (b"n+2\0", b"ni2\0")


def read_nifti(file: File) -> Dataset:
    nibabel = require("nibabel", "nifti")
    kind = nibabel.Nifti2Header if file.read(4, 4) in (b"n+2\0", b"ni2\0") else nibabel.Nifti1Header
    with file.stream() as stream:
        header = kind.from_fileobj(stream, check=False)
    if not header["magic"].item().startswith(b"n+"):
        raise InputError(
            "it is the header of a pair of .hdr and .img", "Make one file of them: nib-convert a.hdr a.nii"
        )
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    notes: list[str] = []
    axes = _spatial_axes(header, shape, notes) + _further_axes(header, shape)
    dims = tuple(axis.name for axis in axes)
    if dtype.names:  # red, green and blue, which vary fastest
        shape, dims, dtype = (len(dtype.names), *shape), ("channel", *dims), np.dtype("u1")
    offset = max(header.get_data_offset(), header.single_vox_offset)
    data = strided_variable("data", file, offset, shape, dtype, dims, _attributes(header), fortran=True)
    if header.extensions:
        notes.append(f"its header's extensions are dropped: {', '.join(map(str, header.extensions.get_codes()))}")
    return Dataset([data, *axes], notes=tuple(notes))


def _attributes(header: Any) -> dict[str, Any]:
    attrs = {"affine": header.get_best_affine().tolist(), "header": {key: header[key] for key in header}}
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        attrs |= {"scale_factor": slope, "add_offset": intercept}
    return attrs


def _spatial_axes(header: Any, shape: tuple[int, ...], notes: list[str]) -> list[Variable]:
    """x, y and z where the voxels are in line with them. Otherwise i, j and k, as distances from the first voxel."""
    affine, unit = header.get_best_affine(), header.get_xyzt_units()[0]
    attrs = {"units": _LENGTHS[unit]} if unit in _LENGTHS else {}
    steps = np.linalg.norm(affine[:3, :3], axis=0)
    in_line = np.allclose(np.abs(affine[:3, :3]), np.diag(steps), rtol=0, atol=1e-6 * steps.max())
    if not in_line:
        notes.append("its voxels are not in line with x, y and z; the attribute `affine` places them")
    axes = []
    for axis, length in enumerate(shape[:3]):
        if in_line:
            name, values = "xyz"[axis], affine[axis, 3] + affine[axis, axis] * np.arange(length)
        else:
            name, values = "ijk"[axis], steps[axis] * np.arange(length)
        own = {**attrs, "axis": "XYZ"[axis]}
        if axis == 2:
            own["positive"] = "up"
        axes.append(held_variable(name, values, (name,), own))
    return axes


def _further_axes(header: Any, shape: tuple[int, ...]) -> list[Variable]:
    axes = []
    for axis, length in list(enumerate(shape))[3:]:
        name, values, attrs = f"dim_{axis}", np.arange(length), {}
        if axis == 3 and header.get_xyzt_units()[1] in _FOURTH and header.get_zooms()[3] > 0:
            name, attrs["units"] = _FOURTH[header.get_xyzt_units()[1]]
            values = float(header["toffset"]) + float(header.get_zooms()[3]) * values
        axes.append(held_variable(name, values, (name,), attrs))
    return axes
