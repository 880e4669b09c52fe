"""Each field's format is written by that field's library, staged, and compared with what the library reads."""

import bz2
import gzip
import locale
import lzma
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import hpckit
from hpckit.store.options import Options
from hpckit.store.sources import open_source
from tests.store.tools import flip_a_bit, loaded, noise, values

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",  # fsspec keeps its sessions until Python exits
    "ignore::PendingDeprecationWarning:(rasterio|rioxarray)",
    "ignore:numpy.ndarray size changed:RuntimeWarning",
)

CUBE = np.round(noise(6, 20, 34))
UTM = {"crs": "EPSG:32633", "transform": (30, 0, 5e5, 0, -30, 46e5)}


def notes(source, **options):
    return "\n".join(hpckit.plan_stage(source, "dry.zarr", **options)["notes"])


def write_geotiff(name, cube=CUBE, transform=UTM["transform"], then=lambda raster: None, **profile):
    rasterio = pytest.importorskip("rasterio")
    size = dict(zip(("count", "height", "width"), cube.shape, strict=True))
    profile = {"crs": UTM["crs"], "transform": rasterio.Affine(*transform), "interleave": "band", **size, **profile}
    with rasterio.open(name, "w", driver="GTiff", dtype=cube.dtype, **profile) as raster:
        raster.write(cube)
        then(raster)


def write_grib(name, fields=None, sample="regular_ll_sfc_grib2"):
    """`fields` are pairs of a plane and its keys."""
    eccodes = pytest.importorskip("eccodes")
    with open(name, "wb") as file:
        for plane, keys in fields or [(plane, {"dataDate": 20240101 + day}) for day, plane in enumerate(CUBE)]:
            rows, columns = plane.shape
            grid = {
                "Ni": columns, "Nj": rows, "iDirectionIncrementInDegrees": 1, "jDirectionIncrementInDegrees": 1,
                "latitudeOfFirstGridPointInDegrees": 60, "latitudeOfLastGridPointInDegrees": 61 - rows,
                "longitudeOfFirstGridPointInDegrees": 0, "longitudeOfLastGridPointInDegrees": columns - 1,
                "bitmapPresent": int(np.isnan(plane).any()),
            }  # fmt: skip
            message = eccodes.codes_grib_new_from_samples(sample)
            for key, value in (grid | keys).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, np.nan_to_num(plane, nan=9999).ravel().astype(float))
            eccodes.codes_write(message, file)
            eccodes.codes_release(message)


def write_segy(name, cube=CUBE, order=None, format=1, endian="big", lines=(189, 193), interval=2000):
    segyio = pytest.importorskip("segyio")
    places = order or list(np.ndindex(cube.shape[:-1]))
    spec = segyio.spec()
    spec.format, spec.samples, spec.tracecount, spec.endian = format, range(cube.shape[-1]), len(places), endian
    with segyio.create(name, spec) as file:
        file.bin.update({3217: interval, 3255: 1})
        for number, place in enumerate(places):
            fields = {lines[0]: 100 + place[0], lines[1]: 2 * place[1], 37: 50 * sum(place[2:])}
            file.header[number] = fields | {181: 125 * place[0], 71: -10, 89: 1, 109: 8}
            file.trace[number] = cube[place].astype(file.dtype)


def write_vtk(name, settings=(), cells=None, flow=None):
    pytest.importorskip("vtkmodules")
    from vtkmodules import vtkCommonDataModel, vtkIOLegacy, vtkIOXML
    from vtkmodules.util.numpy_support import numpy_to_vtk

    image = vtkCommonDataModel.vtkImageData()
    image.SetExtent(0, 33, 0, 19, 2, 7)
    image.SetOrigin(1, 2, 3)
    image.SetSpacing(0.5, 1, 2)
    for home, key, array in (
        (image.GetPointData(), "data", CUBE.ravel()),
        (image.GetPointData(), "flow", flow),
        (image.GetCellData(), "data", cells),
        (image.GetFieldData(), "TimeValue", np.array([2.5])),
    ):
        if array is not None:
            converted = numpy_to_vtk(array, deep=True)
            converted.SetName(key)
            home.AddArray(converted)
    writer = vtkIOLegacy.vtkStructuredPointsWriter() if name.endswith(".vtk") else vtkIOXML.vtkXMLImageDataWriter()
    for setting in settings:
        getattr(writer, setting)()
    writer.SetFileName(name)
    writer.SetInputData(image)
    own_locale = locale.setlocale(locale.LC_ALL)
    writer.Write()
    locale.setlocale(locale.LC_ALL, own_locale)


def write_mrc(name, cube=CUBE, **header):
    with pytest.importorskip("mrcfile").new(name, cube, overwrite=True) as file:
        file.voxel_size = (1.5, 2, 4)
        for key, value in header.items():
            file.header[key] = value


def write_fits(name):
    pytest.importorskip("astropy.io.fits").writeto(name, CUBE)


def write_nifti(name):
    pytest.importorskip("nibabel").Nifti1Image(CUBE, np.eye(4)).to_filename(name)


#: For each format: how to write CUBE, the variable that holds it, and the library with its extra.
FORMATS = {
    "a.tif": (lambda name: write_geotiff(name, compress="lzw"), "data", "rasterio", "geotiff"),
    "a.grib": (write_grib, "t", "cfgrib", "grib"),
    "a.sgy": (write_segy, "data", "segyio", "segy"),
    "a.vti": (write_vtk, "data", "vtkmodules", "vtk"),
    "a.mrc": (write_mrc, "data", "mrcfile", "mrc"),
    "a.fits": (write_fits, "data", "astropy.io.fits", "fits"),
    "a.nii": (write_nifti, "data", "nibabel", "nifti"),
}


@pytest.fixture(params=FORMATS)
def sample(request):
    """A file of CUBE whose name says nothing, and its variable."""
    write, variable, *_ = FORMATS[request.param]
    write(request.param)
    os.rename(request.param, "sample")
    return "sample", variable


@pytest.mark.parametrize(
    "sources", [["packed"], pytest.param(["sample", "URL/sample", "URL/packed"], marks=pytest.mark.slow)]
)
def test_a_format_is_known_by_its_content_plain_or_gzipped_here_or_on_the_web(sample, web, sources):
    file, variable = sample
    Path("packed").write_bytes(gzip.compress(Path(file).read_bytes()))
    for source in (name.replace("URL", web.url) for name in sources):
        store = hpckit.stage(source, "a.zarr", chunks=(4, 7, 9), shards=(4, 14, 18), overwrite=True)
        np.testing.assert_array_equal(loaded(store)[variable], CUBE)
    assert sorted(os.listdir()) == ["a.zarr", "packed", file]


@pytest.mark.slow
def test_a_worker_reads_any_region_and_a_store_is_repaired(sample):
    file, variable = sample
    with open_source(os.path.abspath(file), Options(), Path("spool")) as source:
        (read,) = (pickle.loads(pickle.dumps(one.read)) for one in source.dataset.variables if one.name == variable)
        for region in (np.s_[0:1, 0:1, 0:1], np.s_[2:5, 3:19, 30:34], np.s_[5:6, 0:20, 0:34]):
            np.testing.assert_array_equal(read(region), CUBE[region])
    store = hpckit.stage(file, "a.zarr")
    flip_a_bit(store / variable / "c/0/0/0")
    os.truncate(store / "zarr.json", 100)  # a flipped bit that leaves it valid would count as an edit
    assert len(hpckit.repair(store)) == 2 and hpckit.verify(store) == []
    np.testing.assert_array_equal(values(store, variable), CUBE)


def test_a_file_that_is_cut_short_is_refused(sample):
    whole = Path("sample").read_bytes()
    for content in (
        whole[:400],
        whole[: len(whole) // 2 + 1],
        whole[: len(whole) * 5 // 6 + 9],
        gzip.compress(whole)[:-9],
    ):
        Path("sample").write_bytes(content)
        with pytest.raises(hpckit.InputError):
            hpckit.stage("sample", "a.zarr")
        assert not os.path.exists("a.zarr") and not os.path.exists("a.zarr.hpckit-download")


@pytest.mark.parametrize("name", FORMATS)
def test_a_missing_extra_is_named(name, monkeypatch):
    write, _, library, extra = FORMATS[name]
    write(name)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(hpckit.InputError, match=rf"pip install 'PATH/TO/CHECKOUT\[{extra}\]'"):
        hpckit.stage(name, "a.zarr")


@pytest.mark.parametrize(("module", "suffix"), [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")])
def test_a_compressed_raw_file_and_one_that_only_looks_so(module, suffix):
    packed = module.compress(CUBE.tobytes())
    Path(f"a.{suffix}").write_bytes(packed)
    np.testing.assert_array_equal(values(hpckit.stage(f"a.{suffix}", "a.zarr", shape=CUBE.shape, dtype="f4")), CUBE)
    Path("a.bin").write_bytes(packed)
    assert values(hpckit.stage("a.bin", "b.zarr", shape=[-1], dtype="u1")).tobytes() == packed


def test_the_published_raster_keeps_its_place_and_its_nodata(shared):
    rioxarray, source = pytest.importorskip("rioxarray"), shared / "data/float_raster_with_nodata.tif"
    stored = loaded(hpckit.stage(source, "a.zarr"), decode_coords="all")["data"]
    assert float(stored.mean()) == pytest.approx(0.00765, rel=1e-3)
    with rioxarray.open_rasterio(source, masked=True) as theirs:
        assert (stored.rio.crs, stored.rio.transform()) == (theirs.rio.crs, theirs.rio.transform())
        assert stored.rio.encoded_nodata == theirs.rio.encoded_nodata


@pytest.mark.parametrize(
    ("bands", "profile"),
    [
        (1, {"crs": "EPSG:4326", "transform": (0.5, 0, -10, 0, -0.5, 60)}),
        (3, {"interleave": "pixel", "tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "zstd"}),
        (6, {"compress": "deflate", "predictor": 2}),
    ],
)
def test_rioxarray_reads_the_same_from_a_geotiff_and_from_its_store(bands, profile):
    rioxarray = pytest.importorskip("rioxarray")

    def describe(raster):
        raster.scales, raster.offsets, raster.units = [0.5] * bands, [10] * bands, ["K"] * bands
        raster.update_tags(satellite="none")
        raster.build_overviews([2])

    write_geotiff("a.tif", CUBE[:bands].astype("i2"), nodata=7, then=describe, **profile)
    stored = loaded(hpckit.stage("a.tif", "a.zarr"))["data"]
    with rioxarray.open_rasterio("a.tif", mask_and_scale=True) as theirs:
        assert np.isnan(theirs).any()
        np.testing.assert_array_equal(stored.transpose(..., "y", "x"), theirs.squeeze())
        for axis in "yx":
            np.testing.assert_allclose(stored[axis], theirs[axis], rtol=1e-15)
        assert (stored.rio.crs, stored.rio.transform()) == (theirs.rio.crs, theirs.rio.transform())
    assert (stored.units, stored.satellite) == ("K", "none") and "overviews are dropped" in notes("a.tif")
    bare = loaded(hpckit.stage("a.tif", "b.zarr", reader="tiff", variables="data")) if bands == 1 else None
    assert bare is None or (bare["data"].dims == stored.dims and "GeoKeyDirectoryTag" in notes("a.tif", reader="tiff"))


def test_a_turned_geotiff_with_a_mask(caplog):
    pytest.importorskip("rioxarray")
    write_geotiff("a.tif", CUBE[:1], (30, 5, 0, 5, -30, 0), then=lambda raster: raster.write_mask(CUBE[0] > 50))
    stored = loaded(hpckit.stage("a.tif", "a.zarr"))
    assert tuple(stored["data"].rio.transform())[:6] == (30, 5, 0, 5, -30, 0) and "x" not in stored.coords
    np.testing.assert_array_equal(stored["mask"] > 0, CUBE[0] > 50)
    assert "its grid is turned" in caplog.text and "its mask is the array" in caplog.text


def as_cfgrib_reads(file, **keys):
    with xr.open_dataset(file, engine="cfgrib", indexpath="", filter_by_keys=keys, decode_timedelta=True) as data:
        return data.load()


@pytest.mark.slow
def test_the_published_grib(shared):
    pytest.importorskip("cfgrib")
    source = shared / "data/CMC_reg_DEPR_ISBL_10_ps10km_2022072000_P000.grib2"
    stored = loaded(hpckit.stage(source, "a.zarr"), decode_timedelta=True)
    xr.testing.assert_equal(stored, as_cfgrib_reads(source))
    assert stored["unknown"].GRIB_parameterNumber == 7


@pytest.mark.parametrize("edition", [1, 2])
def test_grib_with_a_mask_and_a_missing_message(edition):
    holes = np.where(CUBE > 90, np.nan, CUBE)
    keys = [
        {"shortName": name, "level": level, "step": step} for name in "tu" for level in (500, 850) for step in (0, 6)
    ]
    write_grib("a.grib", list(zip(holes, keys[:3] + keys[4:7], strict=True)), f"regular_ll_pl_grib{edition}")
    stored = loaded(hpckit.stage("a.grib", "a.zarr", access="series"), decode_timedelta=True)
    xr.testing.assert_equal(stored, as_cfgrib_reads("a.grib"))
    np.testing.assert_array_equal(stored["u"].sel(isobaricInhPa=500), holes[3:5])
    assert "t has no message for 1 field" in notes("a.grib") and sorted(os.listdir()) == ["a.grib", "a.zarr"]


def test_no_message_of_a_mixed_grib_file_is_lost():
    aloft = {"typeOfLevel": "isobaricInhPa", "level": 500}
    strange = [{"parameterCategory": 190, "parameterNumber": number} for number in (201, 202)]
    keys = [{}, aloft, aloft, *strange]
    write_grib("a.grib", [*zip(CUBE, keys, strict=False), (CUBE[5, :9], {"shortName": "sp"})])
    groups = xr.open_groups(hpckit.stage("a.grib", "a.zarr"), engine="zarr", decode_timedelta=False)
    found = sorted(float(array.sum()) for group in groups.values() for array in group.values())
    assert found == sorted([*CUBE[:5].sum(axis=(1, 2)), CUBE[5, :9].sum()])
    assert "form the groups surface, isobaricInhPa" in notes("a.grib") and "are kept apart" in notes("a.grib")
    chosen = hpckit.stage("a.grib", "b.zarr", reader_options={"shortName": "sp"})
    np.testing.assert_array_equal(values(chosen, "sp"), CUBE[5, :9])
    with pytest.raises(hpckit.InputError, match="In this file shortName is t, unknown, sp"):
        hpckit.stage("a.grib", "c.zarr", reader_options=["shortName=tp"])


def test_the_published_survey(shared):
    segyio = pytest.importorskip("segyio")
    stored = loaded(hpckit.stage(shared / "data/f3.sgy", "a.zarr"))
    with segyio.open(shared / "data/f3.sgy") as file:
        np.testing.assert_array_equal(stored["data"], segyio.tools.cube(file), strict=True)
        for axis, expected in {"inline": file.ilines, "crossline": file.xlines, "sample": file.samples}.items():
            np.testing.assert_array_equal(stored[axis], expected)
        assert stored["trace_header"][0, 1].values.tobytes() == bytes(file.header[1].buf)
        assert float(stored["cdp_x"][0, 1]) == file.header[1][181] / 10
    assert stored.text_header.startswith("C 1")


@pytest.mark.parametrize("written", [{"format": 5, "endian": "little"}, {"format": 3}, {"lines": (9, 21)}])
def test_segy_in_any_order_of_traces(written):
    write_segy("a.sgy", order=[place[::-1] for place in np.ndindex(20, 6)], **written)
    options = dict(zip(("iline", "xline"), written.get("lines", ()), strict=False))
    stored = loaded(hpckit.stage("a.sgy", "a.zarr", reader_options=options))["data"]
    np.testing.assert_array_equal(stored, CUBE)
    assert stored.dims == ("inline", "crossline", "sample") and stored["sample"].values[:2].tolist() == [8, 10]
    assert (float(stored.cdp_x.sel(inline=101, crossline=4)), stored.cdp_x.units) == (12.5, "m")


def test_segy_of_gathers_and_of_traces_that_fill_no_grid():
    write_segy("a.sgy", CUBE.reshape(3, 2, 20, 34))
    np.testing.assert_array_equal(
        loaded(hpckit.stage("a.sgy", "a.zarr"))["data"].sel(offset=50), CUBE[:, 1].reshape(3, 2, 34)
    )
    write_segy("b.sgy", order=list(np.ndindex(6, 20))[1:], interval=0)
    stored = loaded(hpckit.stage("b.sgy", "b.zarr"))["data"]
    np.testing.assert_array_equal(stored, CUBE.reshape(-1, 34)[1:])
    assert stored["crossline"].values[:2].tolist() == [2, 4] and "sample" not in stored.coords
    assert "form no full grid" in notes("b.sgy") and "no one interval" in notes("b.sgy")
    for options, words in (({"inline": 9}, "Did you mean 'iline'"), ({"iline": 10}, "first byte of a field")):
        with pytest.raises(hpckit.InputError, match=words):
            hpckit.stage("b.sgy", "c.zarr", reader_options=options)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.vti", []),
        ("a.vti", ["EncodeAppendedDataOff", "SetCompressorTypeToNone"]),
        ("a.vti", ["SetDataModeToBinary"]),
        ("a.vti", ["SetDataModeToAscii"]),
        ("a.vtk", []),
        ("a.vtk", ["SetFileTypeToBinary"]),
    ],
)
def test_vtk_points_cells_and_vectors(name, settings, capfd):
    cells, flow = noise(5, 19, 33, dtype="i2"), noise(6, 20, 34, 3, dtype="u1")
    write_vtk(name, settings, cells.ravel(), flow.reshape(-1, 3))
    encoding = locale.getencoding()
    stored = loaded(hpckit.stage(name, "a.zarr", chunks=(2, 9, 9), shards=(2, 18, 36)))
    for key, expected in {"data": CUBE, "data_cells": cells, "flow": flow}.items():
        np.testing.assert_array_equal(stored[key], expected, strict=True)
    assert [float(stored[axis][1]) for axis in ("x", "y", "z", "z_cell")] == [1.5, 3, 9, 10]
    assert stored.TimeValue == 2.5 and locale.getencoding() == encoding
    os.truncate(name, os.path.getsize(name) * 9 // 10)
    with pytest.raises(hpckit.InputError, match="damaged or cut short"):
        hpckit.stage(name, "b.zarr")
    assert not capfd.readouterr().err


def test_a_format_that_cannot_be_streamed_says_why():
    write_vtk("a.vtk")
    with pytest.raises(hpckit.InputError, match="because VTK reads a file of its legacy format whole"):
        hpckit.stage("a.vtk", "a.zarr", memory="64M", variables="data")


def test_mrc_axes_origins_and_bytes():
    write_mrc("a.mrc", origin=(10, 20, 30))
    stored = loaded(hpckit.stage("a.mrc", "a.zarr"))["data"]
    assert [float(stored[axis][1]) for axis in "xyz"] == [11.5, 22, 34] and stored.x.units == "angstrom"
    write_mrc("b.mrc", CUBE.astype(">i2"), mapc=3, mapr=1, maps=2, nxstart=-2)
    stored = loaded(hpckit.stage("b.mrc", "b.zarr"))["data"]
    np.testing.assert_array_equal(stored, CUBE)
    assert stored.dims == ("y", "x", "z") and float(stored.z[0]) == -8
    write_mrc("c.mrc", np.full((2, 3), -56, "i1"))
    assert values(hpckit.stage("c.mrc", "c.zarr")).max() == -56
    with open("c.mrc", "r+b") as file:
        file.seek(152)
        file.write(b"IMOD")
    assert values(hpckit.stage("c.mrc", "d.zarr")).max() == 200
    write_mrc("e.mrc", mode=101)
    with pytest.raises(hpckit.InputError, match="mode 101"):
        hpckit.stage("e.mrc", "e.zarr")


def test_fits_units_of_each_kind():
    fits, wcs = pytest.importorskip("astropy.io.fits"), pytest.importorskip("astropy.wcs")
    cube = fits.ImageHDU(CUBE.astype("u2") + 40000, name="SCI")
    cube.header.update(BUNIT="Jy", CTYPE1="RA---TAN", CTYPE2="DEC--TAN", CRVAL1=10, CRVAL2=20, CDELT1=0.01, CDELT2=0.01)
    cube.header.update(CTYPE3="FREQ", CRVAL3=1.4, CDELT3=0.1, CRPIX3=1, CUNIT3="GHz")
    packed = fits.ImageHDU(CUBE[0].astype("i2"), name="SCI")
    packed.header.update(BSCALE=0.5, BZERO=3, BLANK=7)
    columns = [
        fits.Column("flux", "2E", "Jy", array=CUBE[0, :, :2]),
        fits.Column("seen", "L", array=CUBE[0, :, 0] > 50),
        fits.Column("id", "J", bzero=2**31, array=np.arange(20, dtype="u4") + 2**31),
    ]
    units = [cube, packed, fits.CompImageHDU(CUBE.astype("i4"), name="TILED", tile_shape=(2, 8, 8))]
    units += [fits.ImageHDU((CUBE[0] - 50).astype("i1")), fits.BinTableHDU.from_columns(columns, name="STARS")]
    fits.HDUList([fits.PrimaryHDU(header=fits.Header({"OBJECT": "M31"})), *units]).writeto("a.fits")
    store = hpckit.stage("a.fits", "a.zarr", chunks=(3, 7, 9))
    with fits.open("a.fits", memmap=False) as theirs:
        for number, group in enumerate(("sci", "sci_2", "tiled", "unit_4"), 1):
            np.testing.assert_array_equal(loaded(store, group=group)["data"], theirs[number].data)
        for column in ("flux", "id"):
            np.testing.assert_array_equal(loaded(store, group="stars")[column], theirs["STARS"].data[column])
    stored = loaded(store, group="sci")["data"]
    assert (stored.dtype, stored.units, stored.freq.units, float(stored.freq[1])) == ("u2", "Jy", "Hz", 1.5e9)
    assert wcs.WCS(fits.Header.fromstring(stored.header, "\n")).wcs.crval[1] == 20 and "M31" in loaded(store).header
    assert "the column seen of STARS is dropped" in notes("a.fits") and "projection of the sky" in notes("a.fits")
    assert "CRVAL2 = 20" in stored.wcs and "each in a group of its own: sci/data, sci_2/data" in notes("a.fits")
    os.truncate("a.fits", os.path.getsize("a.fits") - 2880 - 100)
    with pytest.raises(hpckit.InputError, match="cut short"):
        hpckit.stage("a.fits", "b.zarr")


def test_a_pattern_of_fits_files_says_that_it_drops_headers_and_lets_no_warning_out():
    fits = pytest.importorskip("astropy.io.fits")
    for day in range(1, 10):
        sky = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 10, "DATE-OBS": f"2024-01-0{day}"}
        fits.writeto(f"{day}.fits", CUBE[0], fits.Header(sky))
    assert "only the first file's headers are kept" in notes("*.fits", join="time")


@pytest.mark.parametrize("version", ["Nifti1Image", "Nifti2Image"])
def test_nifti_scaled_over_time_and_turned(version):
    nibabel = pytest.importorskip("nibabel")
    affine = np.array([[-2, 0, 0, 90], [0, 2, 0, -126], [0, 0, 3, -72], [0, 0, 0, 1]])
    image = getattr(nibabel, version)(noise(5, 6, 7, 4), affine, dtype="i2")
    image.header.set_xyzt_units("mm", "sec")
    image.header.set_zooms((2, 2, 3, 1.5))
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a remark"))
    image.to_filename("a.nii.gz")
    stored = loaded(hpckit.stage("a.nii.gz", "a.zarr"))["data"]
    np.testing.assert_allclose(stored, nibabel.load("a.nii.gz").get_fdata(), rtol=1e-12)
    assert [float(stored[dim][1]) for dim in stored.dims] == [88, -124, -69, 1.5] and stored.affine == affine.tolist()
    assert (stored.x.units, stored.time.units) == ("mm", "s") and "extensions are dropped" in notes("a.nii.gz")
    getattr(nibabel, version)(CUBE, affine[[1, 0, 2, 3]]).to_filename("b.nii")
    assert loaded(hpckit.stage("b.nii", "b.zarr"))["data"].dims == tuple("ijk") and "not in line" in notes("b.nii")


def test_any_back_end_of_xarray_reads_a_file_or_a_folder():
    rioxarray = pytest.importorskip("rioxarray")
    write_geotiff("a.tif", nodata=7)
    stored = loaded(hpckit.stage("a.tif", "a.zarr", reader="xarray:rasterio"), decode_coords="all")["band_data"]
    with rioxarray.open_rasterio("a.tif", masked=True) as theirs:
        np.testing.assert_array_equal(stored, theirs)
        assert stored.rio.crs == theirs.rio.crs
    tree = xr.DataTree.from_dict(
        {"/deep": xr.Dataset({"v": ("time", [1, 2])}, {"time": xr.date_range("2024", periods=2)})}
    )
    tree.to_netcdf("a.nc", engine="h5netcdf")
    tree.to_zarr("in.zarr", consolidated=False)
    for source, reader, options in (("a.nc", "xarray", {}), ("in.zarr", "xarray:zarr", {"consolidated": False})):
        store = hpckit.stage(source, "b.zarr", reader=reader, reader_options=options, overwrite=True)
        xr.testing.assert_identical(loaded(store, group="deep"), tree["deep"].to_dataset())
    for reader, words in (("xarray:h5netcfd", "Did you mean 'h5netcdf'"), ("gribb", "Did you mean 'grib'")):
        with pytest.raises(hpckit.InputError, match=words):
            hpckit.stage("a.nc", "c.zarr", reader=reader)


BACK_END = """
import numpy as np, xarray as xr
class Columns(xr.backends.BackendEntrypoint):
    def guess_can_open(self, path):
        return str(path).endswith(".columns")
    def open_dataset(self, path, *, drop_variables=None):
        return xr.Dataset({"v": ("time", np.loadtxt(path))}, {"time": xr.date_range("2024", periods=2)})
"""


@pytest.mark.slow
def test_another_package_adds_a_reader_as_the_manual_shows_or_a_back_end(local):
    from tests.manual import blocks

    local.write("grd.py", next(block for block in blocks("reference/sources.md", "python") if "Reader(" in block))
    local.write("columns.py", BACK_END)
    local.write("grd-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: grd\nVersion: 1\n")
    points = "[hpckit.readers]\ngrd = grd:READER\n[xarray.backends]\ncolumns = columns:Columns\n"
    local.write("grd-1.dist-info/entry_points.txt", points)
    local.write("a.grd", b"GRD1" + np.array([20, 34], "<i4").tobytes() + CUBE[0].tobytes())
    local.write("a.columns.gz", gzip.compress(b"1 2"))
    script = """
import json, sys
sys.path.insert(0, ".")
import hpckit
hpckit.stage("a.columns.gz", "b.zarr")
print(json.dumps(str(hpckit.stage("a.grd", "a.zarr", reader_options={"units": "ft"}))))
"""
    stored = loaded(local.python(script))["height"]
    np.testing.assert_array_equal(stored, CUBE[0])
    assert stored.units == "ft" and float(loaded(Path(local.dir, "b.zarr"))["v"].sel(time="2024-01-02")) == 2
