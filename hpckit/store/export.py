"""Copies a store, a folder or a file to any fsspec URL.

Object stores cannot rename a folder. So a copy that is not whole holds a marker, and gets the documents by which
readers open a store only after its shards.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hpckit.model.errors import HpckitError, InputError, StoreError
from hpckit.model.params import is_url
from hpckit.model.secrets import redact
from hpckit.model.textfile import missing_file
from hpckit.store import durable
from hpckit.store.changes import current_version, has_moved_on
from hpckit.store.locations import check_destination, filesystem_of, nested, request, resolve, words_for
from hpckit.store.manifest import MANIFEST, ROOT_DOCUMENTS, UNFINISHED, WORK
from hpckit.store.parallel import default_threads, each
from hpckit.store.progress import Progress
from hpckit.store.stamps import stamp_export
from hpckit.store.verify import problem_of, read_manifest, require_whole

_FORMAT = 1
#: Here an upload shows only once it is whole.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs")


def export(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> str:
    """Copy a store, a folder or a file as it is, and give the copy's address without credentials.

    Args:
        source: its path.
        destination: a path or an fsspec URL. One that ends in / gets the source's name.
        overwrite: replace what is there, once the copy has arrived.
        threads: how many files are copied at once.
        progress: is called with the bytes done and the total.

    Example:
        hpckit.export("field.zarr", "s3://results/")
    """
    if is_url(origin := resolve(source)):
        raise InputError("only what is on a filesystem can be exported", "Stage it first.", redact(origin))
    require_whole(origin)
    if not (path := Path(origin)).exists():
        raise missing_file(path)
    named = os.fspath(destination)
    target = resolve(named + path.name if named.endswith("/") else named)
    check_destination(target)
    if not is_url(target) and nested(path, Path(target)):
        raise InputError("the source and the destination lie one inside the other", "Choose another place.", target)
    try:
        filesystem, root = filesystem_of(target)
        remote = _Remote(filesystem, threads or default_threads(), not is_url(target))
        if path.is_dir():
            _export_folder(path, remote, root, overwrite, progress or (lambda *_: None))
        else:
            _export_file(path, remote, root, overwrite)
    except HpckitError as error:
        raise type(error)(error.cause, error.remedy, error.place or redact(target)) from None
    except OSError as error:
        remedy = "Check the address, your credentials and your quota, then run this again: finished work is kept."
        raise HpckitError(f"cannot write there: {words_for(error)}", remedy, redact(target)) from None
    return redact(target)


@dataclass(frozen=True)
class _Remote:
    filesystem: Any
    threads: int
    is_local: bool

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        call = partial(getattr(self.filesystem, method), *arguments, **options)
        try:
            return call() if self.is_local else request(self.filesystem, call)
        except (OSError, HpckitError):
            raise
        except Exception as error:  # each storage's library has errors of its own
            raise OSError(words_for(error)) from None

    @property
    def is_flat(self) -> bool:
        protocol = self.filesystem.protocol
        return (protocol if isinstance(protocol, str) else protocol[0]) in _OBJECT_STORES

    def sizes(self, root: str) -> dict[str, int]:
        return {name[len(root) + 1 :]: info["size"] for name, info in self.call("find", root, detail=True).items()}

    def make_parent(self, path: str) -> None:
        if not self.is_flat:  # where this would make a bucket out of a typing error
            self.call("makedirs", path.rpartition("/")[0] or "/", exist_ok=True)

    def put(self, file: Path, path: str) -> None:
        self.make_parent(path)
        if self.is_local:
            durable.copy_file(file, Path(path))
            return
        self.call("put_file", str(file), path)
        if (size := self.call("size", path)) != file.stat().st_size:
            raise HpckitError(f"{size:,} of the {file.stat().st_size:,} bytes of {file} arrived", "Run this again.")

    def move(self, old: str, new: str) -> None:
        self.make_parent(new)
        if self.is_flat:
            self.call("cp_file", old, new)
            self.call("rm_file", old)
        else:
            self.call("mv", old, new)

    def mark(self, root: str, identity: str | None, is_store: bool) -> None:
        self.make_parent(f"{root}/{UNFINISHED}")
        marker = {"format": _FORMAT, "identity": identity, "store": is_store}
        self.call("pipe_file", f"{root}/{UNFINISHED}", json.dumps(marker).encode())

    def clear(self, root: str, is_store: bool, own: Collection[str]) -> None:
        """Mark a folder and remove a store from it. From any other folder only `own` go: the rest may be someone's."""
        self.mark(root, None, is_store)
        for keys in reversed(rounds(self.sizes(root).keys() - {UNFINISHED})):
            doomed = (f"{root}/{key}" for key in keys if is_store or key in own)
            list(each(partial(self.call, "rm_file"), doomed, self.threads))
        # Where the old store had a folder, the new one may have a file.
        for entry in self.call("ls", root, detail=True) if is_store and not self.is_flat else ():
            if entry["type"] == "directory":
                self.call("rm", entry["name"], recursive=True)

    def marker(self, root: str) -> Mapping[str, Any] | None:
        try:
            return dict(json.loads(self.call("cat_file", f"{root}/{UNFINISHED}")))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:  # it was torn
            return {}


def _export_file(file: Path, remote: _Remote, path: str, overwrite: bool) -> None:
    if remote.call("isdir", path):
        raise InputError("this is a folder", "Give the file's own name, or end the folder's with /.")
    if remote.call("exists", path) and not overwrite:
        raise InputError("this file exists", "Choose another destination, or use --overwrite.")
    if remote.is_flat or remote.is_local:
        remote.put(file, path)
    else:
        remote.put(file, f"{path}.partial")
        remote.move(f"{path}.partial", path)


def _export_folder(folder: Path, remote: _Remote, root: str, overwrite: bool, progress: Progress) -> None:
    version = current_version(folder)
    local = {
        key: file.stat()
        for base, _, names in os.walk(folder, followlinks=True)
        for name in names
        if not (key := (file := Path(base, name)).relative_to(folder).as_posix()).startswith(f"{WORK}/")
    }
    identity = stamp_export(local)
    is_store, manifest = not local.keys().isdisjoint(ROOT_DOCUMENTS), read_manifest(folder)
    there, marker = remote.sizes(root), remote.marker(root)
    was_store = marker.get("store", True) if marker is not None else not there.keys().isdisjoint(ROOT_DOCUMENTS)
    if "" in there or (there and is_store != was_store):
        cause = "this exists, and is not a Zarr store" if is_store or "" in there else "this is a Zarr store"
        raise InputError(cause, "Choose another destination.")
    if there and marker is None and not overwrite:
        raise InputError("this exists", "Choose another destination, or use --overwrite.")
    # What is whole stays so until its replacement has arrived beside it.
    side = f"{root}.partial"
    target = side if there and marker is None else root
    if target == side and remote.marker(side) is None and remote.sizes(side):
        raise InputError(f"{side} is in the way, and hpckit did not make it", "Move it away.")
    kept = remote.sizes(target) if (remote.marker(target) or {}).get("identity") == identity else None
    if kept is None:
        remote.clear(target, is_store, local)  # what is there is of another source, so a resume must not trust it
        remote.mark(target, identity, is_store)

    def put(key: str) -> int:
        if manifest and key in manifest.files and (problem := problem_of(folder / key, manifest.files[key])):
            _check_not_appended_to(folder, version)
            raise StoreError(f"{key} is {problem}", "Mend it with `hpckit verify --repair`.", str(folder))
        remote.put(folder / key, f"{target}/{key}")
        return local[key].st_size

    due = {key for key, status in local.items() if (kept or {}).get(key) != status.st_size}
    total = sum(status.st_size for status in local.values())
    progress(done := total - sum(local[key].st_size for key in due), total)
    for size in (size for keys in rounds(due) for size in each(put, keys, remote.threads)):
        progress(done := done + size, total)
    _check_not_appended_to(folder, version)
    if target == side and not (remote.is_local and is_store):
        remote.clear(target := root, is_store, {})
        for keys in rounds(local):
            list(each(lambda key: remote.move(f"{side}/{key}", f"{root}/{key}"), keys, remote.threads))
    if remote.is_local:
        list(each(durable.sync_folder, durable.folders_of(Path(target), local), remote.threads))
    remote.call("rm_file", f"{target}/{UNFINISHED}")
    if target == side:
        durable.replace_folder(Path(side), Path(root))
    elif remote.marker(side) is not None:
        remote.call("rm", side, recursive=True)


def _check_not_appended_to(folder: Path, version: str) -> None:
    if has_moved_on(folder, version):
        remedy = "Run this again once it has ended. `hpckit verify --repair` finishes one that was cut short."
        raise StoreError("an append has been changing the store", remedy, str(folder))


def rounds(files: Collection[str]) -> list[list[str]]:
    """The data, then the arrays' documents, then the root's."""
    last = (*ROOT_DOCUMENTS, ".zmetadata", MANIFEST)
    ranks = {key: 2 if key in last else int(key.rpartition("/")[2] in last) for key in files}
    return [[key for key in sorted(files) if ranks[key] == rank] for rank in range(3)]
