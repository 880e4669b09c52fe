"""What a retry asks for beyond its step's resources, and whether Slurm accepts a request."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from hpckit.backends.base import BusyError, Directive, Estimate, JobRequest, NodesUnavailableError, RefusedError
from hpckit.engine.task import TaskState
from hpckit.model.errors import InputError
from hpckit.model.site import Site
from hpckit.planning.policy import breach_under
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
    request = with_array(request, 1)
    if sized.doubt:
        return _settle_doubt(request, sized, sized.doubt, site, estimate)
    try:
        return estimate(request)
    except BusyError:
        return None
    except NodesUnavailableError:
        if sized.partition.is_down or sized.short_of_nodes(site):
            return None  # nodes are merely down for now, and the job itself would wait for them
        raise


def with_array(request: JobRequest, jobs: int) -> JobRequest:
    directives = [directive for directive in request.directives if directive.name != "array"]
    if jobs > 1:
        directives.append(Directive("array", f"0-{jobs - 1}"))
    return replace(request, directives=tuple(directives), jobs=jobs)


def _settle_doubt(
    request: JobRequest, sized: Fit, doubt: InputError, site: Site, estimate: Estimator
) -> Estimate | None:
    """A trial is blind to most limits, so a job that passes it is judged by the terms that Slurm gives it."""
    try:
        found = estimate(replace(request, asks_terms=True))
    except RefusedError as error:
        kind = BusyError if sized.partition.is_suspended else RefusedError
        raise kind(f"{doubt.cause}\n    {error.cause}", doubt.remedy, doubt.place) from None
    if found and found.terms and breach_under(found.terms, site, sized.needs, sized.shape):
        raise RefusedError(doubt.cause, doubt.remedy, doubt.place)
    return found
