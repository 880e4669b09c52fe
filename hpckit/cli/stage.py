"""`hpckit stage`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from hpckit.cli.common import json_option, print_json
from hpckit.model.where import Where, parse_count


def _lengths(_: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    return [Where(f"--{option.name}").parse(parse_count, part) for part in text.split(",")] if text else None


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option("--variable", "variables", multiple=True, help="Only this array, with its coordinates.")
@click.option("--chunks", metavar="N,N,...", callback=_lengths, help="The unit of reading; by default about 1 MiB.")
@click.option("--shards", metavar="N,N,...", callback=_lengths, help="The unit of storage; by default up to 64 MiB.")
@click.option("--threads", type=click.IntRange(1), help="Shards to write at once.")
@click.option("--overwrite", is_flag=True, help="Replace an existing store, once the new one is complete.")
@json_option
def stage(source: str, destination: str, as_json: bool, **options: Any) -> None:
    """Copy .npy, netCDF, HDF5 or Zarr, from a path or a URL, into a sharded Zarr store with a manifest.

    Example: hpckit stage vp.nc /scratch/vp.zarr
    """
    from hpckit.store import staging
    from hpckit.store.manifest import read_manifest

    with _progress_bar() as progress:
        store = staging.stage(source, destination, progress=progress, **options)
    if as_json and (manifest := read_manifest(store)):
        size = sum(record.size for record in manifest.files.values())
        print_json({"store": str(store), "files": len(manifest.files), "bytes": size})
    else:
        click.echo(store)


@contextmanager
def _progress_bar() -> Iterator[Callable[[float, float], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn())
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
