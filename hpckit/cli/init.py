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
    """Write a working example here: wave, survey, flow, farm, sweep or mpi.

    Example: hpckit init sweep
    """
    known = {file.stem: file for file in sorted(EXAMPLES.iterdir()) if file.suffix in (".yaml", ".ipynb")}
    if (name := Path(example).stem) not in known:
        raise InputError(f"there is no example '{example}'", suggest(name, known))
    sources = [known[name], *sorted(EXAMPLES.glob(f"{name}_*.*"))]
    contents = {Path.cwd() / source.name: source.read_bytes() for source in sources}
    for target, content in contents.items():
        if target.exists() and target.read_bytes() != content:
            raise InputError("this file exists, and is not the example", "Move it, or use another folder.", str(target))
    for target, content in contents.items():
        target.write_bytes(content)
    if as_json:
        print_json({"files": [str(target) for target in contents]})
    step = f"hpckit submit {name}.yaml --wait" if known[name].suffix == ".yaml" else "open it in Jupyter"
    say(f"wrote {', '.join(target.name for target in contents)}; next: {step}")
