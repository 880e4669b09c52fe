"""`hpckit show`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from hpckit.api import show as api
from hpckit.cli.choosing import open_with_step, require_step
from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.engine.task import State
from hpckit.model.errors import InputError
from hpckit.records.layout import RunDir
from hpckit.runtime.recall import choose_task
from hpckit.views.account import Account
from hpckit.views.explaining import account_of_task


@click.command()
@click.argument("first", metavar="[RUN] STEP | PATH")
@click.argument("second", required=False, metavar="")
@click.option("--task", type=int, metavar="INDEX", help="This task; by default the first that failed, or else task 0.")
@site_option
@json_option
def show(first: str, second: str | None, task: int | None, site: str | None, as_json: bool) -> None:
    """Show one task, or the task that made a file: its command, inputs, code, software and attempts.

    Example: hpckit show results/rdf-300.png
    """
    if second is None and os.sep in first and not RunDir(Path(first)).exists:
        account = _of_file(first, task, site)
    else:
        account = _of_word(first, second, task, site)
    if as_json:
        print_json(account.to_json())
    else:
        click.echo(str(account))


def _of_word(first: str, second: str | None, index: int | None, site: str | None) -> Account:
    """A step comes before a file of the same name."""
    is_file = second is None and os.path.lexists(first) and not RunDir(Path(first)).exists
    try:
        _, state, step = open_with_step(first, second, site, index)
    except InputError:
        if is_file:
            return _of_file(first, index, site)
        raise
    step = require_step(state, step)
    task = choose_task(state, step, index, State.FAILED)
    count = len(state.plan.steps[step].tasks)
    if index is None and count > 1:
        say(f"this is one of {count:,} tasks; --task chooses another")
    return account_of_task(state, step, task)


def _of_file(path: str, index: int | None, site: str | None) -> Account:
    if index is not None:
        raise InputError("a file belongs to one task already", "Leave --task out, or name a step.", "--task")
    return api.show(path, site=site)
