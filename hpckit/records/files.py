"""Records as small JSON files, published by rename and claimed by exclusive create.

No lock and no database is used, because neither can be trusted on Lustre, GPFS or NFS.
"""

from __future__ import annotations

import dataclasses
import errno
import json
import os
import time
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from hpckit.model.errors import HpckitError

T = TypeVar("T")

#: The version of the run directory's format. Every record carries it.
FORMAT = 1


def publish(path: Path, record: object) -> None:
    """Write or replace a record. A reader sees the old one or the new one, whole."""
    os.replace(_draft(path, dumps(record)), path)


def claim(path: Path, record: object) -> bool:
    """Write a record unless one is there. Of any number of racing callers, exactly one gets True."""
    text = dumps(record)
    draft = _draft(path, text)
    try:
        os.link(draft, path)
    except FileExistsError:
        # NFS may repeat a link whose reply was lost, and then report our own file as a rival's.
        return os.stat(draft).st_nlink == 2
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        return _claim_without_links(path, text)
    finally:
        os.unlink(draft)
    return True


def read(path: Path, kind: type[T]) -> T | None:
    """The record, or None if there is none."""
    # A claim on a filesystem without hard links is empty for a moment.
    for pause in (0.05, 0.5, None):
        try:
            data = json.loads(path.read_bytes())
            if data["format"] > FORMAT:
                raise HpckitError("a newer hpckit wrote this run", "Upgrade hpckit to open it.", str(path))
            return typing.cast(T, _decoder(typing.cast(Any, kind))(data))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            if pause:
                time.sleep(pause)
    raise HpckitError("this record is damaged", "Restore it, or submit again with another --label.", str(path))


def read_existing(path: Path, kind: type[T]) -> T:
    if (record := read(path, kind)) is None:
        raise HpckitError("this record is missing", "Restore it, or submit again with another --label.", str(path))
    return record


def list_folder(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def dumps(record: object) -> str:
    return json.dumps({"format": FORMAT, **vars(record)}, default=vars, separators=(",", ":")) + "\n"


def _draft(path: Path, text: str) -> Path:
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.write_text(text)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text)
    return draft


def _claim_without_links(path: Path, text: str) -> bool:
    try:
        with path.open("x") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    """Rebuilds dataclasses and tuples from JSON. Unknown keys are ignored, so a field can be added within a format."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        parts = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
        return lambda data: kind(**{name: parts[name](value) for name, value in data.items() if name in parts})
    if origin in (types.UnionType, typing.Union) and len(arguments) == 2 and arguments[1] is type(None):
        present = _decoder(arguments[0])
        return lambda data: None if data is None else present(data)
    if origin is tuple:
        item = _decoder(arguments[0])
        return lambda data: tuple(map(item, data))
    if origin in (dict, Mapping) and arguments[1] is not Any:
        value = _decoder(arguments[1])
        return lambda data: {key: value(entry) for key, entry in data.items()}
    return lambda data: data
