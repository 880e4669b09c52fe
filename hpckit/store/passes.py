"""Writes the shards of a plan into its draft, and goes on where an earlier attempt stopped."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpckit.store import durable
from hpckit.store.copying import Copy, copy_all, intact, missing_bytes
from hpckit.store.draft import Draft
from hpckit.store.manifest import FileRecord, digest
from hpckit.store.parallel import Crew
from hpckit.store.plan import StagePlan, present
from hpckit.store.progress import Progress
from hpckit.store.routes import Route
from hpckit.store.sources.chunks import written_by_us


def write_shards(
    plan: StagePlan, client: Any, progress: Progress | None, tails: Mapping[str, Path]
) -> dict[str, FileRecord]:
    """The draft is open. `tails` are the shards that a store has already, and that gain chunks."""
    journal, crew, origin = plan.writer.journal, Crew(plan.threads, client), plan.source.location
    with durable.writing(plan.writer.path):
        kept = intact(journal, list(plan.written.values()), crew)
        turned = [route for route in plan.routes if route.first and missing_bytes(route.last, kept)]
        first_passes = sum(route.first.nbytes for route in turned if route.first)
        total = sum(route.last.nbytes for route in plan.routes) + first_passes
        left = sum(missing_bytes(route.last, kept) for route in plan.routes) + first_passes

        def advance(size: int) -> None:
            nonlocal left
            left -= size
            if progress:
                progress(total - left, total)

        advance(0)
        direct = [Copy(route.last, route.variable.read, origin, tails) for route in plan.routes if not route.first]
        copy_all(journal, direct, kept, crew, advance)
        # One at a time, so that the pieces of only one array take room.
        for route in turned:
            with _pieces(plan, route, crew, advance) as copy:
                copy_all(journal, [replace(copy, tails=tails)], kept, crew, advance)
    plan.source.listing.check_unchanged()
    return kept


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
        advance(route.first.nbytes - missing_bytes(route.first, kept))
        copy_all(draft, [Copy(route.first, route.variable.read, plan.source.location)], kept, crew, advance)
        yield Copy(route.last, written_by_us(spec, f"{draft.folder}/{spec.name}/c/"), str(draft.folder))
    finally:
        draft.release()
    draft.clear()
