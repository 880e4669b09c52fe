"""Checkpoints. Each is a store of the whole grid, so any number of workers can read their blocks from it."""

from __future__ import annotations

import glob
import shutil
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from hpckit.model.errors import HpckitError, StoreError
from hpckit.store.layout import ArraySpec
from hpckit.store.manifest import FileRecord
from hpckit.store.verify import open_store, verify
from hpckit.store.writer import StoreWriter

FORMAT = 2


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    #: Stands for the run's settings: a checkpoint of other settings is of no use.
    identity: str
    step: int
    #: The shape of the output's shards, in time and in space.
    together: int
    block: tuple[int, ...]
    #: Snapshots that are in the output's draft, and further ones that are in this checkpoint.
    written: int
    pending: int
    #: The draft's shards.
    records: tuple[FileRecord, ...]

    @property
    def number(self) -> int:
        return int(self.path.stem.rpartition("-")[2])

    def writer(self, arrays: Sequence[ArraySpec]) -> StoreWriter:
        attrs: dict[str, Any] = {"format": FORMAT, **vars(self), "records": [*map(astuple, self.records)]}
        del attrs["path"]
        return StoreWriter(self.path, arrays, {"": attrs}, overwrite=True)


def path_of(folder: Path, out: Path, number: int) -> Path:
    return folder / f"{out.name}-{number}.zarr"


def was_begun(output: StoreWriter) -> bool:
    return output.draft.exists() or bool(_set_aside(output.path))


def latest(folder: Path, output: StoreWriter, identities: Sequence[str]) -> Checkpoint | None:
    """The newest checkpoint, if it is of this run and the snapshots that it counts on are still there."""
    if not (paths := [path for path in _saved(folder, output.path) if path.suffix == ".zarr"]):
        return None
    path = max(paths, key=lambda path: int(path.stem.rpartition("-")[2]))
    if damage := verify(path):
        raise StoreError(f"the checkpoint is damaged: {damage[0]}", "Remove it to start from step 0.", str(path))
    attrs = dict(open_store(path).attrs)
    if (found := attrs.pop("format", None)) != FORMAT:
        remedy = "Use the hpckit that wrote it, or remove it to start from step 0."
        raise HpckitError(f"the checkpoint has format {found}, and this hpckit reads {FORMAT}", remedy, str(path))
    attrs |= {"block": tuple(attrs["block"]), "records": tuple(FileRecord(*record) for record in attrs["records"])}
    checkpoint = Checkpoint(path, **attrs)
    aside = _aside(output, checkpoint)
    shards = next(place for place in (aside.path, aside.draft, output.draft, folder) if place.exists())
    whole = all((shards / r.key).is_file() and (shards / r.key).stat().st_size == r.size for r in checkpoint.records)
    return checkpoint if whole and checkpoint.identity in identities else None


def is_set_aside(output: StoreWriter, checkpoint: Checkpoint) -> bool:
    aside = _aside(output, checkpoint)
    return aside.path.exists() or aside.draft.exists()


def set_aside(output: StoreWriter, checkpoint: Checkpoint, arrays: Sequence[ArraySpec]) -> Path:
    """Make the draft's snapshots a store of their own, to be copied into new shards. A kill at any point is safe."""
    aside = replace(_aside(output, checkpoint), arrays=arrays)
    if not aside.path.exists():
        if not aside.draft.exists():
            output.draft.rename(aside.draft)
        aside.publish(checkpoint.records)
    return aside.path


def tidy(folder: Path, out: Path, keep: Path | None = None) -> None:
    for path in (*_saved(folder, out), *_set_aside(out)):
        if path != keep:
            shutil.rmtree(path)


def _aside(output: StoreWriter, checkpoint: Checkpoint) -> StoreWriter:
    return StoreWriter(output.path.with_name(f"{output.path.name}.earlier-{checkpoint.number}"), ())


def _set_aside(out: Path) -> list[Path]:
    return list(out.parent.glob(f"{glob.escape(out.name)}.earlier-[0-9]*"))


def _saved(folder: Path, out: Path) -> list[Path]:
    return list(folder.glob(f"{glob.escape(out.name)}-[0-9]*.zarr*"))
