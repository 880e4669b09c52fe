"""`hpckit topology`."""

from __future__ import annotations

import click

from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.interactive import views
from hpckit.views.topology import draw_topology


@click.command()
@click.argument("file", required=False)
@click.option("--partition", help="The network and the nodes of this partition.")
@click.option("--name", help="This topology, where there are several.")
@click.option("--all", "everything", is_flag=True, help="Show every switch, however many there are.")
@site_option
@json_option
def topology(
    file: str | None, partition: str | None, name: str | None, everything: bool, site: str | None, as_json: bool
) -> None:
    """Show the cluster's network with its free GPUs, or the one in FILE.

    FILE is the output of `scontrol show topology`, a topology.conf or a topology.yaml.

    Example: hpckit topology --partition gpu
    """
    network = views.topology(file, partition=partition, name=name, site=site)
    chosen, nodes = network.topology, network.nodes
    if file and not (chosen.domains or chosen.name):
        say(f"{file} defines no switch and no block")
    if as_json:
        domains = [{"name": d.name, "level": d.level, "nodes": d.nodes, "children": d.children} for d in chosen.domains]
        print_json({"kind": chosen.kind, "domains": domains})
    else:
        click.echo(draw_topology(chosen, nodes, everything))
