"""`hpckit tick`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import click

from hpckit.api.run import runs
from hpckit.cli.common import say, site_option
from hpckit.model.errors import HpckitError
from hpckit.operations.schedules import tables
from hpckit.operations.schedules.records import ScheduleDir, all_schedules, find_schedule, schedule_dir
from hpckit.operations.schedules.tick import tick_schedule


@click.command()
@click.option("--schedule", "name", metavar="NAME", help="Only this schedule and its runs.")
@site_option
def tick(name: str | None, site: str | None) -> int:
    """Start what the schedules have due, and advance unfinished runs, theirs and those here.

    It is silent when all is well, and leaves no process behind.

    Example: hpckit tick
    """
    if name and not schedule_dir(name).record.exists() and schedule_dir(name).path.parent.is_dir():
        with contextlib.suppress(HpckitError):
            tables.edit("cron", name, "")  # it was removed on another login node
    errors = [(name, e) for folder in ([find_schedule(name)] if name else all_schedules()) for name, e in _tick(folder)]
    for run in () if name else runs(site):
        try:
            if not run.is_local and not run.glance(shared=True).finished:
                run.advance()
        except HpckitError as error:
            errors.append((run.name, error))
    for place, problem in errors:
        say(f"error: {place}: {problem}")
    return errors[0][1].exit_code if errors else 0


def _tick(folder: ScheduleDir) -> Iterator[tuple[str, HpckitError]]:
    try:
        yield from ((folder.path.name, error) for error in tick_schedule(folder))
        if folder.record.exists() and (file := folder.read().policy.metrics):
            from hpckit.operations.metrics import write_metrics

            write_metrics(file, [], [other for other in all_schedules() if other.read().policy.metrics == file])
    except HpckitError as error:
        yield folder.path.name, error
