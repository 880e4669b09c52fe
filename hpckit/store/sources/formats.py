"""Tells a file's format by its content, and hands it to that format's reader."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError, suggest
from hpckit.store.options import Options
from hpckit.store.sources import backends, fits, geotiff, grib, mrc, netcdf4, nifti, segy, tiff, vtk
from hpckit.store.sources.base import Dataset, select
from hpckit.store.sources.files import File, has_ranges
from hpckit.store.sources.netcdf3 import read_netcdf3
from hpckit.store.sources.spool import compression_of, download, unpack
from hpckit.store.sources.strided import read_npy, read_raw

ENTRY_POINTS = "hpckit.readers"
_HEAD = 4096


@dataclass(frozen=True)
class Reader:
    """A file format. A package adds one as an entry point in the group `hpckit.readers`, under the format's name.

    Args:
        recognises: Is given the file and its first 4 KiB, and says whether it is of this format.
        read: Is given the file, and describes its arrays without loading them. Its keyword arguments are the user's
            `reader_options`.
        local: Whether it needs `file.path` to be a path. A file at a URL is then downloaded first.
    """

    recognises: Callable[[File, bytes], bool]
    read: Callable[..., Dataset]
    local: bool = False


def _starts(*magic: bytes) -> Callable[[File, bytes], bool]:
    return lambda _, head: head.startswith(magic)


#: In the order in which they are asked. The later formats have no sure mark at their start.
_READERS = {
    "npy": Reader(_starts(b"\x93NUMPY"), read_npy),
    "netcdf3": Reader(_starts(b"CDF\1", b"CDF\2", b"CDF\5"), read_netcdf3),
    "geotiff": Reader(geotiff.is_geotiff, geotiff.read_geotiff),
    "tiff": Reader(tiff.is_tiff, tiff.read_tiff),
    "hdf5": Reader(netcdf4.is_hdf5, netcdf4.read_netcdf4),
    "fits": Reader(_starts(b"SIMPLE  ="), fits.read_fits),
    "vtk": Reader(vtk.is_vtk, vtk.read_vtk, local=True),
    "nifti": Reader(nifti.is_nifti, nifti.read_nifti),
    "mrc": Reader(mrc.is_mrc, mrc.read_mrc),
    "grib": Reader(grib.is_grib, grib.read_grib, local=True),
    "segy": Reader(segy.is_segy, segy.read_segy, local=True),
}
#: What a file that no reader takes may be: where its mark stands, the marks, the cause and the remedy.
_OTHERS: tuple[tuple[int, tuple[bytes, ...], str, str], ...] = (
    (128, (b"DICM",), "it is DICOM, which hpckit does not read", "Convert it to NIfTI, as with dcm2niix."),
    (257, (b"ustar",), "it is a tar archive", "Unpack it, or name a member as in tar://a.nc::file:///data/a.tar."),
    (0, (b"\x28\xb5\x2f\xfd",), "it is compressed as a whole, with Zstandard", "Unpack it first."),
    (0, (b"\x1f\x8b", b"\x1f\x9d"), "it is compressed as a whole, twice or with `compress`", "Unpack it first."),
    (0, (b"PK\3\4",), "it is a zip or .npz archive", "Unpack it, or name a member as in zip://a.npy::file:///data/a.npz."),
    (0, (b"\x0e\x03\x13\x01",), "it is HDF4, which hpckit does not read", "Convert it, as with h4toh5."),
    (0, (b"version https://git-lfs",), "it is a Git LFS pointer", "Fetch the data with `git lfs pull`."),
)  # fmt: skip


def open_file(file: File, options: Options, spool: Path) -> Dataset:
    """The arrays that `options` asks for. What cannot be read where it lies is first copied into the folder `spool`."""
    if not has_ranges(file):
        file = download(file, spool)
    if not file.size:
        raise InputError("the file is empty", "Copy or download it again.")
    head = _head(file)
    # A raw file may begin with any bytes.
    if (kind := compression_of(head)) and (not options.shape or file.suffix == kind.suffix):
        file = unpack(file, kind, spool)
        head = _head(file)
    if options.shape:
        return _chosen(read_raw(file, options), options)
    try:
        reader = find_reader(options.reader) if options.reader else _recognise(file, head)
        if reader.local and file.filesystem is not None:
            file = download(file, spool)
        return read_with(reader, file, options)
    except Exception:
        # The first 128 bytes of DICOM are free, and may pose as TIFF's.
        if not options.reader and head[128:132] == b"DICM" and (known := _what_it_is(head)):
            raise known from None
        raise


def read_with(reader: Reader, file: File, options: Options) -> Dataset:
    given = options.reader_options or {}
    parameters = list(inspect.signature(reader.read).parameters.values())[1:]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        known = [parameter.name for parameter in parameters]
        for key in sorted(given.keys() - known):
            raise InputError(f"this format's reader has no option '{key}'", suggest(key, known))
    return _chosen(reader.read(file, **given), options)


def find_reader(name: str) -> Reader:
    """One of hpckit's, one of another package's, `xarray`, or `xarray:ENGINE`."""
    family, _, engine = name.partition(":")
    if family == "xarray":
        return _through_xarray(engine or None)
    if name in _READERS:
        return _READERS[name]
    if name not in _entry_points():
        raise InputError(f"there is no reader '{name}'", suggest(name, [*_READERS, *_entry_points(), "xarray"]))
    return _load(name)


def _head(file: File) -> bytes:
    return file.read(0, min(file.size, _HEAD))


def _chosen(dataset: Dataset, options: Options) -> Dataset:
    variables = select(dataset.variables, options.variables)
    for variable in variables:
        if variable.name in dataset.unreadable:
            raise dataset.unreadable[variable.name]
    return replace(dataset, variables=variables)


def _recognise(file: File, head: bytes) -> Reader:
    for reader in _all_readers():
        if reader.recognises(file, head):
            return reader
    if known := _what_it_is(head):
        raise known
    if engine := backends.engine_for(file):
        return _through_xarray(engine)
    remedy = (
        "Give netCDF, HDF5, Zarr, .npy, TIFF, GRIB, SEG-Y, VTK, MRC, FITS or NIfTI, describe a raw file with --shape "
        "and --dtype, or name a back end with --reader xarray:ENGINE."
    )
    raise InputError("its format is not one that hpckit reads", remedy)


def _all_readers() -> Iterator[Reader]:
    """Other packages' readers come last, so that installing one changes no result, and are loaded only if need be."""
    yield from _READERS.values()
    yield from map(_load, sorted(_entry_points()))


def _through_xarray(engine: str | None) -> Reader:
    return Reader(lambda *_: False, partial(backends.read_with_xarray, engine), local=True)


@cache
def _entry_points() -> Mapping[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINTS)}


def _load(name: str) -> Reader:
    point = _entry_points()[name]
    remedy = f"Mend or uninstall the package that provides {point.value}."
    try:
        reader = point.load()
    except Exception as error:  # importing another package can raise anything
        raise InputError(f"the reader '{name}' cannot be loaded: {error}", remedy) from None
    if not isinstance(reader, Reader):
        raise InputError(f"the reader '{name}' is not a hpckit.readers.Reader", remedy)
    return reader


def _what_it_is(head: bytes) -> InputError | None:
    for offset, marks, cause, remedy in _OTHERS:
        if head.startswith(marks, offset):
            return InputError(cause, remedy)
    text = head.lstrip().lower()
    if text.startswith(b"<") and (b"<html" in text or b"<!doctype html" in text):
        return InputError("it is a web page", "Check the URL, and whether it needs a login.")
    if text.startswith(b"<?xml"):
        return InputError("it is an XML document", "If a server sent it in place of the data, check the URL.")
    return None
