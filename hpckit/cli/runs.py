"""`hpckit runs`."""

from __future__ import annotations

import datetime
from typing import Any

import click

from hpckit.cli.common import json_option, print_json, say, site_option, table
from hpckit.cli.views import coloured
from hpckit.engine import run as engine
from hpckit.model.errors import HpckitError


@click.command()
@site_option
@json_option
def runs(site: str | None, as_json: bool) -> None:
    """List the runs here, oldest first.

    Example: hpckit runs --json
    """
    found = [_summary(run) for run in engine.runs(site)]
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


def _summary(run: engine.Run) -> dict[str, Any]:
    summary = {"run": run.name, "dir": str(run.dir), "state": "unknown", "tasks": 0, "succeeded": 0, "submitted": ""}
    try:
        state = run.observe(shared=True)
    except HpckitError as error:
        say(f"warning: {error}")  # one damaged run must not hide the others
        return summary
    states = [task.state for tasks in state.tasks.values() for task in tasks]
    submitted = datetime.datetime.fromtimestamp(state.head.submitted).astimezone().isoformat(timespec="seconds")
    counts = {"tasks": len(states), "succeeded": states.count("succeeded")}
    return summary | counts | {"state": state.state, "submitted": submitted, "workflow": state.head.source}
