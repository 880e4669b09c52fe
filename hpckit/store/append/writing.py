"""Adds to a store what it lacks of a source, or makes the store. Any number of processes may do that at once."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpckit.model.errors import HpckitError, InputError
from hpckit.model.secrets import redact, redact_each
from hpckit.model.units import plural
from hpckit.model.where import Where
from hpckit.store import changes, durable, tail
from hpckit.store.append.lacking import Addition, find_addition
from hpckit.store.append.stored import Stored, exists, open_stored
from hpckit.store.draft import Draft
from hpckit.store.hierarchy import ROOT, document_key, encode_nodes
from hpckit.store.layout import blocks_under
from hpckit.store.manifest import WORK, FileRecord, Manifest, digest
from hpckit.store.options import Options, parse_options, source_options
from hpckit.store.passes import write_shards
from hpckit.store.plan import StagePlan, check_apart, make_plan, plan_addition
from hpckit.store.progress import Progress
from hpckit.store.sources import Source, list_source, open_listed, open_parts
from hpckit.store.sources.base import Dataset
from hpckit.store.verify import require_intact
from hpckit.store.writer import PrivateWriter, await_shards, draft_of

_DRAFT = "draft"


@dataclass(frozen=True)
class Appended:
    """What an append does or did."""

    dim: str
    #: Steps along the dimension: those that it adds, and the store's afterwards.
    added: int
    length: int
    #: How many files it takes steps from.
    files: int

    def __str__(self) -> str:
        if not self.added:
            return f"nothing to add; the store has {plural(self.length, 'step')} along {self.dim}"
        return f"{plural(self.added, 'step')} from {plural(self.files, 'file')}, for {self.length:,} along {self.dim}"


@dataclass(frozen=True)
class AppendPlan:
    stage: StagePlan
    outcome: Appended
    #: None where the store is to be made.
    stored: Stored | None = None
    addition: Addition | None = None


def outcome_of_first(plan: StagePlan) -> Appended:
    """Of the plan that makes a store which is to grow."""
    growth = plan.growth
    assert growth
    spec = next(spec for spec in plan.writer.arrays if growth.dim in spec.dims)
    length = spec.shape[spec.dims.index(growth.dim)]
    return Appended(growth.dim, length, length, sum(file.steps > 0 for file in growth.files))


def append(
    location: str,
    path: Path,
    options: Options,
    most_memory: int | None,
    tell: Callable[[StagePlan], None],
    client: Any,
    progress: Progress | None,
) -> Appended:
    """`tell` is given each plan before it is carried out. There are several only where a rival comes first."""
    may_adopt = True
    while True:
        _settle(path)
        version, draft = changes.current_version(path), None
        try:
            with planned_append(location, path, options, most_memory) as plan, durable.writing(path):
                if plan.stored and not plan.outcome.added:
                    tell(plan.stage)
                    return plan.outcome
                journal = plan.stage.writer.journal
                if may_adopt and _adopt(journal):
                    draft = journal
                may_adopt = False
                tell(plan.stage)
                journal.open(None if plan.stored else plan.stage.striping)
                draft = journal
                sealed, records = _write_sealed(plan, client, progress)
                draft = None
                with _unsealed_on_failure(journal, sealed, path, version):
                    if _publish(plan, sealed, records):
                        break
        except (HpckitError, ValueError):
            # A rival's change can make anything fail, and so can a rival that adopts the draft.
            if not changes.has_moved_on(path, version) and (draft is None or draft.resumable()):
                raise
    _settle(path)
    return plan.outcome


@contextlib.contextmanager
def planned_append(location: str, path: Path, options: Options, most_memory: int | None) -> Iterator[AppendPlan]:
    """Nothing is written but copies of the source's files, where they need one."""
    assert options.append
    listing = list_source(location)
    if not exists(path):
        with durable.writing(path):
            Draft(draft_of(path)).check_free()
        spool = path.with_name(f"{_spools(path)}{os.urandom(8).hex()}")
        with open_listed(listing, options, spool) as source:
            folder = changes.own_folder(draft_of(path) / WORK, changes.NO_VERSION, _DRAFT)
            with durable.writing(path):
                first = make_plan(source, path, options, False, most_memory, folder)
            yield AppendPlan(first, outcome_of_first(first))
        return
    with durable.writing(path):
        stored = open_stored(path, options.append)
    if not source_options(replace(options, join=None)):
        inherited = parse_options(stored.growth.options, Where(str(path)))
        options = replace(options, **{key: getattr(inherited, key) for key in stored.growth.options})
    taken = {(file.location, file.stamp) for file in stored.growth.files}
    names = dict(zip(listing.members, redact_each(listing.members), strict=True))
    stamps = {names[member]: stamp for member, stamp in listing.stamps.items()}
    listing = listing.only(lambda member: (names[member], listing.stamps[member]) not in taken)
    check_apart(listing.members, path)
    with open_parts(listing, options, changes.own_folder(path / WORK, stored.version, "spool")) as parts:
        addition = find_addition(stored, parts, stamps, redact(location))
        addition = replace(addition, growth=replace(addition.growth, options=source_options(options)))
        source = Source(listing, Dataset(addition.variables), tuple(dict.fromkeys(addition.notes)))
        outcome = Appended(stored.dim, addition.length - stored.length, addition.length, len(addition.files))
        with durable.writing(path):
            plan = _plan_addition(stored, source, options, most_memory)
        yield AppendPlan(plan, outcome, stored, addition)


def _plan_addition(stored: Stored, source: Source, options: Options, most_memory: int | None) -> StagePlan:
    listing = source.listing
    specs = [replace(stored.specs[variable.name], shape=variable.shape) for variable in source.dataset.variables]
    identity = digest([stored.version, [*map(redact, listing.members)], listing.stamp, source_options(options)])
    folder = changes.own_folder(stored.path / WORK, stored.version, _DRAFT)
    writer = PrivateWriter(stored.path, specs, source=redact(source.location), identity=identity, folder=folder)
    return plan_addition(source, writer, stored.growing, options, most_memory)


def refuse_if_changing(path: Path) -> None:
    """For a dry run, which may not finish a change."""
    if changes.read_claim(path, changes.current_version(path)):
        cause = "an append to this store is being committed, or was cut short there"
        raise InputError(cause, "Any append finishes it, and so does `hpckit verify --repair`.", str(path))


def _settle(path: Path) -> None:
    """Finish what others left, and clear away the drafts from before the store was there."""
    with durable.writing(path):
        if not os.path.lexists(path):
            durable.restore(path)
        if changes.current_version(path) == changes.NO_VERSION:
            return
        changes.finish(path)
        drafts = draft_of(path) / WORK
        if drafts.parent.exists():
            changes.discard_stale(path, drafts)
            for spool in path.parent.glob(f"{glob.escape(_spools(path))}*"):
                shutil.rmtree(spool, ignore_errors=True)
            for folder in (drafts, drafts.parent):
                with contextlib.suppress(OSError):  # it stays if anything else is in it
                    folder.rmdir()


def _spools(path: Path) -> str:
    return f"{path.name}.hpckit-download-"


def _adopt(draft: Draft) -> bool:
    """Take over what another attempt at the same append has written.

    One on another node cannot be seen to be alive. If it is, it misses its draft and starts again, with no adoption.
    """
    is_adopted = False
    for folder in sorted(draft.folder.parent.glob(f"*-{_DRAFT}-*")):
        other = Draft(folder, draft.identity)
        with contextlib.suppress(InputError, OSError):  # its writer is alive, or a third has taken it
            if other.resumable() and not is_adopted:
                other.check_free()
                folder.rename(draft.folder)
                is_adopted = True
            elif other.is_abandoned():
                # Its room may be needed. The new name keeps anyone from adopting half of it.
                shutil.rmtree(folder.rename(_renamed(folder, "unwanted")))
    return is_adopted


def _renamed(draft: Path, kind: str) -> Path:
    return draft.with_name(draft.name.replace(_DRAFT, kind))


def _write_sealed(plan: AppendPlan, client: Any, progress: Progress | None) -> tuple[Path, dict[str, FileRecord]]:
    """Write the shards, and give their folder a name under which nobody adopts it."""
    stage, stored = plan.stage, plan.stored
    journal = stage.writer.journal
    shards = [
        (route.last.spec, index)
        for route in stage.routes
        for index in blocks_under(route.last.region, route.last.spec.shards)
    ]
    try:
        tails = {}
        if stored:
            tails = {key: stored.path / key for spec, i in shards if (key := spec.key(i)) in stored.manifest.files}
            _require_checksums(stored, tails)
        written = write_shards(stage, client, progress, tails)
        records = await_shards(journal.folder, shards, written.values(), str(stage.writer.path))
        journal.check_owner()
        sealed = _renamed(journal.folder, "sealed")
        journal.folder.rename(sealed)
    except BaseException:
        journal.release()
        raise
    return sealed, records


@contextlib.contextmanager
def _unsealed_on_failure(draft: Draft, sealed: Path, store: Path, version: str) -> Iterator[None]:
    """So that the next attempt goes on, as after a full disk. What a claim may name has to stay where it is."""
    try:
        yield
    except Exception:
        if not changes.has_moved_on(store, version):
            with contextlib.suppress(OSError):
                sealed.rename(draft.folder)
                draft.release()
        raise


def _require_checksums(stored: Stored, keys: Collection[str]) -> None:
    """Of the shards that are copied, whose damage would otherwise get a checksum of its own."""
    require_intact(stored.path, Manifest({key: stored.manifest.files[key] for key in keys}), keys)


def _publish(plan: AppendPlan, folder: Path, records: dict[str, FileRecord]) -> bool:
    """False if a rival came first."""
    stored, addition, writer = plan.stored, plan.addition, plan.stage.writer
    if stored is None or addition is None:
        assert isinstance(writer, PrivateWriter)
        replace(writer, folder=folder).publish(records.values(), growth=plan.stage.growth)
        return True
    wasteful = _take_back_waste(stored, folder, records)
    nodes = dict(stored.nodes)
    for spec in writer.arrays:
        # That range held for the earlier steps alone.
        attributes = {key: value for key, value in nodes[spec.name]["attributes"].items() if key != "actual_range"}
        nodes[spec.name] = {**nodes[spec.name], "shape": spec.shape, "attributes": attributes}
    texts = encode_nodes(nodes)
    for key in (*(document_key(spec.name) for spec in writer.arrays), ROOT):
        records[key] = durable.write_file(folder, key, [texts[key]])
    growth = replace(addition.growth, root=texts[ROOT].decode(), wasteful=wasteful)
    manifest = Manifest(stored.manifest.files, writer.source, growth=growth)
    return changes.commit(stored.path, stored.version, folder, manifest, records.values())


def _take_back_waste(stored: Stored, folder: Path, records: dict[str, FileRecord]) -> list[str]:
    """Add the next version of each earlier shard that holds replaced chunks. Gives the shards that still do."""
    wasteful = []
    for key in sorted({*stored.growth.wasteful, *records} & stored.manifest.files.keys()):
        spec, file = stored.specs[key.rpartition("/c/")[0]], stored.path / key
        if key not in records and tail.may_shrink(spec, file):
            _require_checksums(stored, [key])
            records[key] = durable.write_file(folder, key, tail.next_version(spec, file, ()))
        if tail.is_wasteful(spec, folder / key if key in records else file):
            wasteful.append(key)
    return wasteful
