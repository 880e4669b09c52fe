"""Copies a source into a sharded Zarr store, and goes on where an earlier attempt stopped."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Unpack

from hpckit.store import durable
from hpckit.store.copying import Copy, copy_all, intact, missing_bytes
from hpckit.store.draft import Draft
from hpckit.store.locations import resolve
from hpckit.store.manifest import digest
from hpckit.store.options import Options, StageOptions
from hpckit.store.parallel import Crew
from hpckit.store.plan import StagePlan, make_plan, present
from hpckit.store.progress import Progress
from hpckit.store.routes import Route
from hpckit.store.sources import open_source
from hpckit.store.sources.chunks import written_by_us
from hpckit.store.writer import StoreWriter, api_options, destination_path


def stage(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    client: Any = None,
    progress: Progress | None = None,
    **options: Unpack[StageOptions],
) -> Path:
    """Write `source`, a path, a pattern or an fsspec URL, as a store that xarray opens. Gives its absolute path.

    `options` are those of `hpckit stage`, such as `variables`, `access` and `memory`; docs/stores.md lists them. With a
    Dask `client`, its workers write the shards. `progress` is called with the bytes done and the total.
    """
    with planned(source, destination, api_options(options, destination), overwrite) as plan:
        for note in plan.source.notes:
            logging.getLogger("hpckit").warning("%s: %s", plan.writer.source, note)
        return carry_out(plan, client, progress)


def plan_stage(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    **options: Unpack[StageOptions],
) -> dict[str, Any]:
    """What `stage` would do with these arguments, as `hpckit stage --dry-run --json` prints it."""
    with planned(source, destination, api_options(options, destination), overwrite) as plan:
        return plan.as_json()


@contextlib.contextmanager
def planned(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    options: Options,
    overwrite: bool,
    most_memory: int | None = None,
) -> Iterator[StagePlan]:
    path = destination_path(destination)
    with durable.writing(path):
        StoreWriter(path, [], overwrite=overwrite).check()  # before a source that may be large is opened
    with open_source(resolve(source), options, spool_of(path)) as opened:
        with durable.writing(path):
            plan = make_plan(opened, path, options, overwrite, most_memory)
        yield plan


def spool_of(store: Path) -> Path:
    """Beside the store, where there is room for it and where other nodes can read it."""
    return store.with_name(f"{store.name}.hpckit-download")


def carry_out(plan: StagePlan, client: Any = None, progress: Progress | None = None) -> Path:
    writer, crew, origin = plan.writer, Crew(plan.threads, client), plan.source.location
    try:
        writer.begin(plan.striping)
        with durable.writing(writer.path):
            kept = intact(writer.journal, list(plan.written.values()), crew)
            turned = [route for route in plan.routes if route.first and missing_bytes(route.last, kept)]
            total = sum(route.last.spec.nbytes for route in (*plan.routes, *turned))
            left = sum(missing_bytes(r.last, kept) for r in plan.routes) + sum(r.last.spec.nbytes for r in turned)

            def advance(size: int) -> None:
                nonlocal left
                left -= size
                if progress:
                    progress(total - left, total)

            advance(0)
            direct = [Copy(route.last, route.variable.read, origin) for route in plan.routes if not route.first]
            copy_all(writer.journal, direct, kept, crew, advance)
            # One at a time, so that the pieces of only one array take room.
            for route in turned:
                with _pieces(plan, route, crew, advance) as copy:
                    copy_all(writer.journal, [copy], kept, crew, advance)
        plan.source.check_unchanged()
        return writer.publish(kept.values(), plan.recipe)
    except BaseException:
        writer.journal.release()
        raise


@contextlib.contextmanager
def _pieces(plan: StagePlan, route: Route, crew: Crew, advance: Callable[[int], None]) -> Iterator[Copy]:
    """Make the first of two passes, and give the second. A failure leaves the pieces for the next attempt."""
    assert route.first
    spec, name = route.first.spec, route.variable.name
    identity = digest([plan.writer.identity, name, spec.chunks, spec.shards])
    draft = Draft(plan.writer.journal.work / f"pieces-{digest(name)[:8]}", identity)
    draft.open()
    try:
        kept = intact(draft, list(present(draft).values()), crew)
        advance(spec.nbytes - missing_bytes(route.first, kept))
        copy_all(draft, [Copy(route.first, route.variable.read, plan.source.location)], kept, crew, advance)
        yield Copy(route.last, written_by_us(spec, f"{draft.folder}/{spec.name}/c/"), str(draft.folder))
    finally:
        draft.release()
    draft.clear()
