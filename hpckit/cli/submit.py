"""`hpckit submit`."""

from __future__ import annotations

from typing import Any

import click

from hpckit.api.submit import hand_over, plan
from hpckit.cli.common import json_option, say, workflow_options
from hpckit.cli.views import report, wait_and_report
from hpckit.model.units import plural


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
    if tasks := sum(sum(reasons.values()) for reasons in prepared.reasons.values()):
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
