"""Gives a grouped batch to a job of its group: to one that is there if it can take it, or else to a new one."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from hpckit.backends.base import Backend, RefusedError, Submission
from hpckit.engine.drafts import Draft
from hpckit.engine.hosts import draft_host
from hpckit.engine.state import RunState
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.planning.groups import members, terms_of
from hpckit.planning.hosting import holds
from hpckit.records import files, groups, ledger
from hpckit.records.batch import Dependency, Receipt
from hpckit.records.groups import CLOSING, Host, HostDir, Posting, inner_id, slurm_id


@dataclass
class Poster:
    """Serves the drafts of one look at the run."""

    state: RunState
    site: Site
    backend: Backend
    secrets: Mapping[str, str]
    #: Submits a job, and gives its id if it has one.
    hand_over: Callable[[Submission], str | None]
    #: For a caller that may not submit: the host that it runs in, which is the only one that it may post to.
    within: HostDir | None = None
    #: The hosts that it has submitted, by their jobs.
    submitted: dict[str, Needs] = field(default_factory=dict)

    def find(self, draft: Draft, awaited: Collection[str]) -> HostDir | None:
        """The newest host that can take the batch, which waits for the jobs `awaited`."""
        assert draft.group is not None
        for folder in [self.within] if self.within else reversed(groups.hosts_of(self.state.run, draft.group)):
            host, job = files.read_intact(folder.record, Host), folder.job()
            if host and job and self._is_open(folder, host, job) and self._takes(host, job, draft, awaited):
                return folder
        return None

    def post(self, draft: Draft, awaited: Collection[str], live: Mapping[str, str]) -> str | None:
        """Gives the inner job's id. `live` has the step of each job that is under way. Raises RefusedError."""
        request = draft.request
        name = f"{request.name}.{draft.batch.token}"
        posting = Posting(draft.step, draft.number, name, request.jobs, request.throttle)
        folder = self.find(draft, awaited)
        place = groups.post(folder, posting) if folder else None
        if folder and place is not None:
            return inner_id(folder.job() or "", place)
        if self.within:
            return None
        # A new host waits for all that any of its steps does, so that it can take their batches too.
        steps = members(self.state.plan, draft.group or "")
        upstream = {name for step in steps for name in step.upstream}
        before = {*awaited, *(job for job, step in live.items() if step in upstream)}
        job = self._submit_host(draft, posting, sorted({slurm_id(job) for job in before}))
        return inner_id(job, 0) if job else None

    def _is_open(self, folder: HostDir, host: Host, job: str) -> bool:
        """A host may run on after Slurm has given it up, as on a node that is cut off. It then takes no more."""
        queue = self.state.queue.jobs
        # At a site that renames jobs, it is found only by its id.
        listed = queue.get(host.token) or [own for jobs in queue.values() for own in jobs if own.id == job]
        is_alive = any(own.alive for own in listed) if listed else job in self.submitted or folder == self.within
        return is_alive and CLOSING not in groups.read_postings(folder)

    def _takes(self, host: Host, job: str, draft: Draft, awaited: Collection[str]) -> bool:
        """A host never waits for another job while it holds its nodes."""
        return (
            host.terms == terms_of(draft.pack.fit.needs, self.state.plan)
            and holds(host.shape, draft.batch.shape)
            and {slurm_id(other) for other in awaited} <= {job, *host.after}
            and set(draft.batch.avoid) <= set(host.avoid)
            and set(self.secrets) <= set(host.secrets)
        )

    def _submit_host(self, draft: Draft, first: Posting, after: list[str]) -> str | None:
        """The first posting is there before the job is, so whoever finds the job by its token finds the batch."""
        run, sized = self.state.run, draft_host(self.state, draft, self.site, self.backend.estimate)
        folder, terms = sized.folder, terms_of(draft.pack.fit.needs, self.state.plan)
        host = Host(run.new_token(), sized.fit.shape, terms, tuple(after), draft.batch.avoid, tuple(self.secrets))
        run.make(folder.path)
        if not files.claim(folder.record, host):
            return self._submit_host(draft, first, after)  # a rival has taken the number, for another batch
        groups.post(folder, first)
        waits = tuple((Dependency.ANY, job) for job in after)
        try:
            job = self.hand_over(Submission(sized.request, folder.script, host.token, waits, self.secrets))
        except RefusedError as error:
            ledger.claim_receipt(folder, Receipt(None, error.cause, time.time(), refused=True))
            raise
        job = ledger.claim_receipt(folder, Receipt(job, time=time.time())).job
        if job:
            self.submitted[job] = sized.fit.needs
        return job
