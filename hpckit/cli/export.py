"""`hpckit export`."""

from __future__ import annotations

import click

from hpckit.cli.common import json_option, print_json
from hpckit.cli.transfer import progress_display, threads_option
from hpckit.store import export as exporting


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option("--overwrite", is_flag=True, help="Replace what is there, once the copy has arrived.")
@threads_option
@json_option
def export(source: str, destination: str, overwrite: bool, threads: int | None, as_json: bool) -> None:
    """Copy a store, a folder or a file to any fsspec URL. An export that was stopped goes on when it is run again.

    Example: hpckit export field.zarr s3://results/field.zarr
    """
    with progress_display() as progress:
        address = exporting.export(source, destination, overwrite=overwrite, threads=threads, progress=progress)
    print_json({"destination": address}) if as_json else click.echo(address)
