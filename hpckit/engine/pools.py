"""Looks at the pools of waiting jobs: gives one to a job that has become ready, and renews or releases the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hpckit.backends.base import DeniedError, NodesUnavailableError, RefusedError
from hpckit.backends.slurm.occupancy import running_jobs
from hpckit.engine.drafts import Draft, Drafter
from hpckit.engine.state import RunState
from hpckit.engine.submitter import Submitter
from hpckit.placement.supply import FIRST_WAIT, RunningJob
from hpckit.planning.directives import excluded
from hpckit.planning.place import Placement, place_in_queue, without_pool
from hpckit.planning.policy import flags_of
from hpckit.planning.requests import batch_request
from hpckit.records import files
from hpckit.records.batch import Pool
from hpckit.records.entry import Entry


def place_waiting_jobs(submitter: Submitter, state: RunState, entries: Sequence[Entry], now: float) -> None:
    look = _Look(submitter, state, now)
    for entry in entries:
        if not submitter.site.profile.update_jobs:
            look.close(entry)
            continue
        try:
            look.place(entry)
        except DeniedError as error:
            with state.run.helper_log.open("a") as log:
                print(f"hpckit: job {entry.job} stays as it is: {error.cause}", file=log)
            look.close(entry)


@dataclass
class _Look:
    """All the jobs of one look share Slurm's answers."""

    submitter: Submitter
    state: RunState
    now: float

    @cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.state, self.submitter.site, self.submitter.backend.estimate)

    @cached_property
    def running(self) -> list[RunningJob]:
        return running_jobs(self.submitter.site.profile.query_timeout)

    def place(self, entry: Entry) -> None:
        """Raises DeniedError at a site that does not let a job be changed."""
        draft = self.drafter.redraft(entry)
        has_become_ready = entry.pool is None and bool(entry.batch.waits)
        if entry.batch.shape.placement != "compact" or has_become_ready:
            self._confine(entry, draft)
            self.submitter.record_pool(self.state, entry, draft)
        elif draft.placement.is_followed:
            self._follow(entry, draft)
        else:
            # Its patience is over, or its submitter died before it could arrange for that.
            self._release(entry, draft)

    def close(self, entry: Entry) -> None:
        """Note that the job needs no further look."""
        files.publish(entry.dir.pool, Pool("", self.now))

    def _follow(self, entry: Entry, draft: Draft) -> None:
        waited = self.now - entry.pool.since if entry.pool else 0
        placement = without_pool(draft.placement)
        if waited >= FIRST_WAIT:
            wide = place_in_queue(draft.placement, draft.pack.fit, self.submitter.site, self.running, waited, self.now)
            if wide.exclude and self._is_feasible(draft, wide):
                placement = wide
        draft = replace(draft, placement=placement)
        self._confine(entry, draft)
        self.submitter.record_pool(self.state, entry, draft)
        recorded = files.read_intact(entry.dir.pool, Pool)
        if recorded and recorded.nodes and not recorded.helper:
            self._release(entry, draft)  # nobody may be there to renew it

    def _is_feasible(self, draft: Draft, placement: Placement) -> bool:
        """Slurm may know of a rule that leaves too few of the pool's nodes. Other refusals are not about the pool."""
        run, plan, site = self.state.run, self.state.plan, self.submitter.site
        request = batch_request(run, plan, draft.step, draft.number, draft.pack, placement, site)
        try:
            self.submitter.backend.estimate(request)
        except RefusedError as error:
            return not isinstance(error, NodesUnavailableError)
        return True

    def _release(self, entry: Entry, draft: Draft) -> None:
        self._confine(entry, replace(draft, placement=Placement()))
        self.close(entry)

    def _confine(self, entry: Entry, draft: Draft) -> None:
        assert entry.job is not None
        fit, site = draft.pack.fit, self.submitter.site
        switches = draft.placement.switches
        if "switches" in flags_of(site, fit.needs) or "switches" in site.profile.drop:
            switches = None
        self.submitter.backend.confine(entry.job, excluded(fit, draft.placement, site), switches)
