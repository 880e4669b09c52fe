"""`hpckit stage`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import click

from hpckit.cli.common import json_option, print_json, say, site_option
from hpckit.cli.transfer import progress_display, threads_option
from hpckit.model.errors import InputError
from hpckit.model.profile import find_profile
from hpckit.model.units import human_size, plural
from hpckit.model.where import Where
from hpckit.store.options import ACCESS, parse_options, with_profile
from hpckit.views.text import table


class _Flags(Where):
    """An option's place is its flag."""

    def __truediv__(self, key: str | int) -> Where:
        return Where(f"--{str(key).replace('_', '-')}")


@click.command()
@click.argument("source")
@click.argument("destination")
@click.argument("more", nargs=-1, metavar="")
@click.option("--variable", "variables", multiple=True, help="Only this array, with its coordinates.")
@click.option("--join", metavar="DIM", help="Join a pattern's files along this dimension, or stack them on a new one.")
@click.option("--append", metavar="DIM", help="Add what the store lacks along this dimension, or make the store.")
@click.option("--shape", metavar="N,N,...", help="The shape of a raw file. One length may be -1.")
@click.option("--dtype", metavar="TYPE", help="The type of a raw file, such as float32 or '>i2'.")
@click.option("--order", metavar="C|F", help="F if a raw file's first axis varies fastest.")
@click.option("--offset", metavar="BYTES", help="The length of a raw file's header.")
@click.option("--reader", metavar="NAME", help="The format, if its content does not tell; or xarray:ENGINE.")
@click.option("--reader-option", "reader_options", multiple=True, metavar="KEY=VALUE", help="For the format's reader.")
@click.option(
    "--access", metavar="|".join(ACCESS), help="How it will be read: a time at once, along time, or in boxes."
)
@click.option("--chunks", metavar="N,N,...", help="The unit of reading; by default about 1 MiB.")
@click.option("--shards", metavar="N,N,...", help="The unit of storage; by default 64 MiB, or 256 on Lustre and GPFS.")
@click.option(
    "--max-files", metavar="N", help="The most files and folders; by default shards grow to stay under 10,000."
)
@click.option("--stripe-count", metavar="N", help="On Lustre, the storage targets for each file.")
@click.option("--stripe-size", metavar="SIZE", help="On Lustre, the size of a stripe.")
@click.option("--memory", metavar="SIZE", help="The most memory to use; by default 80 MiB, and 128 for each thread.")
@threads_option
@click.option("--overwrite", is_flag=True, help="Replace an existing store, once the new one is complete.")
@click.option("--dry-run", is_flag=True, help="Show the layout, files, bytes and peak memory, and write nothing.")
@site_option
@json_option
def stage(
    source: str,
    destination: str,
    more: tuple[str, ...],
    overwrite: bool,
    dry_run: bool,
    site: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Copy netCDF, HDF5, Zarr, .npy, TIFF, GRIB, SEG-Y, VTK, MRC, FITS, NIfTI or raw data into a sharded Zarr store.

    SOURCE is a path, a URL, or a quoted pattern. A stage that was stopped goes on when it is run again.

    Example: hpckit stage 'era5/*.nc' /scratch/era5.zarr --access series

    Example: hpckit stage 'incoming/*.nc' archive.zarr --append time
    """
    if more:
        raise InputError(f"got {len(more) + 1} sources", "Quote the pattern, as in hpckit stage 'run/*.nc' run.zarr.")
    options = with_profile(parse_options(given, _Flags()), find_profile(site))
    from hpckit.store.locations import resolve
    from hpckit.store.staging import Staging
    from hpckit.store.verify import read_manifest
    from hpckit.store.writer import destination_path

    staging = Staging(resolve(source), destination_path(destination), options, overwrite)
    if dry_run:
        plan = staging.describe()
        _say_notes(plan["notes"])
        print_json(plan) if as_json else click.echo(_describe(plan))
        return
    with progress_display() as progress:
        appended = staging.carry_out(lambda plan: _say_notes(plan.notes), progress=progress)
    if appended:
        say(f"{'added ' * bool(appended.added)}{appended}")
    if as_json and (manifest := read_manifest(staging.path)):
        size = sum(record.size for record in manifest.files.values())
        growth = {"append": vars(appended)} if appended else {}
        print_json({"store": str(staging.path), "files": len(manifest.files), "bytes": size, **growth})
    else:
        click.echo(staging.path)


def _say_notes(notes: Sequence[str]) -> None:
    for note in notes:
        say(f"note: {note}")


def _describe(plan: Mapping[str, Any]) -> str:
    def lengths(values: tuple[int, ...]) -> str:
        return ",".join(map(str, values)) or "-"

    arrays = [
        (name, a["dtype"], *(lengths(a[key]) for key in ("shape", "chunks", "shards")), a["shard_count"], a["passes"])
        for name, a in plan["arrays"].items()
    ]
    striping = ", ".join(f"stripe {key} {value}" for key, value in (plan["striping"] or {}).items() if value)
    pieces = f", and {human_size(size)} more between the passes" if (size := plan["temporary_bytes"]) else ""
    facts = [
        ("store", f"{plan['store']} ({', '.join(filter(None, (plan['filesystem'], striping)))})"),
        ("files", f"{plan['files']:,} with folders, and up to {plan['temporary_files']:,} more while writing"),
        (
            "bytes",
            f"about {human_size(plan['bytes'])} of {human_size(plan['uncompressed_bytes'])} uncompressed{pieces}",
        ),
        ("peak memory", f"{human_size(plan['peak_memory'])} with {plural(plan['threads'], 'thread')}"),
    ]
    if "append" in plan:
        from hpckit.store.append.writing import Appended

        facts.insert(1, ("append", str(Appended(**plan["append"]))))
    return f"{table([('array', 'type', 'shape', 'chunks', 'shards', 'files', 'passes'), *arrays])}\n\n{table(facts)}"
