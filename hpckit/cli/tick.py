"""`hpckit tick`."""

from __future__ import annotations

import click

from hpckit.cli.common import say, site_option
from hpckit.engine.run import runs
from hpckit.model.errors import HpckitError


@click.command()
@site_option
def tick(site: str | None) -> int:
    """Advance every unfinished Slurm run here, once. It is silent when all is well, which suits cron.

    Only a site where jobs cannot submit jobs needs it.

    Example: cd ~/project && hpckit tick
    """
    code = 0
    for run in runs(site):
        try:
            if not run.is_local and not run.observe(shared=True).finished:
                run.advance()
        except HpckitError as error:
            say(f"error: {run.name}: {error}")
            code = code or error.exit_code
    return code
