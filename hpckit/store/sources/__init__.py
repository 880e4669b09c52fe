"""Opens a source at any fsspec URL, and tells its format by its content."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import fsspec

from hpckit.model.errors import HpckitError, InputError
from hpckit.model.params import is_url
from hpckit.model.secrets import redact
from hpckit.model.textfile import missing_file
from hpckit.store.sources.base import Dataset
from hpckit.store.sources.netcdf3 import read_netcdf3
from hpckit.store.sources.netcdf4 import read_netcdf4
from hpckit.store.sources.npy import read_npy
from hpckit.store.sources.stores import read_zarr
from hpckit.store.verify import open_store

_FORMATS = "Give a .npy file, a netCDF or HDF5 file, or a Zarr store."


@contextmanager
def open_source(location: str, spool: Path) -> Iterator[Dataset]:
    """A source that cannot be read in ranges is first copied into the folder `spool`."""
    shown = redact(location)
    with ExitStack() as stack:
        try:
            dataset = _open(location, spool, stack)
        except HpckitError as error:
            raise type(error)(error.cause, error.remedy, error.place or shown) from None
        except FileNotFoundError:
            if not is_url(location):
                raise missing_file(Path(location)) from None
            raise InputError("there is nothing at this URL, or it cannot be reached", "Check it.", shown) from None
        except ImportError as error:
            raise InputError(f"this URL needs another package: {error}", "Install that package.", shown) from None
        except (OSError, ValueError, IndexError, EOFError) as error:
            raise InputError(redact(f"cannot read it: {error}"), f"Check that it is whole. {_FORMATS}", shown) from None
        yield dataset


def _open(location: str, spool: Path, stack: ExitStack) -> Dataset:
    local = location.removeprefix("file://")
    if not is_url(local) and Path(local).is_dir():
        return read_zarr(open_store(local))
    if is_url(local) and local.partition("?")[0].rstrip("/").endswith(".zarr"):
        import zarr

        return read_zarr(zarr.open(location, mode="r"))
    file = _open_remote(location, spool, stack) if is_url(local) else Path(local).open("rb")  # noqa: SIM115
    stack.enter_context(file)
    magic = file.read(8)
    file.seek(0)
    if magic.startswith(b"\x93NUMPY"):
        return read_npy(file)
    if magic[:4] in (b"CDF\1", b"CDF\2", b"CDF\5"):
        return read_netcdf3(file)
    if magic == b"\x89HDF\r\n\x1a\n":
        return read_netcdf4(file, stack)
    raise InputError("the file is empty" if not magic else "its format is not one that hpckit reads", _FORMATS)


def _open_remote(url: str, spool: Path, stack: ExitStack) -> IO[bytes]:
    filesystem, path = fsspec.core.url_to_fs(url)
    remote: IO[bytes] = filesystem.open(path, "rb")
    if _has_ranges(remote):
        return remote
    remote.close()
    spool.mkdir(parents=True, exist_ok=True)
    copy = stack.enter_context(tempfile.TemporaryFile(dir=spool))  # noqa: SIM115 (the stack closes it)
    with filesystem.open(path, "rb", block_size=0) as stream:
        shutil.copyfileobj(stream, copy, 1 << 22)
    copy.seek(0)
    return copy


def _has_ranges(file: IO[bytes]) -> bool:
    """A plain web server ignores a request for a range, and that shows only when one is tried."""
    try:
        file.seek(max(file.seek(0, 2) - 1, 0))
        file.read(1)
        file.seek(0)
    except (ValueError, NotImplementedError):
        return False
    return True
