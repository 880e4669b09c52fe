"""Paths and fsspec URLs: their filesystems, their patterns, and requests that outlast a dropped connection."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from hpckit.model.errors import HpckitError, InputError, missing_extra, suggest
from hpckit.model.params import is_sftp, is_url, locate
from hpckit.model.secrets import redact
from hpckit.model.textfile import missing_file

T = TypeVar("T")

#: Seconds before each further try of a request.
PAUSES = (0.0, 0.1, 0.5, 2.0, 5.0, 15.0)
#: Clients such as FTP's have one connection, which threads cannot share.
_ONE_AT_A_TIME = threading.RLock()


def resolve(location: str | os.PathLike[str]) -> str:
    """A URL, or an absolute path for anything on this machine's filesystems."""
    return locate(re.sub(r"^(file|local)://", "", os.fspath(location)), Path.cwd())


def nested(one: Path, other: Path) -> bool:
    one, other = one.resolve(), other.resolve()
    return one.is_relative_to(other) or other.is_relative_to(one)


def is_remote(location: str) -> bool:
    """Whether reaching it may need the network."""
    return is_url(location) and location.rpartition("::")[2].partition("://")[0] not in ("file", "local", "memory")


def check_protocol(url: str, installed: bool = True) -> None:
    """Refuse a URL that fsspec has no reader for, or, with `installed`, one whose reader is not installed."""
    if not is_url(url):
        return
    import fsspec

    if is_sftp(url) and not re.match(r"\w+://([^/]*@)?(\[[^/]+\]|[^/:@]+)(:\d+)?/", url):
        raise InputError("this is not an SFTP URL", "Write it as in sftp://user@host:22/absolute/path.")
    known = {*fsspec.available_protocols(), *fsspec.registry}
    for link in re.split(r"::(?=[A-Za-z][\w+.-]*:[:/])", url):
        if (protocol := link.partition("://")[0]) not in known:
            raise InputError(f"'{protocol}' is not a protocol that fsspec knows", suggest(protocol, sorted(known)))
        try:
            if installed:
                fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            if protocol in ("s3", "s3a"):
                raise missing_extra("s3fs", "s3") from None
            if protocol in ("sftp", "ssh"):
                raise missing_extra("paramiko", "sftp") from None
            raise InputError(f"a URL of the kind '{protocol}' needs another package", f"{error}.") from None


def check_destination(url: str) -> None:
    if is_web(url):
        raise InputError(
            "a web server cannot be written to", "Use the storage's own protocol, such as s3://.", redact(url)
        )


def filesystem_of(url: str) -> tuple[Any, str]:
    import fsspec

    check_protocol(url)
    if is_sftp(url):
        from hpckit.system.sftp import open_sftp

        return open_sftp(url)
    if not is_web(url):
        # A listing that was cached would hide a change of the source.
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, use_listings_cache=False)
        return found
    import aiohttp

    # aiohttp's own limit is on a whole request, which a long download outlasts. Many centres go through a proxy.
    client = {"timeout": aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120), "trust_env": True}
    # Quoting a signed URL anew would spoil its signature.
    encoded = "?" in url and url.isascii() and " " not in url
    return fsspec.filesystem("http", client_kwargs=client, encoded=encoded), url


def zarr_store(url: str) -> Any:
    """For reading."""
    import zarr
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

    filesystem, path = filesystem_of(url)
    # zarr has an event loop of its own, on which this filesystem's connections cannot be used.
    return zarr.storage.FsspecStore(AsyncFileSystemWrapper(filesystem, asynchronous=True), read_only=True, path=path)


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def request(filesystem: Any, call: Callable[[], T]) -> T:
    """Make a request, and again while it fails for a reason that may pass."""
    for pause in (*PAUSES, None):
        try:
            with contextlib.nullcontext() if filesystem.async_impl else _ONE_AT_A_TIME:
                return call()
        except Exception as error:
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            status = getattr(cause, "status", None)
            if status in (401, 403) or "Credential" in type(cause).__name__:
                raise PermissionError(words_for(cause)) from None
            if not _may_pass(cause, status):
                raise
            if pause is None:
                remedy = "Check the address and the network, then run this again: finished work is kept."
                raise HpckitError(f"the transfer failed {len(PAUSES) + 1} times: {words_for(cause)}", remedy) from None
            time.sleep(pause)
    raise AssertionError


def _may_pass(error: BaseException, status: object) -> bool:
    if isinstance(status, int) and status >= 400:
        return status >= 500 or status in (408, 429)
    lasting = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
    if isinstance(error, OSError):
        return not isinstance(error, lasting) and (type(error) is not OSError or error.errno not in (22, 28, 122))
    if isinstance(error, EOFError) or type(error).__name__ == "SSHException":  # SFTP's and FTP's for a lost connection
        return True
    # s3fs reports a missing object as a FileNotFoundError that its client's error caused.
    is_final = hasattr(error, "response") or re.search("Valid|Invalid", type(error).__name__)
    return type(error).__module__.startswith(("aiohttp", "aiobotocore", "botocore")) and not is_final


def words_for(error: BaseException) -> str:
    """aiohttp's text holds the URL as it was sent, credentials and all."""
    if isinstance(status := getattr(error, "status", None), int):
        return f"the server answered {status} {getattr(error, 'message', '')}".strip()
    return redact(" ".join(str(error).split()) or type(error).__name__)


@contextlib.contextmanager
def reading(location: str) -> Iterator[None]:
    """Whatever goes wrong inside is the fault of this source, and is put in words."""
    try:
        yield
    except HpckitError as error:
        raise type(error)(error.cause, error.remedy, error.place or redact(location)) from None
    except FileNotFoundError:
        if not is_url(location):
            raise missing_file(Path(location)) from None
        raise InputError("there is nothing at this URL", "Check it.", redact(location)) from None
    except PermissionError as error:
        remedy = "Check your credentials." if is_url(location) else "Check its permissions."
        raise InputError(f"access is refused: {error.strerror or words_for(error)}", remedy, redact(location)) from None
    except ImportError as error:  # a format's library loads a codec only when it meets it
        raise InputError(
            f"reading it needs another package: {words_for(error)}", "Install that.", redact(location)
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # each format's library has errors of its own for a damaged file
        raise InputError(
            f"cannot read it: {words_for(error)}", "Check that it is whole, or copy it again.", redact(location)
        ) from None


def expand(location: str) -> list[str] | None:
    """What a pattern matches, with day2 before day10. None if it is no pattern."""
    if not is_url(location):
        if os.path.lexists(location) or not glob.has_magic(location):
            return None
        # The folders that lead to a pattern may have brackets in their own names.
        base = next(folder for folder in Path(location).parents if folder.exists())
        names = glob.glob(os.path.relpath(location, base), root_dir=base, recursive=True)
        found = [os.path.join(base, name) for name in names]
    elif "*" in location.partition("?")[0] if is_web(location) else glob.has_magic(location.partition("://")[2]):
        filesystem, path = filesystem_of(location)
        inner, chained, outer = location.partition("::")
        matches = request(filesystem, lambda: filesystem.glob(path))
        if path.startswith("/") and inner.endswith(path):  # the host and the user are no part of such a path
            found = [f"{inner.removesuffix(path)}{match}{chained}{outer}" for match in matches]
        else:
            found = [f"{filesystem.unstrip_protocol(match)}{chained}{outer}" for match in matches]
    else:
        return None
    if not found:
        raise InputError("nothing matches this pattern", "Check it, and quote it so that the shell leaves it alone.")
    return sorted(found, key=natural_order)


def natural_order(name: str) -> tuple[list[int | str], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def version_of(info: dict[str, Any]) -> str:
    """Whatever a filesystem's listing offers that changes when a file does."""
    for key in (
        "etag",
        "generation",
        "content-md5",
        "lastmodified",
        "last-modified",
        "last_modified",
        "mtime",
        "modify",
    ):
        for name, value in info.items():
            if name.lower() == key and value:
                return str(value)
    return ""
