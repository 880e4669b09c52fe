"""Lets the back end judge a plan's jobs, so that none is refused after others were submitted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hpckit.backends.base import Backend, Directive, Estimate, NodesUnavailableError, RefusedError
from hpckit.backends.slurm.script import render
from hpckit.engine.boosts import Estimator, try_request
from hpckit.engine.drafts import Draft
from hpckit.engine.state import RunState
from hpckit.model.site import Site
from hpckit.model.where import Where
from hpckit.planning.fit import fit
from hpckit.planning.packing import Pack
from hpckit.planning.place import Placement
from hpckit.planning.requests import batch_request, helper_fit, helper_request
from hpckit.planning.sizing import Fit
from hpckit.records.plan import RunPlan

#: Slurm is asked to try out at most this many of a step's different jobs.
MAX_TRIALS = 3
#: And, for a step that it refuses, at most this many partitions.
MAX_PARTITIONS = 8
#: Long, and seldom the cause of a refusal.
_UNTELLING = ("chdir", "comment", "exclude", "output")


def try_jobs(
    drafts: Sequence[Draft], site: Site, backend: Backend, where: Callable[[str], Where]
) -> dict[tuple[str, int], Estimate]:
    """When each would start, by step and batch number. `where` gives a step's place."""
    estimates = {}
    tried: Counter[str] = Counter()
    answers: dict[tuple[Directive, ...], Estimate | None] = {}
    for draft in (draft for draft in drafts if not draft.group):
        render(draft.request)  # refuses what cannot stand in a script
        directives = draft.request.directives
        if directives not in answers and (tried[draft.step] < MAX_TRIALS or draft.pack.fit.doubt):
            tried[draft.step] += 1
            with (where(draft.step) / "resources").blame(), _showing(directives):
                answers[directives] = try_out(draft, site, backend.estimate)
        estimate = answers.get(directives)
        if estimate:
            estimates[draft.step, draft.number] = estimate
    return estimates


@contextmanager
def _showing(directives: Sequence[Directive]) -> Iterator[None]:
    """A refused job has no script to look at, so its error lists the flags."""
    try:
        yield
    except RefusedError as error:
        flags = " ".join(f"--{own.name}={own.value}".rstrip("=") for own in directives if own.name not in _UNTELLING)
        raise type(error)(error.cause, f"{error.remedy}\n  The job asks for {flags}".lstrip(), error.place) from None


def try_out(draft: Draft, site: Site, estimate: Estimator) -> Estimate | None:
    """Raises RefusedError only for a job that a real submission would be refused for."""
    try:
        return try_request(draft.request, draft.pack.fit, site, estimate)
    except NodesUnavailableError:
        if draft.plain is not None and draft.placement.exclude:
            return None  # its pool passed a trial a moment ago, and has lost a node since
        raise


def without_refusing_partitions(
    state: RunState, drafts: Sequence[Draft], site: Site, backend: Backend
) -> RunPlan | None:
    """The plan with each step kept out of the partitions that refuse it. None if that cannot help."""
    plan = state.records.plan
    for draft in {draft.step: draft for draft in reversed(drafts) if not draft.group}.values():
        refused = _refusing_partitions(state, draft, site, backend)
        if refused:
            step = plan.steps[draft.step]
            variants = tuple(replace(own, needs=replace(own.needs, refused=refused)) for own in step.variants)
            plan = plan.with_step(replace(step, variants=variants))
    return None if plan is state.records.plan else plan


def _refusing_partitions(state: RunState, draft: Draft, site: Site, backend: Backend) -> tuple[str, ...]:
    """Those that come before the first that takes the job, or are in the user's list. None unless one takes it."""
    step, first = state.plan.steps[draft.step], draft.pack.fit
    needs = next((own.needs for own in step.variants if own.launch == first.shape.launch), step.variants[0].needs)
    refused: list[str] = []
    while len(refused) < MAX_PARTITIONS:
        sized = fit(replace(needs, refused=tuple(refused)), first.shape.launch, site, Where())
        if sized.partition.name in refused or sized.doubt:
            break
        names = (sized.partition.name, *sized.also_in)
        refusing = [name for name in names if not _takes(name, state, draft, sized, site, backend)]
        refused += refusing
        if len(refusing) < len(names):
            return tuple(refused)
    return ()


def _takes(partition: str, state: RunState, draft: Draft, sized: Fit, site: Site, backend: Backend) -> bool:
    alone = replace(sized, shape=replace(sized.shape, partition=partition), also_in=())
    request = batch_request(state.run, state.plan, draft.step, draft.number, Pack(alone, (0,), 1), Placement(), site)
    try:
        try_request(request, alone, site, backend.estimate)
    except RefusedError:
        return False
    return True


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
