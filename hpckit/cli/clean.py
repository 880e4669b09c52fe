"""`hpckit clean`."""

from __future__ import annotations

import time

import click

from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.engine.run import open_run, runs
from hpckit.model.errors import InputError
from hpckit.model.units import human_size, parse_time
from hpckit.model.where import Where


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every ended run of this directory.")
@click.option("--older-than", metavar="TIME", help="Those of them that were last submitted before, such as 30d.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@site_option
@json_option
def clean(
    names: tuple[str, ...], everything: bool, older_than: str | None, dry_run: bool, site: str | None, as_json: bool
) -> None:
    """Delete runs with their outputs. A run that is under way, or holds another run's input, is kept.

    Example: hpckit clean --older-than 30d --dry-run
    """
    if not (names or everything or older_than):
        raise InputError("no run is named", "Name the runs to delete, or use --all or --older-than.")
    cutoff = time.time() - (Where("--older-than").parse(parse_time, older_than) if older_than else 0)
    removed = []
    # Newest first, so that a run goes before the older one whose output it read.
    for run in [open_run(name, site=site) for name in names] or [run for run in reversed(runs(site)) if run.is_here]:
        if run.submitted > cutoff:
            continue
        try:
            size = run.remove(dry_run=dry_run)
        except InputError as error:
            if names:
                raise
            say(f"kept: {error.cause}")
            continue
        removed.append({"run": run.name, "dir": str(run.dir), "bytes": size})
        say(f"{'would remove' if dry_run else 'removed'} {run.name} ({human_size(size)})")
    if as_json:
        print_json(removed)
