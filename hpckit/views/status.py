"""A run's state as the JSON of `hpckit status`, with the cause of each failure and of each wait in words."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from hpckit.engine.publishing import publications_of
from hpckit.engine.state import Publication, RunState
from hpckit.engine.task import DEAD_ENDS, Standing, State, TaskState
from hpckit.engine.verdict import end_record
from hpckit.model.errors import HpckitError, InputError, suggest
from hpckit.model.ranks import RANKED
from hpckit.planning.scope import Scope
from hpckit.records import files, ledger, published, results
from hpckit.records.attempt import End, Outcome, Progress, Start
from hpckit.records.batch import parse_attempt_name
from hpckit.records.entry import Attempt
from hpckit.records.files import DamagedRecordError
from hpckit.records.groups import slurm_id
from hpckit.records.layout import Mark
from hpckit.records.logs import Log, log_of
from hpckit.records.plan import StepPlan, Variant
from hpckit.records.queue import IN_GROUP, JobState
from hpckit.records.training import RecentMetrics, read_recent_metrics, read_restarts
from hpckit.views.functions import Functions

#: Each detail costs a file, so in a larger step only the tasks that failed or are running get theirs.
MAX_DETAILED = 200
LOG_LINES = 10
MAX_METRICS = 5

#: A view that shows both warnings and metrics passes a cached one, so that it reads each file once.
MetricsReader = Callable[[Attempt], RecentMetrics]

_WAITING = {
    "None": "",
    "Resources": "waits for free nodes",
    "Priority": "waits behind jobs of higher priority",
    "Dependency": "waits for the steps before it",
    "BeginTime": "waits for its start time",
    "JobHeldUser": "is held; `scontrol release` lets it go",
    "JobHeldAdmin": "is held by an administrator",
    "JobArrayTaskLimit": "waits for other jobs of its array",
    "Licenses": "waits for a licence",
    "Reservation": "waits for its reservation",
    "PartitionDown": "waits because its partition is down",
    "PartitionTimeLimit": "asks for more time than one of its partitions allows",
    "PartitionNodeLimit": "asks for more nodes than one of its partitions allows",
    "PartitionInactive": "waits because its partition is closed",
    "ReqNodeNotAvail": "waits for nodes that are down, drained or reserved",
    "Nodes required": "waits for nodes that are down, drained or reserved",
    "QOS": "waits at a limit of its QOS",
    "Assoc": "waits at a limit of your account",
    "Max": "waits at a limit of your account",
}


def status_json(state: RunState) -> dict[str, Any]:
    plan = state.plan
    functions = Functions(state)
    steps = {name: _step_json(state, step, functions) for name, step in plan.steps.items()}
    return {
        "run": state.run.name,
        "dir": str(state.run.path),
        "state": state.state.value,
        "workflow": state.head.source,
        "params": dict(plan.params),
        "versions": dict(plan.versions),
        "commit": plan.commit,
        "damaged": [f"{error.place}: {error.cause}" for error in state.records.all_damage()],
        "steps": steps,
    }


def _step_json(state: RunState, step: StepPlan, functions: Functions) -> dict[str, Any]:
    read = cache(read_recent_metrics)
    data: dict[str, Any] = {
        "state": state.state_of(step.name).value,
        "tasks": [_task_json(state, step, task, functions, read) for task in state.tasks[step.name]],
        "counts": count_tasks(state.tasks[step.name]),
        "warnings": alerts_of(state, step.name, read),
    }
    if step.is_fed:
        data["functions"] = functions.counts(step.name)
    if not data["tasks"]:
        data["message"] = why_no_tasks(state, step.name)
    return data


def why_no_tasks(state: RunState, step: str) -> str:
    return state.unexpanded[step].message if step in state.unexpanded else "its sweep is empty"


def outputs_of(state: RunState, step: str, task: TaskState) -> Mapping[str, str]:
    """Where a task's outputs are, or will be.

    That is behind `steps/STEP/KEY`, unless the attempt that explains its state has files and the link leads elsewhere.
    """
    planned, folder = state.plan.steps[step], None
    if not planned.outputs:
        return {}
    workspace = task.latest.workspace if task.latest else None
    if workspace and not task.due and state.records.links.get((step, task.task.key)) != workspace.folder:
        folder = state.run.absolute(workspace.folder)
    return Scope(state.run, state.plan, planned, task.index, folder).outputs()


def published_of(state: RunState, step: str, task: TaskState) -> Mapping[str, str]:
    """Where a task's published outputs are, or will be."""
    scope = Scope(state.run, state.plan, state.plan.steps[step], task.index)
    return {output: scope.published(output) for output in scope.step.publish}


def logs_of(task: TaskState, rank: int | None = None) -> list[Log]:
    """The log of each attempt, or of one of its ranks, oldest first."""
    found = (log_of(attempt, rank) for attempt in task.own)
    return [log for log in found if log]


def check_rank(state: RunState, steps: Iterable[str], rank: int) -> None:
    """Raises InputError unless one of these steps has such a rank, or may yet have."""
    ranked = [name for name in steps if any(own.launch in RANKED for own in _variants(state, name))]
    if not ranked:
        raise InputError("only `launch: ranks` and `launch: torch` have a log for each rank", "Leave the rank out.")
    entries = (entry for name in ranked for entry in state.records.ledger(name).entries.values())
    most = max((entry.batch.shape.processes for entry in entries), default=rank + 1)
    if not 0 <= rank < most:
        raise InputError(f"there is no rank {rank}", f"The ranks are 0 to {most - 1}.")


def _variants(state: RunState, step: str) -> Sequence[Variant]:
    if step not in state.plan.steps:
        raise InputError(f"there is no step '{step}'", suggest(step, state.plan.steps))
    return state.plan.steps[step].variants


def last_lines(task: TaskState) -> str:
    """Of the rank that failed first, if one did and has printed anything. The others' lines would hide them."""
    end = task.latest.end if task.latest else None
    own = log_of(task.latest, end.origin.rank) if task.latest and end and end.origin else None
    return "".join(log.tail(LOG_LINES) for log in ([own] if own else logs_of(task)[-1:]))


def log_ending(task: TaskState) -> str:
    return "".join(f"\n    {line}" for line in last_lines(task).splitlines())


def count_tasks(tasks: Iterable[TaskState]) -> Counter[str]:
    """By state."""
    counts: Counter[str] = Counter()
    for task in tasks:
        counts[task.state.value] += task.size
    return counts


def failure(state: RunState) -> HpckitError:
    """Why a run did not succeed, with the end of the first failed task's log."""
    for name, tasks in state.tasks.items():
        for task in (task for task in tasks if task.state is State.FAILED and not task.is_tolerated):
            why = explain(state, state.plan.steps[name], task)
            cause = f"task {task.index} of {name} failed: {why}{log_ending(task)}"
            return HpckitError(cause, "Mend it and submit again, or use `hpckit retry`.", state.run.name)
    for name, step in state.unexpanded.items():
        if step.state is State.FAILED:
            return HpckitError(f"{name} has no tasks: {step.message}", place=state.run.name)
    for publication in state.refused:
        return HpckitError(_describe_refusal(state, publication), "Mend that, and submit again.", state.run.name)
    return HpckitError(f"the run was {state.state}", "Submit the workflow again to resume it.", state.run.name)


def alerts_of(state: RunState, step: str, read: MetricsReader = read_recent_metrics) -> list[str]:
    """What could not be published, and what the step's running jobs have flagged."""
    alerts = [_describe_refusal(state, own) for own in state.refused if own.step == step]
    alerts += _displaced_publications(state, state.plan.steps[step])
    if state.plan.steps[step].checkpoint and any(map(_starts_anew, state.tasks[step])):
        alerts.append("a slice ended with no checkpoint, so the next one starts from the beginning")
    first = next((task.latest for task in state.tasks[step] if task.latest and task.latest.started), None)
    if first and read(first).is_unreadable:
        alerts.append('its metrics cannot be read; each line must be one JSON object of numbers, as {"loss": 0.3}')
    for entry in state.records.ledger(step).entries.values():
        alerts += entry.retirements
    return [*alerts, *idle_gpu_alerts(state, step)]


def idle_gpu_alerts(state: RunState, step: str) -> list[str]:
    """One for each node on which a running job has a GPU sitting idle."""
    alerts = []
    for entry in state.records.ledger(step).entries.values():
        if not entry.started or entry.finished:
            continue
        from hpckit.records.usage import Alert

        running = {str(job.index) for job in state.queue.jobs_of(entry) if job.state is JobState.RUNNING}
        names = [n for n in files.list_folder(entry.dir.usages) if n.endswith(".alert") and n.split(".")[0] in running]
        found = (files.read_intact(entry.dir.usages / name, Alert) for name in sorted(names))
        alerts += [alert.message for alert in found if alert]
    return alerts


def _starts_anew(task: TaskState) -> bool:
    ended = [attempt for attempt in task.counted if attempt.end]
    is_paused = bool(ended) and ended[-1].outcome is Outcome.PAUSED and ended[-1].started
    return is_paused and not any(attempt.has_checkpoint for attempt in ended)


def _displaced_publications(state: RunState, step: StepPlan) -> list[str]:
    """Of its first result, whose paths `status` prints. It looks at the files, so only once the run has ended."""
    first = next((task for task in state.tasks[step.name] if task.result), None)
    if first is None or not step.publish or not state.finished:
        return []
    return [
        f"{own.target} no longer holds this run's result; submitting it again puts that back"
        for own in publications_of(state, step, first)
        if own.name in state.records.published and published.is_outdated(state.run, own.name, own.target)
    ]


def _describe_refusal(state: RunState, publication: Publication) -> str:
    return f"{publication.target} was not published: {published.problem(state.run, publication.name)}"


def progress_of(task: TaskState) -> Progress | None:
    live = task.live
    if live is None or not live.started:
        return None
    line = live.entry.lines.get(live.position)
    if line is None:
        return files.read_intact(live.entry.dir.mark(live.position, Mark.PROGRESS), Progress)
    path = live.entry.dir.worker_file(line.worker, Mark.PROGRESS)
    progress = files.read_intact(path, Progress)
    return progress if progress and progress.time >= line.began else None  # or it is that of the task before


def how_far(state: RunState, step: str) -> tuple[float, str]:
    """How many of a step's tasks are done, counting a part of a lone one, and a few words on it."""
    tasks = state.tasks[step]
    done = sum(task.size for task in tasks if task.state in (State.SUCCEEDED, State.SKIPPED))
    if not tasks:
        return 0, why_no_tasks(state, step)
    read = cache(read_recent_metrics)
    if alerts := alerts_of(state, step, read):
        return done, alerts[0]
    running = next((task for task in tasks if task.state is State.RUNNING), None)
    metrics = describe_metrics(metrics_of(running, read)) if running else ""
    if len(tasks) == 1 and (progress := progress_of(tasks[0])):
        share = progress.done / progress.total if progress.total else 0
        return share, ", ".join(filter(None, (describe_progress(progress), metrics)))
    if done or running:
        counts = count_states(count_tasks(tasks))
        return (
            done,
            f"{counts}; task {running.index}: {metrics}" if running and counts and metrics else counts or metrics,
        )
    return done, explain(state, state.plan.steps[step], tasks[0])


def metrics_of(task: TaskState, read: MetricsReader = read_recent_metrics) -> dict[str, float]:
    """The latest value of each."""
    return next(filter(None, (read(own).latest for own in reversed(task.own) if own.started)), {})


def describe_metrics(metrics: Mapping[str, float]) -> str:
    spelt = (
        f"{name} {value:,.0f}" if float(value).is_integer() and abs(value) < 1e15 else f"{name} {value:.4g}"
        for name, value in metrics.items()
        if name.isprintable()
    )
    return ", ".join(itertools.islice(spelt, MAX_METRICS))


def describe_progress(progress: Progress) -> str:
    total = f" of {progress.total:,.0f}" if progress.total else ""
    return f"{progress.done:,.0f}{total} {progress.note}".rstrip()


def count_states(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items()) if sum(counts.values()) > 1 else ""


def explain(state: RunState, step: StepPlan, task: TaskState) -> str:
    """Why a task is in its state; "" if that needs no words."""
    last = task.latest
    if task.note:
        return task.note
    if task.state in (State.BLOCKED, State.SKIPPED) or task.is_undecided:
        return _blame_upstream(step, task)
    if task.state in (State.FAILED, State.CANCELLED):
        end = last.end if last else None
        if end and end.outcome in (Outcome.PAUSED, Outcome.RELEASED) and task.state is State.FAILED:
            return f"stopped too often without finishing: {end.message}"
        return end.message if end and end.outcome.value == task.state.value else "the run was cancelled"
    if task.state is State.UNKNOWN and last and last.entry.receipt:
        return f"its job has completed, but its record does not show: {end_record(last)}"
    if task.state is State.UNKNOWN:
        return "it is not yet known whether its submission reached the queue"
    if task.due and state.records.backlog:
        return f"waits to be queued: {state.records.backlog.why}"
    if task.due:
        problem = (
            f" ({last.entry.receipt.problem})" if last and last.entry.receipt and last.entry.receipt.problem else ""
        )
        needs = ", if it has the step's secrets" if step.secrets else ""
        return f"not submitted yet{problem}; the next advance does so{needs}, as in `hpckit tick`"
    job = state.queue.job_of(last) if last and task.state is State.PENDING else None
    if job is None or last is None:
        return ""
    if job.state is JobState.PENDING:
        return _why_waiting(job.reason, job.start)
    return "waits for its turn in a running job" if last.entry.batch.packed else "its job has started"


def _blame_upstream(step: StepPlan, task: TaskState) -> str:
    group = max((*task.conditions, *task.needs), key=lambda group: group.standing)
    parent = group.edge.parent
    if group.standing is Standing.SKIPPED:
        return f"{parent} was skipped"
    if group.standing is not Standing.DEAD:
        return f"is decided once {parent} has ended"
    if step.tolerate is None or group.is_single or not group.tasks:
        return f"{parent} did not succeed"
    failed = sum(other.state in DEAD_ENDS for other in group.tasks)
    if failed == len(group.tasks):
        return f"none of its tasks of {parent} succeeded"
    return f"{failed:,} of {len(group.tasks):,} tasks of {parent} did not succeed, and it tolerates {step.tolerate}"


def _why_waiting(reason: str, start: str) -> str:
    if reason == IN_GROUP:
        return "waits for its turn in its group's job"
    words = next((text for prefix, text in _WAITING.items() if reason.startswith(prefix)), reason and "waits")
    words = f"{words} ({reason})" if words and reason not in ("Resources", "Priority", "Dependency") else words
    return f"{words or 'is queued'}{f'; Slurm expects it to start at {start}' if start else ''}"


def _task_json(
    state: RunState, step: StepPlan, task: TaskState, functions: Functions, read: MetricsReader
) -> dict[str, Any]:
    data: dict[str, Any] = {
        "index": task.index,
        "params": functions.params(step.name, task.index) if step.is_fed else task.task.params,
        "state": task.state.value,
        "attempts": task.attempts,
        "outputs": outputs_of(state, step.name, task),
    }
    # In a large step, all that are blocked are so for the reason that the first one is.
    if task.state is not State.SUCCEEDED and (task.state is not State.BLOCKED or task.index < MAX_DETAILED):
        data["message"] = explain(state, step, task)
    if task.size > 1:
        data["count"] = task.size
    if step.publish:
        data["published"] = published_of(state, step.name, task)
    if step.repeat:
        data["rounds"] = len(task.rounds) + (task.result is not None)
    if task.is_tolerated:
        data["tolerated"] = True
    if task.result and task.result.freed:
        data["deleted"] = sorted(task.result.freed)
    if task.latest and (len(step.tasks) <= MAX_DETAILED or task.state in (State.FAILED, State.RUNNING)):
        data |= _details(state, task, task.latest, read)
    return data


def _details(state: RunState, task: TaskState, attempt: Attempt, read: MetricsReader) -> dict[str, Any]:
    batch, logs, end = attempt.entry.batch, logs_of(task), attempt.end
    job = attempt.entry.job
    data: dict[str, Any] = {"job": job and slurm_id(job), "log": str(logs[-1].path) if logs else None}
    if logs and attempt.position in attempt.entry.lines and logs[-1].path.parent == attempt.entry.dir.path:
        data["log_bytes"] = [logs[-1].first, logs[-1].stop]
    if batch.reused:
        data["reused_from"] = batch.reused[attempt.position].run
    if attempt.resumed:
        data["resumed_from"] = f"{batch.step}@{parse_attempt_name(attempt.resumed)[0]}"
    start = ledger.read_start(state.run, attempt) if attempt.started else None
    if start:
        data |= {"nodes": list(start.nodes), "started": start.time}
    if start and start.spans:
        data["placement"] = _placement(start, batch.shape.aim)
    if end and end.outcome is not Outcome.RELEASED:
        data["ended"] = end.time
        if task.state is State.SUCCEEDED:
            data |= _value(state, attempt, end)
        if end.python:
            data["python"] = end.python
        if task.state is State.FAILED:
            data |= {"reason": end.reason.value, "log_tail": last_lines(task)}
        if task.state is State.FAILED and end.origin:
            data["first_failure"] = asdict(end.origin)
    if progress := progress_of(task):
        data["progress"] = {"done": progress.done, "total": progress.total, "note": progress.note}
    if metrics := metrics_of(task, read):
        data["metrics"] = metrics
    if state.plan.steps[batch.step].restarts and (restarts := [end for own in task.own for end in read_restarts(own)]):
        data["restarts"] = [{"time": own.time, "reason": own.reason.value, "message": own.message} for own in restarts]
    failures = [own.end for own in task.own if own.end and own.outcome is Outcome.FAILED]
    if failures:
        data["failures"] = [{"reason": own.reason.value, "message": own.message, "node": own.node} for own in failures]
    return data


def _value(state: RunState, attempt: Attempt, end: End) -> dict[str, Any]:
    try:
        value = results.read_value(state.run, end)
    except DamagedRecordError as error:
        attempt.entry.damage.append(error)
        return {}
    return {} if value is None else {"value": value}


def _placement(start: Start, aim: tuple[int, ...]) -> dict[str, Any]:
    from hpckit.placement.choose import describe_spans

    missed = bool(aim) and start.spans > aim
    message = describe_spans(start.spans, start.network)
    if missed:
        message += f", which misses the aim of {describe_spans(aim, start.network)}"
    return {"spans": list(start.spans), "aim": list(aim), "missed": missed, "message": message}
