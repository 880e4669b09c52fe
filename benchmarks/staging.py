"""Staging and appending, beside xarray with Dask, zarrs, TensorStore, and Dask's peer-to-peer rechunk.

    python benchmarks/staging.py [--rounds N] [--folder DIR] [COMPARISON ...]

Each writer gets two threads and a fresh process, and reads a source that is in the page cache. It is timed from after
its imports until every file and folder of its store is synced; an append is timed from the start of its process. The
best of the rounds counts. In a first round, which is not timed, every store is compared with the source, and memory is
watched: what the process has allocated, without the files that it maps. It needs 9 GiB of disk.

Targets, as times faster: from .npy, 8 against xarray's defaults, 2.5 against tuned xarray, 1.7 against zarrs and 1.15
against TensorStore; 5 from netCDF; 3 for a rechunk; 2 for an append. 5 GiB takes at most 10x the time of 0.5 GiB, and
night 1,000 has 0.8 of the speed of night 10.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PEERS = Path(__file__).resolve().parent / ".peers/staging"
PACKAGES = ("xarray", "dask[array,distributed]", "zarr", "netCDF4", "tensorstore", "zarrs")
THREADS = 2
#: A plane is 1 MiB of float32.
SIDE = 512
PLANES, MANY_PLANES = 512, 5120
#: What hpckit chooses for these planes by default, and with `--access series`.
CHUNKS, SHARDS, SERIES = (1, SIDE, SIDE), (64, SIDE, SIDE), (PLANES, 16, 32)
RECHUNK_MEMORY = "200MiB"
MEMORY_TARGET = 400
#: A night's file has hourly fields on a grid of two degrees, which is 1.5 MiB of float32.
HOURS, LATITUDES, LONGITUDES = 24, 91, 180

Work = Callable[[str, str], object]


def with_hpckit(**options: Any) -> Work:
    import h5netcdf  # noqa: F401 (hpckit imports these two when it meets their formats)
    import zarr  # noqa: F401

    from hpckit import stage

    return lambda source, store: stage(source, store, threads=THREADS, **options)


def with_xarray() -> Work:
    import dask.array
    import numpy as np
    import xarray
    import zarr  # noqa: F401

    __import__("netCDF4")
    dask.config.set(num_workers=THREADS)

    def work(source: str, store: str) -> None:
        if source.endswith(".nc"):
            dataset = xarray.open_dataset(source, chunks={})
        else:
            values = dask.array.from_array(np.load(source, mmap_mode="r"))
            dataset = xarray.Dataset({"data": (("time", "y", "x"), values)})
        dataset.to_zarr(store)

    return work


def same_codecs() -> dict[str, Any]:
    """hpckit's layout and codecs, as zarr's keywords."""
    from zarr.codecs import BloscCodec, Crc32cCodec

    blosc = BloscCodec(cname="lz4", clevel=5, shuffle="shuffle", typesize=4)
    return {"chunks": CHUNKS, "shards": SHARDS, "compressors": [blosc, Crc32cCodec()]}


def with_xarray_tuned() -> Work:
    """Each of Dask's blocks is a shard, and a view of a memory map. `from_array` would hash and copy the source."""
    import dask.array
    import numpy as np
    import xarray
    import zarr

    dask.config.set(num_workers=THREADS)
    zarr.config.set({"threading.max_workers": THREADS})

    def work(source: str, store: str) -> None:
        values = np.asarray(np.load(source, mmap_mode="r"))
        parts = [values[first : first + SHARDS[0]] for first in range(0, len(values), SHARDS[0])]
        graph = {("source", number, 0, 0): part for number, part in enumerate(parts)}
        blocks = dask.array.Array(graph, "source", SHARDS, dtype=values.dtype, shape=values.shape)
        dataset = xarray.Dataset({"data": (("time", "y", "x"), blocks)})
        # Without `write_empty_chunks`, zarr first compares each chunk with the fill value.
        dataset.to_zarr(store, encoding={"data": same_codecs()}, write_empty_chunks=True)

    return work


def with_zarrs(planes: int) -> Work:
    """zarr with the Rust pipeline, from a memory map, in writes of so many planes of which two run at once."""
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np
    import zarr

    __import__("zarrs")
    pipeline = {"path": "zarrs.ZarrsCodecPipeline", "strict": True}
    zarr.config.set({"threading.max_workers": THREADS, "codec_pipeline": pipeline, "array.write_empty_chunks": True})

    def work(source: str, store: str) -> None:
        values = np.load(source, mmap_mode="r")
        array = zarr.create_array(store, name="data", shape=values.shape, dtype=values.dtype, **same_codecs())
        parts = [slice(first, first + planes) for first in range(0, len(values), planes)]
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda part: array.set_basic_selection(part, values[part]), parts))

    return work


def with_tensorstore(planes: int) -> Work:
    """Whole shards from a memory map, with no copy, in writes of so many planes that all run at once."""
    import numpy as np

    tensorstore = __import__("tensorstore")
    little, crc = {"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}
    blosc = {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "typesize": 4}}
    sharding = {"chunk_shape": CHUNKS, "codecs": [little, blosc, crc], "index_codecs": [little, crc]}

    def work(source: str, store: str) -> None:
        values = np.load(source, mmap_mode="r")
        metadata = {
            "shape": values.shape,
            "data_type": "float32",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": SHARDS}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{store}/data"}, "metadata": metadata}
        array = tensorstore.open(
            spec | {"context": {"data_copy_concurrency": {"limit": THREADS}}}, create=True
        ).result()
        parts = [slice(first, first + planes) for first in range(0, len(values), planes)]
        for done in [array[part].write(values[part], can_reference_source_data_indefinitely=True) for part in parts]:
            done.result()

    return work


def with_dask() -> Work:
    """One worker in this process, which spares it all serialising. Its start is not timed."""
    import dask.array
    import zarr  # noqa: F401
    from distributed import Client

    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    client = Client(processes=False, n_workers=1, threads_per_worker=THREADS, **loopback)

    def work(source: str, store: str) -> None:
        with client.as_current():
            dask.array.from_zarr(f"{source}/data").rechunk(SERIES, method="p2p").to_zarr(f"{store}/data")

    return work


WRITERS: dict[str, Callable[[], Work]] = {
    "hpckit": with_hpckit,
    "hpckit series": lambda: with_hpckit(access="series", memory=RECHUNK_MEMORY),
    "xarray": with_xarray,
    "xarray tuned": with_xarray_tuned,
    "zarrs": lambda: with_zarrs(PLANES),
    "zarrs by shard": lambda: with_zarrs(SHARDS[0]),
    "tensorstore": lambda: with_tensorstore(PLANES),
    "tensorstore by shard": lambda: with_tensorstore(SHARDS[0]),
    "dask": with_dask,
}


def write(writer: str, source: str, store: str) -> None:
    """Runs in a process of its own."""
    work = WRITERS[writer]()
    began = time.perf_counter()
    work(source, store)
    sync(Path(store))
    print(time.perf_counter() - began, flush=True)
    os._exit(0)


def append_with_xarray(file: str, store: str) -> None:
    """Runs in a process of its own. One file needs no Dask, which xarray would import if it found it."""
    began = time.time()
    sys.modules["dask"] = None  # type: ignore[assignment]
    import xarray

    xarray.open_dataset(file, engine="netcdf4").to_zarr(store, append_dim="time", write_empty_chunks=True)
    sync(Path(store), since=began)


def sync(store: Path, since: float = 0) -> None:
    for path in (*store.rglob("*"), store):
        if not since or path.stat().st_mtime >= since:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)


def run(command: list[Any], folder: Path, watch: bool) -> tuple[str, float]:
    """Gives its output and, if it is watched, the most MiB that it had allocated."""
    peak = 0.0
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, cwd=folder)
        while watch and process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon"):
                    peak = max(peak, int(line.split()[1]) / 1024)
            time.sleep(0.002)
        output, _ = process.communicate()
        errors.seek(0)
        assert not process.returncode, errors.read()[-3000:]
    return output, peak


@dataclass(frozen=True)
class Result:
    seconds: float
    memory: float


def plane(number: int) -> Any:
    """A smooth field with noise in its last digits, as a simulation's is. Blosc makes it 1.8 times smaller."""
    import numpy as np

    y, x = np.ogrid[:SIDE, :SIDE]
    field = (280 + 20 * np.sin(x / 40 + number / 30) * np.cos(y / 55 - number / 70)).astype("f4")
    return field + np.random.default_rng(number).standard_normal(field.shape, "f4") * np.float32(0.05)


def make_source(path: Path, planes: int) -> Path:
    import h5netcdf
    import numpy as np
    import zarr

    shape = (planes, SIDE, SIDE)
    if path.suffix == ".npy":
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            for number in range(planes):
                plane(number).tofile(file)
        return path
    values = np.stack([plane(number) for number in range(planes)])
    if path.suffix == ".nc":
        with h5netcdf.File(path, "w") as root:
            root.dimensions = dict(zip(("time", "y", "x"), shape, strict=True))
            gzip = {"compression": "gzip", "compression_opts": 4, "shuffle": True}
            root.create_variable("data", ("time", "y", "x"), data=values, chunks=CHUNKS, **gzip)
    else:
        zarr.open_group(path, mode="w").create_array("data", data=values, chunks=CHUNKS)
    return path


def check(store: Path, planes: int, layout: tuple[Any, Any] | None) -> None:
    import numpy as np
    import zarr

    array = zarr.open_array(store / "data", mode="r")
    assert array.shape == (planes, SIDE, SIDE), store
    assert not layout or (array.chunks == layout[0] and layout[1] in (None, array.shards)), (array.chunks, array.shards)
    for first in range(0, planes, PLANES):
        values = np.asarray(array[first : first + PLANES])
        assert all(np.array_equal(values[n], plane(first + n)) for n in range(PLANES)), store


def race(source: Path, writers: list[str], rounds: int, planes: int = PLANES) -> list[Result]:
    store = source.with_name("out.zarr")
    layouts = {"xarray": None, "hpckit series": (SERIES, None), "dask": (SERIES, None)}
    times: dict[str, list[float]] = {writer: [] for writer in writers}
    memory = {}
    for number in range(rounds + 1):
        for writer in writers:
            python = sys.executable if writer.startswith("hpckit") else PEERS / "bin/python"
            os.sync()
            output, peak = run([python, __file__, "--write", writer, source, store], source.parent, watch=not number)
            if number:
                times[writer].append(float(output.splitlines()[-1]))
                print(f"{times[writer][-1]:7.2f} s  {writer}, {source.name}", file=sys.stderr)
            else:
                memory[writer] = peak
                files = [file.stat().st_size for file in store.rglob("*") if file.is_file()]
                print(f"{writer}: {len(files)} files, {sum(files) / 2**20:.0f} MiB", file=sys.stderr)
                check(store, planes, layouts.get(writer, (CHUNKS, SHARDS)))
            shutil.rmtree(store)
    best = [Result(min(times[writer]), memory[writer]) for writer in writers]
    for writer, result in zip(writers, best, strict=True):
        print(f"{source.name}, {planes} MiB: {writer} {result.seconds:.2f} s, {result.memory:.0f} MiB")
    return best


def from_npy(folder: Path, rounds: int) -> dict[str, float]:
    """The quick writers get more rounds, since a stall of the disk counts for more in their times."""
    source = make_source(folder / "a.npy", PLANES)
    peers = {
        "xarray_tuned": ["xarray tuned"],
        "zarrs": ["zarrs", "zarrs by shard"],
        "tensorstore": ["tensorstore", "tensorstore by shard"],
    }
    writers = ["hpckit", *(way for ways in peers.values() for way in ways)]
    seconds = {name: one.seconds for name, one in zip(writers, race(source, writers, 2 * rounds), strict=True)}
    ratios = {f"npy_vs_{peer}": min(seconds[way] for way in ways) / seconds["hpckit"] for peer, ways in peers.items()}
    ours, xarray = race(source, ["hpckit", "xarray"], rounds)
    return {"npy_vs_xarray": xarray.seconds / ours.seconds, **ratios}


def from_netcdf(folder: Path, rounds: int) -> dict[str, float]:
    ours, xarray = race(make_source(folder / "a.nc", PLANES), ["hpckit", "xarray"], rounds)
    return {"netcdf_vs_xarray": xarray.seconds / ours.seconds}


def rechunk(folder: Path, rounds: int) -> dict[str, float]:
    ours, dask = race(make_source(folder / "a.zarr", PLANES), ["hpckit series", "dask"], rounds)
    return {"rechunk_vs_dask": dask.seconds / ours.seconds, "rechunk_memory_vs_dask": dask.memory / ours.memory}


def growth(folder: Path, rounds: int) -> dict[str, float]:
    (small,) = race(make_source(folder / "small.npy", PLANES), ["hpckit"], rounds)
    (large,) = race(make_source(folder / "large.npy", MANY_PLANES), ["hpckit"], rounds, MANY_PLANES)
    return {
        "rate_at_5_vs_0.5_gib": (MANY_PLANES / large.seconds) / (PLANES / small.seconds),
        "memory_at_0.5_gib_vs_400_mib": MEMORY_TARGET / small.memory,
        "memory_at_5_gib_vs_400_mib": MEMORY_TARGET / large.memory,
    }


def night_values(night: int) -> Any:
    """The first night is 1."""
    import numpy as np

    hour, y, x = np.ogrid[(night - 1) * HOURS : night * HOURS, :LATITUDES, :LONGITUDES]
    field = (280 + 20 * np.sin(x / 14 + hour / 30) * np.cos(y / 10 - hour / 70)).astype("f4")
    return field + np.random.default_rng(night).standard_normal(field.shape, "f4") * np.float32(0.05)


def write_night(folder: Path, night: int) -> None:
    """The later files are edited copies of the first, which is many times quicker."""
    import h5netcdf
    import h5py
    import numpy as np

    path = folder / f"{night:04}.nc"
    if night == 1:
        with h5netcdf.File(path, "w") as root:
            root.dimensions = {"time": HOURS, "lat": LATITUDES, "lon": LONGITUDES}
            root.create_variable("time", ("time",), "i8").attrs["units"] = "hours since 2024-01-01"
            root.create_variable("lat", ("lat",), data=np.linspace(-90, 90, LATITUDES))
            root.create_variable("lon", ("lon",), data=np.arange(LONGITUDES) * 2.0)
            root.create_variable("data", ("time", "lat", "lon"), "f4")
    else:
        shutil.copyfile(folder / "0001.nc", path)
    with h5py.File(path, "r+") as root:
        root["time"][:] = np.arange(HOURS) + (night - 1) * HOURS
        root["data"][:] = night_values(night)


def check_nights(store: Path, nights: int) -> None:
    import numpy as np
    import zarr

    hours = zarr.open_array(store / "time", mode="r")
    assert np.array_equal(hours[...], np.arange(nights * HOURS)), store
    values = np.asarray(zarr.open_array(store / "data", mode="r")[...]).reshape(nights, HOURS, LATITUDES, LONGITUDES)
    assert all(np.array_equal(own, night_values(number)) for number, own in enumerate(values, 1)), store


def archive_before(folder: Path, night: int) -> Path:
    """A folder with a store of the earlier nights, and the files of those and of this one."""
    from hpckit import stage

    home = folder / f"night-{night}"
    home.mkdir()
    for earlier in range(1, night):
        write_night(home, earlier)
    stage(home / "*.nc", home / "before.zarr", append="time")
    write_night(home, night)
    return home


def append(folder: Path, rounds: int) -> dict[str, float]:
    """As cron would run them. hpckit finds the new file among all the others, and xarray is told which it is."""
    import hpckit

    compileall.compile_dir(Path(hpckit.__file__).parent, quiet=2)  # as pip has done for the peers
    homes = {night: archive_before(folder, night) for night in (10, 301, 1000)}
    ours = [sys.executable, "-m", "hpckit", "stage", "*.nc", "out.zarr", "--append", "time", "--threads", str(THREADS)]
    theirs = [str(PEERS / "bin/python"), __file__, "--append", "0301.nc", "out.zarr"]
    commands = {"hpckit": ours, "xarray": theirs}
    runs = [("hpckit", 10), ("hpckit", 301), ("xarray", 301), ("hpckit", 1000)]
    times: dict[tuple[str, int], list[float]] = {one: [] for one in runs}
    memory = {}
    for number in range(3 * rounds + 1):
        for writer, night in runs:
            # Both replace files and edit none, so hard links make a copy.
            store = shutil.copytree(homes[night] / "before.zarr", homes[night] / "out.zarr", copy_function=os.link)
            os.sync()
            began = time.perf_counter()
            _, peak = run(commands[writer], homes[night], watch=not number)
            if number:
                times[writer, night].append(time.perf_counter() - began)
            else:
                memory[writer, night] = peak
                check_nights(store, night)
            shutil.rmtree(store)
    best = {one: min(own) for one, own in times.items()}
    for writer, night in runs:
        print(f"night {night}: {writer} {best[writer, night]:.2f} s, {memory[writer, night]:.0f} MiB")
    return {
        "append_vs_xarray": best["xarray", 301] / best["hpckit", 301],
        "append_flat": best["hpckit", 10] / best["hpckit", 1000],
    }


COMPARISONS = {"npy": from_npy, "netcdf": from_netcdf, "rechunk": rechunk, "growth": growth, "append": append}


def install_peers() -> None:
    marker = PEERS / "installed"
    if not marker.exists() or marker.read_text() != " ".join(PACKAGES):
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([PEERS / "bin/pip", "install", "--quiet", *PACKAGES], check=True, stdout=sys.stderr)
        marker.write_text(" ".join(PACKAGES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparisons", nargs="*", metavar="COMPARISON", help=f"any of {', '.join(COMPARISONS)}")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--folder", default=PEERS.parent, help="where to write; a disk, since /tmp may be memory")
    arguments = parser.parse_args()
    if unknown := set(arguments.comparisons) - COMPARISONS.keys():
        parser.error(f"there is no comparison {', '.join(unknown)}")
    install_peers()
    ratios: dict[str, float] = {}
    for name in arguments.comparisons or COMPARISONS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            ratios |= COMPARISONS[name](Path(folder).resolve(), arguments.rounds)
    print(json.dumps({name: round(ratio, 2) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write(*sys.argv[2:])
    elif sys.argv[1:2] == ["--append"]:
        append_with_xarray(*sys.argv[2:])
    else:
        main()
