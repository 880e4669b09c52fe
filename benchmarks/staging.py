"""Staging into Zarr, beside xarray with Dask, TensorStore, and Dask's peer-to-peer rechunk.

    python benchmarks/staging.py [--rounds N] [--folder DIR] [COMPARISON ...]

Each writer gets two threads and a fresh process, and reads a source that is in the page cache. It is timed from after
its imports until every file and folder of its store is synced. The best of the rounds counts, and every store is
compared with the source. It needs 9 GiB of disk.
"""

import argparse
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
PACKAGES = ("xarray", "dask[array,distributed]", "zarr", "netCDF4", "tensorstore")
THREADS = 2
#: A plane is 1 MiB of float32.
SIDE = 512
PLANES, MANY_PLANES = 512, 5120
#: What hpckit chooses for these planes by default, and with `--access series`.
CHUNKS, SHARDS, SERIES = (1, SIDE, SIDE), (64, SIDE, SIDE), (PLANES, 16, 32)
RECHUNK_MEMORY = "200MiB"
MEMORY_TARGET = 400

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
    "tensorstore": lambda: with_tensorstore(PLANES),
    "tensorstore by shard": lambda: with_tensorstore(SHARDS[0]),
    "dask": with_dask,
}


def write(writer: str, source: str, store: str) -> None:
    """Runs in a process of its own."""
    work = WRITERS[writer]()
    began = time.perf_counter()
    work(source, store)
    for path in (*Path(store).rglob("*"), Path(store)):
        os.fsync(descriptor := os.open(path, os.O_RDONLY))
        os.close(descriptor)
    seconds = time.perf_counter() - began
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps([seconds, int(peak.split()[1]) / 1024]), flush=True)
    os._exit(0)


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
    results: dict[str, list[Result]] = {writer: [] for writer in writers}
    layouts = {
        "hpckit": (CHUNKS, SHARDS),
        "tensorstore": (CHUNKS, SHARDS),
        "tensorstore by shard": (CHUNKS, SHARDS),
        "hpckit series": (SERIES, None),
        "dask": (SERIES, None),
    }
    for number in range(rounds):
        for writer in writers:
            store = source.with_name("out.zarr")
            python = sys.executable if writer.startswith("hpckit") else PEERS / "bin/python"
            os.sync()
            command = [python, __file__, "--write", writer, source, store]
            done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=source.parent)
            assert not done.returncode, done.stderr[-3000:]
            results[writer].append(result := Result(*json.loads(done.stdout.splitlines()[-1])))
            print(f"{result.seconds:7.2f} s {result.memory:6.0f} MiB  {writer}, {source.name}", file=sys.stderr)
            if not number:
                files = [file.stat().st_size for file in store.rglob("*") if file.is_file()]
                print(f"{'':21}{len(files)} files, {sum(files) / 2**20:.0f} MiB", file=sys.stderr)
                check(store, planes, layouts.get(writer))
            shutil.rmtree(store)
    best = [Result(min(r.seconds for r in own), max(r.memory for r in own)) for own in results.values()]
    for writer, result in zip(writers, best, strict=True):
        print(f"{source.name}, {planes} MiB: {writer} {result.seconds:.2f} s, {result.memory:.0f} MiB")
    return best


def from_npy(folder: Path, rounds: int) -> dict[str, float]:
    """The quick writers get more rounds, since a stall of the disk counts for more in their times."""
    source = make_source(folder / "a.npy", PLANES)
    ours, *tensorstore = race(source, ["hpckit", "tensorstore", "tensorstore by shard"], 2 * rounds)
    again, xarray = race(source, ["hpckit", "xarray"], rounds)
    fastest = min(result.seconds for result in tensorstore)
    return {"npy_vs_xarray": xarray.seconds / again.seconds, "npy_vs_tensorstore": fastest / ours.seconds}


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


COMPARISONS = {"npy": from_npy, "netcdf": from_netcdf, "rechunk": rechunk, "growth": growth}


def install_peers() -> None:
    if not (PEERS / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([PEERS / "bin/pip", "install", "--quiet", *PACKAGES], check=True, stdout=sys.stderr)
        (PEERS / "installed").touch()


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
    else:
        main()
