"""`hpckit topology`."""

from __future__ import annotations

from pathlib import Path

import click

from hpckit.backends import open_backend
from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.model.errors import InputError, suggest
from hpckit.model.profile import find_profile
from hpckit.model.site import Node, Topology
from hpckit.model.textfile import read_text
from hpckit.model.units import MIB
from hpckit.placement.drawing import draw_topology
from hpckit.placement.topology import parse_topologies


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
    nodes: dict[str, Node] = {}
    found: list[Topology]
    if file:
        found = parse_topologies(read_text(Path(file), 64 * MIB), file)
        if not found or not any(own.domains or own.name for own in found):
            say(f"{file} defines no switch and no block")
    else:
        snapshot = open_backend("slurm", find_profile(site)).site()
        if partition and partition not in (known := [own.name for own in snapshot.partitions]):
            raise InputError(f"there is no partition '{partition}'", suggest(partition, known), "--partition")
        found = [snapshot.topology(partition), *snapshot.topologies.values()]
        members = snapshot.partition(partition).nodes if partition else snapshot.nodes
        nodes = {node: snapshot.nodes[node] for node in members if node in snapshot.nodes}
    if name and name not in (names := [own.name for own in found if own.name]):
        raise InputError(f"there is no topology '{name}'", suggest(name, names), "--name")
    chosen = next((own for own in found if not name or own.name == name), Topology())
    if as_json:
        domains = [{"name": d.name, "level": d.level, "nodes": d.nodes, "children": d.children} for d in chosen.domains]
        print_json({"kind": chosen.kind, "domains": domains})
    else:
        click.echo(draw_topology(chosen, nodes, everything))
