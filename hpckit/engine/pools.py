"""Gives a pool to a waiting job that has become ready, and releases a pool that has not worked."""

from __future__ import annotations

import time
from collections.abc import Iterator

from hpckit.engine.drafts import Draft, Drafter, redraft
from hpckit.engine.state import RunState
from hpckit.engine.submitter import Submitter
from hpckit.placement import hostlist
from hpckit.planning.directives import excluded
from hpckit.planning.place import Placement
from hpckit.records import files
from hpckit.records.batch import Pool
from hpckit.records.ledger import Entry


def pools_due(state: RunState, now: float) -> Iterator[tuple[Entry, Pool | None]]:
    """The waiting jobs that need a look, each with the pool that it has."""
    for entry in state.all_entries():
        batch = entry.batch
        if (
            batch.shape.placement == "any"
            or entry.finished
            or not any(j.state == "pending" for j in state.jobs_of(entry))
        ):
            continue
        pool = files.read(entry.dir.pool, Pool)
        if pool is None:
            parents = (state.entries[wait.step][wait.number - 1] for wait in batch.waits)
            # A job that waits for nothing gets its record from its submitter, unless that died.
            is_ours = batch.waits or now - batch.created > state.plan.profile.submit_grace
            if entry.job and is_ours and all(parent.finished for parent in parents):
                yield entry, None
        elif pool.nodes and now >= pool.until:
            yield entry, pool


def tend_pools(submitter: Submitter, now: float) -> None:
    state, backend = submitter.state, submitter.backend
    if not (due := list(pools_due(state, now))):
        return
    drafter = Drafter(state, submitter.site, backend.estimate)
    for entry, pool in due:
        assert entry.job is not None
        draft = redraft(drafter, entry.batch.step, entry.batch.number)
        if entry.batch.shape.placement == "compact" and (pool or not entry.batch.waits):
            # Its patience is over, or its submitter died before it could arrange for that.
            backend.confine(entry.job, excluded(draft.pack.fit, Placement(), submitter.site))
            files.publish(entry.dir.pool, Pool("", now))
        else:
            backend.confine(
                entry.job, excluded(draft.pack.fit, draft.placement, submitter.site), draft.placement.switches
            )
            record_pool(submitter, entry, draft, pool)


def record_pool(submitter: Submitter, entry: Entry, draft: Draft, before: Pool | None = None) -> None:
    """Note a job's pool, and have a helper look at it when the job's patience is over."""
    now, needs, choice = time.time(), draft.pack.fit.needs, draft.placement.choice
    pool = Pool("", now)
    if choice:
        # A strict job may wait for days, so each look at it waits as long as all before it.
        since = before.since if before else now
        delay = max(needs.patience, round(now - since), 1)
        helper = submitter.helper(needs, submitter.state.run.helper_token, delay=delay, due=now + delay + 1)
        pool = Pool(hostlist.describe(choice.pool), since, now + delay, helper)
    if before:
        files.publish(entry.dir.pool, pool)
    # A job dismisses its helper as it starts, but it may have started already, or a rival caller been quicker.
    if (not (before or files.claim(entry.dir.pool, pool)) or entry.refresh().started) and pool.helper:
        submitter.backend.cancel([(pool.helper, None)])
