"""VTK image data, as XML (.vti) or in the legacy format, through VTK."""

from __future__ import annotations

import contextlib
import locale
import math
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError, require
from hpckit.store.layout import Region, Shape
from hpckit.store.sources.base import Dataset, Variable, held_variable
from hpckit.store.sources.files import File

_LEGACY = b"# vtk DataFile"
#: VTK reports errors to one window for the whole process.
_LIBRARY = threading.RLock()


def is_vtk(_: File, head: bytes) -> bool:
    return head.startswith(_LEGACY) or (head.lstrip().startswith(b"<") and b"<VTKFile" in head)


def read_vtk(file: File) -> Dataset:
    head = file.read(0, min(file.size, 4096))
    kind = re.search(rb"""<VTKFile[^>]*?\stype=["'](\w+)|\nDATASET\s+(\w+)""", head)
    name = (kind[1] or kind[2]).decode() if kind else "of no known kind"
    if name not in ("ImageData", "STRUCTURED_POINTS"):
        remedy = "Save it as one .vti file, in ParaView after Resample To Image if it is no regular grid."
        raise InputError(f"it is VTK {name}, and only image data in one file is read", remedy)
    require("vtkmodules", "vtk")
    # VTK gives zeros for raw data that is not there.
    if not head.startswith(_LEGACY) and b"</VTKFile>" not in file.read(max(file.size - 256, 0), min(file.size, 256)):
        raise InputError("the file is damaged or cut short: it lacks its closing tag", "Copy or download it again.")
    whole = ""
    if head.startswith(_LEGACY):
        whole = "VTK reads a file of its legacy format whole; save it as .vti with binary data"
    elif re.search(rb"""format=["']ascii""", head):
        whole = "VTK parses an array of text whole; save it as .vti with binary data"
    with _LIBRARY:
        image, bounds = _sample(file)
        variables, notes = list[Variable](), list[str]()
        for on_cells in (False, True):
            arrays = image.GetCellData() if on_cells else image.GetPointData()
            if arrays.GetNumberOfArrays():
                axes = _axes(image, bounds, on_cells)
                taken = {variable.name for variable in (*variables, *axes)}
                variables += [*axes, *_arrays(file, arrays, axes, bounds, on_cells, whole, taken, notes)]
        attrs = _attributes(image, notes)
    if not image.GetDirectionMatrix().IsIdentity():
        notes.append("its grid is turned by the attribute `direction`, and the coordinates run along its own axes")
    if b"TimeValues=" in head:
        notes.append("it holds several time steps, and all but the first are dropped")
    return Dataset(variables, {"": attrs}, notes=tuple(notes))


def _axes(image: Any, bounds: Shape, on_cells: bool) -> list[Variable]:
    axes = []
    for axis in (2, 1, 0):
        numbers = np.arange(bounds[2 * axis], bounds[2 * axis + 1] + 1, dtype=float)
        name, attrs = "xyz"[axis], {"axis": "XYZ"[axis]}
        if on_cells:
            name += "_cell"
            numbers = numbers[:-1] + 0.5 if len(numbers) > 1 else numbers
        if axis == 2:
            attrs["positive"] = "up"
        axes.append(held_variable(name, image.GetOrigin()[axis] + image.GetSpacing()[axis] * numbers, (name,), attrs))
    return axes


def _arrays(
    file: File,
    arrays: Any,
    axes: list[Variable],
    bounds: Shape,
    on_cells: bool,
    whole: str,
    taken: set[str],
    notes: list[str],
) -> Iterator[Variable]:
    for number in range(arrays.GetNumberOfArrays()):
        stored = arrays.GetArrayName(number)
        if not _is_numeric(arrays.GetAbstractArray(number)):
            notes.append(f"its array {stored} is dropped: it does not hold numbers")
            continue
        sample = _numbers(arrays.GetArray(number))
        name = (stored or "data").replace("/", "_")
        if name in taken:
            name += "_cells" if on_cells else "_points"
        shape = (*(axis.shape[0] for axis in axes), *sample.shape[1:])
        dims = (*(axis.name for axis in axes), f"{name}_component")[: len(shape)]
        grain = shape if whole else (1, *shape[1:])
        read = _Planes(file, stored, on_cells, bounds, shape)
        yield Variable(name, shape, sample.dtype, dims, {}, grain, read=read, copies=3, unstreamable=whole)


def _attributes(image: Any, notes: list[str]) -> dict[str, Any]:
    matrix, fields = image.GetDirectionMatrix(), image.GetFieldData()
    direction = [[matrix.GetElement(row, column) for column in range(3)] for row in range(3)]
    attrs: dict[str, Any] = {"origin": image.GetOrigin(), "spacing": image.GetSpacing(), "direction": direction}
    for field in map(fields.GetAbstractArray, range(fields.GetNumberOfArrays())):
        if field.GetNumberOfValues() > 1000:
            notes.append(f"its field data {field.GetName()} is dropped: it has over 1,000 values")
        elif _is_numeric(field):
            attrs[field.GetName()] = _numbers(field).copy()
        else:
            attrs[field.GetName()] = np.array([str(field.GetValue(n)) for n in range(field.GetNumberOfValues())])
    return attrs


def _is_numeric(array: Any) -> bool:
    return bool(array.IsNumeric() and not array.IsA("vtkBitArray"))


def _numbers(array: Any) -> NDArray[Any]:
    from vtkmodules.util.numpy_support import vtk_to_numpy

    return np.asarray(vtk_to_numpy(array))


@contextlib.contextmanager
def _checked() -> Iterator[None]:
    """VTK only prints that a file is damaged, and then gives zeros or whatever was in memory."""
    from vtkmodules.vtkCommonCore import vtkLogger, vtkOutputWindow, vtkStringOutputWindow

    window, before = vtkStringOutputWindow(), vtkOutputWindow.GetInstance()
    own_locale = locale.setlocale(locale.LC_ALL)
    vtkOutputWindow.SetInstance(window)
    vtkLogger.SetStderrVerbosity(vtkLogger.VERBOSITY_OFF)
    try:
        yield
    finally:
        locale.setlocale(locale.LC_ALL, own_locale)  # the legacy reader of VTK 9.4 leaves the process in ASCII
        vtkOutputWindow.SetInstance(before)
        vtkLogger.SetStderrVerbosity(vtkLogger.VERBOSITY_INFO)
    if lines := window.GetOutput().strip().splitlines():
        _reader.cache_clear()
        words = re.sub(r"^vtk\w+ \(\w+\): ", "", lines[min(1, len(lines) - 1)])
        raise InputError(f"the file is damaged or cut short: {words}", "Copy or download it again.")


@lru_cache(1)
def _reader(file: File) -> Any:
    """The last file's is kept, since it parses all of the XML."""
    if file.read(0, len(_LEGACY)) == _LEGACY:
        from vtkmodules.vtkIOLegacy import vtkStructuredPointsReader

        reader = vtkStructuredPointsReader()
        for kind in ("Scalars", "Vectors", "Normals", "Tensors", "ColorScalars", "TCoords", "Fields"):
            getattr(reader, f"ReadAll{kind}On")()
    else:
        from vtkmodules.vtkIOXML import vtkXMLImageDataReader

        reader = vtkXMLImageDataReader()
    reader.SetFileName(file.path)
    reader.UpdateInformation()
    return reader


def _load(reader: Any, bounds: Shape) -> Any:
    """An image that covers `bounds`: the first and last point along x, y and z."""
    if reader.IsA("vtkXMLReader"):
        reader.UpdateExtent(bounds)
    else:
        reader.Update()
    return reader.GetOutput()


def _sample(file: File) -> tuple[Any, Shape]:
    """A corner of the image, which shows its arrays and their types, and the bounds of all of it."""
    from vtkmodules.vtkCommonExecutionModel import vtkStreamingDemandDrivenPipeline

    _reader.cache_clear()
    with _checked():
        reader = _reader(file)
    bounds = reader.GetOutputInformation(0).Get(vtkStreamingDemandDrivenPipeline.WHOLE_EXTENT())
    corner = [min(bounds[index & ~1] + index % 2, bounds[index]) for index in range(6)]
    with _checked():
        return _load(reader, tuple(corner)), tuple(bounds)


@dataclass(frozen=True)
class _Planes:
    file: File
    name: str
    on_cells: bool
    bounds: Shape
    shape: Shape

    def __call__(self, region: Region) -> NDArray[Any]:
        first = self.bounds[4] + region[0].start
        last = min(self.bounds[4] + region[0].stop - 1 + self.on_cells, self.bounds[5])
        with _LIBRARY:
            with _checked():
                reader = _reader(self.file)
                if reader.IsA("vtkXMLReader"):
                    self._choose(reader)
                image = _load(reader, (*self.bounds[:4], first, last))
            values = _numbers((image.GetCellData() if self.on_cells else image.GetPointData()).GetArray(self.name))
            planes = values.reshape(values.size // math.prod(self.shape[1:]), *self.shape[1:])
            skipped = first - image.GetExtent()[4]
            return planes[(slice(skipped, skipped + region[0].stop - region[0].start), *region[1:])].copy()

    def _choose(self, reader: Any) -> None:
        selections = [reader.GetPointDataArraySelection(), reader.GetCellDataArraySelection()]
        for on_cells, selection in enumerate(selections):
            for number in range(selection.GetNumberOfArrays()):
                name = selection.GetArrayName(number)
                selection.SetArraySetting(name, on_cells == self.on_cells and name == self.name)
