"""`hpckit verify`."""

from __future__ import annotations

import click

from hpckit.cli.common import json_option, print_json, say
from hpckit.cli.transfer import progress_display, threads_option
from hpckit.model.errors import InputError
from hpckit.model.secrets import redact
from hpckit.model.units import plural
from hpckit.store import verify as checks
from hpckit.store.locations import resolve


@click.command()
@click.argument("store")
@click.option("--quick", is_flag=True, help="Check each file's size, without reading it.")
@click.option("--repair", is_flag=True, help="Write the damaged files again, from the store's source.")
@click.option("--source", help="With --repair: the source, if it has moved or needs credentials.")
@click.option("--accept", is_flag=True, help="Take what another program wrote to the store into its manifest.")
@threads_option
@json_option
def verify(
    store: str, quick: bool, repair: bool, source: str | None, accept: bool, threads: int | None, as_json: bool
) -> int:
    """Check a store against its manifest, and name every missing, short or altered shard.

    Example: hpckit verify /scratch/vp.zarr
    """
    if source and not repair:
        raise InputError("a source is needed only for a repair", "Add --repair.", "--source")
    if accept:
        if repair or quick:
            raise InputError("this goes with neither --repair nor --quick", "Give it alone.", "--accept")
        return _accept(store, threads, as_json)
    with progress_display() as progress:
        if repair:
            from hpckit.store.repair import repair as mend

            found = mend(store, source, checksums=not quick, threads=threads, progress=progress)
        else:
            found = checks.verify(store, checksums=not quick, threads=threads, progress=progress)
    damage, mended = ([], found) if repair else (found, [])
    if as_json:
        listed = {"damage": [*map(vars, damage)], "repaired": [*map(vars, mended)]}
        print_json({"store": redact(resolve(store)), "ok": not damage, **listed})
    else:
        click.echo("".join(f"{'repaired: ' * repair}{item}\n" for item in found), nl=False)
    after = f", after repairing {plural(len(mended), 'file')}" if mended else ""
    if any(item.edited for item in damage):
        say(f"{redact(store)}: another program has written to it\n  {checks.KEEP_EDITS}")
    else:
        say(f"{redact(store)}: {plural(len(damage), 'damaged file') if damage else 'complete'}{after}")
    return 1 if damage else 0


def _accept(store: str, threads: int | None, as_json: bool) -> int:
    from hpckit.store.edits import accept_edits

    with progress_display() as progress:
        accepted = accept_edits(store, threads=threads, progress=progress)
    if as_json:
        print_json({"store": resolve(store), "ok": True, "damage": [], "repaired": [], "accepted": accepted})
    else:
        click.echo("".join(f"accepted: {key}\n" for key in accepted), nl=False)
    say(f"{store}: complete, after accepting {plural(len(accepted), 'file')}")
    return 0
