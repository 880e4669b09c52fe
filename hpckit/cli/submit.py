"""`hpckit submit`."""

from __future__ import annotations

from typing import Any

import click

from hpckit.api.run import Run
from hpckit.api.submit import hand_over, plan
from hpckit.cli.common import json_option, say, workflow_options
from hpckit.cli.views import report, wait_and_report
from hpckit.model.errors import UnreachableError
from hpckit.model.units import plural
from hpckit.records.layout import RunDir


@click.command()
@workflow_options
@click.option("--wait", is_flag=True, help="Follow the run to its end. A local run always does.")
@json_option
def submit(file: str, wait: bool, as_json: bool, **options: Any) -> int:
    """Submit what a workflow's run is missing, and return.

    Repeating it is safe: nothing is submitted twice.

    Example: hpckit submit wave.yaml -p gpus=8 --wait
    """
    prepared = plan(file, **options)
    notes = prepared.notes
    run = hand_over(prepared)
    tasks = sum(sum(reasons.values()) for reasons in prepared.reasons.values())
    if not run.is_local and RunDir(run.dir).backlog.exists():
        _tell_backlog(run, will_wait=wait)
    elif tasks:
        say(f"{run.name}: {plural(tasks, 'task')} {'to run on this machine' if run.is_local else 'submitted'}")
    elif not prepared.jobs:
        say(f"{run.name}: nothing to submit")
    reused = sum(map(len, prepared.changes.hits.values()))
    if reused:
        say(f"{run.name}: {plural(reused, 'result')} taken from other runs")
    for note in notes:
        say(f"note: {note}")
    if wait or run.is_local:
        return wait_and_report(run, as_json)
    if as_json:
        report(run.glance(as_json), as_json)
    else:
        click.echo(run.name)
    return 0


def _tell_backlog(run: Run, will_wait: bool) -> None:
    """Raises UnreachableError, whose exit code says to try again, if nothing of the run is in the queue."""
    state = run.glance()
    why = state.records.backlog.why if state.records.backlog else "there was no room"
    queued = sum(task.size for task in state.all_tasks() if task.live)
    waiting = sum(task.size for task in state.all_tasks() if task.due)
    if not (will_wait or state.finished or state.live_jobs()):
        remedy = f"Submit again later, or let `hpckit wait {run.name}` or `hpckit tick` do so once there is room."
        raise UnreachableError(f"nothing could be queued: {why}", remedy, run.name)
    say(f"{run.name}: {plural(queued, 'task')} submitted, and {waiting:,} to follow: {why}")
