"""Advance: look at the run, decide, act, and return when nothing is left to do.

It is safe to call at any time, from any host, by many callers at once, and to kill at any point. `submit`, `wait`
and a run's own jobs all call it; nothing else moves a run on.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from hpckit.backends.base import Backend
from hpckit.engine.assess import assess
from hpckit.engine.decide import decide
from hpckit.engine.execute import execute
from hpckit.engine.observe import check_owner, observe
from hpckit.engine.state import RunState
from hpckit.engine.submitter import Submitter
from hpckit.engine.verdict import SHORT_GRACE
from hpckit.model.errors import HpckitError
from hpckit.model.site import Site
from hpckit.records.groups import HostDir
from hpckit.records.layout import RunDir
from hpckit.records.reading import Records, read_records
from hpckit.records.revisions import last_revision
from hpckit.records.tasks import FOLD_ABOVE

#: Each look follows a submission or a lost race. So many in one call mean that the filesystem contradicts itself.
MAX_LOOKS = 200


def advance(
    run: RunDir,
    backend: Backend,
    secrets: Mapping[str, str] | None = None,
    site: Site | None = None,
    now: float = 0,
    may_submit: bool = True,
    patient: bool = True,
    within: HostDir | None = None,
) -> RunState:
    """Gives the state that it leaves.

    Args:
        secrets: the credentials that were given to `submit`, by their markers.
        site: a snapshot that was just taken, which spares another.
        now: lets a timer act although its node's clock is behind.
        may_submit: False for a job at a site that forbids it. The records alone then serve if Slurm is out of reach.
        patient: whether to wait for a submission that is in doubt. A caller that will come again need not.
        within: the job of a group that such a caller runs in. It may still give work to that.
    """
    submitter = Submitter(run, backend, secrets or {}, may_submit, site, within)
    patience, pause = time.monotonic() + 2 * SHORT_GRACE * patient, 0.25
    records: Records | None = None
    for _ in range(MAX_LOOKS):
        records = read_records(run, records, FOLD_ABOVE)
        check_owner(records)
        queue = observe(records, backend, always=True)
        if queue.unreachable and may_submit:
            raise queue.unreachable
        if last_revision(run) > records.head.revision:
            continue  # the queue may show jobs of a revision that these records lack
        moment = max(now, time.time())
        submitter.submitted = False
        in_step = all(execute(action, run, submitter, moment) for action in decide(records, queue, moment))
        # A job that was just submitted may wait for one that failed meanwhile, so it takes one more look.
        if submitter.submitted or not in_step:
            continue
        state = assess(records, queue, moment)
        if not state.has_submission_in_doubt or records.cancelled or time.monotonic() >= patience:
            submitter.report_missing_secret()
            return state
        pause = min(2 * pause, SHORT_GRACE / 2)
        time.sleep(pause)  # another caller is submitting, or was killed while it did
    raise HpckitError("the run's records change faster than they can be acted on", "Try again later.", run.name)
