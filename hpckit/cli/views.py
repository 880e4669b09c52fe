"""Prints a run's status: once, or live while it is watched."""

from __future__ import annotations

import click

from hpckit.api.run import Run
from hpckit.cli.common import print_json, say
from hpckit.engine.state import RunState
from hpckit.views.status import status_json
from hpckit.views.status_text import describe_status
from hpckit.views.watching import COLOURS, watching


def coloured(state: str) -> str:
    return click.style(state, fg=COLOURS.get(state))


def report(state: RunState, as_json: bool) -> None:
    if as_json:
        print_json(status_json(state))
    else:
        click.echo(describe_status(status_json(state), coloured))


def wait_and_report(run: Run, as_json: bool, timeout: float | None = None) -> int:
    """Gives the exit code."""
    try:
        with watching() as watcher:
            outcome = run.wait(timeout, watcher=watcher)
    except KeyboardInterrupt:
        say(
            "stopped; submit again to go on"
            if run.is_local
            else f"the run goes on; `hpckit cancel {run.name}` stops it"
        )
        raise
    except TimeoutError as error:
        say(str(error))
        return 124
    report(run.glance(as_json), as_json)
    return 0 if outcome == "succeeded" else 1
