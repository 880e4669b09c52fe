"""`hpckit cancel`."""

from __future__ import annotations

import click

from hpckit.api.run import open_run
from hpckit.cli.common import json_option, run_argument, say, site_option
from hpckit.cli.views import report


@click.command()
@run_argument
@site_option
@json_option
def cancel(run: str | None, site: str | None, as_json: bool) -> None:
    """Stop every job of a run. What has finished is kept, and submitting again resumes it.

    Example: hpckit cancel wave
    """
    handle = open_run(run, site=site)
    state = handle.cancel()
    say(f"{handle.name}: {'its jobs are still ending' if state in ('pending', 'running') else state}")
    if as_json:
        report(handle.observe(), as_json)
