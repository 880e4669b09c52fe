"""fsspec's SFTP filesystem, with what ssh's users expect: their config, their known hosts, and a lost link mended."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import posixpath
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import paramiko
from fsspec import AbstractFileSystem
from fsspec.implementations.sftp import SFTPFileSystem

# Without a handler, Python prints the traceback of each lost connection.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
_OPENED: dict[tuple[object, ...], Sftp] = {}


def open_sftp(url: str) -> tuple[Any, str]:
    """The filesystem, and the path on it. Everything after the host is the path, a ? or a # too."""
    server, slash, path = url.partition("://")[2].partition("/")
    parts = urlsplit(f"sftp://{server}")
    user, password = (text and unquote(text) for text in (parts.username, parts.password))
    return _shared(parts.hostname or "", parts.port, user, password), slash + path


def _shared(host: str, port: int | None, user: str | None, password: str | None) -> Sftp:
    """One for each process. fsspec would log in once for each thread."""
    return _OPENED.setdefault((os.getpid(), host, port, user, password), Sftp(host, port, user, password))


def _quietly(send_requests: Callable[..., None], *arguments: Any) -> None:
    """paramiko's thread would print the traceback of a lost connection, which the reader meets too."""
    with contextlib.suppress(EOFError, OSError, paramiko.SSHException):
        send_requests(*arguments)


def _raise_unless_absent(error: OSError) -> None:
    """A folder that may not be read is passed over, as by the shell's patterns."""
    if error.errno not in (errno.ENOENT, errno.EACCES):
        raise error


class _Refuse(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        raise PermissionError(f"{hostname} is not in ~/.ssh/known_hosts; log in to it once with ssh")


class Sftp(SFTPFileSystem):  # type: ignore[misc]
    """It connects at its first request, and again at the one after a connection is lost."""

    cachable = False

    def __init__(self, host: str, port: int | None, user: str | None, password: str | None) -> None:
        AbstractFileSystem.__init__(self)
        self.host, self.port, self.user, self.password = host, port, user, password
        self.client = paramiko.SSHClient()
        self._session: Any = None
        #: zarr reads from several threads, and a session serves one at a time.
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.host, self.port, self.user, self.password)

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path.rstrip("/") or "/"

    @property
    def ftp(self) -> Any:
        if self._session is None or self._session.get_channel().closed:
            self._connect()
        return self._session

    def _connect(self) -> None:
        folder, settings = Path.home() / ".ssh", {}
        if (folder / "config").exists():
            settings = paramiko.SSHConfig.from_path(folder / "config").lookup(self.host)
        if any(settings.get(key) not in (None, "none") for key in ("proxyjump", "proxycommand")):
            raise PermissionError(f"hpckit cannot use the proxy that ~/.ssh/config gives {self.host}; use `ssh -L`")
        self.client.close()
        for known_hosts in (Path("/etc/ssh/ssh_known_hosts"), folder / "known_hosts"):
            if known_hosts.exists():
                self.client.load_system_host_keys(known_hosts)
        # ssh would ask, and a job has nobody to ask.
        is_trusting = settings.get("stricthostkeychecking") in ("no", "off", "accept-new")
        self.client.set_missing_host_key_policy(paramiko.AutoAddPolicy() if is_trusting else _Refuse())
        try:
            self.client.connect(
                settings.get("hostname", self.host),
                self.port or int(settings.get("port", 22)),
                self.user or settings.get("user"),
                self.password,
                key_filename=[file for file in settings.get("identityfile", ()) if Path(file).exists()],
                timeout=30,
            )
        except paramiko.BadHostKeyException:
            raise PermissionError(f"the host key of {self.host} is not the one in ~/.ssh/known_hosts") from None
        except paramiko.SSHException as error:
            transport = self.client.get_transport()
            # paramiko gives only the last of its errors, which may be about a key's format.
            if isinstance(error, paramiko.AuthenticationException) or (transport and transport.is_active()):
                raise PermissionError(f"{self.host} accepts none of your keys, or not this password") from None
            raise
        self._session = self.client.open_sftp()
        self._session.get_channel().settimeout(120)

    def info(self, path: str, **_: Any) -> Any:
        with self._lock:
            return super().info(path)

    def ls(self, path: str, detail: bool = False, **_: Any) -> Any:
        with self._lock:
            info = self.info(path)
            if info["type"] != "directory":
                return [info if detail else path]
            return super().ls(path, detail)

    # fsspec's own exists, isdir and walk take a lost connection, or a refused login, for a file that is not there.
    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isdir(self, path: str) -> bool:
        return self._type(path) == "directory"

    def walk(self, path: str, *arguments: Any, **options: Any) -> Any:
        return super().walk(path, *arguments, **{**options, "on_error": _raise_unless_absent})

    def _type(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except FileNotFoundError:
            return None

    def makedirs(self, path: str, exist_ok: bool = True, mode: int = 0o777) -> None:
        """fsspec's own asks for each folder from the root down, and begins their paths with //."""
        with self._lock:
            if not self.exists(path):
                self.makedirs(posixpath.dirname(path))
                self.ftp.mkdir(path, mode)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        """Many requests are sent at once. A plain read would wait a round trip for every 32 KiB."""
        with self._lock, self.ftp.open(path, "rb") as file:
            file._prefetch_thread = partial(_quietly, file._prefetch_thread)
            size = file.stat().st_size
            first, last, _step = slice(start, end).indices(size)
            return b"".join(file.readv([(first, last - first)])) if last > first else b""
