"""Writes a store in whole shards, each with one writer, and publishes it only when it is complete."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpckit.model.errors import InputError, StoreError, suggest
from hpckit.model.params import is_url
from hpckit.model.profile import find_profile
from hpckit.model.secrets import redact
from hpckit.model.where import Where
from hpckit.store import durable
from hpckit.store.codec import encode_shard
from hpckit.store.draft import Draft
from hpckit.store.filesystem import Striping, find_filesystem
from hpckit.store.layout import ArraySpec, Index, cut, describe, extent
from hpckit.store.locations import resolve
from hpckit.store.manifest import MANIFEST, ROOT_DOCUMENTS, WORK, FileRecord, Growth, Manifest
from hpckit.store.metadata import documents
from hpckit.store.options import Options, parse_options, with_profile
from hpckit.store.parallel import in_order
from hpckit.store.verify import problem_of

#: These only wait for the filesystem.
_WAITING_THREADS = 8
#: Seconds for which NFS may hide a file that another node wrote.
_FILE_LATENCY = 3


@dataclass(frozen=True)
class StoreWriter:
    """A store in the making, shard by shard. It holds no open file, so it can be sent to other processes and nodes.

    One process calls `begin`; any call `write_shard`, each for shards of its own; one passes all their records to
    `publish`. Until then nothing exists at `path`.

    Args:
        path: the store's path.
        arrays: its arrays.
        groups: the attributes of each group; the root is "".
        source: where the data came from, for the manifest.
        overwrite: replace a store that exists, once the new one is whole.
        identity: names the content. `begin` keeps the shards that a writer with the same identity left.

    Example:
        writer = hpckit.StoreWriter(Path("u.zarr"), [hpckit.ArraySpec("u", data.shape, data.dtype)])
        writer.begin()
        writer.publish(writer.write_array("u", data))
    """

    path: Path
    arrays: Sequence[ArraySpec]
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    source: str | None = None
    overwrite: bool = False
    identity: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", destination_path(self.path))

    @property
    def draft(self) -> Path:
        return draft_of(self.path)

    @property
    def journal(self) -> Draft:
        return Draft(self.draft, self.identity)

    def array(self, name: str) -> ArraySpec:
        """One of its arrays.

        Args:
            name: the array's.

        Example:
            print(writer.array("u").grid)
        """
        for spec in self.arrays:
            if spec.name == name:
                return spec
        raise InputError(f"the store has no array '{name}'", suggest(name, (spec.name for spec in self.arrays)))

    def check(self) -> None:
        """Refuse now whatever would keep the store from being published.

        Example:
            writer.check()  # before hours of computing
        """
        documents(self.arrays, self.groups)
        self._check_destination()
        self.journal.check_free()

    def begin(self, striping: Striping | None = None) -> None:
        """Make the folder in which the store grows. One process calls this, before any writes.

        Args:
            striping: on Lustre, that of the folder; by default it is left alone.

        Example:
            writer.begin()
        """
        with durable.writing(self.path):
            durable.restore(self.path)
            self.check()
            self.journal.open(striping)

    def write_shard(self, name: str, index: Index, data: NDArray[Any]) -> FileRecord:
        """Write one shard, and give its record for `publish`.

        Args:
            name: the array's.
            index: the shard's place in the array's `grid`.
            data: the whole shard, since two writers of one shard would lose data.

        Example:
            record = writer.write_shard("u", index, data[writer.array("u").region(index)])
        """
        spec = self.array(name)
        inside = len(index) == len(spec.grid) and all(0 <= i < n for i, n in zip(index, spec.grid, strict=True))
        if not inside or data.shape != extent(spec.region(index)):
            cause = f"data of shape {data.shape} is not the whole of shard {index} of {name}"
            raise InputError(cause, f"Its shards are {spec.shards}, cut off at the array's shape {spec.shape}.")
        check_type(spec, data)
        with durable.writing(self.path):
            pieces = encode_shard(spec, index, [spec.region(index)], lambda _: data)
            return self.journal.commit(durable.write_unsynced(self.draft, spec.key(index), pieces))

    def write_array(self, name: str, data: NDArray[Any]) -> list[FileRecord]:
        """Write all the shards of an array, and give their records for `publish`.

        Args:
            name: the array's.
            data: the whole array.

        Example:
            records = writer.write_array("time", np.arange(100.0))
        """
        spec = self.array(name)
        if data.shape != spec.shape:
            raise InputError(f"data of shape {data.shape} is not the whole of {name}", f"Its shape is {spec.shape}.")
        return [self.write_shard(name, i, np.asanyarray(cut(data, spec.region(i)))) for i in spec.shard_indices()]

    def publish(
        self, records: Iterable[FileRecord], recipe: Mapping[str, Any] | None = None, *, growth: Growth | None = None
    ) -> Path:
        """Write the manifest and give the store its name. Returns its path.

        Args:
            records: those of every shard.
            recipe, growth: what `stage` keeps in the manifest, to repair the store and to append to it.

        Example:
            path = writer.publish(client.gather(futures))
        """
        shards = ((spec, index) for spec in self.arrays for index in spec.shard_indices())
        files = await_shards(self.draft, shards, records, str(self.path))
        with durable.writing(self.path):
            self.journal.check_owner()
            texts = documents(self.arrays, self.groups)
            # Without the root's document no reader opens the draft, so that comes last.
            for keys in ([key for key in texts if key != "zarr.json"], ["zarr.json"]):
                written = in_order(
                    lambda key: durable.write_file(self.draft, key, [texts[key]]), keys, _WAITING_THREADS
                )
                files |= {record.key: record for record in written}
            manifest = Manifest(files, self.source, recipe, growth, os.urandom(8).hex() if growth else None)
            durable.write_file(self.draft, MANIFEST, [manifest.dumps()])
            in_order(durable.sync_folder, durable.folders_of(self.draft, files), _WAITING_THREADS)
            self._check_destination()
            # Once the store has its name, an append may put files of its own beside these.
            own_records = os.listdir(self.journal.work)
            if self.overwrite:
                durable.replace_folder(self.draft, self.path)
            else:
                self.draft.rename(self.path)  # which fails if a rival's store has come in between
                durable.sync_folder(self.path.parent)
        with contextlib.suppress(OSError):
            for name in own_records:
                durable.remove(self.path / WORK / name)
            if not growth:
                (self.path / WORK).rmdir()
        return self.path

    def _check_destination(self) -> None:
        if not os.path.lexists(self.path) or (self.path.is_dir() and not any(self.path.iterdir())):
            return
        if not any((self.path / name).exists() for name in (*ROOT_DOCUMENTS, MANIFEST)):
            raise InputError("this exists, and is not a Zarr store", "Choose another destination.", str(self.path))
        if not self.overwrite:
            remedy = "Choose another destination, or use --overwrite. To add to it, use --append."
            raise InputError("this store exists", remedy, str(self.path))


@dataclass(frozen=True, kw_only=True)
class PrivateWriter(StoreWriter):
    """One of several rivals for a store, each with a draft of its own."""

    folder: Path

    @property
    def draft(self) -> Path:
        return self.folder


def await_shards(
    folder: Path, shards: Iterable[tuple[ArraySpec, Index]], records: Iterable[FileRecord], place: str
) -> dict[str, FileRecord]:
    """The records of these shards, once each of them can be seen in `folder`."""
    given: dict[str, FileRecord] = {}
    for record in records:
        if given.setdefault(record.key, record) != record:
            raise StoreError(f"{record.key} had two writers", "Give each shard to one.", place)
    files, deadline = {}, None
    for spec, index in shards:
        if (key := spec.key(index)) not in given:
            cause = f"{key} was never written ({describe(spec.name, spec.region(index))})"
            raise StoreError(cause, "Write every shard before publishing.", place)
        while problem := problem_of(folder / key, given[key], checksums=False):
            if time.monotonic() > (deadline := deadline or time.monotonic() + _FILE_LATENCY):
                remedy = "Write the store again, on a filesystem that all its writers share."
                raise StoreError(f"{key} was written, but is {problem} now", remedy, place)
            time.sleep(0.2)
            for parent in durable.folders_of(folder, [key]):
                with contextlib.suppress(OSError):
                    os.listdir(parent)  # this refreshes NFS's cache of the folder
        files[key] = given[key]
    return files


def draft_of(store: Path) -> Path:
    return store.with_name(f"{store.name}.partial")


def destination_path(destination: str | os.PathLike[str]) -> Path:
    if is_url(location := resolve(destination)):
        remedy = "Give a path, then copy the store to the URL with `hpckit export`."
        raise InputError("a store is written to a filesystem, not to a URL", remedy, redact(location))
    # A link often leads from a small filesystem to a large one, and the store belongs where it leads.
    path = Path(os.path.realpath(location) if os.path.islink(location) else location)
    if os.path.ismount(path):
        raise InputError("this is a mount point, which cannot be replaced", "Give a name inside it.", location)
    if path.suffix == ".partial":
        raise InputError("this cannot name a store", "Give a name that does not end in .partial.", location)
    return path


def api_options(given: Mapping[str, Any], destination: str | os.PathLike[str]) -> Options:
    """Keyword arguments from Python. The user's profile is looked for only where it could matter."""
    options, on_lustre = parse_options(given, Where()), find_filesystem(destination_path(destination)).kind == "lustre"
    return with_profile(options, find_profile()) if on_lustre else options


def check_type(spec: ArraySpec, data: NDArray[Any]) -> None:
    """A cast may round a float, but it may not drop a fraction, an imaginary part or a sign."""
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise InputError(f"{spec.name} has masked values, and a store has no mask", "Fill them first, as with NaN.")
    if spec.dtype.kind == "O":
        fits = data.dtype.kind in "UT" or all(isinstance(item, str) for item in data.flat)
    elif spec.dtype.kind in "iu" and data.dtype.kind in "iu" and not np.can_cast(data.dtype, spec.dtype):
        fits = not data.size or np.iinfo(spec.dtype).min <= data.min() <= data.max() <= np.iinfo(spec.dtype).max
    else:
        fits = np.can_cast(data.dtype, spec.dtype, "safe" if spec.dtype.kind == "S" else "same_kind")
    if not fits:
        holds = "text" if spec.dtype.kind == "O" else spec.dtype
        raise InputError(f"{spec.name} holds {holds}, and cannot take this {data.dtype}", "Convert it first.")
