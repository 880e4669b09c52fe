"""Hands batches and helper jobs to the back end, so that each batch gets exactly one job."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from hpckit.backends import process
from hpckit.backends.base import Backend, BusyError, RefusedError, Submission, token_of
from hpckit.engine.drafts import Draft
from hpckit.engine.observe import SHORT_GRACE
from hpckit.engine.state import RunState
from hpckit.model.errors import UnreachableError
from hpckit.model.resources import Needs
from hpckit.model.site import Site
from hpckit.planning.requests import helper_fit, helper_request
from hpckit.records import files
from hpckit.records.batch import Batch, Receipt
from hpckit.records.ledger import Entry


@dataclass
class Submitter:
    state: RunState
    backend: Backend
    #: Credentials, by the variables that carry them to the jobs.
    secrets: Mapping[str, str]
    #: Becomes True once anything was handed over.
    active: bool = False

    @cached_property
    def site(self) -> Site:
        return self.backend.site()

    def batch(self, draft: Draft, followup: bool, guarded: bool) -> Entry | None:
        """None if another caller claimed this batch's number first, or the submission came to nothing."""
        state, pack = self.state, draft.pack
        tasks = [state.plan.steps[draft.step].tasks[index] for index in pack.indices]
        batch = Batch(
            step=draft.step,
            number=draft.number,
            plan=state.head.plan,
            token=os.urandom(5).hex(),
            indices=pack.indices,
            keys=tuple(task.key for task in tasks),
            fingerprints=tuple(task.fingerprint for task in tasks),
            shape=replace(pack.fit.shape, placement=draft.placement.mode, aim=draft.placement.aim),
            jobs=pack.jobs,
            share=pack.share,
            waits=draft.waits,
            avoid=pack.fit.avoid,
            followup=followup,
            guarded=guarded,
            created=time.time(),
            owner=process.identify(),
        )
        entry = Entry(state.run.batch(draft.step, draft.number), batch)
        self.active = True
        if not files.claim(entry.dir.record, batch):
            return None
        state.entries[draft.step].append(entry)
        waits = tuple((wait.kind, state.entries[wait.step][wait.number - 1].job or "") for wait in draft.waits)
        try:
            job = self._hand_over(Submission(draft.request, entry.dir.script, batch.token, waits, self.secrets))
        except RefusedError as error:
            files.claim(entry.dir.receipt, Receipt(None, error.cause, time.time()))
            raise
        files.claim(entry.dir.receipt, Receipt(job, "" if job else "Slurm did not answer", time.time()))
        if entry.refresh().void and job:
            self.backend.cancel([(job, None)])  # someone gave up on this submission while it was under way
        return None if entry.void else entry

    def helper(
        self, like: Needs, token: str, waits: tuple[tuple[str, str], ...] = (), delay: int = 0, due: float = 0
    ) -> str | None:
        """A tiny job that advances the run. The run can do without one, so a refusal is no error."""
        run = self.state.run
        script = run.path / f".helper-{os.urandom(4).hex()}.sh"
        for borrow in (False, True):
            if (sized := helper_fit(self.site, like, borrow)) is None:
                break
            request = helper_request(run, self.state.plan, sized, self.site, delay, due)
            try:
                return self.backend.submit(Submission(request, script, token, waits, self.secrets))
            except (RefusedError, UnreachableError) as error:
                with run.helper_log.open("a") as log:
                    print(f"hpckit: no helper job: {error.cause}", file=log)
                if isinstance(error, BusyError | UnreachableError):
                    break
            finally:
                script.unlink(missing_ok=True)
        return None

    def _hand_over(self, submission: Submission) -> str | None:
        """The job's id. With no answer, the job may exist all the same, so it is looked for by its token."""
        with contextlib.suppress(UnreachableError):
            return self.backend.submit(submission)
        deadline = time.monotonic() + SHORT_GRACE
        while True:
            late = time.monotonic() > deadline
            if found := [job for job in self.backend.jobs() if token_of(job) == submission.token]:
                return found[0].id
            if late:
                return None
            time.sleep(SHORT_GRACE / 2)
