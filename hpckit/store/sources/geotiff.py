"""GeoTIFF, through rasterio. Its place on the Earth is written as rioxarray and GDAL read it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import require
from hpckit.store.layout import Region
from hpckit.store.sources.base import Dataset, Variable, held_variable, ignoring
from hpckit.store.sources.files import File
from hpckit.store.sources.tiff import first_tags, is_tiff, read_tiff

_MAPPING = "spatial_ref"
#: The pixel scale, the tie points, the transformation, the geo keys, and GDAL's nodata.
_GEO_TAGS = {33550, 33922, 34264, 34735, 42113}


def is_geotiff(file: File, head: bytes) -> bool:
    return is_tiff(file, head) and not _GEO_TAGS.isdisjoint(first_tags(file))


def read_geotiff(file: File) -> Dataset:
    """The pixels are named and ordered as those of any TIFF."""
    with _opened(file) as raster:
        # GDAL sees only the first image of a stack.
        images = read_tiff(file).variables if raster.subdatasets else _images(file, raster)
        coordinates, placed = _coordinates(raster), {}
        if coordinates:
            placed = {"grid_mapping": _MAPPING, "coordinates": _MAPPING}
        variables = []
        for image in images:
            attrs = dict(image.attrs)
            if image.name == "data":
                attrs |= _attributes(raster)
            if {"y", "x"} <= {*image.dims}:
                attrs |= placed
            variables.append(replace(image, attrs=attrs))
        return Dataset([*variables, *coordinates], notes=tuple(_notes(raster)))


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    rasterio = require("rasterio", "geotiff")

    def remote(path: str, mode: str = "rb") -> IO[bytes]:
        if path != "source.tif":  # GDAL looks for files beside it
            raise FileNotFoundError(path)
        return file.stream()

    with rasterio.Env():
        with ignoring(rasterio.errors.NotGeoreferencedWarning):
            if file.filesystem is None:
                raster = rasterio.open(file.path, driver="GTiff")
            else:
                raster = rasterio.open("source.tif", driver="GTiff", opener=remote)
        with raster:
            yield raster


def _images(file: File, raster: Any) -> list[Variable]:
    dims: tuple[str, ...] = ("y", "x")
    if raster.count > 1 and raster.interleaving.name == "pixel":
        dims = ("y", "x", "sample")
    elif raster.count > 1:
        dims = ("sample", "y", "x")
    lengths = {"sample": raster.count, "y": raster.height, "x": raster.width}
    block = dict(zip("yx", raster.block_shapes[0], strict=True))
    block["sample"] = raster.count if dims[-1] == "sample" else 1

    def variable(name: str, dims: tuple[str, ...], dtype: str) -> Variable:
        shape, grain = (tuple(sizes[dim] for dim in dims) for sizes in (lengths, block))
        read = _Window(file, dims, is_mask=name == "mask")
        return Variable(name, shape, np.dtype(dtype), dims, {}, grain, read=read, copies=3)

    images = [variable("data", dims, raster.dtypes[0].replace("complex_int16", "complex64"))]
    if _has_mask(raster):
        images.append(replace(variable("mask", ("y", "x"), "u1"), attrs={"long_name": "0 where there is no data"}))
    return images


def _has_mask(raster: Any) -> bool:
    return [flag.name for flag in raster.mask_flag_enums[0]] == ["per_dataset"]


def _attributes(raster: Any) -> dict[str, Any]:
    attrs: dict[str, Any] = dict(raster.tags())
    if raster.count == 1:
        attrs |= raster.tags(1)
    elif any(band_tags := [raster.tags(band) for band in raster.indexes]):
        attrs["band_tags"] = band_tags
    # A file that was made from netCDF repeats these as text, and GDAL's own fields hold the true ones.
    for key in ("_FillValue", "missing_value", "scale_factor", "add_offset", "coordinates", "grid_mapping"):
        attrs.pop(key, None)
    if "TIFFTAG_IMAGEDESCRIPTION" in attrs:
        attrs["description"] = attrs.pop("TIFFTAG_IMAGEDESCRIPTION")
    if raster.nodata is not None:
        attrs["_FillValue"] = raster.nodata
    if _is_scaled_by_band(raster):
        attrs |= {"scales": raster.scales, "offsets": raster.offsets}
    elif (raster.scales[0], raster.offsets[0]) != (1, 0):
        attrs |= {"scale_factor": raster.scales[0], "add_offset": raster.offsets[0]}
    for shared, each, values in (
        ("long_name", "band_names", raster.descriptions),
        ("units", "band_units", raster.units),
    ):
        if any(values) and len(set(values)) == 1:
            attrs[shared] = values[0]
        elif any(values):
            attrs[each] = values
    if raster.colorinterp[0].name == "palette":
        attrs["palette"] = list(raster.colormap(1).values())
    points, crs = raster.gcps
    if points:
        attrs |= {"gcps": [point.asdict() for point in points], "gcp_crs": crs and crs.to_wkt()}
    if raster.rpcs:
        attrs["rpcs"] = raster.rpcs.to_dict()
    return attrs


def _is_scaled_by_band(raster: Any) -> bool:
    return len(set(zip(raster.scales, raster.offsets, strict=True))) > 1


def _coordinates(raster: Any) -> list[Variable]:
    """The grid mapping, and the pixels' centres unless the grid is turned."""
    transform, crs = raster.transform, raster.crs
    if not crs and transform.is_identity:
        return []
    mapping = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
    x_attrs, y_attrs = {"axis": "X"}, {"axis": "Y"}
    if crs:
        mapping |= dict.fromkeys(("crs_wkt", "spatial_ref"), crs.to_wkt())
        unit = crs.units_factor[0]
        if crs.is_geographic and unit.lower().startswith("degree"):
            x_attrs |= {"standard_name": "longitude", "units": "degrees_east"}
            y_attrs |= {"standard_name": "latitude", "units": "degrees_north"}
        else:
            x_attrs |= {"standard_name": "projection_x_coordinate", "units": unit}
            y_attrs |= {"standard_name": "projection_y_coordinate", "units": unit}
    variables = [held_variable(_MAPPING, np.int64(0), (), mapping)]
    if not _is_turned(transform):
        x = transform.c + transform.a * (np.arange(raster.width) + 0.5)
        y = transform.f + transform.e * (np.arange(raster.height) + 0.5)
        variables += [held_variable("y", y, ("y",), y_attrs), held_variable("x", x, ("x",), x_attrs)]
    return variables


def _is_turned(transform: Any) -> bool:
    return bool(transform.b or transform.d)


def _notes(raster: Any) -> Iterator[str]:
    if raster.overviews(1):
        yield "its overviews are dropped; only the full resolution is staged"
    if _is_turned(raster.transform):
        yield f"its grid is turned, so it has no x and y coordinates; the transform is in {_MAPPING}"
    if raster.gcps[0] or raster.rpcs:
        yield "its control points or RPCs are kept as attributes, and give no coordinates"
    if _is_scaled_by_band(raster):
        yield "its bands are scaled differently, so xarray will not unpack them; see the attributes scales and offsets"
    if _has_mask(raster):
        yield "its mask is the array `mask`, and is not applied to `data`"
    ordinary = {"IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "SUBDATASETS", "RPC"}
    if domains := sorted(set(raster.tag_namespaces()) - ordinary):
        yield f"its metadata in the domains {', '.join(domains)} is dropped"


@dataclass(frozen=True)
class _Window:
    file: File
    dims: tuple[str, ...]
    is_mask: bool

    def __call__(self, region: Region) -> NDArray[Any]:
        parts = dict(zip(self.dims, region, strict=True))
        window = tuple((parts[dim].start, parts[dim].stop) for dim in "yx")
        with _opened(self.file) as raster:
            if self.is_mask:
                return np.asarray(raster.read_masks(1, window=window))
            if "sample" not in parts:
                return np.asarray(raster.read(1, window=window))
            bands = np.asarray(raster.read(raster.indexes[parts["sample"]], window=window))
            return np.moveaxis(bands, 0, self.dims.index("sample"))
