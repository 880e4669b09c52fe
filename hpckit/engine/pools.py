"""Gives a pool to a waiting job that has become ready, and releases a pool that has not worked."""

from __future__ import annotations

from collections.abc import Sequence

from hpckit.engine.drafts import Drafter
from hpckit.engine.state import RunState
from hpckit.engine.submitter import Submitter
from hpckit.planning.directives import excluded
from hpckit.planning.place import Placement
from hpckit.records import files
from hpckit.records.batch import Pool
from hpckit.records.entry import Entry


def place_waiting_jobs(submitter: Submitter, state: RunState, entries: Sequence[Entry], now: float) -> None:
    backend, site = submitter.backend, submitter.site
    drafter = Drafter(state, site, backend.estimate)
    for entry in entries:
        assert entry.job is not None
        draft = drafter.redraft(entry)
        if entry.batch.shape.placement == "compact" and (entry.pool or not entry.batch.waits):
            # Its patience is over, or its submitter died before it could arrange for that.
            backend.confine(entry.job, excluded(draft.pack.fit, Placement(), site))
            files.publish(entry.dir.pool, Pool("", now))
        else:
            backend.confine(entry.job, excluded(draft.pack.fit, draft.placement, site), draft.placement.switches)
            submitter.record_pool(state, entry, draft)
