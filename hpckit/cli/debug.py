"""`hpckit debug`."""

from __future__ import annotations

import click

from hpckit.cli.choosing import open_with_step, require_step
from hpckit.cli.common import say, site_option
from hpckit.model.errors import InputError
from hpckit.model.numbers import spelled_json
from hpckit.views.text import printable


@click.command()
@click.argument("first", metavar="[RUN] STEP")
@click.argument("second", required=False, metavar="")
@click.option("--task", type=int, metavar="INDEX", help="This task; by default the first that failed, or else task 0.")
@click.option("--shell", is_flag=True, help="Start a shell in its place, in which `task` runs it.")
@click.option("--here", is_flag=True, help="Use this machine, although the run is on Slurm.")
@click.option("--as-submitted", is_flag=True, help="Run the run's copy of the code, without your edits since.")
@click.option("--checkpoint", is_flag=True, help="Start from a copy of its last checkpoint.")
@click.option("--attach", is_flag=True, help="Start a shell beside a running task, by default the first.")
@site_option
def debug(
    first: str,
    second: str | None,
    task: int | None,
    shell: bool,
    here: bool,
    as_submitted: bool,
    checkpoint: bool,
    attach: bool,
    site: str | None,
) -> int:
    """Run one task in this terminal, in a scratch folder, and exit with its code. The run does not change.

    It runs your code as it is now, and the step as it was submitted. On a Slurm run it asks for the task's resources.

    Example: hpckit debug train --task 3
    """
    if attach and (here or as_submitted or checkpoint):
        raise InputError(
            "a running task stays as it is", "Leave out --here, --as-submitted and --checkpoint.", "--attach"
        )
    run, state, step = open_with_step(first, second, site)
    step = require_step(state, step)
    if attach:
        return run.attach(step, task)
    ended = run.debug(step, task, shell=shell, here=here, as_submitted=as_submitted, checkpoint=checkpoint)
    if ended.value is not None:
        say(f"hpckit: its value is {printable(spelled_json(ended.value, ', ', ': '))}")
    for name, path in ended.outputs.items():
        say(printable(f"hpckit: its output {name} is {path}"))
    if ended.folder:
        say(printable(f"hpckit: {ended.folder} stays until you delete it"))
    if not shell:
        say(f"hpckit: exit code {ended.exit_code}; the run is unchanged")
    return ended.exit_code
