"""`hpckit runs`."""

from __future__ import annotations

import datetime
from typing import Any

import click

from hpckit.api import run as api
from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.cli.views import coloured
from hpckit.engine.task import State
from hpckit.model.errors import HpckitError
from hpckit.views.status import count_tasks
from hpckit.views.text import table


@click.command()
@site_option
@json_option
def runs(site: str | None, as_json: bool) -> None:
    """List the runs here, oldest first.

    Example: hpckit runs --json
    """
    found = [_summary(run) for run in api.runs(site)]
    if as_json:
        print_json(found)
    elif found:
        rows = [
            (
                r["run"],
                coloured(r["state"]),
                f"{r['succeeded']:,}/{r['tasks']:,}",
                r["submitted"][:16].replace("T", " "),
            )
            for r in found
        ]
        click.echo(table([("RUN", "STATE", "TASKS", "SUBMITTED"), *rows]))
    else:
        say("there is no run here")


def _summary(run: api.Run) -> dict[str, Any]:
    summary = {"run": run.name, "dir": str(run.dir), "state": "unknown", "tasks": 0, "succeeded": 0, "submitted": ""}
    try:
        state = run.glance(shared=True)
    except HpckitError as error:
        say(f"warning: {error}")  # one damaged run must not hide the others
        return summary
    for damaged in state.records.all_damage()[:1]:
        say(f"warning: {damaged.place}: {damaged.cause}")
    states = count_tasks(state.all_tasks())
    submitted = datetime.datetime.fromtimestamp(state.head.submitted).astimezone().isoformat(timespec="seconds")
    counts = {"tasks": states.total(), "succeeded": states[State.SUCCEEDED]}
    return summary | counts | {"state": state.state, "submitted": submitted, "workflow": state.head.source}
