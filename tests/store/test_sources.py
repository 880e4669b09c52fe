import gzip
import os
import warnings
import zipfile
from pathlib import Path

import h5netcdf
import h5py
import numpy as np
import pytest
import tensorstore
import tifffile
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, BytesCodec, GzipCodec, TransposeCodec

import hpckit
from hpckit.store.sources import tiff
from hpckit.store.sources.files import find_file
from hpckit.store.sources.strided import strided_variable
from tests.store.tools import flip_a_bit, loaded, noise, saved, values
from tests.unit.test_store import ENCODING, dataset

CUBE = noise(7, 9, 11)
ZSTD = {2: {"id": "zstd"}, 3: zarr.codecs.ZstdCodec()}


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CUBE.tobytes(), {"shape": (7, 9, 11), "dtype": np.float32}),
        (CUBE.astype(">f4").tobytes(), {"shape": "-1,9,11", "dtype": ">f4"}),
        (b"\x93NUMPY" + CUBE.tobytes("F"), {"shape": [7, 9, 11], "dtype": "f4", "order": "F", "offset": 6}),
    ],
    ids=["plain", "big-endian", "fortran"],
)
def test_a_raw_file(content, options):
    Path("a.bin").write_bytes(content)
    np.testing.assert_array_equal(values(hpckit.stage("a.bin", "a.zarr", **options)), CUBE)


def test_the_published_raw_section(shared):
    store = hpckit.stage(shared / "data/vp_marmousi_bi", "a.zarr", shape=(1601, 401), dtype="float32")
    np.testing.assert_array_equal(
        loaded(store)["data"], np.fromfile(shared / "data/vp_marmousi_bi", "<f4").reshape(1601, 401)
    )


@settings(max_examples=150)
@given(
    data=st.data(),
    shape=st.lists(st.integers(1, 6), max_size=4),
    fortran=st.booleans(),
    gap=st.sampled_from([0, 4, 40000]),
)
def test_any_region_of_a_plain_array_is_read(tmp_path_factory, data, shape, fortran, gap):
    array, file = np.asarray(noise(*shape), ">i4"), tmp_path_factory.getbasetemp() / "strided"
    stored = array.T if fortran else array
    planes = [plane.astype(">i4").tobytes() for plane in stored] if len(shape) > 1 else [stored.tobytes()]
    file.write_bytes(b"abc" + bytes(gap).join(planes))
    stride = len(planes[0]) + gap if len(shape) > 1 else None
    variable = strided_variable(
        "a", find_file(str(file)), 3, tuple(shape), np.dtype(">i4"), fortran=fortran, first_stride=stride
    )
    starts = [data.draw(st.integers(0, n - 1)) for n in shape]
    region = tuple(slice(a, data.draw(st.integers(a + 1, n))) for a, n in zip(starts, shape, strict=True))
    np.testing.assert_array_equal(variable.read(region), array[region])


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (2, 4, 5)},
        {"chunks": (2, 4, 5), "compression": "gzip", "shuffle": True},
        {"chunks": (7, 2, 2), "compression": "gzip", "dtype": ">f8"},
        {"chunks": (2, 4, 5), "compression": "lzf", "fletcher32": True},
    ],
    ids=["contiguous", "chunked", "gzip", "big-endian", "lzf"],
)
@pytest.mark.parametrize("userblock", [0, 32768])
def test_hdf5_in_each_of_its_layouts(storage, userblock):
    with h5py.File("a.h5", "w", userblock_size=userblock) as file:
        file.create_dataset("run/field", data=CUBE, **storage).attrs["gain"] = np.float32(2)
        file.create_dataset("sparse", CUBE.shape, fillvalue=7, **{"dtype": "f4", **storage})[:2, :4] = 1
        sparse = file["sparse"][...]
    store = hpckit.stage("a.h5", "a.zarr", chunks=(3, 3, 3))
    np.testing.assert_array_equal(values(store, "run/field"), CUBE)
    np.testing.assert_array_equal(values(store, "sparse"), sparse)
    assert loaded(store, group="run")["field"].attrs == {"gain": 2}


def test_hdf5_that_netcdf_cannot_describe():
    with h5py.File("other.h5", "w") as file:
        file["cube"] = CUBE
    with h5py.File("a.h5", "w") as file:
        file["half"], file["x"] = CUBE[0], np.arange(9.0)
        file["x"].make_scale()
        file["half"].dims[0].attach_scale(file["x"])
        file["linked"], file["words"], file["flags"] = h5py.ExternalLink("other.h5", "cube"), ["a", "é"], [True, False]
        layout = h5py.VirtualLayout(CUBE.shape, "f4")
        layout[...] = h5py.VirtualSource("other.h5", "cube", CUBE.shape)
        file.create_virtual_dataset("virtual", layout)
        file["shapeless"], file["circle"] = h5py.Empty("f"), file
        file.attrs.update(nothing=h5py.Empty("f"), reference=file["x"].ref, phase=1j)
    stored = loaded(hpckit.stage("a.h5", "a.zarr"))
    for name, expected in {
        "half": CUBE[0],
        "linked": CUBE,
        "virtual": CUBE,
        "words": ["a", "é"],
        "flags": [True, False],
    }.items():
        np.testing.assert_array_equal(stored[name], expected)
    with h5py.File("a.h5", "a") as file:
        del file["linked"]
    os.remove("other.h5")
    with pytest.raises(hpckit.InputError, match=r"'virtual' takes data from other\.h5, which is not there"):
        hpckit.stage("a.h5", "b.zarr")
    np.testing.assert_array_equal(values(hpckit.stage("a.h5", "b.zarr", variables="half"), "half"), CUBE[0])


@pytest.mark.parametrize(
    ("link", "words"),
    [
        (lambda group: h5py.ExternalLink("gone.h5", "x"), "something that is not there"),
        (lambda group: h5py.SoftLink("/sub/link"), "something that is not there"),
        (lambda group: group, "a group that holds it"),
        (lambda group: h5py.SoftLink("/sub"), "a group that holds it"),
    ],
    ids=["dangling", "to-itself", "circle", "soft-circle"],
)
def test_a_link_that_leads_nowhere_is_dropped_with_a_note(link, words, caplog):
    dataset().to_netcdf("a.nc", engine="h5netcdf", encoding=ENCODING)
    clean = loaded(hpckit.stage("a.nc", "clean.zarr"))
    with h5py.File("a.nc", "a") as file:
        group = file.create_group("sub")
        group["link"] = link(group)
    xr.testing.assert_identical(loaded(hpckit.stage("a.nc", "a.zarr")), clean)
    assert f"'sub/link' is dropped: it is a link to {words}" in caplog.text


def test_a_netcdf_name_that_ends_in_a_nul():
    xr.Dataset({"vp_": ("x_", [1.0], {"units_": "m"})}).to_netcdf("a.nc", engine="scipy")
    Path("a.nc").write_bytes(Path("a.nc").read_bytes().replace(b"_", b"\0"))
    stored = loaded(hpckit.stage("a.nc", "a.zarr"))["vp"]
    assert (stored.dims, stored.units) == (("x",), "m")


def test_netcdf_groups_and_a_variable_shorter_than_its_dimension():
    tree = xr.DataTree.from_dict(
        {"/": dataset(), "/sub/deep": xr.Dataset({"v": (("time", "k"), noise(4, 2))}, attrs={"n": 3})}
    )
    tree.to_netcdf("a.nc", engine="h5netcdf", encoding={"/": {"holes": {"zlib": True, **ENCODING["holes"]}}})
    with h5netcdf.File("a.nc", "a") as file:
        group = file.create_group("log")
        group.dimensions["step"] = None
        for name in ("long", "short"):
            group.create_variable(name, ("step",), "f4", fillvalue=-1)
        group.resize_dimension("step", 3)
        group["long"][:], group["short"][:2] = [1, 2, 3], [1, 2]
    with h5py.File("a.nc", "a") as file:
        file["log"].attrs["by"] = np.bytes_("Zoë".encode())  # as the netCDF library writes text
        file["log/short"].resize((2,))
    with xr.open_datatree("a.nc", engine="h5netcdf") as source:
        stored = xr.open_datatree(hpckit.stage("a.nc", "a.zarr"), engine="zarr")
        source["log"].attrs["by"] = "Zoë"
        xr.testing.assert_identical(stored.load(), source.load())
    assert np.isnan(stored["log/short"][2])
    assert set(zarr.open(hpckit.stage("a.nc", "b.zarr", variables="sub/deep/v")).array_keys()) == {"time"}


@pytest.mark.parametrize(
    ("options", "dims"),
    [
        ({}, ("dim_0", "y", "x")),
        ({"byteorder": ">", "bigtiff": True}, ("dim_0", "y", "x")),
        ({"compression": "zlib", "tile": (16, 16)}, ("dim_0", "y", "x")),
        ({"imagej": True, "metadata": {"axes": "TYX"}}, ("time", "y", "x")),
        ({"ome": True, "compression": "zlib", "metadata": {"axes": "ZYX"}}, ("z", "y", "x")),
    ],
    ids=["plain", "big", "tiled", "imagej", "ome"],
)
def test_a_tiff_stack_whole_and_cut_short(options, dims):
    stack = noise(6, 20, 33, dtype="u2")
    tifffile.imwrite("a.tif", stack, **options)
    stored = loaded(hpckit.stage("a.tif", "a.zarr", chunks=(4, 7, 9)))["data"]
    np.testing.assert_array_equal(stored, stack)
    assert stored.dims == dims
    whole = Path("a.tif").read_bytes()
    for size in (6, 100, len(whole) // 3, len(whole) // 2, len(whole) * 3 // 4):
        Path("a.tif").write_bytes(whole[:size])
        with pytest.raises(hpckit.InputError, match=r"cut short|cannot read"):
            hpckit.stage("a.tif", "b.zarr")


def test_one_file_of_an_ome_set_gives_all_of_it_and_a_pattern_each_plane_once():
    stack = noise(5, 8, 9, dtype="u2")
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(5)
    )
    for z, plane in enumerate(stack):
        description = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{z}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="9" SizeY="8" SizeZ="5" '
            f'SizeC="1" SizeT="1"><Channel ID="Channel:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"z{z}.ome.tif", plane, description=description, metadata=None)
    for source in ("z0.ome.tif", "z3.ome.tif", "z*.ome.tif"):
        np.testing.assert_array_equal(values(hpckit.stage(source, "a.zarr", overwrite=True)), stack)
    with pytest.raises(hpckit.InputError, match="changed while it was read"):
        hpckit.stage("z0.ome.tif", "b.zarr", progress=lambda *_: os.utime("z4.ome.tif", (1, 1)))
    os.remove("z4.ome.tif")
    with pytest.raises(hpckit.InputError, match=r"one file of an OME-TIFF set, and z4\.ome\.tif is not"):
        hpckit.stage("z0.ome.tif", "c.zarr")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 40, 50), {"tile": (16, 32), "photometric": "minisblack"}),
        ((40, 50, 3), {"rowsperstrip": 7}),
        ((3, 40, 50), {"tile": (16, 16), "photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_a_large_tiff_page_is_read_a_tile_at_a_time(shape, options, monkeypatch):
    monkeypatch.setattr(tiff, "_LARGE_PAGE", 0)
    monkeypatch.delattr(tifffile.TiffPage, "asarray")
    image = noise(*shape, dtype="u1")
    tifffile.imwrite(
        "a.tif", image, compression="zlib", resolution=(4, 5), resolutionunit="CENTIMETER", datetime=True, **options
    )
    stored = loaded(hpckit.stage("a.tif", "a.zarr", chunks=(2, 9, 9), shards=(2, 18, 18)))["data"]
    np.testing.assert_array_equal(stored, image)
    assert stored.pixels_per_cm == [4, 5]
    assert hpckit.plan_stage("a.tif", "b.zarr")["notes"] == ["these TIFF tags are dropped: DateTime"]


def test_a_colour_tiff_that_was_written_page_by_page():
    stack = noise(5, 8, 9, 3, dtype="u1")
    for page in stack:
        tifffile.imwrite("a.tif", page, append=True)
    np.testing.assert_array_equal(values(hpckit.stage("a.tif", "a.zarr")), stack)


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"shards": (4, 8, 10), "compressors": BloscCodec()},
        {"serializer": BytesCodec(endian="big"), "compressors": GzipCodec(), "chunk_key_encoding": {"name": "v2"}},
        {"filters": TransposeCodec(order=(2, 1, 0))},
        {"zarr_format": 2},
        {"zarr_format": 2, "order": "F"},
        {"zarr_format": 2, "compressors": None, "dtype": ">f4", "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    ],
    ids=["default", "sharded", "gzip", "transposed", "v2", "v2-fortran", "v2-nested"],
)
def test_zarr_in_each_of_its_layouts(storage):
    array = zarr.create_array("in.zarr", shape=CUBE.shape, chunks=(2, 4, 5), fill_value=3, **{"dtype": "f4", **storage})
    array[2:, 4:] = CUBE[2:, 4:]
    np.testing.assert_array_equal(values(hpckit.stage("in.zarr", "a.zarr", chunks=(3, 3, 3))), array[...])
    chunk = max((file for file in Path("in.zarr").rglob("[0-9]*") if file.is_file()), key=os.path.getsize)
    os.truncate(chunk, 30)
    with pytest.raises(hpckit.InputError, match="cannot read it"):
        hpckit.stage("in.zarr", "b.zarr")


@pytest.mark.parametrize("version", [2, 3])
def test_xarray_reads_the_same_from_its_own_store_and_from_the_copy(version):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset().to_zarr("in.zarr", zarr_format=version, encoding=ENCODING)
    xr.testing.assert_identical(loaded(hpckit.stage("in.zarr", "a.zarr")), loaded("in.zarr"))


@pytest.mark.parametrize(
    "array",
    [CUBE, np.float64(2), np.zeros((5, 3), "i2"), np.array([True]), noise(9, dtype="c8")],
    ids=str.split("f4 scalar zeros bool complex"),
)
def test_tensorstore_reads_the_store(array):
    store = hpckit.stage(saved(array), "a.zarr", chunks=(2,) * array.ndim)
    opened = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{store}/data"}).result()
    np.testing.assert_array_equal(opened.read().result(), array)


def test_a_member_of_an_archive_and_a_name_with_brackets():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(saved(CUBE, "a[1].npy"), "in/a.npy")
    for source in ("a[1].npy", f"zip://in/a.npy::file://{Path.cwd()}/a.zip"):
        np.testing.assert_array_equal(values(hpckit.stage(source, "a.zarr", overwrite=True)), CUBE)


def _netcdf(engine, spoil, **encoding):
    xr.Dataset({"v": (("a", "b"), noise(100, 100))}).to_netcdf("bad", engine=engine, encoding={"v": encoding})
    spoil("bad")


def _unknown_filter():
    with h5py.File("bad", "w") as file:
        file.create_dataset("v", (4,), "f4", chunks=(2,), compression=400, allow_unknown_filter=True)


def _unknown_codec(version):
    zarr.create_group("bad", zarr_format=version).create_array("v", data=CUBE, compressors=[ZSTD[version]])
    document = Path("bad/v", {2: ".zarray", 3: "zarr.json"}[version])
    document.write_text(document.read_text().replace("zstd", "rare"))


def _lacking_a_key():
    group = zarr.create_group("bad")
    group["fine"], group["v"] = CUBE, CUBE
    Path("bad/v/zarr.json").write_text(Path("bad/v/zarr.json").read_text().replace('"data_type"', '"type"'))


def _lerc():
    tifffile.imwrite("bad", CUBE[0], compression="zlib")
    with tifffile.TiffFile("bad", mode="r+b") as file:
        file.pages[0].tags["Compression"].overwrite(34887)


def _doubling_links():
    with h5py.File("bad", "w") as file:
        group = file
        for _ in range(40):
            group["b"] = group.create_group("a")
            group = group["a"]


def _table():
    with h5py.File("bad", "w") as file:
        file["table"], file["fine"] = np.zeros(2, "i4,f4"), [1]


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: _netcdf("scipy", lambda file: os.truncate(file, 20000)), {}, "cut short: it has 20,000 bytes"),
        (lambda: _netcdf("h5netcdf", lambda file: os.truncate(file, 20000)), {}, "truncated file"),
        (lambda: _netcdf("h5netcdf", flip_a_bit, zlib=True), {}, r"chunk \(\d, \d\) of v is damaged"),
        (lambda: Path("bad").write_bytes(gzip.compress(gzip.compress(b"x"))), {}, "compressed as a whole"),
        (lambda: Path("bad").write_bytes(b"II*\0" + bytes(124) + b"DICM" + bytes(99)), {}, "it is DICOM"),
        (lambda: Path("bad").write_bytes(b"II*\0\xff\xff" + bytes(122) + b"DICM"), {}, "it is DICOM"),
        (lambda: Path("bad").write_text('<?xml?><VTKFile type="PolyData">'), {}, "it is VTK PolyData"),
        (lambda: Path("bad").write_text('<?xml version="1.0"?><Xdmf>'), {}, "an XML document"),
        (lambda: _unknown_codec(2), {}, "(?s)the codec 'rare'.*Install the package"),
        (lambda: _unknown_codec(3), {}, "(?s)the codec 'rare'.*Install the package"),
        (_lacking_a_key, {}, "the metadata of v lacks 'data_type'"),
        (_lerc, {}, "(?s)LERC.*pip install imagecodecs"),
        (_doubling_links, {}, "repeat its groups more than"),
        (lambda: Path("bad").write_text("\n<!DOCTYPE html>"), {}, "web page"),
        (lambda: CUBE.tofile("bad"), {}, "--shape and --dtype"),
        (
            lambda: CUBE.tofile("bad"),
            {"shape": (8, 9, 11), "dtype": "f4"},
            "(?s)needs 3,168 bytes, and the file has 2,772.*7,9,11 would fit",
        ),
        (lambda: CUBE.tofile("bad"), {"shape": (-1, 10), "dtype": "f4"}, "a multiple of 40 bytes"),
        (lambda: CUBE.tofile("bad"), {"shape": (7, 9, 11)}, "whose dtype is not given"),
        (lambda: CUBE.tofile("bad"), {"shape": (693,), "dtype": "float"}, "a type with its width"),
        (_unknown_filter, {}, "(?s)v is compressed with the filter 400.*hdf5plugin"),
        (_table, {}, "(?s)table has the type.*--variable"),
        (lambda: os.mkdir("bad"), {}, "not a Zarr store"),
        (lambda: os.mkfifo("bad"), {}, "a pipe or a device"),
        (lambda: None, {}, "no such file"),
        (_table, {"join": "time"}, "is for a pattern"),
        (_table, {"acess": "slice"}, "Did you mean 'access'"),
    ],
)
def test_bad_input_is_named_with_its_cause(make, options, words):
    make()
    with pytest.raises(hpckit.InputError, match=words):
        hpckit.stage("bad", "a.zarr", **options)
    assert not os.path.exists("a.zarr")
