"""What `stage`, `verify` and `export` share."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from hpckit.cli.common import say
from hpckit.model.units import human_size
from hpckit.store.progress import Meter, Progress

#: Seconds between two lines in a log.
_LOG_INTERVAL = 30

threads_option = click.option(
    "--threads", type=click.IntRange(1), help="Files to work on at once; by default up to 4, or 16 in a job."
)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A bar on a terminal, and a line now and then in a log. A TERM ends the work as tidily as Ctrl-C does."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    meter, said = Meter(), time.monotonic()

    def words(done: float, total: float) -> str:
        return f"{human_size(done)} of {human_size(total)}, {meter.pace(done, total)}".rstrip(", ")

    def log(done: float, total: float) -> None:
        nonlocal said
        line = words(done, total)
        if time.monotonic() - said >= _LOG_INTERVAL:
            said = time.monotonic()
            say(line)

    if not sys.stderr.isatty():
        yield log
        return
    from rich import console, progress

    columns = (progress.BarColumn(), progress.TextColumn("{task.description}"))
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, description=words(done, total))
