"""Records as small JSON files, published by rename and claimed by exclusive create.

No lock and no database is used, because neither can be trusted on Lustre, GPFS or NFS.
"""

from __future__ import annotations

import dataclasses
import enum
import errno
import json
import os
import time
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from hpckit.model.errors import HpckitError
from hpckit.records.spans import Column
from hpckit.system import durable

T = TypeVar("T")

#: The version of the run directory's format. Every record carries it, unless its class has a FORMAT of its own.
FORMAT = 2
_STALE_HANDLE_TRIES = 5
#: Seconds for which a claim may be empty, on a filesystem that has no hard links.
_CLAIM_WINDOW = 1.0


class DamagedRecordError(HpckitError):
    """A record is empty or torn, or one that must exist is missing."""

    def __init__(self, path: Path, problem: str = "damaged") -> None:
        super().__init__(f"this record is {problem}", "Restore it, or make it again with `hpckit submit`.", str(path))


def publish(path: Path, record: object, *, sync: bool = True) -> None:
    """Write or replace a record. A reader sees the old one or the new one, whole."""
    _in_folder(path, lambda: durable.write(path, dumps(record), sync=sync))


def claim(path: Path, record: object) -> bool:
    """Write a record unless one is there. Of any number of racing callers, exactly one gets True."""
    return _in_folder(path, lambda: durable.create(path, dumps(record)))


def mark(path: Path, spare: Path | None = None) -> None:
    """Make a file whose name is all that it says.

    An empty file needs no free block. If the quota of files is spent too, the file `spare` is given this name.
    """
    try:
        _in_folder(path, path.touch)
    except OSError as error:
        if not durable.is_disk_full(error) or spare is None or not spare.exists():
            raise
        spare.rename(path)


def read(path: Path, kind: type[T]) -> T | None:
    """The record, or None if there is none. Raises DamagedRecordError."""
    data = load(path)
    if data is None:
        return None
    return decode(data, kind, path)


def read_existing(path: Path, kind: type[T]) -> T:
    record = read(path, kind)
    if record is None:
        raise DamagedRecordError(path, "missing")
    return record


def read_intact(path: Path, kind: type[T], damage: list[DamagedRecordError] | None = None) -> T | None:
    """For a record that the caller can do without: a damaged one counts as absent, and is added to `damage`."""
    try:
        return read(path, kind)
    except DamagedRecordError as error:
        if damage is not None:
            damage.append(error)
        return None


def load(path: Path) -> dict[str, Any] | None:
    """A record's JSON, for a reader that must see its format before it can decode it."""
    while True:
        try:
            data = json.loads(_read_bytes(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            if abs(time.time() - path.stat().st_mtime) > _CLAIM_WINDOW:
                raise DamagedRecordError(path) from None
            time.sleep(0.05)
            continue
        if not isinstance(data, dict) or not isinstance(data.get("format"), int):
            raise DamagedRecordError(path)
        return data


def decode(data: Mapping[str, Any], kind: type[T], path: Path) -> T:
    if data["format"] > getattr(kind, "FORMAT", FORMAT):
        raise HpckitError("a newer hpckit wrote this", "Upgrade hpckit to open it.", str(path))
    try:
        return typing.cast(T, _decoder(typing.cast(Any, kind))(data))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedRecordError(path) from None


def dumps(record: object) -> bytes:
    data = {"format": getattr(record, "FORMAT", FORMAT), **_fields(record)}
    return json.dumps(data, default=_fields, separators=(",", ":")).encode() + b"\n"


def _fields(record: Any) -> dict[str, Any]:
    """Without what the record has cached, or works out."""
    if isinstance(record, Column):
        return {}
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def list_folder(folder: str | Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def make_folder(folder: str | Path, within: str | Path) -> None:
    """Make a folder and its parents, but never `within`: a run that was moved or removed must not grow back."""
    if os.path.isdir(folder):
        return
    if Path(folder) == Path(within):
        raise FileNotFoundError(errno.ENOENT, "the run's directory was moved or removed", str(within))
    make_folder(Path(folder).parent, within)
    Path(folder).mkdir(exist_ok=True)


def _in_folder(path: Path, write: Callable[[], T]) -> T:
    """The record's own folder is made if it is needed, but none above it."""
    try:
        return write()
    except FileNotFoundError:
        path.parent.mkdir(exist_ok=True)
        return write()


def _read_bytes(path: Path) -> bytes:
    """NFS reports a stale handle for a file that another host has just replaced."""
    for _ in range(_STALE_HANDLE_TRIES - 1):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return path.read_bytes()


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    """Rebuilds dataclasses, enums and tuples. Unknown keys are ignored, so a field can be added within a format."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        parts = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(kind)}
        return lambda data: kind(**{name: parts[name](value) for name, value in data.items() if name in parts})
    if isinstance(kind, enum.EnumType):
        return kind
    if origin in (types.UnionType, typing.Union) and len(arguments) == 2 and arguments[1] is type(None):
        present = _decoder(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin in (tuple, Sequence):
        item = _decoder(arguments[0])
        return lambda data: tuple(map(item, data))
    if origin in (dict, Mapping) and arguments[1] is not Any:
        value = _decoder(arguments[1])
        return lambda data: {key: value(entry) for key, entry in data.items()}
    return lambda data: data
