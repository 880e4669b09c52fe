"""`hpckit cluster`."""

from __future__ import annotations

from typing import Any

import click

from hpckit.cli.common import json_option, print_json, resource_options, resources_from, say, site_option
from hpckit.cli.views import coloured
from hpckit.interactive.standing import Standing
from hpckit.model.errors import InputError
from hpckit.model.profile import DASK_PROTOCOLS
from hpckit.placement import hostlist
from hpckit.views.text import table
from hpckit.views.watching import status_line


@click.group()
def cluster() -> None:
    """Start, list and stop named Dask clusters.

    Example: hpckit cluster start analysis --gpus 8 --time 2h
    """


@cluster.command()
@click.argument("name", required=False)
@click.option("--name", "named", help="The same as NAME.")
@resource_options
@click.option("--idle", default="30m", metavar="TIME", show_default=True, help="End after this long with no task.")
@click.option("--wait/--no-wait", default=True, help="Whether to return only once its scheduler answers.")
@click.option(
    "--protocol",
    type=click.Choice(DASK_PROTOCOLS),
    help="How workers are reached; by default as the profile says, or tls. With ucx, whoever can reach a worker can "
    "run any code as you.",
)
@click.option("--local", is_flag=True, help="Use this machine, not Slurm.")
@site_option
@json_option
def start(
    name: str | None,
    named: str | None,
    idle: str,
    wait: bool,
    protocol: str | None,
    local: bool,
    site: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Start a cluster, to use from Python with hpckit.Cluster.attach(NAME).

    Example: hpckit cluster start analysis --gpus 8 --time 2h
    """
    resources = resources_from(given).given()
    standing = Standing.start(name or named or "default", resources, {}, idle, site, local, protocol)
    if wait:
        try:
            with status_line() as show:
                standing.await_scheduler(lambda why: show(why and f"{standing.name}: {why}"))
        except KeyboardInterrupt:
            if standing.is_new:
                standing.run.cancel()
            raise
    say(f"use it with hpckit.Cluster.attach('{standing.name}')")
    if as_json:
        print_json(standing.describe())
        return
    if links := standing.links(standing.run.observe(shared=True)):
        say(str(links))
    click.echo(standing.name)


@cluster.command("list")
@click.option("--all", "everything", is_flag=True, help="Also those that ended in the last week.")
@site_option
@json_option
def list_clusters(everything: bool, site: str | None, as_json: bool) -> None:
    """List your clusters, with the way to each dashboard.

    Example: hpckit cluster list
    """
    found = [standing.describe() for standing in Standing.every(site)]
    found = [own for own in found if everything or own["state"] not in ("ended", "failed")]
    if as_json:
        print_json(found)
    elif found:
        rows = [
            (c["name"], coloured(c["state"]), c["job"], c["workers"], hostlist.abridge(c["nodes"]), c["message"])
            for c in found
        ]
        click.echo(table([("NAME", "STATE", "JOB", "WORKERS", "NODES", ""), *rows]))
        for own in (own for own in found if own["dashboard"]):
            tunnel = f"\n  after, on your own machine: {own['tunnel']}" if own["tunnel"] else ""
            click.echo(f"\n{own['name']}: {own['dashboard']}{tunnel}")
    else:
        say("no cluster is under way")


@cluster.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every cluster of yours.")
@site_option
@json_option
def stop(names: tuple[str, ...], everything: bool, site: str | None, as_json: bool) -> None:
    """End clusters, and the results that they hold. NAME may be left out where there is only one.

    Example: hpckit cluster stop analysis
    """
    chosen = [Standing.find(name, site) for name in names]
    if not names:
        chosen = [standing for standing in Standing.every(site) if not standing.run.observe().finished]
        if len(chosen) > 1 and not everything:
            raise InputError(
                "there are several clusters", f"Name one of {', '.join(c.name for c in chosen)}, or --all."
            )
    for standing in chosen:
        standing.run.cancel()
        say(f"{standing.name}: stopped")
    if as_json:
        print_json([standing.describe() for standing in chosen])
