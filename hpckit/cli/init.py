"""`hpckit init`."""

from __future__ import annotations

from pathlib import Path

import click

from hpckit.cli.common import json_option, print_json, say
from hpckit.model.errors import InputError, suggest

EXAMPLES = Path(__file__).parent.parent / "examples"


@click.command()
@click.argument("example", default="wave")
@json_option
def init(example: str, as_json: bool) -> None:
    """Write a working example here: wave, sweep or mpi.

    Example: hpckit init sweep
    """
    name = example.removesuffix(".yaml")
    if name not in (known := sorted(file.stem for file in EXAMPLES.glob("*.yaml"))):
        raise InputError(f"there is no example '{example}'", suggest(name, known))
    sources = [EXAMPLES / f"{name}.yaml", *sorted(EXAMPLES.glob(f"{name}_*.*"))]
    contents = {Path.cwd() / source.name: source.read_bytes() for source in sources}
    for target, content in contents.items():
        if target.exists() and target.read_bytes() != content:
            raise InputError("this file exists, and is not the example", "Move it, or use another folder.", str(target))
    for target, content in contents.items():
        target.write_bytes(content)
    if as_json:
        print_json({"files": [str(target) for target in contents]})
    say(f"wrote {', '.join(target.name for target in contents)}; next: hpckit submit {name}.yaml --wait")
