"""`hpckit wait`."""

from __future__ import annotations

import click

from hpckit.api.run import open_run
from hpckit.cli.common import json_option, run_argument, site_option
from hpckit.cli.views import wait_and_report
from hpckit.model.units import parse_time
from hpckit.model.where import Where


@click.command()
@run_argument
@click.option("--timeout", metavar="TIME", help="Stop waiting after this long, such as 30s or 2h, with exit code 124.")
@site_option
@json_option
def wait(run: str | None, timeout: str | None, site: str | None, as_json: bool) -> int:
    """Follow a run to its end; exit 1 unless it succeeds.

    Example: hpckit wait --timeout 2h
    """
    seconds = None if timeout is None else Where("--timeout").parse(parse_time, timeout)
    return wait_and_report(open_run(run, site=site), as_json, seconds)
