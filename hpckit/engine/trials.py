"""Lets the back end judge a plan's jobs, so that none is refused after others were submitted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from hpckit.backends.base import Backend, Directive, Estimate, NodesUnavailableError, RefusedError
from hpckit.backends.slurm.script import render
from hpckit.engine.boosts import Estimator, try_request
from hpckit.engine.drafts import Draft
from hpckit.engine.state import RunState
from hpckit.model.site import Site
from hpckit.model.where import Where
from hpckit.planning.requests import helper_fit, helper_request

#: Slurm is asked to try out at most this many of a step's different jobs.
MAX_TRIALS = 3


def try_jobs(
    drafts: Sequence[Draft], site: Site, backend: Backend, where: Callable[[str], Where]
) -> dict[tuple[str, int], Estimate]:
    """When each would start, by step and batch number. `where` gives a step's place."""
    estimates = {}
    tried: Counter[str] = Counter()
    answers: dict[tuple[Directive, ...], Estimate | None] = {}
    for draft in drafts:
        render(draft.request)  # refuses what cannot stand in a script
        directives = draft.request.directives
        if directives not in answers and tried[draft.step] < MAX_TRIALS:
            tried[draft.step] += 1
            with (where(draft.step) / "resources").blame():
                answers[directives] = try_out(draft, site, backend.estimate)
        estimate = answers.get(directives)
        if estimate:
            estimates[draft.step, draft.number] = estimate
    return estimates


def try_out(draft: Draft, site: Site, estimate: Estimator) -> Estimate | None:
    """Raises RefusedError only for a job that a real submission would be refused for."""
    try:
        return try_request(draft.request, draft.pack.fit, site, estimate)
    except NodesUnavailableError:
        if draft.plain is not None and draft.placement.exclude:
            return None  # its pool passed a trial a moment ago, and has lost a node since
        raise


def try_helper(state: RunState, drafts: Sequence[Draft], site: Site, backend: Backend) -> str:
    """Why no helper job can look after the run; "" if one can, or none is needed."""
    if site.backend == "local" or not drafts:
        return ""
    if not site.profile.submit_from_nodes:
        return "jobs may not submit here"
    guarded = next((draft for draft in drafts if draft.batch.guarded), None)
    why = "a helper job would be billed a whole node"
    for borrow in (False, True):
        sized = helper_fit(site, (guarded or drafts[0]).pack.fit.needs, borrow)
        if sized is None:
            continue
        try:
            if guarded:
                backend.estimate(helper_request(state.run, state.plan, sized, site))
        except RefusedError as error:
            why = "" if error.for_now else f"no helper job is accepted ({error.cause}; try service_partition)"
        else:
            return ""
    return why
