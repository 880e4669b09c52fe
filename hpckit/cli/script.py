"""`hpckit script`."""

from __future__ import annotations

import re
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

import click

from hpckit.backends import open_backend
from hpckit.backends.slurm.script import render
from hpckit.cli.common import json_option, print_json, resource_options, resources_from, site_option
from hpckit.engine.boosts import try_request
from hpckit.model.profile import find_profile
from hpckit.model.resources import parse_needs
from hpckit.model.where import Where
from hpckit.model.workflow import DEVICE_ORDERS
from hpckit.planning.fit import fit
from hpckit.planning.place import place
from hpckit.planning.requests import command_request


@click.command(context_settings={"allow_interspersed_args": False})
@resource_options
@click.option(
    "--launch",
    type=click.Choice(["single", "ranks", "torch"]),
    help="By default ranks, if there are several GPUs, nodes or processes.",
)
@click.option(
    "--devices",
    type=click.Choice(DEVICE_ORDERS),
    default="rotated",
    help="For ranks: each one's own GPU is device 0 (rotated), or device LOCAL_RANK (fixed).",
)
@click.option("--name", help="The job's name.")
@site_option
@json_option
@click.argument("command", nargs=-1, required=True)
def script(
    command: tuple[str, ...],
    launch: str | None,
    devices: str,
    name: str | None,
    site: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Print a stand-alone sbatch script for a command, sized for this cluster and its network.

    Example: hpckit script --gpus 8 --time 2h --launch torch -- python train.py | sbatch
    """
    needs = parse_needs(resources_from(options).given(), Where())
    several = max(needs.gpus or 1, needs.gpus_per_node or 1, needs.nodes or 1, needs.processes or 1) > 1
    backend = open_backend("slurm", find_profile(site))
    snapshot = backend.site()
    sized = fit(needs, launch or ("ranks" if several else "single"), snapshot, Where())
    name = name or re.sub(r"[^\w.-]+", "-", PurePath(command[0]).name)[:40] or "job"
    # The script may be submitted at any time and nothing will look after it, so today's free nodes play no part.
    placement = place(sized, snapshot, pool=False)
    request = command_request(name, command, sized, placement, snapshot, rotate=devices == "rotated")
    if sized.doubt:
        try_request(request, sized, snapshot, backend.estimate)
    text = render(request)
    if as_json:
        print_json({"script": text, **asdict(sized.shape)})
    else:
        click.echo(text, nl=False)
