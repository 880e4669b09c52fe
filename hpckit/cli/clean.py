"""`hpckit clean`."""

from __future__ import annotations

import sys
import time
from functools import cache

import click

from hpckit.api.run import Run, open_run, runs
from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.engine.cleaning import find_readers
from hpckit.model.errors import InputError
from hpckit.model.units import human_size, parse_time, plural
from hpckit.model.where import Where


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every ended run of this directory.")
@click.option("--older-than", metavar="TIME", help="Those of them that were last submitted before, such as 30d.")
@click.option("--replaced", is_flag=True, help="Keep the runs; delete only replaced results and older checkpoints.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@site_option
@json_option
def clean(
    names: tuple[str, ...],
    everything: bool,
    older_than: str | None,
    replaced: bool,
    dry_run: bool,
    site: str | None,
    as_json: bool,
) -> None:
    """Delete runs with their outputs. A run that is under way, or holds another run's input, is kept.

    With --replaced and no run named, it goes through every run of this directory.

    Example: hpckit clean --older-than 30d --dry-run
    """
    if not (names or everything or older_than or replaced):
        raise InputError("no run is named", "Name the runs to delete, or use --all, --older-than or --replaced.")
    # Newest first, so that a run goes before the older one whose output it read.
    chosen = [open_run(name, site=site) for name in names] or [run for run in reversed(runs(site)) if run.is_here]
    if older_than:
        chosen = _older_than(chosen, older_than, dry_run)
    removed = []
    readers = cache(find_readers)
    for run in chosen:
        try:
            folders = (
                run.remove_replaced(dry_run)
                if replaced
                else {run.dir: run.remove(dry_run, _readers=readers(run.dir.parent))}
            )
        except InputError as error:
            if names:
                raise
            say(f"kept: {error.cause}")
            continue
        removed.append({"run": run.name, "dir": str(run.dir), "bytes": sum(folders.values())})
        for folder, size in folders.items():
            say(f"{'would remove' if dry_run else 'removed'} {folder.relative_to(run.dir.parent)} ({human_size(size)})")
    if as_json:
        print_json(removed)


def _older_than(chosen: list[Run], age: str, dry_run: bool) -> list[Run]:
    """A bare number is minutes, as in Slurm. Many mean days by it, so that is said, and asked at a terminal."""
    seconds = Where("--older-than").parse(parse_time, age)
    older = [run for run in chosen if run.submitted <= time.time() - seconds]
    if age.strip().isdecimal():
        say(f"--older-than {age} means {age} minutes; for days, write {age}d")
        if older and not dry_run and sys.stdin.isatty():
            click.confirm(f"Clean {plural(len(older), 'run')}?", abort=True, err=True)
    return older
