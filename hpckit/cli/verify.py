"""`hpckit verify`."""

from __future__ import annotations

import os

import click

from hpckit.cli.common import json_option, print_json, say
from hpckit.model.units import plural
from hpckit.store import verify as checks


@click.command()
@click.argument("store")
@click.option("--quick", is_flag=True, help="Check each file's size, without reading it.")
@json_option
def verify(store: str, quick: bool, as_json: bool) -> int:
    """Check a store against its manifest, and name every missing, short or altered shard.

    Example: hpckit verify /scratch/vp.zarr
    """
    damage = checks.verify(store, checksums=not quick)
    if as_json:
        print_json({"store": os.path.abspath(store), "ok": not damage, "damage": [vars(item) for item in damage]})
    else:
        click.echo("".join(f"{item}\n" for item in damage), nl=False)
    say(f"{store}: {plural(len(damage), 'damaged file') if damage else 'complete'}")
    return 1 if damage else 0
