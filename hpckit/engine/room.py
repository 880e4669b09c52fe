"""How many more jobs the site lets the user queue."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpckit.backends.base import BusyError, JobRequest
from hpckit.engine.boosts import Estimator, with_array
from hpckit.model.accounting import Cap
from hpckit.planning.sizing import Fit
from hpckit.records.queue import Job


@dataclass
class Room:
    """Shares the room out among the drafts of one look at the run."""

    #: The user's jobs that are queued or running.
    queued: Sequence[Job] = ()
    #: The caps under which one place is kept for the helper that brings the rest.
    helper_caps: Sequence[Cap] = ()
    #: A cap that the site does not show, and that a refusal has.
    found: Cap | None = None
    #: Why work was held back; "" if none was.
    why: str = ""
    _taken: Counter[Cap] = field(default_factory=Counter)

    def take(self, sized: Fit, jobs: int) -> int:
        """As many of these jobs as there is room for."""
        caps = [*sized.caps, *([self.found] if self.found else [])]
        for cap in caps:
            if self._left(cap) < jobs:
                jobs, self.why = max(self._left(cap), 0), self.why or str(cap)
        self._taken.update(dict.fromkeys(caps, jobs))
        return jobs

    def _left(self, cap: Cap) -> int:
        used = cap.used
        if used is None:
            used = sum(not cap.partition or cap.partition in job.partition.split(",") for job in self.queued)
        keeps_one = cap.limit > 2 and (cap in self.helper_caps or cap is self.found)
        return cap.limit - used - self._taken[cap] - keeps_one


def widest_array(request: JobRequest, estimate: Estimator) -> int:
    """How many jobs of a refused array Slurm would take now, found by trials."""
    accepted, refused = 0, request.jobs
    while refused - accepted > 1:
        jobs = (accepted + refused) // 2
        try:
            estimate(with_array(request, jobs))
            accepted = jobs
        except BusyError:
            refused = jobs
    return accepted
