"""Answers "has it changed?" for outside files and URLs, with a digest of each."""

from __future__ import annotations

import glob
import hashlib
import os
import queue
import re
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hpckit.model.errors import InputError
from hpckit.model.params import is_sftp, is_url
from hpckit.model.secrets import redact
from hpckit.model.units import MIB

#: Larger files are judged by size and time, because reading terabytes on a login node is not an option.
MAX_HASHED = 64 * MIB
#: What tools leave in a folder.
TOOL_FOLDERS = frozenset({"__pycache__", ".git", ".hpckit", ".venv"})
#: Seconds for which a host may give no answer at all.
REMOTE_TIMEOUT = 5.0
REQUESTS_PER_HOST = 8
#: The fields of a listing that change when a file does.
_VERSION_FIELDS = ("size", "etag", "mtime", "lastmodified", "last-modified", "content-md5", "digest")
_MORE_VERSION_FIELDS = ("generation", "last_modified", "modify", "updated")


def stamp(location: str, *, coarse: bool = False, follow_links: bool = True) -> str:
    """A digest of a file, a folder or a glob. A URL stands for itself. Raises FileNotFoundError.

    A `coarse` one is what schedules and run format 1 have stored. It has times in whole seconds, and holds a folder's
    own name.
    """
    if is_url(location) and not location.startswith("file://"):
        return location
    location = location.removeprefix("file://")
    paths = [location] if os.path.exists(location) else sorted(glob.glob(location, recursive=True))
    if not paths:
        raise FileNotFoundError(location)
    digest = hashlib.sha256()
    for path in map(Path, paths):
        members = files_below(path, follow_links)
        base = path.parent if coarse or str(path) != location else path
        # Where content is cheap to read it decides, so a timestamp that drifts on a network share reruns nothing.
        by_content = sum(member.stat().st_size for member in members) <= MAX_HASHED
        for member in members:
            status = member.stat()
            digest.update(os.fsencode(member.relative_to(base)) + b"\0%d\0" % status.st_size)
            modified = status.st_mtime if coarse else status.st_mtime_ns
            digest.update(member.read_bytes() if by_content else b"%d" % modified)
    return digest.hexdigest()[:16]


def files_below(path: Path, follow_links: bool = True) -> list[Path]:
    """The file itself, or a folder's files without those that tools leave there.

    Each linked folder is entered once, and not at all if it is inside `path` or holds it.
    """
    if not path.is_dir():
        return [path] if path.is_file() else []
    found: list[Path] = []
    entered = [path.resolve()]
    pending = [path]
    while pending:
        for folder, subfolders, names in os.walk(pending.pop(0)):
            subfolders[:] = sorted(name for name in subfolders if name not in TOOL_FOLDERS)
            found += filter(Path.is_file, (Path(folder, name) for name in names))
            links = [Path(folder, name) for name in subfolders if os.path.islink(os.path.join(folder, name))]
            for link in links:
                if follow_links and _is_new_folder(link.resolve(), entered):
                    entered.append(link.resolve())
                    pending.append(link)
    return sorted(found)


def _is_new_folder(target: Path, entered: list[Path]) -> bool:
    return not entered[0].is_relative_to(target) and set(entered).isdisjoint((target, *target.parents))


def remote_stamps(urls: Iterable[str]) -> dict[str, str | None]:
    """A digest of what its server says of each file, folder or pattern.

    None if it is absent, or the server cannot be asked, or tells nothing that changes with a file.
    """
    stamps: dict[str, str | None] = dict.fromkeys(urls)
    return stamps | _ask_all(list(stamps))


def remote_listing(url: str) -> list[str]:
    """What a schedule compares: a line for each file. It waits as long as the client does, and hides no failure."""
    try:
        found = _list_remote(url, all_patterns=False, skip_instance_cache=True)
    except (ValueError, ImportError) as error:
        raise InputError(redact(f"cannot look at {url}: {error}"), "Check the URL.") from None
    fields = ("name", *_VERSION_FIELDS)
    return sorted(str([info[key] for key in sorted(info) if key.lower() in fields]) for info in found.values())


def _list_remote(url: str, all_patterns: bool, **options: Any) -> dict[str, dict[str, Any]]:
    """Without `all_patterns`, only `*` makes a pattern, and not on the web: schedules have stored such listings."""
    import fsspec

    if is_sftp(url):
        from hpckit.system.sftp import open_sftp

        filesystem, path = open_sftp(url)
    else:
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    found: dict[str, dict[str, Any]]
    if url.startswith("http"):
        if all_patterns and "*" in url.partition("?")[0]:
            # A web server's index gives names alone.
            found = {name: filesystem.info(name) for name in filesystem.glob(path)}
        else:
            found = {path: filesystem.info(path)}
    elif "*" in path or (all_patterns and glob.has_magic(path)):
        found = filesystem.glob(path, detail=True)
    elif filesystem.isdir(path):
        found = filesystem.find(path, detail=True)
    else:
        found = {path: filesystem.info(path)}
    if not found:
        raise FileNotFoundError(redact(url))
    return found


def _ask_all(urls: list[str]) -> dict[str, str | None]:
    """The answers that came. The threads are daemons, as not every client can be given a timeout."""
    if not urls:
        return {}
    import fsspec  # noqa: F401  # a slow import is no fault of a host's

    answers: queue.SimpleQueue[tuple[str, str | None]] = queue.SimpleQueue()
    by_host: dict[str, list[str]] = {}
    for url in urls:
        by_host.setdefault(_host(url), []).append(url)

    def work(pending: list[str]) -> None:
        while True:
            try:
                url = pending.pop()
            except IndexError:
                return
            answers.put((url, _ask(url)))

    awaited = {host: len(pending) for host, pending in by_host.items()}
    for pending in by_host.values():
        for _ in range(min(len(pending), REQUESTS_PER_HOST)):
            threading.Thread(target=work, args=(pending,), daemon=True).start()
    deadlines = dict.fromkeys(by_host, time.monotonic() + REMOTE_TIMEOUT)
    found: dict[str, str | None] = {}
    while deadlines:
        next_host = min(deadlines, key=lambda host: deadlines[host])
        try:
            url, answer = answers.get(timeout=max(deadlines[next_host] - time.monotonic(), 0))
        except queue.Empty:
            by_host[next_host].clear()
            del deadlines[next_host]
            continue
        found[url] = answer
        host = _host(url)
        awaited[host] -= 1
        if not awaited[host]:
            deadlines.pop(host, None)
        elif host in deadlines:
            deadlines[host] = time.monotonic() + REMOTE_TIMEOUT
    return found


def _host(url: str) -> str:
    return "/".join(url.rpartition("::")[2].split("/")[:3])


def _ask(url: str) -> str | None:
    try:
        if url.startswith("file://"):
            return stamp(url)
        found = _list_remote(url, all_patterns=True, **_client_options(url))
    except Exception:  # each protocol's client has errors of its own
        return None
    lines = []
    for name, info in found.items():
        fields = [key for key in sorted(info) if key.lower() in (*_VERSION_FIELDS, *_MORE_VERSION_FIELDS)]
        version = [str(info[key]) for key in fields if info[key] is not None]
        if not version:
            return None
        lines.append(str([_without_credentials(name), *version]))
    return hashlib.sha256(str(sorted(lines)).encode()).hexdigest()[:16]


def _client_options(url: str) -> dict[str, Any]:
    if url.startswith("http"):
        # Quoting a signed URL anew would spoil its signature. Many centres go through a proxy.
        encoded = "?" in url and url.isascii() and " " not in url
        return {"client_kwargs": {"trust_env": True}, "encoded": encoded}
    if url.startswith(("s3://", "s3a://")):
        return {"use_listings_cache": False}  # one client serves all keys, as it takes long to make
    return {"skip_instance_cache": True}


def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url).partition("?")[0]
