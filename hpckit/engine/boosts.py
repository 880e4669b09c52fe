"""What a retry asks for beyond its step's resources, and whether Slurm accepts a request."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from hpckit.backends.base import BusyError, Estimate, JobRequest, NodesUnavailableError
from hpckit.engine.task import TaskState
from hpckit.model.site import Site
from hpckit.planning.sizing import Boost, Fit
from hpckit.records.attempt import Outcome, Reason

Estimator = Callable[[JobRequest], Estimate | None]


def failed_nodes(tasks: Iterable[TaskState]) -> tuple[str, ...]:
    """Those that any task of the step has failed on since the last `retry`, even a task that has succeeded since."""
    ends = (a.end for task in tasks for a in task.own if task.restart is None or a.number > task.restart.after)
    return tuple(sorted({end.node for end in ends if end and end.node}))


def boost_of(task: TaskState, avoid: tuple[str, ...]) -> Boost:
    reasons = [attempt.end.reason for attempt in task.counted if attempt.end and attempt.outcome is Outcome.FAILED]
    return Boost(2 ** reasons.count(Reason.OUT_OF_MEMORY), 2 ** reasons.count(Reason.TIMEOUT), avoid)


def try_request(request: JobRequest, sized: Fit, site: Site, estimate: Estimator) -> Estimate | None:
    """Raises RefusedError."""
    # One job of an array says as much, and does not count the whole array against the user's limit.
    directives = tuple(directive for directive in request.directives if directive.name != "array")
    try:
        return estimate(replace(request, directives=directives))
    except BusyError:
        return None
    except NodesUnavailableError:
        if sized.partition.is_down or sized.short_of_nodes(site):
            return None  # nodes are merely down for now, and the job itself would wait for them
        raise
