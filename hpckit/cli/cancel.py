"""`hpckit cancel`."""

from __future__ import annotations

import click

from hpckit.api.run import open_run
from hpckit.cli.common import json_option, run_argument, say, site_option
from hpckit.cli.views import report


@click.command()
@run_argument
@click.option("--step", "steps", multiple=True, help="Only this step; the rest of the run goes on.")
@click.option("--task", "tasks", type=int, multiple=True, metavar="INDEX", help="Only this task of each step.")
@site_option
@json_option
def cancel(run: str | None, steps: tuple[str, ...], tasks: tuple[int, ...], site: str | None, as_json: bool) -> None:
    """Stop a run, or some of its tasks. What has finished is kept, and submitting again resumes it.

    Example: hpckit cancel wave
    """
    handle = open_run(run, site=site)
    state = handle.cancel(steps, tasks)
    under_way = "the rest goes on" if steps or tasks else "its jobs are still ending"
    say(f"{handle.name}: {under_way if state in ('pending', 'running') else state}")
    if as_json:
        report(handle.glance(as_json), as_json)
