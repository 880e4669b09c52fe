"""`hpckit status`."""

from __future__ import annotations

import time

import click

from hpckit.api.run import open_run
from hpckit.cli.common import json_option, run_argument, site_option
from hpckit.cli.views import report
from hpckit.views.watching import watching


@click.command()
@run_argument
@click.option("--watch", is_flag=True, help="Show progress until the run ends. Unlike wait, this submits nothing.")
@site_option
@json_option
def status(run: str | None, watch: bool, site: str | None, as_json: bool) -> None:
    """Show a run's steps, and why any of them waits or failed.

    RUN is a run's name, label, workflow or directory; by default the latest run here.

    Example: hpckit status wave --watch
    """
    handle = open_run(run, site=site)
    state = handle.glance(as_json)
    if watch:
        with watching() as watcher:
            while not state.finished and state.records.has_plan:
                watcher(state)
                time.sleep(1)
                state = handle.glance(as_json, shared=True)
    report(state, as_json)
    if state.queue.unreachable:
        raise state.queue.unreachable
