"""Changes a published store in place, safely against kills and rivals, with no lock.

A writer prepares its files, the new manifest among them, in a folder of its own inside the store. It then *claims* the
change that follows the manifest which it started from. From then on anyone who meets the claim finishes the change, by
renaming those files into place. A rename consumes its file, so it happens once: a process that was frozen in the middle
cannot undo what came later. A writer that loses the claim starts again.

`verify` reads the claims, so this loads no NumPy.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from hpckit.model.errors import StoreError
from hpckit.store import durable
from hpckit.store.hierarchy import ROOT, is_document
from hpckit.store.manifest import MANIFEST, WORK, FileRecord, Manifest
from hpckit.store.parallel import in_order
from hpckit.system.durable import create

FORMAT = 1
#: The version of a store that does not exist yet.
NO_VERSION = "new"
#: These only wait for the filesystem.
_WAITING_THREADS = 8


@dataclass(frozen=True)
class Claim:
    #: Where the files wait, each under its key.
    folder: Path
    files: Mapping[str, FileRecord]


def version_of(manifest: bytes | None) -> str:
    """No two states of a store have the same, since each change writes a token of its own into the manifest."""
    return NO_VERSION if manifest is None else xxhash.xxh3_64_hexdigest(manifest)


def current_version(store: Path) -> str:
    try:
        return version_of((store / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return NO_VERSION


def own_folder(work: Path, version: str, kind: str) -> Path:
    """A new name in the folder `work`, for what one writer prepares from this version."""
    return work / f"{version}-{kind}-{os.urandom(8).hex()}"


def read_claim(store: Path, version: str) -> Claim | None:
    """The change that follows this version, if one is claimed."""
    file = _claim_file(store, version)
    try:
        claim = json.loads(file.read_bytes())
        if claim["format"] > FORMAT:
            raise StoreError("a newer hpckit is changing this store", "Upgrade hpckit.", str(store))
        files = {key: FileRecord(key, *record) for key, record in claim["files"].items()}
        return Claim(store / WORK / claim["folder"], files)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        raise StoreError("the record of an unfinished change is damaged", _give_up(file), str(store)) from None


def has_moved_on(store: Path, version: str) -> bool:
    """Whether a change has been claimed or made since this version."""
    # In this order, because a claim is removed only after the manifest is replaced.
    return _claim_file(store, version).exists() or current_version(store) != version


def commit(store: Path, version: str, folder: Path, manifest: Manifest, records: Iterable[FileRecord]) -> bool:
    """Make the store that of `manifest` with these files. They are synced, and lie in `folder`.

    False if a rival came first, or may have. The caller then looks at the store afresh.
    """
    files = {record.key: record for record in records}
    text = replace(manifest, files={**manifest.files, **files}, revision=folder.name).dumps()
    durable.write_file(folder, MANIFEST, [text])
    _claim_file(store, version).parent.mkdir(exist_ok=True)
    _sync({store, folder.parent, *durable.folders_of(folder, [MANIFEST, *files])})
    claim = {"format": FORMAT, "folder": folder.name, "files": {k: [r.size, r.checksum] for k, r in files.items()}}
    won = create(_claim_file(store, version), json.dumps(claim).encode())
    # Finished changes leave no claim, so one that starts from an old version can be won, and counts for nothing.
    won = won and current_version(store) in (version, version_of(text))
    finish(store)
    return won


def finish(store: Path) -> None:
    """Carry out the change that is claimed, if any, and remove what was prepared from earlier versions."""
    while claim := read_claim(store, version := current_version(store)):
        with contextlib.suppress(FileNotFoundError):  # another has finished it
            durable.sync_folder(_claim_file(store, version).parent)
        documents = [key for key in claim.files if is_document(key) and key != ROOT]
        shards = [key for key in claim.files if not is_document(key)]
        # Readers see new shards only once a document gives the new shape. Most read no document but the root's.
        for keys in (shards, documents, [ROOT] if ROOT in claim.files else []):
            if not _move_all(store, claim, keys):
                break
        else:
            _move(claim.folder / MANIFEST, store / MANIFEST)
            durable.sync_folder(store)
        if current_version(store) == version:
            cause = f"an unfinished change has lost files from {claim.folder}"
            raise StoreError(cause, _give_up(_claim_file(store, version)), str(store))
    discard_stale(store, store / WORK)


def discard_stale(store: Path, work: Path) -> None:
    """Remove from the folder `work` all that no change can come of any more."""
    try:
        names = os.listdir(work)
    except (FileNotFoundError, NotADirectoryError):
        return
    version = current_version(store)  # after the listing, so that nothing listed is of a later version
    for name in names:
        start, dash, _ = name.partition("-")
        if dash and start != version and (start == NO_VERSION or len(start) == len(version)):
            shutil.rmtree(work / name, ignore_errors=True)  # its writer, or another remover, may be at work


def _move_all(store: Path, claim: Claim, keys: list[str]) -> bool:
    """False if a file is neither waiting nor in its place."""
    for key in keys:
        if not _move(claim.folder / key, store / key) and not _has_size(store / key, claim.files[key].size):
            return False
    _sync(durable.folders_of(store, keys))
    return True


def _move(file: Path, target: Path) -> bool:
    """False if it was moved before."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.replace(file, target)
    except FileNotFoundError:
        return False
    return True


def _has_size(file: Path, size: int) -> bool:
    try:
        with file.open("rb") as opened:  # unlike a stat, an open makes NFS ask its server
            return os.fstat(opened.fileno()).st_size == size
    except FileNotFoundError:
        return False


def _sync(folders: Iterable[Path]) -> None:
    in_order(durable.sync_folder, folders, _WAITING_THREADS)


def _claim_file(store: Path, version: str) -> Path:
    return store / WORK / f"{version}-claim" / "claim.json"


def _give_up(claim: Path) -> str:
    return f"Remove {claim}, and run `hpckit verify` to see what is left of it."
