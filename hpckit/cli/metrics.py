"""`hpckit metrics`."""

from __future__ import annotations

import click

from hpckit.api.run import open_run, runs
from hpckit.cli.common import site_option
from hpckit.operations.metrics import metrics_text, write_metrics
from hpckit.operations.schedules.records import all_schedules

#: Each run adds series for as long as Prometheus keeps them.
LATEST = 20


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@click.option("-o", "--output", metavar="FILE", help="Replace this file, and print nothing.")
@site_option
def metrics(names: tuple[str, ...], output: str | None, site: str | None) -> None:
    """Print Prometheus metrics of your schedules, and of these runs or the latest 20 here.

    Example: hpckit metrics -o textfiles/hpckit.prom
    """
    chosen = [open_run(name, site=site) for name in names] or runs(site)[-LATEST:]
    if output:
        write_metrics(output, chosen, all_schedules())
    else:
        click.echo(metrics_text(chosen, all_schedules()), nl=False)
