"""Hands batches and helper jobs to the back end, so that each batch gets exactly one job."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hpckit.backends import process
from hpckit.backends.base import Backend, BusyError, DependencyError, RefusedError, Submission, token_of
from hpckit.engine.drafts import Draft, Drafter, needs_of
from hpckit.engine.posting import Poster
from hpckit.engine.room import Room, widest_array
from hpckit.engine.runaway import check_for_runaway
from hpckit.engine.secrets import missing_secret
from hpckit.engine.state import RunState
from hpckit.engine.verdict import SHORT_GRACE
from hpckit.model.accounting import Cap
from hpckit.model.errors import InputError, UnreachableError
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.placement import hostlist
from hpckit.planning.place import next_look
from hpckit.planning.requests import helper_fit, helper_request
from hpckit.records import files, ledger
from hpckit.records.batch import Backlog, Dependency, Helper, Pool, Receipt
from hpckit.records.entry import Entry
from hpckit.records.groups import HostDir, is_inner
from hpckit.records.layout import RunDir
from hpckit.records.queue import JobState

#: Submissions of one caller that may come to nothing before it gives up.
MAX_LOST = 3
#: The most seconds between two helpers that look for room in the queue.
LONGEST_PAUSE = 3600


@dataclass
class Submitter:
    run: RunDir
    backend: Backend
    #: Credentials, by the variables that carry them to the jobs.
    secrets: Mapping[str, str]
    may_submit: bool = True
    _site: Site | None = None
    #: The job of a group that a caller which may not submit runs in, and may post to.
    within: HostDir | None = None
    #: Whether a batch was handed over since this was last reset.
    submitted: bool = False
    #: Why something is held back for now, as by a limit on the user's jobs.
    _full: str = ""
    #: A cap that a refusal has shown, for the next look to keep within.
    _found_cap: Cap | None = None
    _lost: int = 0
    _missing_secret: InputError | None = None

    @property
    def site(self) -> Site:
        if self._site is None:
            self._site = self.backend.site()
        return self._site

    def submit_due(self, state: RunState) -> bool:
        """Gives False if another caller claimed a batch first, or a submission came to nothing."""
        if self._full:
            return True
        check_for_runaway(state)
        errors = {name: missing_secret(state, name, self.secrets) for name in state.plan.steps}
        self._missing_secret = next(filter(None, errors.values()), None)
        held_back = {name for name, error in errors.items() if error}
        if self.within:
            held_back |= {name for name, step in state.plan.steps.items() if step.group != self.within.group}
        poster = Poster(state, self.site, self.backend, self.secrets, self._hand_over, self.within)
        room = self._room(state)
        drafter = Drafter(state, self.site, self.backend.estimate, room, held_back=held_back)
        jobs = {(entry.batch.step, entry.batch.number): entry.job for entry in state.records.entries()}
        live = {entry.job: entry.batch.step for entry in state.records.entries() if entry.job and not entry.finished}
        draft = None
        try:
            for draft in drafter.drafts():
                waits = tuple((wait.kind, jobs[wait.step, wait.number] or "") for wait in draft.waits)
                if self.within and not poster.find(draft, [job for _, job in waits]):
                    break
                job = self._submit(draft, waits, poster, live)
                if job is None:
                    return False
                jobs[draft.step, draft.number] = job
                live[job] = draft.step
                if draft.placement.mode != "any" and not draft.waits:
                    self.record_pool(state, Entry(self.run.batch(draft.step, draft.number), draft.batch), draft)
            self._full = room.why if drafter.backlog else ""
        except DependencyError:
            return self._note_loss()  # Slurm has forgotten a parent since it was asked, so another look will do
        except BusyError as error:
            if draft and self._find_cap(draft):
                self._site = None
                return False
            self._full = error.cause
        finally:
            for host, needs in poster.submitted.items():
                self._helper(state, needs, self.run.helper_token, ((Dependency.NOT_OK, host),))
        if self._full:
            self._await_room(state, list(live))
        elif state.records.backlog and not self.within:
            self.run.backlog.unlink(missing_ok=True)
        self._site = None if self.submitted else self._site  # its free nodes are out of date
        return True

    def report_missing_secret(self) -> None:
        if self._missing_secret:
            raise self._missing_secret

    def guard(self, state: RunState, entries: Sequence[Entry]) -> None:
        """Under a limit, the one place that is kept free is for the helper that brings the rest."""
        for entry in () if self._full else entries:
            waits = ((Dependency.ANY if entry.batch.decides else Dependency.NOT_OK, entry.job or ""),)
            job = self._helper(state, needs_of(state, entry), self.run.helper_token, waits)
            if job and not files.claim(entry.dir.helper, Helper(job)):
                self.backend.cancel([(job, None)])

    def record_pool(self, state: RunState, entry: Entry, draft: Draft) -> None:
        """Note a job's pool, and have a helper look at it when that is due."""
        now, needs, choice = time.time(), draft.pack.fit.needs, draft.placement.choice
        pool = Pool("", now)
        since = entry.pool.since if entry.pool else now
        delay = next_look(draft.placement, draft.pack.fit, self.site, now - since)
        if delay:
            helper = self._helper(state, needs, self.run.helper_token, delay=delay, due=now + delay + 1)
            if choice or helper:
                pool = Pool(hostlist.describe(choice.pool if choice else ()), since, now + delay, helper)
        recorded = True
        if entry.pool:
            files.publish(entry.dir.pool, pool)
        else:
            recorded = files.claim(entry.dir.pool, pool)
        # A job dismisses its helper as it starts, but it may have started already.
        started = ledger.refresh(self.run, Entry(entry.dir, entry.batch, entry.format)).started
        if pool.helper and (started or not recorded):
            self.backend.cancel([(pool.helper, None)])

    def _submit(
        self, draft: Draft, waits: tuple[tuple[str, str], ...], poster: Poster, live: Mapping[str, str]
    ) -> str | None:
        """Gives the job's id. `live` has the step of each job that is under way."""
        folder = self.run.batch(draft.step, draft.number)
        self.run.make(folder.path)
        if not files.claim(folder.record, replace(draft.batch, created=time.time(), owner=process.identify())):
            return None
        self.submitted = True
        try:
            if draft.group:
                job = poster.post(draft, [job for _, job in waits], live)
            else:
                job = self._hand_over(Submission(draft.request, folder.script, draft.batch.token, waits, self.secrets))
        except RefusedError as error:
            ledger.claim_receipt(folder, Receipt(None, error.cause, time.time(), refused=True))
            raise
        receipt = ledger.claim_receipt(folder, Receipt(job, "" if job else "Slurm did not answer", time.time()))
        if receipt.job is None:
            if job:
                self.backend.cancel([(job, None)])  # someone gave up on this submission while it was under way
            self._note_loss()
        return receipt.job

    def _note_loss(self) -> bool:
        self._lost += 1
        if self._lost >= MAX_LOST:
            raise UnreachableError("Slurm takes no submission", "Try again later; repeating it submits nothing twice.")
        return False

    def _hand_over(self, submission: Submission) -> str | None:
        """The job's id. With no answer, the job may exist all the same, so it is looked for by its token."""
        with contextlib.suppress(UnreachableError):
            return self.backend.submit(submission)
        deadline = time.monotonic() + SHORT_GRACE
        while True:
            late = time.monotonic() > deadline
            found = [job for job in self.backend.jobs() if token_of(job) == submission.token]
            if found:
                return found[0].id
            if late:
                return None
            time.sleep(SHORT_GRACE / 2)

    def _room(self, state: RunState) -> Room:
        queued = [job for jobs in state.queue.jobs.values() for job in jobs if job.alive and not is_inner(job.id)]
        helper = None if _awaits_room(state) else helper_fit(self.site, _any_needs(state))
        return Room(queued, helper.caps if helper else (), self._found_cap)

    def _find_cap(self, draft: Draft) -> bool:
        """Whether Slurm would take a part of the array that it has refused."""
        if self._found_cap or draft.group:
            return False
        jobs = widest_array(draft.request, self.backend.estimate)
        if jobs:
            self._found_cap = Cap("for now, Slurm", "you", jobs, used=0)
        return jobs > 0

    def _await_room(self, state: RunState, live: Sequence[str]) -> None:
        """While the run has no job to wait for, each helper waits a quarter as long as the run has so far."""
        backlog = Backlog(self._full, state.records.backlog.helper if state.records.backlog else None)
        if not _awaits_room(state):
            submitted = (entry.batch.created for entry in state.records.entries() if entry.job)
            waited = time.time() - max(state.head.submitted, *submitted, 0)
            delay = max(2 * state.plan.profile.poll_interval, min(round(waited / 4), LONGEST_PAUSE), 1)
            waits = tuple((Dependency.ANY, job) for job in live)
            helper = self._helper(state, _any_needs(state), self.run.backlog_token, waits, 0 if waits else delay)
            backlog = Backlog(self._full, helper)
        if backlog != state.records.backlog:
            files.publish(self.run.backlog, backlog, sync=False)

    def _helper(
        self,
        state: RunState,
        like: Needs,
        token: str,
        waits: tuple[tuple[str, str], ...] = (),
        delay: int = 0,
        due: float = 0,
    ) -> str | None:
        """A tiny job that advances the run. The run can do without one, so a refusal is no error.

        One that waits for a batch is of use even where jobs may not submit: it publishes what that has left.
        """
        script = self.run.path / f".helper-{os.urandom(4).hex()}.sh"
        site = self.site
        if waits and token == self.run.helper_token:
            site = replace(site, profile=replace(site.profile, submit_from_nodes=True))
        for borrow in (False, True):
            sized = helper_fit(site, like, borrow)
            if sized is None:
                break
            request = helper_request(self.run, state.plan, sized, self.site, delay, due)
            try:
                return self.backend.submit(Submission(request, script, token, waits, self.secrets))
            except (RefusedError, UnreachableError) as error:
                with self.run.helper_log.open("a") as log:
                    print(f"hpckit: no helper job: {error.cause}", file=log)
                if isinstance(error, BusyError | UnreachableError):
                    break
            finally:
                script.unlink(missing_ok=True)
        return None


def _awaits_room(state: RunState) -> bool:
    helpers = state.queue.jobs.get(state.run.backlog_token, ())
    return any(job.state is JobState.PENDING and not job.failed_to_launch for job in helpers)


def _any_needs(state: RunState) -> Needs:
    return next(iter(state.plan.steps.values())).variants[0].needs
