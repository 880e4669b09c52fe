"""`hpckit retry`."""

from __future__ import annotations

from typing import Any

import click

from hpckit.api.run import open_run
from hpckit.cli.common import json_option, resource_options, resources_from, run_argument, say, site_option
from hpckit.cli.views import report, wait_and_report
from hpckit.model.units import plural
from hpckit.views.notes import edits_since_submit, temporaries_at_risk


@click.command()
@run_argument
@click.option("--step", "steps", multiple=True, help="Only this step.")
@click.option("--task", "tasks", type=int, multiple=True, metavar="INDEX", help="Only this task of each step.")
@click.option("--wait", is_flag=True, help="Follow the run to its end.")
@resource_options
@site_option
@json_option
def retry(
    run: str | None,
    steps: tuple[str, ...],
    tasks: tuple[int, ...],
    wait: bool,
    site: str | None,
    as_json: bool,
    **resources: Any,
) -> int:
    """Run failed and cancelled tasks again, optionally with other resources.

    The code stays as it was submitted; after an edit of code or inputs, use submit.

    Example: hpckit retry --step simulate --memory 16G
    """
    handle = open_run(run, site=site)
    for note in edits_since_submit(handle.glance()):
        say(f"note: {note}")
    count = handle.retry(steps, resources_from(resources), tasks)
    say(f"{handle.name}: {plural(count, 'task')} to run again" if count else f"{handle.name}: nothing has failed")
    for note in temporaries_at_risk(handle.glance()) if count else ():
        say(f"note: {note}")
    if wait or (count and handle.is_local):
        return wait_and_report(handle, as_json)
    if as_json:
        report(handle.glance(as_json), as_json)
    return 0
